//! Forms the moments of a batch on the GPU, in a pipeline of submissions.
//!
//! One thread submits and reads back, and all threads pack. Each block whose products have all been read back becomes a
//! task, which is solved while later submissions are packed and run. So a submission with three wide groups still keeps
//! every core busy.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use super::{
    Gpu, Pace, Upload,
    job::Load,
    pack::{ColumnRecord, PacketChecksums},
    plan::{PlacedPacket, SubmissionPlan, packets},
    send::GramRun,
    submission::{MAX_IN_FLIGHT, Readback},
    unpack::SegmentProducts,
};
use crate::{
    base::{
        error::Result,
        parallel::{join, spread},
        vectors::vectorised,
    },
    numeric::{
        batch::{Batch, Reader},
        device::NewSink,
        fits::{OutputBlock, Route},
        moments::Pairwise,
    },
};

/// A submission is at most this fraction of what a run has sent: buffers of 64 MB come only after 1 GB.
const GROWTH: f64 = 1.0 / 16.0;

/// Where the time of a run went. The first three are the mean thread's, and add up to the run.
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

/// Adds up the nanoseconds that threads spend on one stage.
#[derive(Default)]
pub(super) struct StageTimer(AtomicU64);

impl StageTimer {
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        self.0.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }

    fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed)) / rayon::current_num_threads() as u32
    }
}

/// The products of one packet, and the checksums that they must match.
struct PacketProducts<'a> {
    placed: PlacedPacket<'a>,
    checksums: PacketChecksums,
    entries: Vec<f64>,
}

/// A block of which some packets have been read back.
struct PendingBlock<'a, 'b> {
    output: &'a mut OutputBlock<'b>,
    /// The packets that are not yet in `sum`.
    received: Vec<PacketProducts<'a>>,
    sum: Pairwise,
}

struct Run<'a, 'b> {
    work: GramRun<'a>,
    batch: &'a Batch<'a>,
    new_sink: NewSink<'b>,
    solving: StageTimer,
}

impl Gpu {
    /// Hands the moments of every part in the output blocks to a sink. The batch must have a
    /// term. After an error, or if it is cancelled, some output blocks are unfinished.
    pub fn moments(
        &self,
        batch: &Batch<'_>,
        upload: Upload<'_>,
        outputs: &mut [OutputBlock<'_>],
        timed: bool,
        new_sink: NewSink<'_>,
    ) -> Result<Stages> {
        self.healthy()?;
        let (start, packing, mut kernel) = (Instant::now(), StageTimer::default(), None);
        let work = GramRun { gpu: self, upload, terms: batch.terms.width(), timed };
        let run = &Run { work, batch, new_sink, solving: StageTimer::default() };
        let sent = upload.design().map_or_else(|| batch.clone(), |design| design.probe_batch(batch));
        let plans = work.plan(&sent, outputs.iter().map(|output| output.block.clone()).collect());
        let mut pace = Pace::new(GROWTH);

        let mut blocks =
            outputs.iter_mut().map(|output| PendingBlock { output, received: Vec::new(), sum: Pairwise::default() });
        let (mut open, mut waiting, mut running) =
            (blocks.next(), packets(&plans), VecDeque::<(_, SubmissionPlan<'_>, _, _)>::new());
        // Blocks whose packets have all been read back. This thread solves only these: if it took any of the pool's
        // tasks, a caller's other fits would pile up on its stack.
        let complete = Mutex::new(VecDeque::<PendingBlock<'_, '_>>::new());
        let queue = || complete.lock().unwrap_or_else(PoisonError::into_inner);
        let solve_one = || {
            let next = queue().pop_front();
            next.into_iter()
                .filter(|block| batch.progress.advance(block.output.block.fits()).is_ok())
                .for_each(|mut block| run.absorb(&mut block));
        };
        rayon::in_place_scope(|scope| {
            while (!waiting.is_empty() || !running.is_empty()) && batch.progress.proceed().is_ok() {
                let mut received = Vec::new();
                if (running.len() == MAX_IN_FLIGHT || waiting.is_empty())
                    && let Some((readback, plan, checksums, submitted)) = running.pop_front()
                {
                    let time;
                    (received, time) = run.read(readback, plan.packets, checksums, &solve_one)?;
                    pace.record(plan.load.size(), Some(submitted));
                    kernel = time.map(|time| time + kernel.unwrap_or_default());
                }
                let next = SubmissionPlan::take(&mut waiting, Load::limit(pace.size()));
                let (staged, ()) = join(
                    || next.as_ref().map(|submission| work.fill(&sent, submission, 0, &packing)).transpose(),
                    // A long group is summed as it comes, so that its products do not pile up.
                    || open.iter_mut().for_each(|block| run.absorb(block)),
                );
                // Where solving is the slowest stage, this bounds the memory of the blocks that wait.
                while queue().len() > rayon::current_num_threads() {
                    solve_one();
                }
                // These tasks keep the other threads busy while this one submits and waits.
                for products in received {
                    let whole = products.placed.ends_block;
                    open.as_mut().expect("each packet has its block").received.push(products);
                    if whole && let Some(block) = std::mem::replace(&mut open, blocks.next()) {
                        queue().push_back(block);
                        scope.spawn(|_| solve_one());
                    }
                }
                if let Some((submission, (staged, checksums))) = next.zip(staged?) {
                    let design = upload.design().map(|design| &design.buffers[submission.buffer]);
                    running.push_back((work.submit(staged, design)?, submission, checksums, Instant::now()));
                }
            }
            Ok::<_, crate::base::error::Error>(())
        })?;
        self.healthy()?;
        let (rows, solve) = (packing.mean(), run.solving.mean());
        Ok(Stages { rows, wait: start.elapsed().saturating_sub(rows + solve), solve, kernel })
    }
}

impl<'a> Run<'a, '_> {
    /// Copies each packet's products out of a submission, so that its buffers can be reused.
    fn read(
        &self,
        readback: Readback<'_>,
        packets: Vec<PlacedPacket<'a>>,
        checksums: Vec<PacketChecksums>,
        solve_one: &dyn Fn(),
    ) -> Result<(Vec<PacketProducts<'a>>, Option<Duration>)> {
        let tile_bytes = 4 * self.work.upload.kernel().entry_bytes();
        let meanwhile = || {
            solve_one();
            Ok(())
        };
        readback.read(meanwhile, |entries| {
            let products = |(placed, checksums): (PlacedPacket<'a>, PacketChecksums)| {
                let entries = &entries[placed.start.tiles * tile_bytes..][..placed.packet.load.tiles * tile_bytes];
                PacketProducts { placed, checksums, entries: self.work.upload.kernel().decode(entries) }
            };
            spread(packets.into_iter().zip(checksums)).map(products)
        })
    }

    /// Adds the packets that a block has received to its sum, and passes on each part that is complete. A wrong
    /// checksum is recorded as the GPU's fault.
    fn absorb(&self, block: &mut PendingBlock<'_, '_>) {
        let GramRun { gpu, upload, terms, .. } = self.work;
        let (tiling, mut records, mut scratch) = (upload.tiling(terms), Vec::<ColumnRecord>::new(), Default::default());
        let (mut sink, mut reader) = ((self.new_sink)(), Reader::new(self.batch, block.output.block.targets.clone()));
        self.solving.time(|| {
            for PacketProducts { placed, checksums, entries } in
                block.received.drain(..).take_while(|_| gpu.healthy().is_ok())
            {
                let (mut tile, mut sent) = (0, checksums.records.iter().copied());
                for (piece, expected) in placed.packet.pieces.iter().zip(&checksums.segments) {
                    let (part, rows) = (placed.plan.parts.get(piece.part), piece.rows.len());
                    let right = upload.right_columns(part.targets.len());
                    records.clear();
                    records
                        .extend(upload.design().map_or(&[][..], |design| design.records(part.group, piece.rows.start)));
                    records.extend(sent.by_ref().take(terms + right - records.len()));
                    let entries = &entries[4 * tile..];
                    tile += tiling.tiles(right);

                    let (records, scratch, out) = (&mut records[..], &mut scratch, block.sum.next());
                    let products = SegmentProducts { upload, tiling, rows, expected, records, entries, scratch };
                    if !vectorised(
                        #[inline(always)]
                        || products.unpack(out),
                    ) {
                        return drop(gpu.fail("a result does not match its checksum"));
                    }
                    block.sum.push();
                    if piece.rows.end == self.batch.rows_of(part.group).end {
                        sink.buffer().copy(block.sum.total());
                        sink.accept(&mut reader, part, Route::Gpu, block.output);
                    }
                }
            }
            sink.flush(&mut reader, Route::Gpu, block.output);
        });
        block.sum.release();
    }
}
