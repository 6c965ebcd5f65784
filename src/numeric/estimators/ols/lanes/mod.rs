//! Least squares by Cholesky for several parts at once, one in each SIMD lane. With few rows, a fit's solve and
//! accuracy tests would otherwise cost more than its products.

mod sandwich;

use nalgebra::{Const, DefaultAllocator, Dim, Dyn, allocator::Allocator};
use pulp::{Simd, WithSimd};

use super::{MomentSolver, factor::Factor};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::{Part, Reader},
        device::MomentSink,
        fits::{Outcome, OutputBlock, Route},
        moments::{ColumnMoments, MomentAccess, Moments},
        spec::{Depth, Spec},
    },
};

/// With more terms, a block seldom holds several groups, and one factor fills vectors well enough.
const MAX_TERMS: usize = 32;

/// Parts that wait for a vector to fill. It allocates only while it grows.
struct LaneSink<'a> {
    solver: &'a MomentSolver<'a>,
    moments: [Moments; MAX_LANES],
    parts: [LanePart; MAX_LANES],
    waiting: usize,
    scratch: sandwich::LaneScratch,
    /// The moments of a part whose targets are being given a lane each.
    shared: Moments,
}

/// A part with one target.
#[derive(Clone, Copy, Default)]
struct LanePart {
    group: usize,
    target: usize,
    gaps: bool,
}

impl MomentSink for LaneSink<'_> {
    fn buffer(&mut self) -> &mut Moments {
        &mut self.moments[self.waiting]
    }

    fn accept(&mut self, reader: &mut Reader<'_>, part: Part<'_>, route: Route, output: &mut OutputBlock<'_>) {
        let solver = self.solver;
        let (moments, Part { group, targets, gaps }) = (&self.moments[self.waiting], part);
        // Several targets already share one factor, so lanes make only their robust errors faster.
        let is_faster = match solver.spec.is_robust() {
            true => solver.batch.rows_of(group).len() <= sandwich::MAX_ROWS,
            false => targets.len() == 1,
        };
        if !(solver.takes_lanes && is_faster && has_fit(moments)) {
            return solver.fit_part(part, moments, route, output);
        }
        if targets.len() > 1 {
            std::mem::swap(&mut self.shared, &mut self.moments[self.waiting]);
        }
        for (position, &target) in targets.iter().enumerate() {
            if targets.len() > 1 {
                take_target(&self.shared, position, &mut self.moments[self.waiting]);
            }
            self.parts[self.waiting] = LanePart { group, target, gaps };
            self.waiting += 1;
            if self.waiting == MAX_LANES {
                self.flush(reader, route, output);
            }
        }
    }

    /// Writes the fits that still wait. One that could have under 9 digits is fitted again alone.
    fn flush(&mut self, reader: &mut Reader<'_>, route: Route, output: &mut OutputBlock<'_>) {
        let (solver, count, mut written) = (self.solver, std::mem::take(&mut self.waiting), [false; MAX_LANES]);
        if count > 1 {
            let (used, spare) = self.moments.split_at_mut(count);
            spare.iter_mut().for_each(|moments| moments.copy(&used[0]));
            let first = self.parts[0];
            self.parts[count..].fill(first);
            let (moments, parts, written) = (&self.moments, &self.parts, &mut written);
            let rows = solver.spec.is_robust().then_some((reader, &mut self.scratch));
            solver.vectors.dispatch(LaneSolve { solver, moments, parts, count, route, output, written, rows });
        }
        for lane in (0..count).filter(|&lane| !written[lane]) {
            let LanePart { group, target, gaps } = self.parts[lane];
            solver.fit_part(Part { group, targets: &[target], gaps }, &self.moments[lane], route, output);
        }
    }
}

impl MomentSolver<'_> {
    /// A sink that fits the parts whose moments it is given.
    pub fn sink(&self) -> Box<dyn MomentSink + '_> {
        let (moments, parts, scratch, shared) = Default::default();
        Box::new(LaneSink { solver: self, moments, parts, waiting: 0, scratch, shared })
    }

    /// How many moments of a part with these targets [`Self::fit_in_lanes`] takes.
    pub fn lanes(&self, targets: &[usize]) -> usize {
        if self.takes_lanes && !self.spec.is_robust() && targets.len() == 1 { MAX_LANES } else { 1 }
    }

    /// Fits one target in the output block's first groups by Cholesky alone, if there are moments for every lane. Tells
    /// which fits it wrote.
    #[inline]
    pub fn fit_in_lanes(&self, target: usize, moments: &[Moments], output: &mut OutputBlock<'_>) -> [bool; MAX_LANES] {
        let mut written = [false; MAX_LANES];
        if let Ok(moments) = <&[Moments; MAX_LANES]>::try_from(moments)
            && moments.iter().all(has_fit)
        {
            let (parts, route) = (&std::array::from_fn(|group| LanePart { group, target, gaps: true }), Route::Cpu);
            let (solver, count, written) = (self, MAX_LANES, &mut written);
            self.vectors.dispatch(LaneSolve { solver, moments, parts, count, route, output, written, rows: None });
        }
        written
    }
}

/// Writes the moments of one target of `shared`.
#[inline]
fn take_target(shared: &Moments, position: usize, out: &mut Moments) {
    let (terms, column) = (shared.terms, shared.terms + position);
    out.begin(terms, shared.counts, shared.columns[..terms].iter().copied().chain([shared.columns[column]]));
    out.cross[..terms * terms].copy_from_slice(&shared.cross[..terms * terms]);
    out.cross[terms * terms..].copy_from_slice(&shared.cross[column * terms..][..terms]);
}

#[inline]
fn has_fit(moments: &Moments) -> bool {
    moments.counts.rows > moments.terms && !moments.counts.negative_weight
}

/// Whether lanes can serve such fits at all.
pub(super) fn can_serve(spec: &Spec, terms: usize) -> bool {
    let max_terms = if spec.is_robust() { sandwich::MAX_TERMS } else { MAX_TERMS };
    spec.is_least_squares() && !spec.errors.is_clustered() && terms <= max_terms
}

/// Fits the first `count` of some parts, and marks those that it has `written`. Its other lanes must hold valid copies.
struct LaneSolve<'a, 'b, 'c> {
    solver: &'a MomentSolver<'a>,
    moments: &'a [Moments; MAX_LANES],
    parts: &'a [LanePart; MAX_LANES],
    count: usize,
    route: Route,
    output: &'a mut OutputBlock<'b>,
    written: &'a mut [bool; MAX_LANES],
    /// For robust errors.
    rows: Option<(&'a mut Reader<'c>, &'a mut sandwich::LaneScratch)>,
}

impl WithSimd for LaneSolve<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        if const { S::F64_LANES > 1 } {
            for first in (0..self.count).step_by(S::F64_LANES) {
                // Each fixed size is compiled for each instruction set, and with more terms the loops cost little.
                match self.solver.term_epsilons.len() {
                    1 => self.solve::<S, Const<1>>(simd, first),
                    2 => self.solve::<S, Const<2>>(simd, first),
                    3 => self.solve::<S, Const<3>>(simd, first),
                    4 => self.solve::<S, Const<4>>(simd, first),
                    _ => self.solve::<S, Dyn>(simd, first),
                }
            }
        }
    }
}

impl LaneSolve<'_, '_, '_> {
    /// Solves a vector's width of parts from `first` on.
    #[inline(never)]
    fn solve<S: Simd, D: Dim>(&mut self, simd: S, first: usize)
    where
        DefaultAllocator: Allocator<D, D> + Allocator<D>,
    {
        compiled_for(
            simd,
            #[inline(always)]
            || {
                let (moments, parts) = (&self.moments[first..][..S::F64_LANES], &self.parts[first..]);
                let (solver, count) = (self.solver, (self.count - first).min(S::F64_LANES));
                let terms = D::from_usize(moments[0].terms).value();
                let lane_moments = LaneMoments::new(simd, moments, terms);
                let epsilon = Vector::from_fn(simd, |lane| solver.target_epsilons[parts[lane].target]);
                let factor = Factor::<D, _>::of(&lane_moments, solver);
                let solution = factor.solve(&lane_moments, terms);
                let figures = factor.verify(&solution, epsilon, solver.spec.depth == Depth::Covariance);
                let mut pending = [None; MAX_LANES];
                for lane in 0..count {
                    let mut slot = self.output.slot(parts[lane].group, parts[lane].target);
                    match factor.write(&solution, &figures, lane, (&moments[lane], terms), &mut slot) {
                        Some(outcome) if self.rows.is_some() && outcome.residual > 0.0 => pending[lane] = Some(outcome),
                        Some(outcome) => {
                            slot.finish(outcome, self.route, None);
                            self.written[first + lane] = true;
                        }
                        None => {}
                    }
                }
                if self.rows.is_some() {
                    let fits = sandwich::LaneFits { simd, parts, moments, fit: factor.whitened(&solution) };
                    self.write_sandwiches(&fits, first, pending);
                }
            },
        );
    }

    /// Replaces the classical errors of the `pending` fits from `first` on. Each number of lags takes a pass of its own.
    #[inline(never)]
    fn write_sandwiches<S: Simd>(
        &mut self,
        fits: &sandwich::LaneFits<'_, S>,
        first: usize,
        mut pending: [Option<Outcome>; MAX_LANES],
    ) {
        let (Some((reader, scratch)), kind) = (&mut self.rows, self.solver.spec.errors) else { return };
        while let Some(rows) = pending.iter().flatten().next().map(|outcome| outcome.count) {
            let lags = sandwich::lags(kind, rows);
            let sandwiches = fits.sandwiches(kind, lags, reader, scratch);
            for (lane, pending) in pending.iter_mut().enumerate().take(S::F64_LANES) {
                let has_same_lags =
                    |outcome: &mut Outcome| outcome.count == rows || sandwich::lags(kind, outcome.count) == lags;
                let Some(classical) = pending.take_if(has_same_lags) else { continue };
                let mut slot = self.output.slot(fits.parts[lane].group, fits.parts[lane].target);
                if let Some(outcome) = fits.write(&sandwiches, lane, classical, &mut slot) {
                    slot.finish(outcome, self.route, None);
                    self.written[first + lane] = true;
                }
            }
        }
    }
}

/// Several parts' moments, read as vectors with a lane for each part.
struct LaneMoments<'a, S: Simd> {
    simd: S,
    terms: usize,
    rows: Vector<S>,
    weight: Vector<S>,
    columns: [&'a [ColumnMoments]; MAX_LANES],
    cross: [&'a [f64]; MAX_LANES],
}

impl<'a, S: Simd> LaneMoments<'a, S> {
    #[inline(always)]
    fn new(simd: S, moments: &'a [Moments], terms: usize) -> Self {
        let (mut columns, mut cross) = ([&[][..]; MAX_LANES], [&[][..]; MAX_LANES]);
        for lane in 0..S::F64_LANES {
            (columns[lane], cross[lane]) =
                (&moments[lane].columns[..=terms], &moments[lane].cross[..(terms + 1) * terms]);
        }
        let rows = Vector::from_fn(simd, |lane| moments[lane].rows());
        Self { simd, terms, rows, weight: Vector::from_fn(simd, |lane| moments[lane].counts.weight), columns, cross }
    }
}

impl<S: Simd> MomentAccess<Vector<S>> for LaneMoments<'_, S> {
    #[inline(always)]
    fn rows(&self) -> Vector<S> {
        self.rows
    }

    #[inline(always)]
    fn weight(&self) -> Vector<S> {
        self.weight
    }

    #[inline(always)]
    fn column(&self, column: usize) -> ColumnMoments<Vector<S>> {
        ColumnMoments {
            shift: Vector::from_fn(self.simd, |lane| self.columns[lane][column].mean()),
            offset: self.weight.splat(0.0),
            square: Vector::from_fn(self.simd, |lane| self.columns[lane][column].square),
            error: Vector::from_fn(self.simd, |lane| self.columns[lane][column].error),
        }
    }

    #[inline(always)]
    fn product(&self, i: usize, j: usize) -> Vector<S> {
        Vector::from_fn(self.simd, |lane| self.cross[lane][j * self.terms + i])
    }
}
