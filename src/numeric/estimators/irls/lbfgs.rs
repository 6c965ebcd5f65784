//! Mends a curvature that is only roughly right, from how the gradient changed over the last steps: limited-memory BFGS.

use pulp::Simd;

use super::HessianFactor;
use crate::base::lanes::{Lane, Mask, Vector};

/// The steps that are remembered.
const MEMORY: usize = 8;

/// A move, by how much the gradient fell over it, and the reciprocal of their product. All are zero in a lane that
/// has forgotten it.
#[derive(Clone)]
struct Secant<S: Simd> {
    moved: Vec<Vector<S>>,
    fall: Vec<Vector<S>>,
    scale: Vector<S>,
}

pub(crate) struct Lbfgs<S: Simd> {
    /// The newest first.
    known: Vec<Secant<S>>,
    /// Where the walk last was, and the gradient there.
    point: Vec<Vector<S>>,
    gradient: Vec<Vector<S>>,
    right: Vec<Vector<S>>,
}

impl<S: Simd> Lbfgs<S> {
    pub fn new(zero: Vector<S>, width: usize) -> Self {
        let zeros = vec![zero; width];
        let known = vec![Secant { moved: zeros.clone(), fall: zeros.clone(), scale: zero }; MEMORY];
        Self { known, point: zeros.clone(), gradient: zeros.clone(), right: zeros }
    }

    /// Takes in the move to a point. A lane forgets all unless it `is_near` its optimum and the objective was concave.
    #[inline(always)]
    pub fn learn(&mut self, point: &[Vector<S>], gradient: &[Vector<S>], is_near: Mask<S>) {
        self.known.rotate_right(1);
        let Secant { moved, fall, scale } = &mut self.known[0];
        for index in 0..moved.len() {
            (moved[index], fall[index]) = (point[index] - self.point[index], self.gradient[index] - gradient[index]);
            (self.point[index], self.gradient[index]) = (point[index], gradient[index]);
        }
        let curvature = product(moved, fall);
        let holds = is_near & curvature.splat(f64::MIN_POSITIVE).below(curvature);
        *scale = curvature.recip();
        for secant in &mut self.known {
            secant.scale = secant.scale.only(holds);
            for value in &mut secant.moved {
                *value = value.only(holds);
            }
            for value in &mut secant.fall {
                *value = value.only(holds);
            }
        }
    }

    /// Writes the step from the last point, which is that of `rough` where nothing is remembered. Returns the slope
    /// along it.
    #[inline(always)]
    pub fn solve(&mut self, rough: &HessianFactor<S>, step: &mut [Vector<S>]) -> Vector<S> {
        let mut shares = [self.gradient[0]; MEMORY];
        self.right.copy_from_slice(&self.gradient);
        for (secant, share) in self.known.iter().zip(&mut shares) {
            *share = secant.scale * product(&secant.moved, &self.right);
            add_multiple(&mut self.right, -*share, &secant.fall);
        }
        rough.solve(&self.right, step);
        for (secant, &share) in self.known.iter().zip(&shares).rev() {
            add_multiple(step, share - secant.scale * product(&secant.fall, step), &secant.moved);
        }
        product(&self.gradient, step)
    }
}

#[inline(always)]
fn product<S: Simd>(left: &[Vector<S>], right: &[Vector<S>]) -> Vector<S> {
    let mut sum = left[0].splat(0.0);
    for (left, &right) in left.iter().zip(right) {
        sum = left.mul_add(right, sum);
    }
    sum
}

#[inline(always)]
fn add_multiple<S: Simd>(sum: &mut [Vector<S>], factor: Vector<S>, values: &[Vector<S>]) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum = value.mul_add(factor, *sum);
    }
}
