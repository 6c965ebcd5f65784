//! Tests and intervals for the coefficients of some fits.

use super::Fit;
use crate::base::{
    critical_values::CriticalValues,
    distributions::{StudentT, Tails},
    error::{Result, refuse},
};

/// The t test of zero and the confidence interval for each coefficient of some fits, one fit after another.
/// Where there is no test, its figures are NaN.
///
/// ```
/// use manyfit::{Batch, Inference, Solver};
///
/// let (x, y) = ([0.0, 1.0, 2.0, 3.0], [1.0, 3.0, 2.0, 6.0]);
/// let fits = Solver::default().fit(&Batch::new(&x, &y)?)?;
/// let tests = Inference::of(fits.iter(), 0.95)?;
/// assert!((tests.p_values[1] - 0.16334).abs() < 1e-5);
/// assert!(tests.conf_low[1] < 0.0 && tests.conf_high[1] > 2.8);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inference {
    /// Each estimate over its standard error.
    pub statistics: Vec<f64>,
    /// Two-sided.
    pub p_values: Vec<f64>,
    /// The lower end of each interval.
    pub conf_low: Vec<f64>,
    /// The upper end.
    pub conf_high: Vec<f64>,
}

impl Inference {
    /// The intervals have the confidence `level`. Many fits at once take far less time than each alone.
    pub fn of<'a>(fits: impl Iterator<Item = Fit<'a>> + Clone, level: f64) -> Result<Self> {
        Ok(Self::of_first(fits, checked(level)?, |fit| fit.estimates().len()))
    }

    /// The same for the columns of some fits, each of which has its [degrees of freedom](Fit::freedom).
    #[cfg(feature = "internals")]
    pub fn of_columns(estimates: &[f64], std_errors: &[f64], freedom: &[f64], level: f64) -> Result<Self> {
        let width = estimates.len() / freedom.len().max(1);
        let tested =
            estimates.iter().zip(std_errors).zip(freedom.iter().flat_map(|&df| std::iter::repeat_n(df, width)));
        let tested = tested.map(|((&value, &std_error), df)| Estimate { value, std_error, df });
        Ok(Self::of_estimates(tested, estimates.len(), checked(level)?))
    }

    /// Like [`Self::of`], for a level that is known to be valid, and so many of each fit's coefficients.
    pub(crate) fn of_first<'a>(
        fits: impl Iterator<Item = Fit<'a>> + Clone,
        level: f64,
        count: impl Fn(&Fit<'_>) -> usize,
    ) -> Self {
        let length = fits.clone().map(|fit| count(&fit)).sum();
        let of_fit = |fit: Fit<'a>| fit.coefficients().take(count(&fit));
        Self::of_estimates(fits.flat_map(of_fit), length, level)
    }

    /// The same for any estimates, of which there are about `length`.
    #[inline]
    pub(crate) fn of_estimates(estimates: impl Iterator<Item = Estimate>, length: usize, level: f64) -> Self {
        let [mut statistics, mut conf_low, mut conf_high] = [(); 3].map(|()| Vec::with_capacity(length));
        let (mut tails, mut students) = (Tails::with_capacity(length), Students::new(level));
        estimates.for_each(|Estimate { value, std_error, df }| {
            let student = students.with(df).filter(|_| std_error > 0.0);
            let (statistic, margin) =
                student.map_or((f64::NAN, std_error), |(_, critical)| (value / std_error, critical * std_error));
            statistics.push(statistic);
            tails.push(student.map(|(student, _)| student), statistic);
            conf_low.push(value - margin);
            conf_high.push(value + margin);
        });
        Self { statistics, p_values: tails.finish(), conf_low, conf_high }
    }
}

impl<'a> Fit<'a> {
    /// Each coefficient with its error and degrees of freedom.
    #[inline]
    pub(crate) fn coefficients(self) -> impl Iterator<Item = Estimate> + 'a {
        let (shared, figures) = (self.freedom(), self.estimates().iter().zip(self.std_errors()).enumerate());
        figures.map(move |(term, (&value, &std_error))| Estimate {
            value,
            std_error,
            df: if shared.is_nan() { self.term_freedom(term) } else { shared },
        })
    }
}

fn checked(level: f64) -> Result<f64> {
    if !(level > 0.0 && level < 1.0) {
        refuse!("a confidence level must be between 0 and 1, not {level}");
    }
    Ok(level)
}

/// A figure that can be tested.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub value: f64,
    pub std_error: f64,
    /// Infinite for a z test, and NaN for none.
    pub df: f64,
}

impl Estimate {
    pub const NONE: Self = Self { value: f64::NAN, std_error: f64::NAN, df: f64::NAN };
}

/// Student's distributions, each with its critical value at one level.
pub(crate) struct Students {
    critical_values: CriticalValues,
    last: (u64, Option<(StudentT, f64)>),
}

impl Students {
    pub fn new(level: f64) -> Self {
        Self { critical_values: CriticalValues::new(level), last: (f64::NAN.to_bits(), None) }
    }

    /// `None` unless `df` is above zero.
    #[inline]
    pub fn with(&mut self, df: f64) -> Option<&(StudentT, f64)> {
        if self.last.0 != df.to_bits() {
            self.last = (df.to_bits(), (df > 0.0).then(|| self.critical_values.with(df)));
        }
        self.last.1.as_ref()
    }
}
