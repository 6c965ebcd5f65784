//! What an estimator says about itself, so that refusals, tables, the report and saved models need not know it.

use super::{Feature, Fit};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Declaration {
    /// All that it works with. Any other feature is refused.
    pub supports: &'static [Feature],
    /// The names of the figures that each fit stores, in their order in [`Slot`](super::Slot) and in saved models.
    pub figures: &'static [&'static str],
    /// Its columns in the table `models`, in order. The first is also in the table `wide`.
    pub statistics: &'static [FitStatistic],
    /// The columns that follow those where effects are absorbed.
    pub statistics_with_effects: &'static [FitStatistic],
    /// What the report calls its standard errors when no kind is chosen, if they are not classical.
    pub default_errors: Option<&'static str>,
    /// Whether its dispersion is fixed, so that tests are z and chi-squared unless errors are clustered.
    pub has_z_tests: bool,
    /// The target's mean as a function of the linear predictor, if those differ. It must be increasing.
    pub inverse_link: Option<fn(f64) -> f64>,
    /// The diagnosis of a row from its linear predictor and target, if that is not as for least squares.
    pub diagnose: Option<fn(&Fit<'_>, f64, f64) -> RowDiagnosis>,
    /// Whether it fits values that it derives from all targets, so that no input row has a fitted value or residual.
    pub transforms_targets: bool,
    /// Whether a fit may have fewer rows than coefficients, as under a penalty.
    pub allows_few_rows: bool,
    pub working_memory: WorkingMemory,
}

impl Declaration {
    pub fn supports(&self, feature: Feature) -> bool {
        self.supports.contains(&feature)
    }
}

/// What leverage, the standardised residual and Cook's distance need to know of a row whose weight is 1.
pub(crate) struct RowDiagnosis {
    /// The expected information about its linear predictor, which is its weight in IRLS.
    pub information: f64,
    pub deviance_residual: f64,
    pub pearson_residual: f64,
    /// The square root of the fit's dispersion.
    pub sigma: f64,
}

/// The bytes that a fit takes while it is solved, beyond those of least squares.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkingMemory {
    pub per_row: usize,
    /// For each row and coefficient.
    pub per_design_value: usize,
    /// For each row and target, while any of its batch is fitted.
    pub per_target_value: usize,
    /// For each pair of coefficients.
    pub per_gram_value: usize,
}

/// A column of the table `models`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FitStatistic {
    pub name: &'static str,
    /// Whether its values are whole numbers.
    pub is_count: bool,
    /// How it is computed, unless it is the stored figure of that name.
    formula: Option<fn(&Fit<'_>) -> f64>,
}

impl FitStatistic {
    pub const ITERATIONS: Self = Self { is_count: true, ..Self::stored("iterations") };

    /// The columns of an estimator whose loss is the sum of squares, as R's `summary.lm` defines them.
    pub const OF_LEAST_SQUARES: &[Self] = &[
        Self::derived("r_squared", |fit| fit.r_squared()),
        Self::derived("adj_r_squared", |fit| fit.adj_r_squared()),
        Self::derived("sigma", |fit| fit.sigma()),
        Self::derived("rss", |fit| fit.rss()),
        Self::derived("mse", |fit| fit.rss() / fit.n() as f64),
        Self::derived("f_statistic", |fit| fit.f_statistic()),
        Self::derived("f_p_value", |fit| fit.f_p_value()),
        Self::derived("log_likelihood", |fit| fit.log_likelihood()),
        Self::derived("aic", |fit| fit.aic()),
        Self::derived("bic", |fit| fit.bic()),
    ];

    /// What follows those where effects are absorbed.
    pub const WITHIN_R_SQUARED: &[Self] = &[Self::stored("within_r_squared")];

    /// One of the [figures](Declaration::figures) that each fit stores.
    pub const fn stored(name: &'static str) -> Self {
        Self { name, is_count: false, formula: None }
    }

    pub const fn derived(name: &'static str, formula: fn(&Fit<'_>) -> f64) -> Self {
        Self { name, is_count: false, formula: Some(formula) }
    }

    /// NaN where it is not known.
    pub fn of(&self, fit: &Fit<'_>) -> f64 {
        self.formula.map_or_else(|| fit.figure(self.name).unwrap_or(f64::NAN), |formula| formula(fit))
    }
}
