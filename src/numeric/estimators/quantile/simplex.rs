//! A quantile fit's exact optimum, which passes through as many rows as it has coefficients.
//!
//! The search goes from one such vertex to the next. It lets go of the row whose edge falls most steeply, and follows
//! that edge past any number of rows to its lowest point, as Barrodale and Roberts do.
//!
//! **Ties.** Another row that the fit passes through gets a residual far below all others, with a scattered size and
//! sign. So each step lowers the objective, if only by that little, and no vertex comes twice.
//!
//! **Several optima.** Along a flat edge the search goes where a fixed tilt falls. It thus ends at the same optimum
//! however it started, and the opposite tilt leads elsewhere just if there is another.

use nalgebra::DMatrix;

use super::preprocess::head_start;
use crate::{
    base::{
        lanes::Lane,
        vectors::{add_multiple, dot, length, vectorised},
    },
    numeric::estimators::orthonormal::{OrthonormalRows, pseudo_random},
};

/// The size of a tied row's residual, and one above all that steps among such rows can make of it.
pub(super) const JITTER: f64 = 1e-250;
pub(super) const TIED: f64 = 1e-200;

/// A residual within this many roundings is a tie, and a slope within that many is flat.
const TIE_MARGIN: f64 = 4.0;
const FLAT_MARGIN: f64 = 32.0;

/// A flat edge ends at the first row that moves by this share of what a typical one does.
const LEAST_PIVOT: f64 = 1e-9;

/// The edges are found anew after so many steps, or as many as they are.
const FRESH_STEPS: usize = 64;

/// An optimum, with the meanings of [`SearchResult`](super::SearchResult).
pub(super) struct Vertex {
    pub point: Vec<f64>,
    pub held: Vec<usize>,
    pub residuals: Vec<f64>,
    pub error_bound: f64,
    pub gap_to_other: f64,
    pub steps: usize,
}

/// Where a search begins: a point, the rows that it passes through if those are known, and the steps so far.
pub(super) struct SimplexStart {
    pub point: Vec<f64>,
    pub held: Option<Vec<usize>>,
    /// Tied rows with their residuals, whose signs took steps to find.
    pub ties: Vec<(usize, f64)>,
    pub steps: usize,
}

impl SimplexStart {
    pub fn at(point: Vec<f64>, steps: usize) -> Self {
        Self { point, held: None, ties: Vec::new(), steps }
    }
}

/// A way to let go of one row.
#[derive(Clone, Copy)]
struct Edge {
    index: usize,
    sign: f64,
    length: f64,
    /// The objective's slope along it, and how much of that may be rounding.
    slope: f64,
    slack: f64,
}

/// A row that a step would pass: the reciprocal of its distance, and what it adds to the slope.
#[derive(Clone, Copy, Default)]
struct Crossing {
    nearness: f64,
    bend: f64,
    row: usize,
}

struct Simplex<'a> {
    frame: &'a OrthonormalRows<'a>,
    share: f64,
    /// The rows that the fit passes through, once each has been found.
    held: Vec<Option<usize>>,
    /// Column j raises the fit by 1 in held row j, and leaves it in the others.
    edges: Vec<f64>,
    point: Vec<f64>,
    /// Zero just in the held rows.
    residuals: Vec<f64>,
    lengths: Vec<f64>,
    jitters: Vec<f64>,
    tilt: Vec<f64>,
    /// How far the point has gone since the residuals were fresh, which bounds their rounding.
    path: f64,
    /// How far the last step went for its slope, from which the next one's end is guessed.
    give: Option<f64>,
    has_flat_edge: bool,
    steps: usize,
    /// For each row: how fast the fit rises along the edge, and whatever a step needs besides.
    rises: Vec<f64>,
    work: Vec<f64>,
    crossings: Vec<Crossing>,
}

/// `None` if the search is cancelled, or rounding keeps it from an end.
pub(super) fn find(frame: &OrthonormalRows<'_>, share: f64, start: &[f64]) -> Option<Vertex> {
    search(frame, share, start, false)
}

/// The same. A frame that `is_jittered` has no ties left to break.
pub(super) fn search(frame: &OrthonormalRows<'_>, share: f64, start: &[f64], is_jittered: bool) -> Option<Vertex> {
    let lengths = frame.lengths();
    let start =
        head_start(frame, share, start, &lengths, is_jittered).unwrap_or_else(|| SimplexStart::at(start.to_vec(), 0));
    let mut simplex = Simplex::new(frame, share, &start, lengths);
    if start.held.is_none() {
        simplex.descend(1.0)?;
    }
    let mut error_bound = simplex.settle()?;
    let mut gap_to_other = 0.0;
    if simplex.has_flat_edge {
        let mut gap = simplex.point.clone();
        simplex.descend(-1.0)?;
        add_multiple(&mut gap, -1.0, &simplex.point);
        gap_to_other = length(&gap);
        simplex.descend(1.0)?;
        error_bound = simplex.settle()?;
    }
    let held = simplex.held.into_iter().flatten().collect();
    Some(Vertex {
        held,
        point: simplex.point,
        residuals: simplex.residuals,
        error_bound,
        gap_to_other,
        steps: simplex.steps,
    })
}

impl<'a> Simplex<'a> {
    fn new(frame: &'a OrthonormalRows<'a>, share: f64, start: &SimplexStart, lengths: Vec<f64>) -> Self {
        let (rank, [mut residuals, rises, work]) = (frame.rank, [(); 3].map(|()| vec![0.0; frame.rows]));
        let jitters = Vec::from_iter((0..frame.rows).map(|row| JITTER * pseudo_random(frame.rows + row)));
        frame.write_residuals(&start.point, &mut residuals);
        residuals.iter_mut().zip(&jitters).filter(|(own, _)| own.abs() < TIED).for_each(|(own, jitter)| *own = *jitter);
        start.ties.iter().for_each(|&(row, residual)| residuals[row] = residual);
        start.held.iter().flatten().for_each(|&row| residuals[row] = 0.0);
        Self {
            frame,
            share,
            held: (0..rank).map(|index| start.held.as_ref().map(|held| held[index])).collect(),
            edges: (0..rank * rank).map(|at| f64::from(at % (rank + 1) == 0)).collect(),
            point: start.point.clone(),
            residuals,
            lengths,
            jitters,
            // With an intercept, this prefers the lowest fit.
            tilt: (0..rank).map(|index| if index == 0 { 1.0 } else { 1e-4 * pseudo_random(index) }).collect(),
            path: length(&start.point),
            give: None,
            has_flat_edge: false,
            steps: start.steps,
            rises,
            work,
            crossings: Vec::new(),
        }
    }

    /// Goes to the optimum that is lowest under the tilt times `lean`.
    fn descend(&mut self, lean: f64) -> Option<()> {
        let (rank, first) = (self.frame.rank, self.steps);
        while let Some(edge) = self.steepest(lean) {
            if self.steps - first > 10_000 + 1_000 * rank || self.frame.progress.proceed().is_err() {
                return None;
            }
            self.follow(edge)?;
            if (self.steps - first).is_multiple_of(FRESH_STEPS.max(rank)) {
                self.find_edges()?;
            }
        }
        Some(())
    }

    /// Starts again from the held rows alone until they prove optimal, and returns the point's error_bound.
    fn settle(&mut self) -> Option<f64> {
        for _ in 0..32 {
            let (error_bound, steps) = (self.refresh()?, self.steps);
            self.descend(1.0)?;
            if self.steps == steps {
                return Some(error_bound);
            }
        }
        None
    }

    fn find_edges(&mut self) -> Option<()> {
        let (rank, held) = (self.frame.rank, self.held.iter().flatten());
        let inverse =
            DMatrix::from_row_iterator(rank, rank, held.flat_map(|&row| self.frame.row(row))).try_inverse()?;
        self.edges.copy_from_slice(inverse.as_slice());
        Some(())
    }

    /// Rids the point and the residuals of the steps' rounding. Tied rows keep their sides.
    fn refresh(&mut self) -> Option<f64> {
        self.find_edges()?;
        let (frame, mut magnified) = (self.frame, 0.0);
        self.point.fill(0.0);
        for _ in 0..2 {
            let point = self.point.clone();
            magnified = 0.0;
            for (&row, edge) in self.held.iter().flatten().zip(self.edges.chunks_exact(frame.rank)) {
                let fitted: f64 = frame.row(row).zip(&point).map(|(value, own)| value * own).sum();
                add_multiple(&mut self.point, frame.targets[row] - fitted, edge);
                magnified += self.lengths[row].powi(2) * dot(edge, edge);
            }
        }
        self.path = length(&self.point) * (magnified / frame.rank as f64).sqrt();
        frame.write_residuals(&self.point, &mut self.work);
        let tie = TIE_MARGIN * frame.relative_error * self.path;
        for (((old, &new), length), jitter) in
            self.residuals.iter_mut().zip(&self.work).zip(&self.lengths).zip(&self.jitters)
        {
            let tied = if old.abs() < TIED { *old } else { jitter.copysign(*old) };
            *old = if *old == 0.0 || new.abs() <= tie * length + TIED { tied } else { new };
        }
        self.path.is_finite().then_some(frame.relative_error * self.path)
    }

    /// The edge to take next: one that finds a missing row, else the steepest, else a flat one down the tilt.
    fn steepest(&mut self, lean: f64) -> Option<Edge> {
        let (share, scores, residuals) = (self.share, &mut self.work, &self.residuals);
        let square = vectorised(
            #[inline(always)]
            || {
                let (below, above) = (share - 1.0, share);
                for (score, &residual) in scores.iter_mut().zip(residuals) {
                    *score = below.only(residual < 0.0) + above.only(residual > 0.0);
                }
                dot(scores, scores)
            },
        );
        let (pull, rounding) = (self.frame.project(scores), FLAT_MARGIN * self.frame.relative_error * square.sqrt());
        let (is_whole, mut best, mut least) = (!self.held.contains(&None), None, f64::INFINITY);
        self.has_flat_edge = false;
        for (index, direction) in self.edges.chunks_exact(self.frame.rank).enumerate() {
            let (along, length) = (dot(&pull, direction), dot(direction, direction).sqrt());
            let [up, down] = match self.held[index] {
                None => [-along, along],
                Some(_) if is_whole => [1.0 - share - along, share + along],
                Some(_) => continue,
            };
            let edge =
                Edge { index, sign: (down - up).signum(), length, slope: up.min(down), slack: rounding * length };
            self.has_flat_edge |= edge.slope <= edge.slack;
            let falls = edge.slope < -edge.slack
                || (edge.slope <= edge.slack && lean * edge.sign * dot(&self.tilt, direction) < 0.0);
            if (falls || !is_whole) && edge.slope / length < least {
                (best, least) = (Some(edge), edge.slope / length);
            }
        }
        // Edges that are not finite lead nowhere, which the step then finds.
        best.or((!is_whole).then_some(Edge { index: 0, sign: f64::NAN, length: 1.0, slope: 0.0, slack: 0.0 }))
    }

    /// Goes to the edge's lowest point, and holds the row there in place of the one that it lets go.
    fn follow(&mut self, edge: Edge) -> Option<()> {
        let (frame, rank) = (self.frame, self.frame.rank);
        let direction = Vec::from_iter(self.edges[edge.index * rank..][..rank].iter().map(|value| edge.sign * value));
        frame.combine(&direction, &mut self.rises);
        self.held.iter().flatten().for_each(|&row| self.rises[row] = 0.0);
        let is_flat = edge.slope >= -edge.slack;
        let fall =
            if is_flat { LEAST_PIVOT * edge.length * frame.row_length() } else { -edge.slope - edge.slack / 2.0 };
        let scaled_fall = (fall + edge.length * frame.row_length()) / edge.length.powi(2);
        let row = self.lowest(fall, self.give.map_or(f64::INFINITY, |give| 2.0 * give * scaled_fall))?;
        let distance = self.residuals[row] / self.rises[row];
        let is_real = distance > TIED;
        if is_real {
            add_multiple(&mut self.point, distance, &direction);
            self.path += distance * edge.length;
            self.give = Some((distance / scaled_fall).max(self.give.unwrap_or(0.0) / 2.0));
        }

        let (tie, rows) = (if is_real { TIE_MARGIN * frame.relative_error * self.path } else { 0.0 }, frame.rows);
        let (residuals, rises) = (&mut self.residuals[..rows], &self.rises[..rows]);
        let (lengths, jitters) = (&self.lengths[..rows], &self.jitters[..rows]);
        vectorised(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (old, new, jitter) = (residuals[row], residuals[row] - distance * rises[row], jitters[row]);
                    let tied = if old.abs() < TIED { old } else { jitter };
                    residuals[row] = if new.abs() <= tie * lengths[row] { tied } else { new };
                }
            },
        );
        residuals[row] = 0.0;
        if let Some(freed) = self.held[edge.index].replace(row) {
            residuals[freed] = -edge.sign * distance.max(f64::MIN_POSITIVE);
        }

        let (values, pivot) = (Vec::from_iter(frame.row(row)), 1.0 / rises[row]);
        for (index, other) in self.edges.chunks_exact_mut(rank).enumerate() {
            if index == edge.index {
                other.iter_mut().zip(&direction).for_each(|(out, value)| *out = value * pivot);
            } else {
                add_multiple(other, -dot(other, &values) * pivot, &direction);
            }
        }
        self.steps += 1;
        Some(())
    }

    /// The row at which the slope has risen by `fall`, which is likely within the distance `guess`.
    fn lowest(&mut self, mut fall: f64, guess: f64) -> Option<usize> {
        let (rises, residuals, bends) = (&self.rises, &self.residuals, &mut self.work);
        for reach in [guess, 4.0 * guess, 32.0 * guess, f64::INFINITY] {
            let total = vectorised(
                #[inline(always)]
                || {
                    for ((bend, &rise), &residual) in bends.iter_mut().zip(rises).zip(residuals) {
                        let towards = if residual < 0.0 { -rise } else { rise };
                        *bend = if residual.abs() < reach * towards { towards } else { 0.0 };
                    }
                    bends.chunks(ONES.len()).map(|bends| dot(bends, &ONES)).sum::<f64>()
                },
            );
            if total >= fall {
                break;
            }
        }
        self.crossings.clear();
        for (first, eight) in (0..).step_by(8).zip(bends.chunks(8)) {
            let mut marks = eight.iter().rev().fold(0_u32, |marks, &bend| marks << 1 | u32::from(bend > 0.0));
            while marks != 0 {
                let row = first + marks.trailing_zeros() as usize;
                self.crossings.push(Crossing { nearness: rises[row] / residuals[row], bend: bends[row], row });
                marks &= marks - 1;
            }
        }

        let mut rest = &mut self.crossings[..];
        while !rest.is_empty() {
            let by_distance = |crossing: &Crossing| !crossing.nearness.to_bits();
            let (nearer, own, farther) = rest.select_nth_unstable_by_key(rest.len() / 2, by_distance);
            let before: f64 = nearer.chunks(ONES.len()).map(|own| own.iter().map(|own| own.bend).sum::<f64>()).sum();
            if before >= fall {
                rest = nearer;
            } else if before + own.bend >= fall {
                return Some(own.row);
            } else {
                (fall, rest) = (fall - before - own.bend, farther);
            }
        }
        None
    }
}

/// Sums go by runs of this length, so that millions of equal terms do not add up their rounding.
static ONES: [f64; 512] = [1.0; 512];
