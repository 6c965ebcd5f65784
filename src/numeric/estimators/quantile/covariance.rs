//! A quantile fit's covariance τ(1 − τ)·H⁻¹·ZᵀZ·H⁻¹, where H weights each row by a normal kernel of its residual
//! (Powell 1991). The bandwidth is that of Hall and Sheather (1988).

use std::f64::consts::TAU;

use super::simplex::Vertex;
use crate::{
    base::{
        distributions::{normal_density, normal_quantile},
        vectors::length,
    },
    numeric::{
        estimators::orthonormal::{GramFactor, OrthonormalRows, SearchResult, order_statistics, sort_key},
        linalg::{accuracy::is_accurate_length, tolerances::ROUNDOFF},
    },
};

/// The normal quantile of 0.975, for which the bandwidth is tuned whatever the level of the intervals.
const CRITICAL: f64 = 1.959_963_984_540_054;

/// The optimum with its covariance. `gram` is the factor without weights.
pub(super) fn with_covariance(rows: &OrthonormalRows<'_>, tau: f64, vertex: Vertex, gram: &GramFactor) -> SearchResult {
    let Vertex { point, mut residuals, scores, error_bound, gap_to_other, pivots, .. } = vertex;
    let objective = residuals.iter().map(|&residual| residual * (tau - f64::from(residual < 0.0))).sum();
    let bandwidth = hall_sheather(tau, rows.count()) * robust_scale(&residuals);
    residuals.iter_mut().for_each(|residual| *residual = (-0.5 * (*residual / bandwidth).powi(2)).exp());
    let bread = rows.factor(Some(&residuals));
    let exists = bandwidth > 0.0 && bread.is_definite && gram.is_definite;
    SearchResult {
        point,
        error_bound,
        gap_to_other,
        scale: bandwidth,
        sigma: if exists { (tau * (1.0 - tau) * TAU).sqrt() * bandwidth } else { f64::NAN },
        root: gram.lower.chunks_exact(rows.rank()).flat_map(|column| bread.solve(column)).collect(),
        // The relative error of an inverse is a few u times its norm, since the matrices have norms of about 1.
        is_inaccurate: exists
            && !is_accurate_length(4.0 * ROUNDOFF * bread.inverse_norm().max(gram.inverse_norm()), 1.0),
        figure: objective,
        iterations: pivots,
        scores,
        bread_weights: Vec::new(),
    }
}

/// The lesser of the standard deviation, and the distance between R's quartiles over 1.34.
fn robust_scale(residuals: &[f64]) -> f64 {
    let (count, mut keys) = (residuals.len(), Vec::from_iter(residuals.iter().map(|&residual| sort_key(residual))));
    let [low, high] = [1, 3].map(|quarters| {
        let [below, above] = order_statistics(&mut keys, quarters * (count - 1) / 4);
        below + (quarters * (count - 1) % 4) as f64 / 4.0 * (above - below)
    });
    let mean = residuals.iter().sum::<f64>() / count as f64;
    let centred = Vec::from_iter(residuals.iter().map(|residual| residual - mean));
    (length(&centred) / (count as f64 - 1.0).sqrt()).min((high - low) / 1.34)
}

/// The bandwidth for residuals with a scale of 1.
fn hall_sheather(tau: f64, count: usize) -> f64 {
    let tail = tau.min(1.0 - tau);
    let at = normal_quantile(tail);
    let mut half =
        (CRITICAL.powi(2) * 1.5 / (2.0 * at * at + 1.0) / count as f64).cbrt() * normal_density(at).cbrt().powi(2);
    while half > tail {
        half /= 2.0;
    }
    normal_quantile(tail + half) - normal_quantile(tail - half)
}
