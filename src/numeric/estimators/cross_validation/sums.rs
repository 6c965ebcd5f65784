//! The held-out errors of least squares from the folds' moments alone.
//!
//! Each fold is summed once. The moments of the other rows are merged from the other folds', with nothing subtracted.

use std::ops::Range;

use nalgebra::{DMatrix, DVectorView};

use super::{Candidate, FoldedRows, spectrum::RidgeSpectrum};
use crate::numeric::{
    batch::{Batch, Part, Reader},
    estimators::penalty::{NormalEquations, PathSegment},
    linalg::{double_double::Real, tolerances::ROUNDOFF},
    moments::{Accumulator, Moments, Pairwise, Row},
    spec::Penalty,
};

/// Finds every target's losses. Those of a target stay pending if the moments will not do.
pub(super) fn from_sums(rows: &FoldedRows<'_>, penalty: &Penalty, grids: &mut [Vec<Candidate>]) {
    let (batch, all) = (rows.whole(), Vec::from_iter(0..grids.len()));
    let (mut accumulator, mut reader) = (Accumulator::default(), Reader::new(&batch, 0..all.len()));
    // The moments of a fold with fewer rows than terms would take more room than its rows.
    let sum = |fold: usize| {
        (rows.rows_of(fold).len() > rows.sample.terms.len() / 2 + 4).then(|| {
            let mut moments = Box::default();
            accumulator.write_over(rows.rows_of(fold), &mut reader, Part::new(0, &all), &mut moments);
            moments
        })
    };
    let sums = (0..rows.folds()).map(sum).collect();
    grids.iter_mut().flatten().for_each(|own| own.error = 0.0);
    let strengths = grids.iter().map(|grid| grid.iter().map(|own| own.strength).collect()).collect();
    let mut folds = FoldSums { rows, batch: &batch, penalty, sums, strengths, pairwise: Pairwise::default(), grids };
    if folds.visit(0..rows.folds(), &Moments::default()).is_none() {
        grids.iter_mut().flatten().for_each(Candidate::make_pending);
    }
}

struct FoldSums<'a> {
    rows: &'a FoldedRows<'a>,
    batch: &'a Batch<'a>,
    penalty: &'a Penalty,
    /// The moments of each fold that is not short.
    sums: Vec<Option<Box<Moments>>>,
    pairwise: Pairwise,
    /// By target.
    strengths: Vec<Vec<f64>>,
    grids: &'a mut [Vec<Candidate>],
}

impl FoldSums<'_> {
    /// Adds the losses of some folds, given the moments of all the others. Halving them takes K·log K merges in all.
    fn visit(&mut self, folds: Range<usize>, others: &Moments) -> Option<()> {
        if folds.len() == 1 {
            let own = self.sum(folds);
            return self.add_losses(&own, others);
        }
        let middle = folds.start.midpoint(folds.end);
        for (half, rest) in [(folds.start..middle, middle..folds.end), (middle..folds.end, folds.start..middle)] {
            let mut moments = self.sum(rest);
            moments.merge(others);
            self.visit(half, &moments)?;
        }
        Some(())
    }

    fn sum(&mut self, folds: Range<usize>) -> Moments {
        let (sample, mut values) = (&self.rows.sample, Vec::new());
        for fold in folds {
            let next = self.pairwise.next();
            match &self.sums[fold] {
                Some(moments) => next.copy(moments),
                None => {
                    next.clear(sample.terms.len(), self.rows.epsilons.len());
                    for row in self.rows.rows_of(fold) {
                        values.clear();
                        values.extend(sample.terms.iter().chain(&sample.targets).map(|column| column[row]));
                        next.push(Row {
                            weight: sample.weights.get(row).copied().unwrap_or(1.0),
                            decay: 0.0,
                            values: &values,
                        });
                    }
                }
            }
            self.pairwise.push();
        }
        self.pairwise.total().clone()
    }

    fn add_losses(&mut self, fold: &Moments, others: &Moments) -> Option<()> {
        self.batch.progress.proceed().ok()?;
        let equations = NormalEquations::new(self.batch, others, |column| self.rows.epsilons[column])?;
        let (mut held_out, terms) = (HeldOutFold::new(fold, &equations), fold.terms);
        if self.rows.is_smooth(self.penalty) {
            let spectrum = RidgeSpectrum::new(&equations, self.penalty, &self.grids[0])?;
            for (column, grid) in (terms..).zip(&mut *self.grids) {
                self.batch.progress.proceed().ok()?;
                held_out.add_ridges(&spectrum, column, grid);
            }
            return Some(());
        }
        for ((column, grid), strengths) in (terms..).zip(&mut *self.grids).zip(&self.strengths) {
            let add = |segment: PathSegment<'_>| held_out.add_segment(&segment, column, grid);
            if equations.follow_path(self.penalty, strengths, column, add).is_none() {
                grid.iter_mut().for_each(Candidate::make_pending);
            }
        }
        Some(())
    }
}

/// The squared errors on one fold, as a quadratic in the slopes b of the other rows' fit: those about the fold's own
/// means, and its weight times (gap of y − gaps·b)².
struct HeldOutFold<'a> {
    moments: &'a Moments,
    equations: &'a NormalEquations<'a>,
    /// Its centred XᵀX in full.
    gram: Vec<f64>,
    /// For each column: how far the fold's mean lies from the point through which the fit passes.
    gaps: Vec<f64>,
    /// For each column: the roots of the errors of its products in this fold and in the others, and the error of its gap.
    errors: Vec<[f64; 3]>,
    /// Xᵀr on the fold, at the last slopes.
    scores: Vec<f64>,
    scratch: Vec<f64>,
}

impl<'a> HeldOutFold<'a> {
    fn new(moments: &'a Moments, equations: &'a NormalEquations<'a>) -> Self {
        let (terms, others) = (moments.terms, equations.moments);
        let mut gram = vec![0.0; terms * terms];
        for j in 0..terms {
            for i in 0..=j {
                [gram[j * terms + i], gram[i * terms + j]] = [moments.gram(i, j, true); 2];
            }
        }
        let (mut gaps, mut errors) = (Vec::new(), Vec::new());
        for ((own, other), summary) in moments.columns.iter().zip(&others.columns).zip(&equations.columns) {
            let gap = if equations.batch.intercept { other.distance_to(own) } else { own.mean() };
            let spread = (other.square / others.counts.weight + own.square / moments.counts.weight).sqrt();
            let [here, there] =
                [own.error + 4.0 * ROUNDOFF * own.square, summary.error + 4.0 * ROUNDOFF * summary.square];
            errors.push([here.sqrt(), there.sqrt(), 8.0 * ROUNDOFF * (gap.abs() + spread)]);
            gaps.push(gap);
        }
        Self { moments, equations, gram, gaps, errors, scores: vec![0.0; terms], scratch: Vec::new() }
    }

    /// Σ |factor|·error over the terms, for each kind of error.
    fn weighted_errors(&self, factors: &[f64]) -> [f64; 3] {
        let add = |sums: [f64; 3], (factor, errors): (&f64, &[f64; 3])| {
            [0, 1, 2].map(|at| sums[at] + factor.abs() * errors[at])
        };
        factors.iter().zip(&self.errors).fold([0.0; 3], add)
    }

    /// Adds `sign` times the centred XᵀX·`slopes` to `out`.
    fn add_product(gram: &[f64], sign: f64, slopes: &[f64], out: &mut [f64]) {
        for (column, slope) in gram.chunks_exact(slopes.len().max(1)).zip(slopes).filter(|(_, slope)| **slope != 0.0) {
            f64::add_multiple(out, sign * slope, column);
        }
    }

    /// The loss at these slopes, the error of evaluating it, and the error of the other rows' scores for a column whose
    /// own error has the root 1. It also finds the fold's scores.
    fn evaluate(&mut self, slopes: &[f64], column: usize) -> [f64; 3] {
        let (terms, weight) = (slopes.len(), self.moments.counts.weight);
        let right_side = &self.moments.cross[column * terms..][..terms];
        self.scores.copy_from_slice(right_side);
        Self::add_product(&self.gram, -1.0, slopes, &mut self.scores);
        let about_means =
            self.moments.columns[column].square - f64::dot(slopes, right_side) - f64::dot(slopes, &self.scores);
        let gap = self.gaps[column] - f64::dot(slopes, &self.gaps[..terms]);
        f64::add_multiple(&mut self.scores, weight * gap, &self.gaps[..terms]);
        let (of_terms, of_target) = (self.weighted_errors(slopes), self.errors[column]);
        let [here, there, of_gap] = [0, 1, 2].map(|at| of_terms[at] + of_target[at]);
        [about_means + weight * gap * gap, here * here + 2.0 * weight * gap.abs() * of_gap, there]
    }

    /// Adds the losses along one segment of a path.
    fn add_segment(&mut self, segment: &PathSegment<'_>, column: usize, grid: &mut [Candidate]) {
        let PathSegment { slopes, direction, factor, .. } = *segment;
        let [loss, of_evaluating, of_scores] = self.evaluate(slopes, column);
        // Errors δs in the other rows' scores move the slopes by G⁻¹δs, and so the loss by 2·(G⁻¹·scores)·δs.
        self.scratch.clear();
        self.scratch.extend(factor.terms.iter().map(|&term| self.scores[term]));
        factor.solve(&mut self.scratch);
        let sensitivity: f64 =
            factor.terms.iter().zip(&self.scratch).map(|(&term, own)| own.abs() * self.errors[term][1]).sum();
        let error = of_evaluating + 2.0 * sensitivity * of_scores;

        let (mut slope, mut curvature, mut of_direction) = (0.0, 0.0, 0.0);
        if segment.strengths.len() > 1 {
            self.scratch.clear();
            self.scratch.resize(slopes.len(), 0.0);
            Self::add_product(&self.gram, 1.0, direction, &mut self.scratch);
            let of_gap = self.moments.counts.weight * f64::dot(direction, &self.gaps[..slopes.len()]).powi(2);
            (slope, curvature) =
                (-2.0 * f64::dot(direction, &self.scores), f64::dot(direction, &self.scratch) + of_gap);
            of_direction = 2.0 * self.weighted_errors(direction)[0].powi(2) + 4.0 * ROUNDOFF * curvature;
        }
        let first = grid[segment.strengths.start].strength;
        for own in &mut grid[segment.strengths.clone()] {
            let fall = first - own.strength;
            own.loss += loss + fall * (slope + fall * curvature);
            own.error += error + 4.0 * ROUNDOFF * loss + fall * fall * of_direction;
        }
    }

    /// Adds the losses of a ridge at each of its strengths.
    fn add_ridges(&mut self, spectrum: &RidgeSpectrum, column: usize, grid: &mut [Candidate]) {
        let (terms, target) = (self.moments.terms, self.equations.columns[column]);
        let mut shrunk = DMatrix::zeros(terms, grid.len());
        spectrum.shrink(&spectrum.coordinates(self.equations, column), shrunk.as_mut_slice());
        let (slopes, mut scores) = (&spectrum.basis * &shrunk, shrunk);
        for ((own, slopes), mut scores) in
            grid.iter_mut().zip(slopes.as_slice().chunks_exact(terms)).zip(scores.column_iter_mut())
        {
            let [loss, error, _] = self.evaluate(slopes, column);
            (own.loss, own.error) = (own.loss + loss, own.error + error);
            scores.copy_from(&DVectorView::from_slice(&self.scores, terms));
        }
        // A relative error ρ of the system moves the loss by 2ρ·‖y‖·√(scoresᵀ·G⁻¹·scores).
        let whitened = scores.transpose() * &spectrum.basis;
        for (at, own) in grid.iter_mut().enumerate() {
            let square: f64 =
                whitened.row(at).iter().zip(spectrum.factors.column(at)).map(|(own, factor)| own * own * factor).sum();
            own.error += 2.0
                * (spectrum.errors[at] * target.square + target.error)
                * (square / target.square.max(f64::MIN_POSITIVE)).sqrt();
        }
    }
}
