//! A quantile fit's covariance: Powell's sandwich with a normal kernel, and Hall and Sheather's bandwidth.

use std::f64::consts::TAU;

use super::simplex::Vertex;
use crate::{
    base::{
        distributions::{normal_density, normal_quantile},
        vectors::length,
    },
    numeric::{
        estimators::orthonormal::{GramFactor, OrthonormalRows, SearchResult, order_statistics, sort_key},
        linalg::tolerances::{ROUNDOFF, TOLERANCE},
    },
};

/// The normal quantile of 0.975, for which the bandwidth is tuned whatever the level of the intervals.
const CRITICAL: f64 = 1.959_963_984_540_054;

/// `gram` is the factor without weights.
pub(super) fn errors(frame: &OrthonormalRows<'_>, share: f64, vertex: Vertex, gram: &GramFactor) -> SearchResult {
    let Vertex { point, mut residuals, error_bound, gap_to_other, steps, .. } = vertex;
    let objective = residuals.iter().map(|&residual| residual * (share - f64::from(residual < 0.0))).sum();
    let bandwidth = normal_width(share, frame.rows) * spread(&residuals);
    residuals.iter_mut().for_each(|residual| *residual = (-0.5 * (*residual / bandwidth).powi(2)).exp());
    let bread = frame.factor(Some(&residuals));
    let exists = bandwidth > 0.0 && bread.is_definite && gram.is_definite;
    SearchResult {
        point,
        error_bound,
        gap_to_other,
        scale: bandwidth,
        sigma: if exists { (share * (1.0 - share) * TAU).sqrt() * bandwidth } else { f64::NAN },
        root: gram.lower.chunks_exact(frame.rank).flat_map(|column| bread.solve(column)).collect(),
        is_inaccurate: exists && 4.0 * ROUNDOFF * bread.inflation().max(gram.inflation()) > TOLERANCE,
        figure: objective,
        steps,
    }
}

/// The lesser of the standard deviation, and the distance between R's quartiles over 1.34.
fn spread(residuals: &[f64]) -> f64 {
    let (count, mut keys) = (residuals.len(), Vec::from_iter(residuals.iter().map(|&residual| sort_key(residual))));
    let [low, high] = [1, 3].map(|quarters| {
        let [below, above] = order_statistics(&mut keys, quarters * (count - 1) / 4);
        below + (quarters * (count - 1) % 4) as f64 / 4.0 * (above - below)
    });
    let mean = residuals.iter().sum::<f64>() / count as f64;
    let centred = Vec::from_iter(residuals.iter().map(|residual| residual - mean));
    (length(&centred) / (count as f64 - 1.0).sqrt()).min((high - low) / 1.34)
}

/// The bandwidth for residuals with a spread of 1.
fn normal_width(share: f64, rows: usize) -> f64 {
    let tail = share.min(1.0 - share);
    let at = normal_quantile(tail);
    let mut half =
        (CRITICAL.powi(2) * 1.5 / (2.0 * at * at + 1.0) / rows as f64).cbrt() * normal_density(at).cbrt().powi(2);
    while half > tail {
        half /= 2.0;
    }
    normal_quantile(tail + half) - normal_quantile(tail - half)
}
