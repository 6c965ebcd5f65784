//! A table's rows by group, with each column that the formula uses as numbers.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow_array::{Array, ArrayRef};
use rayon::prelude::*;

use super::{
    Known,
    bases::Learnt,
    coding::coded_truths,
    kept::Kept,
    levels::{Levels, Named},
    matrices::Loaded,
    numbers::{Gather, Numbers},
    order::Order,
    plan::{Plan, is_category, is_text},
    seal::Seal,
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{
        formula::{Expression, Lag},
        groups::Groups,
        input::{Frame, Piece},
        labels::{Collation, Labels, display},
    },
};

/// What is known of a table's labels from outside it.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    Alone,
    /// It is part of a larger table.
    Part(&'a Known),
    /// It is new data for these fits.
    New(&'a super::Design),
}

pub(crate) struct Values {
    /// What the owner should hear about the labels of categories and clusters.
    pub warnings: Vec<String>,
    pub groups: Groups,
    pub order: Option<Order>,
    pub kept: Kept,
    /// By need, and then those that `lags` and `remainders` name. Keys have none.
    columns: Vec<Option<Numbers>>,
    /// For each variable, if it is a category.
    pub levels: Vec<Option<Levels>>,
    /// By need, the labels that absorbed effects are made of.
    pub absorbed: BTreeMap<usize, Labels>,
    /// What misses some rows, which must be left out though no term may show it.
    pub(super) required: Vec<Expression<usize>>,
    pub(super) offset: Option<Expression<usize>>,
    /// Whether the estimator takes the offset as a column of its own. Otherwise it is taken from the targets.
    pub(super) offset_apart: bool,
    /// By need, the code of each label that it is compared with, if it has that label.
    pub(super) compared: BTreeMap<usize, HashMap<String, Option<u32>>>,
    /// Each lag, and the column that says how many rows earlier it lies.
    pub lags: Vec<(Lag, usize)>,
    /// By need of times that a basis takes, the column of what their count of days lacks.
    pub(super) remainders: BTreeMap<usize, usize>,
    pub(super) learnt: Learnt,
    pub(super) matrices: Vec<Arc<Loaded>>,
    /// By need, the levels of each target that is a category.
    pub(super) outcomes: BTreeMap<usize, Vec<String>>,
}

impl Values {
    pub fn new(plan: &Plan, pieces: Vec<Piece>, context: Context<'_>) -> Result<Self> {
        let mut own = Known::default();
        own.note_declared(plan, &pieces);
        let known = if let Context::Part(known) = context { known } else { &own };
        let Frame { mut columns, starts } = Frame::new(pieces, &plan.uses())?;
        let groups = plan.groups(&mut columns, starts, known)?;
        let mut values = Self::of_columns(groups, plan.needs.iter().map(|_| None).collect(), Vec::new());
        (values.offset, values.offset_apart) = (plan.formula.offset.clone(), plan.roles.family.is_some());
        if let Some(need) = plan.order {
            let pieces = std::mem::take(&mut columns[need]);
            values.sort(plan, need, &pieces, known.collation(plan, need)).map_err(about(&plan.names[need]))?;
        }
        values.matrices = plan.roles.matrices.iter().filter_map(|listed| listed.values.clone()).collect();
        values.kept = Kept::new(plan, &mut columns)?;
        values.code_labels(plan, &columns, known, context)?;
        let labelled = plan.labelled_targets(|need| &columns[need][0]);
        // New data has the fits' outcomes spelled out in its plan.
        let is_labelled = |need: &usize| {
            !matches!(context, Context::New(_)) && (labelled.contains(need) || known.distinct(*need).is_some())
        };
        for need in plan.plain_targets().map(|(need, _)| need).filter(is_labelled) {
            let (named, levels) = known.code_outcomes(plan, need, &columns[need])?;

            values.warnings.extend(named.labels.warning(&plan.names[need]));
            values.columns[need] = Some(named.into_numbers(&values.groups));
            values.outcomes.insert(need, levels);
        }
        values.convert_numbers(plan, columns)?;
        Ok(values)
    }

    /// A table whose columns are numbers already.
    pub fn of_columns(groups: Groups, columns: Vec<Option<Numbers>>, levels: Vec<Option<Levels>>) -> Self {
        let (warnings, required, lags, compared, remainders, learnt, outcomes) = Default::default();
        let (order, offset, offset_apart) = (None, None, false);
        Self {
            warnings,
            groups,
            order,
            kept: Kept::default(),
            matrices: Vec::new(),
            absorbed: BTreeMap::new(),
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

    fn sort(&mut self, plan: &Plan, need: usize, pieces: &[ArrayRef], collation: Collation) -> Result<()> {
        let (roles, lags) = (&plan.roles, plan.lags());
        let (order, instants) =
            Order::new(pieces, collation, &mut self.groups, roles.timed || !lags.is_empty(), roles.guarded)?;
        if roles.timed && order.units.per_second.is_none() {
            refuse!(
                "a window or half-life in time needs dates or times to order by, and these are not; give a number of rows"
            );
        }
        if let Some(what) = roles.spoilt_by_ties.or((!lags.is_empty()).then_some("a lag")) {
            order.refuse_ties(&self.groups, what)?;
        }
        if instants.iter().any(|piece| piece.null_count() > 0) {
            self.required.push(Expression::Column(need));
            self.columns[need] = Some(Numbers::new(instants, &self.groups, false)?);
        }
        for lag in lags {
            self.lags.push((lag, self.columns.len()));
            self.columns.push(Some(Numbers::of_grouped(order.distances(lag, &self.groups)?)));
        }
        self.order = Some(order);
        Ok(())
    }

    /// Codes the clusters, the categories and the columns that are compared with labels.
    fn code_labels(
        &mut self,
        plan: &Plan,
        columns: &[Vec<ArrayRef>],
        known: &Known,
        context: Context<'_>,
    ) -> Result<()> {
        let variables = &plan.formula.variables;
        // Returns the column's own labels, and whether some rows have none.
        let name = |values: &mut Self, need: usize, fitted: Option<&Labels>| {
            let pieces = &columns[need];
            let mut named =
                Named::new(&known.with_distinct(plan, need, pieces)?, pieces.len(), known.collation(plan, need))?;
            match fitted {
                Some(fitted) => named.adopt(fitted)?,
                None => values.warnings.extend(named.labels.warning(&plan.names[need])),
            }
            let outcome = (named.labels.clone(), named.has_missing());
            values.columns[need] = Some(named.into_numbers(&values.groups));
            Ok::<(Labels, bool), Error>(outcome)
        };
        let effects = plan.formula.effects.iter().flatten().enumerate();
        for (index, &need) in effects {
            let fitted = match context {
                _ if self.absorbed.contains_key(&need) => continue,
                Context::New(design) => {
                    design.plan.formula.effects.iter().flatten().nth(index).map(|own| &design.values.absorbed[own])
                }
                _ => None,
            };
            let (labels, has_missing) = name(self, need, fitted).map_err(about(&plan.names[need]))?;
            self.required.extend(has_missing.then_some(Expression::Column(need)));
            self.absorbed.insert(need, labels);
        }
        let instruments = (0..variables.len()).filter(|&index| plan.formula.is_instrument(index));
        self.required.extend(instruments.map(|index| variables[index].expression.clone()));
        for &need in plan.clusters.iter().filter(|need| !plan.absorbed().contains(need)) {
            let (_, has_missing) = name(self, need, None).map_err(about(&plan.names[need]))?;
            self.required.extend(has_missing.then_some(Expression::Column(need)));
        }
        for (index, variable) in variables.iter().enumerate() {
            let fitted = if let Context::New(design) = context { Some(&design.values.levels[index]) } else { None };
            let is_coded = |&&need: &&usize| match fitted {
                Some(fitted) => fitted.as_ref().is_some_and(|levels| !levels.truth),
                None => known.distinct(need).is_some() || is_category(variable, &columns[need][0]),
            };
            let Some(&need) = variable.expression.unchanged().filter(is_coded) else {
                self.levels.push(fitted.cloned().flatten());
                continue;
            };
            let (fitted, about) = (fitted.and_then(Option::as_ref), about(&plan.names[need]));
            let (labels, has_missing) = name(self, need, fitted.map(|own| &own.labels)).map_err(&about)?;
            if has_missing || variable.expression != Expression::Column(need) {
                self.required.push(variable.expression.clone());
            }
            let levels = fitted.cloned().map_or_else(|| Levels::of(labels, variable, plan), Ok);
            self.levels.push(Some(levels.map_err(about)?));
        }
        let is_new = matches!(context, Context::New(_));
        if !is_new {
            for index in coded_truths(&plan.formula, &|index| self.levels[index].is_some(), &|need| &columns[need][0]) {
                self.levels[index] = Some(Levels::truth()?);
                self.required.push(variables[index].expression.clone());
            }
        }
        for (need, labels) in plan.compared() {
            let about = about(&plan.names[need]);
            // A column that is a category too has its codes.
            let mut coded =
                variables.iter().zip(&self.levels).filter(|(own, _)| own.expression.unchanged() == Some(&need));
            let levels = match coded.find_map(|(_, levels)| levels.clone()) {
                Some(levels) => levels,
                None => name(self, need, None).and_then(|(labels, _)| Levels::new(labels)).map_err(&about)?,
            };
            let code = |label: &str| Ok((label.to_owned(), levels.find(label, plan, !is_new)?));
            self.compared.insert(need, labels.into_iter().map(code).collect::<Result<_>>().map_err(about)?);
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
        // Alone as a term such a column would be a category, which a candidate cannot be.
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
                    example.unwrap_or_default()
                );
            }
            if let Some(values) = plan.stand_in(need) {
                self.columns[need] =
                    Some(Numbers { pieces: Box::new(Arc::clone(values)), epsilon: values.epsilon(), seal: None });
            } else if !pieces.is_empty() {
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

    /// These values of one group's first rows, as those of all its `rows`. `elsewhere` has each held
    /// column, and the order's, which is missing where the order is.
    pub fn lengthened(
        mut self,
        plan: &Plan,
        rows: usize,
        elsewhere: impl Fn(usize) -> Option<Box<dyn Gather>>,
    ) -> Self {
        for (index, column) in self.columns.iter_mut().enumerate() {
            let epsilon = column.as_ref().map_or(0.0, |column| column.epsilon);
            *column = elsewhere(index).map(|pieces| Numbers { pieces, epsilon, seal: None });
        }
        self.required.extend(plan.order.map(Expression::Column));
        let groups = Groups { offsets: [0, rows].into(), starts: vec![0, rows], ..self.groups };
        Self { groups, order: None, ..self }
    }

    fn seals(&self) -> impl ParallelIterator<Item = &Seal> {
        self.columns.par_iter().filter_map(|column| column.as_ref()?.seal.as_ref())
    }

    /// Ends the time in which the owner of a guarded table is trusted not to change it.
    pub fn seal(&self) {
        self.seals().for_each(Seal::complete);
        self.matrices.iter().flat_map(|matrix| &matrix.seal).for_each(Seal::complete);
    }

    /// Fails if reading a matrix from its temporary file has.
    pub fn check_matrices(&self) -> Result<()> {
        self.matrices.iter().try_for_each(|matrix| matrix.check())
    }

    /// Refuses to go on if a guarded table has changed since then, in these groups or else in any.
    pub fn verify(&self, groups: Option<&[usize]>) -> Result<()> {
        let few = groups.filter(|groups| groups.len() * 64 < self.groups.len());
        let rows =
            |groups: &'_ [usize]| groups.iter().flat_map(|&group| self.groups.rows_of(group)).collect::<Vec<_>>();
        let rows = few.map(rows);
        let holds = |seal: &Seal| match &rows {
            Some(rows) => seal.holds_at(self.groups.arranged_places(rows.iter().copied())),
            None => seal.holds(),
        };
        if !self.seals().all(holds) || !self.matrices.iter().flat_map(|matrix| &matrix.seal).all(Seal::holds) {
            refuse!("the data has changed since it was fitted, and this needs its rows; fit it again, or fit a copy");
        }
        Ok(())
    }
}

/// Says which column a refusal is about.
pub(crate) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |why| why.about(format_args!("column {}", quote(name)))
}
