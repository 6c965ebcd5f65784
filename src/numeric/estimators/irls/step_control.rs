//! Step control: how much of each Newton step a lane takes, and when it stops.
//!
//! It is step halving, but with a factor of a quarter, and it uses only directional derivatives, since the objective's
//! value would cost a logarithm for each row. It can be misled where a line search cannot, so the caller must verify the
//! final point.

use pulp::Simd;

use super::ProposedStep;
use crate::base::lanes::{Lane, Mask, Vector};

/// A step that moves no linear predictor by more than this changes the weights too little to overshoot.
const SAFE_SIZE: f64 = 0.5;

/// The fraction of a step that is kept after it overshot.
const BACKTRACKING: f64 = 0.25;

pub(crate) struct StepControl<S: Simd> {
    pub point: Vec<Vector<S>>,
    /// The objective's gradient at the point, and the step that is proposed from there.
    pub gradient: Vec<Vector<S>>,
    pub step: Vec<Vector<S>>,
    /// The step that led to the point, with its size and its decrement.
    last: Vec<Vector<S>>,
    pub last_size: Vector<S>,
    last_decrement: Vector<S>,
    /// The lanes that still iterate, and those that have stopped at an optimum.
    pub active: Mask<S>,
    pub converged: Mask<S>,
    /// How many points each lane has tried.
    pub steps: Vector<S>,
}

impl<S: Simd> StepControl<S> {
    #[inline(always)]
    pub fn new(zero: Vector<S>, length: usize) -> Self {
        let ([point, gradient, step, last], none) = ([(); 4].map(|()| vec![zero; length]), !zero.is_zero());
        let [last_size, last_decrement, steps] = [zero; 3];
        Self { point, gradient, step, last, last_size, last_decrement, active: none, converged: none, steps }
    }

    /// Makes these lanes active, at their current points.
    #[inline(always)]
    pub fn begin(&mut self, lanes: Mask<S>) {
        (self.active, self.converged, self.last_size) = (lanes, self.converged & !lanes, self.last_size.splat(0.0));
    }

    /// Takes the proposed step, or shortens the last one if that overshot. A lane fails if its step is not finite and
    /// the last one was too small to shorten.
    #[inline(always)]
    pub fn advance(&mut self, ProposedStep { decrement, size, is_last }: ProposedStep<S>) {
        let (zero, mut slope) = (size.splat(0.0), size.splat(0.0));
        for (gradient, &last) in self.gradient.iter().zip(&self.last) {
            slope = gradient.mul_add(last, slope);
        }
        let is_finite = (size + decrement).abs().below(zero.splat(f64::INFINITY));
        // Detect an overshoot: the directional derivative at the new point is strongly negative, or the objective is so
        // flat there that Newton's step would undo the last one.
        let is_near = (self.last_decrement * -0.9).at_most(slope) & size.at_most(self.last_size * 0.75);
        let is_acceptable = is_finite & (zero.at_most(slope) | is_near);
        let backtracks = self.active & !is_acceptable & zero.splat(SAFE_SIZE).below(self.last_size);
        let advances = self.active & is_finite & !backtracks;
        for ((point, last), &step) in self.point.iter_mut().zip(&mut self.last).zip(&self.step) {
            *point = *point + step.only(advances) - (*last * (1.0 - BACKTRACKING)).only(backtracks);
            *last = Vector::select(backtracks, *last * BACKTRACKING, step);
        }
        self.last_size = Vector::select(backtracks, self.last_size * BACKTRACKING, size);
        self.last_decrement = Vector::select(backtracks, self.last_decrement * BACKTRACKING, decrement);
        self.steps += zero.splat(1.0).only(self.active);
        let converges = advances & is_last;
        (self.active, self.converged) = (backtracks | (advances & !converges), self.converged | converges);
    }
}
