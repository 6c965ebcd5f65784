//! With a few targets, most of a pair's work is projecting the candidate. A glance at its first rows can save that.
//!
//! A target is a residual, so its product with the candidate needs no projection. The length of the candidate's
//! residuals does, but it is at least what a fit to some of the rows leaves of them. With a quarter of the rows that
//! is about half of it, which rules out the pairs whose statistic is under half of what a hit needs.

use super::{
    basis::Basis,
    candidates::Candidates,
    panel::{ColumnPanel, LINE},
    rows::Staged,
    shared::Shared,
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

pub(super) struct Glance {
    rows: usize,
    /// Of the covariates on those first rows.
    basis: Basis,
    /// For each target, the product that a candidate with residuals of unit length needs, and the target's length.
    needs: Vec<(f64, f64)>,
}

impl Glance {
    /// `None` where it would not pay, or where a target has gaps or is not sure enough.
    pub fn new(shared: &Shared, progress: &Progress) -> Option<Self> {
        let (rank, targets) = (shared.basis.rank, shared.targets.len());
        // About one candidate in 20 then needs all its rows.
        let share = ((2.0 + 0.35 * (targets as f64).ln()) / shared.least?).powi(2);
        let rows = (share.min(1.0) * shared.rows.all as f64) as usize / LINE * LINE;
        (share <= 0.5 && rank >= 3 && rows >= 8 * rank && shared.multipliers.len() == 1).then_some(())?;
        let need = |at: usize| {
            let y = Some(shared.target(at)).filter(|y| y.gaps.is_empty() && shared.is_sure(y.staged, 0.0))?;
            Some(((shared.threshold(0)? * y.staged.square).sqrt(), y.staged.square.sqrt()))
        };
        let needs = (0..targets).map(need).collect::<Option<_>>()?;
        let mut axes = ColumnPanel::new(rows, rank);
        let head = |axis: usize| {
            let values = axes.column_mut(axis);
            values.copy_from_slice(&shared.basis.axis(axis)[..rows]);
            let square = dot(values, values);
            Staged { square, length: square.sqrt(), rounding: 1e-12 }
        };
        let columns: Vec<Staged> = (0..rank).map(head).collect();
        // An axis that these rows lose is left out, and what little they have of it must not matter.
        let basis = Basis::new(axes, &columns, progress).filter(|basis| basis.magnified < 0.01 * MARGIN)?;
        Some(Self { rows, basis, needs })
    }

    /// Takes from `open` the places of the staged candidates that surely have ordinary fits, and no hit.
    pub fn dismiss(&self, shared: &Shared, staged: &Candidates, open: &mut Vec<usize>, scratch: [&mut Vec<f64>; 2]) {
        let whole: Vec<usize> = open.extract_if(.., |&mut at| staged.gaps(at).is_empty()).collect();
        let ([with_targets, shares], rank, targets) = (scratch, self.basis.rank, self.needs.len());
        let column = |at: usize| staged.panel.column(whole[at]);
        let columns = ColumnView::from_fn(whole.len(), &column);
        dot_products(shared.residuals.view(0, targets), columns, with_targets);
        dot_products(self.basis.axes(), columns, shares);
        for (at, &place) in whole.iter().enumerate() {
            let (head, shares, own) = (&column(at)[..self.rows], &shares[at * rank..][..rank], staged.staged[place]);
            let left = vectorised(
                #[inline(always)]
                || dot(head, head) - dot(shares, shares),
            );
            let (margin, least) = (MARGIN * own.length, left.sqrt() - MARGIN * own.length);
            let mut pairs = with_targets[at * targets..].iter().zip(&self.needs);
            let is_far = pairs.all(|(product, (need, length))| product.abs() + margin * length < need * least);
            if !(is_far && shared.is_sure(Staged { square: least * least, ..own }, 0.0)) {
                open.push(place);
            }
        }
        open.sort_unstable();
    }
}
