//! Feeds a model's tables to its report.

mod method;

use crate::{
    base::{
        error::{Error, Result},
        parallel::pipeline,
    },
    numeric::fits::Feature,
    results::{
        output::Destination,
        report::{About, Estimates, ExampleFit, Quality, Report},
        tables::{Chunks, Table},
    },
};
use std::{io::Write, path::Path, sync::Arc};

use super::{Model, Options, Storage};

impl Model {
    /// A self-contained HTML page: how the fits were made, each term's spread and tests, the statuses, and some fits
    /// with their data. It stays under a few MB however many fits there are.
    pub fn report(&self) -> Result<String> {
        let (about, options) = (&self.about(), &self.options);
        let (mut coefficients, mut settings) = (Estimates::new(about), (*self.settings).clone());
        (settings.reporting.families, settings.reporting.exponentiate) = (about.is_scan, false);
        let plain = Self { settings: Arc::new(settings), ..self.clone() };
        let subject = if about.is_scan { "family" } else { "term" };
        let summary = plain.emit(Table::Coefficients.into(), &mut |chunks| coefficients.read(chunks, subject))?;

        let mut tests = (!options.hypothesis.is_empty()).then(|| Estimates::new(about));
        if let Some(tests) = &mut tests {
            plain.emit(Table::Tests.into(), &mut |chunks| tests.read(chunks, "hypothesis"))?;
        }
        let average = (self.is_about_average() && coefficients.are_targets_apart()).then(|| {
            self.reporting(&Options { max_p: None, adjust: None, exponentiate: false, ..options.clone() })?
                .table(Table::Average)
        });

        let is_saved = matches!(&*self.storage, Storage::InMemory(fitted) if fitted.is_saved());
        let draws_rows = !self.settings.spec.declaration().transforms_targets;
        // A scan has no table `models`, and for windows it would take fitting them all again.
        let (mut quality, mut samples) = (Quality::default(), Vec::new());
        if !about.is_scan && about.time.is_none() {
            samples.extend(coefficients.samples().into_iter().filter(|_| draws_rows && !is_saved));
            options.spelled(self.inspect(about, &mut quality, &mut samples))?;
        }
        let (average, samples) = (average.transpose()?, (!is_saved).then_some(samples));
        Report { about, summary, coefficients, tests, average, quality, samples }.page()
    }

    /// Writes the [report](Self::report) to a file, and returns it. An earlier file is replaced only on success, and
    /// never if it is an input.
    pub fn save_report(&self, path: impl AsRef<Path>) -> Result<String> {
        let (destination, page) = (Destination::new(path.as_ref(), &self.origin.files)?, self.report()?);
        destination.writer().write_all(page.as_bytes()).map_err(Error::Output)?;
        destination.commit().map(|()| page)
    }

    /// Reads the table `models` part by part, and finds the rows of `samples` in the same pass.
    fn inspect(&self, about: &About, quality: &mut Quality, samples: &mut [ExampleFit]) -> Result<()> {
        let mut settings = (*self.settings.for_table(Table::Scores)).clone();
        settings.check = false;
        let result = self.for_each_part(&settings, &mut |part| {
            let Some(fitted) = part else {
                *quality = Quality::default();
                return Ok(());
            };
            if !samples.is_empty() {
                fitted.rows()?;
            }
            let mut read = |chunks: Chunks<'_>| {
                pipeline(
                    chunks.jobs,
                    |job| job(),
                    |models| {
                        quality.add(&models.batch, about)?;
                        ExampleFit::find(samples, &models, fitted.solved(), about)
                    },
                )
            };
            fitted.emit(Table::Models, &self.settings.for_table(Table::Models), &|row| row, &mut read).map(drop)
        });
        result.map(drop)
    }

    /// Whether an option was given that only affects the mean over the groups.
    fn is_about_average(&self) -> bool {
        self.options.pool || (self.options.lags.is_some() && !self.settings.spec.is_robust())
    }

    fn about(&self) -> About {
        let (plan, options) = (self.plan(), &self.options);
        About {
            formula: self.formula().to_owned(),
            method: self.method(),
            keys: plan.keys.iter().map(|&need| plan.names[need].clone()).collect(),
            time: plan.order.filter(|_| plan.roles.windowed).map(|need| plan.names[need].clone()),
            conventions: self.settings.reading.conventions,
            targets: plan.formula.targets.len(),
            is_scan: self.is_scan(),
            has_errors: self.settings.spec.declaration().supports(Feature::Tests),
            is_moderated: options.moderate || options.voom,
            level: options.level,
            max_p: options.max_p,
        }
    }
}
