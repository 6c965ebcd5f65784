//! Fills a submission on all threads, and sets the shaders to work on it.

use std::ops::Range;

use wgpu::{Buffer, WriteOnly};

use super::{
    Feed, Gpu,
    job::{Job, Load, Segment, stride},
    kernel::{Shader, WORKGROUP},
    pack::{Packer, Receipts},
    plan::{BlockPlan, Placed, Submission},
    ring::{Flight, Trip, take},
    stream::Clock,
};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::batch::{Batch, Block, Reader},
};

/// Workgroups that keep the largest GPUs busy with a shader that only moves values.
const BUSY_WORKGROUPS: usize = 4096;

/// What the submissions of one run have in common.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub gpu: &'a Gpu,
    pub feed: Feed<'a>,
    /// The design's, whether they are sent or resident.
    pub terms: usize,
    pub timed: bool,
}

/// A submission whose values are in place.
pub(super) struct Filled<'a> {
    pub trip: Trip<'a>,
    pub load: Load,
    pub sent: Buffer,
    /// By packet.
    pub segments: Vec<Vec<Segment>>,
}

impl<'a> Work<'a> {
    /// `sent` has the columns that are read on the host.
    pub fn plan(self, sent: &Batch<'_>, blocks: Vec<Block>) -> Vec<BlockPlan> {
        let plan = |reader: &mut Reader<'_>, block| BlockPlan::new(block, reader, self.feed, self.terms);
        spread(blocks).map_with(|| Reader::new(sent, 0..0), plan)
    }

    /// Packs a submission whose columns will lie from the value `base` on. Also returns each packet's receipts.
    pub fn fill(
        self,
        sent: &Batch<'_>,
        submission: &Submission<'_>,
        base: usize,
        clock: &Clock,
    ) -> Result<(Filled<'a>, Vec<Receipts>)> {
        let (mut trip, load) = (self.gpu.trip(), submission.load);
        let (mut segments, mut receipts) = (Vec::new(), Vec::new());
        let buffer = trip.send(8 * load.sent, |mut view| {
            let shares = submission.packets.iter().map(|placed| (placed, take(&mut view, 8 * placed.packet.load.sent)));
            let scratch = || (Reader::new(sent, 0..0), Packer::default());
            let packed = spread(shares).map_with(scratch, |(reader, packer), (placed, out)| {
                clock.time(|| self.fill_packet(reader, packer, placed, base, out))
            });
            let written;
            (written, (segments, receipts)) = packed.into_iter().unzip();
            written
        })?;
        Ok((Filled { trip, load, sent: buffer, segments }, receipts))
    }

    /// Returns the bytes of the submission that it wrote, which narrow columns make fewer than planned.
    fn fill_packet(
        self,
        reader: &mut Reader<'_>,
        packer: &mut Packer,
        placed: &Placed<'_>,
        base: usize,
        mut out: WriteOnly<'_, [u8]>,
    ) -> (Range<usize>, (Vec<Segment>, Receipts)) {
        placed.plan.block.open(reader);
        let (mut receipts, mut segments) = (Receipts::default(), Vec::with_capacity(placed.packet.pieces.len()));
        let (mut start, mut end) = (placed.start, placed.start.sent);
        for piece in &placed.packet.pieces {
            let (part, rows) = (placed.plan.parts.get(piece.part), piece.rows.len());
            let load = self.feed.load(self.terms, part.targets.len(), rows);
            let bytes = packer.pack(reader, part, piece.rows.clone(), self.feed, &mut receipts);
            take(&mut out, bytes.len()).copy_from_slice(bytes);
            let design_start = self.feed.design().map_or(0, |design| design.place(part.group, piece.rows.start).start);
            segments.push(Segment {
                first_tile: start.tiles as u32,
                rows: rows.next_multiple_of(2) as u32,
                stride: stride(rows) as u32,
                targets: self.feed.right_columns(part.targets.len()) as u32,
                start: (base + start.held) as u32,
                design_start: design_start as u32,
                sent_start: end as u32,
                narrow: (bytes.len() < 8 * load.sent).into(),
            });
            start += load;
            end += bytes.len() / 8;
        }
        (8 * placed.start.sent..8 * end, (segments, receipts))
    }

    /// `design` is the buffer of a resident design that the submission reads or, if it is one, writes.
    pub fn submit(self, filled: Filled<'a>, design: Option<&Buffer>) -> Result<Flight<'a>> {
        let (Self { gpu, feed, terms, timed }, Filled { mut trip, load, sent, segments }) = (self, filled);
        let header = Job {
            segment_count: load.segments as u32,
            tile_count: load.tiles as u32,
            terms: terms as u32,
            held_terms: feed.tiling(terms).held_terms() as u32,
            sent_terms: if feed.design().is_some() { 0 } else { terms as u32 },
        };
        let table = segments.iter().map(|segments| bytemuck::cast_slice(segments));
        let job = trip.send_parts(&[bytemuck::bytes_of(&header)].into_iter().chain(table).collect::<Vec<_>>())?;

        let narrow = segments.iter().flatten().any(|segment| segment.narrow != 0);
        let columns = match (feed, design) {
            (Feed::Design(_), Some(design)) => design.clone(),
            (Feed::Everything(_) | Feed::Targets(_), _) if !narrow => sent.clone(),
            _ => trip.scratch(8 * load.held)?,
        };
        let entry_bytes = 4 * load.tiles * feed.kernel().entry_bytes();
        let entries = (!matches!(feed, Feed::Design(_))).then(|| trip.result(entry_bytes)).transpose()?;

        let pipeline = |shader| gpu.pipeline(feed.kernel(), shader);
        let by_segment = [load.segments, BUSY_WORKGROUPS.min(load.held / WORKGROUP + 1).div_ceil(load.segments)];
        let (mut dispatches, mut left) = (Vec::new(), design.unwrap_or(&columns));
        if columns != sent {
            dispatches.push((pipeline(Shader::Widen), vec![&job, &sent, &sent, &columns], by_segment));
        }
        if let Feed::Weights(_) = feed {
            dispatches.push((pipeline(Shader::Weigh), vec![&job, left, &columns], by_segment));
            left = &columns;
        }
        if let Some(entries) = &entries {
            let workgroups = [load.tiles.div_ceil(WORKGROUP), 1];
            dispatches.push((pipeline(Shader::Gram), vec![&job, left, &columns, entries], workgroups));
        }
        trip.submit(&dispatches, timed)
    }

    /// Multiplies `copies` times over one segment with one target, whose columns are `values`.
    pub fn submit_copies(self, values: &[u64], rows: usize, copies: usize) -> Result<Flight<'a>> {
        let one = self.feed.load(self.terms, 1, rows);
        let segment = |index: usize| Segment {
            first_tile: (index * one.tiles) as u32,
            rows: rows.next_multiple_of(2) as u32,
            stride: stride(rows) as u32,
            targets: 1,
            ..bytemuck::Zeroable::zeroed()
        };
        let (mut trip, load) = (self.gpu.trip(), Load { segments: copies, tiles: copies * one.tiles, ..one });
        let sent = trip.send_parts(&[bytemuck::cast_slice(values)])?;
        self.submit(Filled { trip, load, sent, segments: vec![(0..copies).map(segment).collect()] }, None)
    }
}
