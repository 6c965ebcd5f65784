//! The exact fit of one candidate and one target, from their products over the cohort's rows.
//!
//! Let u and v be zero in their own gaps, and let the fit lack the rows S. What the covariates leave of their product
//! is uᵀv − uₛᵀvₛ − aᵀb, where a = L⁻¹(Qᵀu − Qₛᵀuₛ) and b is the same of v. A target is a residual already: Qᵀv = 0.

use super::{
    basis::{Basis, Gaps, gather},
    panel::ColumnPanel,
    rows::Staged,
};
use crate::{
    base::vectors::dot,
    numeric::{
        fits::Status,
        linalg::{
            cholesky,
            tolerances::{TOLERANCE, VARIANCE_TOLERANCE, is_surely_full_rank, negligible_length},
        },
    },
};

/// One candidate's staged columns.
pub(super) struct Candidate<'a> {
    pub number: usize,
    pub panel: &'a ColumnPanel,
    /// Its first column there.
    pub first: usize,
    pub staged: &'a [Staged],
    pub gaps: &'a [u32],
    /// For each column, its products with the basis and then with the targets in hand.
    pub products: &'a [f64],
    /// The columns' products with each other, if there are several.
    pub cross: &'a [f64],
}

impl Candidate<'_> {
    /// Whether it is constant, and so explained by the intercept, or zero.
    pub fn is_void(&self) -> bool {
        matches!(self.staged, [Staged { length: 0.0, .. }])
    }

    #[inline(always)]
    fn products(&self, column: usize) -> &[f64] {
        &self.products[column * (self.products.len() / self.staged.len())..]
    }
}

/// A target's residuals.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub values: &'a [f64],
    pub staged: Staged,
    pub gaps: &'a [u32],
}

/// A pair's fit, beside the figures of each term.
pub(super) struct Solved {
    pub status: Status,
    pub n: usize,
    pub df: f64,
    /// How far the vector of fitted values may be off.
    pub fitted_doubt: f64,
}

/// Fits pairs. It keeps a candidate's factor for as long as the targets bring no other gaps.
#[derive(Default)]
pub(super) struct Pairs {
    pub gaps: Gaps,
    /// The candidate that is factorised, and whether that keeps its digits.
    held: Option<(usize, bool)>,
    /// Counts the factors that have been made.
    pub factors: usize,
    union: Vec<u32>,
    /// The candidate's columns in the gaps, and then the target.
    lacking: ColumnPanel,
    /// By column, the candidate's a, and then the target's b.
    pub shares: Vec<f64>,
    /// The Cholesky factor L of the Gram matrix of the candidate's residuals, and L⁻ᵀ, both by column.
    lower: Vec<f64>,
    pub whitener: Vec<f64>,
    /// Each term's classical error over sigma.
    pub spreads: Vec<f64>,
    /// How much the factor magnifies errors in the candidate's columns, and its input's rounding so magnified.
    amplified: f64,
    rounding: f64,
    /// The basis's figures of the same names, on the remaining rows.
    blur: f64,
    magnified: f64,
    /// The fitted values in that basis.
    pub projection: Vec<f64>,
    pub estimates: Vec<f64>,
    pub std_errors: Vec<f64>,
}

impl Pairs {
    /// The relative error of a variance from the factor.
    pub fn doubt(&self) -> f64 {
        2.0 * self.blur * self.amplified.powi(2)
    }

    /// `None` leaves the pair to the plain fit. `at` is the target's place among the candidate's products.
    #[inline(always)]
    pub fn fit(
        &mut self,
        basis: &Basis,
        (usable, coefficients): (usize, usize),
        x: &Candidate<'_>,
        y: Target<'_>,
        at: usize,
    ) -> Option<Solved> {
        let (width, rank, mut union) = (x.staged.len(), basis.rank, std::mem::take(&mut self.union));
        let gaps = if y.gaps.is_empty() { x.gaps } else { unite(x.gaps, y.gaps, &mut union) };
        let n = usable - gaps.len();
        let is_same = self.held.is_some_and(|(held, _)| held == x.number) && gaps.iter().eq(&self.gaps.rows);
        if !is_same && !x.is_void() {
            self.held = Some((x.number, self.gaps.set(basis, gaps) && self.factorise(basis, x)));
        }
        self.union = union;
        let df = (n > coefficients).then(|| (n - rank - width) as f64)?;
        if x.is_void() {
            for figures in [&mut self.estimates, &mut self.std_errors] {
                figures.resize(1, 0.0);
                figures[0] = f64::NAN;
            }
            return Some(Solved { status: Status::Collinear, n, df: df + 1.0, fitted_doubt: 0.0 });
        }
        self.held.filter(|(_, is_sound)| *is_sound)?;

        let mut rss = y.staged.square;
        self.projection.iter_mut().enumerate().for_each(|(j, product)| *product = x.products(j)[rank + at]);
        if !self.gaps.rows.is_empty() {
            gather(y.values, &self.gaps.rows, self.lacking.column_mut(width));
            let (own, (earlier, shares)) = (self.lacking.column(width), self.shares.split_at_mut(width * rank));
            shares.fill(0.0);
            self.gaps.take_out(own, shares);
            rss -= dot(own, own) + dot(shares, shares);
            for (j, product) in self.projection.iter_mut().enumerate() {
                *product -= dot(self.lacking.column(j), own) + dot(&earlier[j * rank..], shares);
            }
        }
        cholesky::whiten(&self.whitener, &mut self.projection);
        let explained: f64 = self.projection.iter().map(|value| value * value).sum();
        rss -= explained;

        let (explained, sigma) = (explained.sqrt(), (rss / df).sqrt());
        // At least the length of the target and of each term times its estimate.
        let reach = y.staged.length + self.amplified * explained;
        let rss_doubt = 2.0 * self.blur * reach * (y.staged.square.sqrt() + self.amplified * explained);
        let fitted_doubt = 2.0 * self.blur * self.amplified * reach;
        let moved = 2.0 * y.staged.rounding + self.magnified * y.staged.length + self.rounding * explained;
        let is_constant = y.staged.length == 0.0;
        let mut is_clear =
            rss_doubt <= (VARIANCE_TOLERANCE - self.doubt()) * rss && (2.0 * negligible_length(moved)).powi(2) < rss;
        for j in 0..width {
            let estimate = (j..width).map(|i| self.whitener[i * width + j] * self.projection[i]).sum::<f64>() + 0.0;
            (self.estimates[j], self.std_errors[j]) = (estimate, sigma * self.spreads[j]);
            is_clear &= fitted_doubt * self.spreads[j] <= TOLERANCE * estimate.abs().max(self.std_errors[j]);
        }
        let status = match (basis.is_collinear, is_constant) {
            (true, _) => Status::Collinear,
            (_, true) => Status::PerfectFit,
            _ => Status::Ok,
        };
        (is_clear || is_constant).then_some(Solved { status, n, df, fitted_doubt })
    }

    /// Tells whether the factor keeps its digits and is surely of full rank.
    fn factorise(&mut self, basis: &Basis, x: &Candidate<'_>) -> bool {
        let (width, rank, inflation) = (x.staged.len(), basis.rank, 1.0 / (1.0 - self.gaps.leverage));
        (self.blur, self.magnified) = (basis.blur * inflation, basis.magnified * inflation.sqrt());
        self.factors += 1;
        self.lacking.reset(self.gaps.rows.len(), width + 1);
        let sizes = [width * rank + rank, width * width, width * width, width, width, width, width];
        let Self { shares, lower, whitener, spreads, projection, estimates, std_errors, lacking, gaps, .. } = self;
        for (vector, size) in
            [&mut *shares, lower, whitener, spreads, projection, estimates, std_errors].into_iter().zip(sizes)
        {
            vector.clear();
            vector.resize(size, 0.0);
        }
        for j in 0..width {
            gather(x.panel.column(x.first + j), &gaps.rows, lacking.column_mut(j));
            shares[j * rank..][..rank].copy_from_slice(&x.products(j)[..rank]);
            gaps.take_out(lacking.column(j), &mut shares[j * rank..][..rank]);
            for i in 0..=j {
                let whole = if i == j { x.staged[j].square } else { x.cross[j * width + i] };
                lower[i * width + j] = whole
                    - dot(lacking.column(i), lacking.column(j))
                    - dot(&shares[i * rank..][..rank], &shares[j * rank..]);
            }
        }
        cholesky::factorise(lower, whitener, width, |_| 1.0);
        (self.amplified, self.rounding) = (0.0, 0.0);
        for (i, (spread, column)) in self.spreads.iter_mut().zip(x.staged).enumerate() {
            *spread = (i..width).map(|j| self.whitener[j * width + i].powi(2)).sum::<f64>().sqrt();
            self.amplified += column.length * *spread;
            self.rounding += (2.0 * column.rounding + self.magnified * column.length) * *spread;
        }
        self.doubt() <= TOLERANCE && is_surely_full_rank(self.rounding)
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
