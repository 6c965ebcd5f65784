//! The table `covariance`: a row for each ordered pair of a fit's estimates.

use std::iter::repeat_n;

use super::{Entry, PerFit, builder::TableBuilder, per_fit::listed};

impl PerFit<'_> {
    pub(super) fn covariance(&self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let first = |entry: &Entry<'_>| {
            let width = listed(&entry.fit);
            self.terms_of(entry).flat_map(move |term| repeat_n(term, width))
        };
        frame.words("term", &self.terms, entries.iter().flat_map(first));
        let second = entries.iter().flat_map(|entry| repeat_n(entry, listed(&entry.fit)));
        frame.words("other_term", &self.terms, second.flat_map(|entry| self.terms_of(entry)));
        let (mut values, mut scratch) = (Vec::new(), Vec::new());
        for Entry { fit, .. } in entries {
            let start = values.len();
            values.resize(start + listed(fit).pow(2), f64::NAN);
            fit.write_covariances(&mut values[start..], &mut scratch);
        }
        frame.floats("covariance", values);
    }
}
