//! Compares fits with the reference's.

use std::fmt;

use rayon::prelude::*;

use crate::{
    base::error::{Result, refuse},
    numeric::{
        batch::Batch,
        device::{Device, Executor},
        estimators,
        fits::{Estimate, Fit, Fits, Route, Status},
        linalg::tolerances::{MAX_CONDITION, MIN_SENSITIVITY_FRACTION, PROMISED_ERROR},
    },
};

/// How some fits compare with the reference's fits of the same rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Check {
    /// The number of fits compared.
    pub fits: usize,
    /// The number of the others. They came from the reference, or are ill-conditioned and so promise no digits.
    pub skipped: usize,
    /// How many differ in status, rank or usable rows, or by more than the promised 9 digits.
    pub failures: usize,
    /// The largest relative difference in an estimate or standard error of the fits that were
    /// compared. An estimate is measured against the larger of itself and its standard error.
    pub worst: f64,
    /// The group and target where it lies.
    pub worst_at: (usize, usize),
}

impl Check {
    /// Fits `batch` again by the reference route, and compares each of `fits` with that.
    pub fn new(batch: &Batch<'_>, fits: &Fits) -> Result<Self> {
        if !fits.are_of(batch) {
            refuse!("the fits to check are not those of this batch");
        }
        fits.spec.accept(batch)?;
        Self::of_first_groups(batch, fits)
    }

    /// Like [`Self::new`], where `fits` may go on to more groups than `batch` has.
    pub(crate) fn of_first_groups(batch: &Batch<'_>, fits: &Fits) -> Result<Self> {
        let mut reference = Fits::new(batch, &fits.spec).with_sensitivities();
        estimators::fit(&Executor::default().on(Device::Reference), batch, &mut reference)?;
        Ok(Self::between(fits, &reference))
    }

    /// `reference` must have its sensitivities.
    pub(crate) fn between(fits: &Fits, reference: &Fits) -> Self {
        let one = |index: usize| {
            let theirs = reference.at(index);
            let worst = difference(fits.at(index), theirs, theirs.share(&reference.sensitivities));
            Self::of_one(worst, (index / fits.targets(), index % fits.targets()))
        };
        (0..reference.iter().len()).into_par_iter().with_min_len(1024).map(one).reduce(Self::default, Self::join)
    }

    /// `difference` is `None` for a fit that is skipped.
    pub(crate) fn of_one(difference: Option<f64>, worst_at: (usize, usize)) -> Self {
        match difference {
            Some(worst) => Self { fits: 1, skipped: 0, failures: usize::from(worst > PROMISED_ERROR), worst, worst_at },
            None => Self { skipped: 1, ..Self::default() },
        }
    }

    /// The relative difference of a lone estimate from the reference's.
    pub(crate) fn between_estimates(ours: Estimate, theirs: Estimate) -> f64 {
        let Estimate { value, std_error, df } = theirs;
        let freedom = if std_error > 0.0 { relative(ours.df, df, 1.0) } else { 0.0 };
        let of_value = relative(ours.value, value, value.abs().max(std_error));
        of_value.max(relative(ours.std_error, std_error, std_error)).max(freedom)
    }

    /// Whether every fit keeps the promise.
    pub fn passed(&self) -> bool {
        self.failures == 0
    }

    pub(crate) fn join(self, other: Self) -> Self {
        let worse = if other.worst > self.worst { other } else { self };
        let (fits, skipped) = (self.fits + other.fits, self.skipped + other.skipped);
        Self { fits, skipped, failures: self.failures + other.failures, ..worse }
    }
}

/// `None` if agreeing would show nothing.
fn difference(ours: Fit<'_>, theirs: Fit<'_>, sensitivities: &[f64]) -> Option<f64> {
    // The condition number is an estimate, so the two may fall on either side of its limit.
    let is_hidden = |own: Status, other: Status| own == Status::IllConditioned && other.yields_to_ill_conditioned();
    let (own, other) = (ours.status(), theirs.status());
    let same_status = own == other || is_hidden(own, other) || is_hidden(other, own);
    if !same_status || (ours.n(), ours.df_resid()) != (theirs.n(), theirs.df_resid()) {
        return Some(f64::INFINITY);
    }
    if ours.condition() > MAX_CONDITION || theirs.status() == Status::IllConditioned {
        return None;
    }
    let mut worst = 0.0_f64;
    for (term, (&estimate, &std_error)) in theirs.estimates().iter().zip(theirs.std_errors()).enumerate() {
        let scale = estimate.abs().max(std_error).max(MIN_SENSITIVITY_FRACTION * sensitivities[term]);
        worst = worst.max(relative(ours.estimates()[term], estimate, scale));
        worst = worst.max(relative(ours.std_errors()[term], std_error, std_error));
    }
    if let Some((own, other)) = ours.cv_error().zip(theirs.cv_error()) {
        worst = worst.max(relative(own, other, other));
    }
    if theirs.random().is_some() {
        let freedoms = (0..theirs.estimates().len()).map(|term| [ours, theirs].map(|fit| fit.term_freedom(term)));
        let figures = freedoms.chain([[ours.sigma(), theirs.sigma()]]);
        worst = figures.fold(worst, |worst, [ours, theirs]| worst.max(relative(ours, theirs, theirs)));
    }
    (ours.route() != Route::Reference || worst > PROMISED_ERROR).then_some(worst)
}

fn relative(ours: f64, theirs: f64, scale: f64) -> f64 {
    match (ours - theirs).abs() / scale {
        _ if ours == theirs || (ours.is_nan() && theirs.is_nan()) => 0.0,
        difference if difference.is_nan() => f64::INFINITY,
        difference => difference,
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fits, skipped, failures, worst, .. } = *self;
        let why = "ill-conditioned or from the reference itself";
        match failures {
            _ if fits == 0 => return write!(f, "no fit was compared with the reference; {skipped} skipped as {why}"),
            0 if skipped == 0 => write!(f, "all {fits} fits agree with the reference")?,
            0 => write!(f, "{fits} fits agree with the reference")?,
            _ => write!(f, "{failures} of {fits} fits differ from the reference")?,
        }
        if skipped > 0 {
            write!(f, "; {skipped} skipped as {why}")?;
        }
        write!(f, "; the worst relative difference is {worst:.1e}")
    }
}
