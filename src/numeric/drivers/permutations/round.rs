//! Permutation counts for families of tests that have the same number of rows, and so share their shuffles.

use std::{cell::RefCell, collections::VecDeque, ops::Range, sync::Arc, time::Instant};

use super::{
    Engine,
    exact::{ExactEvaluator, GroupTests, PermutationTest},
    layout::{self, TestRun, TilePlan},
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        device::{
            gpu::{MAX_IN_FLIGHT, Pace, PendingCounts, PermutationKernel},
            permute::{LANES, PermutationCounts, Shuffles, TestPack, cpu},
        },
    },
};

/// Multiplications for one pack in one step, which a slow integrated GPU does in a tenth of Windows' 2 s.
const STEP_PRODUCTS: usize = 1 << 34;

/// The same for a software adapter's first steps. It has no watchdog, so its steps grow however long they take.
const SOFTWARE_STEP_PRODUCTS: usize = 1 << 29;

/// A GPU's step is at most this fraction of the work done, so a cancelled job leaves little running. It is also at most
/// so many times its first.
const GROWTH: f64 = 0.25;
const MAX_STEP_SIZE: f64 = 32.0;

/// Shuffles that fill a workgroup. Packs are small enough for a step to have so many.
const FULL_STEP: usize = 64;

/// For one test: shuffles in which its own statistic, and its family's largest, is at least the observed one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Exceedances {
    pub per_test: u32,
    pub family: u32,
}

struct Family<'a> {
    group: &'a GroupTests,
    tests: &'a [PermutationTest],
    /// The tests that are computed in f64 alone.
    exact: Vec<usize>,
    /// The lanes that hold its other tests.
    positions: Vec<LanePosition>,
    sorted_thresholds: Vec<f64>,
}

/// Where a run of tests lies in the packs, and its residual degrees of freedom.
struct LanePosition {
    pack: usize,
    tile: usize,
    lane: usize,
    df: f64,
}

pub(super) struct PermutationRound<'a> {
    engine: Engine<'a>,
    progress: &'a Progress,
    rows: usize,
    families: Vec<Family<'a>>,
    packs: Vec<(TestPack, Vec<TilePlan<'a>>)>,
}

impl Engine<'_> {
    fn is_software(self) -> bool {
        matches!(self, Self::Gpu(gpu) if gpu.adapter.is_software())
    }

    fn step_products(self) -> usize {
        if self.is_software() { SOFTWARE_STEP_PRODUCTS } else { STEP_PRODUCTS }
    }
}

impl<'a> PermutationRound<'a> {
    pub fn new(
        families: &[(&'a GroupTests, &'a [PermutationTest])],
        engine: Engine<'a>,
        progress: &'a Progress,
    ) -> Result<Self> {
        let (rows, mut runs) = (families[0].0.rows, Vec::new());
        let family = |(family, &(group, tests)): (usize, &(&'a GroupTests, &'a [PermutationTest]))| {
            let mut first = 0;
            for same in tests.chunk_by(|a, b| a.design == b.design) {
                runs.push(TestRun {
                    design: &group.designs[same[0].design],
                    family,
                    first,
                    tests: same,
                    needs_maxima: tests.len() > 1,
                });
                first += same.len();
            }
            let mut sorted_thresholds: Vec<f64> = tests.iter().map(|test| test.threshold).collect();
            sorted_thresholds.sort_unstable_by(f64::total_cmp);
            Family { group, tests, exact: Vec::new(), positions: Vec::new(), sorted_thresholds }
        };
        let mut families: Vec<Family<'_>> = families.iter().enumerate().map(family).collect();
        let (plans, exact) = match engine {
            Engine::Exact => (Vec::new(), runs),
            _ => layout::arrange(runs, rows, engine.step_products() / FULL_STEP),
        };
        exact.iter().for_each(|run| families[run.family].exact.extend(run.first..run.first + run.tests.len()));
        for (pack, plans) in plans.iter().enumerate() {
            for (tile, plan) in plans.iter().enumerate() {
                for (lane, run) in plan.runs.iter().enumerate() {
                    families[run.family].positions.push(LanePosition { pack, tile, lane, df: run.design.df });
                }
            }
        }
        let packs = spread(plans).try_map(|plans| Ok((layout::pack(&plans, rows, progress)?, plans)));
        Ok(Self { engine, progress, rows, families, packs: packs? })
    }

    pub fn tests(&self) -> impl Iterator<Item = &PermutationTest> {
        self.families.iter().flat_map(|family| family.tests)
    }

    /// The counts of each of [`Self::tests`]. After each step, `done` is called with its number of shuffles.
    pub fn count(&self, seed: u64, shuffles: usize, done: impl Fn(usize) -> Result<()>) -> Result<Vec<Exceedances>> {
        let mut kernels = Vec::new();
        for (pack, _) in &self.packs {
            self.progress.proceed()?;
            kernels.push(if let Engine::Gpu(gpu) = self.engine { PermutationKernel::new(gpu, pack)? } else { None });
        }
        // Each step has a task for each pack, and a last task that adds up their counts.
        let (is_paced, mut next) = (!kernels.is_empty() && kernels.iter().all(Option::is_some), 0);
        let pace = RefCell::new(Pace::new(if is_paced { GROWTH } else { 0.0 }));
        let steps = std::iter::from_fn(|| {
            let numbers = next..shuffles.min(next + self.step(pace.borrow().size().min(MAX_STEP_SIZE)));
            next = numbers.end;
            (!numbers.is_empty()).then(|| Arc::new(Shuffles::new(seed, self.rows, numbers)))
        });
        let tasks = steps.flat_map(|shuffles| (0..=self.packs.len()).map(move |pack| (Arc::clone(&shuffles), pack)));
        let mut begun = tasks.map(|(shuffles, pack)| {
            let pending = kernels.get(pack).and_then(Option::as_ref).map(|kernel| kernel.launch(&shuffles));
            pending.transpose().map(|pending| (shuffles, pack, pending, Instant::now()))
        });
        // Launch ahead, so that the GPU runs the next tasks while the host finishes this one.
        let (mut ahead, lead) =
            (VecDeque::new(), if kernels.iter().any(Option::is_some) { MAX_IN_FLIGHT + 1 } else { 1 });

        // `per_test` is by test. `family` at `i` counts the shuffles whose largest statistic reaches exactly the `i + 1`
        // lowest thresholds: a histogram of the null distribution of the maximum.
        let mut counts: Vec<Vec<Exceedances>> =
            self.families.iter().map(|family| vec![Exceedances::default(); family.tests.len()]).collect();
        let mut pack_counts = Vec::new();
        loop {
            ahead.extend(begun.by_ref().take(lead - ahead.len()));
            let Some((shuffles, pack, pending, submitted)) = ahead.pop_front().transpose()? else { break };
            if pack < self.packs.len() {
                pack_counts.push(self.counts(pack, &shuffles, pending)?);
            } else {
                let families = spread(self.families.iter().zip(&mut counts));
                families.try_for_each(|(family, counts)| self.add(family, &pack_counts, &shuffles, counts))?;
                pack_counts.clear();
                let size = (shuffles.len() * self.products()) as f64 / self.engine.step_products() as f64;
                pace.borrow_mut().record(size, (!self.engine.is_software()).then_some(submitted));
                done(shuffles.len())?;
            }
        }
        let finish = |(family, counts): (&Family<'_>, Vec<Exceedances>)| {
            let mut reaching = vec![0; counts.len() + 1];
            (0..counts.len()).rev().for_each(|rank| reaching[rank] = reaching[rank + 1] + counts[rank].family);
            let rank = |test: &PermutationTest| {
                family.sorted_thresholds.partition_point(|&threshold| threshold < test.threshold)
            };
            let total = |(test, Exceedances { per_test, .. })| Exceedances {
                per_test,
                family: if family.tests.len() == 1 { per_test } else { reaching[rank(test)] },
            };
            family.tests.iter().zip(counts).map(total).collect::<Vec<_>>()
        };
        Ok(self.families.iter().zip(counts).flat_map(finish).collect())
    }

    /// The multiplications for one shuffle of the largest pack, or their equal in tests that only f64 takes.
    fn products(&self) -> usize {
        let exact: usize = self.families.iter().map(|family| family.exact.len() * self.rows * 64).sum();
        self.packs.iter().map(|(pack, _)| pack.thresholds.len() * pack.plane_products()).fold(exact.max(1), usize::max)
    }

    /// Shuffles in a step of this size: their table stays within 16 MiB, their maxima within 48, and counts within 16 bits.
    fn step(&self, size: f64) -> usize {
        let maxima: usize = self.packs.iter().map(|(pack, _)| LANES * pack.tiles_with_maxima()).sum();
        let wanted = (size * self.engine.step_products() as f64) as usize / self.products();
        match wanted.min((4 << 20) / maxima.max(self.rows)).min(1 << 15) {
            few @ ..FULL_STEP => few.max(1).next_multiple_of(4),
            many => many - many % FULL_STEP,
        }
    }

    /// A pack's counts, after the comparisons that f32 left undecided have been decided in f64.
    fn counts(
        &self,
        pack: usize,
        shuffles: &Shuffles,
        pending: Option<PendingCounts<'_>>,
    ) -> Result<PermutationCounts> {
        let (pack, plans) = &self.packs[pack];
        let mut results = match pending.map(|pending| pending.counts(shuffles, self.progress)).transpose()? {
            Some(Some(results)) => results,
            _ => cpu::counts(pack, shuffles, self.progress)?,
        };
        let holds = |evaluator: &mut ExactEvaluator<'_>, &[index, shuffle]: &[u32; 2]| {
            let (plane, lane) = (index as usize / LANES, index as usize % LANES);
            let tile = pack.tile_of(plane);
            let run = &plans[tile].runs[lane];
            let test = &run.tests[plane - pack.tiles[tile].planes.start];
            Ok(evaluator.statistic(run.design, test, shuffles.get(shuffle as usize))? >= test.threshold)
        };
        let outcomes =
            spread(&results.undecided).at_least(16).try_map_with(|| ExactEvaluator::new(self.progress), holds);
        for (&[index, _], holds) in results.undecided.iter().zip(outcomes?) {
            results.counts[index as usize] += u32::from(holds);
        }
        Ok(results)
    }

    fn run(&self, position: &LanePosition) -> &TestRun<'a> {
        &self.packs[position.pack].1[position.tile].runs[position.lane]
    }

    fn add(
        &self,
        family: &Family<'_>,
        pack_counts: &[PermutationCounts],
        shuffles: &Shuffles,
        counts: &mut [Exceedances],
    ) -> Result<()> {
        for position in &family.positions {
            let (run, planes) = (self.run(position), self.packs[position.pack].0.tiles[position.tile].planes.clone());
            for (counts, plane) in counts[run.first..][..run.tests.len()].iter_mut().zip(planes) {
                counts.per_test += pack_counts[position.pack].counts[plane * LANES + position.lane];
            }
        }
        if family.tests.len() == 1 && family.exact.is_empty() {
            return Ok(());
        }
        let some = |range: Range<usize>| {
            let (mut counts, mut evaluator) =
                (vec![Exceedances::default(); family.tests.len()], ExactEvaluator::new(self.progress));
            for shuffle in range {
                let mut largest = f64::NEG_INFINITY;
                for &number in &family.exact {
                    let test = &family.tests[number];
                    let statistic =
                        evaluator.statistic(&family.group.designs[test.design], test, shuffles.get(shuffle))?;
                    counts[number].per_test += u32::from(statistic >= test.threshold);
                    largest = largest.max(statistic);
                }
                if let Some(rank) =
                    self.reached(family, largest, pack_counts, shuffles, shuffle, &mut evaluator)?.checked_sub(1)
                {
                    counts[rank].family += 1;
                }
            }
            Ok(counts)
        };
        let ranges: Vec<_> =
            segments(0..shuffles.len(), shuffles.len().div_ceil(rayon::current_num_threads())).collect();
        for more in spread(ranges).try_map(some)? {
            counts.iter_mut().zip(more).for_each(|(sum, more)| {
                *sum = Exceedances { per_test: sum.per_test + more.per_test, family: sum.family + more.family }
            });
        }
        Ok(())
    }

    /// How many of the family's thresholds its largest statistic reaches under one shuffle. `exact` is the largest
    /// statistic of its f64 tests. Other tests are recomputed in f64 only if their bounds straddle a threshold.
    fn reached(
        &self,
        family: &Family<'_>,
        exact: f64,
        pack_counts: &[PermutationCounts],
        shuffles: &Shuffles,
        shuffle: usize,
        evaluator: &mut ExactEvaluator<'_>,
    ) -> Result<usize> {
        let reached = |statistic: f64| family.sorted_thresholds.partition_point(|&threshold| threshold <= statistic);
        let maxima =
            |position: &LanePosition| &pack_counts[position.pack].maxima[position.tile * shuffles.len() + shuffle];
        // t² = df·r² / (1 − r²).
        let statistic = |df: f64, r_squared: f32| df * f64::from(r_squared) / (1.0 - f64::from(r_squared)).max(0.0);
        let [mut low, mut high] = [exact; 2];
        for alike in family.positions.chunk_by(|a, b| a.df == b.df) {
            let [lower, upper] = alike.iter().fold([0.0_f32; 2], |[lower, upper], position| {
                [lower.max(maxima(position).low[position.lane]), upper.max(maxima(position).high[position.lane])]
            });
            (low, high) = (low.max(statistic(alike[0].df, lower)), high.max(statistic(alike[0].df, upper)));
        }
        let mut min_reached = reached(low);
        if let Some(&next) = family.sorted_thresholds.get(min_reached).filter(|&&next| next <= high) {
            let may_reach =
                |position: &LanePosition, bounds: &[f32]| statistic(position.df, bounds[position.lane]) >= next;
            for position in family.positions.iter().filter(|position| may_reach(position, &maxima(position).high)) {
                let (run, plane) = (self.run(position), maxima(position).plane(position.lane));
                let is_open = may_reach(position, &maxima(position).second);
                for test in if is_open { run.tests } else { run.tests.get(plane..=plane).unwrap_or_default() } {
                    min_reached =
                        min_reached.max(reached(evaluator.statistic(run.design, test, shuffles.get(shuffle))?));
                }
            }
        }
        Ok(min_reached)
    }
}
