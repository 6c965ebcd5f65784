//! Counts for families that have equally many rows, and so share their shuffles.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use super::{
    Engine,
    exact::{Group, Judge, Test},
    layout::{self, Draft, Strand},
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        batch::segments,
        device::{
            gpu::{Launched, Permuter, RING},
            tally::{LANES, Pack, Shuffles, Tally, cpu},
        },
    },
};

/// Multiplications for one pack in one step, which a slow integrated GPU does in a tenth of Windows' 2 s.
const STEP_PRODUCTS: usize = 1 << 34;

/// The same for a software adapter, so that little is left running when a job is cancelled.
const SOFTWARE_STEP_PRODUCTS: usize = 1 << 27;

/// Shuffles that fill a workgroup. Packs are small enough for a step to have so many.
const FULL_STEP: usize = 64;

/// For one test: shuffles in which its own statistic, and its family's largest, is at least the observed one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub own: u32,
    pub family: u32,
}

struct Family<'a> {
    group: &'a Group,
    tests: &'a [Test],
    /// The tests that no kernel takes.
    exact: Vec<usize>,
    /// The others.
    seats: Vec<Seat>,
    sorted_thresholds: Vec<f64>,
}

/// Where a strand lies, and its degrees of freedom.
struct Seat {
    pack: usize,
    tile: usize,
    lane: usize,
    df: f64,
}

pub(super) struct Round<'a> {
    engine: Engine<'a>,
    progress: &'a Progress,
    rows: usize,
    families: Vec<Family<'a>>,
    packs: Vec<(Pack, Vec<Draft<'a>>)>,
}

impl Engine<'_> {
    fn step_products(self) -> usize {
        if matches!(self, Self::Gpu(gpu) if gpu.adapter.is_software()) { SOFTWARE_STEP_PRODUCTS } else { STEP_PRODUCTS }
    }
}

impl<'a> Round<'a> {
    pub fn new(families: &[(&'a Group, &'a [Test])], engine: Engine<'a>, progress: &'a Progress) -> Result<Self> {
        let (rows, mut runs) = (families[0].0.rows, Vec::new());
        let family = |(family, &(group, tests)): (usize, &(&'a Group, &'a [Test]))| {
            let mut first = 0;
            for same in tests.chunk_by(|a, b| a.model == b.model) {
                runs.push(Strand {
                    model: &group.models[same[0].model],
                    family,
                    first,
                    tests: same,
                    has_kin: tests.len() > 1,
                });
                first += same.len();
            }
            let mut sorted_thresholds: Vec<f64> = tests.iter().map(|test| test.threshold).collect();
            sorted_thresholds.sort_unstable_by(f64::total_cmp);
            Family { group, tests, exact: Vec::new(), seats: Vec::new(), sorted_thresholds }
        };
        let mut families: Vec<Family<'_>> = families.iter().enumerate().map(family).collect();
        let (drafts, exact) = match engine {
            Engine::Exact => (Vec::new(), runs),
            _ => layout::arrange(runs, rows, engine.step_products() / FULL_STEP),
        };
        exact.iter().for_each(|run| families[run.family].exact.extend(run.first..run.first + run.tests.len()));
        for (pack, drafts) in drafts.iter().enumerate() {
            for (tile, draft) in drafts.iter().enumerate() {
                for (lane, strand) in draft.strands.iter().enumerate() {
                    families[strand.family].seats.push(Seat { pack, tile, lane, df: strand.model.df });
                }
            }
        }
        let packs = spread(drafts).try_map(|drafts| Ok((layout::pack(&drafts, rows, progress)?, drafts)));
        Ok(Self { engine, progress, rows, families, packs: packs? })
    }

    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.families.iter().flat_map(|family| family.tests)
    }

    /// The counts of each of [`Self::tests`], and `done` is told of each step's shuffles.
    pub fn count(&self, seed: u64, shuffles: usize, done: impl Fn(usize) -> Result<()>) -> Result<Vec<Counts>> {
        let mut permuters = Vec::new();
        for (pack, _) in &self.packs {
            self.progress.proceed()?;
            permuters.push(if let Engine::Gpu(gpu) = self.engine { Permuter::new(gpu, pack)? } else { None });
        }
        // Each step has a turn for each pack, and a last one in which their tallies are added up.
        let turns = segments(0..shuffles, self.step()).flat_map(|numbers| {
            let shuffles = Arc::new(Shuffles::new(seed, self.rows, numbers));
            (0..=self.packs.len()).map(move |pack| (Arc::clone(&shuffles), pack))
        });
        let mut begun = turns.map(|(shuffles, pack)| {
            let launched = permuters.get(pack).and_then(Option::as_ref).map(|permuter| permuter.launch(&shuffles));
            launched.transpose().map(|launched| (shuffles, pack, launched))
        });
        // The GPU runs the next turns while the host settles this one.
        let (mut ahead, lead) = (VecDeque::new(), if permuters.iter().any(Option::is_some) { RING + 1 } else { 1 });

        // For each test its own count; and at `i`, the shuffles whose largest statistic reaches exactly
        // the `i + 1` lowest thresholds.
        let mut counts: Vec<Vec<Counts>> =
            self.families.iter().map(|family| vec![Counts::default(); family.tests.len()]).collect();
        let mut tallies = Vec::new();
        loop {
            ahead.extend(begun.by_ref().take(lead - ahead.len()));
            let Some((shuffles, pack, launched)) = ahead.pop_front().transpose()? else { break };
            if pack < self.packs.len() {
                tallies.push(self.tally(pack, &shuffles, launched)?);
            } else {
                let families = spread(self.families.iter().zip(&mut counts));
                families.try_for_each(|(family, counts)| self.add(family, &tallies, &shuffles, counts))?;
                tallies.clear();
                done(shuffles.len())?;
            }
        }
        let finish = |(family, counts): (&Family<'_>, Vec<Counts>)| {
            let mut reaching = vec![0; counts.len() + 1];
            (0..counts.len()).rev().for_each(|rank| reaching[rank] = reaching[rank + 1] + counts[rank].family);
            let rank = |test: &Test| family.sorted_thresholds.partition_point(|&threshold| threshold < test.threshold);
            let total = |(test, Counts { own, .. })| Counts {
                own,
                family: if family.tests.len() == 1 { own } else { reaching[rank(test)] },
            };
            family.tests.iter().zip(counts).map(total).collect::<Vec<_>>()
        };
        Ok(self.families.iter().zip(counts).flat_map(finish).collect())
    }

    /// Shuffles at a time: their table stays within 16 MiB, their maxima within 32, and counts within 16 bits.
    fn step(&self) -> usize {
        let packs = || self.packs.iter().map(|(pack, _)| pack);
        let exact: usize = self.families.iter().map(|family| family.exact.len() * self.rows * 64).sum();
        let products = packs().map(|pack| pack.thresholds.len() * pack.plane_products()).fold(exact, usize::max);
        let maxima: usize = packs().map(|pack| LANES * pack.tiles_with_maxima()).sum();
        match (self.engine.step_products() / products.max(1)).min((4 << 20) / maxima.max(self.rows)).min(1 << 15) {
            few @ ..FULL_STEP => few.max(1).next_multiple_of(4),
            many => many - many % FULL_STEP,
        }
    }

    /// A pack's tally, with the doubtful comparisons decided in f64.
    fn tally(&self, pack: usize, shuffles: &Shuffles, launched: Option<Launched<'_>>) -> Result<Tally> {
        let (pack, drafts) = &self.packs[pack];
        let mut tally = match launched.map(|launched| launched.tally(shuffles, self.progress)).transpose()? {
            Some(Some(tally)) => tally,
            _ => cpu::tally(pack, shuffles, self.progress)?,
        };
        let holds = |judge: &mut Judge<'_>, &[index, shuffle]: &[u32; 2]| {
            let (plane, lane) = (index as usize / LANES, index as usize % LANES);
            let tile = pack.tile_of(plane);
            let strand = &drafts[tile].strands[lane];
            let test = &strand.tests[plane - pack.tiles[tile].planes.start];
            Ok(judge.statistic(strand.model, test, shuffles.get(shuffle as usize))? >= test.threshold)
        };
        let outcomes = spread(&tally.doubtful).at_least(16).try_map_with(|| Judge::new(self.progress), holds);
        for (&[index, _], holds) in tally.doubtful.iter().zip(outcomes?) {
            tally.counts[index as usize] += u32::from(holds);
        }
        Ok(tally)
    }

    fn strand(&self, seat: &Seat) -> &Strand<'a> {
        &self.packs[seat.pack].1[seat.tile].strands[seat.lane]
    }

    fn add(&self, family: &Family<'_>, tallies: &[Tally], shuffles: &Shuffles, counts: &mut [Counts]) -> Result<()> {
        for seat in &family.seats {
            let (strand, planes) = (self.strand(seat), self.packs[seat.pack].0.tiles[seat.tile].planes.clone());
            for (counts, plane) in counts[strand.first..][..strand.tests.len()].iter_mut().zip(planes) {
                counts.own += tallies[seat.pack].counts[plane * LANES + seat.lane];
            }
        }
        if family.tests.len() == 1 && family.exact.is_empty() {
            return Ok(());
        }
        let some = |range: Range<usize>| {
            let (mut counts, mut judge) = (vec![Counts::default(); family.tests.len()], Judge::new(self.progress));
            for shuffle in range {
                let mut largest = f64::NEG_INFINITY;
                for &number in &family.exact {
                    let test = &family.tests[number];
                    let statistic = judge.statistic(&family.group.models[test.model], test, shuffles.get(shuffle))?;
                    counts[number].own += u32::from(statistic >= test.threshold);
                    largest = largest.max(statistic);
                }
                if let Some(rank) =
                    self.reached(family, largest, tallies, shuffles, shuffle, &mut judge)?.checked_sub(1)
                {
                    counts[rank].family += 1;
                }
            }
            Ok(counts)
        };
        let ranges: Vec<_> =
            segments(0..shuffles.len(), shuffles.len().div_ceil(rayon::current_num_threads())).collect();
        for more in spread(ranges).try_map(some)? {
            counts
                .iter_mut()
                .zip(more)
                .for_each(|(sum, more)| *sum = Counts { own: sum.own + more.own, family: sum.family + more.family });
        }
        Ok(())
    }

    /// How many of the family's thresholds its largest statistic reaches, given that of its exact tests.
    fn reached(
        &self,
        family: &Family<'_>,
        exact: f64,
        tallies: &[Tally],
        shuffles: &Shuffles,
        shuffle: usize,
        judge: &mut Judge<'_>,
    ) -> Result<usize> {
        let reached = |statistic: f64| family.sorted_thresholds.partition_point(|&threshold| threshold <= statistic);
        // The least and the most that a strand's largest t² can be.
        let bounds = |seat: &Seat| {
            let [lows, highs] = &tallies[seat.pack].maxima[seat.tile * shuffles.len() + shuffle];
            [lows[seat.lane], highs[seat.lane]]
                .map(|share| seat.df * f64::from(share) / (1.0 - f64::from(share)).max(0.0))
        };
        let widest = |[low, high]: [f64; 2], [least, most]: [f64; 2]| [low.max(least), high.max(most)];
        let [low, high] = family.seats.iter().map(bounds).fold([exact; 2], widest);
        let mut least = reached(low);
        if let Some(&next) = family.sorted_thresholds.get(least).filter(|&&next| next <= high) {
            for strand in family.seats.iter().filter(|seat| bounds(seat)[1] >= next).map(|seat| self.strand(seat)) {
                for test in strand.tests {
                    least = least.max(reached(judge.statistic(strand.model, test, shuffles.get(shuffle))?));
                }
            }
        }
        Ok(least)
    }
}
