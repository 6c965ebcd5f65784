//! How a batch is to be fitted, apart from its data.

use crate::{
    base::error::{Result, refuse},
    numeric::{
        batch::Batch,
        estimators::{
            Estimator,
            family::Glm,
            least_squares::LeastSquares,
            penalty::Penalty,
            resistant::{Loss, Resistant},
            within,
        },
        fits::{Declaration, Depth},
    },
};

/// An estimator and a kind of standard error. Only those that go together can be made.
///
/// ```
/// use manyfit::{Batch, Errors, Penalty, Solver, Spec};
///
/// let (x, y) = ([0.0, 1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 6.0, 5.0]);
/// let (batch, solver) = (Batch::new(&x, &y)?, Solver::default());
///
/// let robust = solver.fit_with(&batch, &Spec::least_squares(Errors::Hc3))?;
/// assert!((robust.get(0, 0).estimates()[1] - 1.1).abs() < 1e-12);
///
/// let shrunk = solver.fit_with(&batch, &Spec::penalised(Penalty::ridge(1.0))?)?;
/// assert!((shrunk.get(0, 0).estimates()[1] - 1.0).abs() < 1e-12);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Spec {
    kind: Kind,
    pub(crate) errors: Errors,
    pub(crate) resampling: Option<Shuffling>,
    pub(crate) depth: Depth,
    /// The limit on memory, if one was given.
    pub(crate) memory: Option<usize>,
}

/// Least squares with classical errors.
pub(crate) const PLAIN: Spec = Spec {
    kind: Kind::LeastSquares,
    errors: Errors::Classical,
    resampling: None,
    depth: Depth::Estimates,
    memory: None,
};

#[derive(Clone, Copy, Debug, Default)]
enum Kind {
    #[default]
    LeastSquares,
    Penalised(Penalty),
    Family(Glm),
    Resistant(Resistant),
    /// Least squares on a batch that has absorbed effects or instruments.
    Within,
}

/// The standard errors of a fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Errors {
    /// Equal variances.
    #[default]
    Classical,
    /// White's.
    Hc0,
    /// White's, times n/(n-k).
    Hc1,
    /// Residuals over the root of one less the leverage.
    Hc2,
    /// Residuals over one less the leverage.
    Hc3,
    /// By the batch's [clusters](Batch::clusters).
    Clustered,
    /// With Bartlett's weights over so many lags, or by default floor(4 (n/100)^(2/9)). Each group's
    /// rows must be in time order.
    NeweyWest(Option<usize>),
}

/// Freedman-Lane permutation tests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shuffling {
    pub shuffles: usize,
    pub seed: u64,
}

impl Spec {
    /// Least squares with these errors.
    pub fn least_squares(errors: Errors) -> Self {
        Self { errors, ..Self::default() }
    }

    /// A penalised or bounded fit, which has no errors or tests.
    pub fn penalised(penalty: Penalty) -> Result<Self> {
        penalty.check().map(|()| Self { kind: Kind::Penalised(penalty), ..Self::default() })
    }

    /// A generalised linear model with these errors.
    pub fn glm(glm: Glm, errors: Errors) -> Result<Self> {
        glm.check(errors).map(|()| Self { kind: Kind::Family(glm), errors, ..Self::default() })
    }

    /// An M-estimate, as MASS's `rlm` makes it.
    pub fn m_estimate(loss: Loss) -> Self {
        Self { kind: Kind::Resistant(Resistant::MEstimate(loss)), ..Self::default() }
    }

    /// A quantile fit, below which lies this `share` of the targets, with kernel errors.
    pub fn quantile(share: f64) -> Result<Self> {
        if !(share > 0.0 && share < 1.0) {
            refuse!("a quantile must lie between 0 and 1, such as 0.5 for the median, not {share}");
        }
        Ok(Self { kind: Kind::Resistant(Resistant::Quantile(share)), ..Self::default() })
    }

    /// Classical least squares, with permutation tests.
    pub(crate) fn permuted(shuffling: Shuffling) -> Self {
        Self { resampling: Some(shuffling), ..Self::default() }
    }

    /// The one place that tells the kinds of model apart.
    #[inline]
    pub(crate) fn estimator(&self) -> &dyn Estimator {
        match &self.kind {
            Kind::LeastSquares | Kind::Within => &LeastSquares,
            Kind::Penalised(penalty) => penalty,
            Kind::Family(glm) => glm,
            Kind::Resistant(resistant) => resistant,
        }
    }

    #[inline]
    pub(crate) fn family(&self) -> Option<Glm> {
        if let Kind::Family(glm) = self.kind { Some(glm) } else { None }
    }

    /// For a fit that resists outliers, the name of the figure that says how large its residuals are.
    pub(crate) fn misfit(&self) -> Option<&'static str> {
        if let Kind::Resistant(resistant) = self.kind { Some(resistant.declaration().figures[0]) } else { None }
    }

    #[inline]
    pub(crate) fn is_least_squares(&self) -> bool {
        matches!(self.kind, Kind::LeastSquares)
    }

    /// The same for data that has absorbed effects or instruments, or neither.
    pub(crate) fn within(self, has_some: bool) -> Self {
        if has_some && self.is_least_squares() { Self { kind: Kind::Within, ..self } } else { self }
    }

    pub(crate) fn is_within(&self) -> bool {
        matches!(self.kind, Kind::Within)
    }

    #[inline]
    pub(crate) fn is_robust(&self) -> bool {
        self.errors != Errors::Classical
    }

    /// Refuses a batch that lacks what this needs, or has what it would ignore.
    pub(crate) fn accept(&self, batch: &Batch<'_>) -> Result<()> {
        let (glm, targets) = (self.family(), batch.targets.width());
        if batch.is_within() {
            within::accept(self)?;
        }
        if glm.is_none() && (batch.offset.is_some() || batch.start.is_some()) {
            refuse!("only a Glm takes an offset or a start; for least squares, take the offset from the targets");
        } else if batch.trials.is_some() && !glm.is_some_and(|glm| glm.family.is_binomial()) {
            refuse!("the batch has trials, which only the binomial families use");
        } else if batch.trials.as_ref().is_some_and(|trials| trials.width() != targets) {
            refuse!("each of the {targets} targets needs its column of trials");
        } else if let Some(start) = batch.start.filter(|start| start.len() != targets * batch.coefficients()) {
            refuse!("the start has {} values, but needs {} for each target", start.len(), batch.coefficients());
        }
        match (self.errors == Errors::Clustered, batch.clusters.is_some()) {
            _ if batch.targets.width() == 0 => refuse!("the batch has no target"),
            (true, false) => refuse!("Errors::Clustered needs a batch with clusters"),
            (false, true) => refuse!("the batch has clusters, which only Errors::Clustered uses"),
            _ => Ok(()),
        }
    }

    pub(crate) fn declaration(&self) -> Declaration {
        if self.is_within() { within::declaration() } else { self.estimator().declaration() }
    }

    /// The fewest usable rows that a fit of so many coefficients needs.
    pub(crate) fn min_rows(&self, coefficients: usize) -> usize {
        if self.declaration().allows_few_rows { 1 } else { coefficients.max(1) }
    }
}
