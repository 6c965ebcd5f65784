//! From a table and a formula to batches for the numeric core.
//!
//! Each fit has its own levels, so fits differ in their columns. Those with equally many share a
//! batch. No design matrix is built: the batches read and code their rows as they go.

mod bases;
mod batches;
mod bounds;
mod change_detector;
mod coder;
mod coding;
mod evaluate;
mod instruments;
mod kept;
mod known;
mod lags;
mod levels;
mod matrices;
mod numbers;
mod observed_levels;
mod order;
mod outcomes;
mod plan;
mod quantities;
mod random;
mod scan;
mod sources;
mod starts;
mod values;

use std::{collections::BTreeMap, sync::Arc};

use coding::{Coding, ObservedLevels};
pub(crate) use coding::{Multiplier, TermColumn};
pub(crate) use known::KnownLabels;
pub(crate) use lags::{Reach, missing_lag_note};
pub(crate) use levels::CategoryLevels;
pub use matrices::Matrix;
pub(crate) use matrices::{LoadContext, PlannedMatrix, Samples};
pub(crate) use numbers::Gather;
pub(crate) use order::{NEVER, Order};
pub(crate) use outcomes::{Outcomes, outcomes_of};
pub(crate) use plan::{Plan, Roles};
pub(crate) use quantities::{NamedQuantities, Quantities};
pub(crate) use sources::CodedTerms;
pub(crate) use starts::StartColumn;
pub(crate) use values::{Context, Values, about};

use crate::{
    base::{
        error::{Error, Result},
        progress::Progress,
    },
    data::formula::{Expression, Variable},
    numeric::batch::Source,
};

/// One group under one column layout. A group has several problems only if its targets' missing values leave them
/// different levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Problem {
    group: u32,
    layout: u32,
}

/// The problems of one batch.
struct Bucket {
    problems: Vec<Problem>,
    offsets: Arc<[usize]>,
}

/// Where a fit is found among the batches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FitLocation {
    pub batch: usize,
    pub problem: usize,
    pub layout: usize,
}

pub(crate) struct Design {
    pub plan: Plan,
    pub values: Values,
    pub coding: Coding,
    pub progress: Progress,
    /// The weights, the offset and the clusters, as variables.
    weights: Vec<Variable>,
    offset: Vec<Variable>,
    clusters: Vec<Variable>,
    trials: Vec<Variable>,
    effects: Vec<Variable>,
    first_stage: Option<instruments::FirstStage>,
    random: Vec<random::RandomCoding>,
    /// For each coded column, or empty if none has a bound.
    bounds: Vec<[f64; 2]>,
    /// This and `places` are empty if all fits have the same layout, so that one batch holds every group.
    buckets: Vec<Bucket>,
    /// For each fit, its bucket and problem.
    places: Vec<(u32, u32)>,
}

impl Design {
    pub fn new(plan: Plan, values: Values, progress: Progress) -> Result<Self> {
        values.learn(&plan, &progress)?;
        let design = Self::uncoded(plan, values, progress);
        design.require_instruments()?;
        design.check_starts()?;
        let (seen, layouts) = match design.values.levels.iter().any(Option::is_some) {
            true => observed_levels::observed_levels(
                &design.batch_over(design.variables()),
                &design.plan.formula,
                &design.values,
                design.plan.roles.uninformative,
            ),
            false => Default::default(),
        };
        let design = design.coded(seen, &layouts);
        design.check_bounds()?;
        design.too_many_terms().filter(|_| !design.plan.roles.partial).map_or(Ok(design), Err)
    }

    /// Rebuilds the design of a saved model, without rows, from each layout's observed levels and each fit's layout.
    pub fn restored(
        plan: Plan,
        values: Values,
        seen: Vec<ObservedLevels>,
        layouts: &[u32],
        progress: Progress,
    ) -> Self {
        Self::uncoded(plan, values, progress).coded(seen, layouts)
    }

    fn uncoded(mut plan: Plan, values: Values, progress: Progress) -> Self {
        plan.roles
            .outcomes
            .extend(values.outcomes.iter().map(|(&need, levels)| (plan.names[need].clone(), levels.clone())));
        let plain = |expression: Expression<usize>| Variable::plain("", expression);
        let [weights, offset] =
            [&plan.weights, &plan.formula.offset].map(|own| own.iter().cloned().map(plain).collect());
        let codes_of = |(way, needs): (usize, &Vec<usize>)| *values.combined_clusters.get(&way).unwrap_or(&needs[0]);
        // Rows at one time stay in one run.
        let times = plan.order.filter(|_| plan.roles.has_runs);
        let clusters =
            plan.clusters.iter().enumerate().map(codes_of).chain(times).map(Expression::Column).map(plain).collect();
        let effects = plan.formula.effects.concat().into_iter().map(Expression::Column).map(plain).collect();
        let (coding, buckets, places, first_stage) = Default::default();
        Self {
            trials: plan.trials(),
            plan,
            values,
            coding,
            progress,
            weights,
            offset,
            clusters,
            effects,
            first_stage,
            random: Vec::new(),
            bounds: Vec::new(),
            buckets,
            places,
        }
    }

    fn coded(mut self, mut seen: Vec<ObservedLevels>, layouts: &[u32]) -> Self {
        if seen.is_empty() {
            seen.push(vec![Vec::new(); self.plan.formula.variables.len()]);
        }
        self.coding = Coding::new(&self.plan.formula, &self.values.levels, seen);
        self.code_instruments();
        self.code_random_terms();
        self.code_bounds();
        if self.coding.layouts.len() > 1 {
            self.fill_buckets(layouts);
        }
        self
    }

    /// For each of the [batches](Self::batches), its groups and terms.
    pub fn shapes(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.buckets.len().max(1)).map(|batch| {
            let layout = &self.coding.layouts[self.layout_of(batch, 0)];
            let groups = self.buckets.get(batch).map_or(self.values.groups.len(), |bucket| bucket.problems.len());
            [groups, if layout.overfull { self.plan.formula.variables.len() } else { layout.columns.len() }]
        })
    }

    /// Sorts the fits, whose layouts are given, into buckets by their number of columns.
    fn fill_buckets(&mut self, layouts: &[u32]) {
        let shape = |layout: usize| {
            let width = (!self.is_overfull(layout)).then(|| self.coding.layouts[layout].columns.len());
            (
                width,
                self.instrumented(layout),
                self.instruments(layout).map(|own| own.width()),
                self.random_widths(layout),
                Vec::from_iter(self.bounds_of(layout).as_flattened().iter().map(|bound| bound.to_bits())),
            )
        };
        let (shapes, mut by_shape) = (Vec::from_iter((0..self.coding.layouts.len()).map(shape)), BTreeMap::new());
        let mut buckets: Vec<Vec<Problem>> = Vec::new();
        for (fit, &layout) in layouts.iter().enumerate() {
            let problem = Problem { group: (fit / self.targets()) as u32, layout };
            let bucket = *by_shape.entry(&shapes[layout as usize]).or_insert_with(|| {
                buckets.push(Vec::new());
                buckets.len() as u32 - 1
            });
            let problems = &mut buckets[bucket as usize];
            let mut of_group = problems.iter().enumerate().rev().take_while(|(_, known)| known.group == problem.group);
            let index = of_group.find(|(_, known)| **known == problem).map(|(index, _)| index).unwrap_or_else(|| {
                problems.push(problem);
                problems.len() - 1
            });
            self.places.push((bucket, index as u32));
        }
        let bucket = |problems: Vec<Problem>| {
            let ends = problems.iter().scan(0, |end, problem| {
                *end += self.values.groups.rows_of(problem.group as usize).len();
                Some(*end)
            });
            Bucket { offsets: std::iter::once(0).chain(ends).collect(), problems }
        };
        self.buckets = buckets.into_iter().map(bucket).collect();
    }

    /// The error to return if every fit has too many terms.
    pub fn too_many_terms(&self) -> Option<Error> {
        let layouts = &self.coding.layouts;
        layouts
            .iter()
            .all(|layout| layout.overfull)
            .then(|| coding::too_many_levels(&self.plan.formula, &layouts[0].seen))
    }

    pub fn is_overfull(&self, layout: usize) -> bool {
        self.coding.layouts[layout].overfull
    }

    pub fn targets(&self) -> usize {
        self.plan.formula.targets.len()
    }

    #[inline]
    pub fn place(&self, group: usize, target: usize) -> FitLocation {
        let Some(&(batch, problem)) = self.places.get(group * self.targets() + target) else {
            return FitLocation { batch: 0, problem: group, layout: 0 };
        };
        let (batch, problem) = (batch as usize, problem as usize);
        FitLocation { batch, problem, layout: self.buckets[batch].problems[problem].layout as usize }
    }

    /// The group behind a batch's problem.
    pub fn group_of(&self, batch: usize, problem: usize) -> usize {
        self.buckets.get(batch).map_or(problem, |bucket| bucket.problems[problem].group as usize)
    }

    /// The layout of a batch's problem.
    pub fn layout_of(&self, batch: usize, problem: usize) -> usize {
        self.buckets.get(batch).map_or(0, |bucket| bucket.problems[problem].layout as usize)
    }

    /// The names of the coefficients: the intercept's if there is one, then each coded column's.
    pub fn term_names(&self) -> Vec<String> {
        let formula = &self.plan.formula;
        let columns = self.coding.columns.iter().map(|column| column.name(formula, &self.values.levels));
        formula.intercept.then(|| "Intercept".to_owned()).into_iter().chain(columns).collect()
    }

    /// A layout's coefficients, as indices into [`Self::term_names`].
    #[inline]
    pub fn coefficients(&self, layout: usize) -> impl Iterator<Item = usize> {
        let first = usize::from(self.plan.formula.intercept);
        (0..first - usize::from(first > 0 && self.is_overfull(layout)))
            .chain(self.coding.layouts[layout].columns.iter().map(move |column| first + column))
    }
}
