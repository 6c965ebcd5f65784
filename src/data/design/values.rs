//! A table's rows by group, with each column that the formula uses as numbers.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow_array::{Array, ArrayRef};
use rayon::prelude::*;

use super::{
    KnownLabels, NEVER, Quantities,
    bases::BasisParameters,
    change_detector::ChangeDetector,
    coder::Coder,
    kept::KeptColumns,
    lags::Panels,
    levels::CategoryLevels,
    matrices::LoadedMatrix,
    numbers::{Gather, Numbers},
    order::Order,
    plan::{Plan, is_category, is_text},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{message, opt},
        text::quote,
    },
    data::{
        formula::{Expression, Lag},
        groups::Groups,
        input::{ChunkedColumns, Piece},
        labels::{Collation, Labels, Quantity, display},
    },
};

/// Where the coding of a table's labels comes from.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    Alone,
    /// The table is one part of a larger one, whose labels are known.
    Part(&'a KnownLabels),
    /// The table is new data, and takes the coding of this fitted design.
    New(&'a super::Design),
}

pub(crate) struct Values {
    /// Warnings about the labels of categories and clusters.
    pub warnings: Vec<String>,
    pub groups: Groups,
    pub order: Option<Order>,
    pub kept: KeptColumns,
    pub quantities: Quantities,
    /// One entry for each of the plan's needs, then the extra columns that `lags`, `remainders` and
    /// `combined_clusters` refer to. Keys have `None`.
    pub(super) columns: Vec<Option<Numbers>>,
    /// The levels of each variable, or `None` if it is numeric.
    pub levels: Vec<Option<CategoryLevels>>,
    /// By need, the labels that absorbed effects are made of.
    pub absorbed: BTreeMap<usize, Labels>,
    /// For each way of clustering that combines several columns, the index of the column with its codes.
    pub(super) combined_clusters: BTreeMap<usize, usize>,
    /// Expressions whose missing values exclude a row from the fit, even if no term uses them.
    pub(super) required: Vec<Expression<usize>>,
    pub(super) offset: Option<Expression<usize>>,
    /// Whether the estimator takes the offset as a column of its own. Otherwise it is taken from the targets.
    pub(super) offset_apart: bool,
    /// By need, the code of each label that it is compared with, if it has that label.
    pub(super) compared: BTreeMap<usize, HashMap<String, Option<u32>>>,
    /// Each lag, and the column that says how many rows earlier it lies.
    pub lags: Vec<(Lag, usize)>,
    /// For each time column that a basis uses, the index of the column with the rounding errors of its day counts.
    pub(super) remainders: BTreeMap<usize, usize>,
    pub(super) learnt: BasisParameters,
    pub(super) matrices: Vec<Arc<LoadedMatrix>>,
    /// By need, the levels of each target that is a category.
    pub(super) outcomes: BTreeMap<usize, Vec<String>>,
}

impl Values {
    pub fn new(plan: &Plan, pieces: Vec<Piece>, context: Context<'_>) -> Result<Self> {
        let mut own = KnownLabels::default();
        own.note_declared(plan, &pieces);
        let known = if let Context::Part(known) = context { known } else { &own };
        let ChunkedColumns { mut columns, starts } = ChunkedColumns::new(pieces, &plan.uses())?;
        let groups = plan.groups(&mut columns, starts, known)?;
        let mut values = Self::of_columns(groups, plan.needs.iter().map(|_| None).collect(), Vec::new());
        (values.offset, values.offset_apart) = (plan.formula.offset.clone(), plan.roles.family.is_some());
        for (&need, key) in plan.keys.iter().zip(&values.groups.keys) {
            values.quantities.set(need, key.labels.quantity());
        }
        let fitted = if let Context::New(design) = context { Some(design) } else { None };
        if let Some(need) = plan.order {
            let (pieces, mut collation) = (std::mem::take(&mut columns[need]), known.collation(plan, need));
            let wanted = fitted.and_then(|design| design.values.quantities.get(design.plan.order?));
            if fitted.is_some() {
                collation = collation.expecting(wanted);
            }
            values.sort(plan, need, &pieces, collation, wanted).map_err(about(&plan.names[need]))?;
            values.find_lags(plan, &columns, known)?;
        }
        values.matrices = plan.roles.matrices.iter().filter_map(|listed| listed.values.clone()).collect();
        values.kept = KeptColumns::new(plan, &mut columns)?;
        Coder { values: &mut values, plan, columns: &columns, known, fitted }.code()?;
        values.convert_numbers(plan, columns)?;
        Ok(values)
    }

    /// A table whose columns are numbers already.
    pub fn of_columns(groups: Groups, columns: Vec<Option<Numbers>>, levels: Vec<Option<CategoryLevels>>) -> Self {
        let (warnings, required, lags, compared, remainders, learnt, outcomes) = Default::default();
        let (order, offset, offset_apart) = (None, None, false);
        Self {
            warnings,
            groups,
            order,
            kept: KeptColumns::default(),
            quantities: Quantities::default(),
            matrices: Vec::new(),
            absorbed: BTreeMap::new(),
            combined_clusters: BTreeMap::new(),
            columns,
            levels,
            required,
            offset,
            offset_apart,
            compared,
            lags,
            remainders,
            learnt,
            outcomes,
        }
    }

    /// Puts each group's rows in their order. New data must hold the quantity that was `fitted`.
    fn sort(
        &mut self,
        plan: &Plan,
        need: usize,
        pieces: &[ArrayRef],
        collation: Collation,
        fitted: Option<Quantity>,
    ) -> Result<()> {
        let roles = &plan.roles;
        let (mut order, instants) =
            Order::new(pieces, collation, &mut self.groups, plan.measures_order(), roles.guarded)?;
        // An order column that is all missing cannot show whether its numbers are YYYYMM or YYYYMMDD.
        let has_values = order.instants.iter().any(|&instant| instant != NEVER);
        if let Some((own, fitted)) = order.units.quantity.zip(fitted).filter(|_| has_values) {
            own.require(fitted)?;
        }
        self.quantities.set(need, order.units.quantity);
        if roles.timed && order.units.per_second.is_none() {
            refuse!(
                "a window or half-life in time needs dates or times to order by, and these are not; give a number of rows"
            );
        }
        if plan.uses_calendar() && !order.is_unknown() {
            roles.window_months.map(|months| order.units.counting_months(months, "a window")).transpose()?;
            roles.step_months.map(|months| order.units.counting_months(months, "a step")).transpose()?;
            roles.step_days.map(|days| order.units.counting_days(days, "a step")).transpose()?;
            order.localise(pieces, &self.groups)?;
        }
        if let Some(what) = roles.needs_distinct_times {
            order.refuse_ties(&self.groups, what)?;
        }
        let has_missing = instants.iter().any(|piece| piece.null_count() > 0);
        self.required.extend(has_missing.then_some(Expression::Column(need)));
        if has_missing || roles.has_runs {
            self.columns[need] = Some(Numbers::new(instants, &self.groups, false)?);
        }
        self.order = Some(order);
        Ok(())
    }

    fn find_lags(&mut self, plan: &Plan, columns: &[Vec<ArrayRef>], known: &KnownLabels) -> Result<()> {
        let (Some(order), Some(need), lags) = (&self.order, plan.order, plan.lags()) else { return Ok(()) };
        let (groups, about_order) = (&self.groups, about(&plan.names[need]));
        let panels =
            |need: usize| Panels::new(&plan.names[need], &columns[need], known.collation(plan, need), order, groups);
        let panels = plan.panel.map(panels).transpose()?;
        if panels.is_none() && !lags.is_empty() {
            let advice = message!("If they belong to different series, name those with {}", opt("panel"));
            order.refuse_ties(groups, "a lag").map_err(|why| about_order(why.and(advice)))?;
        }
        for lag in lags {
            let distances = order.distances(lag, groups, panels.as_ref()).map_err(&about_order)?;
            if !matches!(lag, Lag::Rows(_)) && distances.iter().all(|&distance| distance == 0) {
                self.warnings.extend(order.explain_no_lag(groups, panels.as_ref()));
            }
            self.lags.push((lag, self.columns.len()));
            self.columns.push(Some(Numbers::of_grouped(distances)));
        }
        Ok(())
    }

    fn convert_numbers(&mut self, plan: &Plan, mut columns: Vec<Vec<ArrayRef>>) -> Result<()> {
        let is_number =
            |index: usize| self.levels.get(index).and_then(Option::as_ref).is_none_or(|levels| levels.truth);
        let is_outcome =
            |own: &Expression<usize>| matches!(own, Expression::Column(need) if self.outcomes.contains_key(need));
        let numeric = plan.expressions().enumerate().filter(|(index, own)| is_number(*index) && !is_outcome(own));
        let parts: Vec<_> = numeric.flat_map(|(_, expression)| expression.parts()).collect();
        for part in &parts {
            if let Expression::Basis(_, _, inner) = part
                && let Expression::Column(need) = **inner
                && !self.remainders.contains_key(&need)
                && let Some(remainders) = Numbers::remainders(&columns[need], &self.groups)?
            {
                self.remainders.insert(need, self.columns.len());
                self.columns.push(Some(remainders));
            }
        }
        // A text column would be a category as an ordinary term, and the candidates of a scan must be numeric.
        let members = plan.formula.each.iter().flat_map(|each| &each.members);
        let mut bare = members.filter_map(|member| Some((member, *member.expression.unchanged()?)));
        let category = bare.find(|(member, need)| columns[*need].first().is_some_and(|own| is_category(member, own)));
        let category = category.map(|(_, need)| need);
        for part in parts {
            let &Expression::Column(need) = part else { continue };
            let (name, pieces) = (&plan.names[need], std::mem::take(&mut columns[need]));
            if pieces
                .first()
                .is_some_and(|piece| is_text(piece) || self.columns[need].is_some() || category == Some(need))
            {
                let example =
                    pieces.iter().find_map(|piece| Some(quote(display(piece).ok()?.iter().flatten().next()?)));
                refuse!(
                    "column {} must hold numbers here, but holds categories such as {}",
                    quote(name),
                    example.as_deref().unwrap_or_default()
                );
            }
            if let Some(values) = plan.stand_in(need).filter(|_| plan.date_part(need).is_none()) {
                self.columns[need] = Some(Numbers {
                    pieces: Box::new(Arc::clone(values)),
                    epsilon: values.epsilon(),
                    change_detector: None,
                });
                self.quantities.set(need, Some(Quantity::Numbers));
            } else if let Some(first) = pieces.first() {
                self.quantities.set(need, Quantity::of_type(first.data_type()));
                self.columns[need] = Some(Numbers::new(pieces, &self.groups, plan.roles.guarded).map_err(about(name))?);
            }
        }
        Ok(())
    }

    pub(super) fn column(&self, index: usize) -> &Numbers {
        self.columns[index].as_ref().expect("every column of an expression was converted")
    }

    /// The columns that [`Expression::Column`] can read.
    pub fn held_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|&index| self.columns[index].is_some())
    }

    /// Extends values that were built from one group's first rows to all its `rows`. `elsewhere` supplies the
    /// full-length version of each held column and of the order column.
    pub fn lengthened(
        mut self,
        plan: &Plan,
        rows: usize,
        elsewhere: impl Fn(usize) -> Option<Box<dyn Gather>>,
    ) -> Self {
        for (index, column) in self.columns.iter_mut().enumerate() {
            let epsilon = column.as_ref().map_or(0.0, |column| column.epsilon);
            *column = elsewhere(index).map(|pieces| Numbers { pieces, epsilon, change_detector: None });
        }
        self.required.extend(plan.order.map(Expression::Column));
        let groups = Groups { offsets: [0, rows].into(), starts: vec![0, rows], ..self.groups };
        Self { groups, order: None, ..self }
    }

    fn change_detectors(&self) -> impl ParallelIterator<Item = &ChangeDetector> {
        self.columns.par_iter().filter_map(|column| column.as_ref()?.change_detector.as_ref())
    }

    /// Records the remaining checksums of the borrowed columns. [`Self::verify`] detects any change after this call.
    pub fn record_checksums(&self) {
        self.change_detectors().for_each(ChangeDetector::complete);
        self.matrices.iter().flat_map(|matrix| &matrix.change_detector).for_each(ChangeDetector::complete);
    }

    /// Returns the error, if any, that occurred while a matrix was read from its temporary file.
    pub fn check_matrices(&self) -> Result<()> {
        self.matrices.iter().try_for_each(|matrix| matrix.check())
    }

    /// Returns an error if a borrowed column has changed since its checksums were recorded. It checks only `groups`, if
    /// they are given.
    pub fn verify(&self, groups: Option<&[usize]>) -> Result<()> {
        let few = groups.filter(|groups| groups.len() * 64 < self.groups.len());
        let rows =
            |groups: &'_ [usize]| groups.iter().flat_map(|&group| self.groups.rows_of(group)).collect::<Vec<_>>();
        let rows = few.map(rows);
        let holds = |change_detector: &ChangeDetector| match &rows {
            Some(rows) => change_detector.is_unchanged_at(self.groups.arranged_places(rows.iter().copied())),
            None => change_detector.is_unchanged(),
        };
        if !self.change_detectors().all(holds)
            || !self.matrices.iter().flat_map(|matrix| &matrix.change_detector).all(ChangeDetector::is_unchanged)
        {
            refuse!("the data has changed since it was fitted, and this needs its rows; fit it again, or fit a copy");
        }
        Ok(())
    }
}

/// Says which column a refusal is about.
pub(crate) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |why| why.about(format_args!("column {}", quote(name)))
}
