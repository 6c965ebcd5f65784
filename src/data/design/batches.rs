//! A design as batches for the numeric core: all groups under one layout, or a bucket of equally wide ones.

use std::{ops::Range, sync::Arc};

use super::{Bucket, CodedTerms, Design, Values, sources::Plain};
use crate::{
    data::formula::Formula,
    numeric::batch::{Batch, Columns, Effects, Instruments, RandomTerm, Source},
};

impl Design {
    pub fn batches(&self) -> Vec<Batch<'_>> {
        match self.buckets.is_empty() {
            true => vec![self.batch_of(0)],
            false => (0..self.buckets.len()).map(|bucket| self.stacked(bucket)).collect(),
        }
    }

    /// A layout's columns over the rows of `values`, which are the design's own or new ones.
    pub fn terms<'a>(&'a self, values: &'a Values, formula: &'a Formula, layout: usize) -> CodedTerms<'a> {
        CodedTerms { coding: &self.coding, formula, values, columns: &self.coding.layouts[layout].columns }
    }

    /// One column for each variable. Its missing rows are those of any layout.
    pub(super) fn variables(&self) -> Columns<'_> {
        Columns::new(Plain { values: &self.values, variables: &self.plan.formula.variables, targets: false })
    }

    /// A batch of all groups under one layout. If the layout has too many terms, its fits only count the usable rows.
    pub fn batch_of(&self, layout: usize) -> Batch<'_> {
        if self.is_overfull(layout) {
            return self.batch_over(self.variables());
        }
        if let Some(variables) = &self.plan.formula.curve_inputs {
            return self.batch_over(Columns::new(Plain { values: &self.values, variables, targets: false }));
        }
        let instruments = self
            .instruments(layout)
            .map(|own| Instruments { terms: self.instrumented(layout), columns: Columns::new(own) });
        let random = self.random_terms(|of_layout| Columns::new(of_layout(layout)));
        Batch {
            instruments,
            random,
            bounds: self.bounds_of(layout),
            ..self.batch_over(Columns::new(self.terms(&self.values, &self.plan.formula, layout)))
        }
    }

    pub(super) fn batch_over<'a>(&'a self, terms: Columns<'a>) -> Batch<'a> {
        let values = &self.values;
        let plain = |variables, targets| Columns::new(Plain { values, variables, targets });

        Batch {
            terms,
            targets: plain(&self.plan.formula.targets, true),
            weights: self.plan.weights.as_ref().map(|_| plain(&self.weights, false)),
            target_weights: None,
            offsets: Arc::clone(&values.groups.offsets),
            intercept: self.plan.formula.intercept,
            clusters: (!self.clusters.is_empty()).then(|| plain(&self.clusters, false)),
            offset: (values.offset_apart && values.has_offset()).then(|| plain(&self.offset, false)),
            trials: (!self.trials.is_empty()).then(|| plain(&self.trials, false)),
            start: None,
            bounds: Arc::default(),
            strengths: Arc::clone(&self.plan.roles.strengths),
            curve: self.plan.roles.curve.clone(),
            start_columns: (!self.plan.starts.is_empty()).then(|| plain(&self.plan.starts, false)),
            effects: self.plan.formula.absorbs().then(|| Effects {
                codes: plain(&self.effects, false),
                widths: self.plan.formula.effects.iter().map(Vec::len).collect(),
            }),
            instruments: None,
            random: self.random_terms(|_| Columns::none()),
            progress: self.progress.clone(),
        }
    }

    /// Each layout's columns, over those of a bucket's problems that have it.
    fn stack_layouts<'a>(
        &'a self,
        bucket: &'a Bucket,
        of_layout: impl Fn(usize) -> CodedTerms<'a> + Send + Sync + 'a,
    ) -> Columns<'a> {
        let terms = move |problem: usize| of_layout(bucket.problems[problem].layout as usize);
        // Layouts of one width may still differ in which column is which.
        let mut epsilons = vec![0.0_f64; terms(0).width()];
        let mut met = vec![false; self.coding.layouts.len()];
        for problem in (0..bucket.problems.len())
            .filter(|&at| !std::mem::replace(&mut met[bucket.problems[at].layout as usize], true))
        {
            epsilons
                .iter_mut()
                .enumerate()
                .for_each(|(column, epsilon)| *epsilon = epsilon.max(terms(problem).epsilon(column)));
        }
        let read = move |problem, columns, rows, out: &mut [f64]| terms(problem).read(columns, rows, out);
        Columns::stacked(&bucket.offsets, self.first_rows(bucket), epsilons, read)
    }

    /// The first row of each of a bucket's problems, among all groups' rows.
    fn first_rows<'a>(&'a self, bucket: &'a Bucket) -> impl Fn(usize) -> usize + Copy + Send + Sync + 'a {
        |problem| self.values.groups.offsets[bucket.problems[problem].group as usize]
    }

    fn stacked(&self, index: usize) -> Batch<'_> {
        let (bucket, values) = (&self.buckets[index], &self.values);
        let layout = bucket.problems[0].layout as usize;
        let whole = self.batch_over(if self.is_overfull(layout) { self.variables() } else { Columns::none() });
        // Mark a target's rows as missing if it is fitted in another of the group's problems.
        let mask_other_targets = move |problem: usize, targets: Range<usize>, out: &mut [f64]| {
            let (group, rows) = (bucket.problems[problem].group as usize, out.len() / targets.len());
            for (target, out) in targets.zip(out.chunks_exact_mut(rows)) {
                if self.places[group * self.targets() + target] != (index as u32, problem as u32) {
                    out.fill(f64::NAN);
                }
            }
        };
        let targets = whole.targets.clone();
        let read_targets = move |problem, columns: Range<usize>, rows, out: &mut [f64]| {
            targets.0.read(columns.clone(), rows, out);
            mask_other_targets(problem, columns, out);
        };
        let stacked = whole.restacked(Arc::clone(&bucket.offsets), self.first_rows(bucket));
        Batch {
            terms: match self.is_overfull(layout) {
                true => stacked.terms.clone(),
                false => self.stack_layouts(bucket, move |layout| self.terms(values, &self.plan.formula, layout)),
            },
            targets: Columns::stacked(&bucket.offsets, self.first_rows(bucket), whole.targets.epsilons(), read_targets),
            instruments: self.instruments(layout).map(|first| Instruments {
                terms: self.instrumented(layout),
                columns: self.stack_layouts(bucket, move |layout| self.instruments(layout).unwrap_or(first)),
            }),
            random: match self.is_overfull(layout) {
                true => stacked.random.clone(),
                false => {
                    let own = self.random_terms(|of_layout| self.stack_layouts(bucket, of_layout)).into_iter();
                    own.zip(&stacked.random).map(|(own, all)| RandomTerm { codes: all.codes.clone(), ..own }).collect()
                }
            },
            bounds: self.bounds_of(layout),
            ..stacked
        }
    }
}
