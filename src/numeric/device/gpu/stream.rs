//! Drives a batch through the GPU.
//!
//! One thread keeps the ring turning, and all of them pack. Each block that has come back whole
//! becomes a task of its own, which is solved while later submissions are packed and run. So a
//! submission with three wide groups still keeps every core busy.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use super::{
    Feed, Gpu,
    pack::{Receipts, Record},
    plan::{Placed, submissions},
    ring::{Flight, RING},
    send::Work,
    unpack::Returned,
};
use crate::{
    base::{
        error::Result,
        parallel::{join, spread},
    },
    numeric::{
        batch::{Batch, Reader},
        device::NewSink,
        fits::{Route, Sheet},
        moments::Pairwise,
    },
};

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
pub(super) struct Clock(AtomicU64);

impl Clock {
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        self.0.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }

    fn mean(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed)) / rayon::current_num_threads() as u32
    }
}

/// A packet that has come back.
struct Arrival<'a> {
    placed: &'a Placed<'a>,
    receipts: Receipts,
    entries: Vec<u8>,
}

/// A block of which some packets have come back.
struct Landing<'a, 'b> {
    sheet: &'a mut Sheet<'b>,
    /// Those that are not yet in `sum`.
    arrivals: Vec<Arrival<'a>>,
    sum: Pairwise,
}

struct Run<'a, 'b> {
    work: Work<'a>,
    batch: &'a Batch<'a>,
    new_sink: NewSink<'b>,
    solving: Clock,
}

impl Gpu {
    /// Hands the moments of every part in the sheets' blocks to a sink. The batch must have a
    /// term. After an error, or if it is cancelled, some sheets are unfinished.
    pub fn moments(
        &self,
        batch: &Batch<'_>,
        feed: Feed<'_>,
        sheets: &mut [Sheet<'_>],
        timed: bool,
        new_sink: NewSink<'_>,
    ) -> Result<Stages> {
        self.healthy()?;
        let (start, packing, mut kernel) = (Instant::now(), Clock::default(), None);
        let work = Work { gpu: self, feed, terms: batch.terms.width(), timed };
        let run = &Run { work, batch, new_sink, solving: Clock::default() };
        let sent = feed.design().map_or_else(|| batch.clone(), |design| design.stand_in(batch));
        let plans = work.plan(&sent, sheets.iter().map(|sheet| sheet.block.clone()).collect());
        let submissions = submissions(&plans);

        let mut blocks =
            sheets.iter_mut().map(|sheet| Landing { sheet, arrivals: Vec::new(), sum: Pairwise::default() });
        let (mut open, mut waiting, mut running) = (blocks.next(), submissions.iter(), VecDeque::new());
        // Blocks that have come back whole. This thread helps with these alone: were it to take up any
        // of the pool's tasks, a caller's other fits would pile up on its stack.
        let landed = Mutex::new(VecDeque::<Landing<'_, '_>>::new());
        let queue = || landed.lock().unwrap_or_else(PoisonError::into_inner);
        let solve_one = || {
            let next = queue().pop_front();
            next.into_iter()
                .filter(|block| batch.progress.advance(block.sheet.block.fits()).is_ok())
                .for_each(|mut block| run.absorb(&mut block));
        };
        rayon::in_place_scope(|scope| {
            while (waiting.len() > 0 || !running.is_empty()) && batch.progress.proceed().is_ok() {
                let mut arrivals = Vec::new();
                if (running.len() == RING || waiting.len() == 0)
                    && let Some((flight, packets, receipts)) = running.pop_front()
                {
                    let time;
                    (arrivals, time) = run.land(flight, packets, receipts, &solve_one)?;
                    kernel = time.map(|time| time + kernel.unwrap_or_default());
                }
                let next = waiting.next();
                let (filled, ()) = join(
                    || next.map(|submission| work.fill(&sent, submission, 0, &packing)).transpose(),
                    // A long group is summed as it comes, so that its products do not pile up.
                    || open.iter_mut().for_each(|block| run.absorb(block)),
                );
                // Nor may those of many blocks, where solving is the slowest stage.
                while queue().len() > rayon::current_num_threads() {
                    solve_one();
                }
                // These tasks keep the other threads busy while this one submits and waits.
                for arrival in arrivals {
                    let whole = arrival.placed.ends_block;
                    open.as_mut().expect("each packet has its block").arrivals.push(arrival);
                    if whole && let Some(block) = std::mem::replace(&mut open, blocks.next()) {
                        queue().push_back(block);
                        scope.spawn(|_| solve_one());
                    }
                }
                if let Some((submission, (filled, receipts))) = next.zip(filled?) {
                    let design = feed.design().map(|design| &design.buffers[submission.buffer]);
                    running.push_back((work.submit(filled, design)?, &submission.packets[..], receipts));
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
    /// Copies each packet's products out of a submission, so that its buffers can take their next turn.
    fn land(
        &self,
        flight: Flight<'_>,
        packets: &'a [Placed<'a>],
        receipts: Vec<Receipts>,
        solve_one: &dyn Fn(),
    ) -> Result<(Vec<Arrival<'a>>, Option<Duration>)> {
        let tile_bytes = 4 * self.work.feed.kernel().entry_bytes();
        let meanwhile = || {
            solve_one();
            Ok(())
        };
        flight.land(meanwhile, |entries| {
            let arrival = |(placed, receipts): (&'a Placed<'a>, Receipts)| {
                let entries = &entries[placed.start.tiles * tile_bytes..][..placed.packet.load.tiles * tile_bytes];
                Arrival { placed, receipts, entries: entries.to_vec() }
            };
            spread(packets.iter().zip(receipts)).map(arrival)
        })
    }

    /// Adds a block's arrivals to its sum, and answers each part that is complete. A wrong
    /// checksum becomes the GPU's fault.
    fn absorb(&self, block: &mut Landing<'_, '_>) {
        let Work { gpu, feed, terms, .. } = self.work;
        let (tiling, mut records) = (feed.tiling(terms), Vec::<Record>::new());
        let (mut sink, mut reader) = ((self.new_sink)(), Reader::new(self.batch, block.sheet.block.targets.clone()));
        self.solving.time(|| {
            for Arrival { placed, receipts, entries } in block.arrivals.drain(..).take_while(|_| gpu.healthy().is_ok())
            {
                let (mut tile, mut sent) = (0, receipts.records.iter().copied());
                for (piece, receipt) in placed.packet.pieces.iter().zip(&receipts.segments) {
                    let (part, rows) = (placed.plan.parts.get(piece.part), piece.rows.len());
                    let right = feed.right_columns(part.targets.len());
                    records.clear();
                    records
                        .extend(feed.design().map_or(&[][..], |design| design.records(part.group, piece.rows.start)));
                    records.extend(sent.by_ref().take(terms + right - records.len()));
                    let entries = &entries[4 * tile * feed.kernel().entry_bytes()..];
                    tile += tiling.tiles(right);

                    if !(Returned { feed, tiling, rows, receipt, records: &mut records, entries })
                        .unpack(block.sum.next())
                    {
                        return drop(gpu.fail("a result does not match its checksum"));
                    }
                    block.sum.push();
                    if piece.rows.end == self.batch.rows_of(part.group).end {
                        sink.buffer().copy(block.sum.total());
                        sink.accept(&mut reader, part, Route::Gpu, block.sheet);
                    }
                }
            }
            sink.flush(&mut reader, Route::Gpu, block.sheet);
        });
        block.sum.release();
    }
}
