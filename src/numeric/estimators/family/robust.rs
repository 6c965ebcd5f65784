//! The scores behind a family's robust errors, from its staged rows.

use pulp::Simd;

use super::pass::{Pass, Working};
use crate::{
    base::{
        lanes::{Lane, Vector},
        vectors::compiled_for,
    },
    numeric::{
        estimators::steps::{Scratch, Staged, Tile},
        inference::robust::{Sandwich, Scores},
    },
};

/// Adds the rows of a fit that lies along the lanes to a sandwich.
#[inline(never)]
pub(super) fn feed<S: Simd>(
    rows: &mut Staged<'_, S>,
    pass: &Pass<'_, S>,
    root: &[Vector<S>],
    sandwich: &mut Sandwich<'_>,
) {
    let kept: Vec<usize> = (0..rows.kept.len()).filter(|&index| rows.kept[index].get(0) != 0.0).collect();
    let (mut scores, mut usable) = (Scores::default(), Vec::new());
    rows.visit(&mut |tile: &Tile<S>, scratch: &mut Scratch<S>| {
        compiled_for(
            pass.alpha.simd(),
            #[inline(always)]
            || {
                let work = &mut Working::new(scratch, tile.length);
                pass.evaluate(tile, work);
                let value = |vectors: &[Vector<S>], row: usize| vectors[row / S::F64_LANES].get(row % S::F64_LANES);
                usable.clear();
                usable.extend((0..tile.length * S::F64_LANES).filter(|&row| value(tile.weights(), row) != 0.0));
                if usable.is_empty() {
                    return;
                }
                [&mut scores.basis, &mut scores.residuals].into_iter().for_each(Vec::clear);
                scores.residuals.extend(usable.iter().map(|&row| value(work.scores, row)));
                for &index in &kept {
                    tile.combine(None, &root[index * tile.width..][..=index], work.eta);
                    scores.basis.extend(usable.iter().map(|&row| value(work.eta, row)));
                }
                scores.slack.clear();
                scores.slack.resize(usable.len(), 0.0);
                for column in scores.basis.chunks_exact(usable.len()) {
                    scores.slack.iter_mut().zip(column).for_each(|(square, value)| *square += value * value);
                }
                for (slack, &row) in scores.slack.iter_mut().zip(&usable) {
                    *slack = 1.0 - *slack * value(work.weights, row);
                }
                sandwich.add(&mut scores);
            },
        );
    });
}
