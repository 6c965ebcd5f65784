//! Counts for groups that have equally many rows, and so share their shuffles.

use rayon::prelude::*;

use super::{
    Engine, Shuffles, cpu,
    exact::{Group, Test},
    pack::{LANES, MOST_COLUMNS, Pack, Strand, Tally},
};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::{batch::segments, device::gpu::Permuter},
};

/// Beyond this many rows, f32 leaves so many comparisons in doubt that f64 alone is as fast.
const MOST_F32_ROWS: usize = 16_384;

/// The most tests in a strand. Longer ones send back fewer maxima; shorter ones are cheaper to
/// redo when a maximum is in doubt.
const STRAND_TESTS: usize = 128;

/// The most values in a pack: half of WebGPU's default limit on a binding.
const PACK_VALUES: usize = 16 << 20;

/// Multiplications in one step, which a slow integrated GPU does in a tenth of Windows' 2 s.
const STEP_PRODUCTS: usize = 1 << 34;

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
    /// The others, as a pack and a strand in it.
    strands: Vec<(usize, usize)>,
    sorted_thresholds: Vec<f64>,
}

pub(super) struct Round<'a> {
    rows: usize,
    families: Vec<Family<'a>>,
    packs: Vec<(Pack, Vec<Strand<'a>>)>,
}

impl<'a> Round<'a> {
    pub fn new(groups: &'a [Group], use_kernels: bool) -> Self {
        let rows = groups[0].rows;
        let (mut families, mut strands) = (Vec::new(), Vec::new());
        for (group, tests) in groups.iter().flat_map(|group| group.families.iter().map(move |tests| (group, tests))) {
            let (mut exact, mut start) = (Vec::new(), 0);
            for same in tests.chunk_by(|a, b| a.model == b.model) {
                let (numbers, model) = (start..start + same.len(), &group.models[same[0].model]);
                start = numbers.end;
                let basis_values = LANES * rows * model.basis.ncols().next_multiple_of(MOST_COLUMNS);
                if !use_kernels || model.has_gaps() || rows > MOST_F32_ROWS || basis_values > PACK_VALUES / 2 {
                    exact.extend(numbers);
                    continue;
                }
                // A family that is alone still has to fill the lanes.
                let most =
                    STRAND_TESTS.min(PACK_VALUES / 2 / (LANES * rows)).min((same.len() * groups.len()).div_ceil(LANES));
                let strand = |numbers: std::ops::Range<usize>| Strand {
                    group,
                    family: families.len(),
                    tests: &tests[numbers.clone()],
                    numbers,
                    shared: tests.len() > 1,
                };
                strands.extend(segments(numbers, same.len().div_ceil(same.len().div_ceil(most))).map(strand));
            }
            let mut sorted_thresholds: Vec<f64> = tests.iter().map(|test| test.threshold).collect();
            sorted_thresholds.sort_unstable_by(f64::total_cmp);
            families.push(Family { group, tests, exact, strands: Vec::new(), sorted_thresholds });
        }

        let rank = |strand: &Strand<'_>| strand.group.models[strand.tests[0].model].basis.ncols();
        strands.sort_by_key(|strand| (rank(strand), !strand.shared, usize::MAX - strand.tests.len()));
        let mut packs = Vec::new();
        for alike in strands.chunk_by(|a, b| rank(a) == rank(b)) {
            let depth = alike.iter().map(|strand| strand.tests.len()).max().unwrap_or_default();
            // Few rows must not make more planes than one dispatch can take.
            let tile_values = LANES * rows.max(64) * (depth + rank(&alike[0]).next_multiple_of(MOST_COLUMNS));
            for strands in alike.chunks(LANES * (PACK_VALUES / tile_values).max(1)) {
                strands
                    .iter()
                    .enumerate()
                    .for_each(|(index, strand)| families[strand.family].strands.push((packs.len(), index)));
                packs.push((Pack::new(strands), strands.to_vec()));
            }
        }
        Self { rows, families, packs }
    }

    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.families.iter().flat_map(|family| family.tests)
    }

    /// The counts of each of [`Self::tests`].
    pub fn count(&self, engine: Engine<'_>, seed: u64, shuffles: usize, progress: &Progress) -> Result<Vec<Counts>> {
        let on_gpu = |(pack, _): &(Pack, _)| match engine {
            Engine::Gpu(gpu) => Permuter::new(gpu, pack),
            _ => Ok(None),
        };
        let permuters = self.packs.iter().map(on_gpu).collect::<Result<Vec<_>>>()?;
        // For each test its own count; and at `i`, the shuffles whose largest statistic reaches exactly
        // the `i + 1` lowest thresholds.
        let mut counts: Vec<Vec<Counts>> =
            self.families.iter().map(|family| vec![Counts::default(); family.tests.len()]).collect();
        for numbers in segments(0..shuffles, self.step()) {
            let shuffles = Shuffles::new(seed, self.rows, numbers);
            let mut tallies = Vec::new();
            for ((pack, strands), permuter) in self.packs.iter().zip(&permuters) {
                let from_gpu = permuter.as_ref().map(|permuter| permuter.tally(pack, &shuffles)).transpose()?.flatten();
                tallies.push(settle(pack, strands, from_gpu.unwrap_or_else(|| cpu::tally(pack, &shuffles)), &shuffles));
            }
            self.families
                .par_iter()
                .zip(&mut counts)
                .for_each(|(family, counts)| self.add(family, &tallies, &shuffles, counts));
            progress.advance(shuffles.len() * self.tests().count())?;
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

    /// Shuffles at a time: their table and their maxima stay within 16 MiB, and counts within 16 bits.
    fn step(&self) -> usize {
        let exact: usize = self.families.iter().map(|family| family.exact.len() * self.rows * 64).sum();
        let products = self.packs.iter().map(|(pack, _)| pack.products()).fold(exact, usize::max);
        let maxima =
            self.packs.iter().map(|(pack, _)| 2 * LANES * pack.tiles_with_maxima()).fold(self.rows, usize::max);
        (STEP_PRODUCTS / products.max(1)).min((4 << 20) / maxima).clamp(1, 1 << 15).next_multiple_of(4)
    }

    fn add(&self, family: &Family<'_>, tallies: &[Tally], shuffles: &Shuffles, counts: &mut [Counts]) {
        for &(pack, index) in &family.strands {
            let ((pack, strands), tally) = (&self.packs[pack], &tallies[pack]);
            for (number, plane) in strands[index].numbers.clone().zip(pack.tiles[index / LANES].planes.clone()) {
                counts[number].own += tally.counts[plane * LANES + index % LANES];
            }
        }
        if family.tests.len() == 1 && family.exact.is_empty() {
            return;
        }
        let some = |range: std::ops::Range<usize>| {
            let (mut counts, mut scratch) = (vec![Counts::default(); family.tests.len()], Vec::new());
            for shuffle in range {
                let mut largest = f64::NEG_INFINITY;
                for &number in &family.exact {
                    let statistic = family.group.statistic(&family.tests[number], shuffles.get(shuffle), &mut scratch);
                    counts[number].own += u32::from(statistic >= family.tests[number].threshold);
                    largest = largest.max(statistic);
                }
                if let Some(rank) =
                    self.reached(family, largest, tallies, shuffles, shuffle, &mut scratch).checked_sub(1)
                {
                    counts[rank].family += 1;
                }
            }
            counts
        };
        let ranges: Vec<_> =
            segments(0..shuffles.len(), shuffles.len().div_ceil(rayon::current_num_threads())).collect();
        for more in ranges.into_par_iter().map(some).collect::<Vec<_>>() {
            counts
                .iter_mut()
                .zip(more)
                .for_each(|(sum, more)| *sum = Counts { own: sum.own + more.own, family: sum.family + more.family });
        }
    }

    /// How many of the family's thresholds its largest statistic reaches, given that of its exact tests.
    fn reached(
        &self,
        family: &Family<'_>,
        exact: f64,
        tallies: &[Tally],
        shuffles: &Shuffles,
        shuffle: usize,
        scratch: &mut Vec<f64>,
    ) -> usize {
        let reached = |statistic: f64| family.sorted_thresholds.partition_point(|&threshold| threshold <= statistic);
        let bounds = family.strands.iter().map(|&(pack, index)| {
            let [lows, highs] = &tallies[pack].maxima[index / LANES * shuffles.len() + shuffle];
            (&self.packs[pack].1[index], lows[index % LANES], highs[index % LANES])
        });
        let Some((strand, ..)) = bounds.clone().next() else { return reached(exact) };
        // The tests in kernels all have the same rows, and so the same degrees of freedom.
        let df = family.group.models[strand.tests[0].model].df;
        let statistic = |share: f32| df * f64::from(share) / (1.0 - f64::from(share)).max(0.0);
        let (low, high) =
            bounds.clone().fold((0.0_f32, 0.0_f32), |(low, high), bound| (low.max(bound.1), high.max(bound.2)));
        let least = reached(exact.max(statistic(low)));
        let Some(&next) = family.sorted_thresholds.get(least).filter(|&&next| next <= statistic(high)) else {
            return least;
        };
        let contenders = bounds.filter(|bound| statistic(bound.2) >= next).flat_map(|(strand, ..)| strand.tests);
        contenders
            .map(|test| reached(family.group.statistic(test, shuffles.get(shuffle), scratch)))
            .fold(least, usize::max)
    }
}

/// Decides the doubtful comparisons in f64.
fn settle(pack: &Pack, strands: &[Strand<'_>], mut tally: Tally, shuffles: &Shuffles) -> Tally {
    let holds = |scratch: &mut Vec<f64>, &[index, shuffle]: &[u32; 2]| {
        let (plane, lane) = (index as usize / LANES, index as usize % LANES);
        let tile = pack.tiles.partition_point(|tile| tile.planes.end <= plane);
        let strand = &strands[tile * LANES + lane];
        let test = &strand.tests[plane - pack.tiles[tile].planes.start];
        strand.group.statistic(test, shuffles.get(shuffle as usize), scratch) >= test.threshold
    };
    let outcomes: Vec<bool> = tally.doubtful.par_iter().with_min_len(64).map_init(Vec::new, holds).collect();
    for (&[index, _], holds) in tally.doubtful.iter().zip(outcomes) {
        tally.counts[index as usize] += u32::from(holds);
    }
    tally
}
