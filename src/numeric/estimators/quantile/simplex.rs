//! The simplex method for quantile regression (Barrodale and Roberts 1973; Koenker and d'Orey 1987).
//!
//! The optimum is a vertex: a fit that passes through as many rows as it has coefficients, which are its basis. Each
//! pivot frees the basic row whose edge descends most steeply, and follows that edge past any number of rows to its
//! minimum, where another row enters the basis.
//!
//! **Degeneracy.** A tied row, which the fit passes through although it is not basic, gets a pseudo-random residual far
//! below all real ones, its jitter (the perturbation of Charnes 1952). So each pivot lowers the objective, and none cycles.
//!
//! **Several optima.** Along a flat edge the search descends a fixed linear function, the tilt. It thus ends at the same
//! optimum however it started, and the opposite tilt leads elsewhere if and only if there is another.

use nalgebra::DMatrix;

use super::preprocess::warm_start;
use crate::{
    base::{
        lanes::Lane,
        vectors::{add_multiple, distance, dot, length, vectorised},
    },
    numeric::{
        estimators::orthonormal::{OrthonormalRows, pseudo_random},
        linalg::gram::write_combination,
    },
};

/// The size of a tied row's jitter, and a bound on what pivots among tied rows can make of it.
pub(super) const JITTER: f64 = 1e-250;
pub(super) const TIED: f64 = 1e-200;

/// A row z is tied if |residual| ≤ `TIE_MARGIN`·ε·‖z‖₁·path_length, where ε is the rows' relative error.
const TIE_MARGIN: f64 = 4.0;

/// An edge e is flat if |slope| ≤ `FLAT_MARGIN`·ε·‖scores‖·‖e‖.
const FLAT_MARGIN: f64 = 32.0;

/// A flat edge ends at the first row whose fitted value moves by this fraction of what a typical one does.
const MIN_PIVOT: f64 = 1e-9;

/// The basis is inverted afresh after this many pivots, or after as many as it has rows if that is more.
const REINVERT_AFTER: usize = 64;

/// An optimum. The fields that it shares with a [`SearchResult`](super::SearchResult) have the same meanings.
pub(super) struct Vertex {
    pub point: Vec<f64>,
    pub basis: Vec<usize>,
    pub residuals: Vec<f64>,
    /// The dual solution: τ or τ − 1 by the sign of the residual or jitter, and between those for a basic row.
    pub scores: Vec<f64>,
    pub error_bound: f64,
    pub gap_to_other: f64,
    pub pivots: usize,
}

/// Where a search begins: a point, its basis if that is known, and the pivots so far.
pub(super) struct SimplexStart {
    pub point: Vec<f64>,
    pub basis: Option<Vec<usize>>,
    /// Tied rows with their jitters, whose signs took pivots to find.
    pub ties: Vec<(usize, f64)>,
    pub pivots: usize,
}

impl SimplexStart {
    pub fn at(point: Vec<f64>, pivots: usize) -> Self {
        Self { point, basis: None, ties: Vec::new(), pivots }
    }
}

/// The direction in which the basic row at `index` gets a residual, while the others keep none.
#[derive(Clone, Copy)]
struct Edge {
    index: usize,
    sign: f64,
    length: f64,
    /// The objective's slope along it, and the rounding error of that.
    slope: f64,
    slope_error: f64,
}

/// A row whose residual changes sign along an edge, which raises the slope of the objective.
#[derive(Clone, Copy, Default)]
struct Crossing {
    inverse_distance: f64,
    slope_gain: f64,
    row: usize,
}

struct Simplex<'a> {
    rows: &'a OrthonormalRows<'a>,
    tau: f64,
    /// The rows that the fit passes through. The first pivots fill it.
    basis: Vec<Option<usize>>,
    /// The inverse of the basis. Column j raises the fit by 1 in basic row j, and leaves it in the others.
    edges: Vec<f64>,
    point: Vec<f64>,
    /// Zero in the basic rows, and in no others.
    residuals: Vec<f64>,
    norms: Vec<f64>,
    jitters: Vec<f64>,
    tilt: Vec<f64>,
    /// How far the point has gone since the residuals were computed afresh, which bounds their rounding error.
    path_length: f64,
    /// The last step's length over its slope, from which the next one's length is guessed.
    step_per_slope: Option<f64>,
    has_flat_edge: bool,
    pivots: usize,
    /// The scores of the basic rows at the last vertex whose edges were compared.
    basic_scores: Vec<f64>,
    /// For each row, how fast its fitted value rises along the edge.
    rises: Vec<f64>,
    /// Scratch space for each row. `choose_edge` leaves the scores of the nonbasic rows in it.
    work: Vec<f64>,
    crossings: Vec<Crossing>,
}

/// The optimum, searched from `start`. `None` if the search is cancelled, or rounding keeps it from ending.
pub(super) fn solve(rows: &OrthonormalRows<'_>, tau: f64, start: &[f64]) -> Option<Vertex> {
    search(rows, tau, start, false)
}

/// The same. `is_jittered` says that the targets are themselves jitters, and so have no ties.
pub(super) fn search(rows: &OrthonormalRows<'_>, tau: f64, start: &[f64], is_jittered: bool) -> Option<Vertex> {
    let norms = rows.norms();
    let start =
        warm_start(rows, tau, start, &norms, is_jittered).unwrap_or_else(|| SimplexStart::at(start.to_vec(), 0));
    let mut simplex = Simplex::new(rows, tau, &start, norms);
    if start.basis.is_none() {
        simplex.descend(1.0)?;
    }
    let mut error_bound = simplex.solve_afresh()?;
    let mut gap_to_other = 0.0;
    if simplex.has_flat_edge {
        let optimum = simplex.point.clone();
        simplex.descend(-1.0)?;

        gap_to_other = distance(&optimum, &simplex.point);
        simplex.descend(1.0)?;
        error_bound = simplex.solve_afresh()?;
    }
    let Simplex { point, basis, residuals, work: mut scores, basic_scores, pivots, .. } = simplex;
    let basis = Vec::from_iter(basis.into_iter().flatten());
    basis.iter().zip(basic_scores).for_each(|(&row, score)| scores[row] = score);
    Some(Vertex { point, basis, residuals, scores, error_bound, gap_to_other, pivots })
}

impl<'a> Simplex<'a> {
    fn new(rows: &'a OrthonormalRows<'a>, tau: f64, start: &SimplexStart, norms: Vec<f64>) -> Self {
        let (rank, [mut residuals, rises, work]) = (rows.rank(), [(); 3].map(|()| vec![0.0; rows.count()]));
        let jitters = Vec::from_iter((0..rows.count()).map(|row| JITTER * pseudo_random(rows.count() + row)));
        rows.write_residuals(&start.point, &mut residuals);
        residuals.iter_mut().zip(&jitters).filter(|(r, _)| r.abs() < TIED).for_each(|(r, jitter)| *r = *jitter);
        start.ties.iter().for_each(|&(row, residual)| residuals[row] = residual);
        start.basis.iter().flatten().for_each(|&row| residuals[row] = 0.0);
        Self {
            rows,
            tau,
            basis: (0..rank).map(|index| start.basis.as_ref().map(|basis| basis[index])).collect(),
            edges: (0..rank * rank).map(|at| f64::from(at % (rank + 1) == 0)).collect(),
            point: start.point.clone(),
            residuals,
            norms,
            jitters,
            // With an intercept, this prefers the lowest fit.
            tilt: (0..rank).map(|index| if index == 0 { 1.0 } else { 1e-4 * pseudo_random(index) }).collect(),
            path_length: length(&start.point),
            step_per_slope: None,
            has_flat_edge: false,
            pivots: start.pivots,
            basic_scores: vec![0.0; rank],
            rises,
            work,
            crossings: Vec::new(),
        }
    }

    /// Pivots to the optimum that minimises the tilt times `tilt_sign`.
    fn descend(&mut self, tilt_sign: f64) -> Option<()> {
        let (rank, first) = (self.rows.rank(), self.pivots);
        while let Some(edge) = self.choose_edge(tilt_sign) {
            if self.pivots - first > 10_000 + 1_000 * rank || self.rows.progress.proceed().is_err() {
                return None;
            }
            self.pivot(edge)?;
            if (self.pivots - first).is_multiple_of(REINVERT_AFTER.max(rank)) {
                self.invert_basis()?;
            }
        }
        Some(())
    }

    /// Recomputes the vertex from its basis and descends, until that takes no pivot. Returns the point's error bound.
    fn solve_afresh(&mut self) -> Option<f64> {
        for _ in 0..32 {
            let (error_bound, pivots) = (self.refresh()?, self.pivots);
            self.descend(1.0)?;
            if self.pivots == pivots {
                return Some(error_bound);
            }
        }
        None
    }

    fn invert_basis(&mut self) -> Option<()> {
        let (rank, basis) = (self.rows.rank(), self.basis.iter().flatten());
        let inverse =
            DMatrix::from_row_iterator(rank, rank, basis.flat_map(|&row| self.rows.row(row))).try_inverse()?;
        self.edges.copy_from_slice(inverse.as_slice());
        Some(())
    }

    /// Solves for the point from the basis, with one step of iterative refinement, and recomputes the residuals. Tied
    /// rows keep their signs. Returns the error bound ε·‖point‖·(the basis's condition number).
    fn refresh(&mut self) -> Option<f64> {
        self.invert_basis()?;
        let (rows, mut magnified) = (self.rows, 0.0);
        self.point.fill(0.0);
        for _ in 0..2 {
            let point = self.point.clone();
            magnified = 0.0;
            for (&row, edge) in self.basis.iter().flatten().zip(self.edges.chunks_exact(rows.rank())) {
                let fitted: f64 = rows.row(row).zip(&point).map(|(value, coordinate)| value * coordinate).sum();
                add_multiple(&mut self.point, rows.targets[row] - fitted, edge);
                magnified += self.norms[row].powi(2) * dot(edge, edge);
            }
        }
        self.path_length = length(&self.point) * (magnified / rows.rank() as f64).sqrt();
        rows.write_residuals(&self.point, &mut self.work);
        let tie = TIE_MARGIN * rows.relative_error * self.path_length;
        for (((old, &new), length), jitter) in
            self.residuals.iter_mut().zip(&self.work).zip(&self.norms).zip(&self.jitters)
        {
            let tied = if old.abs() < TIED { *old } else { jitter.copysign(*old) };
            *old = if *old == 0.0 || new.abs() <= tie * length + TIED { tied } else { new };
        }
        self.path_length.is_finite().then_some(rows.relative_error * self.path_length)
    }

    /// The edge to take next: one that fills the basis, else the steepest, else a flat one down the tilt. `None` at the
    /// optimum.
    fn choose_edge(&mut self, tilt_sign: f64) -> Option<Edge> {
        let (tau, scores, residuals) = (self.tau, &mut self.work, &self.residuals);
        let square = vectorised(
            #[inline(always)]
            || {
                let (below, above) = (tau - 1.0, tau);
                for (score, &residual) in scores.iter_mut().zip(residuals) {
                    *score = below.only(residual < 0.0) + above.only(residual > 0.0);
                }
                dot(scores, scores)
            },
        );
        let (gradient, rounding) =
            (self.rows.transpose_times(scores), FLAT_MARGIN * self.rows.relative_error * square.sqrt());
        let (is_complete, mut best, mut min_slope) = (!self.basis.contains(&None), None, f64::INFINITY);
        self.has_flat_edge = false;
        for (index, direction) in self.edges.chunks_exact(self.rows.rank()).enumerate() {
            let (along, length) = (dot(&gradient, direction), dot(direction, direction).sqrt());
            self.basic_scores[index] = -along;
            let [up, down] = match self.basis[index] {
                None => [-along, along],
                Some(_) if is_complete => [1.0 - tau - along, tau + along],
                Some(_) => continue,
            };
            let edge =
                Edge { index, sign: (down - up).signum(), length, slope: up.min(down), slope_error: rounding * length };
            self.has_flat_edge |= edge.slope <= edge.slope_error;
            let falls = edge.slope < -edge.slope_error
                || (edge.slope <= edge.slope_error && tilt_sign * edge.sign * dot(&self.tilt, direction) < 0.0);
            if (falls || !is_complete) && edge.slope / length < min_slope {
                (best, min_slope) = (Some(edge), edge.slope / length);
            }
        }
        // If the edges are not finite and the basis is incomplete, this makes the pivot fail.
        best.or((!is_complete).then_some(Edge { index: 0, sign: f64::NAN, length: 1.0, slope: 0.0, slope_error: 0.0 }))
    }

    /// Goes to the minimum along the edge. The row there enters the basis, in place of the one that the edge frees.
    fn pivot(&mut self, edge: Edge) -> Option<()> {
        let (rows, rank) = (self.rows, self.rows.rank());
        let direction = Vec::from_iter(self.edges[edge.index * rank..][..rank].iter().map(|value| edge.sign * value));
        write_combination(rows.design(), &direction, &mut self.rises);
        self.basis.iter().flatten().for_each(|&row| self.rises[row] = 0.0);
        let is_flat = edge.slope >= -edge.slope_error;
        let deficit =
            if is_flat { MIN_PIVOT * edge.length * rows.typical_norm() } else { -edge.slope - edge.slope_error / 2.0 };
        let scaled_deficit = (deficit + edge.length * rows.typical_norm()) / edge.length.powi(2);
        let row = self.line_search(
            deficit,
            self.step_per_slope.map_or(f64::INFINITY, |step_per_slope| 2.0 * step_per_slope * scaled_deficit),
        )?;
        let distance = self.residuals[row] / self.rises[row];
        let is_real = distance > TIED;
        if is_real {
            add_multiple(&mut self.point, distance, &direction);
            self.path_length += distance * edge.length;
            self.step_per_slope = Some((distance / scaled_deficit).max(self.step_per_slope.unwrap_or(0.0) / 2.0));
        }

        let (tie, count) =
            (if is_real { TIE_MARGIN * rows.relative_error * self.path_length } else { 0.0 }, rows.count());
        let (residuals, rises) = (&mut self.residuals[..count], &self.rises[..count]);
        let (norms, jitters) = (&self.norms[..count], &self.jitters[..count]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..count {
                    let (old, new, jitter) = (residuals[row], residuals[row] - distance * rises[row], jitters[row]);
                    let tied = if old.abs() < TIED { old } else { jitter };
                    residuals[row] = if new.abs() <= tie * norms[row] { tied } else { new };
                }
            },
        );
        residuals[row] = 0.0;
        if let Some(leaving) = self.basis[edge.index].replace(row) {
            residuals[leaving] = -edge.sign * distance.max(f64::MIN_POSITIVE);
        }

        let (values, pivot) = (Vec::from_iter(rows.row(row)), 1.0 / rises[row]);
        for (index, other) in self.edges.chunks_exact_mut(rank).enumerate() {
            if index == edge.index {
                other.iter_mut().zip(&direction).for_each(|(out, value)| *out = value * pivot);
            } else {
                add_multiple(other, -dot(other, &values) * pivot, &direction);
            }
        }
        self.pivots += 1;
        Some(())
    }

    /// The row at which the slope has risen by `deficit`: a weighted median of the crossings, found by selection. It is
    /// likely within the distance `guess`.
    fn line_search(&mut self, mut deficit: f64, guess: f64) -> Option<usize> {
        let (rises, residuals, slope_gains) = (&self.rises, &self.residuals, &mut self.work);
        for cutoff in [guess, 4.0 * guess, 32.0 * guess, f64::INFINITY] {
            let total = vectorised(
                #[inline(always)]
                || {
                    for ((slope_gain, &rise), &residual) in slope_gains.iter_mut().zip(rises).zip(residuals) {
                        let towards = if residual < 0.0 { -rise } else { rise };
                        *slope_gain = if residual.abs() < cutoff * towards { towards } else { 0.0 };
                    }
                    slope_gains.chunks(ONES.len()).map(|slope_gains| dot(slope_gains, &ONES)).sum::<f64>()
                },
            );
            if total >= deficit {
                break;
            }
        }
        self.crossings.clear();
        for (first, eight) in (0..).step_by(8).zip(slope_gains.chunks(8)) {
            let mut marks =
                eight.iter().rev().fold(0_u32, |marks, &slope_gain| marks << 1 | u32::from(slope_gain > 0.0));
            while marks != 0 {
                let row = first + marks.trailing_zeros() as usize;
                self.crossings.push(Crossing {
                    inverse_distance: rises[row] / residuals[row],
                    slope_gain: slope_gains[row],
                    row,
                });
                marks &= marks - 1;
            }
        }

        let mut rest = &mut self.crossings[..];
        while !rest.is_empty() {
            let by_distance = |crossing: &Crossing| !crossing.inverse_distance.to_bits();
            let (nearer, middle, farther) = rest.select_nth_unstable_by_key(rest.len() / 2, by_distance);
            let before: f64 =
                nearer.chunks(ONES.len()).map(|block| block.iter().map(|row| row.slope_gain).sum::<f64>()).sum();
            if before >= deficit {
                rest = nearer;
            } else if before + middle.slope_gain >= deficit {
                return Some(middle.row);
            } else {
                (deficit, rest) = (deficit - before - middle.slope_gain, farther);
            }
        }
        None
    }
}

/// Sums are taken in blocks of this length, so that the rounding errors of millions of equal terms do not add up.
static ONES: [f64; 512] = [1.0; 512];
