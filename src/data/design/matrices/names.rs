//! Chooses the column that names a matrix's variables.

use std::collections::HashSet;

use arrow_array::{Array, ArrayRef, StringArray, builder::StringBuilder};

use crate::{
    base::{
        error::{Result, refuse},
        message::{choice, opt},
        text::quote,
    },
    data::{
        formula::{Names, loose},
        input::{ColumnKind, Input, Need, Role, cells},
        labels::display,
    },
};

/// Of the columns that are not samples, so many at the left and at the right are considered.
const CONSIDERED: (usize, usize) = (12, 4);

/// After this many rows, a later column that is of no use as names is dropped.
const PROBE_ROWS: usize = 1000;

/// The columns that may name the variables, as they are read. The first is the default.
pub(super) struct Naming {
    pub needs: Vec<Need>,
    headings: Vec<String>,
    /// `None` once a column is ruled out.
    cells: Vec<Option<StringBuilder>>,
    rule: Rule,
}

/// How the names are chosen among the columns.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    /// The caller chose the only one.
    Given,
    /// The first is the table's first column, or its pandas index.
    First,
    /// The first is a pandas index without a name, and the second is the table's first column.
    BareIndex,
    /// The first column is a sample, so only a column of text can be told from the unused samples.
    AnyText,
}

impl Naming {
    /// The caller's choice.
    pub fn given(input: &Input, column: usize) -> Self {
        Self { rule: Rule::Given, ..Self::of(input, vec![column]) }
    }

    /// Any of the columns that are not `samples`, starting with a pandas index or else the first column.
    pub fn among(input: &Input, samples: &[usize]) -> Self {
        let (samples, names): (HashSet<&usize>, _) = (samples.iter().collect(), Names::new(&input.names));
        // The keys of folders count as an index too, and have no type.
        let index = input.indexes().find(|&column| input.kind(column) != ColumnKind::Untyped);
        let first = index.unwrap_or(0);
        let is_usable = |column: &usize| {
            *column != first
                && !samples.contains(column)
                && !input.is_nested(*column)
                && !input.names[*column].trim().is_empty()
                && names.find(&input.names[*column]).is_ok()
        };
        let mut later: Vec<usize> = (0..input.names.len()).filter(is_usable).collect();
        if later.len() > CONSIDERED.0 + CONSIDERED.1 {
            later.drain(CONSIDERED.0..later.len() - CONSIDERED.1);
        }
        if samples.contains(&first) {
            return Self { rule: Rule::AnyText, ..Self::of(input, later) };
        }
        let leftmost = usize::from(first == 0);
        let is_bare_index = index.is_some() && is_unnamed(&input.names[first]) && later.first() == Some(&leftmost);
        let rule = if is_bare_index { Rule::BareIndex } else { Rule::First };
        Self { rule, ..Self::of(input, [vec![first], later].concat()) }
    }

    fn of(input: &Input, columns: Vec<usize>) -> Self {
        let role = |at: usize| if at == 0 { Role::Key } else { Role::Annotation };
        Self {
            needs: columns.iter().enumerate().map(|(at, &column)| Need { column, role: role(at) }).collect(),
            headings: columns.iter().map(|&column| input.names[column].clone()).collect(),
            cells: columns.iter().map(|_| Some(StringBuilder::new())).collect(),
            rule: Rule::First,
        }
    }

    /// Takes some rows of its `needs`.
    pub fn push(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for (at, (own, column)) in self.cells.iter_mut().zip(columns).enumerate() {
            let Some(cells) = own else { continue };
            let before = arrow_array::builder::ArrayBuilder::len(cells);
            display(column)?.iter().for_each(|cell| cells.append_value(cell.unwrap_or_default()));
            if at > 0 && (before..before + column.len()).contains(&PROBE_ROWS) {
                let so_far = cells.finish_cloned();
                // The second column may also be the first one after the row numbers.
                let is_of_use = match at {
                    1 => is_text(&so_far) || is_whole(&so_far),
                    _ => is_text(&so_far) && distinct_fraction(&so_far) > 0.05,
                };
                own.take_if(|_| !is_of_use && !is_identifier(&self.headings[at]));
            }
        }
        Ok(())
    }

    /// The chosen column, and its names.
    pub fn finish(mut self) -> Result<(usize, StringArray)> {
        let all: Vec<Option<StringArray>> = self.cells.iter_mut().map(|cells| Some(cells.as_mut()?.finish())).collect();
        let chosen = match self.rule {
            Rule::Given => 0,
            Rule::First | Rule::BareIndex => choose(&self.headings, &all, self.rule == Rule::BareIndex)?,
            Rule::AnyText => match all.iter().position(|cells| cells.as_ref().is_some_and(is_text)) {
                Some(at) => at + choose(&self.headings[at..], &all[at..], false)?,
                None => refuse!(
                    "its first column is a sample, and none names its variables; save it with its row names, or choose a column with {}",
                    opt("names")
                ),
            },
        };
        let names = all[chosen].clone().expect("only a column that was kept is chosen");
        if chosen > 0 && names.iter().flatten().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            refuse!(
                "column {} is not UTF-8; name its encoding, as in {}",
                quote(&self.headings[chosen]),
                choice("encoding", "windows-1252")
            );
        }
        Ok((self.needs[chosen].column, names))
    }
}

/// Which of `all` the columns names the variables: the first, unless it counts the rows or repeats itself where a later
/// one does not.
fn choose(headings: &[String], all: &[Option<StringArray>], is_bare_index: bool) -> Result<usize> {
    let (first, heading) = (all[0].as_ref().expect("the first column is kept"), &headings[0]);
    let is_chromosome = ["chr", "chrom", "chromosome"].contains(&loose(heading).trim_start_matches('#').trim());
    if all[1..].iter().all(Option::is_none) && !is_chromosome {
        return Ok(0);
    }
    // After a chromosome, identifiers may be numbers, and the only text a variant's alleles.
    if let Some(at) = headings.iter().position(|heading| is_chromosome && is_identifier(heading)) {
        return Ok(at);
    }
    let texts = all.iter().enumerate().skip(1).filter_map(|(at, cells)| Some((at, cells.as_ref()?)));
    let texts = texts.filter(|(_, cells)| is_text(cells)).map(|(at, cells)| (at, distinct_fraction(cells)));
    // Of equally distinct columns, the earliest.
    let text = texts.reduce(|best, other| if other.1 > best.1 { other } else { best });
    let second = all.get(1).and_then(Option::as_ref);
    let has_numeric_ids = second.is_some_and(|cells| is_whole(cells) && distinct_fraction(cells) > 0.9);

    if is_bare_index && is_whole(first) {
        // Filtering or sorting a frame leaves its old row numbers in the index.
        let numbers: Vec<i64> = first.iter().flatten().filter_map(whole).collect();
        let are_row_numbers = numbers.is_sorted() || numbers.iter().all(|&number| number < numbers.len() as i64);
        match (second.is_some_and(is_text), has_numeric_ids, are_row_numbers) {
            (true, ..) => return Ok(1 + choose(&headings[1..], &all[1..], false)?),
            (_, true, true) => return Ok(1),
            (_, true, false) => refuse!(
                "either its index or its column {} may name its variables; give the index a name, or choose with {}",
                quote(&headings[1]),
                opt("names")
            ),
            _ => {}
        }
    }
    let (fraction, counts) = (distinct_fraction(first), counts_rows(first));
    Ok(match text {
        _ if counts && is_unnamed(heading) && has_numeric_ids => 1,
        Some((at, 1.0)) if fraction < 1.0 || counts || is_chromosome => at,
        // A few names may repeat, such as `.` for the variants without one.
        Some((at, own)) if own > 0.5 && (fraction <= 0.5 || counts || is_chromosome) => at,
        _ if is_chromosome && fraction < 1.0 => refuse!(
            "its first column {} repeats itself, and no other column of text names its variables; choose one with {}",
            quote(heading),
            opt("names")
        ),
        _ => 0,
    })
}

/// Whether a heading is what R, readr or pandas give to row names that had none.
pub(super) fn is_unnamed(heading: &str) -> bool {
    ["", "X", "...1", "Unnamed: 0", "index", "__index_level_0__"].contains(&heading.trim())
}

/// Whether a heading is one that BED, VCF or PLINK files give to their identifiers.
fn is_identifier(heading: &str) -> bool {
    ["snp", "id", "pid", "phenotype_id", "gene_id", "gene"].contains(&loose(heading).as_str())
}

fn whole(cell: &str) -> Option<i64> {
    let cell = cell.trim();
    cell.strip_suffix(".0").unwrap_or(cell).parse().ok()
}

pub(super) fn is_whole(cells: &StringArray) -> bool {
    cells.iter().all(|cell| cell.and_then(whole).is_some())
}

/// Whether the cells are 0, 1, 2 and so on, or 1, 2, 3 and so on.
pub(super) fn counts_rows(cells: &StringArray) -> bool {
    [0, 1].into_iter().any(|first| cells.iter().zip(first..).all(|(cell, row)| cell.and_then(whole) == Some(row)))
}

/// Whether most cells that are not missing have a letter and are no numbers. `100;250`, a list of positions, has none.
fn is_text(cells: &StringArray) -> bool {
    let present = || cells.iter().flatten().filter(|cell| !cells::is_missing(cell.trim().as_bytes()));
    let is_word = |cell: &&str| cell.contains(char::is_alphabetic) && !cells::is_number(cell.as_bytes());
    2 * present().filter(is_word).count() > present().count()
}

/// The number of different cells over the number of cells.
pub(super) fn distinct_fraction(cells: &StringArray) -> f64 {
    let distinct: HashSet<Option<&str>, foldhash::fast::RandomState> = cells.iter().collect();
    distinct.len() as f64 / cells.len().max(1) as f64
}
