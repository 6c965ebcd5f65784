//! Sums a fit's scores into variances.
//!
//! Every kind of error is a sum of squares of some sums of scores: each row's own, each cluster's,
//! or for Bartlett's weights those of each run of lags + 1 rows. Nothing cancels but in the
//! two-way difference.

use nalgebra::{Cholesky, DMatrix, DVector};

use super::{Scheme, default_lags};
use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::batch::segments,
};

/// Fewer clusters than terms leave the meat singular but for rounding, which is below this.
pub(crate) const SINGULAR: f64 = 1e-12;

/// Some consecutive usable rows of a fit, each times the root of its weight.
#[derive(Default)]
pub(crate) struct Scores {
    /// The design in an orthonormal basis, one column after another.
    pub basis: Vec<f64>,
    pub residuals: Vec<f64>,
    /// One less each row's leverage, if the scheme needs it; zero where the leverage is 1.
    pub slack: Vec<f64>,
}

impl Scores {
    #[inline(always)]
    pub fn find_slack(&mut self) {
        self.slack.clear();
        self.slack.resize(self.residuals.len(), 1.0);
        for column in self.basis.chunks_exact(self.residuals.len()) {
            self.slack.iter_mut().zip(column).for_each(|(slack, value)| *slack -= value * value);
        }
    }
}

pub(crate) struct Sandwich<'a> {
    scheme: &'a Scheme,
    sums: Sums,
    rows: usize,
    /// The fit's coefficients that are not in the basis.
    beside: usize,
    least_slack: f64,
    /// The meat of the rows that were added exactly.
    apart: Option<DMatrix<f64>>,
    /// For each clustering its clusters' sums, or for Newey-West the running sums: by column of the basis.
    partial: Vec<Vec<Vec<f64>>>,
}

/// What a sandwich found.
pub(crate) struct Variances {
    /// For each row of the influence. Only a two-way variance can be negative.
    pub variances: Vec<f64>,
    /// The same with all parts added.
    pub magnitudes: Vec<f64>,
    /// The root of the largest entry of the meat that was summed in the basis.
    pub scale: f64,
    pub least_slack: f64,
    /// Its lower triangle.
    pub meat: DMatrix<f64>,
    /// Of the meat. The sums of the clusters of one way add up to zero, so it is less than their number.
    most_rank: usize,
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
        Self { scheme, sums, rows: 0, beside: 0, least_slack: 1.0, apart: None, partial }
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
            self.least_slack = scores.slack.iter().fold(self.least_slack, |least, &slack| least.min(slack));
            let root = matches!(self.scheme, Scheme::Hc2);
            for (residual, &slack) in scores.residuals.iter_mut().zip(&scores.slack) {
                *residual /= if root { slack.sqrt() } else { slack };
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

    /// Under HC2 or HC3, adds a row whose effect on each estimate is known better than the basis
    /// can give it. The row's place in `scores` is then spent.
    pub fn add_exactly(&mut self, scores: &mut Scores, row: usize, effects: &[f64]) {
        let (slack, residual) = (scores.slack[row], std::mem::take(&mut scores.residuals[row]));
        let square = residual * residual / if matches!(self.scheme, Scheme::Hc2) { slack } else { slack * slack };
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

    /// `None` where the errors do not exist: with one cluster, or a leverage of 1.
    pub fn finish(mut self) -> Option<Variances> {
        let (rows, df) = (self.rows as f64, (self.rows - self.sums.meat.nrows() - self.beside) as f64);
        if self.scheme.clusters() == Some(1) || self.least_slack <= 0.0 {
            return None;
        }
        let mut factor = 1.0;
        match *self.scheme {
            Scheme::Hc1 => factor = rows / df,
            Scheme::Hc0 | Scheme::Hc2 | Scheme::Hc3 => {}
            Scheme::Clustered(ref clusterings) => {
                factor = (rows - 1.0) / df;
                for (clustering, sums) in clusterings.iter().zip(&self.partial) {
                    let count = clustering.count as f64;
                    self.sums.add_long(sums, clustering.sign * count / (count - 1.0));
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
        let Sums { mut variances, mut magnitudes, mut meat, .. } = self.sums;
        variances.iter_mut().chain(&mut magnitudes).chain(&mut meat).for_each(|value| *value *= factor);
        let scale = meat.amax().sqrt();
        self.apart.inspect(|apart| meat += apart);
        let most_rank = match self.scheme {
            Scheme::Clustered(ways) if ways.len() == 1 => ways[0].count.saturating_sub(1),
            _ => meat.nrows(),
        };
        Some(Variances { variances, magnitudes, scale, least_slack: self.least_slack, meat, most_rank })
    }
}

impl Variances {
    /// Where the terms have a dummy for each cluster, the meat is only the scores' `rounding`, which no test may use.
    pub fn without(mut self, rounding: f64) -> Self {
        self.meat.iter_mut().filter(|entry| entry.abs().sqrt() <= rounding).for_each(|entry| *entry = 0.0);
        self
    }

    /// The Wald F statistic that the last coordinates of the fitted values, which are given, are zero.
    pub fn wald(&self, tested: &[f64]) -> f64 {
        let first = self.meat.nrows() - tested.len();
        let meat = self.meat.view_range(first.., first..);
        let factor = Cholesky::new(meat.into_owned()).filter(|_| tested.len() <= self.most_rank);
        let Some(factor) = factor else { return f64::NAN };
        let lower = factor.l_dirty();
        if (0..tested.len()).any(|j| lower[(j, j)].powi(2) < SINGULAR * meat[(j, j)]) {
            return f64::NAN;
        }
        let mut whitened = DVector::from_column_slice(tested);
        lower.solve_lower_triangular_mut(&mut whitened);
        whitened.norm_squared() / tested.len() as f64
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
