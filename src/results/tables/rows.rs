//! The table `rows`: fitted values and residuals, in the order of the input.

use std::ops::Range;

use arrow_array::UInt32Array;

use super::{CHUNK_CELLS, Chunk, Chunks, Consumer, builder::TableBuilder};
use crate::{
    base::error::Result,
    data::{
        design::{Design, Order, Plan, Values},
        groups::Groups,
    },
    numeric::{batch::Source, moments::Moments},
};

/// A fit's values on rows near its data, free of the cancellation between the intercept and a
/// large term such as a timestamp.
pub(crate) struct Line {
    /// The fitted value where each term equals its shift.
    level: f64,
    /// Each term's slope and shift.
    terms: Vec<(f64, f64)>,
    /// The target's shift, which `level` leaves out.
    shift: f64,
}

impl Line {
    /// `column` is the fit's target among the moments' columns. A term without an estimate counts as zero.
    pub fn new(estimates: &[f64], moments: &Moments, column: usize) -> Self {
        let slopes =
            estimates[estimates.len() - moments.terms..].iter().map(|&slope| if slope.is_nan() { 0.0 } else { slope });
        let target = &moments.columns[column];
        if estimates.len() == moments.terms {
            return Self { level: 0.0, terms: slopes.map(|slope| (slope, 0.0)).collect(), shift: 0.0 };
        }
        // With an intercept, the fit passes through the means.
        let level =
            target.offset - slopes.clone().zip(&moments.columns).map(|(slope, term)| slope * term.offset).sum::<f64>();
        Self {
            level,
            terms: slopes.zip(&moments.columns).map(|(slope, term)| (slope, term.shift)).collect(),
            shift: target.shift,
        }
    }

    /// The fitted value and the residual of a row; NaN where they are not finite.
    #[inline]
    fn apply(&self, term: impl Fn(usize) -> f64, target: f64) -> [f64; 2] {
        let above = self
            .terms
            .iter()
            .enumerate()
            .fold(self.level, |sum, (index, (slope, shift))| sum + slope * (term(index) - shift));
        [self.shift + above, (target - self.shift) - above]
            .map(|value| if value.is_finite() { value } else { f64::NAN })
    }
}

/// A few rows' terms under one layout, and their targets.
#[derive(Default)]
pub(crate) struct Loaded {
    pub layout: usize,
    pub rows: Range<usize>,
    terms: Vec<f64>,
    targets: Vec<f64>,
    /// Whether the layout has seen each of the row's levels.
    known: Vec<bool>,
}

impl Loaded {
    /// `plan` and `values` are the design's own, or those of new data.
    pub fn load(&mut self, design: &Design, plan: &Plan, values: &Values, layout: usize, rows: Range<usize>) {
        let (formula, length) = (&plan.formula, rows.len());
        let terms = design.terms(values, formula, layout);
        self.terms.resize(terms.width() * length, 0.0);
        terms.read(0..terms.width(), rows.clone(), &mut self.terms);
        self.targets.resize(formula.targets.len() * length, 0.0);
        self.known = vec![true; length];
        for (variable, seen) in
            formula.variables.iter().zip(&design.coding.layouts[layout].seen).filter(|(_, seen)| !seen.is_empty())
        {
            let codes = &mut self.targets[..length];
            values.read(&variable.expression, rows.clone(), codes);
            self.known
                .iter_mut()
                .zip(codes)
                .for_each(|(known, code)| *known &= !code.is_nan() && seen.binary_search(&(*code as u32)).is_ok());
        }
        for (target, out) in formula.targets.iter().zip(self.targets.chunks_exact_mut(length)) {
            values.read(&target.expression, rows.clone(), out);
        }
        (self.layout, self.rows) = (layout, rows);
    }

    #[inline]
    pub fn term(&self, term: usize, row: usize) -> f64 {
        self.terms[term * self.rows.len() + row - self.rows.start]
    }

    /// A loaded row's fitted value and residual.
    #[inline]
    pub fn apply(&self, line: &Line, row: usize, target: usize) -> [f64; 2] {
        match self.known[row - self.rows.start] {
            true => {
                line.apply(|term| self.term(term, row), self.targets[target * self.rows.len() + row - self.rows.start])
            }
            false => [f64::NAN; 2],
        }
    }
}

/// Fitted values and residuals, with the way back to the input's order.
pub(crate) struct RowValues<'a> {
    plan: &'a Plan,
    groups: &'a Groups,
    /// For windows, the order column and its name.
    pub(crate) order: Option<(&'a str, &'a Order)>,
    /// By grouped row, then target.
    values: Vec<[f64; 2]>,
    /// For each input row: its grouped row and its group.
    places: Vec<(u32, u32)>,
}

impl<'a> RowValues<'a> {
    pub(crate) fn new(plan: &'a Plan, groups: &'a Groups, values: Vec<[f64; 2]>) -> Self {
        let mut places = vec![(0, 0); groups.rows()];
        let owners =
            (0..groups.len()).flat_map(|group| groups.rows_of(group).map(move |row| (row as u32, group as u32)));
        for ((piece, row), owner) in groups.places(0..groups.rows()).zip(owners) {
            places[groups.starts[piece] + row] = owner;
        }
        Self { plan, groups, order: None, values, places }
    }

    /// Takes the fitted values of `other`, which has the same rows, where this has none.
    pub fn fill_from(&mut self, other: &Self) {
        self.values
            .iter_mut()
            .zip(&other.values)
            .filter(|(own, _)| own[0].is_nan())
            .for_each(|(own, other)| *own = *other);
    }

    fn targets(&self) -> usize {
        self.plan.formula.targets.len()
    }

    /// The fitted value and residual of a grouped row.
    pub fn get(&self, row: usize, target: usize) -> [f64; 2] {
        self.values[row * self.targets() + target]
    }

    /// Hands the table to `consume`. `number` gives each input row's place in the whole input, from zero.
    pub fn emit(&self, number: &(dyn Fn(usize) -> usize + Sync), consume: Consumer<'_>) -> Result<()> {
        let mut rows: Vec<u32> = (0..self.places.len() as u32).collect();
        rows.sort_by_key(|&row| number(row as usize));
        consume(Chunks::new(&[][..], rows.chunks((CHUNK_CELLS / (6 * self.targets())).max(1)), &|rows| {
            self.chunk(rows, number)
        })?)
    }

    fn chunk(&self, rows: &[u32], number: &dyn Fn(usize) -> usize) -> Result<Chunk> {
        let cells = || rows.iter().flat_map(|&row| (0..self.targets()).map(move |target| (row as usize, target)));
        let value =
            |which: usize| cells().map(|(row, target)| self.get(self.places[row].0 as usize, target)[which]).collect();
        let labels: Vec<&str> = self.plan.formula.targets.iter().map(|target| target.label.as_str()).collect();
        let mut frame = TableBuilder::default();
        frame.keys(
            self.plan,
            self.groups,
            &UInt32Array::from_iter_values(cells().map(|(row, _)| self.places[row].1)),
        )?;
        if let Some((name, order)) = self.order {
            frame.key(name, order.typed(self.groups, cells().map(|(row, _)| self.places[row].0 as usize))?);
        }
        frame.words("target", &labels, cells().map(|(_, target)| target));
        frame.counts("row", cells().map(|(row, _)| Some(number(row) + 1)));
        frame.floats("fitted", value(0));
        frame.floats("residual", value(1));
        Ok(Chunk { batch: frame.finish()?, ranks: cells().map(|(row, _)| number(row)).collect() })
    }
}
