//! The options of a penalised or bounded fit, and of choosing its strength.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Options;
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::opt,
        text::{option_value, quote},
    },
    numeric::spec::{Folds, Penalty},
};

/// The folds of cross-validation, unless it is of a least-squares ridge.
const DEFAULT_FOLDS: usize = 10;

/// The most strengths in a list.
const MAX_STRENGTHS: usize = 1000;

/// A penalty's alpha. It parses from `0.1`, `0.1,1,10` or `cv`, and converts from an `f64`.
///
/// ```
/// use manyfit::{Options, Strength};
///
/// let fixed = Options { ridge: Some(2.0.into()), ..Options::default() };
/// let chosen = Options { lasso: Some(Strength::Grid), ..Options::default() };
/// assert!(fixed.validate().is_ok() && chosen.validate().is_ok());
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(expecting = "a strength, a list of strengths, or `cv`")]
#[non_exhaustive]
pub enum Strength {
    /// Each fit chooses by cross-validation, from a grid that is scaled to its own rows.
    #[serde(rename = "cv")]
    Grid,
    /// The same for every fit.
    #[serde(untagged)]
    Fixed(f64),
    /// Each fit chooses one of these by cross-validation.
    #[serde(untagged)]
    List(Vec<f64>),
}

impl From<f64> for Strength {
    fn from(alpha: f64) -> Self {
        Self::Fixed(alpha)
    }
}

impl FromStr for Strength {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(',').map(|item| item.trim().parse()).collect::<Result<Vec<f64>, _>>() {
            Ok(list) if list.len() == 1 => Ok(Self::Fixed(list[0])),
            Ok(list) => Ok(Self::List(list)),
            Err(_) if text.trim().eq_ignore_ascii_case("cv") => Ok(Self::Grid),
            Err(_) => refuse!("{} is not a strength such as 0.1, a list such as 0.1,1,10, or `cv`", quote(text)),
        }
    }
}

impl fmt::Display for Strength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grid => f.write_str("cv"),
            Self::Fixed(alpha) => f.write_str(&option_value(*alpha)),
            Self::List(list) => f.write_str(&Vec::from_iter(list.iter().copied().map(option_value)).join(", ")),
        }
    }
}

/// The folds of cross-validation. It parses from a whole number or else a column's name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(untagged, expecting = "a number of folds, or a column's name")]
pub enum Folding {
    /// So many runs of the order. Without an order, the rows are dealt by a seeded hash of their values.
    Count(usize),
    /// A column with each row's fold.
    Column(String),
}

impl FromStr for Folding {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(text.parse().map_or_else(|_| Self::Column(text.to_owned()), Self::Count))
    }
}

impl Options {
    /// The name of the penalty's option, and its strength.
    pub(crate) fn strength(&self) -> Option<(&'static str, &Strength)> {
        let all = [("ridge", &self.ridge), ("lasso", &self.lasso), ("elastic_net", &self.elastic_net)];
        all.into_iter().find_map(|(name, strength)| Some((name, strength.as_ref()?)))
    }

    /// `l1_ratio`, or its default.
    pub(crate) fn l1_ratio_or_default(&self) -> f64 {
        self.l1_ratio.unwrap_or(0.5)
    }

    /// The option that bounds single terms or parameters, if one is given.
    pub(super) fn bounding_option(&self) -> Option<&'static str> {
        [("lower", &self.lower), ("upper", &self.upper)].into_iter().find(|own| !own.1.is_empty()).map(|own| own.0)
    }

    /// The penalty, which has an alpha of 1 if each fit chooses what to multiply it by.
    pub(super) fn penalty(&self) -> Option<Penalty> {
        let alpha = if let Some((_, &Strength::Fixed(alpha))) = self.strength() { alpha } else { 1.0 };
        let penalty = match (&self.ridge, &self.lasso, &self.elastic_net) {
            (Some(_), ..) => Penalty::ridge(alpha),
            (_, Some(_), _) => Penalty::lasso(alpha),
            (.., Some(_)) => Penalty::elastic_net(alpha, self.l1_ratio_or_default()),
            _ if self.non_negative => Penalty::none(),
            _ => return None,
        };
        Some(Penalty { non_negative: self.non_negative, standardize: self.standardize, ..penalty })
    }

    /// The folds, if each fit chooses its strength.
    pub(crate) fn cross_validation(&self) -> Option<Folds> {
        self.strength().filter(|(_, strength)| !matches!(strength, Strength::Fixed(_)))?;
        let count = match self.folds {
            Some(Folding::Column(_)) => return Some(Folds::Clusters),
            Some(Folding::Count(count)) => count,
            None if self.ridge.is_some() && self.family.is_none() => return Some(Folds::LeaveOneOut),
            None => DEFAULT_FOLDS,
        };
        Some(if self.order.is_some() {
            Folds::Runs(count)
        } else {
            Folds::Dealt { count, seed: self.seed.unwrap_or(0) }
        })
    }

    pub(super) fn validate_strength(&self) -> Result<()> {
        match self.strength() {
            Some((name, &Strength::Fixed(alpha))) if !(0.0..f64::INFINITY).contains(&alpha) => {
                refuse!("{} must be finite and not negative, but is {alpha}", opt(name))
            }
            Some((name, Strength::List(list))) if !(1..=MAX_STRENGTHS).contains(&list.len()) => {
                refuse!("{} takes from 1 to {MAX_STRENGTHS} strengths to choose from, not {}", opt(name), list.len())
            }
            Some((name, Strength::List(list))) if !list.iter().all(|alpha| *alpha > 0.0 && alpha.is_finite()) => {
                refuse!("{}: the strengths to choose from must be finite and above zero", opt(name))
            }
            _ => {}
        }
        if let Some(ratio) = self.l1_ratio.filter(|ratio| !(0.0..=1.0).contains(ratio)) {
            refuse!("{} must be from 0 to 1, not {ratio}", opt("l1_ratio"));
        }
        if let Some(Folding::Count(count @ ..2)) = self.folds {
            refuse!("{} must be at least 2, not {count}", opt("folds"));
        }
        Ok(())
    }

    /// Each term that `lower` or `upper` names, with its bounds.
    pub(super) fn term_bounds(&self) -> Vec<(String, [f64; 2])> {
        let names = self.lower.iter().chain(&self.upper).map(|(name, _)| name.trim());
        names.map(|name| (name.to_owned(), self.bounds_of(name))).collect()
    }

    /// Refuses bounds on terms that no slope could meet.
    pub(super) fn validate_term_bounds(&self) -> Result<()> {
        for (name, [lower, upper]) in self.term_bounds() {
            if lower.is_nan() || upper.is_nan() || lower == f64::INFINITY || upper == f64::NEG_INFINITY {
                refuse!("a bound on {} must be a finite number", quote(&name));
            } else if lower > upper {
                refuse!("the lower bound of {}, {lower}, is above its upper bound, {upper}", quote(&name));
            } else if self.non_negative && upper < 0.0 {
                refuse!("{} keeps {} above its upper bound, {upper}", opt("non_negative"), quote(&name));
            }
        }
        Ok(())
    }
}
