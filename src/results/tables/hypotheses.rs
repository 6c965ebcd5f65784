//! The table `tests`: a row for each fit and hypothesis.

use std::iter::repeat_n;

use hashbrown::HashMap;

use super::{Dependent, Entry, Reporting, builder::TableBuilder};
use crate::{
    base::{
        distributions::f_tail,
        error::{Result, refuse},
        message::opt,
        text::quote,
    },
    data::{
        design::Design,
        hypothesis::{BoundHypothesis, LayoutHypothesis, ParsedHypothesis},
    },
    numeric::{
        fits::{Estimate, Inference, Status},
        inference::hypothesis::{Scratch, Test},
        spec::Errors,
    },
};

pub(super) struct Hypotheses<'a> {
    texts: &'a [String],
    bound: Vec<BoundHypothesis<'a>>,
}

impl<'a> Hypotheses<'a> {
    pub fn new(texts: &'a [String], design: &'a Design, reporting: &Reporting) -> Result<Self> {
        let bind = |text: &'a String| {
            let bound = ParsedHypothesis::new(text, &design.plan.formula)?.bind(design, reporting.partial)?;
            let is_joint = |layout| bound.of_layout(layout).is_some_and(|own| own.constraints() > 1);
            if reporting.spec.errors == Errors::Cr2 && (0..design.coding.layouts.len()).any(is_joint) {
                refuse!(
                    "CR2 has no joint tests, and {} has several constraints; give each as a {} of its own",
                    quote(text),
                    opt("hypothesis")
                );
            }
            Ok(bound)
        };
        Ok(Self { texts, bound: texts.iter().map(bind).collect::<Result<_>>()? })
    }

    pub fn columns(
        &self,
        frame: &mut TableBuilder,
        entries: &[Entry<'_>],
        dependent: &Dependent,
        reporting: &Reporting,
    ) {
        let (tests, fits) =
            (self.tests(entries, dependent), || entries.iter().flat_map(|entry| repeat_n(entry.fit, self.texts.len())));
        let figure = |pick: fn(&Test) -> f64| tests.iter().map(move |test| test.as_ref().map_or(f64::NAN, pick));
        let figures = [figure(|test| test.estimate).collect::<Vec<_>>(), figure(|test| test.std_error).collect()];
        let singles = figures[0].iter().zip(&figures[1]).zip(figure(|test| test.freedom));
        let singles = singles.map(|((&value, &std_error), df)| Estimate { value, std_error, df });
        let mut inference = Inference::of_estimates(singles, tests.len(), reporting.level);
        for (row, test) in tests.iter().enumerate() {
            if let Some(Test { wald, constraints, freedom: df, .. }) = test.filter(|test| !test.wald.is_nan()) {
                let constraints = constraints as f64;
                inference.statistics[row] = if df.is_infinite() { wald * constraints } else { wald };
                inference.p_values[row] = f_tail(wald, constraints, df);
            }
        }
        frame.words("hypothesis", self.texts, entries.iter().flat_map(|_| 0..self.texts.len()));
        let df = tests.iter().map(|test| test.map(|test| test.constraints)).collect();
        frame.inference(figures, inference, Some(df), reporting.adjust.is_some());
        frame.freedoms("df_resid", figure(|test| test.freedom), reporting);
        frame.counts("n", fits().map(|fit| Some(fit.n())));
        frame.statuses_or_none(tests.iter().zip(fits()).map(|(test, fit)| match (test, fit.status()) {
            (None, status) => (!status.has_estimates()).then_some(status),
            (Some(Test { known_status: Some(known_status), .. }), status) if status != Status::NotUnique => {
                Some(*known_status)
            }
            (Some(test), Status::NoErrors) if test.wald.is_nan() && test.std_error.is_nan() => Some(Status::NoErrors),
            _ => Some(fit.status_with_error()),
        }));
    }

    fn tests(&self, entries: &[Entry<'_>], dependent: &Dependent) -> Vec<Option<Test>> {
        let mut known: HashMap<u32, Vec<Option<LayoutHypothesis<'_>>>, foldhash::fast::FixedState> = HashMap::default();
        let (mut tests, mut scratch) = (Vec::with_capacity(entries.len() * self.texts.len()), Scratch::default());
        for alike in entries.chunk_by(|a, b| a.layout == b.layout) {
            let new = || self.bound.iter().map(|bound| bound.of_layout(alike[0].layout as usize)).collect();
            let hypotheses = &*known.entry(alike[0].layout).or_insert_with(new);
            for entry in alike {
                let dependences = dependent.get(entry);
                tests.extend(hypotheses.iter().map(|own| {
                    let test = own.as_ref()?.test(&entry.fit, dependences, &mut scratch)?;
                    // What depends only on parameters at their bounds has no error, like those parameters.
                    let is_held = entry.fit.status() == Status::AtBound && test.std_error == 0.0;
                    Some(if is_held { Test { std_error: f64::NAN, ..test } } else { test })
                }));
            }
        }
        tests
    }
}
