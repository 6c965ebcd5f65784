//! Hashes of rows' keys that do not depend on the piece, or the file, that a row is in.

use std::collections::HashSet;

use crate::{
    base::parallel::spread,
    data::{design::Plan, input::Piece, labels::hash_rows},
};

pub(super) fn hashes(piece: &Piece, keys: &[usize], seed: u64) -> Vec<u64> {
    let mut hashes = vec![seed; piece.rows];
    keys.iter().for_each(|&key| hash_rows(&piece.columns[key], &mut hashes));
    hashes
}

/// The hash of each run of equal keys, and where the last run starts.
pub(super) fn runs(plan: &Plan, pieces: &[Piece]) -> (Vec<u64>, usize) {
    let all = spread(pieces).map(|piece| hashes(piece, &plan.keys, 0));
    let (mut heads, mut last_start) = (Vec::new(), 0);
    for (row, hash) in all.into_iter().flatten().enumerate() {
        if heads.last() != Some(&hash) {
            heads.push(hash);
            last_start = row;
        }
    }
    (heads, last_start)
}

/// Whether these first rows can be streamed. Categories cannot: all parts must know all levels.
pub(super) fn is_grouped(plan: &Plan, pieces: &[Piece]) -> bool {
    let heads = runs(plan, pieces).0;
    let mut seen = HashSet::new();
    heads.len() > 1 && heads.into_iter().all(|head| seen.insert(head)) && !has_categories(plan, pieces)
}

pub(super) fn has_categories(plan: &Plan, pieces: &[Piece]) -> bool {
    pieces.iter().any(|piece| plan.has_levels(&piece.columns))
}
