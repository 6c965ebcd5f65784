//! Minimises ½·bᵀ(G + L₂)b − cᵀb + Σ l1ⱼ·|bⱼ|, where G has a unit diagonal.
//!
//! A sweep of coordinate descent chooses which terms are active and with what signs. Newton steps
//! then solve for those exactly, stopping wherever one reaches zero. Descent alone would crawl
//! along correlated terms; together they end after a few rounds, on the exact optimum.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

use crate::base::vectors::{add_multiple, dot};

/// Keeps the Newton system definite where active terms are dependent. Later rounds undo its pull.
const DAMPING: f64 = 1e-14;

/// The optimality conditions hold to this, relative to the terms of the gradient.
const TOLERANCE: f64 = 1e-14;

const MOST_ROUNDS: usize = 500;

pub(super) struct Problem {
    /// A term whose diagonal entry is zero stays at zero.
    pub gram: DMatrix<f64>,
    pub cross: DVector<f64>,
    pub l1: DVector<f64>,
    pub l2: DVector<f64>,
    pub non_negative: bool,
}

pub(super) struct Optimum {
    pub coefficients: Vec<f64>,
    /// The share of the target's sum of squares that they explain.
    pub explained: f64,
    /// Of the active terms with their ridge, as for least squares.
    pub condition: f64,
    pub converged: bool,
}

/// The factor of the active terms' system, scaled to a unit diagonal.
struct Active {
    terms: Vec<usize>,
    scales: Vec<f64>,
    factor: Cholesky<f64, Dyn>,
}

impl Problem {
    pub fn solve(&self) -> Optimum {
        let terms = self.cross.len();
        let mut coefficients = vec![0.0; terms];
        let (mut active, mut converged) = (None, false);
        for _ in 0..MOST_ROUNDS {
            self.sweep(&mut coefficients);
            while self.step(&mut coefficients, &mut active) {}
            let size: f64 = 1.0 + coefficients.iter().map(|value| value.abs()).sum::<f64>();
            converged = (0..terms).all(|term| self.violation(&coefficients, term) <= TOLERANCE * size);
            if converged {
                break;
            }
        }
        let explained =
            |term: usize| coefficients[term] * (2.0 * self.cross[term] - dot(self.column(term), &coefficients));
        let condition = active.map_or(1.0, |active: Active| {
            let mut inverse = DMatrix::identity(active.terms.len(), active.terms.len());
            active.factor.l_dirty().solve_lower_triangular_mut(&mut inverse);
            (1.0 + (inverse.norm_squared() - active.terms.len() as f64).max(0.0)).sqrt()
        });
        Optimum { explained: (0..terms).map(explained).sum(), condition, converged, coefficients }
    }

    fn column(&self, term: usize) -> &[f64] {
        &self.gram.as_slice()[term * self.cross.len()..][..self.cross.len()]
    }

    fn curvature(&self, term: usize) -> f64 {
        self.gram[(term, term)] + self.l2[term]
    }

    /// The downhill slope of the smooth part.
    fn slope(&self, coefficients: &[f64], term: usize) -> f64 {
        self.cross[term] - dot(self.column(term), coefficients) - self.l2[term] * coefficients[term]
    }

    /// What is left of a slope at zero after the lasso and the bound.
    fn shrink(&self, slope: f64, term: usize) -> f64 {
        if slope < 0.0 && self.non_negative { 0.0 } else { (slope.abs() - self.l1[term]).max(0.0).copysign(slope) }
    }

    fn violation(&self, coefficients: &[f64], term: usize) -> f64 {
        let slope = self.slope(coefficients, term);
        match coefficients[term] {
            0.0 => self.shrink(slope, term).abs(),
            value => (slope - self.l1[term].copysign(value)).abs(),
        }
    }

    fn sweep(&self, coefficients: &mut [f64]) {
        for term in (0..coefficients.len()).filter(|&term| self.gram[(term, term)] > 0.0) {
            coefficients[term] = 0.0;
            let pull = self.shrink(self.slope(coefficients, term), term);
            // A twin of an active term is pulled by rounding alone, and stays out.
            if pull.abs() > TOLERANCE / 2.0 {
                coefficients[term] = pull / self.curvature(term);
            }
        }
    }

    /// One Newton step on the terms that are not zero. Tells whether it stopped short at a zero.
    fn step(&self, coefficients: &mut [f64], active: &mut Option<Active>) -> bool {
        let terms: Vec<usize> = (0..coefficients.len()).filter(|&term| coefficients[term] != 0.0).collect();
        if active.as_ref().is_none_or(|active| active.terms != terms) {
            *active = self.factorise(terms);
        }
        let Some(Active { terms, scales, factor }) = active else { return false };
        let downhill =
            |at: usize| self.slope(coefficients, terms[at]) - self.l1[terms[at]].copysign(coefficients[terms[at]]);
        let mut change = DVector::from_fn(terms.len(), |at, _| downhill(at) * scales[at]);
        factor.solve_mut(&mut change);

        let (mut length, mut blocking) = (1.0, None);
        let mut direction = vec![0.0; coefficients.len()];
        for (at, &term) in terms.iter().enumerate() {
            direction[term] = change[at] * scales[at];
            let to_zero = -coefficients[term] / direction[term];
            if (self.non_negative || self.l1[term] > 0.0) && to_zero > 0.0 && to_zero <= length {
                (length, blocking) = (to_zero, Some(term));
            }
        }
        add_multiple(coefficients, length, &direction);
        blocking.inspect(|&term| coefficients[term] = 0.0).is_some()
    }

    fn factorise(&self, terms: Vec<usize>) -> Option<Active> {
        let scales: Vec<f64> = terms.iter().map(|&term| self.curvature(term).sqrt().recip()).collect();
        let system = |damping: f64| {
            DMatrix::from_fn(terms.len(), terms.len(), |i, j| {
                if i == j { 1.0 + damping } else { self.gram[(terms[i], terms[j])] * scales[i] * scales[j] }
            })
        };
        // With more terms than rows, rounding can leave the Gram matrix slightly indefinite.
        let factor = [1.0, 1e2, 1e4].into_iter().find_map(|more| Cholesky::new(system(DAMPING * more)))?;
        Some(Active { terms, scales, factor })
    }
}
