//! Fills a submission on all threads, and dispatches the shaders that form its cross products.

use std::ops::Range;

use wgpu::{Buffer, WriteOnly};

use super::{
    Gpu, Upload,
    job::{GramHeader, Load, Segment, stride},
    kernel::{Shader, WORKGROUP},
    pack::{Packer, PacketChecksums},
    plan::{BlockPlan, PlacedPacket, SubmissionPlan},
    stream::StageTimer,
    submission::{Readback, Submission, take},
};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::batch::{Batch, Block, Reader},
};

/// Workgroups that keep the largest GPUs busy with a shader that only moves values.
const BUSY_WORKGROUPS: usize = 4096;

/// What the submissions of one run have in common.
#[derive(Clone, Copy)]
pub(super) struct GramRun<'a> {
    pub gpu: &'a Gpu,
    pub upload: Upload<'a>,
    /// The number of terms, whether they are sent or resident.
    pub terms: usize,
    pub timed: bool,
}

/// A submission whose values have been staged.
pub(super) struct StagedSubmission<'a> {
    pub submission: Submission<'a>,
    pub load: Load,
    pub sent: Buffer,
    /// By packet.
    pub segments: Vec<Vec<Segment>>,
}

impl<'a> GramRun<'a> {
    /// `sent` has the columns that are read on the host.
    pub fn plan(self, sent: &Batch<'_>, blocks: Vec<Block>) -> Vec<BlockPlan> {
        let plan = |reader: &mut Reader<'_>, block| BlockPlan::new(block, reader, self.upload, self.terms);
        spread(blocks).map_with(|| Reader::new(sent, 0..0), plan)
    }

    /// Packs a submission whose columns will start at the value `base` of their buffer. Also returns each packet's
    /// checksums.
    pub fn fill(
        self,
        sent: &Batch<'_>,
        plan: &SubmissionPlan<'_>,
        base: usize,
        timer: &StageTimer,
    ) -> Result<(StagedSubmission<'a>, Vec<PacketChecksums>)> {
        let (mut submission, load) = (self.gpu.submission(), plan.load);
        let (mut segments, mut checksums) = (Vec::new(), Vec::new());
        let buffer = submission.stage(8 * load.sent, |mut view| {
            let chunks = plan.packets.iter().map(|placed| (placed, take(&mut view, 8 * placed.packet.load.sent)));
            let scratch = || (Reader::new(sent, 0..0), Packer::default());
            let packed = spread(chunks).map_with(scratch, |(reader, packer), (placed, out)| {
                timer.time(|| self.fill_packet(reader, packer, placed, base, out))
            });
            let written;
            (written, (segments, checksums)) = packed.into_iter().unzip();
            written
        })?;
        Ok((StagedSubmission { submission, load, sent: buffer, segments }, checksums))
    }

    /// Returns the bytes of the submission that it wrote, which narrow columns make fewer than planned.
    fn fill_packet(
        self,
        reader: &mut Reader<'_>,
        packer: &mut Packer,
        placed: &PlacedPacket<'_>,
        base: usize,
        mut out: WriteOnly<'_, [u8]>,
    ) -> (Range<usize>, (Vec<Segment>, PacketChecksums)) {
        placed.plan.block.open(reader);
        let (mut checksums, mut segments) =
            (PacketChecksums::default(), Vec::with_capacity(placed.packet.pieces.len()));
        let (mut start, mut end) = (placed.start, placed.start.sent);
        for piece in &placed.packet.pieces {
            let (part, rows) = (placed.plan.parts.get(piece.part), piece.rows.len());
            let load = self.upload.load(self.terms, part.targets.len(), rows);
            let room = out.slice(8 * (end - placed.start.sent)..);
            let bytes = packer.pack(reader, (part, piece.rows.clone()), self.upload, &mut checksums, room);
            let design_start =
                self.upload.design().map_or(0, |design| design.place(part.group, piece.rows.start).start);
            segments.push(Segment {
                first_tile: start.tiles as u32,
                rows: rows.next_multiple_of(2) as u32,
                stride: stride(rows) as u32,
                targets: self.upload.right_columns(part.targets.len()) as u32,
                start: (base + start.held) as u32,
                design_start: design_start as u32,
                sent_start: end as u32,
                narrow: (bytes < 8 * load.sent).into(),
            });
            start += load;
            end += bytes / 8;
        }
        (8 * placed.start.sent..8 * end, (segments, checksums))
    }

    /// `design` is the buffer of a resident design that the submission reads or, if it is one, writes.
    pub fn submit(self, staged: StagedSubmission<'a>, design: Option<&Buffer>) -> Result<Readback<'a>> {
        let (Self { gpu, upload, terms, timed }, StagedSubmission { mut submission, load, sent, segments }) =
            (self, staged);
        let header = GramHeader {
            segment_count: load.segments as u32,
            tile_count: load.tiles as u32,
            terms: terms as u32,
            held_terms: upload.tiling(terms).held_terms() as u32,
            sent_terms: if upload.design().is_some() { 0 } else { terms as u32 },
        };
        let table = segments.iter().map(|segments| bytemuck::cast_slice(segments));
        let job =
            submission.stage_parts(&[bytemuck::bytes_of(&header)].into_iter().chain(table).collect::<Vec<_>>())?;

        let narrow = segments.iter().flatten().any(|segment| segment.narrow != 0);
        let columns = match (upload, design) {
            (Upload::Design(_), Some(design)) => design.clone(),
            (Upload::Everything(_) | Upload::Targets(_), _) if !narrow => sent.clone(),
            _ => submission.scratch(8 * load.held)?,
        };
        let entry_bytes = 4 * load.tiles * upload.kernel().entry_bytes();
        let entries =
            (!matches!(upload, Upload::Design(_))).then(|| submission.readback_buffer(entry_bytes)).transpose()?;

        let pipeline = |shader| gpu.pipeline(&upload.kernel().source(shader));
        let by_segment = [load.segments, BUSY_WORKGROUPS.min(load.held / WORKGROUP + 1).div_ceil(load.segments)];
        let (mut dispatches, mut left) = (Vec::new(), design.unwrap_or(&columns));
        if columns != sent {
            dispatches.push((pipeline(Shader::Widen), vec![&job, &sent, &sent, &columns], by_segment));
        }
        if let Upload::Weights(_) = upload {
            dispatches.push((pipeline(Shader::Weigh), vec![&job, left, &columns], by_segment));
            left = &columns;
        }
        if let Some(entries) = &entries {
            let workgroups = [load.tiles.div_ceil(WORKGROUP), 1];
            dispatches.push((pipeline(Shader::Gram), vec![&job, left, &columns, entries], workgroups));
        }
        submission.submit(&dispatches, timed)
    }

    /// Submits `copies` copies of one segment with one target, whose encoded columns are `values`.
    pub fn submit_copies(self, values: &[u64], rows: usize, copies: usize) -> Result<Readback<'a>> {
        let one = self.upload.load(self.terms, 1, rows);
        let segment = |index: usize| Segment {
            first_tile: (index * one.tiles) as u32,
            rows: rows.next_multiple_of(2) as u32,
            stride: stride(rows) as u32,
            targets: 1,
            ..bytemuck::Zeroable::zeroed()
        };
        let (mut submission, load) =
            (self.gpu.submission(), Load { segments: copies, tiles: copies * one.tiles, ..one });
        let sent = submission.stage_parts(&[bytemuck::cast_slice(values)])?;
        self.submit(
            StagedSubmission { submission, load, sent, segments: vec![(0..copies).map(segment).collect()] },
            None,
        )
    }
}
