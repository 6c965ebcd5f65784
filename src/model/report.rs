//! Feeds a model's fits to its report.

use std::ops::Range;

use super::{Fitted, Model, options::Settings};
use crate::{
    base::{error::Result, parallel::pipeline},
    results::{report::Digest, tables::Table},
};

impl Model {
    /// A self-contained HTML page: statuses, fit quality, each coefficient's spread and extremes,
    /// and a sample of the fits. It stays under a few MB however many there are.
    pub fn report(&self) -> Result<String> {
        let mut digest = Digest::new(self.settings.reporting.level);
        let settings = self.settings.for_table(Table::Scores);
        let toured = self.tour(&settings, &mut |part| match part {
            Some(fitted) => fitted.rows().and_then(|()| add(&mut digest, fitted, &self.settings)),
            None => {
                digest = Digest::new(self.settings.reporting.level);
                Ok(())
            }
        });
        self.options.worded(toured).map(|_| digest.page(&self.formula, &self.settings.roles))
    }
}

fn add(digest: &mut Digest, fitted: &Fitted, settings: &Settings) -> Result<()> {
    let design = &fitted.design;
    digest.summary.absorb(fitted.summary.clone());
    let Some(windows) = fitted.windows(settings, false) else {
        return digest.add_groups(design, || fitted.solved().all());
    };
    design.progress.begin("fitting windows", Some(design.values.groups.rows()));
    digest.begin_windows(design);
    let fit = |rows: &Range<usize>| {
        let (runs, _) = windows.fit(rows.clone())?;
        design.progress.advance(rows.len()).map(|()| runs)
    };
    pipeline(windows.chunks.iter(), fit, |runs| digest.add_windows(design, || windows.entries(&runs)))?;
    digest.end_windows();
    Ok(())
}
