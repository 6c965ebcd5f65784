//! Generalised linear models, by Newton's method.
//!
//! `climb` takes the steps in f64, with the formulas of `curves` summed by `pass`, and `settle` decides whether a
//! fit keeps its digits, under a penalty perhaps after `polish`. Of the others, `reference` decides the rank, and
//! whether a maximum exists at all. Those that have one get a longer climb, and last of all one in double-double.
//! `ladder` leads a fit this way, and every route ends in an `Optimum`. With a GPU, `rough` comes first.
//! `firth` searches among the several maxima that Firth's likelihood may have.

mod climb;
mod curves;
mod dispatch;
mod firth;
mod ladder;
mod likelihood;
mod null;
mod optimum;
mod pass;
mod polish;
mod reference;
mod robust;
mod rough;
mod settle;
mod shrink;
mod theta;

use std::fmt;

pub(crate) use curves::Curve;
use ladder::{Climber, Job, Start};
pub(crate) use rough::{EXTRAS, Quad, Rough, Stepper};

use super::{Estimator, penalty::Penalty};
use crate::{
    base::{
        distributions::normal_below,
        error::{Result, refuse},
    },
    numeric::{
        batch::Batch,
        device::Executor,
        fits::{Declaration, Fits},
        spec::Errors,
    },
};

/// How a target varies about its mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Family {
    /// Yes or no, or a share of some trials
    Binomial,
    /// Counts
    Poisson,
    /// Counts that vary more than Poisson's, by an estimated theta
    NegativeBinomial,
    /// Amounts above zero, whose spread grows with their mean
    Gamma,
    /// The binomial's estimates, with Pearson's dispersion
    Quasibinomial,
    /// Poisson's estimates, with Pearson's dispersion
    Quasipoisson,
}

/// What turns the target's mean into the linear predictor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Link {
    /// The log of the odds: the binomial's default
    Logit,
    /// The normal quantile, for the binomial
    Probit,
    /// The log of the hazard, for the binomial
    Cloglog,
    /// For all other families
    Log,
}

impl Family {
    pub(crate) fn is_binomial(self) -> bool {
        matches!(self, Self::Binomial | Self::Quasibinomial)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["binomial", "poisson", "negative-binomial", "gamma", "quasibinomial", "quasipoisson"][*self as usize])
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["logit", "probit", "cloglog", "log"][*self as usize])
    }
}

/// A generalised linear model, for [`Spec::glm`](crate::Spec::glm).
///
/// ```
/// use manyfit::{Batch, Errors, Family, Glm, Solver, Spec, Status};
///
/// let treated = [0.0, 0.0, 0.0, 1.0, 1.0, 1.0].repeat(2);
/// let cured = [0.0, 0.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0];
/// let logit = Spec::glm(Glm::new(Family::Binomial), Errors::Classical)?;
/// let fits = Solver::default().fit_with(&Batch::new(&treated, &cured)?.groups([6, 6])?, &logit)?;
///
/// assert!((fits.get(0, 0).estimates()[1].exp() - 4.0).abs() < 1e-9);
/// // In the second group the treatment never fails, so no odds ratio is large enough.
/// assert_eq!(fits.get(1, 0).status(), Status::Separated);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Glm {
    pub(crate) family: Family,
    pub(crate) link: Link,
    pub(crate) firth: bool,
    pub(crate) penalty: Option<Penalty>,
}

impl Glm {
    /// By maximum likelihood, with the logit link for the binomial families and the log link for the others.
    pub fn new(family: Family) -> Self {
        Self { family, link: if family.is_binomial() { Link::Logit } else { Link::Log }, firth: false, penalty: None }
    }

    /// With another link.
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// By Firth's penalised likelihood, whose maximum is always finite. Only the binomial's logit has it.
    pub fn firth(self) -> Self {
        Self { firth: true, ..self }
    }

    /// With a penalty, in which the deviance takes the place of Σ w·r².
    pub fn penalised(self, penalty: Penalty) -> Self {
        Self { penalty: Some(penalty), ..self }
    }

    /// Refuses what makes no sense together.
    pub(crate) fn check(&self, errors: Errors) -> Result<()> {
        let Self { family, link, firth, penalty } = *self;
        if family.is_binomial() == (link == Link::Log) {
            let known = if family.is_binomial() { "the links logit, probit and cloglog" } else { "only the link log" };
            refuse!("the family {family} has {known}, not {link}");
        } else if firth && (family, link) != (Family::Binomial, Link::Logit) {
            refuse!("Firth's method is for the family binomial with the link logit, not {family} with {link}");
        } else if firth && (penalty.is_some() || errors != Errors::Classical) {
            refuse!("Firth's method takes no other penalty, and only classical errors");
        } else if penalty.is_some() && errors != Errors::Classical {
            refuse!("a penalised fit has no errors");
        }
        penalty.map_or(Ok(()), |penalty| penalty.check())
    }

    pub(crate) fn curve(&self) -> Curve {
        match (self.family, self.link) {
            (Family::NegativeBinomial, _) => Curve::NegativeBinomial,
            (Family::Gamma, _) => Curve::Gamma,
            (_, Link::Log) => Curve::Poisson,
            (_, Link::Logit) => Curve::Logit,
            (_, Link::Probit) => Curve::Probit,
            (_, Link::Cloglog) => Curve::Cloglog,
        }
    }

    /// For a row with a weight of 1: its expected information, and its deviance and Pearson residuals.
    pub(crate) fn diagnose(&self, predictor: f64, target: f64, theta: f64) -> (f64, [f64; 2]) {
        let row = reference::Row::new(self.curve(), predictor.into(), target, (1.0 / theta).max(0.0));
        let pearson = if row.score == 0.0 { 0.0 } else { row.score / row.information.sqrt() };
        (row.information, [(2.0 * row.loss).abs().sqrt().copysign(row.score), pearson])
    }

    /// Whether the dispersion is fixed at 1.
    fn has_z_tests(&self) -> bool {
        matches!(self.family, Family::Binomial | Family::Poisson | Family::NegativeBinomial)
    }

    fn shrinks(&self) -> bool {
        self.penalty.is_some_and(|penalty| penalty.shrinks())
    }

    /// Whether the closing pass has the true curvature, so that its step is worth taking.
    fn closes_exactly(&self) -> bool {
        self.penalty.is_some() || (!self.firth && matches!(self.curve(), Curve::Logit | Curve::Poisson))
    }

    /// Whether its steps leave out some curvature, so that a small one does not show that the end is near.
    fn creeps(&self) -> bool {
        self.firth || (self.penalty.is_some() && self.family == Family::NegativeBinomial)
    }

    /// Whether targets from `low` to `high` are all one that no finite linear predictor reaches.
    fn is_at_bound(&self, low: f64, high: f64) -> bool {
        high == 0.0 || (low == 1.0 && self.family.is_binomial())
    }

    /// Whether targets from `low` to `high` are within the family's range.
    fn admits(&self, low: f64, high: f64) -> bool {
        (low > 0.0 || (low == 0.0 && self.family != Family::Gamma)) && (high <= 1.0 || !self.family.is_binomial())
    }
}

impl Estimator for Glm {
    fn declaration(&self) -> Declaration {
        Declaration {
            figures: &optimum::FIGURES[..optimum::FIGURES.len() - usize::from(self.family != Family::NegativeBinomial)],
            has_z_tests: self.has_z_tests(),
            inverse_link: Some(match self.link {
                Link::Logit => |eta| 1.0 / (1.0 + (-eta).exp()),
                Link::Probit => normal_below,
                Link::Cloglog => |eta| -(-eta.exp()).exp_m1(),
                Link::Log => f64::exp,
            }),
            allows_few_rows: self.shrinks(),
        }
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        dispatch::fit(executor, &Job::new(batch, &fits.spec.clone(), *self), fits)
    }
}
