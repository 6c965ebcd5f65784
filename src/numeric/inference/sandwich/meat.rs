//! Sums a fit's scores into variances.
//!
//! Every kind of error is a sum of squares of some sums of scores: each row's own, each cluster's,
//! or for Bartlett's weights those of each run of lags + 1 rows. Nothing cancels but in the
//! two-way difference.

use nalgebra::{DMatrix, DVector};

use super::{Scheme, Variances, default_lags, essential::Essential};
use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::{batch::segments, inference::leverage::add_leverages},
};

/// Some consecutive usable rows of a fit, each times the root of its weight.
#[derive(Default)]
pub(crate) struct Scores {
    /// The design in an orthonormal basis, one column after another.
    pub basis: Vec<f64>,
    pub residuals: Vec<f64>,
    /// One less each row's leverage, if the scheme needs it; zero where the leverage is 1.
    pub one_minus_leverages: Vec<f64>,
}

/// Takes the next rows, and may overwrite them. Under HC2 or HC3 they come with those rows whose effect on each estimate
/// is known better than the basis can give it.
pub(crate) type Sink<'a> = dyn FnMut(&mut Scores, &[(usize, Vec<f64>)]) + 'a;

/// Hands all usable rows of a fit to a sink, in order. `None` if the batch is cancelled.
pub(crate) type Feed<'a> = dyn FnMut(&mut Sink<'_>) -> Option<()> + 'a;

/// The sandwich of a whole design. `None` where it has no errors at all, as with one cluster.
///
/// Column j of `influence` is estimate j in the basis, and `roundings` gives how far the input's rounding may have moved
/// that term. An ordinary fit takes one pass over its rows.
pub(crate) fn sandwich(
    scheme: &Scheme,
    influence: DMatrix<f64>,
    roundings: &dyn Fn(usize) -> f64,
    feed: &mut Feed<'_>,
) -> Option<Variances> {
    let sum = |influence, feed: &mut Feed<'_>, left_out: &[usize]| {
        let mut sandwich = Sandwich::new(scheme, influence);
        feed(&mut |scores, exact| {
            for row in left_out.iter().filter_map(|row| row.checked_sub(sandwich.rows)) {
                if row < scores.residuals.len() {
                    (scores.residuals[row], scores.one_minus_leverages[row]) = (0.0, 1.0);
                }
            }
            exact.iter().for_each(|(row, effects)| sandwich.add_exactly(scores, *row, effects));
            vectorised(
                #[inline(always)]
                || sandwich.add(scores),
            );
        })?;
        sandwich.finish()
    };
    let mut variances = sum(influence, feed, &[])?;
    if variances.may_have_essential() {
        let essential = Essential::find(scheme, &variances.influence, roundings, feed)?;
        // A row with a leverage of 1 has the score 0 / 0, and no effect on any estimate that has an error.
        if scheme.needs_leverage() && !essential.rows.is_empty() {
            variances = sum(variances.influence, feed, &essential.rows)?;
        }
        variances = variances.with(&essential);
    }
    (variances.min_one_minus_leverage > 0.0).then_some(variances)
}

impl Scores {
    /// Writes `one_minus_leverages` from the basis.
    #[inline(always)]
    pub fn find_leverages(&mut self) {
        self.one_minus_leverages.clear();
        self.one_minus_leverages.resize(self.residuals.len(), -1.0);
        add_leverages(&mut self.one_minus_leverages, &self.basis);
        self.one_minus_leverages.iter_mut().for_each(|value| *value = -*value);
    }
}

pub(crate) struct Sandwich<'a> {
    scheme: &'a Scheme,
    sums: Sums,
    rows: usize,
    /// The fit's coefficients that are not in the basis.
    beside: usize,
    min_one_minus_leverage: f64,
    /// The meat of the rows that were added exactly.
    apart: Option<DMatrix<f64>>,
    /// For each clustering its clusters' sums, or for Newey-West the running sums: by column of the basis.
    partial: Vec<Vec<Vec<f64>>>,
}

impl<'a> Sandwich<'a> {
    /// Column `j` of `influence` is estimate `j` in the basis.
    pub fn new(scheme: &'a Scheme, influence: DMatrix<f64>) -> Self {
        let (rank, estimates) = influence.shape();
        let partial = match scheme {
            Scheme::Hc0 | Scheme::Hc1 | Scheme::Hc2 | Scheme::Hc3 => Vec::new(),
            Scheme::Clustered(clusterings) => {
                clusterings.iter().map(|clustering| vec![vec![0.0; clustering.count]; rank]).collect()
            }
            Scheme::NeweyWest(_) => vec![vec![vec![0.0]; rank]],
        };
        let (variances, magnitudes) = (vec![0.0; estimates], vec![0.0; estimates]);
        let sums = Sums { influence, variances, magnitudes, meat: DMatrix::zeros(rank, rank), combined: Vec::new() };
        Self { scheme, sums, rows: 0, beside: 0, min_one_minus_leverage: 1.0, apart: None, partial }
    }

    /// For a basis and residuals from which so many other terms have been taken out.
    pub fn beside(self, terms: usize) -> Self {
        Self { beside: terms, ..self }
    }

    /// Adds the next rows, and spoils `scores`.
    #[inline(always)]
    pub fn add(&mut self, scores: &mut Scores) {
        let length = scores.residuals.len();
        if self.scheme.needs_leverage() {
            self.min_one_minus_leverage = scores
                .one_minus_leverages
                .iter()
                .fold(self.min_one_minus_leverage, |least, &one_minus_leverage| least.min(one_minus_leverage));
            let root = matches!(self.scheme, Scheme::Hc2);
            for (residual, &one_minus_leverage) in scores.residuals.iter_mut().zip(&scores.one_minus_leverages) {
                *residual /= if root { one_minus_leverage.sqrt() } else { one_minus_leverage };
            }
        }
        for column in scores.basis.chunks_exact_mut(length) {
            column.iter_mut().zip(&scores.residuals).for_each(|(value, residual)| *value *= residual);
        }
        let columns = scores.basis.chunks_exact(length);
        match self.scheme {
            Scheme::Hc0 | Scheme::Hc1 | Scheme::Hc2 | Scheme::Hc3 => self.sums.add(&columns.collect::<Vec<_>>(), 1.0),
            Scheme::Clustered(clusterings) => {
                for (clustering, sums) in clusterings.iter().zip(&mut self.partial) {
                    let mut start = 0;
                    for run in clustering.of_row[self.rows..][..length].chunk_by(u32::eq) {
                        for (sums, column) in sums.iter_mut().zip(columns.clone()) {
                            sums[run[0] as usize] += column[start..][..run.len()].iter().sum::<f64>();
                        }
                        start += run.len();
                    }
                }
            }
            Scheme::NeweyWest(_) => {
                for (running, column) in self.partial[0].iter_mut().zip(columns) {
                    let mut sum = running[self.rows];
                    running.extend(column.iter().map(|score| {
                        sum += score;
                        sum
                    }));
                }
            }
        }
        self.rows += length;
    }

    /// Adds a row with these `effects` on the estimates, and sets its residual to zero.
    fn add_exactly(&mut self, scores: &mut Scores, row: usize, effects: &[f64]) {
        let (one_minus_leverage, residual) =
            (scores.one_minus_leverages[row], std::mem::take(&mut scores.residuals[row]));
        let square = residual * residual
            / if matches!(self.scheme, Scheme::Hc2) {
                one_minus_leverage
            } else {
                one_minus_leverage * one_minus_leverage
            };
        let basis: Vec<f64> = scores.basis.iter().copied().skip(row).step_by(scores.residuals.len()).collect();
        let basis = DVector::from_vec(basis);
        self.apart.get_or_insert_with(|| DMatrix::zeros(basis.len(), basis.len())).ger(square, &basis, &basis, 1.0);
        for ((variance, magnitude), effect) in
            self.sums.variances.iter_mut().zip(&mut self.sums.magnitudes).zip(effects)
        {
            *variance += square * effect * effect;
            *magnitude += square * effect * effect;
        }
    }

    /// `None` with one cluster.
    pub fn finish(mut self) -> Option<Variances> {
        let (rows, df) = (self.rows as f64, (self.rows - self.sums.meat.nrows() - self.beside) as f64);
        if self.scheme.clusters() == Some(1) {
            return None;
        }
        let (mut factor, mut ways) = (1.0, Vec::<DMatrix<f64>>::new());
        match *self.scheme {
            Scheme::Hc1 => factor = rows / df,
            Scheme::Hc0 | Scheme::Hc2 | Scheme::Hc3 => {}
            Scheme::Clustered(ref clusterings) => {
                factor = (rows - 1.0) / df;
                for (clustering, sums) in clusterings.iter().zip(&self.partial) {
                    let count = clustering.count as f64;
                    self.sums.add_long(sums, clustering.sign * count / (count - 1.0));
                    if clusterings.len() > 1 && clustering.sign > 0.0 {
                        ways.push(ways.iter().fold(self.sums.meat.clone(), |meat, earlier| meat - earlier));
                    }
                }
            }
            Scheme::NeweyWest(lags) => {
                let lags = lags.unwrap_or_else(|| default_lags(self.rows));
                factor = 1.0 / (lags as f64 + 1.0);
                // Longer runs would hold every row, and all scores sum to zero.
                let (rows, span) = (self.rows, lags.min(self.rows) + 1);
                let runs = |running: &Vec<f64>| {
                    (1..rows + span).map(|end| running[end.min(rows)] - running[end.saturating_sub(span)]).collect()
                };
                self.sums.add_long(&self.partial[0].iter().map(runs).collect::<Vec<_>>(), 1.0);
            }
        }
        let Sums { influence, mut variances, mut magnitudes, mut meat, .. } = self.sums;
        variances.iter_mut().chain(&mut magnitudes).chain(&mut meat).for_each(|value| *value *= factor);
        let scale = meat.amax().sqrt();
        self.apart.inspect(|apart| meat += apart);
        let max_rank = match self.scheme {
            Scheme::Clustered(ways) if ways.len() == 1 => ways[0].count.saturating_sub(1),
            _ => meat.nrows(),
        };
        let (min_one_minus_leverage, essential, is_borderline) = (self.min_one_minus_leverage, None, false);
        Some(Variances {
            influence,
            variances,
            magnitudes,
            scale,
            min_one_minus_leverage,
            meat,
            one_way_meats: ways,
            max_rank,
            essential,
            is_borderline,
        })
    }
}

struct Sums {
    influence: DMatrix<f64>,
    variances: Vec<f64>,
    magnitudes: Vec<f64>,
    /// Its lower triangle.
    meat: DMatrix<f64>,
    combined: Vec<f64>,
}

impl Sums {
    /// Adds `factor` times the squares of some rows, given by column.
    #[inline(always)]
    fn add(&mut self, columns: &[&[f64]], factor: f64) {
        for (j, right) in columns.iter().enumerate() {
            for (i, left) in columns.iter().enumerate().skip(j) {
                self.meat[(i, j)] += factor * dot(left, right);
            }
        }
        for (estimate, influence) in self.influence.column_iter().enumerate() {
            self.combined.clear();
            self.combined.resize(columns.first().map_or(0, |column| column.len()), 0.0);
            for (&share, column) in influence.iter().zip(columns) {
                if share != 0.0 {
                    add_multiple(&mut self.combined, share, column);
                }
            }
            let square = dot(&self.combined, &self.combined);
            self.variances[estimate] += factor * square;
            self.magnitudes[estimate] += factor.abs() * square;
        }
    }

    fn add_long(&mut self, columns: &[Vec<f64>], factor: f64) {
        for rows in segments(0..columns.first().map_or(0, Vec::len), 512) {
            let columns: Vec<&[f64]> = columns.iter().map(|column| &column[rows.clone()]).collect();
            vectorised(
                #[inline(always)]
                || self.add(&columns, factor),
            );
        }
    }
}
