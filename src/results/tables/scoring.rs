//! Fitted values of rows, or why they have none.

use std::ops::Range;

use super::line::Line;
use crate::{
    data::design::{Design, Plan, Values},
    numeric::batch::Source,
};

/// Whether a row has a fitted value, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowStatus {
    Ok,
    UnseenGroup,
    UnseenLevel,
    MissingTerm,
    NoFit,
    /// The row breaks a dependence that made a term collinear.
    NotEstimable,
}

impl RowStatus {
    /// By discriminant.
    pub const NAMES: [&str; 6] = ["ok", "unseen_group", "unseen_level", "missing_term", "no_fit", "not_estimable"];
}

/// One row under one fit. There is one for each row and target, so it has no padding.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Score {
    pub fitted: f64,
    pub residual: f64,
    pub status: RowStatus,
}

impl From<RowStatus> for Score {
    fn from(status: RowStatus) -> Self {
        Self { fitted: f64::NAN, residual: f64::NAN, status }
    }
}

/// A few rows' terms under one layout, and their targets.
#[derive(Default)]
pub(crate) struct Nearby {
    pub layout: usize,
    pub rows: Range<usize>,
    terms: Vec<f64>,
    targets: Vec<f64>,
    /// For each row: whether all its variables have values, and whether the layout has seen its levels.
    complete: Vec<bool>,
    seen: Vec<bool>,
    /// Whether the rows are those that were fitted.
    own: bool,
    rises: Vec<f64>,
}

impl Nearby {
    /// `plan` and `values` are the design's own, or those of new data.
    pub fn load(&mut self, design: &Design, plan: &Plan, values: &Values, layout: usize, rows: Range<usize>) {
        let (formula, length) = (&plan.formula, rows.len());
        let terms = design.terms(values, formula, layout);
        self.terms.resize(terms.width() * length, 0.0);
        terms.read(0..terms.width(), rows.clone(), &mut self.terms);
        self.targets.resize(formula.targets.len() * length, 0.0);
        for flags in [&mut self.complete, &mut self.seen] {
            flags.clear();
            flags.resize(length, true);
        }
        for ((variable, levels), seen) in
            formula.variables.iter().zip(&values.levels).zip(&design.coding.layouts[layout].seen)
        {
            if levels.is_some() {
                let codes = &mut self.targets[..length];
                values.read(&variable.expression, rows.clone(), codes);
                for ((complete, known), code) in self.complete.iter_mut().zip(&mut self.seen).zip(codes) {
                    *complete &= !code.is_nan();
                    *known &= code.is_nan() || seen.binary_search(&(*code as u32)).is_ok();
                }
            }
        }
        for (target, out) in formula.targets.iter().zip(self.targets.chunks_exact_mut(length)) {
            values.read(&target.expression, rows.clone(), out);
        }
        (self.layout, self.rows, self.own) =
            (layout, rows, std::ptr::eq(values, &design.values) && !plan.roles.windowed);
    }

    #[inline]
    pub fn term(&self, term: usize, row: usize) -> f64 {
        self.terms[term * self.rows.len() + row - self.rows.start]
    }

    /// Some loaded rows under a fit, if there is one.
    #[inline]
    pub fn scores(&mut self, line: Option<&Line>, rows: Range<usize>, target: usize) -> impl Iterator<Item = Score> {
        let (first, length) = (rows.start - self.rows.start, self.rows.len());
        self.rises.resize(rows.len(), 0.0);
        line.inspect(|line| line.rise(|term| &self.terms[term * length + first..], &mut self.rises));
        let this = &*self;
        rows.zip(&this.rises).map(move |(row, &rise)| this.judge(line, rise, row, target))
    }

    pub fn score(&mut self, line: Option<&Line>, row: usize, target: usize) -> Score {
        self.scores(line, row..row + 1, target).next().expect("there is one row")
    }

    #[inline]
    fn judge(&self, line: Option<&Line>, rise: f64, row: usize, target: usize) -> Score {
        let (at, term) = (row - self.rows.start, |term| self.term(term, row));
        let Some(line) = line else {
            let finite = self.terms.iter().skip(at).step_by(self.rows.len()).all(|value| value.is_finite());
            return if self.complete[at] && finite { RowStatus::NoFit } else { RowStatus::MissingTerm }.into();
        };
        let [fitted, residual] = line.apply(rise, self.targets[target * self.rows.len() + at]);
        match () {
            _ if !self.seen[at] => RowStatus::UnseenLevel.into(),
            _ if !self.complete[at] || fitted.is_nan() => RowStatus::MissingTerm.into(),
            // The rows that were fitted keep their own dependences.
            _ if !line.can_estimate(term).unwrap_or(self.own && !residual.is_nan()) => RowStatus::NotEstimable.into(),
            _ => Score { fitted, residual, status: RowStatus::Ok },
        }
    }
}
