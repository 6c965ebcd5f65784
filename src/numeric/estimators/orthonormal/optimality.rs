//! The reference's independent check of a search: the condition Σ scoreᵢ·xᵢ = 0, summed in double-double on the input's
//! rows. The scores come from the estimator's definition, by code that the search does not use.

use super::{BasisSearch, SearchResult, back_transform::BackTransform};
use crate::{
    base::vectors::vectorised,
    numeric::{
        linalg::{double_double::DoubleDouble, tolerances::PROMISED_ERROR},
        reference::{Qr, ScaledRows},
    },
};

/// What an estimator's definition says about some residuals.
pub(crate) enum Condition {
    /// They are optimal if these scores are orthogonal to the design, to within `PROMISED_ERROR` times `unit`.
    Orthogonal { scores: Vec<f64>, unit: f64 },
    /// They are optimal as they are.
    Holds,
}

/// Whether the weighted `residuals`, which are exact, meet the estimator's optimality condition.
///
/// The test is ‖R⁻ᵀ·Σ scoreᵢ·xᵢ‖ ≤ `PROMISED_ERROR`·unit, with the R of the `design`.
pub(super) fn holds(
    estimator: &dyn BasisSearch,
    (rows, design): (&ScaledRows<'_>, &Qr),
    transform: &BackTransform,
    residuals: &[f64],
    result: &SearchResult,
) -> bool {
    let condition = estimator.optimality_condition(residuals, result, transform.input_rounding);
    let Condition::Orthogonal { scores, unit } = condition else { return true };
    let (mut gradient, mut scores) = (vec![DoubleDouble::default(); design.kept.len()], scores.into_iter());
    for chunk in rows.chunks().take_while(|_| rows.may_proceed()) {
        vectorised(
            #[inline(always)]
            || {
                for ((row, &weight), score) in chunk.weights.iter().enumerate().zip(&mut scores) {
                    let score = DoubleDouble::from(score * transform.row_factor(weight));
                    for (sum, value) in gradient.iter_mut().zip(rows.row(&chunk, row, &design.kept)) {
                        *sum = *sum + score * value;
                    }
                }
            },
        );
    }
    design.in_basis(&gradient).norm() <= PROMISED_ERROR * unit
}

#[cfg(test)]
mod tests {
    use super::super::{GramFactor, OrthonormalRows, Weighting, pseudo_random};
    use super::*;
    use crate::numeric::batch::{Batch, Part};
    use crate::numeric::estimators::ols::MomentEstimator;
    use crate::numeric::fits::{Fits, Route, Status};
    use crate::numeric::spec::{Loss, Quantile, Spec};

    /// Searches as one estimator, adds `offset` to the point, and is held to another's condition.
    struct Faulty<'a> {
        searches_as: &'a dyn BasisSearch,
        offset: f64,
        defined_as: &'a dyn BasisSearch,
    }

    impl BasisSearch for Faulty<'_> {
        fn weighting(&self) -> Weighting {
            self.defined_as.weighting()
        }

        fn is_path_dependent(&self) -> bool {
            self.defined_as.is_path_dependent()
        }

        fn search(
            &self,
            rows: &OrthonormalRows<'_>,
            start: &[f64],
            gram: &GramFactor,
            route: Route,
        ) -> Option<SearchResult> {
            let mut result = self.searches_as.search(rows, start, gram, route)?;
            result.point[1] += self.offset;
            Some(result)
        }

        fn optimality_condition(&self, residuals: &[f64], result: &SearchResult, input_rounding: f64) -> Condition {
            self.defined_as.optimality_condition(residuals, result, input_rounding)
        }
    }

    /// Whether the reference accepts the fit of a noisy line, whose values are whole numbers if it `has_ties`.
    fn is_accepted(searches_as: &dyn BasisSearch, offset: f64, defined_as: &dyn BasisSearch, has_ties: bool) -> bool {
        let round = |value: f64| if has_ties { value.round() } else { value };
        let x = Vec::from_iter((0..101).map(|row| round(3.0 * pseudo_random(row))));
        let y = Vec::from_iter((0..101).map(|row| round(x[row] + 4.0 * pseudo_random(1000 + row).powi(3))));
        let batch = Batch::new(&x, &y).unwrap();
        let rows = ScaledRows::new(&batch, Part::ONLY).unwrap();
        let mut fits = Fits::new(&batch, &Spec::m_estimate(Loss::Huber));
        let estimator = Faulty { searches_as, offset, defined_as };
        estimator.fit_by_reference(&rows, None, &mut fits.outputs(batch.blocks())[0]).unwrap();
        fits.get(0, 0).status() != Status::NotConverged
    }

    #[test]
    fn a_point_beside_the_optimum_is_rejected() {
        let estimators: [&dyn BasisSearch; 4] = [&Loss::Huber, &Loss::Bisquare, &Quantile(0.5), &Quantile(0.8)];
        for (at, estimator) in estimators.into_iter().enumerate() {
            assert!(
                is_accepted(estimator, 0.0, estimator, false) && is_accepted(estimator, 0.0, estimator, true),
                "{at}"
            );
            assert!(!is_accepted(estimator, 1e-6, estimator, false), "{at}");
        }
        assert!(!is_accepted(&Quantile(0.5), 1e-6, &Quantile(0.5), true));
    }

    #[test]
    fn the_optimum_of_another_loss_is_rejected() {
        assert!(!is_accepted(&Loss::Huber, 0.0, &Loss::Bisquare, false));
        assert!(!is_accepted(&Loss::Bisquare, 0.0, &Loss::Huber, false));
        assert!(!is_accepted(&Quantile(0.45), 0.0, &Quantile(0.5), false));
        assert!(!is_accepted(&Quantile(0.5), 0.0, &Quantile(0.9), true));
    }
}
