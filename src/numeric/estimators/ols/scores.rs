//! A solved fit on its rows: residuals, the design in an orthonormal basis, and leverage.
//!
//! Each column is taken from its centre first, so nothing cancels between the intercept and a large
//! term such as a timestamp.

use std::ops::Range;

use crate::{
    base::vectors::vectorised,
    numeric::{
        batch::{Batch, Reader, Source},
        inference::sandwich::Scores,
        moments::ColumnMoments,
    },
};

/// A design on some rows.
pub(crate) struct Terms<'a, Values> {
    /// Each term's centre: its `shift`, then its `offset`, is subtracted.
    pub centres: &'a [ColumnMoments],
    /// Gives a term's values, from the first of the rows on.
    pub values: Values,
}

impl<'v, Values: Fn(usize) -> &'v [f64]> Terms<'_, Values> {
    /// Writes what `slopes` leave of a target with this centre. A row with a missing value gets none.
    #[inline(always)]
    pub fn residuals(&self, slopes: &[f64], target: &[f64], centre: &ColumnMoments, out: &mut [f64]) {
        out.fill(0.0);
        add_centred(out, 1.0, target, centre);
        self.add(-1.0, slopes, out);
    }

    /// Adds `sign` times a combination of the first terms.
    #[inline(always)]
    pub fn add(&self, sign: f64, factors: &[f64], out: &mut [f64]) {
        for (term, (factor, centre)) in factors.iter().zip(self.centres).enumerate() {
            add_centred(out, sign * factor, (self.values)(term), centre);
        }
    }
}

#[inline(always)]
fn add_centred(sum: &mut [f64], factor: f64, values: &[f64], centre: &ColumnMoments) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * (value - centre.shift - centre.offset);
    }
}

/// U, which turns the centred terms into orthonormal columns: square, upper triangular, and by column.
#[derive(Clone, Copy)]
pub(super) struct Whitener<'a> {
    pub inverse: &'a [f64],
    pub terms: usize,
}

impl<'a> Whitener<'a> {
    /// As far as the diagonal.
    #[inline(always)]
    pub fn column(self, term: usize) -> &'a [f64] {
        &self.inverse[term * self.terms..][..=term]
    }
}

/// One fit, as far as its rows need it.
pub(super) struct Scorer<'a> {
    /// Of the terms, then of the target.
    pub centres: Vec<ColumnMoments>,
    /// The terms that have an estimate of their own.
    pub kept: Vec<usize>,
    /// The value of the basis's constant column, if the design has a level.
    pub constant: Option<f64>,
    pub whitener: Whitener<'a>,
    pub slopes: &'a [f64],
}

impl Scorer<'_> {
    /// The basis and the residuals on all of `rows`, usable or not, of the one target that `reader` holds.
    /// [`Scores::find_leverages`] then gives the leverage.
    #[inline(always)]
    pub fn score(&self, reader: &Reader<'_>, rows: Range<usize>, scores: &mut Scores) {
        let (length, first) = (rows.len(), usize::from(self.constant.is_some()));
        let Scores { basis, residuals, one_minus_leverages: roots, .. } = scores;
        let terms = Terms { centres: &self.centres, values: |term| reader.term(term, rows.start) };
        residuals.resize(length, 0.0);
        let target = reader.target(reader.targets().start, rows.start);
        terms.residuals(self.slopes, target, &self.centres[self.slopes.len()], residuals);
        basis.clear();
        basis.resize(first * length, self.constant.unwrap_or_default());
        basis.resize((first + self.kept.len()) * length, 0.0);
        for (column, &term) in basis[first * length..].chunks_exact_mut(length).zip(&self.kept) {
            terms.add(1.0, self.whitener.column(term), column);
        }
        if let Some(weights) = reader.weights(rows.start) {
            roots.clear();
            roots.extend(weights[..length].iter().map(|weight| weight.sqrt()));
            for column in basis.chunks_exact_mut(length).chain([&mut residuals[..]]) {
                column.iter_mut().zip(&*roots).for_each(|(value, root)| *value *= root);
            }
        }
    }
}

/// Columns that are made from a batch's on demand, for a second Gram matrix.
pub(super) struct Derived<'a> {
    pub batch: &'a Batch<'a>,
    pub centres: &'a [ColumnMoments],
    pub made: Made<'a>,
}

pub(super) enum Made<'a> {
    Whitened(Whitener<'a>),
    /// For each column: a target of the batch, in rising order, its centre and its slopes.
    Residuals(Vec<(usize, ColumnMoments, &'a [f64])>),
}

impl Source for Derived<'_> {
    fn width(&self) -> usize {
        match &self.made {
            Made::Whitened(whitener) => whitener.terms,
            Made::Residuals(fits) => fits.len(),
        }
    }

    fn rows(&self, _: usize) -> usize {
        self.batch.rows()
    }

    fn read(&self, columns: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        let selected = match &self.made {
            Made::Residuals(fits) if !columns.is_empty() => fits[columns.start].0..fits[columns.end - 1].0 + 1,
            _ => 0..0,
        };
        let mut reader = Reader::new(self.batch, selected);
        reader.load(rows.clone());
        let terms = Terms { centres: self.centres, values: |term| reader.term(term, rows.start) };
        vectorised(
            #[inline(always)]
            || {
                for (j, out) in columns.zip(out.chunks_exact_mut(rows.len())) {
                    match &self.made {
                        Made::Whitened(whitener) => {
                            out.fill(0.0);
                            terms.add(1.0, whitener.column(j), out);
                        }
                        Made::Residuals(fits) => {
                            let (target, centre, slopes) = &fits[j];
                            terms.residuals(slopes, reader.target(*target, rows.start), centre, out);
                        }
                    }
                }
            },
        );
    }
}
