//! With a few targets, most of a pair's work is projecting the candidate. A bound from its first rows can save that.
//!
//! A target is a residual, so its product with the candidate needs no projection. The length of the candidate's
//! residuals does, but it is at least what a fit to some of the rows leaves of them. With a quarter of the rows that
//! is about half of it, which rules out the pairs whose statistic is under half of what a hit needs.

use super::{
    basis::CovariateBasis,
    candidates::CandidateBlock,
    panel::{ColumnPanel, LINE},
    residuals::ResidualTargets,
    rows::ColumnNorms,
};
use crate::{
    base::{
        progress::Progress,
        vectors::{dot, vectorised},
    },
    numeric::linalg::products::{ColumnView, dot_products},
};

/// Taken off both bounds, relative to the candidate's length. It is far above their rounding.
const MARGIN: f64 = 1e-4;

pub(super) struct Prescreen {
    rows: usize,
    /// The basis of the covariates on those first rows.
    basis: CovariateBasis,
    /// For each target, the product that a candidate with residuals of unit length needs, and the target's length.
    needs: Vec<(f64, f64)>,
}

impl Prescreen {
    /// `None` where it would not pay, or where a target has gaps or inaccurate residuals.
    pub fn new(shared: &ResidualTargets, progress: &Progress) -> Option<Self> {
        let (rank, targets) = (shared.basis.rank, shared.targets.len());
        // About one candidate in 20 then needs all its rows.
        let fraction = ((2.0 + 0.35 * (targets as f64).ln()) / shared.min_statistic?).powi(2);
        let rows = (fraction.min(1.0) * shared.rows.all as f64) as usize / LINE * LINE;
        (fraction <= 0.5 && rank >= 3 && rows >= 8 * rank && shared.multipliers.len() == 1).then_some(())?;
        let need = |at: usize| {
            let y = Some(shared.target(at)).filter(|y| y.gaps.is_empty() && shared.can_rule_out(y.norms, 0.0))?;
            Some(((shared.threshold(0)? * y.norms.square).sqrt(), y.norms.square.sqrt()))
        };
        let needs = (0..targets).map(need).collect::<Option<_>>()?;
        let mut axes = ColumnPanel::new(rows, rank);
        let head = |axis: usize| {
            let values = axes.column_mut(axis);
            values.copy_from_slice(&shared.basis.axis(axis)[..rows]);
            let square = dot(values, values);
            ColumnNorms { square, length: square.sqrt(), rounding: 1e-12 }
        };
        let columns: Vec<ColumnNorms> = (0..rank).map(head).collect();
        // An axis that is collinear on these rows is left out, and what little they have of it must not matter.
        let basis =
            CovariateBasis::new(axes, &columns, progress).filter(|basis| basis.magnified_rounding < 0.01 * MARGIN)?;
        Some(Self { rows, basis, needs })
    }

    /// Removes from `open` the places of the block's candidates that surely have ordinary fits, and no hit.
    pub fn rule_out(
        &self,
        shared: &ResidualTargets,
        block: &CandidateBlock<'_>,
        open: &mut Vec<usize>,
        scratch: [&mut Vec<f64>; 2],
    ) {
        let whole: Vec<usize> = open.extract_if(.., |&mut at| block.gaps(at).is_empty()).collect();
        let ([with_targets, coordinates], rank, targets) = (scratch, self.basis.rank, self.needs.len());
        let column = |at: usize| block.panel.column(whole[at]);
        let columns = ColumnView::from_fn(whole.len(), &column);
        dot_products(shared.residuals.view(0, targets), columns, with_targets);
        dot_products(self.basis.axes(), columns, coordinates);
        for (at, &place) in whole.iter().enumerate() {
            let (head, coordinates, norms) =
                (&column(at)[..self.rows], &coordinates[at * rank..][..rank], block.norms[place]);
            let left = vectorised(
                #[inline(always)]
                || dot(head, head) - dot(coordinates, coordinates),
            );
            let (margin, min_length) = (MARGIN * norms.length, left.sqrt() - MARGIN * norms.length);
            let mut pairs = with_targets[at * targets..].iter().zip(&self.needs);
            let is_far = pairs.all(|(product, (need, length))| product.abs() + margin * length < need * min_length);
            if !(is_far && shared.can_rule_out(ColumnNorms { square: min_length * min_length, ..norms }, 0.0)) {
                open.push(place);
            }
        }
        open.sort_unstable();
    }
}
