//! A ridge's leave-one-out errors in closed form: each residual of the whole fit, over one less its leverage (Allen 1974).

use nalgebra::DMatrix;

use super::{Candidate, FoldedRows, spectrum::RidgeSpectrum};
use crate::{
    base::{error::Result, vectors::vectorised},
    numeric::{
        batch::{Batch, Part, Reader, segments},
        estimators::penalty::NormalEquations,
        linalg::{
            cholesky_update::UpdatableCholesky,
            double_double::{DoubleDouble, Real},
        },
        moments::{Accumulator, CrossProducts},
        spec::Penalty,
    },
};

/// The rows, and the pairs of a target and a strength, whose fitted values are formed at a time. They fit the L2 cache.
const TILE_ROWS: usize = 256;
const TILE_FITS: usize = 264;

/// Finds the losses of all targets, which have the same strengths. They stay pending if the moments will not do.
pub(super) fn from_spectrum(rows: &FoldedRows<'_>, penalty: &Penalty, grids: &mut [Vec<Candidate>]) {
    let (batch, sample, all) = (rows.whole(), &rows.sample, Vec::from_iter(0..grids.len()));
    let mut accumulator = Accumulator::default();
    let moments = accumulator.of(&mut Reader::new(&batch, 0..all.len()), Part::new(0, &all), CrossProducts::All);
    let Some(equations) = NormalEquations::new(&batch, moments, |column| rows.epsilons[column]) else { return };
    let Some(spectrum) = RidgeSpectrum::new(&equations, penalty, &grids[0]) else { return };
    let (terms, strengths, weights) = (moments.terms, grids[0].len(), sample.prior_weights());
    let centred =
        |column: usize, value: f64| if batch.intercept { moments.columns[column].deviation(value) } else { value };
    let of_intercept = f64::from(batch.intercept) / moments.counts.weight;
    let coordinates = Vec::from_iter(all.iter().map(|position| spectrum.coordinates(&equations, terms + position)));

    // For each strength, the largest 1 / (1 − h).
    let (mut inflations, mut residuals) = (vec![1.0_f64; strengths], Vec::new());
    let (mut slopes, mut fitted) = (DMatrix::zeros(0, 0), DMatrix::zeros(0, 0));
    for tile in segments(0..sample.rows(), TILE_ROWS).take_while(|_| batch.progress.proceed().is_ok()) {
        let design =
            DMatrix::from_fn(tile.len(), terms, |row, term| centred(term, sample.terms[term][tile.start + row]));
        let design = design * &spectrum.basis;
        let mut multipliers = design.map(|value| value * value) * &spectrum.factors;
        for (column, largest) in multipliers.as_mut_slice().chunks_exact_mut(tile.len()).zip(&mut inflations) {
            for (value, weight) in column.iter_mut().zip(&weights[tile.clone()]) {
                let inflation = 1.0 / (1.0 - weight * (*value + of_intercept));
                *largest = if inflation.abs() > *largest { inflation.abs() } else { *largest };
                *value = weight * inflation * inflation;
            }
        }
        for targets in segments(0..grids.len(), TILE_FITS.div_ceil(strengths)) {
            if fitted.shape() != (tile.len(), targets.len() * strengths) {
                [slopes, fitted] = [terms, tile.len()].map(|height| DMatrix::zeros(height, targets.len() * strengths));
            }
            let outs = slopes.as_mut_slice().chunks_exact_mut(terms * strengths);
            outs.zip(&coordinates[targets.clone()]).for_each(|(out, own)| spectrum.shrink(own, out));
            design.mul_to(&slopes, &mut fitted);
            for (position, fitted) in targets.zip(fitted.as_slice().chunks_exact(tile.len() * strengths)) {
                residuals.clear();
                residuals
                    .extend(sample.targets[position][tile.clone()].iter().map(|&own| centred(terms + position, own)));
                add_losses(&residuals, fitted, multipliers.as_slice(), &mut grids[position]);
            }
        }
    }
    // A relative error ρ of the system moves the fitted values by ρ·‖y‖, and each leverage by ρ.
    for (grid, target) in grids.iter_mut().zip(&equations.columns[terms..]) {
        for ((own, error), inflation) in grid.iter_mut().zip(&spectrum.errors).zip(&inflations) {
            let size = (own.loss * target.square).sqrt() + own.loss;
            own.error = 2.0 * inflation * (error + target.error / target.square.max(f64::MIN_POSITIVE)) * size;
        }
    }
}

/// Adds Σ multiplier·(target − fitted)² to each candidate, from its column of each.
fn add_losses(target: &[f64], fitted: &[f64], multipliers: &[f64], grid: &mut [Candidate]) {
    vectorised(
        #[inline(always)]
        || {
            let columns = fitted.chunks_exact(target.len()).zip(multipliers.chunks_exact(target.len()));
            for (own, (fitted, multipliers)) in grid.iter_mut().zip(columns) {
                let mut sums = [0.0; 8];
                let [(target, _), (fitted_eights, _), (multiplier_eights, _)] =
                    [target, fitted, multipliers].map(<[f64]>::as_chunks::<8>);
                for ((target, fitted), multipliers) in target.iter().zip(fitted_eights).zip(multiplier_eights) {
                    sums = std::array::from_fn(|lane| {
                        sums[lane] + multipliers[lane] * (target[lane] - fitted[lane]).powi(2)
                    });
                }
                own.loss += sums.iter().sum::<f64>();
            }
        },
    );
    let whole = target.len() - target.len() % 8;
    for (at, own) in grid.iter_mut().enumerate() {
        let of_row =
            |row: usize| multipliers[at * target.len() + row] * (target[row] - fitted[at * target.len() + row]).powi(2);
        own.loss += (whole..target.len()).map(of_row).sum::<f64>();
    }
}

/// Finds the losses that are pending, with sums and a Cholesky factor of its own for each strength.
pub(super) fn in_double_double(rows: &FoldedRows<'_>, penalty: &Penalty, grids: &mut [Vec<Candidate>]) -> Result<()> {
    if !grids.iter().flatten().any(Candidate::is_pending) {
        return Ok(());
    }
    let (Batch { intercept, progress, .. }, sample) = (rows.source, &rows.sample);
    let weights = Vec::from_iter(sample.prior_weights().into_iter().map(DoubleDouble::from));
    let total = weights.iter().fold(DoubleDouble::default(), |sum, &weight| sum + weight);
    let roots = Vec::from_iter(weights.iter().map(|weight| weight.sqrt()));
    // A column less its mean, times the roots of the weights.
    let prepare = |values: &Vec<f64>| {
        let shift = if *intercept { values[0] } else { 0.0 };
        let shifted = Vec::from_iter(values.iter().map(|&value| DoubleDouble::sum(value, -shift)));
        let mean = if *intercept { DoubleDouble::dot(&shifted, &weights) / total } else { DoubleDouble::default() };
        Vec::from_iter(shifted.into_iter().zip(&roots).map(|(value, &root)| (value - mean) * root))
    };
    let terms = Vec::from_iter(sample.terms.iter().map(prepare));
    let products = |values: &[DoubleDouble], count: usize| {
        progress.proceed().map(|()| Vec::from_iter(terms[..count].iter().map(|term| DoubleDouble::dot(term, values))))
    };
    let gram = terms.iter().enumerate().map(|(at, term)| products(term, at + 1)).collect::<Result<Vec<_>>>()?;

    for at in 0..grids[0].len() {
        if !grids.iter().any(|grid| grid[at].is_pending()) {
            continue;
        }
        let (mut factor, ridge) =
            (UpdatableCholesky::with_capacity(terms.len()), penalty.times(grids[0][at].strength).l2);
        for (term, column) in gram.iter().enumerate() {
            factor.push(term, column, column[term] + ridge.into());
            progress.proceed()?;
        }
        let one_less_leverage = |row: usize| {
            let mut values = Vec::from_iter(terms.iter().map(|term| term[row]));
            factor.substitute(&mut values);
            let of_intercept = if *intercept { weights[row] / total } else { DoubleDouble::default() };
            progress
                .proceed()
                .map(|()| (DoubleDouble::from(1.0) - of_intercept - DoubleDouble::dot(&values, &values)).high)
        };
        let divisors = (0..sample.rows()).map(one_less_leverage).collect::<Result<Vec<_>>>()?;
        for (grid, target) in grids.iter_mut().zip(&sample.targets).filter(|(grid, _)| grid[at].is_pending()) {
            let mut residuals = prepare(target);
            let mut slopes = products(&residuals, terms.len())?;
            factor.solve(&mut slopes);
            terms.iter().zip(slopes).for_each(|(term, slope)| DoubleDouble::add_multiple(&mut residuals, -slope, term));
            let errors =
                Vec::from_iter(residuals.iter().zip(&divisors).map(|(own, divisor)| (own.high / divisor).into()));
            (grid[at].loss, grid[at].error) = (DoubleDouble::dot(&errors, &errors).high, 0.0);
        }
    }
    Ok(())
}
