//! A head start for a long quantile fit, after Portnoy and Koenker.
//!
//! A sample's fit shows which rows lie clearly above the optimum and which below. Each of those two sets then acts as
//! one row, its sum, so the rows that are left make a small problem with the same optimum. Nothing here needs to be
//! right: the search on all rows takes whatever steps are missing.

use super::simplex::{JITTER, SimplexStart, TIED, find, search};
use crate::{
    base::vectors::dot,
    numeric::estimators::orthonormal::{OrthonormalRows, order_statistics, pseudo_random, sort_key},
};

/// The rows within so many of the sample's standard errors stay apart.
const MARGIN: f64 = 4.0;

/// Beside jitters of about 1, the rows that are not tied lie this far off.
const FAR: f64 = 1e3;

/// A better start than `point`, unless the frame is too short to gain by one. `lengths` are those of its rows.
pub(super) fn head_start(
    frame: &OrthonormalRows<'_>,
    share: f64,
    point: &[f64],
    lengths: &[f64],
    is_jittered: bool,
) -> Option<SimplexStart> {
    let (rows, rank) = (frame.rows as f64, frame.rank as f64);
    let sampled = 1.5 * (rows * rows * rank).cbrt() + 4.0 * rank / share.min(1.0 - share);
    let near = 2.0 * MARGIN * rows * (share * (1.0 - share) * rank / sampled).sqrt();
    if sampled + near > rows / 2.0 {
        return None;
    }
    // Long rows are drawn more often, so that the few rows of a rare level are not missed.
    let per_length = sampled / lengths.iter().sum::<f64>();
    let chance = |row: usize| (per_length * lengths[row]).min(1.0);
    let sample = Vec::from_iter((0..frame.rows).filter(|&row| pseudo_random(row).abs() < chance(row)));
    let rough = find(&part(frame, &sample, &|row| 1.0 / chance(row), &[]), share, point)?;

    let mut distances = vec![0.0; frame.rows];
    frame.write_residuals(&rough.point, &mut distances);
    distances.iter_mut().zip(lengths).for_each(|(distance, length)| *distance /= length);
    let [reach, _] =
        order_statistics(&mut Vec::from_iter(distances.iter().map(|own| sort_key(own.abs()))), near as usize);
    // Where many rows are tied, the sample has found the point. To show that, each of them needs a side, and the fit of
    // their jitters gives those. That fit has no ties, so it gets a head start of its own.
    let (is_tied, reach) = (reach <= 1e3 * rough.error_bound, reach.max(1e3 * rough.error_bound));
    let apart = Vec::from_iter((0..frame.rows).filter(|&row| distances[row].abs() <= reach));
    // Nearly all rows may lie just at the reach. A problem that is no simpler would lead here again and again.
    let is_simpler = if is_tied { !is_jittered } else { 4 * apart.len() <= 3 * frame.rows };
    if !is_simpler {
        return Some(SimplexStart::at(rough.point, rough.steps));
    }
    let sums = [1.0, -1.0].map(|side| {
        let is_beyond = Vec::from_iter(distances.iter().map(|distance| f64::from(side * distance > reach)));
        let target = if is_tied { side * FAR * dot(lengths, &is_beyond) } else { dot(&frame.targets, &is_beyond) };
        [frame.project(&is_beyond), vec![target]].concat()
    });
    let mut small = part(frame, &apart, &|_| 1.0, &sums);
    let close = if is_tied {
        small
            .targets
            .iter_mut()
            .zip(&apart)
            .for_each(|(out, &row)| *out = lengths[row] * pseudo_random(frame.rows + row));
        search(&small, share, &vec![0.0; frame.rank], true)
    } else {
        find(&small, share, &rough.point)
    };
    let Some(close) = close else { return Some(SimplexStart::at(rough.point, rough.steps)) };
    let (point, steps) = (if is_tied { rough.point } else { close.point }, rough.steps + close.steps);
    let Some(held) = close.held.iter().map(|&at| apart.get(at).copied()).collect() else {
        return Some(SimplexStart::at(point, steps));
    };
    let shrunk = |residual: f64| if is_tied && residual.abs() >= TIED { JITTER * residual } else { residual };
    let residuals = apart.into_iter().zip(close.residuals.into_iter().map(shrunk));
    let ties = residuals.filter(|(_, residual)| *residual != 0.0 && residual.abs() < TIED).collect();
    Some(SimplexStart { point, held: Some(held), ties, steps })
}

/// Some of the frame's rows, each times its weight, then `more`, each of which ends in its target.
fn part<'a>(
    frame: &OrthonormalRows<'a>,
    rows: &[usize],
    weight: &dyn Fn(usize) -> f64,
    more: &[Vec<f64>],
) -> OrthonormalRows<'a> {
    let weights = Vec::from_iter(rows.iter().map(|&row| weight(row)));
    let (mut columns, count) = (Vec::new(), rows.len() + more.len());
    for (index, values) in frame.columns.chunks_exact(frame.rows).chain([&frame.targets[..]]).enumerate() {
        columns.extend(rows.iter().zip(&weights).map(|(&row, weight)| values[row] * weight));
        columns.extend(more.iter().map(|row| row[index]));
    }
    OrthonormalRows { rows: count, targets: columns.split_off(count * frame.rank), columns, ..*frame }
}
