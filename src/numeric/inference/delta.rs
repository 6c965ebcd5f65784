//! Tests of nonlinear hypotheses by the delta method: each function is replaced by its tangent at the estimates.

use super::hypothesis::{Constraint, Hypothesis, Scratch, Test};
use crate::{
    base::vectors::add_multiple,
    numeric::{
        expression::Program,
        fits::{Dependences, Fit, Status},
        linalg::double_double::DoubleDouble,
    },
};

/// An estimate below this fraction of its classical error is only rounding, and counts as zero. Its reciprocal is then not
/// finite on any route.
const ROUNDING_OF_ZERO: f64 = 1e-12;

/// Says that some functions of linear combinations of the coefficients are zero.
pub(crate) struct NonlinearHypothesis<'a> {
    sums: Vec<(Constraint, Hypothesis)>,
    /// Each gives its value and gradient, and takes the sums as its parameters.
    functions: &'a [Program],
}

impl<'a> NonlinearHypothesis<'a> {
    pub fn new(sums: Vec<Constraint>, functions: &'a [Program]) -> Option<Self> {
        let sums = sums.into_iter().map(|sum| Some((sum.clone(), Hypothesis::new(vec![sum])?)));
        Some(Self { sums: sums.collect::<Option<_>>()?, functions })
    }

    pub fn constraints(&self) -> usize {
        self.functions.len()
    }

    /// `None` if the fit cannot estimate one of the sums, or if a function or its gradient is not finite there.
    pub fn test(&self, fit: &Fit<'_>, dependences: Option<&Dependences>, scratch: &mut Scratch) -> Option<Test> {
        let (mut values, mut is_inexact) = (Vec::with_capacity(self.sums.len()), false);
        for (_, sum) in &self.sums {
            let test = sum.test(fit, dependences, scratch)?;
            values.push(if test.estimate.abs() < ROUNDING_OF_ZERO * test.classical_error {
                0.0
            } else {
                test.estimate
            });
            is_inexact |= test.known_status == Some(Status::IllConditioned);
        }
        let (mut tangents, mut outputs) = (Vec::with_capacity(self.functions.len()), Vec::new());
        let point = Vec::from_iter(values.iter().copied().map(DoubleDouble::from));
        for function in self.functions {
            // For one point, this is faster than setting up vectors.
            outputs = Vec::from_iter(function.evaluate_extended(&point, &[], 1).iter().map(|output| output.high));
            outputs.iter().all(|output| output.is_finite()).then_some(())?;
            let (mut weights, mut constant) = (vec![0.0; fit.estimates().len()], outputs[0]);
            for (((sum, _), value), &slope) in self.sums.iter().zip(&values).zip(&outputs[1..]) {
                add_multiple(&mut weights, slope, &sum.weights);
                constant += slope * (sum.constant - value);
            }
            tangents.push(Constraint { weights, constant, of_whole_term: false });
        }
        let test = Hypothesis::new(tangents)?.test(fit, dependences, scratch)?;
        Some(Test {
            // The tangent's own value has the rounding of its constant.
            estimate: if self.functions.len() == 1 { outputs[0] } else { test.estimate },
            known_status: test.known_status.or(is_inexact.then_some(Status::IllConditioned)),
            ..test
        })
    }
}
