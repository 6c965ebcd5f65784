//! Reads the table `models`: how good the usable fits are.

use arrow_array::RecordBatch;

use super::{
    Histogram,
    rows::{figures, statuses},
};
use crate::{base::error::Result, numeric::fits::Status, results::report::About};

/// The columns that are shown where the table has them, with their titles.
const MEASURES: [(&str, &str); 9] = [
    ("r_squared", "R squared"),
    ("within_r_squared", "R squared within the effects"),
    ("deviance", "Share of the deviance explained"),
    ("first_stage_f", "First-stage F"),
    ("theta", "Theta"),
    ("scale", "Scale of the residuals"),
    ("objective", "Objective"),
    ("n", "Usable rows"),
    ("n_clusters", "Clusters"),
];

#[derive(Default)]
pub(crate) struct Quality([Histogram; MEASURES.len()]);

impl Quality {
    pub fn add(&mut self, models: &RecordBatch, about: &About) -> Result<()> {
        let (statuses, null_deviances) = (statuses(models)?, figures(models, "null_deviance")?);
        // A fit that has left out a term may be perfect too, or have no term left, and then it has no test.
        let tests = figures(models, "f_p_value")?;
        let is_usable = |row: usize| match statuses[row] {
            Some(Status::Collinear | Status::IllConditioned) => tests.get(row).is_none_or(|p| !p.is_nan()),
            status => status.is_some_and(|status| about.is_usable(status)),
        };
        for (histogram, (column, _)) in self.0.iter_mut().zip(MEASURES) {
            for (row, &value) in figures(models, column)?.iter().enumerate().filter(|own| is_usable(own.0)) {
                histogram.push(if column == "deviance" { 1.0 - value / null_deviances[row] } else { value });
            }
        }
        Ok(())
    }

    /// Each with its title.
    pub(in crate::results::report) fn measures(&self) -> impl Iterator<Item = (&'static str, &Histogram)> {
        MEASURES.iter().map(|measure| measure.1).zip(&self.0)
    }
}
