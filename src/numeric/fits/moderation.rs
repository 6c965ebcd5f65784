//! Smyth's (2004) moderated errors: each fit's variance is drawn towards a prior that all fits share.

use std::ops::Range;

use rayon::prelude::*;

use super::{Fit, Fits};
use crate::base::{
    gamma::{digamma, inverse_trigamma, trigamma},
    vectors,
};

/// A variance below this fraction of the median counts as that, so that its logarithm is no outlier. limma does the same.
const MIN_VARIANCE_FRACTION: f64 = 1e-5;

/// What the fits' variances have in common: a scaled inverse chi-squared distribution.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Prior {
    /// The root of its scale.
    pub sigma: f64,
    /// `None` if the variances differ no more than chance would have them, so that it has infinitely many.
    pub df: Option<f64>,
    /// The residual degrees of freedom of all fits, which no test may exceed.
    pub all_df: f64,
}

impl Prior {
    /// Matches the mean and variance of the logarithms of the variances. Each fit is its sigma and its
    /// residual degrees of freedom.
    pub fn of(mut fits: Vec<(f64, f64)>) -> Self {
        fits.retain(|&(sigma, df)| sigma.is_finite() && df > 0.0);
        let (count, all_df) = (fits.len() as f64, fits.iter().map(|(_, df)| df).sum());
        if fits.len() < 2 {
            return Self { sigma: fits.first().map_or(0.0, |&(sigma, _)| sigma), df: Some(0.0), all_df };
        }
        // Sorted, their order in the table leaves no trace in the sums.
        fits.par_sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let median = fits[(fits.len() - 1) / 2].0.hypot(fits[fits.len() / 2].0) / 2.0_f64.sqrt();
        let unit = if median > 0.0 { median } else { 1.0 };
        let variance = |sigma: f64| (sigma / unit).powi(2).max(MIN_VARIANCE_FRACTION);

        let mut known = hashbrown::HashMap::with_hasher(foldhash::fast::FixedState::default());
        let (mut logarithms, mut sampling_variance) = (Vec::with_capacity(fits.len()), 0.0);
        for &(sigma, df) in &fits {
            let (bias, log_variance) = *known.entry(df.to_bits()).or_insert_with(|| (bias(df), trigamma(df / 2.0)));
            logarithms.push(variance(sigma).ln() - bias);
            sampling_variance += log_variance / count;
        }
        let mean = logarithms.iter().sum::<f64>() / count;
        let excess = logarithms.iter().map(|logarithm| (logarithm - mean).powi(2)).sum::<f64>() / (count - 1.0)
            - sampling_variance;
        let df = (excess > 0.0).then(|| 2.0 * inverse_trigamma(excess));
        let plain_mean = || fits.iter().map(|&(sigma, _)| variance(sigma)).sum::<f64>() / count;
        Self { sigma: unit * df.map_or_else(plain_mean, |df| (mean + bias(df)).exp()).sqrt(), df, all_df }
    }

    /// The degrees of freedom for the tests of a fit that has so many of its own.
    #[inline]
    pub(super) fn freedom(&self, df_resid: f64) -> f64 {
        self.df.map_or(self.all_df, |df| self.all_df.min(df_resid + df))
    }

    /// A fit's sigma, drawn towards this one.
    #[inline]
    fn sigma_of(&self, fit: &Fit<'_>) -> f64 {
        let (Some(df), Some(df_resid)) = (self.df, fit.df_resid()) else { return self.sigma };
        fit.summary().residual.hypot(self.sigma * df.sqrt()) / (df_resid as f64 + df).sqrt()
    }
}

/// How far the logarithm of a variance with so many degrees of freedom lies from the truth's, on average.
fn bias(df: f64) -> f64 {
    digamma(df / 2.0) - (df / 2.0).ln()
}

impl Fits {
    /// Gives classical least-squares fits the errors that follow from `prior`. They must hold their covariances.
    pub(crate) fn moderate(&mut self, prior: Prior) {
        self.rescale_errors(0..self.summaries.len(), prior);
        self.prior = Some(prior);
    }

    /// The same with a prior for each group, from its own targets. Each fit stores its degrees of freedom.
    pub(crate) fn moderate_each_group(&mut self) {
        let variance = |fit: Fit<'_>| (fit.sigma(), fit.df_resid().unwrap_or(0) as f64);
        for group in 0..self.groups {
            let fits = group * self.targets..(group + 1) * self.targets;
            let prior = Prior::of(fits.clone().map(|index| variance(self.at(index))).collect());
            fits.clone().for_each(|index| self.freedoms[index] = prior.freedom(variance(self.at(index)).1));
            self.rescale_errors(fits, prior);
        }
    }

    fn rescale_errors(&mut self, fits: Range<usize>, prior: Prior) {
        let (width, length) = (self.lengths.width, self.lengths.covariance);
        let (mut std_errors, mut weights, mut whitened) =
            (std::mem::take(&mut self.std_errors), vec![0.0; width], vec![0.0; width]);
        for (index, std_errors) in fits.clone().zip(std_errors[fits.start * width..].chunks_exact_mut(width.max(1))) {
            let fit = self.at(index);
            let (Some(predictor), Some(covariance)) = (fit.line(), fit.covariance()) else { continue };
            let sigma = prior.sigma_of(&fit);
            for (term, std_error) in
                std_errors.iter_mut().enumerate().filter(|(term, _)| !fit.estimates()[*term].is_nan())
            {
                // A perfect or saturated fit has no errors to scale.
                *std_error = sigma
                    * if covariance.scale > 0.0 {
                        *std_error / covariance.scale
                    } else {
                        predictor.coefficient(term, &mut weights);
                        covariance.whiten(&weights, &mut whitened);
                        vectors::length(&whitened)
                    };
            }
            self.covariances[index * length] = sigma;
        }
        self.std_errors = std_errors;
    }
}
