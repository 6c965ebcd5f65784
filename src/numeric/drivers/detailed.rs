//! Fits of slices that also give covariances, residuals and predictions.

use std::ops::{Deref, Range};

use hashbrown::HashMap;
use nalgebra::DMatrix;

use super::Solver;
use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    numeric::{
        batch::{Batch, Block, Parts, Reader, segments},
        fits::{Dependences, Feature, Fit, Fits},
        moments::{Accumulator, CrossProducts},
        spec::{Depth, Spec},
    },
};

/// The rows that one thread predicts at a time.
const CHUNK_ROWS: usize = 2048;

/// The [`Fits`] of a batch, which it derefs to, with their covariances, residuals and predictions.
///
/// ```
/// use manyfit::{Batch, Columns, Solver, Spec};
///
/// let x = [0.0, 1.0, 2.0, 3.0, 0.0, 1.0, 2.0];
/// let y = [1.0, 3.0, 2.0, 6.0, 5.0, 4.5, 3.0];
/// let batch = Batch::new(&x, &y)?.groups([4, 3])?;
/// let fits = Solver::default().fit_detailed(&batch, &Spec::default())?;
///
/// // The first group's line is 0.9 + 1.4·x.
/// assert!((fits.fitted()[1] - 2.3).abs() < 1e-12);
/// assert!((fits.residuals()[1] - 0.7).abs() < 1e-12);
/// assert!((fits.covariance(0, 0).unwrap()[(0, 1)] + 0.63).abs() < 1e-12);
///
/// // Two new rows for the first group, and none for the second.
/// let new = Batch::new(&[10.0, 20.0], Columns::none())?.groups([2, 0])?;
/// assert!((fits.predict(&new)?[1] - 28.9).abs() < 1e-12);
/// # Ok::<(), manyfit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DetailedFits<'a> {
    fits: Fits,
    batch: Batch<'a>,
    /// By group and target, the linear dependences among the terms of each collinear fit without effects.
    dependences: HashMap<(usize, usize), Dependences, foldhash::fast::FixedState>,
}

/// What is computed for each row.
#[derive(Clone, Copy, PartialEq)]
enum RowValue {
    Fitted,
    Residual,
    Prediction,
}

impl Solver {
    /// Like [`Self::fit_with`], and keeps what [`DetailedFits`] need. For k coefficients that is about k² more values
    /// for each fit.
    pub fn fit_detailed<'a>(&self, batch: &Batch<'a>, spec: &Spec) -> Result<DetailedFits<'a>> {
        if batch.target_weights.is_some() || spec.declaration().transforms_targets {
            refuse!("voom, and weights for each target, give no detailed fits; use `fit_with`");
        }
        let depth = if spec.declaration().supports(Feature::Tests) { Depth::Covariance } else { Depth::Line };
        let fits = self.fit_with(batch, &Spec { depth, ..*spec })?;
        let needs_dependences = |fit: Fit<'_>| fit.is_collinear() && fit.absorbed().is_none();
        let groups = (0..fits.groups())
            .filter(|&group| (0..fits.targets()).any(|target| needs_dependences(fits.get(group, target))));
        let found = spread(groups).map_with(<(Parts, Accumulator)>::default, |(parts, accumulator), group| {
            let block = Block { groups: group..group + 1, targets: 0..fits.targets() };
            let (mut reader, mut found) = (Reader::new(batch, block.targets.clone()), Vec::new());
            block.open(&mut reader);
            parts.find(&block, &mut reader);
            for part in parts.iter() {
                let moments = accumulator.of(&mut reader, part, CrossProducts::All);
                for &target in part.targets.iter().filter(|&&target| needs_dependences(fits.get(group, target))) {
                    let estimates = fits.get(group, target).estimates();
                    let dependences = Dependences::new(estimates, moments, |term| batch.terms.0.epsilon(term));
                    found.push(((group, target), dependences));
                }
            }
            found
        });
        batch.progress.proceed()?;
        Ok(DetailedFits { fits, batch: batch.clone(), dependences: found.into_iter().flatten().collect() })
    }
}

impl Deref for DetailedFits<'_> {
    type Target = Fits;

    fn deref(&self) -> &Fits {
        &self.fits
    }
}

impl DetailedFits<'_> {
    /// The covariance matrix of one fit's [estimates](Fit::estimates), of the kind that the spec's errors are. A term
    /// that has no standard error has NaN in its row and column. `None` without estimates, or under a penalty.
    ///
    /// # Panics
    /// If `group` or `target` is out of range.
    pub fn covariance(&self, group: usize, target: usize) -> Option<DMatrix<f64>> {
        let fit = self.get(group, target);
        let width = fit.covariance().map(|_| fit.estimates().len())?;
        let mut matrix = DMatrix::from_element(width, width, f64::NAN);
        fit.write_covariances(matrix.as_mut_slice(), &mut Vec::new());
        Some(matrix)
    }

    /// The fitted values, with a row for each of the batch's and a column for each target. For a family they are
    /// means, on the target's scale. A row that its fit does not determine has NaN, as under [`Self::predict`].
    pub fn fitted(&self) -> DMatrix<f64> {
        self.values_of(&self.batch, RowValue::Fitted)
    }

    /// The targets less their [fitted values](Self::fitted), without weights.
    pub fn residuals(&self) -> DMatrix<f64> {
        self.values_of(&self.batch, RowValue::Residual)
    }

    /// Applies each group's fits to that group's rows in `new`, which gives a row for each of those and a column for
    /// each target.
    ///
    /// `new` must have as many groups, terms and effects as the batch that was fitted, and an offset if that had one.
    /// Its targets are not read, and may be [`Columns::none`](crate::Columns::none).
    ///
    /// A prediction is NaN where the group has no fit, a term is missing, the fit has not seen a level of an effect, or
    /// the row breaks a linear dependence that made the fit's terms collinear. A random term's unseen level adds 0.
    pub fn predict(&self, new: &Batch<'_>) -> Result<DMatrix<f64>> {
        let counts = |batch: &Batch<'_>| {
            [
                ("groups", batch.group_count()),
                ("terms", batch.terms.width()),
                ("effects", batch.effects.as_ref().map_or(0, |effects| effects.codes.width())),
                ("random terms", batch.random.len()),
                ("random slopes", batch.random.iter().map(|term| term.slopes.width()).sum()),
                ("offsets", usize::from(batch.offset.is_some())),
            ]
        };
        for ((what, fitted), (_, given)) in counts(&self.batch).into_iter().zip(counts(new)) {
            if fitted != given {
                refuse!(
                    "the number of {what} is {given} in the new batch, but was {fitted} in the one that was fitted"
                );
            }
        }
        Ok(self.values_of(new, RowValue::Prediction))
    }

    fn values_of(&self, batch: &Batch<'_>, wanted: RowValue) -> DMatrix<f64> {
        let mut values = DMatrix::from_element(batch.rows(), self.targets(), f64::NAN);
        let columns = values.as_mut_slice().chunks_mut(batch.rows().max(1)).enumerate();
        let chunks = columns.flat_map(|(target, column)| {
            let chunks = segments(0..batch.rows(), CHUNK_ROWS).zip(column.chunks_mut(CHUNK_ROWS));
            chunks.map(move |(rows, out)| (target, rows, out))
        });
        spread(chunks).for_each(|(target, rows, out)| self.write_values(batch, wanted, target, rows, out));
        values
    }

    /// Writes one target's values of some rows, where they are known.
    fn write_values(&self, batch: &Batch<'_>, wanted: RowValue, target: usize, rows: Range<usize>, out: &mut [f64]) {
        let is_new = wanted == RowValue::Prediction;
        let mut reader = Reader::new(batch, if is_new { 0..0 } else { target..target + 1 });
        reader.load(rows.clone());
        if let Some(curve) = &self.batch.curve {
            let (program, mut values) = (curve.program(false), Vec::new());
            for group in batch.offsets.partition_point(|&start| start <= rows.start) - 1..batch.group_count() {
                let own = batch.offsets[group].max(rows.start)..batch.offsets[group + 1].min(rows.end);
                if own.start >= rows.end {
                    break;
                }
                let Some(parameters) = self.get(group, target).best_curve().filter(|_| !own.is_empty()) else {
                    continue;
                };
                let inputs =
                    Vec::from_iter((0..curve.variables).map(|term| &reader.term(term, own.start)[..own.len()]));
                program.evaluate(parameters, &inputs, own.len(), &mut values);
                for (index, (row, fitted)) in own.zip(&values).enumerate() {
                    let value =
                        if wanted == RowValue::Residual { reader.target(target, row)[0] - fitted } else { *fitted };
                    if value.is_finite() && inputs.iter().all(|input| input[index].is_finite()) {
                        out[row - rows.start] = value;
                    }
                }
            }
            return;
        }
        let mut was_fitted = vec![false; rows.len()];
        if !is_new {
            reader.usable(target, rows.clone(), &mut was_fitted);
        }
        let categories = batch.effects.as_ref().map_or(0, |effects| effects.codes.width());
        let (mut code_columns, mut codes) = (vec![0.0; categories * rows.len()], Vec::new());
        batch.effects.iter().for_each(|effects| effects.codes.0.read(0..categories, rows.clone(), &mut code_columns));
        let (random_codes, random_columns) = batch.read_random(rows.clone());

        for ((index, row), out) in rows.clone().enumerate().zip(out) {
            let group = batch.offsets.partition_point(|&start| start <= row) - 1;
            let (fit, term) = (self.get(group, target), |term: usize| reader.term(term, row)[0]);
            let Some(line) = fit.line() else { continue };
            let centred = |index: usize| term(index) - line.centre[index];
            // A term without an estimate gets a zero slope, so that a missing value in it still makes the row missing.
            let slopes = line.slopes.iter().map(|&slope| if slope.is_nan() { 0.0 } else { slope });
            let mut centred_predictor: f64 = slopes.enumerate().map(|(term, slope)| slope * centred(term)).sum();
            if let Some(random) = fit.random() {
                codes.clear();
                codes.extend(random_codes.iter().skip(index).step_by(rows.len()).map(|&code| code as u32));
                let effect =
                    random.effect(&codes, &self.random_widths, |column| random_columns[column * rows.len() + index]);
                centred_predictor += if codes.contains(&u32::MAX) { f64::NAN } else { effect };
            }
            let is_estimable = if let Some(absorbed) = fit.absorbed() {
                codes.clear();
                codes.extend(code_columns.iter().skip(index).step_by(rows.len()).map(|&code| code as u32));
                let Some(levels) = absorbed.find(&codes) else { continue };
                centred_predictor += levels.effect;
                absorbed.determines(levels, centred)
            } else {
                self.dependences.get(&(group, target)).map_or(Some(true), |dependences| dependences.hold_for_row(term))
            };
            let offset = reader.offsets(row).map_or(0.0, |offsets| offsets[0]);
            let observed = if is_new { f64::NAN } else { reader.target(target, row)[0] };
            let [predictor, fitted, residual] = line.evaluate(centred_predictor, offset, observed, fit.inverse_link());
            // Where the dependences cannot be told, only the rows that were fitted are known to satisfy them.
            if predictor.is_finite() && is_estimable.unwrap_or(was_fitted[index]) {
                *out = if wanted == RowValue::Residual { residual } else { fitted };
            }
        }
    }
}
