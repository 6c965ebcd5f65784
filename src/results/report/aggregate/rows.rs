//! Reads a batch of `coefficients` or `tests`: what each row is of, and its figures.

use std::hash::BuildHasher;

use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, UInt32Array};
use arrow_buffer::ScalarBuffer;
use arrow_schema::DataType;
use arrow_select::take::take;
use foldhash::quality::FixedState;

use crate::{
    base::error::Result,
    data::labels::{display, hash_rows},
    numeric::fits::Status,
    results::{
        report::About,
        tables::{read_floats, read_words},
    },
};

/// A kind of p-value. The first that a term has decides whether its tests pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PValueKind {
    Adjusted,
    Family,
    Permutation,
    Plain,
}

impl PValueKind {
    pub const ALL: [Self; 4] = [Self::Adjusted, Self::Family, Self::Permutation, Self::Plain];

    fn column(self) -> &'static str {
        ["adjusted_p_value", "family_p_value", "permutation_p_value", "p_value"][self as usize]
    }
}

/// One row of the table `coefficients` or `tests`. A column that the table lacks is NaN.
#[derive(Clone, Copy)]
pub(crate) struct EstimateRow {
    /// The [identity](identities) of its fit, which all of a group's windows share.
    pub fit: u64,
    pub estimate: f64,
    pub std_error: f64,
    pub statistic: f64,
    pub interval: [f64; 2],
    /// By [`PValueKind`].
    pub p_values: [f64; 4],
    pub pooled: f64,
    pub n: f64,
    /// `None` if the fit cannot estimate this.
    pub status: Option<Status>,
    /// Whether the estimate has a meaningful error, which a line through two points does not.
    pub is_usable: bool,
}

impl EstimateRow {
    /// Lowest for the most significant. Later p-values break the ties of earlier ones, and the statistic those at zero.
    #[inline]
    pub fn significance(&self) -> [f64; 5] {
        let [a, b, c, d] = self.p_values.map(|p| p.min(2.0));
        [a, b, c, d, -self.statistic.abs().max(0.0)]
    }
}

/// The keys, target and time that identify a row.
#[derive(Clone, Default)]
pub(crate) struct RowName {
    /// `None` for a missing one.
    pub keys: Vec<Option<String>>,
    /// Where its window ends.
    pub time: Option<String>,
    pub target: String,
    pub term: String,
}

/// A row that the page may list. Most are soon displaced by better ones, so names are looked up only at the end of each
/// batch.
#[derive(Clone)]
pub(crate) struct ListedRow {
    pub figures: EstimateRow,
    pub name: RowName,
    unnamed: Option<usize>,
}

impl ListedRow {
    pub fn new(figures: EstimateRow, row: usize) -> Self {
        Self { figures, name: RowName::default(), unnamed: Some(row) }
    }
}

pub(super) struct EstimateBatch<'a> {
    about: &'a About,
    batch: RecordBatch,
    pub targets: StringArray,
    terms: StringArray,
    /// What each row estimates: its term or hypothesis, or in a scan the family of its term.
    pub subjects: StringArray,
    /// Hashes of each row's group, fit and subject.
    pub groups: Vec<u64>,
    pub fits: Vec<u64>,
    pub topics: Vec<u64>,
    /// In a scan, each candidate has a fit of its own.
    candidates: Option<Vec<u64>>,
    statuses: Vec<Option<Status>>,
    figures: [ScalarBuffer<f64>; 7],
    p_values: [ScalarBuffer<f64>; 4],
}

/// For each row of a table that begins with so many `keys`, hashes of its group and of its fit. They are the same in
/// every table.
pub(super) fn identities(batch: &RecordBatch, keys: usize) -> Result<[Vec<u64>; 2]> {
    let (keys, mut groups) = (&batch.columns()[..keys], vec![0; batch.num_rows()]);
    if !keys.is_empty() {
        let runs = arrow_ord::partition::partition(keys)?.ranges();
        let (heads, mut hashes) =
            (UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32)), vec![0; runs.len()]);
        for key in keys {
            hash_rows(&take(key, &heads, None)?, &mut hashes);
        }
        runs.into_iter().zip(hashes).for_each(|(run, hash)| groups[run].fill(hash));
    }
    let fits = mixed(&groups, &read_words(batch, "target")?);
    Ok([groups, fits])
}

fn mixed(hashes: &[u64], words: &StringArray) -> Vec<u64> {
    hashes.iter().zip(words).map(|pair| FixedState::default().hash_one(pair)).collect()
}

pub(super) fn statuses(batch: &RecordBatch) -> Result<Vec<Option<Status>>> {
    let (names, mut last) = (read_words(batch, "status")?, ("", None));
    let status = |row: usize| {
        if last.0 != names.value(row) {
            last = (names.value(row), Status::named(names.value(row)));
        }
        last.1
    };
    Ok((0..batch.num_rows()).map(status).collect())
}

/// One of a table's own columns, and not a key of the same name. It is empty if there is none.
pub(super) fn figures(batch: &RecordBatch, name: &str) -> Result<ScalarBuffer<f64>> {
    let place = |name| batch.schema_ref().fields().find(name).map(|found| found.0);
    if place(name) > place("target") { read_floats(batch, name) } else { Ok(Vec::new().into()) }
}

impl<'a> EstimateBatch<'a> {
    /// The column `subject` says what each row estimates. If the targets are `apart`, so does the target.
    pub fn new(batch: RecordBatch, about: &'a About, subject: &str, apart: bool) -> Result<Self> {
        let (targets, subjects) = (read_words(&batch, "target")?, read_words(&batch, subject)?);
        let terms = if about.is_scan { read_words(&batch, "term")? } else { subjects.clone() };
        let [groups, fits] = identities(&batch, about.keys.len())?;
        let (mut topics, [mut own, mut p_values]) =
            (mixed(&vec![0; fits.len()], &subjects), [(); 2].map(|()| Vec::new()));
        if apart && about.targets > 1 {
            topics = mixed(&topics, &targets);
        }
        for name in ["estimate", "std_error", "statistic", "conf_low", "conf_high", "pooled_estimate", "n"] {
            own.push(figures(&batch, name)?);
        }
        for kind in PValueKind::ALL {
            // With one target, the family-wise p-value equals the plain one, and is not shown.
            let is_idle = kind == PValueKind::Family && about.targets == 1;
            p_values.push(if is_idle { Vec::new().into() } else { figures(&batch, kind.column())? });
        }
        Ok(Self {
            candidates: about.is_scan.then(|| mixed(&fits, &terms)),
            fits,
            statuses: statuses(&batch)?,
            figures: std::array::from_fn(|at| own[at].clone()),
            p_values: std::array::from_fn(|at| p_values[at].clone()),
            about,
            batch,
            targets,
            terms,
            subjects,
            groups,
            topics,
        })
    }

    #[inline]
    pub fn get(&self, row: usize) -> EstimateRow {
        let cell = |column: &ScalarBuffer<f64>| column.get(row).copied().unwrap_or(f64::NAN);
        let [estimate, std_error, statistic, low, high, pooled, n] = self.figures.each_ref().map(cell);
        let (p_values, status) = (self.p_values.each_ref().map(cell), self.statuses[row]);
        let is_usable = match self.about.has_errors {
            true => !p_values[PValueKind::Plain as usize].is_nan(),
            false => estimate.is_finite() && status.is_some_and(|status| self.about.is_usable(status)),
        };
        let (fit, interval) = (self.candidates.as_ref().unwrap_or(&self.fits)[row], [low, high]);
        EstimateRow { fit, estimate, std_error, statistic, interval, p_values, pooled, n, status, is_usable }
    }

    /// The end of a row's window, as a column of its own.
    pub fn time(&self, row: usize) -> Result<ArrayRef> {
        self.cell(self.about.keys.len(), row)
    }

    fn cell(&self, column: usize, row: usize) -> Result<ArrayRef> {
        Ok(take(self.batch.column(column), &UInt32Array::from(vec![row as u32]), None)?)
    }

    /// Looks up the name of a row of this batch. A row of an earlier batch already has one.
    pub fn name(&self, listed: &mut ListedRow) -> Result<()> {
        let Some(row) = listed.unnamed.take() else { return Ok(()) };
        listed.name = RowName {
            keys: (0..self.about.keys.len()).map(|key| spelled(&self.cell(key, row)?, 0)).collect::<Result<_>>()?,
            time: if self.about.time.is_some() { spelled(&self.time(row)?, 0)? } else { None },
            target: self.targets.value(row).to_owned(),
            term: self.terms.value(row).to_owned(),
        };
        Ok(())
    }
}

/// A label as the tables print it, but that a time has a space for its `T`, and midnight is left out.
pub(crate) fn spelled(column: &ArrayRef, row: usize) -> Result<Option<String>> {
    let text = display(&column.slice(row, 1))?;
    Ok(text.is_valid(0).then(|| match column.data_type() {
        DataType::Timestamp(..) | DataType::Date64 => text.value(0).trim_end_matches("T00:00:00").replace('T', " "),
        _ => text.value(0).to_owned(),
    }))
}

impl About {
    /// Whether fits with this status have estimates with meaningful errors.
    pub(in crate::results::report) fn is_usable(&self, status: Status) -> bool {
        let is_exact = matches!(status, Status::Saturated | Status::PerfectFit) && !self.is_moderated;
        status.has_estimates() && !is_exact && status != Status::NoErrors
    }
}
