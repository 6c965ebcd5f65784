//! Names fits by what tells them apart.

use crate::results::report::{
    About,
    aggregate::RowName,
    draw::text::{label, labels},
};

/// The parts of a name that are shown.
pub(super) struct NameParts<'a>(Vec<(&'a str, Part)>);

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Term,
    Key(usize),
    Target,
    Time,
}

impl<'a> NameParts<'a> {
    /// The parts that name a group's fit, or all its windows. The target is left out if it is `known`, unless nothing
    /// else is left.
    pub fn of_fits(about: &'a About, known: bool) -> Self {
        let mut parts = Vec::from_iter(about.is_scan.then_some(("candidate", Part::Term)));
        parts.extend(about.keys.iter().enumerate().map(|(index, key)| (key.as_str(), Part::Key(index))));
        parts.extend((parts.is_empty() || (about.targets > 1 && !known)).then_some(("target", Part::Target)));
        Self(parts)
    }

    /// Like [`Self::of_fits`], with the end of the window if there is one.
    pub fn of_rows(about: &'a About, known: bool) -> Self {
        let Self(mut parts) = Self::of_fits(about, known);
        parts.extend(about.time.as_deref().map(|name| (name, Part::Time)));
        Self(parts)
    }

    /// The part that names each row of one fit.
    pub fn of_terms(heading: &'a str) -> Self {
        Self(vec![(heading, Part::Term)])
    }

    pub fn heading(&self) -> String {
        joined(self.0.iter().map(|(heading, _)| label(heading)))
    }

    /// Names that are shown together.
    pub fn names(&self, names: &[&RowName]) -> Vec<String> {
        let column = |&(_, part): &(&str, Part)| labels(&Vec::from_iter(names.iter().map(|name| part.of(name))));
        let columns: Vec<Vec<String>> = self.0.iter().map(column).collect();
        (0..names.len()).map(|row| joined(columns.iter().map(|column| column[row].clone()))).collect()
    }
}

impl Part {
    fn of(self, name: &RowName) -> Option<&str> {
        match self {
            Self::Term => Some(&name.term),
            Self::Key(index) => name.keys[index].as_deref(),
            Self::Target => Some(&name.target),
            Self::Time => name.time.as_deref(),
        }
    }
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(" · ")
}
