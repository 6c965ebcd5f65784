//! A one-line summary of all fits.

use std::fmt;

use crate::{
    base::{
        message::Interface,
        text::{quote, with_noun},
    },
    data::design::Design,
    numeric::{
        drivers::{Check, scans::ScanResults},
        fits::Status,
    },
    results::{
        cautions::Cautions,
        tables::{Entry, RowStatus},
    },
};

/// The fits' statuses and dropped rows, and what else a caller should hear of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    statuses: [usize; Status::ALL.len()],
    /// Rows that were left out, summed over the fits.
    pub dropped_rows: usize,
    /// The comparison with the reference, if one was asked for.
    pub check: Option<Check>,
    /// The target and group of the comparison's worst difference.
    pub worst_fit: String,
    /// Why a GPU was given up for the CPU, if one was.
    pub warning: Option<String>,
    /// What the owner of the data should know about it, such as a row of totals that was left out, or tests that
    /// are unsafe.
    pub notes: Vec<String>,
    /// By status, the rows of a table of fitted values that was made with these fits.
    scored: [usize; RowStatus::NAMES.len()],
    /// The groups that an average which was made with these fits leaves out, for some target or term.
    pub(crate) left_out: usize,
    /// A suggestion for getting more of the fits to succeed.
    pub(crate) advice: Option<String>,
    /// The fits whose tests are unsafe, until they are [noted](Self::note_cautions).
    pub(crate) cautions: Cautions,
    /// Whether one row can be dropped from several fits.
    overlapping: bool,
}

impl Summary {
    /// The number of fits.
    pub fn fits(&self) -> usize {
        self.statuses.iter().sum()
    }

    /// Each status that occurs with its number of fits, the best first.
    pub fn statuses(&self) -> impl Iterator<Item = (Status, usize)> {
        let mut all: Vec<_> = Status::ALL.into_iter().zip(self.statuses).rev().filter(|(_, fits)| *fits > 0).collect();
        all.sort_by_key(|(status, _)| (!status.is_regular(), !status.has_estimates()));
        all.into_iter()
    }

    pub(crate) fn of<'a>(design: &Design, entries: impl Iterator<Item = Entry<'a>>) -> Self {
        let mut summary = Self { overlapping: design.targets() > 1 || design.plan.roles.windowed, ..Self::default() };
        for Entry { fit, rows, .. } in entries {
            summary.statuses[fit.status() as usize] += 1;
            summary.dropped_rows += rows - fit.n();
            summary.cautions.fits[fit.caution() as usize] += 1;
        }
        summary
    }

    pub(crate) fn of_scan(design: &Design, found: &ScanResults) -> Self {
        let (statuses, dropped_rows, warning) = (found.statuses, found.dropped_rows, found.warning.clone());
        let mut summary = Self { statuses, dropped_rows, warning, overlapping: true, ..Self::default() };
        summary.cautions.fits = found.cautions;
        found.check.into_iter().for_each(|check| summary.note(design, check));
        summary
    }

    pub(crate) fn of_rows(statuses: impl Iterator<Item = RowStatus>) -> Self {
        let mut summary = Self::default();
        statuses.for_each(|status| summary.scored[status as usize] += 1);
        summary
    }

    /// A copy without the counts that describe one particular table.
    pub(crate) fn of_fits_alone(&self) -> Self {
        Self { scored: Default::default(), left_out: 0, ..self.clone() }
    }

    /// Adds a note, unless an earlier note has the same subject (the text before the first colon).
    pub(crate) fn warn(&mut self, note: String) {
        if !self.notes.iter().any(|known| known.split(": ").next() == note.split(": ").next()) {
            self.notes.push(note);
        }
    }

    /// Turns the counts of unsafe tests into notes. It must have all the table's fits.
    pub(crate) fn note_cautions(&mut self, interface: Interface) {
        let fitted = self.statuses().filter(|(status, _)| status.has_estimates()).map(|(_, fits)| fits).sum();
        std::mem::take(&mut self.cautions).lines(fitted, interface).for_each(|line| self.warn(line));
    }

    /// Adds a comparison, whose `worst_at` has one of the design's groups.
    pub(crate) fn note(&mut self, design: &Design, check: Check) {
        let (group, target) = check.worst_at;
        let group = (check.worst > 0.0).then(|| design.values.groups.describe(group).unwrap_or_default());
        let worst_fit =
            group.map(|group| format!("the target {}{group}", quote(&design.plan.formula.targets[target].label)));
        self.absorb(Self { check: Some(check), worst_fit: worst_fit.unwrap_or_default(), ..Self::default() });
    }

    pub(crate) fn and(mut self, other: Self) -> Self {
        self.absorb(other);
        self
    }

    /// Whether most of the fits have too few rows.
    pub(crate) fn mostly_too_few_rows(&self) -> bool {
        2 * self.statuses[Status::TooFewRows as usize] > self.fits()
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        self.left_out += other.left_out;
        self.cautions.absorb(other.cautions);
        self.statuses.iter_mut().zip(other.statuses).for_each(|(own, other)| *own += other);
        self.scored.iter_mut().zip(other.scored).for_each(|(own, other)| *own += other);
        other.notes.into_iter().for_each(|note| self.warn(note));
        self.dropped_rows += other.dropped_rows;
        self.overlapping |= other.overlapping;
        self.warning = self.warning.take().or(other.warning);
        if let Some(check) = other.check {
            let own = self.check.unwrap_or_default();
            if check.worst > own.worst {
                self.worst_fit = other.worst_fit;
            }
            self.check = Some(own.join(check));
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scored = |skipped: usize| {
            let all = RowStatus::NAMES.iter().zip(self.scored).skip(skipped).filter(|(_, rows)| *rows > 0);
            all.map(|(status, rows)| format!("{rows} {status}")).collect::<Vec<_>>().join(", ")
        };
        // A saved model predicts without reading all its fits.
        if self.fits() == 0 && self.scored.iter().any(|rows| *rows > 0) {
            return write!(f, "{} ({})", with_noun(self.scored.iter().sum::<usize>(), "row"), scored(0));
        }
        let statuses: Vec<String> = self.statuses().map(|(status, fits)| format!("{fits} {}", status.name())).collect();
        write!(
            f,
            "{} ({}); {} dropped",
            with_noun(self.fits(), "fit"),
            statuses.join(", "),
            with_noun(self.dropped_rows, "row")
        )?;
        f.write_str(if self.overlapping && self.dropped_rows > 0 { ", summed over the fits" } else { "" })?;
        if let rows @ 1.. = self.scored[1..].iter().sum::<usize>() {
            write!(f, "; {} without a fitted value ({})", with_noun(rows, "row"), scored(1))?;
        }
        if self.left_out > 0 {
            write!(f, "; {} left out of the average", with_noun(self.left_out, "group"))?;
        }
        self.advice.iter().try_for_each(|advice| write!(f, "; {advice}"))
    }
}
