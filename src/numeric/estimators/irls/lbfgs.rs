//! Limited-memory BFGS (L-BFGS: Nocedal 1980), which corrects an approximate Hessian by the gradient's changes over the
//! last steps.

use pulp::Simd;

use super::HessianFactor;
use crate::base::lanes::{Lane, Mask, Vector};

/// The steps that are remembered.
const MEMORY: usize = 8;

/// A step s, the decrease y of the gradient over it, and 1 / sᵀy. All are zero in a lane that has discarded the pair.
#[derive(Clone)]
struct CurvaturePair<S: Simd> {
    point_change: Vec<Vector<S>>,
    gradient_change: Vec<Vector<S>>,
    scale: Vector<S>,
}

pub(crate) struct Lbfgs<S: Simd> {
    /// The newest first.
    pairs: Vec<CurvaturePair<S>>,
    /// The last point, and the gradient there.
    point: Vec<Vector<S>>,
    gradient: Vec<Vector<S>>,
    right: Vec<Vector<S>>,
}

impl<S: Simd> Lbfgs<S> {
    pub fn new(zero: Vector<S>, width: usize) -> Self {
        let zeros = vec![zero; width];
        let pairs =
            vec![CurvaturePair { point_change: zeros.clone(), gradient_change: zeros.clone(), scale: zero }; MEMORY];
        Self { pairs, point: zeros.clone(), gradient: zeros.clone(), right: zeros }
    }

    /// Records the step to `point`. A lane discards all its pairs unless it `is_near` its optimum and sᵀy > 0.
    #[inline(always)]
    pub fn update(&mut self, point: &[Vector<S>], gradient: &[Vector<S>], is_near: Mask<S>) {
        self.pairs.rotate_right(1);
        let CurvaturePair { point_change, gradient_change, scale } = &mut self.pairs[0];
        for index in 0..point_change.len() {
            (point_change[index], gradient_change[index]) =
                (point[index] - self.point[index], self.gradient[index] - gradient[index]);
            (self.point[index], self.gradient[index]) = (point[index], gradient[index]);
        }
        let curvature = product(point_change, gradient_change);
        let holds = is_near & curvature.splat(f64::MIN_POSITIVE).below(curvature);
        *scale = curvature.recip();
        for pair in &mut self.pairs {
            pair.scale = pair.scale.only(holds);
            for value in &mut pair.point_change {
                *value = value.only(holds);
            }
            for value in &mut pair.gradient_change {
                *value = value.only(holds);
            }
        }
    }

    /// Writes the step from the last point by the two-loop recursion, starting from the `approximate` Hessian. Returns
    /// its decrement.
    #[inline(always)]
    pub fn solve(&mut self, approximate: &HessianFactor<S>, step: &mut [Vector<S>]) -> Vector<S> {
        let mut coefficients = [self.gradient[0]; MEMORY];
        self.right.copy_from_slice(&self.gradient);
        for (pair, coefficient) in self.pairs.iter().zip(&mut coefficients) {
            *coefficient = pair.scale * product(&pair.point_change, &self.right);
            add_multiple(&mut self.right, -*coefficient, &pair.gradient_change);
        }
        approximate.solve(&self.right, step);
        for (pair, &coefficient) in self.pairs.iter().zip(&coefficients).rev() {
            add_multiple(step, coefficient - pair.scale * product(&pair.gradient_change, step), &pair.point_change);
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
