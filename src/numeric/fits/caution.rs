//! The reasons why a fit may mislead, although every digit of it is right. Most are tests that reject too often.

use bytemuck::Zeroable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
#[repr(u8)]
pub(crate) enum Caution {
    None = 0,
    /// The targets vary far more than a Poisson or binomial family allows.
    Overdispersion,
    /// A negative binomial's θ comes from few rows, and its tests take it as known.
    ThetaFromFewRows,
    /// A robust error rests on a handful of rows or clusters.
    FewEffectiveUnits,
    /// The residuals are more autocorrelated than the errors allow for.
    Autocorrelation,
    /// Moderated errors are of what look like raw counts, whose variances depend on their means.
    RawCounts,
    /// A constant target's variance of zero enters the prior of moderated errors.
    ConstantTarget,
    /// Cross-validation chose an end of its grid, so the best strength may lie beyond it.
    WeakestPenalty,
    StrongestPenalty,
}

impl Caution {
    /// Every one, at the index of its discriminant.
    pub const ALL: [Self; 9] = [
        Self::None,
        Self::Overdispersion,
        Self::ThetaFromFewRows,
        Self::FewEffectiveUnits,
        Self::Autocorrelation,
        Self::RawCounts,
        Self::ConstantTarget,
        Self::WeakestPenalty,
        Self::StrongestPenalty,
    ];
}
