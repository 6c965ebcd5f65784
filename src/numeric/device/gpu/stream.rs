//! Drives a batch through the GPU. All threads fill one submission, then solve an earlier one
//! while it runs.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use rayon::prelude::*;
use wgpu::WriteOnly;

use super::{
    Feed, Gpu,
    job::{Load, Segment},
    pack::{Packer, Receipts, Record},
    plan::{BlockPlan, Placed, Submission, submissions},
    ring::{RING, Slot, Work},
    unpack::Returned,
};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Block, Part, Reader},
        fits::Sheet,
        moments::{Moments, Pairwise},
    },
};

/// Where the time of a run went. The host does one of the first three at a time.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stages {
    /// Reading rows: on the CPU into moments, for a GPU into its buffers.
    pub rows: Duration,
    /// Waiting for the GPU.
    pub wait: Duration,
    /// Solving, which for a GPU includes checking what it returned.
    pub solve: Duration,
    /// The shaders alone, by the GPU's own clock if it has one. It overlaps the others.
    pub kernel: Option<Duration>,
}

impl Gpu {
    /// Hands the moments of every part in the sheets' blocks to `answer`. The batch must have a
    /// term. After an error, or if it is cancelled, some sheets are unfinished.
    pub fn moments(
        &self,
        batch: &Batch<'_>,
        feed: Feed<'_>,
        sheets: &mut [Sheet<'_>],
        timed: bool,
        answer: impl Fn(Part<'_>, &Moments, &mut Sheet<'_>) + Sync,
    ) -> Result<Stages> {
        self.healthy()?;
        let (mut stages, mut clock) = (Stages::default(), Instant::now());
        let mut lap = || std::mem::replace(&mut clock, Instant::now()).elapsed();
        let terms = batch.terms.width();
        let sent = feed.design().map_or_else(|| batch.clone(), |design| design.stand_in(batch));
        let blocks: Vec<Block> = sheets.iter().map(|sheet| sheet.block.clone()).collect();
        let run = Run { gpu: self, sent: &sent, blocks: &blocks, feed, terms };
        let plans: Vec<BlockPlan> = blocks
            .par_iter()
            .map_init(|| Reader::new(&sent, 0..0), |reader, block| BlockPlan::new(block, reader, feed, terms))
            .collect();
        let submissions = submissions(&plans);
        let room = submissions.iter().fold(Load::default(), |room, submission| room.with(submission.load, usize::max));
        let work = |submission: &Submission<'_>| Work {
            kernel: feed.kernel(),
            tiling: feed.tiling(terms),
            load: submission.load,
            design: feed.design().map(|design| &design.buffers[submission.buffer]),
            timed,
        };

        let mut sums: Vec<Pairwise> = blocks.iter().map(|_| Pairwise::default()).collect();
        let (mut waiting, mut counted) = (submissions.iter(), 0);
        let mut running: VecDeque<(&Submission<'_>, Slot, Vec<Receipts>)> = VecDeque::new();
        loop {
            for submission in waiting.by_ref().take(RING - running.len()) {
                let mut slot = self.take_slot(room)?;
                let receipts =
                    slot.fill(self, work(submission), |values, table| run.fill(submission, values, table))?;
                slot.submit(self, work(submission))?;
                running.push_back((submission, slot, receipts));
            }
            stages.rows += lap();
            let Some((submission, slot, receipts)) = running.pop_front() else {
                return Ok(stages);
            };
            slot.wait(self)?;
            stages.wait += lap();
            let collect = |entries: &[u8]| run.collect(submission, &receipts, entries, sheets, &mut sums, &answer);
            if let Some(time) = slot.read(self, work(submission), collect)? {
                *stages.kernel.get_or_insert_default() += time;
            }
            self.return_slot(slot);
            let last = submission.packets[submission.packets.len() - 1].block;
            let finished = blocks[std::mem::replace(&mut counted, last)..last].iter().map(Block::fits).sum();
            if batch.progress.advance(finished).is_err() {
                return Ok(stages);
            }
            stages.solve += lap();
        }
    }
}

struct Run<'a> {
    gpu: &'a Gpu,
    /// The columns that are read on the host.
    sent: &'a Batch<'a>,
    blocks: &'a [Block],
    feed: Feed<'a>,
    terms: usize,
}

impl Run<'_> {
    fn fill(
        &self,
        submission: &Submission<'_>,
        mut values: WriteOnly<'_, [u8]>,
        mut table: WriteOnly<'_, [u8]>,
    ) -> Vec<Receipts> {
        let shares = submission.packets.iter().map(|placed| {
            let load = placed.packet.load;
            (placed, take(&mut values, 8 * load.values), take(&mut table, load.segments * size_of::<Segment>()))
        });
        let scratch = || (Reader::new(self.sent, 0..0), Packer::default());
        let shares: Vec<_> = shares.collect();
        shares
            .into_par_iter()
            .map_init(scratch, |(reader, packer), (placed, values, table)| {
                self.fill_packet(reader, packer, placed, values, table)
            })
            .collect()
    }

    fn fill_packet(
        &self,
        reader: &mut Reader<'_>,
        packer: &mut Packer,
        placed: &Placed<'_>,
        mut values: WriteOnly<'_, [u8]>,
        mut table: WriteOnly<'_, [u8]>,
    ) -> Receipts {
        self.blocks[placed.block].open(reader);
        let (mut receipts, mut start) = (Receipts::default(), placed.start);
        for piece in &placed.packet.pieces {
            let (part, rows) = (placed.parts.get(piece.part), piece.rows.len());
            let bytes = packer.pack(reader, part, piece.rows.clone(), self.feed, &mut receipts);
            take(&mut values, bytes.len()).copy_from_slice(bytes);

            let design_start = self.feed.design().map_or(0, |design| design.place(part.group, piece.rows.start).start);
            let (term_start, target_start) = match self.feed {
                Feed::Everything(_) => (start.values, start.values + self.terms * rows),
                Feed::Targets(_) => (design_start, start.values),
                Feed::Weights(_) => (start.weighted, start.values),
            };
            let segment = Segment {
                first_tile: start.tiles as u32,
                rows: rows as u32,
                targets: self.feed.right_columns(part.targets.len()) as u32,
                term_start: term_start as u32,
                target_start: target_start as u32,
                design_start: design_start as u32,
            };
            take(&mut table, size_of::<Segment>()).copy_from_slice(bytemuck::bytes_of(&segment));
            start += self.feed.load(self.terms, part.targets.len(), rows);
        }
        receipts
    }

    /// Adds a submission's segments to their blocks' sums, and answers each part that is complete.
    fn collect(
        &self,
        submission: &Submission<'_>,
        receipts: &[Receipts],
        entries: &[u8],
        sheets: &mut [Sheet<'_>],
        sums: &mut [Pairwise],
        answer: &(impl Fn(Part<'_>, &Moments, &mut Sheet<'_>) + Sync),
    ) -> Result<()> {
        let packets: Vec<_> = submission.packets.iter().zip(receipts).collect();
        let by_block: Vec<_> = packets.chunk_by(|(a, _), (b, _)| a.block == b.block).collect();
        let first = submission.packets[0].block;
        let blocks = by_block.par_iter().zip(&mut sheets[first..]).zip(&mut sums[first..]);
        blocks.try_for_each(|((packets, sheet), sum)| {
            for (placed, receipts) in *packets {
                self.collect_packet(placed, receipts, entries, sum, |part, moments| answer(part, moments, sheet))?;
            }
            sum.release();
            Ok(())
        })
    }

    fn collect_packet(
        &self,
        placed: &Placed<'_>,
        receipts: &Receipts,
        entries: &[u8],
        sum: &mut Pairwise,
        mut answer: impl FnMut(Part<'_>, &Moments),
    ) -> Result<()> {
        let (feed, tiling) = (self.feed, self.feed.tiling(self.terms));
        let (mut tile, mut sent) = (placed.start.tiles, receipts.records.iter().copied());
        let mut records: Vec<Record> = Vec::new();
        for (piece, receipt) in placed.packet.pieces.iter().zip(&receipts.segments) {
            let part = placed.parts.get(piece.part);
            let right = feed.right_columns(part.targets.len());
            records.clear();
            records.extend(feed.design().map_or(&[][..], |design| design.records(part.group, piece.rows.start)));
            records.extend(sent.by_ref().take(self.terms + right - records.len()));
            let entries = &entries[4 * tile * feed.kernel().entry_bytes()..];
            tile += tiling.tiles(right);

            let returned = Returned { feed, tiling, rows: piece.rows.len(), receipt, records: &mut records, entries };
            if !returned.unpack(sum.next()) {
                return Err(self.gpu.fail("a result does not match its checksum"));
            }
            sum.push();
            if piece.rows.end == self.sent.rows_of(part.group).end {
                answer(part, sum.total());
            }
        }
        Ok(())
    }
}

/// Splits the first `bytes` off `view`.
pub(super) fn take<'a>(view: &mut WriteOnly<'a, [u8]>, bytes: usize) -> WriteOnly<'a, [u8]> {
    let (first, rest) = std::mem::take(view).split_at(bytes);
    *view = rest;
    first
}
