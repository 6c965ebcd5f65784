//! What a fit says beyond its own coefficients: its value on any row, and the variance of any combination.
//!
//! Both are held about a centre of the terms, where nothing cancels between the intercept and a large
//! term such as a timestamp. The *level* is the fit's value there, and takes the intercept's place among
//! the coefficients. Without an intercept, the centre and the level are zero.

use nalgebra::DMatrix;

use super::{Fit, Slot};
use crate::{
    base::vectors::dot,
    numeric::moments::{Column, ROUNDOFF},
};

/// How much is kept of each fit. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Depth {
    #[default]
    Estimates,
    Line,
    Covariance,
}

impl Depth {
    /// The values that it takes for each fit's line, and for its covariance.
    pub fn lengths(self, terms: usize, width: usize, robust: bool) -> [usize; 2] {
        let covariance = 1 + width * width * (1 + usize::from(robust));
        [usize::from(self >= Self::Line) * (2 + terms), usize::from(self >= Self::Covariance) * covariance]
    }
}

/// A fit's linear predictor: the level, plus each slope times its term's distance from the centre.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    /// In two parts, the larger first, so that residuals keep their digits under a large target.
    pub level: [f64; 2],
    pub centre: &'a [f64],
    /// NaN for a term that has no estimate.
    pub slopes: &'a [f64],
}

impl<'a> Line<'a> {
    /// `values` are a [`Slot`]'s `line`.
    #[inline]
    pub fn new(values: &'a [f64], estimates: &'a [f64]) -> Self {
        let centre = &values[2..];
        Self { level: [values[0], values[1]], centre, slopes: &estimates[estimates.len() - centre.len()..] }
    }

    /// Turns the weights of a combination of the coefficients into those of the level and the slopes.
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

/// The covariance of the level and the slopes: scale²·B·M·Bᵀ.
///
/// The design times B is orthonormal under the fit's weights, so a classical variance is a sum of squares.
#[derive(Clone, Copy)]
pub(crate) struct Covariance<'a> {
    /// Sigma, or the root of a dispersion.
    pub scale: f64,
    width: usize,
    /// B by column. It is square, with zeros after the first `rank` columns and for terms without estimates.
    root: &'a [f64],
    /// M, of the same size; empty where errors are classical, and it is the identity.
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

    /// The columns of M, unless it is the identity.
    #[inline]
    pub fn meat(&self) -> impl Iterator<Item = &'a [f64]> {
        self.meat.chunks_exact(self.width)
    }

    /// Writes Bᵀ·`weights`: a combination of the level and the slopes, in the orthonormal basis.
    #[inline]
    pub fn whiten(&self, weights: &[f64], out: &mut [f64]) {
        out.iter_mut().zip(self.root()).for_each(|(out, column)| *out = dot(column, weights));
    }

    /// The variance of a whitened combination, over scale².
    #[inline]
    pub fn variance(&self, whitened: &[f64]) -> f64 {
        let square = dot(whitened, whitened);
        if !self.is_robust() {
            return square;
        }
        let variance: f64 = self.meat().zip(whitened).map(|(column, share)| share * dot(column, whitened)).sum();
        // Where only rows that fit exactly bear on it, the meat's rounding is left, and may have either sign.
        let trace: f64 = self.meat.iter().step_by(self.width + 1).map(|entry| entry.abs()).sum();
        if variance.abs() <= 64.0 * ROUNDOFF * trace * square { 0.0 } else { variance }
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
        self.fits.spec.estimator().inverse_link()
    }
}

impl Slot<'_> {
    /// Writes the line of a fit whose slopes are written, and which with an intercept passes through the means.
    #[inline]
    pub fn pass_through(&mut self, terms: &[Column], target: &Column) {
        let Some(([shift, offset], centre)) = self.line.split_first_chunk_mut() else { return };
        if self.estimates.len() == terms.len() {
            return self.line.fill(0.0);
        }
        (*shift, *offset) = (target.shift, target.offset);
        for ((centre, term), slope) in centre.iter_mut().zip(terms).zip(&self.estimates[1..]) {
            *centre = term.mean();
            *offset += if slope.is_nan() { 0.0 } else { slope * term.beyond_mean(*centre) };
        }
    }

    /// Writes the scale, and returns the columns of B as zeros to fill in. `None` if no covariance is kept.
    #[inline]
    pub fn root(&mut self, scale: f64) -> Option<std::slice::ChunksExactMut<'_, f64>> {
        let (width, (own, rest)) = (self.estimates.len(), self.covariance.split_first_mut()?);
        *own = scale;
        rest.fill(0.0);
        Some(rest[..width * width].chunks_exact_mut(width))
    }

    /// After [`Self::root`], writes the lower triangle of a sandwich's meat over `sigma`², or that it has none.
    pub fn meat(&mut self, meat: Option<&DMatrix<f64>>, sigma: f64) {
        let width = self.estimates.len();
        let Some(own) = self.covariance.get_mut(1 + width * width..).filter(|own| !own.is_empty()) else { return };
        let Some(meat) = meat else { return own.fill(f64::NAN) };
        for (i, j) in (0..meat.nrows()).flat_map(|i| (0..meat.nrows()).map(move |j| (i, j))) {
            own[j * width + i] = meat[(i.max(j), i.min(j))] / sigma / sigma;
        }
    }
}
