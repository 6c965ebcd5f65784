//! Finds the data's column that names the samples, where the caller has not said which it is.

use std::ops::ControlFlow;

use arrow_array::{ArrayRef, StringArray};

use super::{
    Matrix,
    names::{counts_rows, distinct_fraction, is_unnamed, is_whole},
    samples::SampleNames,
};
use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        text::quote,
    },
    data::{
        formula::Names,
        input::{ColumnKind, Conventions, Input, Need, Piece, Reading, Role, join, unify},
        labels::{Collation, display},
    },
};

/// The choice is made from the data's index and its first `MAX_COLUMNS` columns, in their first `MAX_ROWS` rows.
const MAX_COLUMNS: usize = 100;
const MAX_ROWS: usize = 1000;

/// A column of the data whose first cells all differ.
struct Candidate {
    name: String,
    values: ArrayRef,
    collation: Collation,
    cells: StringArray,
    is_index: bool,
    /// For each row, its place in the matrix's header.
    places: Vec<Option<usize>>,
}

impl Candidate {
    fn matches(&self) -> usize {
        self.places.iter().flatten().count()
    }

    /// Whether it may hold only the row numbers that R or pandas added, which match numbered samples by chance.
    fn may_number_rows(&self) -> bool {
        is_unnamed(&self.name) && is_whole(&self.cells)
    }
}

impl Matrix {
    /// The name of the first of the data's columns whose values this matrix's header holds, or else of the one that
    /// comes nearest to that. `None` stands for the data's first column.
    pub(crate) fn sample_column(&self, data: Input, reading: &Reading) -> Result<Option<String>> {
        let first = data.names.first().cloned();
        let mut candidates = candidates(data, reading.conventions)?;
        let wanted: Vec<&str> = candidates.iter().flat_map(|own| own.cells.iter().flatten()).collect();
        let names = self.header(&wanted, reading)?;
        let header = SampleNames::new(names.iter().map(String::as_str), reading.conventions)?;
        for candidate in &mut candidates {
            let (labels, codes) = candidate.collation.clone().code(std::slice::from_ref(&candidate.values))?;
            // Labels that cannot be compared with the header, such as ambiguous dates, match nothing.
            let places = header.places(&labels).unwrap_or_else(|_| vec![&[]; labels.len()]);
            candidate.places = codes[0].iter().map(|&code| places[code as usize].first().copied()).collect();
        }
        Ok(choose(&candidates)?.map(|own| own.name.clone()).filter(|name| Some(name) != first.as_ref()))
    }
}

fn candidates(data: Input, conventions: Conventions) -> Result<Vec<Candidate>> {
    let all = data.names.clone();
    let (names, indexes) = (Names::new(&all), Vec::from_iter(data.indexes()));
    // The keys of folders count as an index too, but come last.
    let own_indexes = indexes.iter().copied().filter(|&column| data.kind(column) != ColumnKind::Untyped);
    let mut columns: Vec<usize> = own_indexes.collect();
    let others: Vec<usize> = (0..all.len().min(MAX_COLUMNS)).filter(|column| !columns.contains(column)).collect();
    columns.extend(others);
    columns.retain(|&column| !data.is_nested(column) && (column == 0 || names.find(&all[column]).is_ok()));

    let needs: Vec<Need> = columns.iter().map(|&column| Need { column, role: Role::Annotation }).collect();
    let (kinds, mut head): (Vec<ColumnKind>, _) =
        (columns.iter().map(|&column| data.kind(column)).collect(), Vec::new());
    let _ = data.scan_while(&needs, &mut |piece: Piece| {
        let rows = head.iter().map(|piece: &Piece| piece.rows).sum::<usize>();
        head.push(piece.slice(0..piece.rows.min(MAX_ROWS - rows)));
        Ok(if rows + piece.rows < MAX_ROWS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    let candidate = |(at, &column): (usize, &usize)| {
        let mut pieces: Vec<ArrayRef> = head.iter().map(|piece| piece.columns[at].clone()).collect();
        unify(&mut pieces, &all[column], Role::Key).ok()?;
        let values = join(&pieces).ok()?;
        let (cells, collation) = (display(&values).ok()?, Collation::new(kinds[at], conventions));
        let (name, is_index) = (all[column].clone(), indexes.contains(&column));
        // A sample that is named twice is reported later, under its own column's name.
        (distinct_fraction(&cells) > 0.5 && collation.clone().code(&pieces).is_ok()).then_some(Candidate {
            name,
            values,
            collation,
            cells,
            is_index,
            places: Vec::new(),
        })
    };
    Ok(columns.iter().enumerate().filter_map(candidate).collect())
}

fn choose(candidates: &[Candidate]) -> Result<Option<&Candidate>> {
    let is_held = |own: &&Candidate| own.matches() == own.places.len() && distinct_fraction(&own.cells) == 1.0;
    let named = || candidates.iter().filter(|own| !own.may_number_rows());
    let Some(numbers) = candidates.iter().filter(|own| own.may_number_rows()).find(is_held) else {
        let nearest = || candidates.iter().rev().max_by_key(|own| (!own.may_number_rows(), nearness(own)));
        return Ok(named().find(is_held).or_else(nearest));
    };
    // If the table has row numbers, try its first named column, as would be done without them.
    if let Some(first) = named().next().filter(is_held)
        && (numbers.is_index || counts_rows(&numbers.cells))
    {
        return Ok(Some(first));
    }
    let is_rival = |own: &&Candidate| {
        own.places != numbers.places
            && 2 * own.matches() >= own.places.len()
            && (is_held(own) || named().next().is_some_and(|first| first.name == own.name))
    };
    if let Some(rival) = named().find(is_rival) {
        refuse!(
            "both the data's row names and its column {} hold names from the matrix's header, in different ways; {} chooses the column that names the samples",
            quote(&rival.name),
            opt("id")
        );
    }
    Ok(Some(numbers))
}

/// How likely a column is to be the one that was meant, though the header does not hold it. Numbers may match by chance.
fn nearness(candidate: &Candidate) -> usize {
    if is_whole(&candidate.cells) && 2 * candidate.matches() <= candidate.places.len() {
        0
    } else {
        candidate.matches()
    }
}
