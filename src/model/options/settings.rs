//! The flat options, resolved once into what to read, how to fit and what to report.

use super::{Options, Span, StandardErrors, Window};
use crate::{
    base::{error::Result, progress::Progress},
    data::{
        design::Roles,
        groups::Groups,
        input::{Conventions, Reading},
    },
    numeric::{
        estimators::penalty::Penalty,
        spec::{Errors, Shuffling, Spec},
    },
};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub reading: Reading,
    pub roles: Roles,
    pub spec: Spec,
    pub windowing: Option<Windowing>,

    /// Whether every fit is compared with the reference.
    pub check: bool,
    /// Of the intervals.
    pub level: f64,
    /// For Newey-West errors over the groups, in the table `average`.
    pub lags: Option<usize>,
    pub progress: Progress,
}

/// A fit that ends at each row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windowing {
    pub window: Window,
    /// The fewest usable rows for a fit.
    pub min_rows: usize,
    pub half_life: Option<Span>,
}

impl Settings {
    /// What the owner of a table should hear about all its groups.
    pub fn notes_on(&self, groups: &Groups) -> Vec<String> {
        let lagged = self.lags.is_some() && !self.spec.is_robust();
        let timeless = lagged && groups.ranks_in_time().is_ok_and(|ranks| ranks.contains(&None));
        let note = "the table `average` leaves out each group with a missing key: it has no place in time";
        groups.warnings().chain(timeless.then(|| note.to_owned())).collect()
    }
}

impl Options {
    pub(crate) fn resolve(&self) -> Result<Settings> {
        self.check_rules()?;
        let windowing = self.window.map(|window| Windowing {
            window,
            min_rows: self.min_rows.unwrap_or(if let Window::Rows(rows) = window { rows } else { 0 }),
            half_life: self.half_life,
        });
        Ok(Settings {
            reading: Reading {
                conventions: Conventions { decimal: self.decimal, dates: self.dates },
                encoding: self.encoding.clone(),
                memory: self.memory.map(|memory| memory.0),
            },
            roles: self.roles(),
            spec: self.spec()?,
            windowing,
            check: self.check,
            level: self.level,
            lags: self.lags,
            progress: self.progress.clone(),
        })
    }

    fn roles(&self) -> Roles {
        Roles {
            by: self.by.clone(),
            weights: self.weights.clone(),
            cluster: self.cluster.clone(),
            order: self.order.clone(),
            windowed: self.window.is_some(),
            timed: matches!((self.window, self.half_life), (Some(Window::Seconds(_)), _) | (_, Some(Span::Seconds(_)))),
            spoilt_by_ties: match (self.se, self.window, self.half_life) {
                (StandardErrors::NeweyWest, ..) => Some("Newey-West errors"),
                (_, Some(Window::Rows(_)), _) => Some("a window by rows"),
                (.., Some(Span::Rows(_))) => Some("a half-life in rows"),
                _ => None,
            },
            tested: self.test.clone(),
            guarded: self.guarded,
            partial: self.partial,
        }
    }

    fn spec(&self) -> Result<Spec> {
        if let Some(shuffles) = self.permutations {
            return Ok(Spec::permuted(Shuffling { shuffles, seed: self.seed.unwrap_or(0) }));
        }
        let penalty = match (self.ridge, self.lasso, self.elastic_net) {
            (Some(alpha), ..) => Penalty::ridge(alpha),
            (_, Some(alpha), _) => Penalty::lasso(alpha),
            (.., Some(alpha)) => Penalty::elastic_net(alpha, self.l1_ratio.unwrap_or(0.5)),
            _ if self.non_negative => Penalty::none(),
            _ => return Ok(Spec::least_squares(self.errors())),
        };
        Spec::penalised(Penalty { non_negative: self.non_negative, standardize: self.standardize, ..penalty })
    }

    fn errors(&self) -> Errors {
        match self.se {
            _ if !self.cluster.is_empty() => Errors::Clustered,
            StandardErrors::Classical => Errors::Classical,
            StandardErrors::Hc0 => Errors::Hc0,
            StandardErrors::Hc1 => Errors::Hc1,
            StandardErrors::Hc2 => Errors::Hc2,
            StandardErrors::Hc3 => Errors::Hc3,
            StandardErrors::NeweyWest => Errors::NeweyWest(self.lags),
        }
    }
}
