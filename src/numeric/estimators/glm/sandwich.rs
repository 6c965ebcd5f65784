//! The scores behind a family's robust errors, from its staged rows.

use pulp::Simd;

use super::pass::{Pass, WorkingRows};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::compiled_for,
    },
    numeric::{
        estimators::irls::{RowTile, StagedRows, TileScratch},
        inference::sandwich::{Scores, Sink},
    },
};

/// The root of a row's information, by which the basis is weighted. It is never zero, since the score is divided by it.
#[inline(always)]
pub(super) fn root_of_information(information: f64) -> f64 {
    information.max(1e-200).sqrt()
}

/// Hands the rows of a fit that lies along the lanes to a sandwich.
#[inline(never)]
pub(super) fn feed<S: Simd>(
    rows: &mut StagedRows<'_, S>,
    pass: &Pass<'_, S>,
    root: &[Vector<S>],
    add: &mut Sink<'_>,
) -> Option<()> {
    let kept: Vec<usize> = (0..rows.kept.len()).filter(|&index| rows.kept[index].get(0) != 0.0).collect();
    let (mut scores, mut usable, mut roots) = (Scores::default(), Vec::new(), Vec::new());
    rows.visit(&mut |tile: &RowTile<S>, scratch: &mut TileScratch<S>| {
        compiled_for(
            pass.alpha.simd(),
            #[inline(always)]
            || {
                let work = &mut WorkingRows::new(scratch, tile.length);
                pass.evaluate(tile, work);
                let value = |vectors: &[Vector<S>], row: usize| vectors[row / S::F64_LANES].get(row % S::F64_LANES);
                usable.clear();
                usable.extend((0..tile.length * S::F64_LANES).filter(|&row| value(tile.weights(), row) != 0.0));
                if usable.is_empty() {
                    return;
                }
                [&mut scores.basis, &mut scores.residuals].into_iter().for_each(Vec::clear);
                roots.clear();
                roots.extend(usable.iter().map(|&row| root_of_information(value(work.weights, row))));
                scores.residuals.extend(usable.iter().zip(&roots).map(|(&row, root)| value(work.scores, row) / root));
                for &index in &kept {
                    tile.combine(None, &root[index * tile.width..][..=index], work.eta);
                    scores.basis.extend(usable.iter().zip(&roots).map(|(&row, root)| value(work.eta, row) * root));
                }
                scores.find_leverages();
                add(&mut scores, &[]);
            },
        );
    });
    Some(())
}
