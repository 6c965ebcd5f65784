//! The features that an estimator may support, and the refusal of those that do not go with it or with each other.

use super::Declaration;
use crate::{
    base::{
        error::{Result, refuse},
        message::{Mention, Message, choice, message, opt},
    },
    numeric::spec::Errors,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    /// Standard errors, and all that follows from them: tests, hypotheses, adjusting, pooling and covariances.
    Tests,
    /// HC0 and HC1 errors.
    WhiteErrors,
    /// HC2 and HC3 errors.
    LeverageErrors,
    NeweyWestErrors,
    ClusteredErrors,
    Cr2Errors,
    Ar1Errors,
    Moderation,
    Permutations,
    /// Confidence intervals for fitted values.
    Bands,
    PredictionIntervals,
    /// Each row's leverage, standardised residual and Cook's distance.
    Diagnostics,
    Effects,
    Instruments,
    RandomEffects,
    Windows,
    Scans,
    /// A group that is larger than memory, whose rows are read again from disk for each pass.
    RowsOnDisk,
}

impl Errors {
    /// What an estimator must support to give these errors, unless they are its default ones.
    pub(crate) fn feature(self) -> Option<Feature> {
        match self {
            Self::Classical => None,
            Self::Hc0 | Self::Hc1 => Some(Feature::WhiteErrors),
            Self::Hc2 | Self::Hc3 => Some(Feature::LeverageErrors),
            Self::NeweyWest(_) => Some(Feature::NeweyWestErrors),
            Self::Clustered => Some(Feature::ClusteredErrors),
            Self::Cr2 => Some(Feature::Cr2Errors),
            Self::Ar1 => Some(Feature::Ar1Errors),
        }
    }
}

impl Feature {
    /// The features that it does not go with, whatever the estimator.
    fn excludes(self) -> &'static [Self] {
        use Feature::*;
        match self {
            Effects => &[Windows, Permutations, LeverageErrors, Diagnostics, Bands, RowsOnDisk],
            Cr2Errors => &[Bands, RowsOnDisk],
            Instruments => {
                &[Windows, Permutations, LeverageErrors, Cr2Errors, Diagnostics, Moderation, Scans, RowsOnDisk]
            }
            Windows | Permutations | WhiteErrors | LeverageErrors | NeweyWestErrors | ClusteredErrors | Ar1Errors => {
                &[RowsOnDisk]
            }
            Tests | RandomEffects | Moderation | Bands | PredictionIntervals | Diagnostics | Scans | RowsOnDisk => &[],
        }
    }

    /// What to do where this feature and one that it [excludes](Self::excludes) are both wanted.
    fn advice_with(self, other: Self) -> Message {
        match (self, other) {
            (_, Self::LeverageErrors) => message!("that needs each row's leverage; use HC1 or clustered errors"),
            (_, Self::Cr2Errors) => message!("CR2 is for least squares; use plain clustered errors"),
            (Self::Cr2Errors, _) => {
                message!("each row would have its own degrees of freedom; test one as a hypothesis")
            }
            (Self::Effects, _) => message!("give the effects as terms, with C(column)"),
            (_, Self::Scans) => message!("fit each candidate alone"),
            (_, Self::Windows) => message!("fit each period as a group, with {}", opt("by")),
            _ => message!("that is for plain least squares; use it on the regression on the instruments"),
        }
    }

    /// What to do where the estimator with this `declaration` does not support the feature.
    fn advice(self, declaration: &Declaration) -> Message {
        match self {
            Self::Effects => message!("give the effects as terms, with C(column)"),
            Self::Instruments => message!("instruments are for least squares; use that, or leave them out"),
            Self::Windows => message!("fit each period as a group, with {}", opt("by")),
            Self::RowsOnDisk => message!("raise {}", opt("memory")),
            Self::Scans => message!("a scan tests its candidates; fit each alone, or give them all as terms"),
            Self::Moderation | Self::Permutations if declaration.supports(Self::RandomEffects) => {
                message!("its tests are Satterthwaite's; use those")
            }
            Self::Moderation if declaration.transforms_targets => message!("its tests are moderated already"),
            Self::Bands | Self::PredictionIntervals | Self::Diagnostics if declaration.transforms_targets => {
                message!("it has no fitted values; test a combination of the coefficients as a hypothesis")
            }
            Self::Bands | Self::PredictionIntervals if declaration.supports(Self::RandomEffects) => {
                message!(
                    "test a combination of the fixed terms as a hypothesis; the table `random` has each effect's error"
                )
            }
            _ if !declaration.supports(Self::Tests) => {
                message!("such fits have no errors or tests; for those, fit without a penalty or bound")
            }
            Self::PredictionIntervals => message!(
                "the fit does not say how a new value varies about its prediction; use {}",
                choice("interval", "confidence")
            ),
            Self::Permutations | Self::Moderation => message!("that is for least squares; use the fit's own tests"),
            Self::Diagnostics => message!("that is for least squares and families; use the residuals to find outliers"),
            Self::Ar1Errors if declaration.supports(Self::NeweyWestErrors) => {
                message!("that is for least squares; use Newey-West errors")
            }
            _ if declaration.supports(Self::WhiteErrors) => message!("use HC0, HC1 or clustered errors"),
            _ => message!("such fits have errors of their own; use those, by choosing no other kind"),
        }
    }
}

/// Two things that do not combine, and what to do instead.
pub(crate) struct Conflict {
    pub first: Mention,
    pub second: Mention,
    pub advice: Message,
}

impl Declaration {
    /// The first reason why the `wanted` features cannot all be had from this estimator. Each feature comes with the
    /// name by which the user asked for it, and `estimator` is that name for the estimator.
    pub fn conflict(&self, estimator: Mention, wanted: &[(Feature, Mention)]) -> Option<Conflict> {
        let unsupported = wanted.iter().find(|(feature, _)| !self.supports(*feature));
        let unsupported =
            unsupported.map(|&(feature, first)| Conflict { first, second: estimator, advice: feature.advice(self) });
        unsupported.or_else(|| {
            wanted.iter().find_map(|&(feature, first)| {
                let &(other, second) = wanted.iter().find(|(other, _)| feature.excludes().contains(other))?;
                Some(Conflict { first, second, advice: feature.advice_with(other) })
            })
        })
    }

    /// Refuses a [conflict](Self::conflict).
    pub fn require(&self, estimator: Mention, wanted: &[(Feature, Mention)]) -> Result<()> {
        match self.conflict(estimator, wanted) {
            Some(Conflict { first, second, advice }) => {
                refuse!("{} does not combine with {}: {}", first, second, advice)
            }
            None => Ok(()),
        }
    }
}
