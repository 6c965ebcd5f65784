//! The fast route: the orthonormal basis in f64, from the Cholesky factor of a well-conditioned design's moments.

use super::{
    BasisSearch, Weighting,
    back_transform::BackTransform,
    rows::{BAND, GramFactor, OrthonormalRows},
};
use crate::{
    base::{
        progress::Progress,
        vectors::{add_multiple, dot, sift, vectorised},
    },
    numeric::{
        batch::{Part, Sample, TEXT_EPSILON, segments},
        estimators::ols::Task,
        fits::OutputBlock,
        linalg::{
            double_double::DoubleDouble,
            tolerances::{ROUNDOFF, is_safe_factor, negligible_length},
        },
    },
};

/// The basis has a relative error of about κ·u. Above this κ, most fits would fail their accuracy test after the search.
const MAX_CONDITION: f64 = 1e4;

/// Writes the fits that surely have 9 digits, and returns the positions in the part of the other targets. `None` if the
/// design is left to the reference.
pub(super) fn try_fit(estimator: &dyn BasisSearch, task: Task<'_>, output: &mut OutputBlock<'_>) -> Option<Vec<usize>> {
    let mut transform = task.reads_rows.then(|| factorise(estimator.weighting(), task))??;
    let (batch, moments, part, progress) = (task.batch(), task.moments, task.part, &task.batch().progress);
    // All the part's targets have the same usable rows, and only one of them is held at a time.
    let Sample { terms, mut targets, weights: mut factors, has_row, .. } =
        Sample::read(batch, Part { targets: &part.targets[..1], ..part });
    let targets = targets.pop()?;
    let design = batch.intercept.then(|| vec![1.0; targets.len()]).into_iter().chain(terms).enumerate();
    let mut columns = Vec::from_iter(design.filter_map(|(at, column)| transform.kept.contains(&at).then_some(column)));
    factors.iter_mut().for_each(|weight| *weight = transform.row_factor(*weight));
    vectorised(
        #[inline(always)]
        || orthonormalise(&mut columns, &transform, &factors, progress),
    );
    progress.proceed().ok()?;
    let relative_error = ROUNDOFF * (3.0 + transform.condition);
    let mut rows = OrthonormalRows { columns, targets, relative_error, negligible: 0.0, progress };
    let gram = rows.factor(None);

    let mut fit = |position: usize| {
        let (target, column) = (part.targets[position], moments.terms + position);
        is_in_range(moments.columns[column].square).then_some(())?;
        if position > 0 {
            rows.targets.resize(batch.rows_of(part.group).len(), 0.0);
            batch.targets.0.read(target..target + 1, batch.rows_of(part.group), &mut rows.targets);
            has_row.iter().for_each(|has_row| sift(&mut rows.targets, has_row));
        }
        let mean = if batch.intercept { moments.columns[column].mean() } else { 0.0 };
        rows.targets.iter_mut().for_each(|value| *value -= mean);
        rows.targets.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);

        let result = estimator.search(&rows, &gram.solve(&rows.transpose_times(&rows.targets)), &gram, task.route)?;
        transform.reset_origin(mean);
        transform.move_origin(&result.point);
        let slopes = transform.column_roundings.iter().zip(&transform.origin).skip(usize::from(batch.intercept));
        let of_terms: f64 = slopes.map(|(rounding, slope)| rounding * slope.high.abs()).sum();
        transform.input_rounding = negligible_length(rounding(task, column) + of_terms) / (rows.count() as f64).sqrt();
        transform.write(&rows, result, (task.scheme, task.route), output.slot(part.group, target))
    };
    Some(task.positions().filter(|&position| fit(position).is_none()).collect())
}

/// A fit multiplies up to four sums of squares and of weights.
fn is_in_range(value: f64) -> bool {
    is_safe_factor(value, 4)
}

/// How far the input's rounding may have moved one of the moments' columns: ε times a bound on its length.
fn rounding(task: Task<'_>, column: usize) -> f64 {
    let (moments, weight) = (task.moments.columns[column], task.moments.counts.weight);
    task.epsilon(column) * (moments.mean().abs() * weight.sqrt() + moments.square.sqrt())
}

/// The basis that the moments give. `None` if they cannot decide the rank, or would lose too many digits.
fn factorise(weighting: Weighting, task: Task<'_>) -> Option<BackTransform> {
    let (batch, moments, left_out) = (task.batch(), task.moments, task.left_out()?);
    let (first, weight) = (usize::from(batch.intercept), moments.counts.weight);
    let kept = Vec::from_iter((0..batch.coefficients()).filter(|&at| at < first || !left_out.contains(&(at - first))));
    let (rank, term) = (kept.len(), |at: usize| kept[at].checked_sub(first));
    let product = |i: usize, j: usize| match (term(i), term(j)) {
        (Some(i), Some(j)) => moments.gram(i, j, batch.intercept),
        (None, None) => weight,
        _ => 0.0,
    };
    let are_in_range = is_in_range(weight) && (0..rank).all(|at| is_in_range(product(at, at)));
    (rank > 0 && rank < moments.counts.rows && are_in_range).then_some(())?;
    let scales = Vec::from_iter((0..rank).map(|at| 1.0 / product(at, at).sqrt()));
    let pairs = || (0..rank).flat_map(|i| (0..rank).map(move |j| (i, j)));
    let correlations = pairs().map(|(i, j)| product(i, j) * scales[i] * scales[j]).collect();
    let GramFactor { inverse_root, is_definite, .. } = GramFactor::new(correlations, rank, &batch.progress);
    let condition = (dot(&inverse_root, &inverse_root) - rank as f64 + 1.0).max(1.0).sqrt();
    let centre = |at| term(at).filter(|_| batch.intercept).map_or(0.0, |term| moments.columns[term].mean());
    let column_rounding = |at| term(at).map_or(TEXT_EPSILON * weight.sqrt(), |term| rounding(task, term));
    (is_definite && condition <= MAX_CONDITION).then(|| BackTransform {
        weighting,
        mean_weight: weight / moments.counts.rows as f64,
        intercept: batch.intercept,
        kept: kept.clone(),
        centre: (0..rank).map(centre).collect(),
        origin: vec![DoubleDouble::default(); rank],
        influence: pairs().map(|(i, j)| scales[i] * inverse_root[j * rank + i]).collect(),
        exponents: vec![0; rank],
        target_exponent: 0,
        root_exponent: 0,
        column_roundings: (0..rank).map(column_rounding).collect(),
        input_rounding: 0.0,
        condition,
    })
}

/// Centres the columns, multiplies the rows by `factors` if there are any, and replaces X with X·R⁻¹.
#[inline(always)]
fn orthonormalise(columns: &mut [Vec<f64>], transform: &BackTransform, factors: &[f64], progress: &Progress) {
    let rank = columns.len();
    for band in segments(0..columns[0].len(), BAND).take_while(|_| progress.proceed().is_ok()) {
        for (column, centre) in columns.iter_mut().zip(&transform.centre) {
            let values = &mut column[band.clone()];
            values.iter_mut().for_each(|value| *value -= centre);
            values.iter_mut().zip(factors.iter().skip(band.start)).for_each(|(value, factor)| *value *= factor);
        }
        // R⁻¹ is upper triangular, so the last column can be overwritten first.
        for j in (0..rank).rev() {
            let (earlier, later) = columns.split_at_mut(j);
            let (values, diagonal) = (&mut later[0][band.clone()], transform.influence[j * rank + j]);
            values.iter_mut().for_each(|value| *value *= diagonal);
            for (i, column) in earlier.iter().enumerate() {
                add_multiple(values, transform.influence[i * rank + j], &column[band.clone()]);
            }
        }
    }
}
