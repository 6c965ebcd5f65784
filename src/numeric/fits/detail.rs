//! What a fit says beyond its own coefficients: its value on any row, and the variance of any combination.
//!
//! Both are held about a centre of the terms, where nothing cancels between the intercept and a large
//! term such as a timestamp. The fit's value at the centre takes the intercept's place among the coefficients.
//! Without an intercept, the centre and that value are zero.

use super::{Fit, Slot, declaration::RowDiagnosis};
use nalgebra::DMatrix;

use crate::{
    base::vectors::dot,
    numeric::{
        linalg::tolerances::{NEGLIGIBLE_FRACTION, ROUNDOFF},
        moments::ColumnMoments,
    },
};

/// A fit's linear predictor: its value at the centre, plus each slope times its term's distance from the centre.
#[derive(Clone, Copy)]
pub(crate) struct LinearPredictor<'a> {
    /// In two parts, the larger first, so that residuals keep their digits under a large target.
    pub at_centre: [f64; 2],
    pub centre: &'a [f64],
    /// NaN for a term that has no estimate.
    pub slopes: &'a [f64],
}

impl<'a> LinearPredictor<'a> {
    /// `values` are a [`Slot`]'s `predictor`.
    #[inline]
    pub fn new(values: &'a [f64], estimates: &'a [f64]) -> Self {
        let centre = &values[2..];
        Self { at_centre: [values[0], values[1]], centre, slopes: &estimates[estimates.len() - centre.len()..] }
    }

    /// A row's linear predictor, fitted value and residual. `centred_predictor` is the sum of its terms' distances from
    /// the centre times their slopes, and of its fixed effects. The residual is NaN unless it is finite.
    #[inline]
    pub fn evaluate(
        &self,
        centred_predictor: f64,
        offset: f64,
        target: f64,
        inverse_link: Option<fn(f64) -> f64>,
    ) -> [f64; 3] {
        let [high, low] = self.at_centre;
        let predictor = (high + (low + centred_predictor)) + offset;
        let (fitted, residual) = match inverse_link.map(|mean| mean(predictor)) {
            None => (predictor, (target - offset - high - low) - centred_predictor),
            Some(mean) => (mean, target - mean),
        };
        [predictor, fitted, if residual.is_finite() { residual } else { f64::NAN }]
    }

    /// Turns the weights of a combination of the coefficients into those of the value at the centre and the slopes.
    #[inline]
    pub fn recentre(&self, weights: &mut [f64]) {
        if let ([intercept], slopes) = weights.split_at_mut(weights.len() - self.centre.len()) {
            slopes.iter_mut().zip(self.centre).for_each(|(weight, centre)| *weight -= *intercept * centre);
        }
    }

    /// Writes the weights that give one of the coefficients.
    pub fn coefficient(&self, index: usize, weights: &mut [f64]) {
        weights.fill(0.0);
        weights[index] = 1.0;
        self.recentre(weights);
    }
}

/// The covariance of the value at the centre and the slopes: scale²·B·M·Bᵀ.
///
/// The design times B is orthonormal under the fit's weights, so a classical variance is a sum of squares.
#[derive(Clone, Copy)]
pub(crate) struct Covariance<'a> {
    /// Sigma, or the root of a dispersion.
    pub scale: f64,
    width: usize,
    /// B by column. It is square, with zeros after the first `rank` columns and for terms without estimates.
    root: &'a [f64],
    /// M, of the same size; empty where errors are classical, and it is the identity. NaN on its diagonal marks a
    /// column of B to which a row or cluster is essential. A combination with a component along such a column has no variance.
    meat: &'a [f64],
}

impl<'a> Covariance<'a> {
    /// `values` are a [`Slot`]'s `covariance`.
    #[inline]
    pub fn new(values: &'a [f64], width: usize) -> Self {
        let (root, meat) = values[1..].split_at(width * width);
        Self { scale: values[0], width, root, meat }
    }

    pub fn is_robust(&self) -> bool {
        !self.meat.is_empty()
    }

    /// The columns of B.
    #[inline]
    pub fn root(&self) -> impl Iterator<Item = &'a [f64]> {
        self.root.chunks_exact(self.width)
    }

    /// The columns of M, each with its entry on the diagonal.
    #[inline]
    fn meat(&self) -> impl Iterator<Item = (&'a [f64], f64)> {
        self.meat.chunks_exact(self.width).enumerate().map(|(at, column)| (column, column[at]))
    }

    /// The largest entry of M, to which its rounding is in proportion.
    pub fn largest(&self) -> f64 {
        self.meat.iter().fold(0.0, |largest: f64, entry| largest.max(entry.abs()))
    }

    /// Whether a whitened combination could be estimated without any one row or cluster.
    #[inline]
    pub fn has_variance(&self, whitened: &[f64]) -> bool {
        let essential = self.meat().zip(whitened).filter(|((_, diagonal), _)| diagonal.is_nan());
        essential.map(|(_, coordinate)| coordinate * coordinate).sum::<f64>()
            <= NEGLIGIBLE_FRACTION.powi(2) * dot(whitened, whitened)
    }

    /// The covariance of a whitened combination with each column of B, over scale². It is empty if errors are classical.
    #[inline]
    pub fn times_meat(&self, whitened: &[f64]) -> impl Iterator<Item = f64> {
        self.meat().map(move |(column, diagonal)| if diagonal.is_nan() { 0.0 } else { dot(column, whitened) })
    }

    /// Writes Bᵀ·`weights`: a combination of the value at the centre and the slopes, in the orthonormal basis.
    #[inline]
    pub fn whiten(&self, weights: &[f64], out: &mut [f64]) {
        out.iter_mut().zip(self.root()).for_each(|(out, column)| *out = dot(column, weights));
    }

    /// The variance of a whitened combination, over scale². NaN if a sandwich has none for it.
    #[inline]
    pub fn variance(&self, whitened: &[f64]) -> f64 {
        let square = dot(whitened, whitened);
        if !self.is_robust() || square == 0.0 || self.scale == 0.0 {
            return square;
        }
        let variance: f64 =
            self.times_meat(whitened).zip(whitened).map(|(product, coordinate)| product * coordinate).sum();
        // Where only rows that fit exactly bear on it, the meat's rounding is left, and may have either sign.
        let trace: f64 = self.meat().map(|(_, diagonal)| diagonal.abs()).filter(|entry| !entry.is_nan()).sum();
        if variance > 64.0 * ROUNDOFF * trace * square && self.has_variance(whitened) { variance } else { f64::NAN }
    }
}

impl Fit<'_> {
    /// Whether some terms have estimates, and others none.
    #[inline]
    pub(crate) fn is_collinear(&self) -> bool {
        self.status().has_estimates() && self.estimates().iter().any(|estimate| estimate.is_nan())
    }

    /// What turns its linear predictor into the target's mean, if those differ.
    #[inline]
    pub(crate) fn inverse_link(&self) -> Option<fn(f64) -> f64> {
        self.fits.declaration.inverse_link
    }

    /// What the diagnostics of a row go by, given its linear predictor, target and residual.
    #[inline]
    pub(crate) fn diagnose(&self, predictor: f64, target: f64, residual: f64) -> RowDiagnosis {
        match self.fits.declaration.diagnose {
            Some(diagnose) => diagnose(self, predictor, target),
            None => RowDiagnosis {
                information: 1.0,
                deviance_residual: residual,
                pearson_residual: residual,
                sigma: self.sigma(),
            },
        }
    }
}

impl Slot<'_> {
    /// Writes the linear predictor of a fit whose slopes are written, and which with an intercept passes through the means.
    #[inline]
    pub fn write_predictor(&mut self, terms: &[ColumnMoments], target: &ColumnMoments) {
        let Some(([shift, offset], centre)) = self.predictor.split_first_chunk_mut() else { return };
        if self.estimates.len() == terms.len() {
            return self.predictor.fill(0.0);
        }
        (*shift, *offset) = (target.shift, target.offset);
        for ((centre, term), slope) in centre.iter_mut().zip(terms).zip(&self.estimates[1..]) {
            *centre = term.mean();
            *offset += if slope.is_nan() { 0.0 } else { slope * term.deviation(*centre) };
        }
    }

    /// Writes the scale, and returns the columns of B as zeros to fill in. `None` if no covariance is kept.
    #[inline]
    pub fn root(&mut self, scale: f64) -> Option<std::slice::ChunksExactMut<'_, f64>> {
        let (width, (stored_scale, rest)) = (self.estimates.len(), self.covariance.split_first_mut()?);
        *stored_scale = scale;
        rest.fill(0.0);
        Some(rest[..width * width].chunks_exact_mut(width))
    }

    /// After [`Self::root`], writes the meat with this lower triangle, over `sigma`², or that there is none.
    pub fn meat(&mut self, meat: Option<&DMatrix<f64>>, sigma: f64) {
        let width = self.estimates.len();
        let Some(out) = self.covariance.get_mut(1 + width * width..).filter(|out| !out.is_empty()) else { return };
        let Some(meat) = meat else { return out.fill(f64::NAN) };
        for (i, j) in (0..meat.nrows()).flat_map(|i| (0..meat.nrows()).map(move |j| (i, j))) {
            out[j * width + i] = meat[(i.max(j), i.min(j))] / sigma / sigma;
        }
    }
}
