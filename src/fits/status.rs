//! What became of a fit, and where its answer came from.

use bytemuck::Zeroable;

/// What became of a fit: the first of these that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Zeroable)]
#[repr(u8)]
#[non_exhaustive]
pub enum Status {
    /// A weight is below zero. There are no estimates.
    NegativeWeight = 0,
    /// There are fewer usable rows than terms, and no estimates.
    TooFewRows,
    /// Earlier terms explain a term to within the rounding of the input. It has no estimate, and
    /// the others are fitted without it.
    Collinear,
    /// There are as many rows as terms: estimates, but no errors.
    Saturated,
    /// The residuals are only the rounding of the input. The errors are zero.
    PerfectFit,
    /// A robust error does not exist: there is one cluster, a leverage of 1 under HC2 or HC3, or a
    /// negative two-way variance.
    NoErrors,
    /// A penalised or non-negative fit stopped short of its optimum.
    NotConverged,
    /// There may be fewer than 9 correct digits: the condition number is over a million, or a robust
    /// error is a millionth of what the fit's largest residuals would give.
    IllConditioned,
    /// Estimates and errors have at least 9 correct digits.
    Ok,
}

impl Status {
    /// Every status, at the index of its discriminant.
    pub const ALL: [Self; 9] = [
        Self::NegativeWeight,
        Self::TooFewRows,
        Self::Collinear,
        Self::Saturated,
        Self::PerfectFit,
        Self::NoErrors,
        Self::NotConverged,
        Self::IllConditioned,
        Self::Ok,
    ];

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
