//! The options of a generalised linear model.

use std::fmt;

use super::Penalty;
use crate::base::error::{Result, refuse};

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
    pub(crate) fn check(&self) -> Result<()> {
        let Self { family, link, firth, penalty } = *self;
        if family.is_binomial() == (link == Link::Log) {
            let known = if family.is_binomial() { "the links logit, probit and cloglog" } else { "only the link log" };
            refuse!("the family {family} has {known}, not {link}");
        } else if firth && (family, link) != (Family::Binomial, Link::Logit) {
            refuse!("Firth's method is for the family binomial with the link logit, not {family} with {link}");
        } else if firth && penalty.is_some() {
            refuse!("Firth's method is a penalty of its own, so choose one");
        }
        penalty.map_or(Ok(()), |penalty| penalty.check())
    }
}
