//! A batch's random effects.

use super::{Batch, Columns, Slices, check_rows};
use crate::base::error::{Result, refuse};

/// Coefficients that vary by the levels of one factor.
#[derive(Clone, Debug)]
pub(crate) struct RandomTerm<'a> {
    /// A column for each category that the factor combines.
    pub codes: Columns<'a>,
    pub intercept: bool,
    pub slopes: Columns<'a>,
    /// Whether a level's effects have covariances, and not only variances.
    pub is_correlated: bool,
}

impl RandomTerm<'_> {
    /// The number of effects in each level.
    pub fn width(&self) -> usize {
        usize::from(self.intercept) + self.slopes.width()
    }
}

impl<'a> Batch<'a> {
    /// For [`Spec::mixed`](crate::Spec::mixed), gives each level of a factor a random intercept and random `slopes`, all
    /// correlated: lme4's `(1 + x | factor)`. The codes are as for [`Self::absorbing`]. Each call adds a term.
    ///
    /// ```
    /// use manyfit::{Batch, Columns, Mixed, Solver, Spec};
    ///
    /// let (y, donor) = ([1.0, 3.0, 6.0, 8.0, 2.0, 4.0], [0, 0, 1, 1, 2, 2]);
    /// let batch = Batch::new(Columns::none(), &y)?.random_effects(&donor, Columns::none())?;
    /// let fits = Solver::default().fit_with(&batch, &Spec::mixed(Mixed::Reml))?;
    ///
    /// // A balanced design has the estimates of the analysis of variance.
    /// let fit = fits.get(0, 0);
    /// assert!((fit.variances()[0] - 6.0).abs() < 1e-9 && (fit.sigma().powi(2) - 2.0).abs() < 1e-9);
    /// assert!((fit.term_freedom(0) - 2.0).abs() < 1e-9);
    /// # Ok::<(), manyfit::Error>(())
    /// ```
    pub fn random_effects(self, factor: &'a [u32], slopes: impl Into<Columns<'a>>) -> Result<Self> {
        self.with_random_term(factor, true, slopes.into())
    }

    /// The same without an intercept: lme4's `(0 + x | factor)`.
    pub fn random_slopes(self, factor: &'a [u32], slopes: impl Into<Columns<'a>>) -> Result<Self> {
        self.with_random_term(factor, false, slopes.into())
    }

    fn with_random_term(mut self, factor: &'a [u32], intercept: bool, slopes: Columns<'a>) -> Result<Self> {
        let term =
            RandomTerm { codes: Columns::new(Slices::new(vec![factor])), intercept, slopes, is_correlated: true };
        check_rows("factor", &term.codes, self.rows())?;
        check_rows("random slope", &term.slopes, self.rows())?;
        if term.width() == 0 {
            refuse!("a random term without an intercept needs a slope");
        }
        self.random.push(term);
        Ok(self)
    }

    /// The codes of all factors in some rows, and the columns of all random terms: one column after another.
    pub(crate) fn read_random(&self, rows: std::ops::Range<usize>) -> (Vec<f64>, Vec<f64>) {
        let (mut codes, mut columns) = (Vec::new(), Vec::new());
        for term in &self.random {
            columns.resize(columns.len() + usize::from(term.intercept) * rows.len(), 1.0);
            codes.extend(super::clusters::read_all(&term.codes, rows.clone()));
            columns.extend(super::clusters::read_all(&term.slopes, rows.clone()));
        }
        (codes, columns)
    }

    /// The number of variances and covariances of the random effects.
    pub(crate) fn variance_parameters(&self) -> usize {
        let count = |term: &RandomTerm<'_>| if term.is_correlated { (1..=term.width()).sum() } else { term.width() };
        self.random.iter().map(count).sum()
    }

    /// Makes the targets missing in the rows that lack a factor's level or a random slope.
    pub(crate) fn without_incomplete_random_rows(&self) -> Self {
        self.random.iter().fold(self.clone(), |batch, term| {
            batch
                .requiring(&term.codes, super::clusters::is_missing_code)
                .requiring(&term.slopes, |value| !value.is_finite())
        })
    }
}
