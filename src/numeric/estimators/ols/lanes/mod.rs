//! Step 1 for several parts at once, a lane each. With few rows, a fit's solve and checks would
//! otherwise cost more than its products.

mod sandwich;

use nalgebra::{Const, DefaultAllocator, Dim, Dyn, allocator::Allocator};
use pulp::{Simd, WithSimd};

use super::{MomentSolver, factor::Factor};
use crate::{
    base::{
        lanes::{Lane, MOST_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::{Part, Reader},
        device::MomentSink,
        fits::{Outcome, OutputBlock, Route},
        moments::{ColumnMoments, Moments, Summed},
        spec::{Depth, Errors, Spec},
    },
};

/// With more terms, a block seldom holds several groups, and one factor fills vectors well enough.
const MOST_TERMS: usize = 32;

/// Parts that wait for a vector to fill. It allocates only while it grows.
struct Lanes<'a> {
    solver: &'a MomentSolver<'a>,
    moments: [Moments; MOST_LANES],
    places: [Place; MOST_LANES],
    waiting: usize,
    scratch: sandwich::Scratch,
    /// A part whose targets are being given a lane each.
    whole: Moments,
}

/// A part with one target.
#[derive(Clone, Copy, Default)]
struct Place {
    group: usize,
    target: usize,
    gaps: bool,
}

impl MomentSink for Lanes<'_> {
    fn buffer(&mut self) -> &mut Moments {
        &mut self.moments[self.waiting]
    }

    fn accept(&mut self, reader: &mut Reader<'_>, part: Part<'_>, route: Route, output: &mut OutputBlock<'_>) {
        let solver = self.solver;
        let (moments, Part { group, targets, gaps }) = (&self.moments[self.waiting], part);
        // Several targets share one factor as it is, which leaves only robust errors to gain.
        let gains = match solver.spec.is_robust() {
            true => solver.batch.rows_of(group).len() <= sandwich::MOST_ROWS,
            false => targets.len() == 1,
        };
        if !(solver.takes_lanes && gains && has_fit(moments)) {
            return solver.answer(part, moments, route, output);
        }
        if targets.len() > 1 {
            std::mem::swap(&mut self.whole, &mut self.moments[self.waiting]);
        }
        for (position, &target) in targets.iter().enumerate() {
            if targets.len() > 1 {
                take_target(&self.whole, position, &mut self.moments[self.waiting]);
            }
            self.places[self.waiting] = Place { group, target, gaps };
            self.waiting += 1;
            if self.waiting == MOST_LANES {
                self.flush(reader, route, output);
            }
        }
    }

    /// Writes the fits that still wait. One that fails its check climbs the ladder alone.
    fn flush(&mut self, reader: &mut Reader<'_>, route: Route, output: &mut OutputBlock<'_>) {
        let solver = self.solver;
        let (waiting, mut written) = (std::mem::take(&mut self.waiting), [false; MOST_LANES]);
        if waiting > 1 {
            let (used, spare) = self.moments.split_at_mut(waiting);
            spare.iter_mut().for_each(|moments| moments.copy(&used[0]));
            let first = self.places[0];
            self.places[waiting..].fill(first);
            let (moments, places) = (&self.moments, &self.places);
            let rows = solver.spec.is_robust().then_some((reader, &mut self.scratch));
            solver.vectors.dispatch(Together {
                solver,
                moments,
                places,
                waiting,
                route,
                output,
                written: &mut written,
                rows,
            });
        }
        for lane in (0..waiting).filter(|&lane| !written[lane]) {
            let Place { group, target, gaps } = self.places[lane];
            solver.answer(Part { group, targets: &[target], gaps }, &self.moments[lane], route, output);
        }
    }
}

impl MomentSolver<'_> {
    /// A sink that fits the parts whose moments it is given.
    pub fn sink(&self) -> Box<dyn MomentSink + '_> {
        let (moments, places, scratch, whole) = Default::default();
        Box::new(Lanes { solver: self, moments, places, waiting: 0, scratch, whole })
    }

    /// How many moments of a part with these targets [`Self::answer_together`] takes.
    pub fn lanes(&self, targets: &[usize]) -> usize {
        if self.takes_lanes && !self.spec.is_robust() && targets.len() == 1 { MOST_LANES } else { 1 }
    }

    /// Step 1 alone for one target in the output block's first groups, if there is a lane's moments for each.
    /// Tells which it answered.
    #[inline]
    pub fn answer_together(
        &self,
        target: usize,
        moments: &[Moments],
        output: &mut OutputBlock<'_>,
    ) -> [bool; MOST_LANES] {
        let mut written = [false; MOST_LANES];
        if let Some(moments) = <&[Moments; MOST_LANES]>::try_from(moments).ok().filter(|all| all.iter().all(has_fit)) {
            let (places, route) = (&std::array::from_fn(|group| Place { group, target, gaps: true }), Route::Cpu);
            self.vectors.dispatch(Together {
                solver: self,
                moments,
                places,
                waiting: MOST_LANES,
                route,
                output,
                written: &mut written,
                rows: None,
            });
        }
        written
    }
}

/// Writes the moments of one of the `whole`'s targets.
#[inline]
fn take_target(whole: &Moments, position: usize, out: &mut Moments) {
    let (terms, column) = (whole.terms, whole.terms + position);
    out.begin(terms, whole.counts, whole.columns[..terms].iter().copied().chain([whole.columns[column]]));
    out.cross[..terms * terms].copy_from_slice(&whole.cross[..terms * terms]);
    out.cross[terms * terms..].copy_from_slice(&whole.cross[column * terms..][..terms]);
}

#[inline]
fn has_fit(moments: &Moments) -> bool {
    moments.counts.rows > moments.terms && !moments.counts.negative_weight
}

/// Whether lanes can serve a ladder's fits at all.
pub(super) fn can_serve(spec: &Spec, terms: usize) -> bool {
    let most_terms = if spec.is_robust() { sandwich::MOST_TERMS } else { MOST_TERMS };
    spec.is_least_squares() && spec.errors != Errors::Clustered && terms <= most_terms
}

struct Together<'a, 'b, 'c> {
    solver: &'a MomentSolver<'a>,
    moments: &'a [Moments; MOST_LANES],
    places: &'a [Place; MOST_LANES],
    waiting: usize,
    route: Route,
    output: &'a mut OutputBlock<'b>,
    written: &'a mut [bool; MOST_LANES],
    /// For robust errors.
    rows: Option<(&'a mut Reader<'c>, &'a mut sandwich::Scratch)>,
}

impl WithSimd for Together<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        if const { S::F64_LANES > 1 } {
            for first in (0..self.waiting).step_by(S::F64_LANES) {
                // Each fixed size is compiled for each instruction set, and more terms hide their loops well.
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

impl Together<'_, '_, '_> {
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
                let (moments, places) = (&self.moments[first..][..S::F64_LANES], &self.places[first..]);
                let (solver, count) = (self.solver, (self.waiting - first).min(S::F64_LANES));
                let terms = D::from_usize(moments[0].terms).value();
                let gathered = Gathered::new(simd, moments, terms);
                let epsilon = Vector::from_fn(simd, |lane| solver.target_epsilons[places[lane].target]);
                let factor = Factor::<D, _>::of(&gathered, solver);
                let solution = factor.solve(&gathered, terms);
                let verdict = factor.judge(&solution, epsilon, solver.spec.depth == Depth::Covariance);
                let mut open = [None; MOST_LANES];
                for lane in 0..count {
                    let mut slot = self.output.slot(places[lane].group, places[lane].target);
                    match factor.write(&solution, &verdict, lane, (&moments[lane], terms), &mut slot) {
                        Some(outcome) if self.rows.is_some() && outcome.residual > 0.0 => open[lane] = Some(outcome),
                        Some(outcome) => {
                            slot.finish(outcome, self.route, None);
                            self.written[first + lane] = true;
                        }
                        None => {}
                    }
                }
                if self.rows.is_some() {
                    let solved = sandwich::Solved {
                        simd,
                        places,
                        moments,
                        inverse: factor.inverse.as_slice(),
                        mean: factor.mean.as_slice(),
                        slopes: solution.slopes.as_slice(),
                        projection: solution.projection.as_slice(),
                        pull: factor.pull,
                        level_term: factor.level_term,
                        level_value: factor.level_value,
                        weight: factor.weight,
                        factor_doubt: factor.doubt,
                        fitted_doubt: solution.fitted_doubt,
                    };
                    self.make_robust(&solved, first, open);
                }
            },
        );
    }

    /// Completes the fits from `first` on whose classical outcomes are `open`.
    #[inline(never)]
    fn make_robust<S: Simd>(
        &mut self,
        solved: &sandwich::Solved<'_, S>,
        first: usize,
        mut open: [Option<Outcome>; MOST_LANES],
    ) {
        let (Some((reader, scratch)), kind) = (&mut self.rows, self.solver.spec.errors) else { return };
        while let Some(rows) = open.iter().flatten().next().map(|outcome| outcome.count) {
            let lags = sandwich::lags(kind, rows);
            let sandwiches = solved.sandwiches(kind, lags, reader, scratch);
            for (lane, open) in open.iter_mut().enumerate().take(S::F64_LANES) {
                let is_served =
                    |outcome: &mut Outcome| outcome.count == rows || sandwich::lags(kind, outcome.count) == lags;
                let Some(classical) = open.take_if(is_served) else { continue };
                let mut slot = self.output.slot(solved.places[lane].group, solved.places[lane].target);
                if let Some(outcome) = solved.write(&sandwiches, lane, classical, &mut slot) {
                    slot.finish(outcome, self.route, None);
                    self.written[first + lane] = true;
                }
            }
        }
    }
}

/// Several parts' moments, read across.
struct Gathered<'a, S: Simd> {
    simd: S,
    terms: usize,
    rows: Vector<S>,
    weight: Vector<S>,
    columns: [&'a [ColumnMoments]; MOST_LANES],
    cross: [&'a [f64]; MOST_LANES],
}

impl<'a, S: Simd> Gathered<'a, S> {
    #[inline(always)]
    fn new(simd: S, moments: &'a [Moments], terms: usize) -> Self {
        let (mut columns, mut cross) = ([&[][..]; MOST_LANES], [&[][..]; MOST_LANES]);
        for lane in 0..S::F64_LANES {
            (columns[lane], cross[lane]) =
                (&moments[lane].columns[..=terms], &moments[lane].cross[..(terms + 1) * terms]);
        }
        let rows = Vector::from_fn(simd, |lane| moments[lane].rows());
        Self { simd, terms, rows, weight: Vector::from_fn(simd, |lane| moments[lane].counts.weight), columns, cross }
    }
}

impl<S: Simd> Summed<Vector<S>> for Gathered<'_, S> {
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
