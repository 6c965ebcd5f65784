//! The starts of a curve's parameters that are columns of the table.

use super::Design;
use crate::{
    base::{
        error::{Result, refuse},
        message::opt,
        parallel::spread,
        text::quote,
    },
    numeric::batch::segments,
};

/// A parameter whose start in each group is a column's value there.
#[derive(Clone, Debug)]
pub(crate) struct StartColumn {
    pub parameter: String,
    pub column: String,
    pub bounds: [f64; 2],
}

impl Design {
    /// Refuses a start that varies within a group, or lies outside its bounds. A missing value says nothing.
    pub(super) fn check_starts(&self) -> Result<()> {
        let groups = &self.values.groups;
        for (StartColumn { parameter, column, bounds: [lower, upper] }, start) in
            self.plan.roles.starts.iter().zip(&self.plan.starts)
        {
            let check = |group: usize| {
                let values = self.values.collect(&start.expression, groups.rows_of(group));
                let mut known = values.into_iter().filter(|value| !value.is_nan());
                let Some(first) = known.next() else { return Ok(()) };
                let place = || groups.describe(group).unwrap_or_default();
                if let Some(other) = known.find(|value| *value != first) {
                    refuse!(
                        "{}: column {} must be constant in each group, but has {first} and {other}{}",
                        opt("start"),
                        quote(column),
                        place()
                    );
                } else if !(first.is_finite() && (lower..=upper).contains(&&first)) {
                    refuse!(
                        "the start of {} is {first}{}, which is outside its bounds, {lower} to {upper}",
                        quote(parameter),
                        place()
                    );
                }
                Ok(())
            };
            spread(segments(0..groups.len(), 1024)).try_for_each(|mut some| some.try_for_each(check))?;
        }
        Ok(())
    }
}
