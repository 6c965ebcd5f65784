//! Sums a fit's scores into the meat of its sandwich, and into the variances of its estimates.
//!
//! Every kind of meat is a sum of outer products of some sums of scores: each row's own (White 1980), each cluster's
//! (Liang and Zeger 1986), or for Bartlett's weights those of each run of lags + 1 rows (Newey and West 1987). So each
//! variance is a sum of squares, and nothing cancels but the two-way difference (Cameron, Gelbach and Miller 2011).

use nalgebra::{DMatrix, DVector};

use super::{
    Scheme, Variances,
    ar1::{Ar1Correction, LagSums},
    concentration::UnitLeverages,
    cr2::ClusterMoments,
    default_lags,
    essential::Essential,
    variances::Freedom,
};
use crate::{
    base::vectors::{add_multiple, dot, vectorised},
    numeric::{batch::segments, inference::leverage::add_leverages},
};

/// Some consecutive usable rows of a fit, each times the square root of its weight. A score is
/// a row of the basis times its residual.
#[derive(Default)]
pub(crate) struct Scores {
    /// The design in an orthonormal basis, one column after another.
    pub basis: Vec<f64>,
    pub residuals: Vec<f64>,
    /// Each row's 1 − h, if the scheme needs it; zero where the leverage h is 1.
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

/// A second pass after [`sandwich`] has found no essential row or cluster, for the variances of other combinations than
/// the estimates. It ignores the rows' exact effects, which are those on the estimates.
pub(crate) fn sum_again(scheme: &Scheme, influence: DMatrix<f64>, feed: &mut Feed<'_>) -> Option<Variances> {
    let mut sandwich = Sandwich::new(scheme, influence);
    feed(&mut |scores, _| sandwich.add(scores))?;
    sandwich.finish()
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

/// The sums of a sandwich whose rows are still being added.
pub(crate) struct Sandwich<'a> {
    scheme: &'a Scheme,
    sums: Variances,
    rows: usize,
    /// The fit's coefficients that are not in the basis.
    partialled_out: usize,
    /// The meat of the rows that were added exactly.
    exact_meat: Option<DMatrix<f64>>,
    /// For each clustering its clusters' sums, or for Newey-West the running sums: by column of the basis.
    partial_sums: Vec<Vec<Vec<f64>>>,
    /// What CR2 and AR(1) errors sum in their place.
    cluster_moments: Option<ClusterMoments<'a>>,
    lag_sums: LagSums,
    leverages: UnitLeverages,
    scratch: Vec<f64>,
}

impl<'a> Sandwich<'a> {
    /// Column `j` of `influence` is estimate `j` in the basis, so the bread is its Gram matrix.
    pub fn new(scheme: &'a Scheme, influence: DMatrix<f64>) -> Self {
        let (rank, estimates) = influence.shape();
        let partial_sums = match scheme {
            Scheme::Hc0 | Scheme::Hc1 | Scheme::Hc2 | Scheme::Hc3 | Scheme::Cr2(_) | Scheme::Ar1 => Vec::new(),
            Scheme::Clustered(clusterings) => {
                clusterings.iter().map(|clustering| vec![vec![0.0; clustering.count]; rank]).collect()
            }
            Scheme::NeweyWest(_) => vec![vec![vec![0.0]; rank]],
        };
        let sums = Variances {
            influence,
            variances: vec![0.0; estimates],
            magnitudes: vec![0.0; estimates],
            min_one_minus_leverage: 1.0,
            meat: DMatrix::zeros(rank, rank),
            error_factor: 1.0,
            max_rank: match (scheme, scheme.ways()) {
                (Scheme::Cr2(_), _) => 0,
                (_, [only]) => only.count.saturating_sub(1),
                _ => rank,
            },
            ..Variances::default()
        };
        let (exact_meat, cluster_moments, lag_sums, scratch) = Default::default();
        let leverages = UnitLeverages::new(scheme);
        Self {
            scheme,
            sums,
            rows: 0,
            partialled_out: 0,
            exact_meat,
            partial_sums,
            cluster_moments,
            lag_sums,
            leverages,
            scratch,
        }
        .beside(&[])
    }

    /// For CR2 errors, with an orthonormal basis of the fixed effects that cross the clusters. It has all usable rows.
    pub fn beside(mut self, crossing: &'a [Vec<f64>]) -> Self {
        if let Scheme::Cr2(clustering) = self.scheme {
            self.cluster_moments = Some(ClusterMoments::new(clustering, self.sums.meat.nrows(), crossing));
        }
        self
    }

    /// For a basis and residuals from which so many other terms have been partialled out.
    pub fn partialling_out(self, terms: usize) -> Self {
        Self { partialled_out: terms, ..self }
    }

    /// Adds the next rows, and overwrites `scores`.
    #[inline(always)]
    pub fn add(&mut self, scores: &mut Scores) {
        let length = scores.residuals.len();
        match &mut self.cluster_moments {
            Some(moments) => moments.add(self.rows, scores),
            None if matches!(self.scheme, Scheme::Ar1) => self.lag_sums.add(&scores.residuals),
            None => self.add_scores(scores),
        }
        self.rows += length;
    }

    #[inline(always)]
    fn add_scores(&mut self, scores: &mut Scores) {
        let (length, leverages) = (scores.residuals.len(), &mut self.scratch);
        leverages.clear();
        leverages.resize(length, 0.0);
        add_leverages(leverages, &scores.basis);
        self.leverages.add_rows(leverages);
        if self.scheme.needs_leverage() {
            let least = &mut self.sums.min_one_minus_leverage;
            *least = scores.one_minus_leverages.iter().copied().fold(*least, f64::min);
            let is_hc2 = matches!(self.scheme, Scheme::Hc2);
            for (residual, &one_minus_leverage) in scores.residuals.iter_mut().zip(&scores.one_minus_leverages) {
                *residual /= if is_hc2 { one_minus_leverage.sqrt() } else { one_minus_leverage };
            }
        }
        for column in scores.basis.chunks_exact_mut(length) {
            column.iter_mut().zip(&scores.residuals).for_each(|(value, residual)| *value *= residual);
        }
        let columns = scores.basis.chunks_exact(length);
        match self.scheme {
            Scheme::Hc0 | Scheme::Hc1 | Scheme::Hc2 | Scheme::Hc3 => {
                self.sums.add(&Vec::from_iter(columns), 1.0, &mut self.scratch)
            }
            Scheme::Clustered(clusterings) => {
                for (way, (clustering, sums)) in clusterings.iter().zip(&mut self.partial_sums).enumerate() {
                    let (mut start, mut leverages) = (0, self.leverages.of_clusters.get_mut(way));
                    for run in clustering.of_row[self.rows..][..length].chunk_by(u32::eq) {
                        for (sums, column) in sums.iter_mut().zip(columns.clone()) {
                            sums[run[0] as usize] += column[start..][..run.len()].iter().sum::<f64>();
                        }
                        if let Some(leverages) = &mut leverages {
                            leverages[run[0] as usize] += self.scratch[start..][..run.len()].iter().sum::<f64>();
                        }
                        start += run.len();
                    }
                }
            }
            Scheme::Cr2(_) | Scheme::Ar1 => unreachable!("they sum no scores"),
            Scheme::NeweyWest(_) => {
                for (running, column) in self.partial_sums[0].iter_mut().zip(columns) {
                    let mut sum = running[self.rows];
                    running.extend(column.iter().map(|score| {
                        sum += score;
                        sum
                    }));
                }
            }
        }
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
        self.exact_meat
            .get_or_insert_with(|| DMatrix::zeros(basis.len(), basis.len()))
            .ger(square, &basis, &basis, 1.0);
        for ((variance, magnitude), effect) in
            self.sums.variances.iter_mut().zip(&mut self.sums.magnitudes).zip(effects)
        {
            *variance += square * effect * effect;
            *magnitude += square * effect * effect;
        }
    }

    /// Applies the small-sample corrections of R's `sandwich` package. `None` with one cluster, or under one degree of freedom.
    pub fn finish(self) -> Option<Variances> {
        let Self { scheme, mut sums, rows, partial_sums, mut scratch, .. } = self;
        let df = (rows - sums.meat.nrows() - self.partialled_out) as f64;
        sums.is_concentrated =
            self.cluster_moments.is_none() && self.leverages.are_concentrated(scheme, rows, sums.meat.nrows());
        let factor = match *scheme {
            Scheme::Hc0 | Scheme::Hc2 | Scheme::Hc3 => 1.0,
            Scheme::Hc1 => rows as f64 / df,
            Scheme::Clustered(_) if scheme.clusters() == Some(1) => return None,
            Scheme::Clustered(ref clusterings) => {
                for (clustering, cluster_sums) in clusterings.iter().zip(&partial_sums) {
                    let count = clustering.count as f64;
                    sums.add_in_segments(cluster_sums, clustering.sign * count / (count - 1.0), &mut scratch);
                    if clusterings.len() > 1 && clustering.sign > 0.0 {
                        let meat = sums.one_way_meats.iter().fold(sums.meat.clone(), |meat, earlier| meat - earlier);
                        sums.one_way_meats.push(meat);
                    }
                }
                (rows as f64 - 1.0) / df
            }
            Scheme::NeweyWest(lags) => {
                let lags = lags.unwrap_or_else(|| default_lags(rows));
                // Longer runs would hold every row, and all scores sum to zero.
                let span = lags.min(rows) + 1;
                let runs = |running: &Vec<f64>| {
                    (1..rows + span).map(|end| running[end.min(rows)] - running[end.saturating_sub(span)]).collect()
                };
                sums.add_in_segments(&Vec::from_iter(partial_sums[0].iter().map(runs)), 1.0, &mut scratch);
                1.0 / (lags as f64 + 1.0)
            }
            Scheme::Cr2(_) => {
                let adjusted = self.cluster_moments?.adjust()?;
                sums.add_in_segments(&adjusted.sums, 1.0, &mut scratch);
                // An error δ in an eigenvalue λ changes (1 − λ)^(−1/2) by the fraction δ / 2(1 − λ).
                (sums.error_factor, sums.expects_essential) = (1.0 / adjusted.min_gap, adjusted.has_unit_eigenvalue);
                sums.freedom = Freedom::ByCombination(adjusted.satterthwaite);
                1.0
            }
            Scheme::Ar1 => {
                let LagSums { squares, lagged, .. } = self.lag_sums;
                let correction = Ar1Correction::new(squares, lagged, rows as f64, rows as f64 - df);
                (!correction.variance.is_nan()).then_some(())?;
                sums.meat.fill_with_identity();
                sums.variances = sums.influence.column_iter().map(|column| column.norm_squared()).collect();
                sums.magnitudes.clone_from(&sums.variances);
                (sums.error_factor, sums.freedom) = (correction.error_factor, Freedom::OfFit(correction.freedom));
                correction.variance
            }
        };
        sums.variances.iter_mut().chain(&mut sums.magnitudes).chain(&mut sums.meat).for_each(|value| *value *= factor);
        sums.scale = sums.meat.amax().sqrt();
        self.exact_meat.inspect(|meat| sums.meat += meat);
        Some(sums)
    }
}

impl Variances {
    /// Adds `factor` times the outer products of some sums of scores, given by column of the basis.
    #[inline(always)]
    fn add(&mut self, columns: &[&[f64]], factor: f64, effects: &mut Vec<f64>) {
        for (j, right) in columns.iter().enumerate() {
            for (i, left) in columns.iter().enumerate().skip(j) {
                self.meat[(i, j)] += factor * dot(left, right);
            }
        }
        // Taken from the meat, a variance could cancel. So each sum's effect on the estimate is formed and squared.
        for (estimate, influence) in self.influence.column_iter().enumerate() {
            effects.clear();
            effects.resize(columns.first().map_or(0, |column| column.len()), 0.0);
            for (&coefficient, column) in influence.iter().zip(columns) {
                if coefficient != 0.0 {
                    add_multiple(effects, coefficient, column);
                }
            }
            let square = dot(effects, effects);
            self.variances[estimate] += factor * square;
            self.magnitudes[estimate] += factor.abs() * square;
        }
    }

    fn add_in_segments(&mut self, columns: &[Vec<f64>], factor: f64, scratch: &mut Vec<f64>) {
        for rows in segments(0..columns.first().map_or(0, Vec::len), 512) {
            let columns: Vec<&[f64]> = columns.iter().map(|column| &column[rows.clone()]).collect();
            vectorised(
                #[inline(always)]
                || self.add(&columns, factor, scratch),
            );
        }
    }
}
