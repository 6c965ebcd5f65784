//! A copy of one part's usable rows, one fold after another.

use std::{cmp::Ordering, ops::Range, sync::Arc};

use twox_hash::XxHash3_64;

use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Columns, Part, Sample, Slices},
        spec::{Folds, Penalty, UNBOUNDED},
    },
};

/// A value is hashed as one of so many steps over its column's range. So a change of units, or the rounding of a term
/// that was computed from the rows in another order, deals them alike.
const STEPS: f64 = (1 << 28) as f64;

/// The values that are hashed at a time.
const TASK_VALUES: usize = 1 << 15;

pub(super) struct FoldedRows<'a> {
    /// The batch that they came from.
    pub source: &'a Batch<'a>,
    pub sample: Sample,
    /// Fold `k` has the rows `offsets[k]..offsets[k + 1]`, of which there are some.
    offsets: Vec<usize>,
    /// The relative rounding of each term, and then of each of the part's targets.
    pub epsilons: Vec<f64>,
}

impl<'a> FoldedRows<'a> {
    /// `None` if the part has several targets, whose folds differ.
    pub fn new(source: &'a Batch<'a>, part: Part<'_>, mut sample: Sample, folds: Folds) -> Option<Self> {
        let rows = sample.rows();
        let fold_of_row = match folds {
            Folds::LeaveOneOut => (0..rows as u32).collect(),
            Folds::Clusters => sample.clusters[0].iter().map(|&code| code as u32).collect(),
            Folds::Runs(count) => runs(rows, count, sample.clusters.first()),
            Folds::Dealt { count, seed } => deal(&sample, count, seed)?,
        };
        let mut order = Vec::from_iter(0..rows as u32);
        if !fold_of_row.is_sorted() {
            order.sort_by_key(|&row| fold_of_row[row as usize]);
            sample.reorder(&order);
        }
        let is_first = |&at: &usize| at == 0 || fold_of_row[order[at] as usize] != fold_of_row[order[at - 1] as usize];
        let offsets = (0..rows).filter(is_first).chain([rows]).collect();
        let mut epsilons = source.terms.epsilons();
        epsilons.extend(part.targets.iter().map(|&target| source.targets.0.epsilon(target)));
        Some(Self { source, sample, offsets, epsilons })
    }

    pub fn folds(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn rows_of(&self, fold: usize) -> Range<usize> {
        self.offsets[fold]..self.offsets[fold + 1]
    }

    /// Whether the fits are those of a ridge without bounds, and so linear in the target.
    pub fn is_smooth(&self, penalty: &Penalty) -> bool {
        let terms = self.sample.terms.len();
        terms > 0 && penalty.l1 == 0.0 && (0..terms).all(|term| penalty.bounds(&self.source.bounds, term) == UNBOUNDED)
    }

    /// One group of all the rows, with these targets and their relative rounding.
    pub fn batch<'b>(&'b self, targets: &'b [Vec<f64>], epsilons: Vec<f64>) -> Batch<'b> {
        let Sample { terms, weights, offsets, trials, .. } = &self.sample;
        let columns = |all: &'b [Vec<f64>], epsilons| {
            Columns::new(Slices::new(Vec::from_iter(all.iter().map(Vec::as_slice))).rounded_to(epsilons))
        };
        let repeated = |own: &'b Vec<f64>, count| (!own.is_empty()).then(|| Columns::from(vec![&own[..]; count]));
        Batch {
            terms: columns(terms, self.epsilons[..terms.len()].to_vec()),
            targets: columns(targets, epsilons),
            weights: repeated(weights, 1),
            offset: repeated(offsets, 1),
            trials: repeated(trials, targets.len()),
            offsets: [0, self.sample.rows()].into(),
            clusters: None,
            start: None,
            strengths: Arc::default(),
            ..self.source.clone()
        }
    }

    /// The [batch](Self::batch) of its own targets.
    pub fn whole(&self) -> Batch<'_> {
        self.batch(&self.sample.targets, self.epsilons[self.sample.terms.len()..].to_vec())
    }
}

/// Runs of equal length, the first ones longer by a row, as scikit-learn's `KFold` makes them. A row joins the one before
/// it if both have the same time.
fn runs(rows: usize, count: usize, times: Option<&Vec<f64>>) -> Vec<u32> {
    let (length, longer) = (rows / count, rows % count);
    let mut folds = Vec::<u32>::with_capacity(rows);
    for row in 0..rows {
        folds.push(match times {
            Some(times) if row > 0 && times[row] == times[row - 1] => folds[row - 1],
            _ if row < longer * (length + 1) => (row / (length + 1)) as u32,
            _ => ((row - longer) / length) as u32,
        });
    }
    folds
}

/// Shuffles the rows by a hash of all their values but the target's, and deals them in turn. Rows that are equal in
/// those are told apart by their rank in the target, so with several targets that gives `None`.
fn deal(sample: &Sample, count: usize, seed: u64) -> Option<Vec<u32>> {
    let others = [&sample.weights, &sample.offsets, &sample.trials].into_iter().filter(|own| !own.is_empty());
    let columns = Vec::from_iter(sample.terms.iter().chain(others));
    let compare = |a: u32, b: u32, columns: &[&Vec<f64>]| {
        let orders = columns.iter().filter_map(|values| values[a as usize].partial_cmp(&values[b as usize]));
        orders.fold(Ordering::Equal, Ordering::then)
    };
    let mut rows = Vec::from_iter(hashes(&columns, sample.rows(), seed).into_iter().zip(0_u32..));
    rows.sort_unstable_by_key(|&(hash, _)| hash);
    let mut has_ties = false;
    for tied in rows.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
        tied.sort_unstable_by(|a, b| compare(a.1, b.1, &columns).then(compare(a.1, b.1, &[&sample.targets[0]])));
        if sample.targets.len() > 1 && tied.windows(2).any(|pair| compare(pair[0].1, pair[1].1, &columns).is_eq()) {
            return None;
        }
        // Dealt side by side, equal rows would make every fold a copy of the others.
        for (rank, (hash, _)) in (0..).zip(tied) {
            *hash = XxHash3_64::oneshot_with_seed(*hash, &u64::to_le_bytes(rank));
        }
        has_ties = true;
    }
    if has_ties {
        rows.sort_unstable_by_key(|&(hash, _)| hash);
    }
    let mut folds = vec![0; rows.len()];
    rows.into_iter().zip((0..count).cycle()).for_each(|((_, row), fold)| folds[row as usize] = fold as u32);
    Some(folds)
}

fn hashes(columns: &[&Vec<f64>], rows: usize, seed: u64) -> Vec<u64> {
    let steps_of = |values: &&Vec<f64>| {
        let widen = |[low, high]: [f64; 2], &own: &f64| {
            [if own < low { own } else { low }, if own > high { own } else { high }]
        };
        let [low, high] = values.iter().fold([f64::INFINITY, f64::NEG_INFINITY], widen);
        (low, STEPS / (high - low))
    };
    let (steps, width) = (Vec::from_iter(columns.iter().map(steps_of)), columns.len().max(1));
    let (mut hashes, length) = (vec![0; rows], TASK_VALUES.div_ceil(width));
    let hash = |(task, hashes): (usize, &mut [u64])| {
        let mut cells = vec![[0; 4]; hashes.len() * width];
        for (at, (values, (low, scale))) in columns.iter().zip(&steps).enumerate() {
            for (row, value) in cells.chunks_exact_mut(width).zip(&values[task * length..]) {
                // The offset keeps simple fractions of the range away from the edge of a step.
                row[at] = (((value - low) * scale + 0.381_966) as i32).to_le_bytes();
            }
        }
        for (hash, row) in hashes.iter_mut().zip(cells.chunks_exact(width)) {
            *hash = XxHash3_64::oneshot_with_seed(seed, row.as_flattened());
        }
    };
    if rows <= length {
        hash((0, &mut hashes))
    } else {
        spread(hashes.chunks_mut(length).enumerate()).for_each(hash)
    }
    hashes
}
