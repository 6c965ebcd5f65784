//! Step control: how far each lane goes along its steps, and when it stops.
//!
//! It needs only slopes, and no value of the objective, which would cost a logarithm for each row. It could
//! be misled where a line search could not, but its caller checks the point at which it arrives.

use pulp::Simd;

use crate::base::lanes::{Lane, Mask, Vector};

/// A step of at most this size changes no row's weight enough to overshoot.
const SAFE: f64 = 0.5;

/// The share of a step that is left after it overshot.
const RETREAT: f64 = 0.25;

pub(crate) struct StepControl<S: Simd> {
    pub point: Vec<Vector<S>>,
    /// The step that led to the point, its size, and the slope along it where it began.
    last: Vec<Vector<S>>,
    pub last_size: Vector<S>,
    last_decrement: Vector<S>,
    /// The lanes that go on, and those that have stopped at an optimum.
    pub active: Mask<S>,
    pub converged: Mask<S>,
    /// How many points each lane has tried.
    pub steps: Vector<S>,
}

impl<S: Simd> StepControl<S> {
    #[inline(always)]
    pub fn new(zero: Vector<S>, length: usize) -> Self {
        let (point, none) = (vec![zero; length], !zero.is_zero());
        Self {
            last: point.clone(),
            point,
            last_size: zero,
            last_decrement: zero,
            active: none,
            converged: none,
            steps: zero,
        }
    }

    /// Sets some lanes going from where they are.
    #[inline(always)]
    pub fn begin(&mut self, lanes: Mask<S>) {
        (self.active, self.converged, self.last_size) = (lanes, self.converged & !lanes, self.last_size.splat(0.0));
    }

    /// Takes the step that was found at the point, or goes back if the last one overshot. `gain` is the
    /// objective's slope along `step`, and `size` the most that it moves a linear predictor. A lane arrives
    /// with a step that `is_last`, and gives up if it has no finite one and no way back.
    #[inline(always)]
    pub fn advance(
        &mut self,
        gradient: &[Vector<S>],
        step: &[Vector<S>],
        decrement: Vector<S>,
        size: Vector<S>,
        is_last: Mask<S>,
    ) {
        let (zero, mut slope) = (size.splat(0.0), size.splat(0.0));
        for (gradient, &last) in gradient.iter().zip(&self.last) {
            slope = gradient.mul_add(last, slope);
        }
        let is_sound = (size + decrement).abs().below(zero.splat(f64::INFINITY));
        // Past the summit, a wall shows in the slope, and a plain in a step that would go back too far.
        let is_near = (self.last_decrement * -0.9).at_most(slope) & size.at_most(self.last_size * 0.75);
        let is_fine = is_sound & (zero.at_most(slope) | is_near);
        let goes_back = self.active & !is_fine & zero.splat(SAFE).below(self.last_size);
        let goes_on = self.active & is_sound & !goes_back;
        for ((point, last), &step) in self.point.iter_mut().zip(&mut self.last).zip(step) {
            *point = *point + step.only(goes_on) - (*last * (1.0 - RETREAT)).only(goes_back);
            *last = Vector::select(goes_back, *last * RETREAT, step);
        }
        self.last_size = Vector::select(goes_back, self.last_size * RETREAT, size);
        self.last_decrement = Vector::select(goes_back, self.last_decrement * RETREAT, decrement);
        self.steps += zero.splat(1.0).only(self.active);
        let arrives = goes_on & is_last;
        (self.active, self.converged) = (goes_back | (goes_on & !arrives), self.converged | arrives);
    }
}
