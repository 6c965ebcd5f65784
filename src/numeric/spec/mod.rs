//! How a batch is to be fitted, apart from its data.

mod curve;
mod glm;
mod loss;
mod penalty;

pub use curve::Curve;
pub(crate) use curve::{CurveLoss, MAX_PARAMETERS, Start};
pub use glm::{Family, Glm, Link};
pub use loss::Loss;
pub(crate) use loss::Quantile;
pub(crate) use penalty::{CrossValidation, UNBOUNDED};
pub use penalty::{Folds, Penalty};

use crate::base::error::{Result, refuse};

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
    pub(crate) kind: Kind,
    pub(crate) errors: Errors,
    /// Whether it is for a batch with fixed effects or instruments.
    pub(crate) is_projected: bool,
    pub(crate) resampling: Option<Shuffling>,
    pub(crate) depth: Depth,
    /// The limit on memory, if one was given.
    pub(crate) memory: Option<usize>,
}

/// Least squares with classical errors.
pub(crate) const PLAIN: Spec = Spec {
    kind: Kind::LeastSquares,
    errors: Errors::Classical,
    is_projected: false,
    resampling: None,
    depth: Depth::Estimates,
    memory: None,
};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Kind {
    #[default]
    LeastSquares,
    Penalised(Penalty),
    Family(Glm),
    CrossValidated(CrossValidation),
    MEstimate(Loss),
    Quantile(Quantile),
    /// Without random effects, or with them.
    Voom(Option<Mixed>),
    Mixed(Mixed),
    Curve(CurveLoss),
}

/// What a linear mixed model maximises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mixed {
    /// The restricted likelihood, whose variances allow for the fixed effects.
    #[default]
    Reml,
    /// The likelihood, by which models with different fixed terms can be compared.
    Ml,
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
    /// By the batch's [clusters](crate::Batch::clustered_by).
    Clustered,
    /// With Bartlett's weights over so many lags, or by default floor(4 (n/100)^(2/9)). Each group's
    /// rows must be in time order.
    NeweyWest(Option<usize>),
    /// Bell and McCaffrey's bias-reduced errors by the batch's clusters, in one way. Each coefficient has its own
    /// [degrees of freedom](crate::Fit::term_freedom), by Satterthwaite's approximation.
    Cr2,
    /// Classical errors in which only n(1-r)/(1+r) rows count, where r is the residuals' lag-one autocorrelation. Each
    /// group's rows must be in time order.
    Ar1,
}

impl Errors {
    /// Whether they need the batch's clusters.
    pub(crate) fn is_clustered(self) -> bool {
        matches!(self, Self::Clustered | Self::Cr2)
    }

    /// Whether their tests have degrees of freedom that are estimated, and so are listed.
    pub(crate) fn estimates_freedom(self) -> bool {
        matches!(self, Self::Cr2 | Self::Ar1)
    }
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

    /// The same penalised fit or family, in which each fit multiplies the penalty by the strength that predicts held-out
    /// rows best. It chooses among the batch's [strengths](crate::Batch::strengths), or else from a grid that is scaled
    /// to its own rows.
    ///
    /// ```
    /// use manyfit::{Batch, Folds, Penalty, Solver, Spec};
    ///
    /// let (x, y) = ([0.0, 1.0, 2.0, 3.0, 4.0], [1.0, 3.0, 2.0, 6.0, 5.0]);
    /// let spec = Spec::penalised(Penalty::ridge(1.0))?.cross_validated(Folds::LeaveOneOut)?;
    /// let fits = Solver::default().fit_with(&Batch::new(&x, &y)?.strengths(&[1.0, 1000.0])?, &spec)?;
    /// assert_eq!(fits.get(0, 0).penalty(), Some(1.0));
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn cross_validated(self, folds: Folds) -> Result<Self> {
        let Some(penalty) = self.penalty().filter(Penalty::shrinks) else {
            refuse!("cross-validation chooses the strength of a penalty, and this fit has none");
        };
        if let Folds::Runs(count @ ..2) | Folds::Dealt { count: count @ ..2, .. } = folds {
            refuse!("cross-validation needs at least 2 folds, not {count}");
        }
        Ok(Self { kind: Kind::CrossValidated(CrossValidation { penalty, glm: self.family(), folds }), ..self })
    }

    pub(crate) fn penalty(&self) -> Option<Penalty> {
        match self.kind {
            Kind::Penalised(penalty) | Kind::CrossValidated(CrossValidation { penalty, .. }) => Some(penalty),
            _ => self.family()?.penalty,
        }
    }

    /// The folds, if it chooses a penalty's strength.
    pub(crate) fn folds(&self) -> Option<Folds> {
        if let Kind::CrossValidated(own) = self.kind { Some(own.folds) } else { None }
    }

    /// An M-estimate, as MASS's `rlm` makes it.
    pub fn m_estimate(loss: Loss) -> Self {
        Self { kind: Kind::MEstimate(loss), ..Self::default() }
    }

    /// A quantile fit, below which lies this `share` of the targets, with kernel errors.
    pub fn quantile(share: f64) -> Result<Self> {
        if !(share > 0.0 && share < 1.0) {
            refuse!("a quantile must lie between 0 and 1, such as 0.5 for the median, not {share}");
        }
        Ok(Self { kind: Kind::Quantile(Quantile(share)), ..Self::default() })
    }

    /// For targets that are sequencing counts, with a row for each sample. In each group, it leaves out the targets with
    /// too few counts, and fits the log₂ counts per million of the others as edgeR and limma's `voom` do.
    pub fn voom() -> Self {
        Self { kind: Kind::Voom(None), depth: Depth::Covariance, ..Self::default() }
    }

    /// A linear mixed model, for a batch with [random effects](crate::Batch::random_effects).
    pub fn mixed(likelihood: Mixed) -> Self {
        Self { kind: Kind::Mixed(likelihood), ..Self::default() }
    }

    /// The same on the log counts and weights of [`Self::voom`]. Its tests are not moderated.
    pub fn mixed_voom(likelihood: Mixed) -> Self {
        Self { kind: Kind::Voom(Some(likelihood)), ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_mixed(&self) -> bool {
        matches!(self.kind, Kind::Mixed(_) | Kind::Voom(Some(_)))
    }

    /// Whether each coefficient has its own degrees of freedom, by Satterthwaite's approximation.
    #[inline]
    pub(crate) fn has_term_freedoms(&self) -> bool {
        self.errors == Errors::Cr2 || self.is_mixed()
    }

    /// Whether its fits store their tests' degrees of freedom, since those do not follow from counts.
    pub(crate) fn stores_freedom(&self) -> bool {
        self.errors.estimates_freedom() || self.is_voom() || self.is_mixed()
    }

    pub(crate) fn is_voom(&self) -> bool {
        matches!(self.kind, Kind::Voom(_))
    }

    /// For a batch that has a [`Curve`]: least squares, or with [`Family::Poisson`] maximum likelihood with the curve as
    /// the mean.
    pub fn curve(family: Option<Family>) -> Result<Self> {
        let loss = match family {
            None => CurveLoss::Squares,
            Some(Family::Poisson) => CurveLoss::Poisson,
            Some(other) => refuse!("a curve is fitted by least squares or with the family poisson, not {other}"),
        };
        Ok(Self { kind: Kind::Curve(loss), ..Self::default() })
    }

    #[inline]
    pub(crate) fn is_curve(&self) -> bool {
        matches!(self.kind, Kind::Curve(_))
    }

    /// Classical least squares, with permutation tests.
    pub(crate) fn permuted(shuffling: Shuffling) -> Self {
        Self { resampling: Some(shuffling), ..Self::default() }
    }

    #[inline]
    pub(crate) fn family(&self) -> Option<Glm> {
        match self.kind {
            Kind::Family(glm) => Some(glm),
            Kind::CrossValidated(own) => own.glm,
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_least_squares(&self) -> bool {
        matches!(self.kind, Kind::LeastSquares) && !self.is_projected
    }

    /// The same for data that has absorbed effects or instruments, or neither.
    pub(crate) fn projected(self, has_some: bool) -> Self {
        Self { is_projected: has_some, ..self }
    }

    #[inline]
    pub(crate) fn is_robust(&self) -> bool {
        self.errors != Errors::Classical
    }
}

/// How much is kept of each fit. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    #[default]
    Estimates,
    Line,
    Covariance,
}

impl Depth {
    /// The values that it takes for each fit's line, and for its covariance.
    pub fn lengths(self, terms: usize, width: usize, robust: bool) -> [usize; 2] {
        let covariance = 1 + width * width * (1 + usize::from(robust));
        [usize::from(self >= Self::Line) * (2 + terms), usize::from(self >= Self::Covariance) * covariance]
    }
}
