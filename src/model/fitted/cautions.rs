//! The cautions that take another look at the rows. That looks at a sample of the fits, so that it costs little.

use crate::{
    base::{error::Result, progress::Progress, vectors::scattered},
    model::options::{Moderation, Settings},
    numeric::{
        batch::Batch,
        device::Device,
        drivers::Solver,
        fits::{Caution, Fit, Fits},
        inference::sandwich::default_lags,
        spec::{Errors, Spec},
    },
    results::cautions::Cautions,
};

/// Of each batch, at most so many fits are looked at, in so many of their first rows, and so many rows together.
const MAX_FITS: usize = 200;
const MAX_ROWS_OF_FIT: usize = 2000;
const MAX_ROWS: usize = 20_000;

/// Errors are unsafe where they allow for less than this share of the variance of a mean of the residuals.
const MIN_VARIANCE_SHARE: f64 = 0.75;

/// An autocorrelation of n independent values has an error of 1/√n, and is this many errors high in one fit of 10,000.
const BY_CHANCE: f64 = 3.7;

/// Whole numbers look like read counts if some are this high. Ratings and scores are not.
const HIGH_COUNT: f64 = 1000.0;

/// The cautions on one batch's fits, beyond those that each fit has found itself.
pub(super) fn of_batch(batch: &Batch<'_>, fits: &Fits, settings: &Settings) -> Result<Cautions> {
    let (mut cautions, spec) = (Cautions::default(), &settings.spec);
    let is_moderated = settings.moderation != Moderation::None;
    let is_in_time = settings.roles.order.is_some() && settings.roles.checks_autocorrelation;
    let (count, targets) = (fits.groups() * fits.targets(), fits.targets());
    if count == 0 || !(is_moderated || is_in_time) {
        return Ok(cautions);
    }
    // Multiples of the golden ratio spread the sample evenly, whatever the number of targets.
    let size = MAX_FITS.min(MAX_ROWS / (batch.rows() / fits.groups()).clamp(1, MAX_ROWS_OF_FIT)).min(count);
    let fit = move |at: usize| {
        let index = ((at as f64 + scattered(at)) * count as f64 / size as f64) as usize;
        [index.min(count - 1) / targets, index.min(count - 1) % targets]
    };
    let sample = batch.with_fits_as_groups(size, fit, MAX_ROWS_OF_FIT).watched(&Progress::default());
    let mut estimate = |caution: Caution, found: usize| {
        (cautions.fits[caution as usize], cautions.is_estimated[caution as usize]) =
            (found * count / size, size < count);
    };
    if is_in_time {
        let corrected = Solver::new(Device::Cpu).fit_with(&sample, &Spec::least_squares(Errors::Ar1))?;
        estimate(Caution::Autocorrelation, corrected.iter().filter(|fit| is_autocorrelated(fit, spec.errors)).count());
    }
    if is_moderated {
        let mut values = vec![0.0; sample.rows()];
        sample.targets.0.read(0..1, 0..sample.rows(), &mut values);
        let are_whole = values.iter().all(|value| value.is_nan() || (*value >= 0.0 && value.fract() == 0.0));
        let fitted = fits.iter().filter(|fit| fit.status().has_estimates()).count();
        if are_whole && values.iter().any(|value| *value >= HIGH_COUNT) {
            cautions.fits[Caution::RawCounts as usize] = fitted;
        }
        // All fits share the prior. A few variances of zero hardly move it.
        let constant = fits.iter().filter(|fit| fit.sigma() == 0.0).count();
        cautions.fits[Caution::ConstantTarget as usize] = if 100 * constant >= fitted { fitted } else { 0 };
    }
    Ok(cautions)
}

/// Whether a fit with AR(1) errors shows that the other `errors` are too small.
fn is_autocorrelated(fit: &Fit<'_>, errors: Errors) -> bool {
    let Some(rank) = fit.rank().filter(|_| fit.sigma() > 0.0) else { return false };
    // So many rows count, which is n·(1 − r)/(1 + r). With no errors it is under one more than the rank.
    let (rows, counted) = (fit.n() as f64, rank as f64 + fit.freedom().max(1.0));
    let r = (rows - counted) / (rows + counted);
    let lags = if let Errors::NeweyWest(lags) = errors { lags.unwrap_or_else(|| default_lags(fit.n())) } else { 0 };
    let bartlett = |lag: usize| 2.0 * (1.0 - lag as f64 / (lags as f64 + 1.0)) * r.powi(lag as i32);
    let allowed = 1.0 + (1..=lags.min(fit.n())).map(bartlett).sum::<f64>();
    r * rows.sqrt() > BY_CHANCE && allowed < MIN_VARIANCE_SHARE * rows / counted
}
