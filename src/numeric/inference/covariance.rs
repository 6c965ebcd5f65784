//! The covariances of a fit's estimates, from those about its centre.

use crate::{base::vectors::dot, numeric::fits::Fit};

impl Fit<'_> {
    /// Writes the covariance matrix, but for the terms without a standard error. The fit must hold its covariance.
    pub(crate) fn write_covariances(&self, out: &mut [f64], scratch: &mut Vec<f64>) {
        let (Some(predictor), Some(covariance), errors) = (self.line(), self.covariance(), self.std_errors()) else {
            return;
        };
        let width = errors.len();
        scratch.resize((width + 1) * width, 0.0);
        let (row, whitened) = scratch.split_at_mut(width);
        for (term, out) in whitened.chunks_exact_mut(width).enumerate() {
            predictor.coefficient(term, row);
            covariance.whiten(row, out);
            out.iter_mut().for_each(|value| *value *= covariance.scale);
        }
        let known = || whitened.chunks_exact(width).enumerate().filter(|(term, _)| !errors[*term].is_nan());
        for (i, first) in known() {
            row.copy_from_slice(first);
            row.iter_mut().zip(covariance.times_meat(first)).for_each(|(out, entry)| *out = entry);
            for (j, second) in known().take_while(|(j, _)| *j <= i) {
                let value =
                    if i == j || errors[i] * errors[j] == 0.0 { errors[i] * errors[j] } else { dot(row, second) };
                (out[i * width + j], out[j * width + i]) = (value, value);
            }
        }
    }
}
