//! The reasons why a fit's tests may reject too often, although every digit of them is right.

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
}

impl Caution {
    /// Every one, at the index of its discriminant.
    pub const ALL: [Self; 7] = [
        Self::None,
        Self::Overdispersion,
        Self::ThetaFromFewRows,
        Self::FewEffectiveUnits,
        Self::Autocorrelation,
        Self::RawCounts,
        Self::ConstantTarget,
    ];
}
