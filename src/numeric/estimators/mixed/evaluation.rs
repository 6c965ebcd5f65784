//! What either route finds at one iterate, from which the deviance and all results follow.
//!
//! With V = W⁻¹ + Z·Ψ·Zᵀ and the dense columns A = [X y], everything depends on ln|V| and M = AᵀV⁻¹A. A *jet* is such a
//! figure with its exact derivatives: the value, and then for each parameter a its first derivative and its second by
//! a and each b ≤ a. So the jet in some first parameters is the start of the jet in all.

/// Where the derivative by a parameter is in a jet. For the number of parameters, it is the jet's length.
#[inline(always)]
pub(super) const fn first(a: usize) -> usize {
    1 + a + packed(a, 0)
}

/// Where the second derivative is, for b ≤ a.
#[inline(always)]
pub(super) const fn second(a: usize, b: usize) -> usize {
    first(a) + 1 + b
}

/// Where the entry (i, j) with j ≤ i is in a triangle that is stored by row. For (size, 0), it is the triangle's length.
#[inline(always)]
pub(super) const fn packed(i: usize, j: usize) -> usize {
    i * (i + 1) / 2 + j
}

pub(super) struct Evaluation {
    /// The jet of ln|W·V|, plus ln|XᵀV⁻¹X| under REML.
    pub log_determinant: Vec<f64>,
    /// The jet of ln r, where r is the generalised residual sum of squares.
    pub log_rss: Vec<f64>,
    /// The upper triangle U with U·Uᵀ = M⁻¹, by column. Its last column is (−β, 1)/√r.
    pub inverse_root: Vec<f64>,
    /// Uᵀ·∂M·U for one parameter after another.
    pub whitened: Vec<f64>,
    /// An estimate of the relative error that rounding leaves in all these.
    pub error: f64,
}

impl Evaluation {
    /// An entry of the jet of the profiled deviance, less its constant. σ² has so many degrees of `freedom`.
    #[inline]
    pub fn deviance(&self, at: usize, freedom: f64) -> f64 {
        self.log_determinant[at] + freedom * self.log_rss[at]
    }

    pub fn is_finite(&self) -> bool {
        self.log_determinant.iter().chain(&self.log_rss).all(|value| value.is_finite())
    }

    /// The fixed effects of the dense columns.
    pub fn coefficients(&self) -> impl Iterator<Item = f64> + Clone {
        let dense = self.inverse_root.len().isqrt();
        let last = &self.inverse_root[(dense - 1) * dense..];
        last[..dense - 1].iter().map(move |entry| 0.0 - entry / last[dense - 1])
    }
}
