//! The sandwich A⁻¹·B·A⁻¹ of estimating equations Σ scoreᵢ·zᵢ = 0, with A = Σ dᵢ·zᵢzᵢᵀ and B = Σ scoreᵢ²·zᵢzᵢᵀ or its
//! clustered form (Huber 1967).
//!
//! It is the sandwich of least squares with the weights d and the residuals score/d, and is summed as that.

use nalgebra::DMatrix;

use super::{OrthonormalRows, SearchResult, rows::BAND};
use crate::numeric::{
    batch::segments,
    inference::sandwich::{Scheme, Scores, Sink, Variances, sandwich},
    linalg::products::add_combination,
};

/// A row with d = 0 adds nothing to A, but its score counts in B. This weight lets it pass as score/√d times √d·z.
const MIN_WEIGHT: f64 = 1e-200;

/// The variances of the estimates, whose influences are in the basis Z·`result.root`, where A is the identity.
/// `input_roundings` has how far the input's rounding may have moved each estimate's column.
pub(super) fn variances(
    rows: &OrthonormalRows<'_>,
    result: &SearchResult,
    scheme: &Scheme,
    influence: DMatrix<f64>,
    input_roundings: &[f64],
) -> Option<Variances> {
    let mut scores = Scores::default();
    let mut feed = |add: &mut Sink<'_>| {
        for band in segments(0..rows.count(), BAND) {
            rows.progress.proceed().ok()?;
            let roots = Vec::from_iter(result.bread_weights[band.clone()].iter().map(|d| d.max(MIN_WEIGHT).sqrt()));
            scores.residuals.clear();
            scores.residuals.extend(result.scores[band.clone()].iter().zip(&roots).map(|(score, root)| score / root));
            scores.basis.clear();
            scores.basis.resize(rows.rank() * band.len(), 0.0);
            for (out, column) in scores.basis.chunks_exact_mut(band.len()).zip(result.root.chunks_exact(rows.rank())) {
                add_combination(out, 1.0, rows.design().on_rows(band.clone()), column);
                out.iter_mut().zip(&roots).for_each(|(value, root)| *value *= root);
            }
            add(&mut scores, &[]);
        }
        Some(())
    };
    sandwich(scheme, influence, &|at| input_roundings[at], &mut feed)
}
