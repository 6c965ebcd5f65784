//! Finds the data's rows among a matrix's columns.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, StringArray};

use super::{LoadContext, names::is_unnamed};
use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        text::{first_few, quote},
    },
    data::{
        design::{KnownLabels, Plan, about},
        formula::loose,
        input::{ColumnKind, Conventions, Piece, Role, cells, unify},
        labels::{Collation, Labels},
    },
};

/// The data's rows, which are the samples that a matrix must have.
pub(crate) struct Samples {
    pub(super) rows: usize,
    ids: Option<Ids>,
}

struct Ids {
    column: String,
    labels: Labels,
    names: Vec<String>,
    /// The code of each row's label.
    codes: Vec<u32>,
}

impl Samples {
    pub fn new(plan: &Plan, pieces: &[Piece]) -> Result<Self> {
        let ids = plan.id.map(|need| Ids::new(plan, need, pieces).map_err(about(&plan.names[need]))).transpose()?;
        Ok(Self { rows: pieces.iter().map(|piece| piece.rows).sum(), ids })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.ids.iter().flat_map(|ids| &ids.names).map(String::as_str)
    }

    /// Each row's place in a matrix's `header`.
    pub(super) fn find(&self, header: &[&str], job: &LoadContext<'_>) -> Result<Vec<usize>> {
        let Ids { column, labels, names, codes } = self.ids.as_ref().expect("a plan has ids if a matrix needs them");
        let known = SampleNames::new(header.iter().copied(), job.reading.conventions)?;
        let (places, mut is_used) = (known.places(labels)?, vec![false; header.len()]);
        let source = match is_unnamed(column) {
            true => "row names".to_owned(),
            false => format!("column {}", quote(column)),
        };
        let lacking: Vec<&str> = codes
            .iter()
            .filter(|&&code| places[code as usize].is_empty())
            .map(|&code| &*names[code as usize])
            .collect();
        if let Some(name) = lacking.first() {
            places.iter().copied().flatten().for_each(|&place| is_used[place] = true);
            refuse!(
                "it has no column for the sample {}, and lacks {} of the {} in the data's {source} ({} chooses another){}",
                quote(name),
                lacking.len(),
                codes.len(),
                opt("id"),
                suggestion(&lacking, header, &is_used)
            );
        }
        let place = |&code: &u32| match (places[code as usize], quote(&names[code as usize])) {
            (&[place], _) if !std::mem::replace(&mut is_used[place], true) => Ok(place),
            ([_], name) => refuse!("the data has the sample {name} twice in its {source}, however it is spelled"),
            (_, name) => refuse!("two of its columns are named {name}"),
        };
        let places: Vec<usize> = codes.iter().map(place).collect::<Result<_>>()?;
        // Without a header, the data's first row is taken for one, and its sample would be left out.
        let is_like_a_sample = || {
            cells::is_number(column.as_bytes())
                || names.iter().any(|name| strsim::normalized_levenshtein(name, column) >= 0.5)
        };
        if header.iter().skip(1).any(|name| name.trim() == column) && is_like_a_sample() {
            refuse!(
                "it has the sample {}, which the data has as the heading of a column; does the data lack a header?",
                quote(column)
            );
        }
        Ok(places)
    }
}

/// The names of a matrix's columns, as labels.
pub(super) struct SampleNames {
    labels: Labels,
    /// For each label, the columns that have it.
    places: Vec<Vec<usize>>,
    /// For each name in lower case, the columns that have it.
    by_loose_name: HashMap<String, Vec<usize>>,
}

impl SampleNames {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>, conventions: Conventions) -> Result<Self> {
        let all: StringArray = names.map(|name| Some(name.trim())).collect();
        let mut by_loose_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (place, name) in all.iter().flatten().enumerate().filter(|(_, name)| !name.is_empty()) {
            by_loose_name.entry(loose(name)).or_default().push(place);
        }
        let (labels, codes) = Collation::new(ColumnKind::Untyped, conventions).code(&[Arc::new(all)])?;
        let mut places = vec![Vec::new(); labels.len()];
        codes[0].iter().enumerate().for_each(|(place, &code)| places[code as usize].push(place));
        Ok(Self { labels, places, by_loose_name })
    }

    /// For each of some samples, the columns that have its name or, failing that, differ from it only in case.
    pub fn places(&self, samples: &Labels) -> Result<Vec<&[usize]>> {
        let found = self.labels.find(samples)?.into_iter().zip(samples.names()?);
        let places = found.map(|(found, name)| match found {
            Some(found) => &self.places[found.code as usize][..],
            None => self.by_loose_name.get(&loose(&name)).map_or(&[][..], Vec::as_slice),
        });
        Ok(places.collect())
    }
}

/// The end of a message, with the unmatched names in a `header` that are nearest to the first `lacking` samples.
fn suggestion(lacking: &[&str], header: &[&str], is_used: &[bool]) -> String {
    let mut unused: Vec<&str> = header.iter().zip(is_used).filter(|(_, used)| !**used).map(|(name, _)| *name).collect();
    unused.retain(|name| !name.trim().is_empty());
    let mut nearest = Vec::new();
    for sample in lacking.iter().take(3).map(|sample| loose(sample)) {
        // A name that contains the sample's, such as a path to its reads, is nearer than any other.
        let nearness = |name: &str| f64::from(name.contains(&sample)) + strsim::normalized_levenshtein(name, &sample);
        // Of equally near ones this is the last, since columns of annotations come first.
        let best = unused.iter().map(|name| nearness(&loose(name))).enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        nearest.extend(best.filter(|best| best.1 > 0.25).map(|(at, _)| unused.remove(at)));
    }
    match header.iter().rfind(|name| !name.trim().is_empty()) {
        _ if !nearest.is_empty() => format!("; the nearest of its other names: {}", first_few(&nearest, 3)),
        Some(last) => format!("; its last column is {}", quote(last)),
        None => String::new(),
    }
}

/// Adds a note that lists the named columns of `header` that match no sample.
pub(super) fn note_unused(matrix: &str, header: &[&str], places: &[usize], job: &mut LoadContext<'_>) {
    let mut others: Vec<&str> = header.iter().map(|name| name.trim()).collect();
    places.iter().for_each(|&place| others[place] = "");
    others.retain(|name| !name.is_empty());
    if !others.is_empty() {
        job.notes.push(format!(
            "the matrix {} has columns that are no rows of the data, and are left out: {}",
            quote(matrix),
            first_few(&others, 5)
        ));
    }
}

impl Ids {
    fn new(plan: &Plan, need: usize, pieces: &[Piece]) -> Result<Self> {
        let column = plan.names[need].clone();
        let mut pieces: Vec<ArrayRef> = pieces.iter().map(|piece| Arc::clone(&piece.columns[need])).collect();
        unify(&mut pieces, &column, Role::Key)?;
        let (all, mut codes) = KnownLabels::default().collation(plan, need).code(&pieces)?;
        let labels = all.compact(&mut codes, |_| true)?;
        let (names, codes) = (labels.names()?, codes.concat());
        let mut seen = vec![false; names.len()];
        for (row, &code) in codes.iter().enumerate() {
            if names[code as usize].is_empty() {
                refuse!(
                    "row {} names no sample for the matrix to match; {} chooses the column that does",
                    row + 1,
                    opt("id")
                );
            } else if std::mem::replace(&mut seen[code as usize], true) {
                refuse!(
                    "the sample {} is named twice, and a matrix has one column for each row; {} chooses the column that names the samples",
                    quote(&names[code as usize]),
                    opt("id")
                );
            }
        }
        Ok(Self { column, labels, names, codes })
    }
}
