//! Finds the data's rows among a matrix's columns.

use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};

use super::Loading;
use crate::{
    base::{
        error::{Result, refuse},
        text::{first_few, quote},
    },
    data::{
        design::{Known, Plan, about},
        input::{Kind, Piece, Role, unify},
        labels::{Collation, Labels},
    },
};

/// The data's rows.
pub(crate) struct Samples {
    pub(super) rows: usize,
    ids: Option<Ids>,
}

struct Ids {
    column: String,
    labels: Labels,
    names: Vec<String>,
    /// For each row.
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

    /// Each row's place in the `header` of the matrix with this name.
    pub(super) fn find<'a>(
        &self,
        matrix: &str,
        header: impl Iterator<Item = &'a str>,
        job: &mut Loading<'_>,
    ) -> Result<Vec<usize>> {
        let Ids { column, labels, names, codes } = self.ids.as_ref().expect("a plan has ids if a matrix needs them");
        let header: Vec<&str> = header.map(str::trim).collect();
        let all: ArrayRef = Arc::new(StringArray::from_iter_values(&header));
        let (known, of_header) = Collation::new(Kind::Untyped, job.reading.conventions).code(&[all])?;
        let mut places = vec![Vec::new(); known.len()];
        of_header[0].iter().enumerate().for_each(|(place, &code)| places[code as usize].push(place));
        let (found, mut is_used) = (known.find(labels)?, vec![false; header.len()]);
        let places_of = |code: &u32| found[*code as usize].map_or(&[][..], |found| &places[found.code as usize]);
        let place = |code: &u32| match (places_of(code), quote(&names[*code as usize])) {
            (&[place], _) if !std::mem::replace(&mut is_used[place], true) => Ok(place),
            ([_], name) => {
                refuse!("two rows of the data have the sample {name} in {}, however they spell it", quote(column))
            }
            ([_, _, ..], name) => refuse!("two of its columns are named {name}"),
            ([], name) => refuse!(
                "it has no column for the sample {name}, and lacks {} of the {} in the data's column {} (--id chooses another); its columns are {}",
                codes.iter().filter(|code| places_of(code).is_empty()).count(),
                codes.len(),
                quote(column),
                first_few(&header, 5)
            ),
        };
        let places = codes.iter().map(place).collect::<Result<_>>()?;
        let others: Vec<&str> = header
            .iter()
            .zip(is_used)
            .filter(|(name, used)| !used && !name.is_empty())
            .map(|(name, _)| *name)
            .collect();
        if !others.is_empty() {
            job.notes.push(format!(
                "the matrix {} has columns that are no rows of the data, and are left out: {}",
                quote(matrix),
                first_few(&others, 5)
            ));
        }
        Ok(places)
    }
}

impl Ids {
    fn new(plan: &Plan, need: usize, pieces: &[Piece]) -> Result<Self> {
        let column = plan.names[need].clone();
        let mut pieces: Vec<ArrayRef> = pieces.iter().map(|piece| Arc::clone(&piece.columns[need])).collect();
        unify(&mut pieces, &column, Role::Key)?;
        let (all, mut codes) = Known::default().collation(plan, need).code(&pieces)?;
        let labels = all.compact(&mut codes, |_| true)?;
        let (names, codes) = (labels.names()?, codes.concat());
        let mut seen = vec![false; names.len()];
        for (row, &code) in codes.iter().enumerate() {
            if names[code as usize].is_empty() {
                refuse!("row {} names no sample for the matrix to match; --id chooses the column that does", row + 1);
            } else if std::mem::replace(&mut seen[code as usize], true) {
                refuse!(
                    "the sample {} is named twice, and a matrix has one column for each row; --id chooses the column that names the samples",
                    quote(&names[code as usize])
                );
            }
        }
        Ok(Self { column, labels, names, codes })
    }
}
