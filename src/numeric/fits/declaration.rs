//! What an estimator says about its fits, so that nothing which reads them needs to know the estimator.

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Declaration {
    /// The names of its own figures in the table `models`, in the order in which each fit stores them.
    pub figures: &'static [&'static str],
    /// Whether its dispersion is fixed, so that tests are z and chi-squared unless errors are clustered.
    pub has_z_tests: bool,
    /// The target's mean as a function of the linear predictor, if those differ. It must be increasing.
    pub inverse_link: Option<fn(f64) -> f64>,
    /// Whether a fit may have fewer rows than coefficients, as under a penalty.
    pub allows_few_rows: bool,
}
