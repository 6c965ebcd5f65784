//! `scale`, `poly` and `ns`: the transforms that are fixed by a group's rows.
//!
//! Each estimates a few parameters from the rows where its argument is finite, and computes its columns from those
//! alone, so new data needs only the parameters. All work on the distance from an origin near the rows, which keeps the
//! digits of a timestamp. If the rows have too few distinct values for a column, it is zero on them, and the fit is
//! `collinear`.

mod poly;
mod quantiles;
mod sample;
mod scale;
mod spline;

use std::{
    ops::Range,
    sync::{PoisonError, RwLock, RwLockReadGuard},
};

use rayon::prelude::*;
use sample::GroupValues;

use super::{Plan, Values};
use crate::{
    base::{error::Result, progress::Progress},
    data::formula::{Expansion, Expression},
};

const SEGMENT_ROWS: usize = 512;

/// The parameters of each group in turn. The first parameter of each basis is its origin.
#[derive(Default)]
pub(super) struct BasisParameters(RwLock<Vec<f64>>);

impl Values {
    /// Estimates each group's parameters from its rows.
    pub(super) fn learn(&self, plan: &Plan, progress: &Progress) -> Result<()> {
        let width = plan.learnt_width;
        let mut table = vec![0.0; width * self.groups.len()];
        if table.is_empty() {
            return Ok(());
        }
        let lessons = plan.expressions().flat_map(Expression::parts).filter_map(|part| match part {
            Expression::Basis(basis, at, inner) if basis.parameters() > 0 => Some((*basis, *at, &**inner)),
            _ => None,
        });
        for (basis, at, inner) in lessons {
            if inner.parts().any(|part| matches!(part, Expression::Basis(..))) {
                self.set_learnt(table.clone());
            }
            let learn = |held: &mut Vec<f64>, (group, parameters): (usize, &mut [f64])| {
                if let Some(sample) = GroupValues::new(self, inner, self.groups.rows_of(group), held, progress) {
                    parameters[at] = sample.origin;
                    let parameters = &mut parameters[at + 1..at + basis.parameters()];
                    match basis {
                        Expansion::Scale { centre, scale } => scale::learn(&sample, centre, scale, parameters),
                        Expansion::Poly(_) => poly::learn(&sample, parameters),
                        Expansion::Spline(_) => spline::learn(&sample, parameters),
                        Expansion::Powers(_) => {}
                    }
                }
            };
            table.par_chunks_mut(width).enumerate().for_each_init(Vec::new, learn);
            progress.proceed()?;
        }
        self.set_learnt(table);
        Ok(())
    }

    /// The parameters, and how many each group has.
    fn parameters(&self) -> (RwLockReadGuard<'_, Vec<f64>>, usize) {
        let table = self.learnt.0.read().unwrap_or_else(PoisonError::into_inner);
        let width = table.len() / self.groups.len().max(1);
        (table, width)
    }

    /// The parameters of some groups, concatenated. `None` stands for a group that this table lacks.
    pub fn learnt(&self, groups: impl Iterator<Item = Option<usize>>) -> Vec<f64> {
        let (table, width) = self.parameters();
        let table = &table;
        groups
            .flat_map(|group| (0..width).map(move |at| group.map_or(f64::NAN, |group| table[group * width + at])))
            .collect()
    }

    /// Sets each group's parameters to those that [`Self::learnt`] returned for another table.
    pub fn set_learnt(&self, table: Vec<f64>) {
        *self.learnt.0.write().unwrap_or_else(PoisonError::into_inner) = table;
    }

    /// The rounding errors of an expression's values, if it is a column of times.
    fn remainders(&self, expression: &Expression<usize>, rows: Range<usize>) -> Option<Vec<f64>> {
        let Expression::Column(need) = expression else { return None };
        Some(self.collect(&Expression::Column(*self.remainders.get(need)?), rows))
    }

    /// Writes as many of a basis's columns as `out` has room for.
    pub(super) fn read_basis(
        &self,
        basis: Expansion,
        at: usize,
        inner: &Expression<usize>,
        rows: Range<usize>,
        out: &mut [f64],
    ) {
        let mut values =
            self.borrow(inner, rows.clone()).map_or_else(|| self.collect(inner, rows.clone()), <[f64]>::to_vec);
        if let Expansion::Powers(_) = basis {
            for (out, power) in out.chunks_exact_mut(rows.len()).zip(1..) {
                out.iter_mut().zip(&values).for_each(|(out, value)| *out = value.powi(power));
            }
            return;
        }
        let (remainders, (table, width)) = (self.remainders(inner, rows.clone()), self.parameters());
        let (offsets, mut scratch) = (&self.groups.offsets, (Vec::new(), spline::Pieces::default()));
        for group in
            (self.groups.group_of(rows.start)..self.groups.len()).take_while(|&group| offsets[group] < rows.end)
        {
            let own = offsets[group].max(rows.start) - rows.start..offsets[group + 1].min(rows.end) - rows.start;
            let (parameters, values) = (&table[group * width + at..][..basis.parameters()], &mut values[own.clone()]);
            measure_from(parameters[0], values, remainders.as_ref().map(|all| &all[own.clone()]));
            if let Expansion::Spline(_) = basis {
                scratch.1.make(&parameters[1..]);
            }
            // Work on a few rows at a time, so that the intermediate values stay in the L1 cache.
            for (start, values) in own.step_by(SEGMENT_ROWS).zip(values.chunks(SEGMENT_ROWS)) {
                let mut out = Out { cells: &mut out[start..], stride: rows.len(), rows: values.len() };
                match basis {
                    Expansion::Scale { .. } => scale::write(&parameters[1..], values, out.column(0)),
                    Expansion::Poly(_) => poly::write(&parameters[1..], values, &mut out, &mut scratch.0),
                    Expansion::Spline(_) => scratch.1.write(&parameters[1..], values, &mut out),
                    Expansion::Powers(_) => {}
                }
            }
        }
    }
}

/// Turns values into their distances from `origin`.
fn measure_from(origin: f64, values: &mut [f64], remainders: Option<&[f64]>) {
    if origin != 0.0 {
        values.iter_mut().for_each(|value| *value -= origin);
    }
    values.iter_mut().zip(remainders.unwrap_or_default()).for_each(|(value, remainder)| *value += remainder);
}

/// Returns zero if |`value`| is within `tolerance`, and otherwise `value`.
fn zero_if_within(value: f64, tolerance: f64) -> f64 {
    if value.abs() <= tolerance { 0.0 } else { value }
}

/// The output for some columns over one group's rows.
struct Out<'a> {
    cells: &'a mut [f64],
    stride: usize,
    rows: usize,
}

impl Out<'_> {
    fn width(&self) -> usize {
        self.cells.len().div_ceil(self.stride)
    }

    #[inline(always)]
    fn column(&mut self, index: usize) -> &mut [f64] {
        &mut self.cells[index * self.stride..][..self.rows]
    }
}
