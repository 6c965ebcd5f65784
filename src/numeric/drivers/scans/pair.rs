//! The exact fit of one candidate and one target, from their products over the pattern's rows.
//!
//! Let u and v be zero in their own gaps, and let the fit lack the rows S. What the covariates leave of their product
//! is uᵀv − uₛᵀvₛ − aᵀb, where a = L⁻¹(Qᵀu − Qₛᵀuₛ) and b is the same of v. A target is a residual already: Qᵀv = 0.

use super::{
    basis::{CovariateBasis, DowndatedBasis, gather},
    panel::ColumnPanel,
    residuals::ResidualTargets,
    rows::ColumnNorms,
};
use crate::{
    base::vectors::dot,
    numeric::{
        fits::Status,
        linalg::{
            accuracy::{is_accurate_estimate, is_accurate_length, is_accurate_variance, is_surely_imperfect_fit},
            cholesky,
            tolerances::is_surely_full_rank,
        },
    },
};

/// One candidate's prepared columns.
pub(super) struct CandidateColumns<'a> {
    pub number: usize,
    pub panel: &'a ColumnPanel,
    /// Its first column there.
    pub first: usize,
    pub norms: &'a [ColumnNorms],
    pub gaps: &'a [u32],
    /// For each column, its products with the basis and then with the targets in hand.
    pub products: &'a [f64],
    /// The columns' products with each other, if there are several.
    pub cross: &'a [f64],
}

impl CandidateColumns<'_> {
    /// Whether it is constant, and so explained by the intercept, or zero.
    pub fn is_zero(&self) -> bool {
        matches!(self.norms, [ColumnNorms { length: 0.0, .. }])
    }

    #[inline(always)]
    fn products(&self, column: usize) -> &[f64] {
        &self.products[column * (self.products.len() / self.norms.len())..]
    }
}

/// A target's residuals.
#[derive(Clone, Copy)]
pub(super) struct TargetResiduals<'a> {
    pub values: &'a [f64],
    pub norms: ColumnNorms,
    pub gaps: &'a [u32],
}

/// A pair's fit, beside the figures of each term.
pub(super) struct PairFit {
    pub status: Status,
    pub n: usize,
    pub df: f64,
    /// A bound on the length of the error in the fitted values.
    pub fitted_error: f64,
}

/// Fits pairs. It keeps a candidate's factor for as long as the targets bring no other gaps.
#[derive(Default)]
pub(super) struct PairSolver {
    pub gaps: DowndatedBasis,
    /// The candidate that is factorised, and whether that keeps its digits.
    held: Option<(usize, bool)>,
    /// The number of factorisations so far, by which the sandwich knows that the factor has changed.
    pub factors: usize,
    union: Vec<u32>,
    /// The candidate's columns in the gaps, and then the target.
    lacking: ColumnPanel,
    /// By column, the candidate's a, and then the target's b.
    pub coordinates: Vec<f64>,
    /// The Cholesky factor L of the Gram matrix of the candidate's residuals, and L⁻ᵀ, both by column.
    lower: Vec<f64>,
    pub inverse_root: Vec<f64>,
    /// Each term's classical error over sigma.
    pub unit_errors: Vec<f64>,
    /// Σ‖xⱼ‖·unit_errorⱼ over the candidate's columns, by which the factor magnifies their relative errors, and the
    /// same sum over their input rounding.
    amplification: f64,
    rounding: f64,
    /// The basis's bounds of the same names, on the remaining rows.
    residual_error: f64,
    magnified_rounding: f64,
    /// The fitted values in that basis.
    pub projection: Vec<f64>,
    pub estimates: Vec<f64>,
    pub std_errors: Vec<f64>,
}

impl PairSolver {
    /// A first-order bound on the relative error of a variance from the factor: 2·residual_error·amplification².
    pub fn variance_error(&self) -> f64 {
        2.0 * self.residual_error * self.amplification.powi(2)
    }

    /// `None` leaves the pair to the plain fit. `at` is the target's place among the candidate's products.
    #[inline(always)]
    pub fn fit(
        &mut self,
        shared: &ResidualTargets,
        x: &CandidateColumns<'_>,
        y: TargetResiduals<'_>,
        at: usize,
    ) -> Option<PairFit> {
        let basis = &shared.basis;
        let (width, rank, mut union) = (x.norms.len(), basis.rank, std::mem::take(&mut self.union));
        let gaps = if y.gaps.is_empty() { x.gaps } else { unite(x.gaps, y.gaps, &mut union) };
        let n = shared.rows.usable - gaps.len();
        let is_same = self.held.is_some_and(|(held, _)| held == x.number) && gaps.iter().eq(&self.gaps.rows);
        if !is_same && !x.is_zero() {
            self.held = Some((x.number, self.gaps.set(basis, gaps) && self.factorise(basis, x)));
        }
        self.union = union;
        let df = (n > shared.coefficients).then(|| (n - shared.rank) as f64)?;
        if x.is_zero() {
            for figures in [&mut self.estimates, &mut self.std_errors] {
                figures.resize(1, 0.0);
                figures[0] = f64::NAN;
            }
            return Some(PairFit { status: Status::Collinear, n, df: df + 1.0, fitted_error: 0.0 });
        }
        self.held.filter(|(_, is_accurate)| *is_accurate)?;

        let mut rss = y.norms.square;
        self.projection.iter_mut().enumerate().for_each(|(j, product)| *product = x.products(j)[rank + at]);
        if !self.gaps.rows.is_empty() {
            gather(y.values, &self.gaps.rows, self.lacking.column_mut(width));
            let (in_gaps, (earlier, coordinates)) =
                (self.lacking.column(width), self.coordinates.split_at_mut(width * rank));
            coordinates.fill(0.0);
            self.gaps.downdate(in_gaps, coordinates);
            rss -= dot(in_gaps, in_gaps) + dot(coordinates, coordinates);
            for (j, product) in self.projection.iter_mut().enumerate() {
                *product -= dot(self.lacking.column(j), in_gaps) + dot(&earlier[j * rank..], coordinates);
            }
        }
        cholesky::whiten(&self.inverse_root, &mut self.projection);
        let explained: f64 = self.projection.iter().map(|value| value * value).sum();
        rss -= explained;

        let (explained, sigma) = (explained.sqrt(), (rss / df).sqrt());
        // size ≥ ‖y‖ + Σ|βⱼ|·‖xⱼ‖, so the residuals err by at most residual_error·size. To first order, that moves
        // their sum of squares and the fitted values by at most the next two bounds.
        let size = y.norms.length + self.amplification * explained;
        let rss_error = 2.0 * self.residual_error * size * (y.norms.square.sqrt() + self.amplification * explained);
        let fitted_error = 2.0 * self.residual_error * self.amplification * size;
        let input_rounding =
            2.0 * y.norms.rounding + self.magnified_rounding * y.norms.length + self.rounding * explained;
        let is_constant = y.norms.length == 0.0;
        let mut is_accurate = is_accurate_variance(rss_error + self.variance_error() * rss, rss)
            && is_surely_imperfect_fit(rss, 2.0 * input_rounding);
        for j in 0..width {
            let estimate = (j..width).map(|i| self.inverse_root[i * width + j] * self.projection[i]).sum::<f64>() + 0.0;
            (self.estimates[j], self.std_errors[j]) = (estimate, sigma * self.unit_errors[j]);
            is_accurate &= is_accurate_estimate(fitted_error * self.unit_errors[j], estimate, self.std_errors[j]);
        }
        let status = match (basis.is_collinear, is_constant) {
            (true, _) => Status::Collinear,
            (_, true) => Status::PerfectFit,
            _ => Status::Ok,
        };
        (is_accurate || is_constant).then_some(PairFit { status, n, df, fitted_error })
    }

    /// Tells whether the factor keeps its digits and is surely of full rank.
    fn factorise(&mut self, basis: &CovariateBasis, x: &CandidateColumns<'_>) -> bool {
        let (width, rank, inflation) = (x.norms.len(), basis.rank, 1.0 / (1.0 - self.gaps.leverage));
        (self.residual_error, self.magnified_rounding) =
            (basis.residual_error * inflation, basis.magnified_rounding * inflation.sqrt());
        self.factors += 1;
        self.lacking.reset(self.gaps.rows.len(), width + 1);
        let sizes = [width * rank + rank, width * width, width * width, width, width, width, width];
        let Self {
            coordinates,
            lower,
            inverse_root,
            unit_errors,
            projection,
            estimates,
            std_errors,
            lacking,
            gaps,
            ..
        } = self;
        for (vector, size) in [&mut *coordinates, lower, inverse_root, unit_errors, projection, estimates, std_errors]
            .into_iter()
            .zip(sizes)
        {
            vector.clear();
            vector.resize(size, 0.0);
        }
        for j in 0..width {
            gather(x.panel.column(x.first + j), &gaps.rows, lacking.column_mut(j));
            coordinates[j * rank..][..rank].copy_from_slice(&x.products(j)[..rank]);
            gaps.downdate(lacking.column(j), &mut coordinates[j * rank..][..rank]);
            for i in 0..=j {
                let whole = if i == j { x.norms[j].square } else { x.cross[j * width + i] };
                lower[i * width + j] = whole
                    - dot(lacking.column(i), lacking.column(j))
                    - dot(&coordinates[i * rank..][..rank], &coordinates[j * rank..]);
            }
        }
        cholesky::factorise(lower, inverse_root, width, |_| 1.0);
        (self.amplification, self.rounding) = (0.0, 0.0);
        for (i, (unit_error, column)) in self.unit_errors.iter_mut().zip(x.norms).enumerate() {
            *unit_error = (i..width).map(|j| self.inverse_root[j * width + i].powi(2)).sum::<f64>().sqrt();
            self.amplification += column.length * *unit_error;
            self.rounding += (2.0 * column.rounding + self.magnified_rounding * column.length) * *unit_error;
        }
        is_accurate_length(self.variance_error(), 1.0) && is_surely_full_rank(self.rounding)
    }
}

/// The rows in either list, in order.
fn unite<'a>(left: &[u32], right: &[u32], out: &'a mut Vec<u32>) -> &'a [u32] {
    let (mut i, mut j) = (0, 0);
    out.clear();
    while let (Some(&a), Some(&b)) = (left.get(i), right.get(j)) {
        out.push(a.min(b));
        (i, j) = (i + usize::from(a <= b), j + usize::from(b <= a));
    }
    out.extend(left[i..].iter().chain(&right[j..]));
    out
}
