//! `each(...)`: the candidates of a scan.

use std::{collections::HashSet, ops::Range};

use super::{
    Expression, Variable,
    lexer::{Parser, error_at},
    parser::{Atom, TermSyntax},
    resolver::Resolver,
};
use crate::base::error::Result;

/// The candidates, each of which is fitted in turn.
#[derive(Clone, Debug)]
pub(crate) struct Each {
    /// The variable that stands for them in the terms. Its value is 1.
    pub variable: usize,
    pub members: Vec<Variable>,
    /// The matrix, if they are just its variables. Those are not listed as members.
    pub matrix: Option<usize>,
}

/// What stands between the brackets.
#[derive(Clone, Debug)]
pub(super) struct CandidateList {
    pub span: Range<usize>,
    /// Each part, and whether it is added or taken away. `None` is `.`.
    parts: Vec<(bool, Option<Atom>)>,
}

impl CandidateList {
    pub fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.parts.iter().filter_map(|(_, atom)| atom.as_ref())
    }

    pub fn has_dot(&self) -> bool {
        self.atoms().count() < self.parts.len()
    }
}

impl Parser<'_> {
    /// The rest of `each(...)`, which began at `start`.
    pub(super) fn each(&mut self, start: usize) -> Result<TermSyntax> {
        let mut parts = Vec::new();
        loop {
            let added = !self.eat("-");
            if added && !self.eat("+") && !parts.is_empty() {
                break;
            }
            let inside = self.start();
            if self.word() == "." && self.eat(".") {
                parts.push((added, None));
                continue;
            } else if self.category()?.is_some() {
                return Err(self.error_from(inside, "a candidate must be a number, not a category"));
            } else if ["poly", "ns"].into_iter().any(|curve| self.eat_before(curve, "(")) {
                return Err(self.error_from(inside, "a candidate must be one column"));
            }
            // Patterns are written as on the left, where `*` cannot be a product.
            self.in_targets = true;
            let atom = self.factor();
            self.in_targets = false;
            parts.push((added, Some(atom?)));
        }
        self.expect(
            ")",
            "expected `)`; each(...) takes names and patterns joined by + or -, and products go outside it",
        )?;
        let bare = |span: Range<usize>| self.text[span].replace(char::is_whitespace, "");
        if self.listing.as_ref().is_some_and(|earlier| bare(earlier.span.clone()) != bare(start..self.at)) {
            let why =
                "a formula can have only one each(...); to scan more columns, list them in it, as in each(a* + b*)";
            return Err(self.error_from(start, why));
        }
        self.listing.get_or_insert(CandidateList { span: start..self.at, parts });
        Ok(TermSyntax::Each)
    }
}

impl Resolver<'_> {
    pub(super) fn scanned_matrix(&self, listing: &CandidateList) -> Option<usize> {
        let [(true, Some(atom))] = &listing.parts[..] else { return None };
        self.bare_matrix(atom).map(|(matrix, _)| matrix)
    }

    /// The candidates, without the columns that are `passed` over, and every column that the listing touches.
    /// `.` stands for nothing unless `with_dot`.
    pub(super) fn members(
        &self,
        listing: &CandidateList,
        passed: &HashSet<usize>,
        with_dot: bool,
    ) -> Result<(Vec<Variable>, Vec<usize>)> {
        let (mut members, mut touched) = (Vec::<Variable>::new(), Vec::new());
        if self.scanned_matrix(listing).is_some() {
            return Ok((members, touched));
        }
        for (added, atom) in &listing.parts {
            let own = match atom {
                // Columns that are removed from `.` may be the targets, so they are resolved in the same pass as `.`.
                Some(_) if !added && with_dot != listing.has_dot() => continue,
                Some(atom) if !added => self.expand(atom, &HashSet::new())?,
                Some(atom) => self.expand(atom, passed)?,
                None => {
                    let columns = self.columns(passed, |_| with_dot)?.into_iter();
                    columns.map(|(column, name)| Variable::plain(name, Expression::Column(column))).collect()
                }
            };
            touched.extend(own.iter().flat_map(|member| member.expression.columns()));
            match (added, members.is_empty()) {
                (true, true) => members = own,
                (true, false) => {
                    let known: HashSet<String> = members.iter().map(|member| member.label.clone()).collect();
                    members.extend(own.into_iter().filter(|member| !known.contains(&member.label)));
                }
                (false, _) => {
                    let taken: HashSet<String> = own.into_iter().map(|member| member.label).collect();
                    members.retain(|member| !taken.contains(&member.label));
                }
            }
        }
        if with_dot == listing.has_dot() && members.is_empty() {
            return Err(error_at(self.text, listing.span.clone(), "this leaves no column to scan"));
        }
        Ok((members, touched))
    }
}
