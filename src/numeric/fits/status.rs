//! What became of a fit, and where its answer came from.

use bytemuck::Zeroable;

use crate::numeric::moments::Counts;

/// What became of a fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Zeroable)]
#[repr(u8)]
#[non_exhaustive]
pub enum Status {
    /// A weight is below zero. There are no estimates.
    NegativeWeight = 0,
    /// There are fewer usable rows than terms, and no estimates.
    TooFewRows,
    /// Earlier terms explain a term to within the rounding of the input. It has no estimate, and
    /// the others are fitted without it. [`Self::NotUnique`], [`Self::IllConditioned`] and [`Self::NoErrors`] come
    /// first, so ask [`Fit::is_full_rank`](crate::Fit::is_full_rank) whether every term has an estimate.
    Collinear,
    /// There are as many rows as terms: estimates, but no errors.
    Saturated,
    /// The residuals are only the rounding of the input. The errors are zero.
    PerfectFit,
    /// A robust error does not exist for some term: it could not be estimated without one particular row or cluster, or
    /// its variance is negative or only rounding. [`Fit::term_status`](crate::Fit::term_status) says which terms those
    /// are. Or so many rows fit exactly that an M-estimate or a quantile fit has no scale.
    NoErrors,
    /// The steps or the search of a fit stopped short of the optimum. There are no estimates.
    NotConverged,
    /// There may be fewer than 9 correct digits: the condition number is over a million, or a robust
    /// error is a millionth of what the fit's largest residuals would give.
    IllConditioned,
    /// Estimates and errors have at least 9 correct digits.
    Ok,
    /// The group's levels would take its design past [`MAX_TERMS`](crate::MAX_TERMS). There are no terms.
    TooManyTerms,
    /// The gaps of the group's targets hide different levels of a category, so they form no family for
    /// permutation tests. There are estimates and each target's own tests, but no family-wise ones.
    NoFamily,
    /// A target is outside its family's range. There are no estimates.
    InvalidTarget,
    /// The likelihood has no maximum: it rises for ever as some coefficients grow. There are no estimates.
    Separated,
    /// A quantile fit has several optima, or a bisquare fit gives no weight to any row that bears on some term. The
    /// estimates are one solution.
    NotUnique,
    /// The instruments explain nothing of an instrumented term, beyond what the other terms do. Or the data does not
    /// determine a curve's parameters, or a mixed model's variances. There are no estimates.
    NotIdentified,
    /// A curve's parameter rests on its bound. It has no error, and the others' are those with it held there. Or a mixed
    /// model has a variance of 0 or a correlation of ±1, which leaves all its figures valid.
    AtBound,
    /// Under [voom](crate::Spec::voom), the target has too few counts to be tested. There are no estimates.
    TooFewCounts,
}

impl Status {
    /// Every status, at the index of its discriminant.
    pub const ALL: [Self; 17] = [
        Self::NegativeWeight,
        Self::TooFewRows,
        Self::Collinear,
        Self::Saturated,
        Self::PerfectFit,
        Self::NoErrors,
        Self::NotConverged,
        Self::IllConditioned,
        Self::Ok,
        Self::TooManyTerms,
        Self::NoFamily,
        Self::InvalidTarget,
        Self::Separated,
        Self::NotUnique,
        Self::NotIdentified,
        Self::AtBound,
        Self::TooFewCounts,
    ];

    /// Why rows with these counts can have no fit, if so.
    #[inline]
    pub(crate) fn of_counts(counts: Counts, min_rows: usize) -> Option<Self> {
        if counts.negative_weight {
            Some(Self::NegativeWeight)
        } else {
            (counts.rows < min_rows).then_some(Self::TooFewRows)
        }
    }

    /// Whether the fit has estimates, though perhaps not of every term.
    pub fn has_estimates(self) -> bool {
        !matches!(
            self,
            Self::NegativeWeight
                | Self::TooFewRows
                | Self::TooManyTerms
                | Self::NotConverged
                | Self::InvalidTarget
                | Self::Separated
                | Self::NotIdentified
                | Self::TooFewCounts
        )
    }

    /// Whether nothing is amiss but, perhaps, the number of correct digits.
    pub fn is_regular(self) -> bool {
        matches!(self, Self::Ok | Self::IllConditioned)
    }

    /// Whether a fit with this status would be [`Self::IllConditioned`] if its condition number were larger.
    pub(crate) fn yields_to_ill_conditioned(self) -> bool {
        matches!(self, Self::Ok | Self::Collinear | Self::NoErrors)
    }

    /// The word in the tables' `status` column.
    pub fn name(self) -> &'static str {
        match self {
            Self::NegativeWeight => "negative_weight",
            Self::TooFewRows => "too_few_rows",
            Self::Collinear => "collinear",
            Self::Saturated => "saturated",
            Self::PerfectFit => "perfect_fit",
            Self::NoErrors => "no_errors",
            Self::NotConverged => "not_converged",
            Self::IllConditioned => "ill_conditioned",
            Self::Ok => "ok",
            Self::TooManyTerms => "too_many_terms",
            Self::NoFamily => "no_family",
            Self::InvalidTarget => "invalid_target",
            Self::Separated => "separated",
            Self::NotUnique => "not_unique",
            Self::NotIdentified => "not_identified",
            Self::AtBound => "at_bound",
            Self::TooFewCounts => "too_few_counts",
        }
    }
}

/// Where a fit's answer came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Zeroable)]
#[repr(u8)]
pub enum Route {
    /// One Gram matrix from the CPU.
    Cpu = 0,
    /// One Gram matrix from the GPU.
    Gpu,
    /// A second Gram matrix from the CPU, because the first kept too few digits.
    SecondGram,
    /// QR on the rows, refined in double-double arithmetic.
    Reference,
}

impl Route {
    pub(crate) const ALL: [Self; 4] = [Self::Cpu, Self::Gpu, Self::SecondGram, Self::Reference];

    /// The word in the `models` table's `route` column.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu | Self::SecondGram => "cpu",
            Self::Gpu => "gpu",
            Self::Reference => "reference",
        }
    }
}
