//! One target's coefficients from a factor, and the decision whether they keep their digits.

use std::slice::ChunksExactMut;

use nalgebra::{DefaultAllocator, Dim, OVector, U1, allocator::Allocator};

use super::factor::{Factor, Level, dot, filled, uncentring_error, weighted_squares};
use crate::{
    base::lanes::Lane,
    numeric::{
        fits::{Outcome, Slot},
        linalg::{
            accuracy::{
                is_accurate_estimate, is_accurate_length, is_accurate_variance, is_surely_imperfect_fit,
                is_surely_perfect_fit,
            },
            tolerances::{HUGE, ROUNDOFF},
        },
        moments::{ColumnMoments, Moments, Summed},
    },
};

/// A least-squares solution with estimates of its errors.
pub(crate) struct Solution<D: Dim, V: Lane = f64>
where
    DefaultAllocator: Allocator<D>,
{
    target: ColumnMoments<V>,
    pub slopes: OVector<V, D>,
    /// Lᵀ·slopes: the fitted values in an orthonormal basis of the design.
    pub projection: OVector<V, D>,
    pub rss: V,
    /// How far `rss` may be off.
    pub rss_doubt: V,
    /// How far the vector of fitted values may be off. An estimate's error is this times its spread.
    pub fitted_doubt: V,
}

/// What follows from a solution.
pub(super) struct Verdict<V> {
    /// The estimate of the intercept or of the term that stands for it, and its standard error.
    level: V,
    level_error: V,
    sigma: V,
    residual: V,
    explained: V,
    /// 1 where every figure keeps 9 digits, and 0 elsewhere.
    accurate: V,
}

impl<D: Dim, V: Lane> Factor<D, V>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// Solves the normal equations for one of the moments' columns.
    #[inline(always)]
    pub fn solve(&self, moments: &impl Summed<V>, column: usize) -> Solution<D, V> {
        let (target, zero) = (moments.column(column), self.weight.splat(0.0));
        let (mut projection, mean) = (filled(self.mean.shape_generic().0, U1, zero), target.mean());
        for i in 0..self.mean.len() {
            projection[i] = moments.product(i, column) + self.pull * self.mean[i] * mean;
        }
        self.substitute(&mut projection);
        let slopes = self.unwhiten(&projection);
        let of_target = target.error + uncentring_error(self.pull, mean);
        let rss_doubt = weighted_squares(of_target, self.error.as_slice(), slopes.as_slice());
        // The means carry the same relative error as the products, which the last term covers.
        let fitted_doubt = ((self.doubt + zero.splat(4.0 * ROUNDOFF)) * rss_doubt).sqrt();
        let rss = target.square + self.pull * mean * mean - dot(zero, projection.as_slice(), projection.as_slice());
        Solution { target, slopes, projection, rss, rss_doubt, fitted_doubt }
    }

    /// `epsilon` is the relative rounding of the target's input. With `combined`, any combination of the
    /// estimates must keep its digits, also one that is far smaller than they are.
    #[inline(always)]
    pub(super) fn judge(&self, solution: &Solution<D, V>, epsilon: V, combined: bool) -> Verdict<V> {
        let Solution { target, ref slopes, ref projection, rss, rss_doubt, fitted_doubt } = *solution;
        let (zero, mean) = (rss.splat(0.0), target.mean());
        let mean_square = self.weight * mean.squared();
        let level = mean - dot(zero, self.mean.as_slice(), slopes.as_slice());

        let mut moved = epsilon * (target.square + mean_square).sqrt() + level.abs() * self.level_rounding;
        for i in 0..slopes.len() {
            moved = moved + slopes[i].abs() * self.rounding[i];
        }
        let df = self.rows - self.rank;
        let is_perfect = df.is_zero() | is_surely_perfect_fit(rss, rss_doubt, moved);
        let is_clear = is_surely_imperfect_fit(rss, moved) & is_accurate_variance(rss_doubt + self.doubt * rss, rss);
        let residual = rss.only(!is_perfect).sqrt();
        let sigma = residual / df.sqrt();

        // No estimate need be finer than the rounding of the target allows.
        let finest = (target.square + self.pull * mean.squared()) * (8.0 * ROUNDOFF).powi(2);
        let doubt = fitted_doubt.only(!fitted_doubt.squared().at_most(finest));
        let (level, level_spread) = match self.intercept {
            true => (level, self.level_spread),
            false => (level / self.level_value, self.level_spread / self.level_value.abs()),
        };
        let mut accurate = self.is_accurate()
            & (target.square + mean_square).below(zero.splat(HUGE * HUGE))
            & (is_perfect | is_clear)
            & (!self.pull.is_zero() | is_accurate_estimate(doubt * level_spread, level, sigma * level_spread));
        for i in 0..slopes.len() {
            accurate = accurate & is_accurate_estimate(doubt * self.spread[i], slopes[i], sigma * self.spread[i]);
        }
        if combined {
            accurate = accurate & (is_perfect | is_accurate_length(doubt, sigma));
        }
        let of_level = mean_square.only(zero.at_most(self.level_term));
        let explained = dot(of_level, projection.as_slice(), projection.as_slice()).sqrt();
        let accurate = zero.splat(1.0).only(accurate);
        Verdict { level, level_error: sigma * level_spread, sigma, residual, explained, accurate }
    }

    /// If one lane's fit keeps its digits, writes it to `slot` and returns the rest. `moments` are that lane's.
    #[inline(always)]
    pub(super) fn write(
        &self,
        solution: &Solution<D, V>,
        verdict: &Verdict<V>,
        lane: usize,
        (moments, column): (&Moments, usize),
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        if verdict.accurate.get(lane) == 0.0 {
            return None;
        }
        let (first, terms, sigma) = (usize::from(self.intercept), self.mean.len(), verdict.sigma.get(lane));
        let (estimates, std_errors) = (&mut slot.estimates[first..][..terms], &mut slot.std_errors[first..][..terms]);
        for i in 0..terms {
            // Adding zero turns -0 into 0.
            let spread = self.spread[i].get(lane);
            let known = if spread == 0.0 { f64::NAN } else { 0.0 };
            (estimates[i], std_errors[i]) = (solution.slopes[i].get(lane) + known, sigma * spread + known);
        }
        if let Ok(place) = usize::try_from(if self.intercept { 0 } else { self.level_term.get(lane) as i32 }) {
            slot.estimates[place] = verdict.level.get(lane) + 0.0;
            slot.std_errors[place] = verdict.level_error.get(lane);
        }
        slot.pass_through(&moments.columns[..terms], &moments.columns[column]);
        if let Some(root) = slot.root(sigma) {
            write_root(root, self.inverse.as_slice(), lane, self.level_in(lane), moments);
        }
        let (rank, condition) = (self.rank.get(lane) as u16, self.condition.get(lane));
        Some(Outcome::new(
            moments.counts,
            rank.into(),
            verdict.residual.get(lane),
            verdict.explained.get(lane),
            condition,
        ))
    }
}

/// Writes the columns of a covariance's root: the level's if there is one, then those of one lane's U.
#[inline(never)]
fn write_root<V: Lane>(mut root: ChunksExactMut<'_, f64>, inverse: &[V], lane: usize, level: Level, moments: &Moments) {
    let (terms, first) = (&moments.columns[..moments.terms], usize::from(level == Level::Intercept));
    let (place, divisor) = match level {
        Level::Term(term) => (term, terms[term].mean()),
        _ => (0, 1.0),
    };
    if level != Level::None
        && let Some(out) = root.next()
    {
        out[place] = 1.0 / (moments.counts.weight.sqrt() * divisor);
    }
    let columns = (0..terms.len()).map(|j| &inverse[j * terms.len()..][..=j]);
    for (column, out) in columns.filter(|column| column[column.len() - 1].get(lane) != 0.0).zip(root) {
        let mut of_level = 0.0;
        for ((entry, term), out) in column.iter().zip(terms).zip(&mut out[first..]) {
            *out = entry.get(lane);
            // Without an intercept the centre is zero.
            of_level += *out * term.beyond_mean(if first == 1 { term.mean() } else { 0.0 });
        }
        if level != Level::None {
            out[place] = of_level / divisor;
        }
    }
}
