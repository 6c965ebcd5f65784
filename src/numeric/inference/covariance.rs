//! The covariances of a fit's estimates, from those about its centre.

use crate::{base::vectors::dot, numeric::fits::Fit};

impl Fit<'_> {
    /// Writes the square matrix, where it is known. The fit must hold its covariance.
    pub(crate) fn write_covariances(&self, out: &mut [f64], scratch: &mut Vec<f64>) {
        let (Some(line), Some(covariance), errors) = (self.line(), self.covariance(), self.std_errors()) else {
            return;
        };
        let width = errors.len();
        scratch.resize((width + 1) * width, 0.0);
        let (work, whitened) = scratch.split_at_mut(width);
        for (term, own) in whitened.chunks_exact_mut(width).enumerate() {
            line.coefficient(term, work);
            covariance.whiten(work, own);
            own.iter_mut().for_each(|value| *value *= covariance.scale);
        }
        let known = || whitened.chunks_exact(width).enumerate().filter(|(term, _)| !errors[*term].is_nan());
        for (i, first) in known() {
            work.copy_from_slice(first);
            work.iter_mut().zip(covariance.times_meat(first)).for_each(|(work, own)| *work = own);
            for (j, second) in known().take_while(|(j, _)| *j <= i) {
                let value =
                    if i == j || errors[i] * errors[j] == 0.0 { errors[i] * errors[j] } else { dot(work, second) };
                (out[i * width + j], out[j * width + i]) = (value, value);
            }
        }
    }
}
