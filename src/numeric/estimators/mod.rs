//! The kinds of model: one file or folder each, behind one trait.

mod cross_validation;
pub(crate) mod curve;
pub(crate) mod glm;
pub(crate) mod irls;
mod m_estimate;
mod mixed;
pub(crate) mod ols;
mod orthonormal;
pub(crate) mod penalty;
pub(crate) mod projected;
mod quantile;
pub(crate) mod voom;

use crate::{
    base::{
        error::{Result, refuse},
        message::Mention::{self, Words},
    },
    numeric::{
        batch::{Batch, Columns},
        device::{Device, Executor},
        estimators::ols::MomentEstimator,
        fits::{Declaration, Feature, Fits},
        projection::Uninformative,
        spec::{Errors, Folds, Glm, Kind, Mixed, Spec},
    },
};
use ols::LeastSquares;
use projected::WithEffects;

/// The most variances and covariances of random effects. A fit has a matrix for each pair of them.
const MAX_VARIANCES: usize = 100;

/// A way from rows to estimates.
pub(crate) trait Estimator {
    /// What it supports, and what its fits are like. Refusals, tables, reports and saved models go by this alone.
    fn declaration(&self) -> Declaration;

    /// The method in a few words, for the report.
    fn description(&self) -> String;

    /// Writes the fit of each group and target, as the spec of `fits` asks. On [`Device::Reference`] it must take a
    /// route that can check the others.
    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()>;

    /// The same estimator, if it can start from moments that were summed elsewhere, as those of sliding windows and
    /// of resident designs are.
    fn on_moments(&self) -> Option<&dyn MomentEstimator> {
        None
    }

    /// How it is fitted with fixed effects, if it declares that it can be.
    fn with_effects(&self) -> Option<WithEffects<'_>> {
        None
    }
}

/// Fills `fits` by the estimator that their spec names.
pub(crate) fn fit(executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
    let spec = fits.spec;
    if batch.target_weights.is_some() {
        return with_fits_as_groups(batch, fits, |batch, fits| fit(executor, batch, fits));
    }
    match spec.estimator().with_effects().filter(|_| spec.is_projected) {
        Some(estimator) => {
            executor.require_device().map(|()| estimator.fit(batch, fits, executor.device == Device::Reference))?
        }
        None => spec.estimator().fit(executor, batch, fits)?,
    }
    batch.progress.proceed()
}

/// Has `fit` fill `fits` from a batch in which each is a group. That is how targets get weights of their own.
fn with_fits_as_groups(
    batch: &Batch<'_>,
    fits: &mut Fits,
    fit: impl FnOnce(&Batch<'_>, &mut Fits) -> Result<()>,
) -> Result<()> {
    let (groups, targets) = (batch.group_count(), batch.targets.width());
    fits.reshape(groups * targets, 1);
    let result =
        fit(&batch.with_fits_as_groups(groups * targets, move |fit| [fit / targets, fit % targets], usize::MAX), fits);
    fits.reshape(groups, targets);
    result
}

impl Spec {
    /// The one place that tells the kinds of model apart.
    #[inline]
    pub(crate) fn estimator(&self) -> &dyn Estimator {
        match &self.kind {
            Kind::LeastSquares => &LeastSquares,
            Kind::Penalised(penalty) => penalty,
            Kind::Family(glm) => glm,
            Kind::CrossValidated(cross_validation) => cross_validation,
            Kind::MEstimate(loss) => loss,
            Kind::Quantile(quantile) => quantile,
            Kind::Voom(None) => &voom::Voom(None),
            Kind::Voom(Some(Mixed::Reml)) => &voom::Voom(Some(Mixed::Reml)),
            Kind::Voom(Some(Mixed::Ml)) => &voom::Voom(Some(Mixed::Ml)),
            Kind::Mixed(likelihood) => likelihood,
            Kind::Curve(loss) => loss,
        }
    }

    /// A generalised linear model with these errors.
    pub fn glm(glm: Glm, errors: Errors) -> Result<Self> {
        glm.check().and_then(|()| Self { kind: Kind::Family(glm), ..Self::default() }.with_errors(errors))
    }

    /// The same estimator with another kind of standard error, if it has that kind.
    ///
    /// ```
    /// use manyfit::{Errors, Loss, Spec};
    ///
    /// assert!(Spec::m_estimate(Loss::Huber).with_errors(Errors::Hc1).is_ok());
    /// assert!(Spec::quantile(0.5)?.with_errors(Errors::Hc1).is_err());
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn with_errors(self, errors: Errors) -> Result<Self> {
        let spec = Self { errors, ..self };
        spec.require(&[]).map(|()| spec)
    }

    /// Refuses errors that the estimator does not support, and any feature of a batch that goes with neither.
    fn require(&self, of_batch: &[Option<(Feature, Mention)>]) -> Result<()> {
        let errors = self.errors.feature().map(|feature| (feature, Words("this kind of standard error")));
        let wanted: Vec<_> = of_batch.iter().chain([&errors]).flatten().copied().collect();
        self.declaration().require(Words("this estimator"), &wanted)
    }

    /// Refuses a batch that lacks what this needs, or has what it would ignore.
    pub(crate) fn accept(&self, batch: &Batch<'_>) -> Result<()> {
        let (glm, targets) = (self.family(), batch.targets.width());
        self.require(&[
            batch.effects.as_ref().map(|_| (Feature::Effects, Words("absorbing effects"))),
            batch.instruments.as_ref().map(|_| (Feature::Instruments, Words("instrumenting"))),
        ])?;
        if self.is_curve() != batch.curve.is_some() {
            refuse!("a batch with a curve needs Spec::curve, and that needs such a batch");
        } else if self.is_mixed() == batch.random.is_empty() {
            refuse!("a batch with random effects needs Spec::mixed, and that needs such a batch");
        } else if batch.variance_parameters() > MAX_VARIANCES {
            refuse!(
                "the random terms have {} variances and covariances, and the limit is {MAX_VARIANCES}; (x || factor) has no covariances",
                batch.variance_parameters()
            );
        } else if glm.is_none() && (batch.offset.is_some() || batch.start.is_some()) {
            refuse!("only a Glm takes an offset or a start; for least squares, take the offset from the targets");
        } else if batch.trials.is_some() && !glm.is_some_and(|glm| glm.family.is_binomial()) {
            refuse!("the batch has trials, which only the binomial families use");
        } else if batch.trials.as_ref().is_some_and(|trials| trials.width() != targets) {
            refuse!("each of the {targets} targets needs its column of trials");
        } else if batch.target_weights.as_ref().is_some_and(|own| own.width() != targets || self.is_voom()) {
            refuse!(
                "each of the {targets} targets needs its column of weights, except under voom, which finds its own"
            );
        } else if self.errors == Errors::Cr2 && batch.clusters.as_ref().is_some_and(|codes| codes.width() > 1) {
            refuse!("CR2 errors are clustered in one way; for two, use Errors::Clustered");
        } else if let Some(start) = batch.start.filter(|start| start.len() != targets * batch.coefficients()) {
            refuse!("the start has {} values, but needs {} for each target", start.len(), batch.coefficients());
        }
        self.accept_penalty(batch)?;
        let ways = batch.clusters.as_ref().map_or(0, Columns::width);
        match (self.errors.is_clustered(), ways > 0) {
            _ if batch.targets.width() == 0 => refuse!("the batch has no target"),
            _ if ways == 1 && matches!(self.folds(), Some(Folds::Clusters | Folds::Runs(_))) => Ok(()),
            _ if self.folds() == Some(Folds::Clusters) => {
                refuse!("Folds::Clusters needs a batch with clusters in one way")
            }
            (true, false) => refuse!("Errors::{} needs a batch with clusters", format!("{:?}", self.errors)),
            (false, true) => refuse!("the batch has clusters, which only Errors::Clustered and Errors::Cr2 use"),
            _ => Ok(()),
        }
    }

    /// Refuses bounds or strengths that this would ignore.
    fn accept_penalty(&self, batch: &Batch<'_>) -> Result<()> {
        match self.penalty().filter(|_| self.family().is_none()) {
            _ if !batch.strengths.is_empty() && self.folds().is_none() => {
                refuse!("the batch has strengths to choose from, which only Spec::cross_validated uses")
            }
            None if !batch.bounds.is_empty() => refuse!("a batch with bounds needs Spec::penalised"),
            Some(penalty) if penalty.non_negative && batch.bounds.iter().any(|[_, upper]| *upper < 0.0) => {
                refuse!("a slope cannot be non-negative and have an upper bound below zero")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn declaration(&self) -> Declaration {
        let declaration = self.estimator().declaration();
        let is_linear = self.is_projected
            && self.estimator().with_effects().is_some_and(|estimator| estimator.reweighted.is_none());
        if is_linear { Declaration { figures: projected::FIGURES, ..declaration } } else { declaration }
    }

    /// The levels of fixed effects whose rows are dropped.
    pub(crate) fn uninformative(&self) -> Uninformative {
        self.estimator().with_effects().map(WithEffects::uninformative).unwrap_or_default()
    }

    /// The fewest usable rows that a fit of so many coefficients needs.
    pub(crate) fn min_rows(&self, coefficients: usize) -> usize {
        if self.declaration().allows_few_rows { 1 } else { coefficients.max(1) }
    }
}

impl Fits {
    pub(crate) fn new(batch: &Batch<'_>, spec: &Spec) -> Self {
        Self::with_groups(
            batch,
            spec,
            batch.group_count(),
            batch.weights.is_some() || batch.target_weights.is_some() || spec.is_voom(),
        )
    }

    /// Room for `groups` groups of the batch's model.
    pub(crate) fn with_groups(batch: &Batch<'_>, spec: &Spec, groups: usize, weighted: bool) -> Self {
        let terms = batch.coefficients() - usize::from(batch.intercept);
        let mut fits = Self::of_shape([groups, batch.targets.width(), terms], batch.intercept, spec, weighted);
        fits.random_widths = batch.random.iter().map(|term| term.width()).collect();
        fits
    }

    pub(crate) fn of_shape(shape: [usize; 3], intercept: bool, spec: &Spec, weighted: bool) -> Self {
        Self::declared(shape, intercept, (spec, spec.declaration()), weighted)
    }
}
