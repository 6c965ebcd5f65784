//! The order of a column's labels: as declared, or numbers and times by value and text by its bytes.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use arrow_array::{Array, ArrayRef, cast::AsArray, types::Float64Type};
use arrow_schema::DataType;
use rayon::prelude::*;

use super::{Coded, Digits, Labels, Quantity, Value, notation::Notation, text};
use crate::{
    base::error::Result,
    data::input::{ColumnKind, Conventions, Decimal, cells, value_type},
};

/// How a column's labels are ordered, as far as its values so far show. All parts of a large table use the same one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Collation {
    pub(super) kind: ColumnKind,
    conventions: Conventions,
    /// The notations that can parse all of the column's text so far.
    pub(super) notations: Vec<Notation>,
    pub(super) short_years: cells::ShortYears,
    /// Whether its numbers are YYYYMM, YYYYMMDD or plain. It is `None` unless this is an order column with numbers.
    pub digits: Option<Digits>,
    /// Each list of its labels in a declared order.
    lists: Vec<ArrayRef>,
    /// Whether the declared orders contradict each other, and are therefore ignored.
    pub(super) contradictory: bool,
}

impl Collation {
    pub fn new(kind: ColumnKind, conventions: Conventions) -> Self {
        // The decimal mark of text files does not apply to the string columns of a typed table.
        let decimal = if kind == ColumnKind::Untyped { conventions.decimal } else { Some(Decimal::Point) };
        let conventions = Conventions { decimal, ..conventions };
        Self {
            kind,
            conventions,
            notations: Notation::all(conventions),
            short_years: cells::ShortYears::default(),
            digits: None,
            lists: Vec::new(),
            contradictory: false,
        }
    }

    /// The ways of reading text that the conventions allow.
    pub(super) fn allowed(&self) -> Vec<Notation> {
        Notation::all(self.conventions)
    }

    /// Takes note of the order that a piece declares. Joining and spilling pieces loses that.
    pub fn note_declared(&mut self, piece: &ArrayRef) {
        let Some(list) = piece.as_any_dictionary_opt().filter(|_| self.kind.is_declared()).map(|coded| coded.values())
        else {
            return;
        };
        if !self.lists.iter().rev().any(|known| known.to_data().ptr_eq(&list.to_data()) || known == list) {
            self.lists.push(Arc::clone(list));
        }
    }

    /// Declares that the labels in each of these lists are in order.
    pub fn list(&mut self, lists: Vec<ArrayRef>) {
        self.lists = lists;
    }

    /// Takes note of some distinct labels.
    pub fn note(&mut self, labels: &ArrayRef) {
        if !labels.data_type().is_string() {
            return;
        }
        let cells = || (0..labels.len()).into_par_iter().with_min_len(1024).filter_map(|code| text(labels, code));
        self.notations.retain(|notation| cells().all(|cell| notation.read(cell).is_some()));
        if let Some(&Notation::Date(order)) = self.notations.first() {
            let short = |cell: &&str| {
                cells::instant_as(cell.trim(), order)
                    .filter(|instant| instant.short_year.is_some())
                    .map(|instant| (instant, cell.to_string()))
            };
            for (instant, cell) in cells().filter_map(|cell| short(&cell)).collect::<Vec<_>>() {
                self.short_years.note(instant, &cell);
            }
        }
    }

    /// Updates `digits` from a piece of an order column. If the piece is text, call [`Self::note`] first.
    pub fn note_digits(&mut self, piece: &ArrayRef) -> Result<()> {
        let data_type = value_type(piece.data_type());
        self.digits = match self.notations.first() {
            _ if self.digits == Some(Digits::Plain) || data_type.is_null() => self.digits,
            _ if data_type.is_numeric() => {
                let floats = arrow_cast::cast(piece, &DataType::Float64)?;
                let finite = floats.as_primitive::<Float64Type>().iter().flatten().filter(|own| own.is_finite());
                Digits::of(self.digits, finite.map(|own| (own.fract() == 0.0).then_some(own as i64)))
            }
            Some(notation @ Notation::Number(_)) if data_type.is_string() => {
                let labels = Coded::new(std::slice::from_ref(piece))?.levels;
                let values = (0..labels.len()).filter_map(|code| notation.read(text(&labels, code)?));
                Digits::of(self.digits, values.filter(Value::is_finite).map(|value| value.as_whole()))
            }
            _ => Some(Digits::Plain),
        };
        Ok(())
    }

    /// Reads a time line of new data like the one that was `fitted`, where it could be read in two ways.
    pub fn expecting(mut self, fitted: Option<Quantity>) -> Self {
        if !matches!(fitted, Some(Quantity::Months | Quantity::Dates)) {
            self.digits = Some(Digits::Plain);
        }
        // 2011-12 is a month or a season.
        self.notations.retain(|own| fitted != Some(Quantity::Months) || own.quantity() != Quantity::Seasons);
        self
    }

    /// Whether more text could change how it is read.
    pub fn is_open(&self) -> bool {
        !self.notations.is_empty()
    }

    /// Whether labels are ordered as under `other`.
    pub fn orders_like(&self, other: &Self) -> bool {
        (self.notations.first(), self.short_years.validate().is_ok(), self.lists.len())
            == (other.notations.first(), other.short_years.validate().is_ok(), other.lists.len())
    }

    /// The notation by which untyped text is ordered, if all of it parses as numbers, times or truth values.
    pub(super) fn by_value(&self) -> Option<Notation> {
        let first = self.notations.first().filter(|notation| !matches!(notation, Notation::Period(_)));
        first.copied().filter(|_| self.kind == ColumnKind::Untyped && self.short_years.validate().is_ok())
    }

    pub(super) fn is_declared(&self) -> bool {
        !self.lists.is_empty() && !self.contradictory
    }

    /// The labels among a column's pieces, and each row's code. Some labels may be unused.
    pub fn code(mut self, pieces: &[ArrayRef]) -> Result<(Labels, Vec<Vec<u32>>)> {
        let data_type = value_type(pieces[0].data_type());
        let lists = self.lists.iter().map(|list| arrow_cast::cast(list, data_type)).collect::<Result<Vec<_>, _>>()?;
        let mut coded = Coded::new(&[pieces, &lists].concat())?;
        self.note(&coded.levels);
        if let Some(notation) = self.by_value().filter(|_| data_type.is_string()) {
            let value = |code| text(&coded.levels, code).and_then(|cell| notation.read(cell)).unwrap_or(Value::Missing);
            let values: Vec<Value<'_>> =
                (0..coded.levels.len()).into_par_iter().with_min_len(1024).map(value).collect();
            if !values.is_sorted() {
                let mut order: Vec<u32> = (0..values.len() as u32).collect();
                order.par_sort_by_key(|&code| &values[code as usize]);
                coded.reorder(order)?;
            }
        }
        let lists = coded.codes.split_off(pieces.len());
        if !lists.iter().all(|list| list.is_sorted()) {
            match merged(&lists, coded.levels.len()) {
                Some(order) => coded.reorder(order)?,
                None => self.contradictory = true,
            }
        }
        Ok((Labels { values: coded.levels, collation: self }, coded.codes))
    }
}

/// A topological sort of `count` codes that agrees with every list, with ties in code order. The last code, which is
/// the null's, stays last.
fn merged(lists: &[Vec<u32>], count: usize) -> Option<Vec<u32>> {
    let (mut followers, mut waiting_for) = (vec![Vec::new(); count], vec![0_usize; count]);
    let mut last_list = vec![usize::MAX; count];
    for (index, list) in lists.iter().enumerate() {
        let is_new = |code: &u32| {
            *code as usize + 1 < count && std::mem::replace(&mut last_list[*code as usize], index) != index
        };
        for pair in list.iter().copied().filter(is_new).collect::<Vec<_>>().windows(2) {
            followers[pair[0] as usize].push(pair[1]);
            waiting_for[pair[1] as usize] += 1;
        }
    }
    let mut ready: BinaryHeap<_> =
        (0..count as u32).filter(|&code| waiting_for[code as usize] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(count);
    while let Some(Reverse(code)) = ready.pop() {
        order.push(code);
        for &next in &followers[code as usize] {
            waiting_for[next as usize] -= 1;
            ready.extend((waiting_for[next as usize] == 0).then_some(Reverse(next)));
        }
    }
    (order.len() == count).then_some(order)
}
