//! Linear mixed models, by REML or maximum likelihood.
//!
//! A part's moments and its levels' [`sums`] are all that a fit needs of the rows. The [`search`] minimises the profiled
//! deviance, which the [`fast`] route finds by eliminating the random effects along a [`tree`]. Where its error estimate
//! does not allow 9 digits, the search goes on with the [`reference`]'s deviance.

mod components;
mod evaluation;
mod fast;
mod fronts;
mod iterate;
mod leaves;
mod modes;
mod reference;
mod results;
mod search;
mod spectrum;
mod sums;
mod tree;

use std::sync::{Arc, OnceLock};

use fast::FastRoute;
use iterate::Iterate;
use reference::ReferenceRoute;
use results::MixedPart;
use search::{Minimum, VarianceSearch};
use spectrum::Spectrum;
use tree::Tree;

use super::{
    Estimator,
    ols::{MomentEstimator, MomentSolver, Task},
};
use crate::{
    base::{
        error::{Error, Result},
        memory::Limit,
    },
    numeric::{
        batch::{Batch, Part, Reader, Sample},
        device::{Device, Executor},
        fits::{Declaration, Feature, FitStatistic, Fits, FittedLevels, OutputBlock, Route, Status, WorkingMemory},
        inference::sandwich::Scheme,
        linalg::{accuracy::is_surely_imperfect_fit, tolerances::TOLERANCE},
        moments::{Accumulator, Counts, CrossProducts, Moments},
        reference::{Qr, ScaledRows},
        spec::{Depth, Mixed, Spec},
    },
};

const STATISTICS: &[FitStatistic] = &[
    FitStatistic::derived("sigma", |fit| fit.sigma()),
    FitStatistic::stored("log_likelihood"),
    FitStatistic::stored("aic"),
    FitStatistic::stored("bic"),
    FitStatistic::ITERATIONS,
];

impl Estimator for Mixed {
    fn declaration(&self) -> Declaration {
        Declaration {
            supports: &[Feature::Tests, Feature::RandomEffects],
            figures: &["iterations", "log_likelihood", "aic", "bic"],
            statistics: STATISTICS,
            default_errors: Some("from the model, with Satterthwaite’s degrees of freedom"),
            working_memory: WorkingMemory { per_row: 48, per_gram_value: 256, ..WorkingMemory::default() },
            ..Declaration::default()
        }
    }

    fn description(&self) -> String {
        format!("a linear mixed model, by {}", if *self == Self::Reml { "REML" } else { "maximum likelihood" })
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        let (spec, batch) = (fits.spec, &batch.without_incomplete_random_rows());
        let job = MixedJob {
            spec,
            is_restricted: *self == Self::Reml,
            is_reference: executor.device == Device::Reference,
            limit: Limit::new(spec.memory),
            refusal: OnceLock::new(),
        };
        MomentSolver::new(batch, &spec, &job).fit_batch(executor, fits, false)?;
        job.refusal.into_inner().map_or(Ok(()), Err)
    }
}

struct MixedJob {
    spec: Spec,
    is_restricted: bool,
    is_reference: bool,
    limit: Limit,
    /// Why some part is past a limit. No other is fitted after that.
    refusal: OnceLock<Error>,
}

/// What least squares finds of a part's fixed terms.
struct FixedTerms<'a> {
    moments: &'a Moments,
    counts: Counts,
    kept: Vec<usize>,
    condition: f64,
    /// Where the moments came from.
    route: Route,
}

impl MomentEstimator for MixedJob {
    fn try_fit(&self, task: Task<'_>, output: &mut OutputBlock<'_>) -> Vec<usize> {
        let Some((left_out, condition)) = task.left_out_and_condition() else { return task.positions().collect() };
        let Task { moments, route, .. } = task;
        let kept = (0..moments.terms).filter(|term| !left_out.contains(term)).collect();
        self.fit_part(
            task.batch(),
            task.part,
            &FixedTerms { moments, counts: moments.counts, kept, condition, route },
            output,
        );
        Vec::new()
    }

    fn fit_by_reference(&self, rows: &ScaledRows<'_>, _: Option<&Scheme>, output: &mut OutputBlock<'_>) -> Result<()> {
        let (Qr { kept, condition, .. }, ScaledRows { batch, part, counts, .. }) = (Qr::new(rows)?, rows);
        let kept = kept.into_iter().filter_map(|column| column.checked_sub(batch.intercept.into())).collect();
        let (mut accumulator, targets) = (Accumulator::cancellable(), &output.block.targets);
        let moments = accumulator.of(&mut Reader::new(batch, targets.clone()), *part, CrossProducts::All);
        let route = if self.is_reference { Route::Reference } else { Route::Cpu };
        self.fit_part(batch, *part, &FixedTerms { moments, counts: *counts, kept, condition, route }, output);
        batch.progress.proceed()
    }
}

impl MixedJob {
    fn fit_part(&self, batch: &Batch<'_>, part: Part<'_>, fixed: &FixedTerms<'_>, output: &mut OutputBlock<'_>) {
        if self.refusal.get().is_some() || batch.progress.proceed().is_err() {
            return;
        }
        let (mut sample, FixedTerms { moments, counts, kept, .. }) = (Sample::read(batch, part), fixed);
        let rank = usize::from(batch.intercept) + kept.len();
        let tree = match components::components_of(&batch.random, &mut sample) {
            Ok((factors, components)) if rank < counts.rows => Tree::new(factors, components, rank + 1),
            _ => return output.write_status(part, Status::NotIdentified, counts.rows, fixed.route, None),
        };
        if let Err(refusal) = tree.check_size(&self.limit) {
            return drop(self.refusal.set(refusal));
        }
        let levels = (self.spec.depth >= Depth::Line).then(|| {
            let keys = tree.factors.iter().map(|factor| (factor.width, factor.keys.clone())).collect();
            Arc::new(FittedLevels { keys, null: Vec::new(), dependences: None })
        });
        let (is_restricted, progress, condition) = (self.is_restricted, &batch.progress, fixed.condition);
        let shared = MixedPart { batch, tree: &tree, kept, counts: *counts, condition, is_restricted, levels };
        let (tree, freedom) = (&tree, shared.freedom());
        let (mut fast, mut reference) = (FastRoute::new(tree, &sample, moments, kept, is_restricted), None);
        let mut spectrum = Spectrum::new(&fast, part.targets.len(), freedom, is_restricted);

        for (position, &target) in part.targets.iter().enumerate() {
            fast.set_target(position, &sample.targets[position]);
            let proposed = spectrum.as_mut().and_then(|spectrum| spectrum.minimum(&fast));
            let start = proposed.map(|ratio| Iterate::diagonal(tree, |_| ratio.sqrt()));
            let first = VarianceSearch { tree, freedom, progress, evaluate: &mut |at| fast.evaluate(at) }.refine(start);
            let (column, epsilon) = (moments.terms + position, batch.targets.0.epsilon(target));
            let is_accurate = |found: &&Minimum| {
                let input_rounding = epsilon * moments.gram(column, column, false).sqrt();
                found.error <= TOLERANCE && is_surely_imperfect_fit(found.evaluation.log_rss[0].exp(), input_rounding)
            };
            let mut slot = output.slot(part.group, target);
            if let Some(found) = first.as_ref().ok().filter(is_accurate).filter(|_| !self.is_reference) {
                let outcome = shared.write(found, (&fast.sums, &fast.frame), false, &mut slot);
                slot.finish(outcome, fixed.route, None);
                continue;
            }

            let reference = reference.get_or_insert_with(|| ReferenceRoute::new(tree, &sample, kept, is_restricted));
            reference.set_target(position);
            let epsilons = kept.iter().map(|&term| batch.terms.0.epsilon(term)).chain([epsilon]);
            let is_perfect = reference.lift_perfect_fit(epsilons);
            let mut search =
                VarianceSearch { tree, freedom, progress, evaluate: &mut |at| reference.evaluate(at, progress) };
            let last = match first {
                _ if is_perfect => Ok(search.held_at(Iterate::diagonal(tree, |_| 0.0))),
                // Sums that have few digits may have kept the search from a lower minimum.
                Ok(found) if found.error < 1e-7 => {
                    search.refine(Some(found.at)).map(|own| Minimum { steps: found.steps + own.steps, ..own })
                }
                _ => search.refine(None),
            };
            match last {
                Ok(found) => {
                    let mut outcome = shared.write(&found, (&reference.sums, &reference.frame), is_perfect, &mut slot);
                    let is_accurate = found.error <= TOLERANCE;
                    outcome.known_status = outcome.known_status.filter(|_| is_accurate);
                    slot.finish(outcome.verify_accuracy(is_accurate, true).unwrap_or(outcome), Route::Reference, None);
                }
                Err(status) => {
                    output.write_status(Part::new(part.group, &[target]), status, counts.rows, Route::Reference, None);
                }
            }
        }
    }
}
