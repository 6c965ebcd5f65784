//! The kinds of model: one file or folder each, behind one trait.

pub(crate) mod family;
pub(crate) mod least_squares;
pub(crate) mod penalty;
pub(crate) mod resistant;
pub(crate) mod steps;
pub(crate) mod within;

use crate::{
    base::error::Result,
    numeric::{
        batch::Batch,
        device::{Device, Executor},
        fits::{Declaration, Fits},
        solve::MomentEstimator,
    },
};

/// A way from rows to estimates.
pub(crate) trait Estimator {
    /// What its fits are like. Tables, reports and saved models go by this alone.
    fn declaration(&self) -> Declaration;

    /// Writes the fit of each group and target, as the spec of `fits` asks. On [`Device::Reference`] it must take a
    /// route that can check the others.
    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()>;

    /// The same estimator, if it can start from moments that were summed elsewhere, as those of sliding windows and
    /// of resident designs are.
    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        None
    }
}

/// Fills `fits` by the estimator that their spec names.
pub(crate) fn fit(executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
    let spec = fits.spec;
    if spec.is_within() {
        executor.require_device()?;
        within::fit(batch, fits, executor.device == Device::Reference);
    } else {
        spec.estimator().fit(executor, batch, fits)?;
    }
    batch.progress.proceed()
}
