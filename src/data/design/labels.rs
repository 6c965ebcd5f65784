//! Columns whose values are names: categories and clusters.

use arrow_array::{Array, ArrayRef};

use super::numbers::Numbers;
use crate::{
    base::{
        error::{Result, refuse},
        text::quote,
    },
    data::{
        groups::{Coded, Groups},
        input::DateOrder,
        labels::display,
    },
};

/// A column as codes, with a name for each.
pub(super) struct Labels {
    coded: Coded,
    /// In order. The code after the last is missing.
    names: Vec<String>,
}

/// A category's levels in order; its column holds their indices.
#[derive(Clone, Debug)]
pub(crate) struct Levels {
    pub names: Vec<String>,
    /// The baseline that the formula asks for.
    pub baseline: Option<u32>,
}

/// The code of a level that the fits have not seen.
const UNKNOWN: u32 = u32::MAX - 1;
const MISSING: u32 = u32::MAX;

impl Labels {
    /// `elsewhere` holds the values in other parts of the same table, so that all parts agree on the codes.
    pub fn new(pieces: &[ArrayRef], elsewhere: Option<&ArrayRef>, untyped: Option<Option<DateOrder>>) -> Result<Self> {
        let mut coded = Coded::new(&pieces.iter().chain(elsewhere).cloned().collect::<Vec<_>>())?;
        coded.codes.truncate(pieces.len());
        if let Some(options) = untyped {
            coded.collate(options, true)?;
        }
        let shown = display(&coded.levels)?;
        let all_numbers = shown.iter().flatten().all(|name| name.parse::<f64>().is_ok());
        let numbers = coded.levels.data_type().is_floating() || (untyped.is_some() && all_numbers);
        let (mut names, mut codes) = (Vec::<String>::new(), Vec::new());
        for name in &shown {
            // 2008.0 is the level 2008, and NaN is none.
            let name = name.filter(|name| !numbers || name.parse::<f64>().is_ok_and(f64::is_finite));
            let name = name.map(|name| if numbers { without_trailing_zeros(name) } else { name });
            names.extend(name.filter(|name| names.last().is_none_or(|last| last != name)).map(str::to_owned));
            codes.push(name.map_or(MISSING, |_| names.len() as u32 - 1));
        }
        coded.recode(&codes);
        Ok(Self { coded, names })
    }

    /// Takes on the codes that the fits know.
    pub fn adopt(&mut self, known: &Levels) {
        let codes: std::collections::HashMap<&String, u32> = known.names.iter().zip(0..).collect();
        let new: Vec<u32> = self.names.iter().map(|name| codes.get(name).copied().unwrap_or(UNKNOWN)).collect();
        self.coded
            .codes
            .iter_mut()
            .flatten()
            .for_each(|code| *code = new.get(*code as usize).copied().unwrap_or(MISSING));
        self.names.clone_from(&known.names);
    }

    pub fn levels(&self, baseline: Option<&String>) -> Result<Levels> {
        let find = |wanted: &String| {
            let by_value = || {
                self.names.iter().position(|name| name.parse::<f64>().is_ok_and(|value| wanted.parse() == Ok(value)))
            };
            let Some(level) = self.names.iter().position(|name| name == wanted).or_else(by_value) else {
                let some: Vec<String> = self.names.iter().take(12).map(|name| quote(name)).collect();
                refuse!("it has no level {} for a baseline; its levels include {}", quote(wanted), some.join(", "));
            };
            Ok(level as u32)
        };
        Ok(Levels { baseline: baseline.map(find).transpose()?, names: self.names.clone() })
    }

    pub fn has_missing(&self) -> bool {
        self.coded.codes.iter().any(|codes| codes.contains(&MISSING))
    }

    pub fn into_numbers(self, groups: &Groups) -> Numbers {
        Numbers::of_codes(self.coded.codes, MISSING, groups)
    }
}

fn without_trailing_zeros(number: &str) -> &str {
    let decimal = number.contains('.') && !number.contains(['e', 'E']);
    if decimal { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}
