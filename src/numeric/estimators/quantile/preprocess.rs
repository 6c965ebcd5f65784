//! The preprocessing of Portnoy and Koenker (1997), as a warm start for a long quantile fit.
//!
//! A sample's fit shows which rows lie clearly above the optimum and which below. Each of those two sets is replaced by
//! its sum, which leaves a small problem with the same optimum. A wrong guess costs only time, since the simplex method
//! then runs on all rows.

use super::simplex::{JITTER, SimplexStart, TIED, search, solve};
use crate::{
    base::vectors::dot,
    numeric::estimators::orthonormal::{OrthonormalRows, order_statistics, pseudo_random, sort_key},
};

/// The rows within this many standard errors of the sample's fit are not summed.
const MARGIN: f64 = 4.0;

/// In a problem whose targets are jitters of about 1, the rows that are not tied get residuals of this size.
const FAR: f64 = 1e3;

/// A better start than `point`, unless there are too few rows to gain by one. `norms` are the rows' 1-norms.
pub(super) fn warm_start(
    rows: &OrthonormalRows<'_>,
    tau: f64,
    point: &[f64],
    norms: &[f64],
    is_jittered: bool,
) -> Option<SimplexStart> {
    let (count, rank) = (rows.count() as f64, rows.rank() as f64);
    let sampled = 1.5 * (count * count * rank).cbrt() + 4.0 * rank / tau.min(1.0 - tau);
    let near = 2.0 * MARGIN * count * (tau * (1.0 - tau) * rank / sampled).sqrt();
    if sampled + near > count / 2.0 {
        return None;
    }
    // Rows of large norm are drawn more often, so that the few rows of a rare level are not missed.
    let per_norm = sampled / norms.iter().sum::<f64>();
    let probability = |row: usize| (per_norm * norms[row]).min(1.0);
    let sample = Vec::from_iter((0..rows.count()).filter(|&row| pseudo_random(row).abs() < probability(row)));
    let of_sample = solve(&subproblem(rows, &sample, &|row| 1.0 / probability(row), &[]), tau, point)?;

    let mut distances = vec![0.0; rows.count()];
    rows.write_residuals(&of_sample.point, &mut distances);
    distances.iter_mut().zip(norms).for_each(|(distance, length)| *distance /= length);
    let [cutoff, _] =
        order_statistics(&mut Vec::from_iter(distances.iter().map(|distance| sort_key(distance.abs()))), near as usize);
    // If many rows are tied, the sample has found the optimum. Proving that takes a sign for each tied row, which a fit
    // of their jitters gives. That fit has no ties, so it gets a warm start of its own.
    let (is_tied, cutoff) = (cutoff <= 1e3 * of_sample.error_bound, cutoff.max(1e3 * of_sample.error_bound));
    let undecided = Vec::from_iter((0..rows.count()).filter(|&row| distances[row].abs() <= cutoff));
    // Nearly all rows may lie exactly at the cutoff. The recursion ends only if each problem is simpler than the last.
    let is_simpler = if is_tied { !is_jittered } else { 4 * undecided.len() <= 3 * rows.count() };
    if !is_simpler {
        return Some(SimplexStart::at(of_sample.point, of_sample.pivots));
    }
    let sums = [1.0, -1.0].map(|side| {
        let is_beyond = Vec::from_iter(distances.iter().map(|distance| f64::from(side * distance > cutoff)));
        let target = if is_tied { side * FAR * dot(norms, &is_beyond) } else { dot(&rows.targets, &is_beyond) };
        [rows.transpose_times(&is_beyond), vec![target]].concat()
    });
    let mut reduced = subproblem(rows, &undecided, &|_| 1.0, &sums);
    let of_reduced = if is_tied {
        reduced
            .targets
            .iter_mut()
            .zip(&undecided)
            .for_each(|(out, &row)| *out = norms[row] * pseudo_random(rows.count() + row));
        search(&reduced, tau, &vec![0.0; rows.rank()], true)
    } else {
        solve(&reduced, tau, &of_sample.point)
    };
    let Some(of_reduced) = of_reduced else { return Some(SimplexStart::at(of_sample.point, of_sample.pivots)) };
    let (point, pivots) =
        (if is_tied { of_sample.point } else { of_reduced.point }, of_sample.pivots + of_reduced.pivots);
    let Some(basis) = of_reduced.basis.iter().map(|&at| undecided.get(at).copied()).collect() else {
        return Some(SimplexStart::at(point, pivots));
    };
    let rescale = |residual: f64| if is_tied && residual.abs() >= TIED { JITTER * residual } else { residual };
    let residuals = undecided.into_iter().zip(of_reduced.residuals.into_iter().map(rescale));
    let ties = residuals.filter(|(_, residual)| *residual != 0.0 && residual.abs() < TIED).collect();
    Some(SimplexStart { point, basis: Some(basis), ties, pivots })
}

/// The `chosen` rows, each times its weight, and then the `extra` rows, each of which ends in its target.
fn subproblem<'a>(
    rows: &OrthonormalRows<'a>,
    chosen: &[usize],
    weight: &dyn Fn(usize) -> f64,
    extra: &[Vec<f64>],
) -> OrthonormalRows<'a> {
    let weights = Vec::from_iter(chosen.iter().map(|&row| weight(row)));
    let gather = |(index, values): (usize, &Vec<f64>)| {
        let weighted = chosen.iter().zip(&weights).map(|(&row, weight)| values[row] * weight);
        Vec::from_iter(weighted.chain(extra.iter().map(|row| row[index])))
    };
    let (columns, targets) =
        (rows.columns.iter().enumerate().map(gather).collect(), gather((rows.rank(), &rows.targets)));
    OrthonormalRows { columns, targets, ..*rows }
}
