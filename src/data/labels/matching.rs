//! Finds the labels of new data among the known ones, by value across types.

use std::{cmp::Ordering, collections::HashMap, sync::Arc};

use arrow_array::{Array, StringArray};
use arrow_schema::{DataType, SortOptions};
use rayon::prelude::*;

use super::{Collation, Labels, Quantity, Value, notation::Notation, spelling::is_printed_number, text};
use crate::{
    base::{
        error::{Result, refuse},
        vectors::bisect,
    },
    data::input::{ColumnKind, Conventions, cells},
};

/// Bisection reads about this many labels for each search, where an index reads every label once.
const BISECTION_STEPS: usize = 24;

/// A known label or group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Match {
    pub code: u32,
    /// Whether it is the very same, and not only of the same value.
    pub exact: bool,
}

impl Labels {
    /// For each of the `new` labels, the one that it stands for.
    ///
    /// Text finds the same text. Where a side has a type, or had none because it was in a text file,
    /// a label finds the only one of its value; but `1.10` does not find the text `1.1`. Text that is all dates finds
    /// dates in any spelling.
    pub fn find(&self, new: &Self) -> Result<Vec<Option<Match>>> {
        let (own_reading, new_reading) = match (self.is_text(), new.is_text()) {
            (true, true) if [self, new].iter().all(|own| own.quantity() == Some(Quantity::Dates)) => {
                return self.find_dates(new);
            }
            (true, true) => (self.collation.by_value(), self.collation.by_value()),
            (true, false) => (self.reading_for(new, self.collation.by_value())?, None),
            (false, true) => (None, new.reading_for(self, None)?),
            (false, false) => (None, None),
        };
        Ok(self.find_as(own_reading, new, new_reading, self.copies(new)?))
    }

    /// [`Self::find`] between two columns of dates as text. Both are taken to have the day and the month in the same
    /// order unless they show otherwise. If that order is open and decides a match, the dates are refused.
    fn find_dates(&self, new: &Self) -> Result<Vec<Option<Match>>> {
        let [own, theirs] = [self, new].map(|labels| &labels.collation.notations);
        let shared = own.iter().filter(|own| matches!(own, Notation::Date(_)) && theirs.contains(own));
        let under = |&order: &Notation| Ok(self.find_as(Some(order), new, Some(order), self.copies(new)?));
        let mut found = shared.map(under).collect::<Result<Vec<_>>>()?;
        if let [first, second] = &found[..]
            && let Some(code) = (0..new.len()).find(|&code| first[code] != second[code])
        {
            // The unclear date is the new one, or else the known one that it finds in only one order.
            let cell = match new.read(Some(own[0]), code) == new.read(Some(own[1]), code) {
                true => first[code].or(second[code]).and_then(|known| text(&self.values, known.code as usize)),
                false => text(&new.values, code),
            };
            refuse!("{}", cells::Ambiguity::DATE_ORDER.refusal(cell.unwrap_or_default(), cells::CellError::Ambiguous));
        }
        Ok(found.pop().unwrap_or_else(|| self.find_as(Some(own[0]), new, Some(theirs[0]), vec![None; new.len()])))
    }

    /// [`Self::find`], with each side's text read in one way. The labels that have `copies` are found already.
    fn find_as(
        &self,
        own_reading: Option<Notation>,
        new: &Self,
        new_reading: Option<Notation>,
        copies: Vec<Option<Match>>,
    ) -> Vec<Option<Match>> {
        let (own, open) = (|code| self.read(own_reading, code), copies.iter().filter(|copy| copy.is_none()).count());
        let rise = !self.collation.is_declared() && own_reading == self.collation.by_value().filter(|_| self.is_text());
        let mut index: HashMap<Value<'_>, Vec<usize>, foldhash::fast::RandomState> = HashMap::default();
        let bisects = open == 0 || (rise && open * BISECTION_STEPS < self.len());
        if !bisects {
            (0..self.len()).for_each(|code| index.entry(own(code)).or_default().push(code));
        }
        let of_value = |value: &Value<'_>| match bisects {
            false => index.get(value).cloned().unwrap_or_default(),
            true => (bisect(0..self.len(), |code| own(code) < *value)..self.len())
                .take_while(|&code| own(code) == *value)
                .collect(),
        };
        let find = |code: usize| {
            let alike: Vec<usize> = of_value(&new.read(new_reading, code));
            let same = alike.iter().copied().find(|&known| self.is_same(known, new, code));
            let only = || alike.first().copied().filter(|&known| alike.len() == 1 && self.may_be(known, new, code));
            same.or_else(only)
                .or_else(|| self.other_blank(new, code))
                .map(|known| Match { code: known as u32, exact: same.is_some() })
        };
        copies.into_par_iter().enumerate().with_min_len(1024).map(|(code, copy)| copy.or_else(|| find(code))).collect()
    }

    /// For each `new` label, the known label with the identical representation, as far as one merge pass over both
    /// finds it.
    fn copies(&self, new: &Self) -> Result<Vec<Option<Match>>> {
        let is_alike = self.values.data_type() == new.values.data_type() || (self.is_text() && new.is_text());
        if !is_alike || new.len() * BISECTION_STEPS < self.len() || self.values.data_type().is_null() {
            return Ok(vec![None; new.len()]);
        }
        let (theirs, order) =
            (arrow_cast::cast(&new.values, self.values.data_type())?, SortOptions::default().nulls_last());
        let (compare, mut own) = (arrow_ord::ord::make_comparator(&self.values, &theirs, order)?, 0);
        let copy = |code: usize| loop {
            match (own < self.len()).then(|| compare(own, code))? {
                Ordering::Less => own += 1,
                Ordering::Equal => {
                    own += 1;
                    return Some(Match { code: own as u32 - 1, exact: true });
                }
                Ordering::Greater => return None,
            }
        };
        Ok((0..new.len()).map(copy).collect())
    }

    /// The label that a formula or an option names. `names` are [`Self::names`].
    pub fn find_named(&self, names: &[String], name: &str, conventions: Conventions) -> Result<Option<u32>> {
        let wanted = Value::text(name);
        if let Some(code) = names.iter().position(|known| Value::text(known) == wanted) {
            return Ok(Some(code as u32));
        }
        let (named, _) =
            Collation::new(ColumnKind::Untyped, conventions).code(&[Arc::new(StringArray::from(vec![name]))])?;
        Ok(self.find(&named.keep(vec![0])?)?[0].map(|found| found.code))
    }

    fn is_text(&self) -> bool {
        self.values.data_type().is_string()
    }

    pub(super) fn read(&self, notation: Option<Notation>, code: usize) -> Value<'_> {
        let read = notation.and_then(|notation| notation.read(text(&self.values, code)?));
        read.unwrap_or_else(|| Value::of(&self.values, code))
    }

    /// The notation in which to compare this text with typed labels: the one that parses all of it, or else the most.
    fn reading_for(&self, typed: &Self, settled: Option<Notation>) -> Result<Option<Notation>> {
        let suits = |notation: &Notation| match (notation, typed.values.data_type()) {
            (Notation::Truth, data_type) => *data_type == DataType::Boolean,
            (Notation::Number(_), data_type) => data_type.is_numeric() || *data_type == DataType::Boolean,
            (Notation::Date(_), data_type) => data_type.is_temporal(),
            (Notation::Period(_), _) => false,
        };
        if settled.as_ref().is_some_and(suits) {
            return Ok(settled);
        }
        let mut whole = self.collation.notations.iter().copied().filter(suits);
        let Some(first) = whole.next() else {
            let readable = |notation: &Notation| {
                (0..self.len())
                    .filter(|&code| text(&self.values, code).and_then(|cell| notation.read(cell)).is_some())
                    .count()
            };
            return Ok(self.collation.allowed().into_iter().rev().filter(suits).max_by_key(readable));
        };
        if let (Notation::Date(_), Some(second)) = (first, whole.next())
            && let Some(code) =
                (0..self.len()).find(|&code| self.read(Some(first), code) != self.read(Some(second), code))
        {
            let cell = text(&self.values, code).unwrap_or_default();
            refuse!("{}", cells::Ambiguity::DATE_ORDER.refusal(cell, cells::CellError::Ambiguous));
        }
        Ok(Some(first))
    }

    /// Whether two labels of equal value also have the same representation.
    fn is_same(&self, known: usize, new: &Self, code: usize) -> bool {
        match (text(&self.values, known), text(&new.values, code)) {
            (Some(known), Some(new)) => Value::text(known) == Value::text(new),
            (None, None) => self.is_null(known) == new.is_null(code),
            _ => false,
        }
    }

    /// Whether two labels of equal value but different representations may be matched.
    fn may_be(&self, known: usize, new: &Self, code: usize) -> bool {
        match (text(&self.values, known), text(&new.values, code)) {
            (Some(known), Some(new)) if matches!(self.collation.by_value(), Some(Notation::Number(_))) => {
                is_printed_number(known) && is_printed_number(new)
            }
            _ => true,
        }
    }

    /// A text file writes a null as a mark, such as an empty cell.
    fn other_blank(&self, new: &Self, code: usize) -> Option<usize> {
        let is_mark = |labels: &Self, code| {
            labels.collation.kind == ColumnKind::Untyped
                && text(&labels.values, code).is_some_and(|cell| cells::is_missing(cell.as_bytes()))
        };
        match new.is_null(code) {
            true => (0..self.len()).find(|&known| is_mark(self, known)),
            false => self.len().checked_sub(1).filter(|&last| is_mark(new, code) && self.is_null(last)),
        }
    }

    fn is_null(&self, code: usize) -> bool {
        self.values.is_null(code) || self.values.data_type().is_null()
    }
}
