//! Fixed effects in a least-squares scan. They are absorbed from each covariate, target and candidate once, and by the
//! theorem of Frisch, Waugh and Lovell the usual scan of those residuals gives the slopes of the model with dummies.
//!
//! Absorbing leaves an error that lies in the span of the dummies. The exact residuals are orthogonal to that, so it
//! moves their products only to second order, and the pairs' error bounds hold as they are.

use super::rows::{ColumnNorms, ScanRows};
use crate::{
    base::progress::Progress,
    numeric::{
        batch::{Batch, Part, Sample},
        projection::{AbsorbedColumn, Effect, Projection, RowWeights, Uninformative, effects_of, rank},
    },
};

/// The effects on the rows of one missingness pattern.
pub(super) struct ScanEffects {
    effects: Vec<Effect>,
    weights: RowWeights,
    /// The degrees of freedom that they take.
    pub rank: usize,
}

impl ScanEffects {
    /// The effects of one target's fit, if the batch has any. Clears the `weights` of the rows that this fit drops.
    pub fn new(batch: &Batch<'_>, target: usize, weights: &mut [f64]) -> Option<Self> {
        batch.effects.as_ref()?;
        let mut sample = Sample::read(batch, Part::new(0, &[target]));
        let effects = effects_of(batch, &mut sample, Uninformative { singletons: true, bounds: &[] });
        let rows = weights.iter_mut().zip(sample.has_row.iter().flatten());
        rows.filter(|(_, has_row)| !**has_row).for_each(|(weight, _)| *weight = 0.0);
        let rows = sample.rows();
        Some(Self { rank: rank(effects.iter()), effects, weights: RowWeights::new(sample.weights, rows) })
    }

    pub fn projection<'a>(&'a self, progress: &'a Progress) -> Projection<'a> {
        Projection::new(&self.effects, self.weights.clone(), progress, false)
    }
}

impl ScanRows {
    /// Like [`Self::prepare`], for the column's residuals on the effects. A gap would change those in every row, so a
    /// column that has one gets the length NaN, which sends its pairs to the plain fit.
    pub fn absorb(&self, projection: &Projection<'_>, values: &mut [f64], epsilon: f64) -> ColumnNorms {
        let usable = || (0..self.all).filter(|&row| self.roots()[row] > 0.0);
        let mut column = AbsorbedColumn::new(usable().map(|row| values[row]).collect(), epsilon);
        values.fill(0.0);
        let is_complete = column.values.iter().all(|value| value.is_finite());
        if !(is_complete && projection.absorb(&mut column).is_ok() && column.unit == 1.0) {
            return ColumnNorms { square: 0.0, length: f64::NAN, rounding: f64::NAN };
        } else if column.vanishes() {
            return ColumnNorms::default();
        }
        usable().zip(&column.values).for_each(|(row, &residual)| values[row] = residual);
        self.prepare(values, 0.0, None, column.rounding / column.length, &mut Vec::new())
    }
}
