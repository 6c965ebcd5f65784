//! Feeds a model's fits to its report.

use std::ops::Range;

use super::{Fitted, Model};
use crate::{
    base::{error::Result, parallel::pipeline},
    results::report::Digest,
};

impl Model {
    /// A self-contained HTML page: statuses, fit quality, each coefficient's spread and extremes,
    /// and a sample of the fits. It stays under a few MB however many there are.
    pub fn report(&self) -> Result<String> {
        let mut digest = Digest::new(self.settings.level);
        let toured = self.each_part(&mut |part| match part {
            Some(fitted) => add(&mut digest, fitted),
            None => {
                digest = Digest::new(self.settings.level);
                Ok(())
            }
        });
        self.options.worded(toured).map(|()| digest.page(&self.formula, &self.settings.roles))
    }
}

fn add(digest: &mut Digest, fitted: &Fitted) -> Result<()> {
    let design = &fitted.design;
    digest.summary.absorb(fitted.summary.clone());
    let Some(windows) = fitted.windows(false) else {
        return digest.add_groups(design, || fitted.entries(0..fitted.len()));
    };
    design.progress.begin("fitting windows", Some(design.values.groups.rows()));
    digest.begin_windows(design);
    let fit = |rows: &Range<usize>| {
        let runs = windows.fit(rows.clone(), &mut |_| {})?;
        design.progress.advance(rows.len()).map(|()| runs)
    };
    pipeline(windows.chunks.iter(), fit, |runs| digest.add_windows(design, || fitted.window_entries(&runs)))?;
    digest.end_windows();
    Ok(())
}
