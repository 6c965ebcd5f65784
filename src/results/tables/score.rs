//! A request for the fitted values of some rows, and the buffers for the results.

use super::{Interval, Reporting};
use crate::data::design::{Design, Plan, Values};

/// Whether a row has a fitted value, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowStatus {
    Ok,
    UnseenGroup,
    UnseenLevel,
    MissingTerm,
    NoFit,
    /// The row breaks a dependence that made a term collinear.
    NotEstimable,
}

impl RowStatus {
    /// By discriminant.
    pub const NAMES: [&str; 6] = ["ok", "unseen_group", "unseen_level", "missing_term", "no_fit", "not_estimable"];
}

/// One row under one fit. There is one for each row and target, so it has no padding.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Score {
    pub fitted: f64,
    pub residual: f64,
    pub status: RowStatus,
}

impl From<RowStatus> for Score {
    fn from(status: RowStatus) -> Self {
        Self { fitted: f64::NAN, residual: f64::NAN, status }
    }
}

/// Rows to score, and what is asked of them.
#[derive(Clone, Copy)]
pub(crate) struct RowRequest<'a> {
    pub plan: &'a Plan,
    pub values: &'a Values,
    /// The kind of interval, and its confidence level.
    pub(super) interval: Option<(Interval, f64)>,
    pub(super) diagnostics: bool,
    /// Whether a row that a fit would leave out gets no residual.
    pub(super) only_usable: bool,
}

impl<'a> RowRequest<'a> {
    /// New rows. Without `reporting` they are wanted only for their residuals.
    pub fn new(plan: &'a Plan, values: &'a Values, reporting: Option<&Reporting>) -> Self {
        let interval = reporting.and_then(|reporting| Some((reporting.interval?, reporting.level)));
        Self { plan, values, interval, diagnostics: false, only_usable: false }
    }

    /// A request for the rows that were fitted.
    pub fn own(design: &'a Design, reporting: Option<&Reporting>) -> Self {
        let diagnostics = reporting.is_some_and(|reporting| reporting.diagnostics);
        Self { diagnostics, only_usable: reporting.is_none(), ..Self::new(&design.plan, &design.values, reporting) }
    }

    /// The names of the columns that each row gets beside its [`Score`].
    pub fn more(&self) -> impl Iterator<Item = &'static str> {
        let bands = self.interval.iter().flat_map(|_| ["fitted_low", "fitted_high"]);
        bands.chain(["leverage", "std_residual", "cooks_distance"].into_iter().filter(|_| self.diagnostics))
    }
}

/// The output for some grouped rows, indexed by row and then by target.
pub(crate) struct ScoreBlock<'a> {
    pub first_row: usize,
    pub targets: usize,
    pub scores: &'a mut [Score],
    /// What [`RowRequest::more`] names, for one score after another.
    pub more: &'a mut [f64],
}

impl ScoreBlock<'_> {
    pub fn status(&mut self, row: usize, target: usize) -> &mut RowStatus {
        &mut self.scores[(row - self.first_row) * self.targets + target].status
    }
}
