//! One target's solution of the normal equations, and the test of whether it has 9 digits.

use std::slice::ChunksExactMut;

use nalgebra::{DefaultAllocator, Dim, OVector, U1, allocator::Allocator};

use super::factor::{Factor, dot, filled, weighted_squares};
use crate::{
    base::lanes::Lane,
    numeric::{
        fits::{Outcome, Slot},
        linalg::{
            accuracy::{
                is_accurate_estimate, is_accurate_length, is_accurate_variance, is_surely_imperfect_fit,
                is_surely_perfect_fit,
            },
            cholesky,
            tolerances::{HUGE, ROUNDOFF},
        },
        moments::{ColumnMoments, MomentAccess, Moments},
    },
};

/// A least-squares solution with bounds on its errors.
pub(super) struct Solution<D: Dim, V: Lane = f64>
where
    DefaultAllocator: Allocator<D>,
{
    pub target: ColumnMoments<V>,
    pub slopes: OVector<V, D>,
    /// Lᵀ·slopes: the fitted values in an orthonormal basis of the design.
    pub coordinates: OVector<V, D>,
    pub rss: V,
    pub rss_error: V,
    /// The length of the error of the fitted values. An estimate is off by at most this times its unit error.
    pub fitted_error: V,
}

/// The figures that follow from a solution.
pub(super) struct VerifiedFigures<V> {
    /// The estimate of the intercept or of the constant term, and its standard error.
    constant: V,
    constant_std_error: V,
    sigma: V,
    /// The lengths of the residuals and of the fitted values.
    residual: V,
    explained: V,
    /// 1 where every figure has 9 digits, and 0 elsewhere.
    is_accurate: V,
}

impl<D: Dim, V: Lane> Factor<D, V>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// Solves the normal equations for one of the moments' columns.
    #[inline(always)]
    pub fn solve(&self, moments: &impl MomentAccess<V>, column: usize) -> Solution<D, V> {
        let (target, zero, uncentring) =
            (moments.column(column), self.rows.splat(0.0), self.centring.uncentring_weight);
        let (mut coordinates, mean) = (filled(self.means.shape_generic().0, U1, zero), target.mean());
        for i in 0..self.means.len() {
            coordinates[i] = moments.product(i, column) + uncentring * self.means[i] * mean;
        }
        cholesky::substitute(self.lower.as_slice(), self.inverse_root.as_slice(), coordinates.as_mut_slice());
        let slopes = self.unwhiten(&coordinates);
        // rss = vᵀGv for the moments G and v = (−b, 1), so independent errors √(eᵢ·eⱼ) in G move it by Σ vⱼ²·eⱼ.
        let of_target = target.error + self.centring.uncentring_error(mean);
        let rss_error = weighted_squares(of_target, self.product_errors.as_slice(), slopes.as_slice());
        // The fitted values move by Uᵀ·δG·v, whose square is (Σ eⱼ·C⁻¹ⱼⱼ)·(Σ vⱼ²·eⱼ). The 4u covers the means.
        let fitted_error = ((self.relative_error + zero.splat(4.0 * ROUNDOFF)) * rss_error).sqrt();
        let rss = target.square + uncentring * mean * mean - dot(zero, coordinates.as_slice(), coordinates.as_slice());
        Solution { target, slopes, coordinates, rss, rss_error, fitted_error }
    }

    /// `epsilon` is the relative rounding of the target's input. With `for_contrasts`, any combination of the
    /// estimates must have 9 digits, also one that is far smaller than they are.
    #[inline(always)]
    pub fn verify(&self, solution: &Solution<D, V>, epsilon: V, for_contrasts: bool) -> VerifiedFigures<V> {
        let Solution { target, ref slopes, ref coordinates, rss, rss_error, fitted_error } = *solution;
        let (zero, mean, centring) = (rss.splat(0.0), target.mean(), &self.centring);
        let mean_square = centring.weight * mean.squared();
        let intercept = mean - dot(zero, self.means.as_slice(), slopes.as_slice());

        // The bracket of the rank rule: r(y) + Σ |bⱼ|·r(xⱼ).
        let mut rounding =
            epsilon * (target.square + mean_square).sqrt() + intercept.abs() * centring.constant_rounding;
        for i in 0..slopes.len() {
            rounding = rounding + slopes[i].abs() * self.input_rounding[i];
        }
        let df = self.rows - self.rank;
        let is_perfect = df.is_zero() | is_surely_perfect_fit(rss, rss_error, rounding);
        let has_accurate_rss =
            is_surely_imperfect_fit(rss, rounding) & is_accurate_variance(rss_error + self.relative_error * rss, rss);
        let residual = rss.only(!is_perfect).sqrt();
        let sigma = residual / df.sqrt();

        // An error up to 8u·‖y‖ counts as none, since rounding the target alone does as much.
        let negligible = (target.square + centring.uncentring_weight * mean.squared()) * (8.0 * ROUNDOFF).powi(2);
        let error = fitted_error.only(!fitted_error.squared().at_most(negligible));
        let (constant, unit_error) = match centring.intercept {
            true => (intercept, self.constant_unit_error),
            false => (intercept / centring.constant_value, self.constant_unit_error / centring.constant_value.abs()),
        };
        let mut is_accurate = self.is_accurate()
            & (target.square + mean_square).below(zero.splat(HUGE * HUGE))
            & (is_perfect | has_accurate_rss)
            & (!centring.is_centred() | is_accurate_estimate(error * unit_error, constant, sigma * unit_error));
        for i in 0..slopes.len() {
            let unit_error = self.unit_errors[i];
            is_accurate = is_accurate & is_accurate_estimate(error * unit_error, slopes[i], sigma * unit_error);
        }
        if for_contrasts {
            is_accurate = is_accurate & (is_perfect | is_accurate_length(error, sigma));
        }
        let of_constant = mean_square.only(centring.has_constant_term());
        let explained = dot(of_constant, coordinates.as_slice(), coordinates.as_slice()).sqrt();
        let is_accurate = zero.splat(1.0).only(is_accurate);
        VerifiedFigures { constant, constant_std_error: sigma * unit_error, sigma, residual, explained, is_accurate }
    }

    /// If one lane's fit has 9 digits, writes its coefficients to `slot` and returns the rest. `moments` are that lane's.
    #[inline(always)]
    pub fn write(
        &self,
        solution: &Solution<D, V>,
        figures: &VerifiedFigures<V>,
        lane: usize,
        (moments, column): (&Moments, usize),
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        if figures.is_accurate.get(lane) == 0.0 {
            return None;
        }
        let (first, terms, sigma) = (usize::from(self.centring.intercept), self.means.len(), figures.sigma.get(lane));
        let (estimates, std_errors) = (&mut slot.estimates[first..][..terms], &mut slot.std_errors[first..][..terms]);
        for i in 0..terms {
            // Adding NaN marks a term that is left out, and adding zero turns -0 into 0.
            let unit_error = self.unit_errors[i].get(lane);
            let mark = if unit_error == 0.0 { f64::NAN } else { 0.0 };
            (estimates[i], std_errors[i]) = (solution.slopes[i].get(lane) + mark, sigma * unit_error + mark);
        }
        let constant = self.centring.constant_index(lane);
        if let Some(index) = constant {
            slot.estimates[index] = figures.constant.get(lane) + 0.0;
            slot.std_errors[index] = figures.constant_std_error.get(lane);
        }
        slot.write_predictor(&moments.columns[..terms], &moments.columns[column]);
        if let Some(root) = slot.root(sigma) {
            write_root(root, self.inverse_root.as_slice(), lane, (first, constant), moments);
        }
        let (rank, condition) = (self.rank.get(lane) as u16, self.condition.get(lane));
        let (residual, explained) = (figures.residual.get(lane), figures.explained.get(lane));
        Some(Outcome::new(moments.counts, rank.into(), residual, explained, condition))
    }
}

/// Writes the columns of a covariance's root: the constant's if there is one, then those of one lane's U. `first` is the
/// index of the first term among the coefficients, and `constant` that of the constant.
#[inline(never)]
fn write_root<V: Lane>(
    mut root: ChunksExactMut<'_, f64>,
    inverse_root: &[V],
    lane: usize,
    (first, constant): (usize, Option<usize>),
    moments: &Moments,
) {
    let terms = &moments.columns[..moments.terms];
    let constant_value = constant.filter(|_| first == 0).map_or(1.0, |term| terms[term].mean());
    if let Some((index, out)) = constant.and_then(|index| Some((index, root.next()?))) {
        out[index] = 1.0 / (moments.counts.weight.sqrt() * constant_value);
    }
    let columns = (0..terms.len()).map(|j| &inverse_root[j * terms.len()..][..=j]);
    for (column, out) in columns.filter(|column| column[column.len() - 1].get(lane) != 0.0).zip(root) {
        let mut at_centre = 0.0;
        for ((entry, term), out) in column.iter().zip(terms).zip(&mut out[first..]) {
            *out = entry.get(lane);
            // The stored centre is the rounded mean, or zero without an intercept.
            at_centre += *out * term.deviation(if first == 1 { term.mean() } else { 0.0 });
        }
        constant.into_iter().for_each(|index| out[index] = at_centre / constant_value);
    }
}
