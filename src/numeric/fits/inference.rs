//! Tests and intervals for the coefficients of some fits.

use hashbrown::HashMap;

use super::Fit;
use crate::base::{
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
        if !(level > 0.0 && level < 1.0) {
            refuse!("a confidence level must be between 0 and 1, not {level}");
        }
        Ok(Self::of_first(fits, level, |fit| fit.estimates().len()))
    }

    /// Like [`Self::of`], for a level that is known to be valid, and so many of each fit's coefficients.
    pub(crate) fn of_first<'a>(
        fits: impl Iterator<Item = Fit<'a>> + Clone,
        level: f64,
        count: impl Fn(&Fit<'_>) -> usize,
    ) -> Self {
        let length = fits.clone().map(|fit| count(&fit)).sum();
        let [mut statistics, mut conf_low, mut conf_high] = [(); 3].map(|()| Vec::with_capacity(length));
        let (mut tails, mut known) =
            (Tails::with_capacity(length), HashMap::with_hasher(foldhash::fast::FixedState::default()));
        for fit in fits {
            let student = fit.df_tests().filter(|df| *df > 0).map(|df| {
                &*known.entry(df).or_insert_with(|| {
                    let student = StudentT::new(df as f64);
                    (student, student.critical_value(level))
                })
            });
            for (&estimate, &std_error) in fit.estimates().iter().zip(fit.std_errors()).take(count(&fit)) {
                let student = student.filter(|_| std_error > 0.0);
                let (statistic, margin) =
                    student.map_or((f64::NAN, std_error), |(_, critical)| (estimate / std_error, critical * std_error));
                statistics.push(statistic);
                tails.push(student.map(|(student, _)| student), statistic);
                conf_low.push(estimate - margin);
                conf_high.push(estimate + margin);
            }
        }
        Self { statistics, p_values: tails.finish(), conf_low, conf_high }
    }
}
