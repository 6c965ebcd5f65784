//! The flat options, resolved once into what to read, how to fit and what to report.

use super::{
    Folding, Options, Span, StandardErrors, Step, Strength, Window,
    rules::{CURVE, MIXED, features_of_bars},
};
use crate::{
    base::{
        error::Result,
        message::{
            Mention::{self, Words},
            Message, message,
        },
        progress::Progress,
    },
    data::{
        design::{Matrix, Roles},
        formula::{Formula, Parsed},
        groups::Groups,
        input::{Conventions, Marks, Reading},
    },
    numeric::{
        fits::{Feature, Prior},
        spec::{Depth, Errors, Folds, Glm, Mixed, Penalty, Shuffling, Spec},
    },
    results::tables::{Reporting, Table},
};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub reading: Reading,
    pub roles: Roles,
    pub spec: Spec,
    pub windowing: Option<Windowing>,
    /// Whether every fit is compared with the reference.
    pub check: bool,
    /// The option that chose the estimator, and those that ask for features, as messages name them.
    estimator: Mention,
    features: Vec<(Feature, Mention)>,
    pub moderation: Moderation,
    pub reporting: Reporting,
    pub progress: Progress,
}

/// Where the prior of moderated errors comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moderation {
    None,
    /// From the table's own fits.
    Own,
    Given(Prior),
}

impl Moderation {
    pub fn given(self) -> Option<Prior> {
        if let Self::Given(prior) = self { Some(prior) } else { None }
    }
}

/// A fit that ends at each row, or at the last row of each step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windowing {
    pub window: Window,
    pub step: Option<Step>,
    /// The fewest usable rows for a fit.
    pub min_rows: usize,
    /// Whether a window has no fit until its group's first row has left it.
    pub needs_span: bool,
    pub half_life: Option<Span>,
}

impl Settings {
    /// A copy of the settings whose fits keep the detail that `table` needs.
    pub fn for_table(&self, table: Table) -> Arc<Self> {
        let mut own = self.clone();
        own.deepen(self.reporting.depth(table));
        Arc::new(own)
    }

    fn deepen(&mut self, wanted: Depth) {
        let least = if self.moderation == Moderation::None && (!self.spec.is_voom() || self.spec.is_mixed()) {
            Depth::Estimates
        } else {
            Depth::Covariance
        };
        let most = if self.spec.declaration().supports(Feature::Tests) { Depth::Covariance } else { Depth::Line };
        self.spec.depth = wanted.max(least).min(most);
    }

    /// What stops the fit of a group whose rows stay on disk, if anything does.
    pub fn needs_memory(&self, formula: &Formula) -> Option<Message> {
        const ON_DISK: &str = "rows on disk";
        let of_formula = features_of_bars(formula.absorbs(), formula.instrumenting.is_some());
        let wanted: Vec<_> =
            of_formula.chain(self.features.iter().copied()).chain([(Feature::RowsOnDisk, Words(ON_DISK))]).collect();
        let conflict = self.spec.declaration().conflict(self.estimator, &wanted)?;
        Some(message!("{}", if matches!(conflict.first, Words(ON_DISK)) { conflict.second } else { conflict.first }))
    }

    /// Notes for the user that depend on all the table's groups.
    pub fn notes_on(&self, groups: &Groups) -> Vec<String> {
        let lagged = self.reporting.lags.is_some() && !self.spec.is_robust();
        let timeless = lagged && groups.has_timeless();
        let note = "the table `average` leaves out each group with a missing key: it has no place in time";
        groups.warnings().chain(timeless.then(|| note.to_owned())).collect()
    }
}

impl Options {
    /// Without the formula, the spec is that of a linear one.
    pub(crate) fn resolve(&self, formula: Option<&Parsed<'_>>) -> Result<Settings> {
        let curve = formula.and_then(Parsed::curve);
        let is_mixed = formula.is_some_and(Parsed::is_mixed);
        let is_bounded = formula.is_some() && curve.is_none() && self.bounding_option().is_some();
        if let Some(formula) = formula.filter(|_| curve.is_some() || is_mixed || is_bounded) {
            self.validate_formula(formula)?;
        }
        self.check_rules()?;
        let windowing = self.window.map(|window| Windowing {
            window,
            step: self.step,
            min_rows: self.min_rows.unwrap_or(if let Window::Rows(rows) = window { rows } else { 0 }),
            needs_span: self.min_rows.is_none() && matches!(window, Window::Seconds(_) | Window::Months(_)),
            half_life: self.half_life,
        });
        let conventions = Conventions { decimal: self.decimal, dates: self.dates };
        let spec = match curve {
            Some(_) => Spec::curve(self.family)?.with_errors(self.errors())?,
            None if is_mixed => self.mixed_spec(),
            None => self.spec(is_bounded)?,
        };
        let mut settings = Settings {
            reading: Reading {
                conventions,
                marks: Marks::new(&self.na, conventions),
                names: self.names.clone(),
                is_matrix: false,
                encoding: self.encoding.clone(),
                memory: self.memory.map(|memory| memory.0),
            },
            roles: Roles {
                curve: curve.map(|curve| self.compile(curve)).transpose()?,
                bounds: if is_bounded { self.term_bounds() } else { Vec::new() },
                ..self.roles(&spec)
            },
            spec,
            windowing,
            check: self.check,
            estimator: if curve.is_some() {
                CURVE
            } else if is_mixed {
                MIXED
            } else {
                self.estimator()
            },
            features: self.features(),
            moderation: if self.moderate {
                self.prior.map_or(Moderation::Own, Moderation::Given)
            } else {
                Moderation::None
            },
            reporting: Reporting {
                level: self.level,
                lags: self.lags.filter(|_| !self.pool),
                hypotheses: self.hypothesis.clone(),
                adjust: self.adjust,
                max_p: self.max_p,
                pool: self.pool,
                exponentiate: self.exponentiate,
                interval: self.interval,
                diagnostics: self.diagnostics,
                keep: self.keep.clone(),
                declaration: spec.declaration(),
                spec,
                partial: self.partial,
                families: false,
            },
            progress: self.progress.clone(),
        };
        settings.spec.memory = settings.reading.memory;
        // Windows are fitted anew for each table. Other fits keep at once what their options will want.
        let wants_all = self.covariances || !self.hypothesis.is_empty();
        let depth = if wants_all { Depth::Covariance } else { settings.reporting.depth(Table::Rows) };
        settings.deepen(if windowing.is_some() { Depth::Estimates } else { depth });
        Ok(settings)
    }

    /// The spec for data given as slices, whose rows are already in time order.
    #[cfg(feature = "internals")]
    pub fn spec_for_slices(&self) -> Result<Spec> {
        let order = matches!(self.se, StandardErrors::NeweyWest | StandardErrors::Ar1).then(String::new);
        let checked = Self { order, ..self.clone() };
        checked.validate_for(Table::Coefficients).and_then(|()| self.spelled(self.spec(false)))
    }

    fn roles(&self, spec: &Spec) -> Roles {
        Roles {
            by: self.by.clone(),
            weights: self.weights.clone(),
            cluster: self.cluster.clone(),
            folds: if let Some(Folding::Column(column)) = &self.folds { Some(column.clone()) } else { None },
            has_runs: matches!(spec.folds(), Some(Folds::Runs(_))),
            strengths: if let Some((_, Strength::List(list))) = self.strength() {
                list[..].into()
            } else {
                Arc::default()
            },
            bounds: Vec::new(),
            order: self.order.clone(),
            panel: self.panel.clone(),
            window_months: if let Some(Window::Months(months)) = self.window { Some(months) } else { None },
            step_months: if let Some(Step::Months(months)) = self.step { Some(months) } else { None },
            step_days: if let Some(Step::Days(days)) = self.step { Some(days) } else { None },
            curve: None,
            starts: self.start_columns(),
            windowed: self.window.is_some(),
            checks_autocorrelation: spec.is_least_squares()
                && spec.resampling.is_none()
                && matches!(spec.errors, Errors::Classical | Errors::NeweyWest(_)),
            timed: matches!((self.window, self.half_life), (Some(Window::Seconds(_)), _) | (_, Some(Span::Seconds(_)))),
            digits: self.digits,
            needs_distinct_times: match (self.se, self.window, self.half_life) {
                (StandardErrors::NeweyWest, ..) => Some("Newey-West errors"),
                (StandardErrors::Ar1, ..) => Some("AR(1) errors"),
                (_, Some(Window::Rows(_)), _) => Some("a window by rows"),
                (.., Some(Span::Rows(_))) => Some("a half-life in rows"),
                _ if matches!(self.step, Some(Step::Rows(_))) => Some("a step in rows"),
                _ => None,
            },
            tested: self.test.clone(),
            matrices: self.matrix.iter().map(Matrix::listed).collect(),
            id: self.id.clone(),
            guarded: self.guarded,
            partial: self.partial,
            family: self.family,
            uninformative: spec.uninformative(),
            outcomes: self.outcomes.clone(),
            first_levels: self.first_levels.clone(),
        }
    }

    /// The estimator, with its default errors. `is_bounded` if `lower` or `upper` is known to bound a linear term.
    pub(super) fn estimator_spec(&self, is_bounded: bool) -> Result<Spec> {
        if let Some(spec) = self.loss.map(|loss| Ok(Spec::m_estimate(loss))).or(self.quantile.map(Spec::quantile)) {
            return spec;
        }
        let spec = match (self.family.map(Glm::new), self.penalty().or(is_bounded.then(Penalty::none))) {
            (Some(glm), penalty) => Spec::glm(
                Glm { link: self.link.unwrap_or(glm.link), firth: self.firth, penalty, ..glm },
                Errors::Classical,
            )?,
            (None, Some(penalty)) => Spec::penalised(penalty)?,
            (None, None) if self.voom => Spec::voom(),
            (None, None) => Spec::default(),
        };
        self.cross_validation().map_or(Ok(spec), |folds| spec.cross_validated(folds))
    }

    /// For a formula with random terms.
    pub(super) fn mixed_spec(&self) -> Spec {
        let likelihood = if self.ml { Mixed::Ml } else { Mixed::Reml };
        if self.voom { Spec::mixed_voom(likelihood) } else { Spec::mixed(likelihood) }
    }

    fn spec(&self, is_bounded: bool) -> Result<Spec> {
        match self.permutations {
            Some(shuffles) => Ok(Spec::permuted(Shuffling { shuffles, seed: self.seed.unwrap_or(0) })),
            None => self.estimator_spec(is_bounded)?.with_errors(self.errors()),
        }
    }

    pub(super) fn errors(&self) -> Errors {
        match self.se {
            StandardErrors::Hc2 if !self.cluster.is_empty() => Errors::Cr2,
            _ if !self.cluster.is_empty() => Errors::Clustered,
            StandardErrors::Ar1 => Errors::Ar1,
            StandardErrors::Classical => Errors::Classical,
            StandardErrors::Hc0 => Errors::Hc0,
            StandardErrors::Hc1 => Errors::Hc1,
            StandardErrors::Hc2 => Errors::Hc2,
            StandardErrors::Hc3 => Errors::Hc3,
            StandardErrors::NeweyWest => Errors::NeweyWest(self.lags),
        }
    }
}
