//! Iterative refinement by the corrected seminormal equations (Björck 1987):
//! b ← b + R⁻¹R⁻ᵀXᵀr, with b, r = y − Xb and Xᵀr in double-double. Each iteration multiplies the error by about
//! κ·u, however large the residuals are.

use nalgebra::DVector;

use super::{
    qr::Qr,
    rows::{RowChunk, ScaledRows, elementwise},
};
use crate::{
    base::{error::Result, vectors::vectorised},
    numeric::linalg::double_double::DoubleDouble,
};

/// Enough for a design at the very limit of collinearity, which gains two digits in each.
const MAX_ITERATIONS: usize = 16;

/// What double-double can resolve, relative to the target's length.
pub(crate) const RESOLUTION: f64 = 1e-29;

pub(super) struct Refined {
    /// Between the shifted columns.
    pub coefficients: Vec<DoubleDouble>,
    pub rss: DoubleDouble,
    /// The target's sum of squares, centred if there is an intercept.
    pub total: DoubleDouble,
}

/// Fits the target whose value in each row is given.
pub(super) fn refine(
    rows: &ScaledRows<'_>,
    design: &Qr,
    target: impl Fn(&RowChunk, usize) -> DoubleDouble + Sync,
) -> Result<Refined> {
    let (rank, zero) = (design.kept.len(), DoubleDouble::default());
    let mut refined = Refined { coefficients: vec![zero; rank], rss: zero, total: zero };
    for iteration in 0..MAX_ITERATIONS {
        let (gradient, rss) = gradient(rows, &design.kept, &target, &refined.coefficients)?;
        let mut step = DVector::from_iterator(rank, gradient.iter().map(|value| value.high));
        design.triangle.tr_solve_upper_triangular_mut(&mut step);
        if iteration == 0 {
            refined.total = rss - if design.intercept { step[0].powi(2).into() } else { zero };
        }
        let decrease = step.norm_squared();
        refined.rss = rss - decrease.into();
        design.triangle.solve_upper_triangular_mut(&mut step);
        for (coefficient, &change) in refined.coefficients.iter_mut().zip(&step) {
            *coefficient = *coefficient + change.into();
        }
        // Stop once ‖X·step‖ ≤ 1e-13·σ, so that no estimate moved by more than that fraction of its standard error. A
        // perfect fit has σ = 0, and stops at the resolution of double-double.
        if decrease <= 1e-26 * rss.high / rows.counts.rows as f64 + RESOLUTION.powi(2) * refined.total.high {
            break;
        }
    }
    Ok(refined)
}

/// XᵀWr and rᵀWr.
pub(super) fn gradient(
    rows: &ScaledRows<'_>,
    kept: &[usize],
    target: &(impl Fn(&RowChunk, usize) -> DoubleDouble + Sync),
    coefficients: &[DoubleDouble],
) -> Result<(Vec<DoubleDouble>, DoubleDouble)> {
    // Whole rows go through vectors, so the columns that are not kept get a coefficient of zero.
    let mut all = vec![DoubleDouble::default(); rows.batch.coefficients()];
    kept.iter().zip(coefficients).for_each(|(&column, &coefficient)| all[column] = coefficient);
    let (gradient, rss) = rows.reduce(
        |chunk| {
            let (mut gradient, mut rss) = (vec![DoubleDouble::default(); all.len()], DoubleDouble::default());
            let mut cells = gradient.clone();
            // This makes `mul_add` one instruction where the processor has it.
            vectorised(
                #[inline(always)]
                || {
                    for row in 0..chunk.len() {
                        rows.first_cells(chunk, row, &mut cells);
                        let residual = target(chunk, row) - DoubleDouble::dot_in_lanes(&cells, &all);
                        let weighted = residual * chunk.weights[row].into();
                        rss = rss + weighted * residual;
                        for (sum, &cell) in gradient.iter_mut().zip(&cells) {
                            *sum = *sum + cell * weighted;
                        }
                    }
                },
            );
            (gradient, rss)
        },
        |(first, first_rss), (second, second_rss)| {
            (elementwise(|a: DoubleDouble, b| a + b)(first, second), first_rss + second_rss)
        },
    )?;
    Ok((kept.iter().map(|&column| gradient[column]).collect(), rss))
}
