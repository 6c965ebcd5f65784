//! Robust errors for a candidate's terms. By Frisch and Waugh's theorem, those need only the residuals of its columns.

use nalgebra::DMatrix;

use super::{
    basis::{CovariateBasis, subtract},
    pair::{CandidateColumns, PairFit, PairSolver, TargetResiduals},
    panel::ColumnPanel,
    rows::ScanRows,
};
use crate::{
    base::vectors::{add_multiple, vectorised},
    numeric::{
        inference::{
            leverage::add_leverages,
            sandwich::{Feed, Sandwich, Scheme, ScoreError, Scores, essential::NEAR_ONE},
        },
        linalg::accuracy::is_accurate_estimate,
    },
};

/// Keeps what depends only on the fit's rows, or only on those and the candidate.
#[derive(Default)]
pub(super) struct PairSandwich {
    /// The gaps for which `scheme`, `usable` and `pair_leverages` hold.
    gaps: Vec<u32>,
    scheme: Option<Scheme>,
    usable: Vec<u32>,
    /// Each row's leverage under the covariates, if the scheme needs it.
    pair_leverages: Vec<f64>,
    /// Each row's leverage under the covariates, with no gaps.
    leverages: Vec<f64>,
    /// The number of rows in the largest unit, and a bound on the sum of any unit's leverages under the covariates.
    largest: f64,
    max_leverage: f64,
    /// Empty until it is needed: for each unit, the least leverage under the candidate that it has if it is essential
    /// to it.
    min_leverages: Vec<f64>,
    /// Whether a unit may be essential to the candidate in `whitened`.
    is_suspect: bool,
    /// Whether the last errors rest on a handful of rows or clusters.
    pub is_concentrated: bool,
    /// Which of the pairs' factors `whitened` comes from.
    factor: usize,
    /// The candidate's orthonormal residuals.
    whitened: ColumnPanel,
    residuals: Vec<f64>,
    coordinates: Vec<f64>,
    scores: Scores,
}

impl PairSandwich {
    /// Replaces the errors of the pair that has just been solved, unless the new ones could have under 9 digits.
    pub fn apply(
        &mut self,
        (rows, basis): (&ScanRows, &CovariateBasis),
        pairs: &mut PairSolver,
        (x, y): (&CandidateColumns<'_>, TargetResiduals<'_>),
        solved: PairFit,
        scheme: impl FnOnce() -> Option<Scheme>,
    ) -> Option<PairFit> {
        let (width, rank, axis) = (x.norms.len(), basis.rank, |axis| basis.axis(axis));
        if self.scheme.is_none() || self.gaps != pairs.gaps.rows {
            self.change_rows(rows, basis, pairs, scheme()?);
        }
        let Self { whitened, residuals, coordinates, .. } = self;
        let mut residualise = |values: &[f64], column: usize, out: &mut [f64]| {
            out.copy_from_slice(values);
            // A target is a residual already, unless the candidate brings more gaps.
            if column < width || y.gaps != pairs.gaps.rows {
                coordinates.clear();
                coordinates.extend_from_slice(&pairs.coordinates[column * rank..][..rank]);
                pairs.gaps.unwhiten(coordinates);
                subtract(out, coordinates, &axis, &pairs.gaps.rows);
            }
        };
        residuals.resize(y.values.len(), 0.0);
        let is_new = std::mem::replace(&mut self.factor, pairs.factors) != pairs.factors;
        if is_new {
            whitened.reset(rows.all, width);
            for i in 0..width {
                residualise(x.panel.column(x.first + i), i, residuals);
                (i..width)
                    .for_each(|j| add_multiple(whitened.column_mut(j), pairs.inverse_root[j * width + i], residuals));
            }
        }
        residualise(y.values, width, residuals);

        if is_new {
            self.is_suspect = self.may_rest_on_one_unit((rows, basis), pairs, width)?;
        }
        // The plain fit decides which of such a candidate's terms have errors.
        (!self.is_suspect).then_some(())?;

        let Self { scheme, usable, pair_leverages, whitened, residuals, scores, .. } = self;
        let scheme = scheme.as_ref()?;
        let mut sandwich = Sandwich::new(scheme, DMatrix::from_row_slice(width, width, &pairs.inverse_root));
        let pick = |values: &[f64], out: &mut Vec<f64>| match usable.len() == rows.all {
            true => out.extend_from_slice(&values[..rows.all]),
            false => out.extend(usable.iter().map(|&row| values[row as usize])),
        };
        [&mut scores.basis, &mut scores.residuals].into_iter().for_each(Vec::clear);
        vectorised(
            #[inline(always)]
            || {
                for (j, value) in pairs.projection.iter().enumerate() {
                    add_multiple(residuals, -value, whitened.column(j));
                    pick(whitened.column(j), &mut scores.basis);
                }
                pick(residuals, &mut scores.residuals);
                if scheme.needs_leverage() {
                    scores.find_leverages();
                    let rows = scores.one_minus_leverages.iter_mut().zip(&*usable);
                    rows.for_each(|(rest, &row)| *rest -= pair_leverages[row as usize]);
                }
                sandwich.add(scores);
            },
        );
        let bound = ScoreError { fitted: solved.fitted_error, bread: pairs.variance_error(), last_route: None };
        let mut variances = sandwich.partialling_out(rank).finish()?;
        variances.verify_std_errors(bound, |j, std_error| pairs.std_errors[j] = std_error).then_some(())?;
        for ((unit_error, estimate), &std_error) in
            pairs.unit_errors.iter().zip(&pairs.estimates).zip(&pairs.std_errors)
        {
            is_accurate_estimate(unit_error * solved.fitted_error, *estimate, std_error).then_some(())?;
        }
        self.is_concentrated = variances.is_concentrated;
        Some(PairFit { df: scheme.clusters().map_or(solved.df, |clusters| clusters as f64 - 1.0), ..solved })
    }

    /// Whether the candidate might not be estimable without one of the rows or clusters.
    ///
    /// Let λ be the largest eigenvalue below 1 of the covariates' hat matrix within a unit. If that unit is essential,
    /// it holds at least 1 - λ of the square of some combination of the candidate's residuals.
    fn may_rest_on_one_unit(
        &mut self,
        (rows, basis): (&ScanRows, &CovariateBasis),
        pairs: &PairSolver,
        width: usize,
    ) -> Option<bool> {
        let Self {
            scheme, usable, whitened, min_leverages, scores: Scores { one_minus_leverages: squares, .. }, ..
        } = self;
        // By Cauchy and Schwarz, no unit holds more of a column than this root.
        let bound = |j: usize| (self.largest * sum_of_fourth_powers(whitened.column(j))).sqrt();
        if (0..width).map(bound).sum::<f64>() + self.max_leverage < 1.0 - NEAR_ONE {
            return Some(false);
        }
        squares.clear();
        squares.resize(rows.all, 0.0);
        (0..width).for_each(|j| add_leverages(squares, &whitened.column(j)[..rows.all]));
        let (units, mut coordinates) = (scheme.as_ref()?.units()[0], Vec::new());
        let pick = |values: &[f64]| Vec::from_iter(usable.iter().map(|&row| values[row as usize]));
        units.add(&mut coordinates, 0, &pick(squares));
        if largest_of(&coordinates) + self.max_leverage < 1.0 - NEAR_ONE {
            return Some(false);
        }
        if min_leverages.is_empty() {
            let axes: Vec<Vec<f64>> = covariates(rows, basis, pairs).map(|axis| pick(&axis)).collect();
            let mut all = Scores { basis: axes.concat(), residuals: vec![0.0; usable.len()], ..Scores::default() };
            let mut leverages = vec![0.0; usable.len()];
            add_leverages(&mut leverages, &all.basis);
            units.add(min_leverages, 0, &leverages);
            // The sum of a unit's leverages bounds λ, and where that says little the eigenvalues are found.
            let heavy: Vec<usize> = (0..min_leverages.len()).filter(|&unit| min_leverages[unit] > 0.5).collect();
            let feed: &mut Feed<'_> = &mut |add| {
                add(&mut all, &[]);
                Some(())
            };
            for (&unit, block) in heavy.iter().zip(units.blocks(&heavy, basis.rank, feed)?) {
                let eigenvalues = block.gram.symmetric_eigenvalues();
                min_leverages[unit] =
                    eigenvalues.iter().copied().filter(|value| *value < 1.0 - 1e-12).fold(0.0, f64::max);
            }
            min_leverages.iter_mut().for_each(|value| *value = 1.0 - *value - NEAR_ONE);
        }
        Some(coordinates.iter().zip(min_leverages).any(|(value, min_leverage)| value >= min_leverage))
    }

    fn change_rows(&mut self, rows: &ScanRows, basis: &CovariateBasis, pairs: &PairSolver, scheme: Scheme) {
        self.gaps.clone_from(&pairs.gaps.rows);
        let mut gaps = self.gaps.iter().peekable();
        self.usable.clear();
        let all = (0..rows.all as u32).filter(|&row| rows.roots()[row as usize] > 0.0);
        self.usable.extend(all.filter(|row| gaps.next_if_eq(&row).is_none()));
        if scheme.needs_leverage() {
            self.pair_leverages = vec![0.0; rows.all];
            covariates(rows, basis, pairs).for_each(|axis| add_leverages(&mut self.pair_leverages, &axis));
        }
        if self.leverages.is_empty() {
            self.leverages.resize(rows.all, 0.0);
            (0..basis.rank).for_each(|axis| add_leverages(&mut self.leverages, &basis.axis(axis)[..rows.all]));
        }
        let sum = |value: &dyn Fn(u32) -> f64| {
            let mut sums = Vec::new();
            scheme.units()[0].add(&mut sums, 0, &Vec::from_iter(self.usable.iter().map(|&row| value(row))));
            largest_of(&sums)
        };
        (self.largest, self.max_leverage) = match scheme.clusters() {
            Some(_) => (sum(&|_| 1.0), sum(&|row| self.leverages[row as usize])),
            None => (1.0, largest_of(&self.leverages)),
        };
        self.max_leverage /= 1.0 - pairs.gaps.leverage;
        self.min_leverages.clear();
        self.scheme = Some(scheme);
    }
}

fn sum_of_fourth_powers(values: &[f64]) -> f64 {
    vectorised(
        #[inline(always)]
        || {
            let ((chunks, rest), mut sums) = (values.as_chunks::<16>(), [0.0; 16]);
            for chunk in chunks {
                sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value.powi(4));
            }
            sums.into_iter().chain(rest.iter().map(|value| value.powi(4))).sum()
        },
    )
}

fn largest_of(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest_of, &value| if value > largest_of { value } else { largest_of })
}

/// The covariates, made orthonormal on the rows that the pair has.
fn covariates(rows: &ScanRows, basis: &CovariateBasis, pairs: &PairSolver) -> impl Iterator<Item = Vec<f64>> {
    (0..basis.rank).map(move |axis| {
        let mut coordinates: Vec<f64> = (0..basis.rank).map(|other| f64::from(other == axis)).collect();
        let mut whitened = vec![0.0; rows.all];
        pairs.gaps.unwhiten(&mut coordinates);
        subtract(&mut whitened, &coordinates[..=axis], &|axis| basis.axis(axis), &[]);
        whitened
    })
}
