//! A table's rows by group, with each variable of the formula as numbers.

use std::ops::Range;

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use rayon::prelude::*;

use super::{
    Known,
    levels::{Levels, Named},
    numbers::Numbers,
    order::Order,
    plan::{Plan, Roles},
    seal::Seal,
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        text::quote,
    },
    data::{
        formula::{Expression, Variable},
        groups::Groups,
        input::{Frame, Piece, value_type},
        labels::{Collation, display},
    },
    numeric::batch::TEXT_EPSILON,
};

/// What is known of a table's labels from outside it.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    Alone,
    /// It is part of a larger table.
    Part(&'a Known),
    /// It is new data for fits that know these levels, by variable.
    New(&'a [Option<Levels>]),
}

pub(crate) struct Values {
    /// What the owner should hear about the labels of categories and clusters.
    pub warnings: Vec<String>,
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
    pub fn new(plan: &Plan, pieces: Vec<Piece>, context: Context<'_>) -> Result<Self> {
        let mut own = Known::default();
        own.note_declared(plan, &pieces);
        let known = if let Context::Part(known) = context { known } else { &own };
        let mut frame = Frame::new(pieces, &plan.uses())?;
        let groups = plan.groups(&mut frame.columns, frame.starts, known)?;
        let mut values = Self::of_columns(groups, plan.needs.iter().map(|_| None).collect(), Vec::new());
        if let Some(need) = plan.order {
            let pieces = std::mem::take(&mut frame.columns[need]);
            values.sort(&pieces, known.collation(plan, need), &plan.roles).map_err(about(&plan.names[need]))?;
        }

        let mut name = |need: usize, fitted: Option<&Levels>| {
            let pieces = &frame.columns[need];
            let mut named =
                Named::new(&known.with_distinct(plan, need, pieces)?, pieces.len(), known.collation(plan, need))?;
            let labels = named.labels.clone();
            match fitted {
                Some(fitted) => named.adopt(fitted)?,
                None => values.warnings.extend(labels.warning(&plan.names[need])),
            }
            values.required.extend(named.has_missing().then_some(need));
            values.columns[need] = Some(named.into_numbers(&values.groups));
            Ok::<_, Error>(labels)
        };
        for &need in &plan.clusters {
            name(need, None).map_err(about(&plan.names[need]))?;
        }
        let mut levels = Vec::new();
        for (index, variable) in plan.formula.variables.iter().enumerate() {
            let Expression::Column(need) = variable.expression else {
                levels.push(None);
                continue;
            };
            let found = match context {
                Context::New(levels) => {
                    levels[index].as_ref().map(|fitted| name(need, Some(fitted)).map(|_| fitted.clone()))
                }
                _ => (known.distinct(need).is_some() || is_category(variable, &frame.columns[need][0]))
                    .then(|| with_baseline(Levels::new(name(need, None)?)?, variable, plan)),
            };
            levels.push(found.transpose().map_err(about(&plan.names[need]))?);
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
                values.columns[need] =
                    Some(Numbers::new(pieces, &values.groups, plan.roles.guarded).map_err(about(name))?);
            }
        }
        Ok(Self { levels, ..values })
    }

    /// A table whose columns are numbers already.
    pub fn of_columns(groups: Groups, columns: Vec<Option<Numbers>>, levels: Vec<Option<Levels>>) -> Self {
        Self { warnings: Vec::new(), groups, order: None, columns, levels, required: Vec::new() }
    }

    fn sort(&mut self, pieces: &[ArrayRef], collation: Collation, roles: &Roles) -> Result<()> {
        let (order, instants) = Order::new(pieces, collation, &mut self.groups, roles)?;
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
            self.columns.push(Some(Numbers::new(instants, &self.groups, false)?));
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

    fn seals(&self) -> impl ParallelIterator<Item = &Seal> {
        self.columns.par_iter().filter_map(|column| column.as_ref()?.seal.as_ref())
    }

    /// Ends the time in which the owner of a guarded table is trusted not to change it.
    pub fn seal(&self) {
        self.seals().for_each(Seal::complete);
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
        if !self.seals().all(holds) {
            refuse!("the data has changed since it was fitted, and this needs its rows; fit it again, or fit a copy");
        }
        Ok(())
    }

    /// The coarsest rounding among an expression's columns.
    pub fn epsilon(&self, expression: &Expression<usize>) -> f64 {
        expression.columns().into_iter().map(|&need| self.column(need).epsilon).fold(TEXT_EPSILON, f64::max)
    }
}

/// Finds the baseline that the formula asks for, and refuses any level that is named but is not there.
fn with_baseline(levels: Levels, variable: &Variable, plan: &Plan) -> Result<Levels> {
    let find = |wanted: &String| levels.find(wanted, plan.learning.conventions());
    if !plan.roles.partial {
        plan.named_levels(variable).iter().try_for_each(|wanted| find(wanted).map(drop))?;
    }
    let baseline = variable.category.iter().flatten().find_map(|wanted| find(wanted).ok());
    Ok(Levels { baseline, ..levels })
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
