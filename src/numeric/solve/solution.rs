//! One target's coefficients from a factor, and the decision whether they keep their digits.

use nalgebra::{DefaultAllocator, Dim, OVector, allocator::Allocator};

use super::{
    RANK_MARGIN, TOLERANCE, VARIANCE_TOLERANCE,
    factor::{Factor, Level, uncentring_error, vector},
};
use crate::numeric::{
    fits::{Outcome, Slot},
    moments::{HUGE, Moments, ROUNDOFF},
};

/// A least-squares solution with estimates of its errors.
pub(crate) struct Solution<D: Dim>
where
    DefaultAllocator: Allocator<D>,
{
    pub slopes: OVector<f64, D>,
    /// Lᵀ·slopes: the fitted values in an orthonormal basis of the design.
    pub projection: OVector<f64, D>,
    pub rss: f64,
    /// How far `rss` may be off.
    pub rss_doubt: f64,
    /// How far the vector of fitted values may be off. An estimate's error is this times its spread.
    pub fitted_doubt: f64,
}

impl<D: Dim> Factor<D>
where
    DefaultAllocator: Allocator<D, D> + Allocator<D>,
{
    /// Solves the normal equations for one of the moments' columns.
    #[inline(always)]
    pub fn solve(&self, moments: &Moments, column: usize) -> Solution<D> {
        let (target, pull) = (&moments.columns[column], self.pull());
        let (terms, mean) = (self.mean.shape_generic().0, target.mean());
        let mut projection = vector(terms, |i| moments.product(i, column) + pull * self.mean[i] * mean);
        self.substitute(&mut projection);
        let slopes = self.unwhiten(&projection);
        let from_terms: f64 = (0..terms.value()).map(|i| slopes[i] * self.error[i] * slopes[i]).sum();
        let rss_doubt = from_terms + target.error + uncentring_error(pull, mean);
        // The means carry the same relative error as the products, which the last term covers.
        let fitted_doubt = ((self.doubt + 4.0 * ROUNDOFF) * rss_doubt).sqrt();
        let rss = target.square + pull * mean * mean - projection.norm_squared();
        Solution { slopes, projection, rss, rss_doubt, fitted_doubt }
    }

    /// Writes the estimates and errors to `slot`, and returns the rest if all keep 9 digits.
    #[inline(always)]
    pub fn report(
        &self,
        solution: &Solution<D>,
        moments: &Moments,
        column: usize,
        epsilon: f64,
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        let Solution { slopes, rss, rss_doubt, fitted_doubt, .. } = solution;
        let (target, terms) = (&moments.columns[column], slopes.len());
        let mean_square = self.weight * target.mean().powi(2);
        let level = target.mean() - self.mean.dot(slopes);
        if !(self.is_accurate() && target.square + mean_square < HUGE * HUGE) {
            return None;
        }

        let moved: f64 = (0..terms).map(|i| slopes[i].abs() * self.rounding[i]).sum();
        let own = epsilon * (target.square + mean_square).sqrt();
        let perfect = (RANK_MARGIN * (own + moved + level.abs() * self.level_rounding)).powi(2);
        let df = moments.counts.rows - self.rank;
        // Close to the limit, whether a fit is perfect is the reference's decision.
        let residual = if df == 0 || rss + rss_doubt <= 0.8 * perfect {
            0.0
        } else if *rss > 1.2 * perfect && *rss_doubt <= (VARIANCE_TOLERANCE - self.doubt) * rss {
            rss.sqrt()
        } else {
            return None;
        };

        let sigma = residual / (df as f64).sqrt();
        // No estimate need be finer than the rounding of the target allows.
        let target_square = target.square + self.pull() * target.mean().powi(2);
        let mut accurate = true;
        let exempt = fitted_doubt.powi(2) <= (8.0 * ROUNDOFF).powi(2) * target_square;
        let mut write = |index: usize, estimate: f64, spread: f64| {
            let std_error = sigma * spread;
            let doubt = fitted_doubt * spread / TOLERANCE;
            accurate &= (exempt | (doubt <= estimate.abs()) | (doubt <= std_error)) & estimate.is_finite();
            // Adding zero turns -0 into 0.
            let known = if spread == 0.0 { f64::NAN } else { 0.0 };
            (slot.estimates[index], slot.std_errors[index]) = (estimate + known, std_error + known);
        };
        let first = usize::from(self.level == Level::Intercept);
        for i in 0..terms {
            write(first + i, slopes[i], self.spread[i]);
        }
        let mut explained = solution.projection.norm_squared();
        match self.level {
            Level::None => {}
            Level::Intercept => write(0, level, self.level_spread),
            Level::Term(i) => {
                write(i, level / self.mean[i], self.level_spread / self.mean[i].abs());
                explained += mean_square;
            }
        }
        accurate.then(|| Outcome::new(moments.counts, self.rank, residual, explained.sqrt(), self.condition))
    }
}
