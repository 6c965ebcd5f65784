//! Finds labels that differ only in case, surrounding spaces or the spelling of a number. They stay distinct, with a
//! warning.

use std::hash::BuildHasher;

use rayon::prelude::*;

use super::{Labels, Value, text, value::Number};
use crate::base::text::quote;

/// A label without its case, its surrounding spaces and the spelling of its number.
#[derive(PartialEq, Eq, Hash)]
enum Loose {
    Number(Number),
    Text(Vec<u8>),
}

fn loose(label: &str) -> Loose {
    let label = label.trim();
    let starts_a_number = label.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c));
    match (starts_a_number.then(|| Number::parse(label)).flatten(), label.is_ascii()) {
        (Some(number), _) => Loose::Number(number),
        (None, true) => Loose::Text(label.as_bytes().to_ascii_lowercase()),
        (None, false) => match Value::text(&label.to_lowercase()) {
            Value::Text(bytes) => Loose::Text(bytes.into_owned()),
            _ => Loose::Text(Vec::new()),
        },
    }
}

impl Labels {
    /// The warning for the column `name`, if it has near duplicates.
    pub fn warning(&self, name: &str) -> Option<String> {
        if self.collation.contradictory {
            return Some(format!(
                "column {}: its parts declare different orders, so none of them is kept",
                quote(name)
            ));
        }
        let (first, second) = self.near_duplicates()?;
        Some(format!(
            "column {}: {} and {} differ only in case, spaces or the spelling of a number, and are kept apart",
            quote(name),
            quote(first),
            quote(second)
        ))
    }

    /// The first two labels that are equal once they are normalised.
    fn near_duplicates(&self) -> Option<(&str, &str)> {
        let (state, label) = (foldhash::quality::FixedState::default(), |code: usize| text(&self.values, code));
        let codes =
            (0..if self.values.data_type().is_string() { self.len() } else { 0 }).into_par_iter().with_min_len(4096);
        let mut hashes: Vec<(u64, usize)> =
            codes.filter_map(|code| Some((state.hash_one(loose(label(code)?)), code))).collect();
        hashes.par_sort_unstable();
        let pairs = hashes.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| (pair[0].1, pair[1].1));
        let (first, second) = pairs.filter(|&(a, b)| label(a).map(loose) == label(b).map(loose)).min()?;
        label(first).zip(label(second))
    }
}
