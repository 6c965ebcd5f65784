//! Linear models of sequencing counts, by voom (Law et al. 2014). A group's rows are samples, and its targets are genes.
//!
//! [`counts`] keeps the genes with enough reads, and finds each sample's library size with the factors of [`tmm`]. A first
//! fit of the log₂ counts per million shows how their variance falls with the count, and [`trend`] turns that into a weight
//! for each value. Weighted least squares follows, whose variances are moderated within the group.

mod counts;
mod lowess;
mod tmm;
mod trend;

use counts::GroupCounts;
pub(crate) use counts::find_bad_count;
use trend::WeightedLogCounts;

use super::{
    Estimator,
    ols::{LeastSquares, MomentSolver},
    with_fits_as_groups,
};
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    numeric::{
        batch::{Batch, Block, Columns, Part, TEXT_EPSILON},
        device::Executor,
        fits::{Declaration, Feature, FitStatistic, Fits, Route, Status, WorkingMemory},
        spec::{Depth, Mixed, Spec},
    },
};

/// With random effects, the weights are still those of the model without them, and nothing is moderated.
pub(super) struct Voom(pub Option<Mixed>);

impl Estimator for Voom {
    fn declaration(&self) -> Declaration {
        let plain = Declaration {
            supports: &[Feature::Tests],
            statistics: FitStatistic::OF_LEAST_SQUARES,
            default_errors: Some("moderated by a prior from the group’s targets"),
            transforms_targets: true,
            // The counts, their logarithms and their weights.
            working_memory: WorkingMemory { per_target_value: 24, ..WorkingMemory::default() },
            ..Declaration::default()
        };
        self.0.map(|mixed| mixed.declaration()).map_or(plain, |mixed| {
            let working_memory = WorkingMemory { per_target_value: 24, ..mixed.working_memory };
            Declaration { transforms_targets: true, working_memory, ..mixed }
        })
    }

    fn description(&self) -> String {
        let kind = self.0.map_or(LeastSquares.description(), |mixed| mixed.description() + ",");
        format!("{kind} on log₂ counts per million, with TMM factors and voom’s weights")
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        let groups = spread(0..batch.group_count()).try_map(|group| match GroupCounts::read(batch, group) {
            Ok(counts) => WeightedLogCounts::new(counts, &batch.progress),
            Err(bad) => refuse!(
                "voom needs counts, but {}",
                bad.describe(|target| format!("target {target}"), &format!(" of group {group}"))
            ),
        })?;
        let column = |pick: fn(&WeightedLogCounts) -> &[f64]| {
            let (groups, epsilons) = (&groups, vec![TEXT_EPSILON; batch.targets.width()]);
            let read = move |group: usize, targets, rows, out: &mut [f64]| groups[group].read(pick, targets, rows, out);
            Columns::stacked(&batch.offsets, |_| 0, epsilons, read)
        };
        let (targets, target_weights) = (column(|own| &own.log_counts), Some(column(|own| &own.weights)));
        // Every target reads the terms again, so they are coded only once.
        let weighted = Batch { terms: batch.terms.copied()?, targets, target_weights, ..batch.clone() };
        let spec = Spec { depth: Depth::Covariance, memory: fits.spec.memory, ..Spec::default() };
        with_fits_as_groups(&weighted, fits, |batch, fits| match self.0 {
            Some(mixed) => mixed.fit(executor, batch, fits),
            None => MomentSolver::new(batch, &spec, &LeastSquares).fit_batch(executor, fits, false).map(drop),
        })?;
        batch.progress.proceed()?;

        let mut output = fits.output(Block { groups: 0..groups.len(), targets: 0..batch.targets.width() });
        for (group, own) in groups.iter().enumerate() {
            output.write_status(
                Part::new(group, &own.left_out()),
                Status::TooFewCounts,
                own.samples(),
                Route::Cpu,
                None,
            );
        }
        if self.0.is_none() {
            fits.moderate_each_group();
        }
        Ok(())
    }
}
