//! A table's rows by group, with each variable of the formula as numbers.

use std::ops::Range;

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;

use super::{
    labels::{Labels, Levels},
    numbers::Numbers,
    order::Order,
    plan::{Plan, Roles},
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{
        formula::{Expression, Variable},
        groups::Groups,
        input::{Frame, value_type},
        labels::display,
    },
    numeric::batch::TEXT_EPSILON,
};

/// What is known of a table's categories from outside it.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    Alone,
    /// It is part of a larger table, whose distinct values are given by need.
    Part(&'a [Option<ArrayRef>]),
    /// It is new data for fits that know these levels, by variable.
    New(&'a [Option<Levels>]),
}

pub(crate) struct Values {
    pub groups: Groups,
    pub order: Option<Order>,
    /// By need; keys have none.
    columns: Vec<Option<Numbers>>,
    /// For each variable, if it is a category.
    pub levels: Vec<Option<Levels>>,
    /// Columns that miss some rows, which must be left out though no term may show it.
    required: Vec<usize>,
}

impl Values {
    pub fn new(plan: &Plan, mut frame: Frame, context: Context<'_>) -> Result<Self> {
        let typed_order = plan.order.map(|(_, typed)| frame.columns[typed].clone());
        let groups = plan.groups(&mut frame.columns, frame.starts)?;
        let mut values = Self::of_columns(groups, plan.needs.iter().map(|_| None).collect(), Vec::new());
        if let (Some((need, _)), Some(typed)) = (plan.order, typed_order) {
            values.sort(&frame.columns[need], typed, &plan.roles).map_err(about(&plan.names[need]))?;
        }

        let elsewhere =
            |need: usize| if let Context::Part(distinct) = context { distinct[need].as_ref() } else { None };
        let mut label = |need: usize, known: Option<&Levels>, baseline: Option<&String>| {
            let mut labels =
                Labels::new(&frame.columns[need], elsewhere(need), plan.untyped[need].then_some(plan.roles.dates))?;
            known.inspect(|known| labels.adopt(known));
            let levels = labels
                .levels(baseline)
                .or_else(|error| if plan.roles.partial { labels.levels(None) } else { Err(error) })?;
            values.required.extend(labels.has_missing().then_some(need));
            values.columns[need] = Some(labels.into_numbers(&values.groups));
            Ok::<_, Error>(levels)
        };
        for &need in &plan.clusters {
            label(need, None, None).map_err(about(&plan.names[need]))?;
        }
        let mut levels = Vec::new();
        for (index, variable) in plan.formula.variables.iter().enumerate() {
            let known = if let Context::New(levels) = context { Some(levels[index].as_ref()) } else { None };
            levels.push(match variable.expression {
                Expression::Column(need)
                    if known.map_or(
                        elsewhere(need).is_some() || is_category(variable, &frame.columns[need][0]),
                        |known| known.is_some(),
                    ) =>
                {
                    let baseline = variable.category.as_ref().and_then(Option::as_ref);
                    Some(label(need, known.flatten(), baseline).map_err(about(&plan.names[need]))?)
                }
                _ => None,
            });
        }

        let variables = plan.formula.variables.iter().zip(&levels).filter(|(_, levels)| levels.is_none());
        let numeric = variables.map(|(variable, _)| variable).chain(&plan.formula.targets);
        for &need in numeric.flat_map(|variable| variable.expression.columns()).chain(&plan.weights) {
            let (name, pieces) = (&plan.names[need], std::mem::take(&mut frame.columns[need]));
            if pieces.first().is_some_and(|piece| is_text(piece) || values.columns[need].is_some()) {
                let example =
                    pieces.iter().find_map(|piece| Some(quote(display(piece).ok()?.iter().flatten().next()?)));
                refuse!(
                    "column {} must hold numbers here, but holds categories such as {}",
                    quote(name),
                    example.unwrap_or_default()
                );
            }
            if !pieces.is_empty() {
                values.columns[need] = Some(Numbers::new(pieces, &values.groups).map_err(about(name))?);
            }
        }
        Ok(Self { levels, ..values })
    }

    /// A table whose columns are numbers already.
    pub fn of_columns(groups: Groups, columns: Vec<Option<Numbers>>, levels: Vec<Option<Levels>>) -> Self {
        Self { groups, order: None, columns, levels, required: Vec::new() }
    }

    fn sort(&mut self, pieces: &[ArrayRef], typed: Vec<ArrayRef>, roles: &Roles) -> Result<()> {
        let (order, instants) = Order::new(pieces, typed, &mut self.groups, roles.dates)?;
        if roles.timed && order.per_second.is_none() {
            refuse!(
                "a window or half-life in time needs dates or times to order by, and these are not; give a number of rows"
            );
        }
        if let Some(what) = roles.spoilt_by_ties {
            order.refuse_ties(&self.groups, what)?;
        }
        if instants.iter().any(|piece| piece.null_count() > 0) {
            self.required.push(self.columns.len());
            self.columns.push(Some(Numbers::new(instants, &self.groups)?));
        }
        self.order = Some(order);
        Ok(())
    }

    fn column(&self, need: usize) -> &Numbers {
        self.columns[need].as_ref().expect("every column of an expression was converted")
    }

    /// Writes an expression's values on some grouped rows to `out`.
    pub fn read(&self, expression: &Expression<usize>, rows: Range<usize>, out: &mut [f64]) {
        expression.evaluate(out, &|&need, out| self.column(need).read(&self.groups, rows.clone(), out));
    }

    /// Like [`Self::read`] for targets, which are also missing where a required column is.
    pub fn read_targets(&self, targets: &[Variable], rows: Range<usize>, out: &mut [f64]) {
        let mut blanks = vec![0.0; if self.required.is_empty() { 0 } else { rows.len() }];
        for &need in &self.required {
            let values = &mut out[..rows.len()];
            self.column(need).read(&self.groups, rows.clone(), values);
            blanks.iter_mut().zip(values).for_each(|(blank, value)| *blank += *value * 0.0);
        }
        for (target, out) in targets.iter().zip(out.chunks_exact_mut(rows.len())) {
            self.read(&target.expression, rows.clone(), out);
            out.iter_mut().zip(&blanks).for_each(|(value, blank)| *value += blank);
        }
    }

    /// An expression's values without a copy, if it is a plain column that allows that.
    pub fn borrow(&self, expression: &Expression<usize>, rows: Range<usize>) -> Option<&[f64]> {
        let &Expression::Column(need) = expression else { return None };
        self.column(need).borrow(&self.groups, rows)
    }

    pub fn borrow_target(&self, target: &Variable, rows: Range<usize>) -> Option<&[f64]> {
        self.borrow(&target.expression, rows).filter(|_| self.required.is_empty())
    }

    /// The coarsest rounding among an expression's columns.
    pub fn epsilon(&self, expression: &Expression<usize>) -> f64 {
        expression.columns().into_iter().map(|&need| self.column(need).epsilon).fold(TEXT_EPSILON, f64::max)
    }
}

pub(crate) fn about(name: &str) -> impl Fn(Error) -> Error {
    move |why| Error::Input(format!("column {}: {why}", quote(name)))
}

fn is_text(piece: &ArrayRef) -> bool {
    use DataType::{Binary, BinaryView, FixedSizeBinary, LargeBinary};
    let data_type = value_type(piece.data_type());
    data_type.is_string() || matches!(data_type, Binary | LargeBinary | BinaryView | FixedSizeBinary(_))
}

/// Whether a plain variable with such values is a category: text is, and so is what the formula or
/// the data's owner declares one, such as a pandas categorical.
pub(super) fn is_category(variable: &Variable, piece: &ArrayRef) -> bool {
    variable.category.is_some() || is_text(piece) || matches!(piece.data_type(), DataType::Dictionary(..))
}
