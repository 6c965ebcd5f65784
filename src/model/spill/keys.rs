//! Hashes of rows' keys that do not depend on the piece, or the file, that a row is in.

use std::{
    collections::HashSet,
    hash::{BuildHasher, Hash},
};

use arrow_array::{
    cast::AsArray,
    types::{Float64Type, Int64Type},
};
use arrow_cast::cast;
use arrow_schema::DataType;
use foldhash::quality::FixedState;
use rayon::prelude::*;

use crate::{
    base::error::Result,
    data::{
        design::Plan,
        groups::sortable,
        input::{Piece, value_type},
        labels::display,
    },
};

pub(super) fn hashes(piece: &Piece, keys: &[usize], seed: u64) -> Result<Vec<u64>> {
    fn mix<T: Hash>(hashes: &mut [u64], values: impl Iterator<Item = Option<T>>) {
        let state = FixedState::default();
        for (hash, value) in hashes.iter_mut().zip(values) {
            *hash = match value {
                Some(value) => state.hash_one((*hash, value)),
                None => state.hash_one(*hash),
            };
        }
    }
    let mut hashes = vec![seed; piece.rows];
    for column in keys.iter().map(|&key| &piece.columns[key]) {
        match value_type(column.data_type()) {
            float if float.is_floating() => {
                // One file may hold as floats the keys that another holds as integers.
                let integer = |value: f64| {
                    if value.fract() == 0.0 && value.abs() < 9e18 { value as i64 } else { sortable(value) }
                };
                mix(
                    &mut hashes,
                    cast(column, &DataType::Float64)?
                        .as_primitive::<Float64Type>()
                        .iter()
                        .map(|value| value.map(integer)),
                );
            }
            integer
                if integer.is_signed_integer() || (integer.is_unsigned_integer() && *integer != DataType::UInt64) =>
            {
                mix(&mut hashes, cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().iter());
            }
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
                mix(&mut hashes, cast(column, &DataType::Binary)?.as_binary::<i32>().iter());
            }
            _ => mix(&mut hashes, display(column)?.iter()),
        }
    }
    Ok(hashes)
}

/// The hash of each run of equal keys, and where the last run starts.
pub(super) fn runs(plan: &Plan, pieces: &[Piece]) -> Result<(Vec<u64>, usize)> {
    let all = pieces.par_iter().map(|piece| hashes(piece, &plan.keys, 0)).collect::<Result<Vec<_>>>()?;
    let (mut heads, mut last_start) = (Vec::new(), 0);
    for (row, hash) in all.into_iter().flatten().enumerate() {
        if heads.last() != Some(&hash) {
            heads.push(hash);
            last_start = row;
        }
    }
    Ok((heads, last_start))
}

/// Whether these first rows can be streamed. Categories cannot: all parts must know all levels.
pub(super) fn is_grouped(plan: &Plan, pieces: &[Piece]) -> Result<bool> {
    let heads = runs(plan, pieces)?.0;
    let mut seen = HashSet::new();
    Ok(heads.len() > 1 && heads.into_iter().all(|head| seen.insert(head)) && !has_categories(plan, pieces))
}

pub(super) fn has_categories(plan: &Plan, pieces: &[Piece]) -> bool {
    pieces.iter().any(|piece| plan.categories(&piece.columns).next().is_some())
}
