//! The frame in f64, for a design whose moments show that it loses few digits.

use super::{
    BasisSearch, Weighting,
    back_transform::BackTransform,
    rows::{BAND, GramFactor, OrthonormalRows},
    search,
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, sift, vectorised},
    },
    numeric::{
        batch::segments,
        estimators::ols::Task,
        fits::OutputBlock,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{ROUNDOFF, is_safe_factor, negligible_length},
        },
        moments::ColumnMoments,
    },
};

/// Above this condition number, the frame's rounding would turn most fits away after their search.
const MOST_CONDITION: f64 = 1e4;

/// The rows that a part's targets share.
pub(super) struct Staged<'a> {
    estimator: &'a dyn BasisSearch,
    task: Task<'a>,
    frame: OrthonormalRows<'a>,
    answer: BackTransform,
    /// Which of the group's rows are usable, if not all are, and what multiplies those, if there are weights.
    usable: Option<Vec<bool>>,
    factors: Vec<f64>,
}

impl<'a> Staged<'a> {
    pub fn new(estimator: &'a dyn BasisSearch, task: Task<'a>) -> Option<Self> {
        let answer = whiten(estimator.weighting(), task).filter(|_| task.reads_rows)?;
        let (batch, rank, first) = (task.batch(), answer.kept.len(), usize::from(answer.intercept));
        let (all, rows) = (batch.rows_of(task.part.group), answer.rows);
        let (mut columns, mut factors) = (vec![1.0; batch.coefficients() * all.len()], Vec::new());
        if batch.terms.width() > 0 {
            batch.terms.0.read(0..batch.terms.width(), all.clone(), &mut columns[first * all.len()..]);
        }
        if let Some(weights) = &batch.weights {
            factors.resize(all.len(), 0.0);
            weights.0.read(0..1, all.clone(), &mut factors);
        }
        let usable = (rows < all.len()).then(|| {
            let (target, mut targets) = (task.part.targets[0], vec![0.0; all.len()]);
            batch.targets.0.read(target..target + 1, all.clone(), &mut targets);
            let mut usable: Vec<bool> = targets.iter().map(|value| value.is_finite()).collect();
            for values in columns.chunks_exact(all.len()).chain([&factors[..]]) {
                usable.iter_mut().zip(values).for_each(|(usable, value)| *usable &= value.is_finite());
            }
            usable.iter_mut().zip(&factors).for_each(|(usable, weight)| *usable &= *weight != 0.0);
            sift(&mut columns, &usable);
            sift(&mut factors, &usable);
            usable
        });
        for (at, &column) in answer.kept.iter().enumerate().filter(|(at, column)| at != *column) {
            columns.copy_within(column * rows..(column + 1) * rows, at * rows);
        }
        columns.truncate(rank * rows);
        factors.iter_mut().for_each(|weight| *weight = answer.weighting.factor(*weight, answer.mean_weight));
        vectorised(
            #[inline(always)]
            || transform(&mut columns, rows, &answer, &factors, &batch.progress),
        );
        batch.progress.proceed().ok()?;
        let relative_error = ROUNDOFF * (3.0 + answer.condition);
        let frame = OrthonormalRows {
            rows,
            rank,
            columns,
            targets: Vec::new(),
            relative_error,
            negligible: 0.0,
            progress: &batch.progress,
        };
        Some(Self { estimator, task, frame, answer, usable, factors })
    }

    /// Writes the fit of the target at this position in the part if it surely has 9 digits, and tells whether it does.
    pub fn answer(&mut self, position: usize, output: &mut OutputBlock<'_>) -> bool {
        let Self { task, frame, answer, .. } = self;
        let (batch, moments, target) = (task.batch(), task.moments, task.part.targets[position]);
        let (own, all) = (&moments.columns[moments.terms + position], batch.rows_of(task.part.group));
        if !is_in_range(own.square) {
            return false;
        }
        let level = if answer.intercept { own.mean() } else { 0.0 };
        frame.targets.resize(all.len(), 0.0);
        batch.targets.0.read(target..target + 1, all, &mut frame.targets);
        self.usable.iter().for_each(|usable| sift(&mut frame.targets, usable));
        frame.targets.iter_mut().for_each(|value| *value -= level);
        frame.targets.iter_mut().zip(&self.factors).for_each(|(value, factor)| *value *= factor);

        let Some(found) = search(self.estimator, frame, false, task.route) else { return false };
        answer.origin.fill(DoubleDouble::default());
        answer.origin[0] = level.into();
        answer.advance(&found.point);
        let size = |column: usize| {
            let own: &ColumnMoments = &moments.columns[column];
            task.epsilon(column) * (own.mean().abs() + (own.square / moments.counts.weight).sqrt())
        };
        let slopes = answer.kept.iter().zip(&answer.origin).skip(usize::from(answer.intercept));
        let of_terms: f64 =
            slopes.map(|(column, slope)| size(column - usize::from(answer.intercept)) * slope.high.abs()).sum();
        let rounding = negligible_length(size(moments.terms + position) + of_terms) * answer.mean_weight.sqrt();
        answer.write(&found, rounding, task.route, output.slot(task.part.group, target))
    }
}

/// A fit multiplies up to four sums of squares and of weights.
fn is_in_range(value: f64) -> bool {
    is_safe_factor(value, 4)
}

/// The basis that the moments give, unless the rank or the digits are in error_bound.
fn whiten(weighting: Weighting, task: Task<'_>) -> Option<BackTransform> {
    let (batch, moments, left_out) = (task.batch(), task.moments, task.left_out()?);
    let (first, weight, rows) = (usize::from(batch.intercept), moments.counts.weight, moments.counts.rows);
    let kept =
        Vec::from_iter((0..batch.coefficients()).filter(|&own| own < first || !left_out.contains(&(own - first))));
    let (rank, mean) = (kept.len(), |at: usize| moments.columns[kept[at] - first].mean());
    let product = |i: usize, j: usize| {
        let (Some(a), Some(b)) = (kept[i].checked_sub(first), kept[j].checked_sub(first)) else {
            return if i == j { weight } else { 0.0 };
        };
        moments.gram(a, b, batch.intercept)
    };
    if rank == 0 || rank == rows || !is_in_range(weight) || !(0..rank).all(|at| is_in_range(product(at, at))) {
        return None;
    }
    let scales = Vec::from_iter((0..rank).map(|at| 1.0 / product(at, at).sqrt()));
    let pairs = || (0..rank).flat_map(|i| (0..rank).map(move |j| (i, j)));
    let factor =
        GramFactor::new(pairs().map(|(i, j)| product(i, j) * scales[i] * scales[j]).collect(), rank, &batch.progress);
    let condition = (factor.root.iter().map(|value| value * value).sum::<f64>() - rank as f64 + 1.0).max(1.0).sqrt();
    (factor.is_definite && condition <= MOST_CONDITION).then(|| BackTransform {
        weighting,
        intercept: batch.intercept,
        centre: (0..rank).map(|at| if batch.intercept && at > 0 { mean(at) } else { 0.0 }).collect(),
        origin: vec![DoubleDouble::default(); rank],
        influence: pairs().map(|(i, j)| scales[i] * factor.root[j * rank + i]).collect(),
        exponents: vec![0; rank],
        target_exponent: 0,
        root_exponent: 0,
        mean_weight: weight / rows as f64,
        kept: kept.clone(),
        rows,
        condition,
    })
}

/// Centres and weights the columns, and takes them into the answer's basis.
#[inline(always)]
fn transform(columns: &mut [f64], rows: usize, answer: &BackTransform, factors: &[f64], progress: &Progress) {
    let rank = answer.kept.len();
    for band in segments(0..rows, BAND).take_while(|_| progress.proceed().is_ok()) {
        for (column, centre) in columns.chunks_exact_mut(rows).zip(&answer.centre) {
            let own = &mut column[band.clone()];
            own.iter_mut().for_each(|value| *value -= centre);
            own.iter_mut().zip(factors.iter().skip(band.start)).for_each(|(value, factor)| *value *= factor);
        }
        for j in (0..rank).rev() {
            let (earlier, own) = columns.split_at_mut(j * rows);
            let (own, diagonal) = (&mut own[band.clone()], answer.influence[j * rank + j]);
            own.iter_mut().for_each(|value| *value *= diagonal);
            for (i, column) in earlier.chunks_exact(rows).enumerate() {
                add_multiple(own, answer.influence[i * rank + j], &column[band.clone()]);
            }
        }
    }
}
