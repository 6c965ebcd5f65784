//! The table `tests`: a row for each fit and hypothesis.

use std::iter::repeat_n;

use hashbrown::HashMap;

use super::{Dependent, Entry, Reporting, builder::TableBuilder};
use crate::{
    base::{distributions::f_tail, error::Result},
    data::{
        design::Design,
        hypothesis::{BoundHypothesis, LayoutHypothesis, ParsedHypothesis},
    },
    numeric::{
        fits::{Estimate, Inference, Status},
        inference::hypothesis::{Scratch, Test},
    },
};

pub(super) struct Hypotheses<'a> {
    texts: &'a [String],
    bound: Vec<BoundHypothesis<'a>>,
}

impl<'a> Hypotheses<'a> {
    pub fn new(texts: &'a [String], design: &'a Design, partial: bool) -> Result<Self> {
        let bound = texts.iter().map(|text| ParsedHypothesis::new(text, &design.plan.formula)?.bind(design, partial));
        Ok(Self { texts, bound: bound.collect::<Result<_>>()? })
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
        let singles = figures[0].iter().zip(&figures[1]).zip(fits());
        let singles = singles.map(|((&value, &std_error), fit)| Estimate { value, std_error, df: fit.freedom() });
        let mut inference = Inference::of_estimates(singles, tests.len(), reporting.level);
        for (row, (test, fit)) in tests.iter().zip(fits()).enumerate() {
            if let Some(Test { wald, constraints, .. }) = test.filter(|test| !test.wald.is_nan()) {
                let (constraints, df) = (constraints as f64, fit.freedom());
                inference.statistics[row] = if df.is_infinite() { wald * constraints } else { wald };
                inference.p_values[row] = f_tail(wald, constraints, df);
            }
        }
        frame.words("hypothesis", self.texts, entries.iter().flat_map(|_| 0..self.texts.len()));
        let df = tests.iter().map(|test| test.map(|test| test.constraints)).collect();
        frame.inference(figures, inference, Some(df), reporting.adjust.is_some());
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
