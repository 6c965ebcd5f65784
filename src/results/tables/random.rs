//! The tables of a mixed model: `variances`, and `random` with the effect of each level.

use std::{collections::HashMap, iter::repeat_n};

use super::{Entry, PerFit, builder::TableBuilder};
use crate::data::design::Design;

/// The names of each random term's effects, for the layouts of some fits.
struct EffectNames {
    words: Vec<String>,
    /// By layout and term, their places among the words.
    places: HashMap<u32, Vec<std::ops::Range<usize>>>,
}

impl EffectNames {
    fn new(design: &Design, entries: &[Entry<'_>]) -> Self {
        let (mut words, mut places) = (Vec::new(), HashMap::new());
        for layout in entries.chunk_by(|a, b| a.layout == b.layout).map(|alike| alike[0].layout) {
            let of_term = |term: usize| {
                let start = words.len();
                words.extend(design.random_names(term, layout as usize));
                start..words.len()
            };
            places.entry(layout).or_insert_with(|| (0..design.plan.formula.random.len()).map(of_term).collect());
        }
        Self { words, places }
    }
}

/// The places of the pairs of effects whose covariances a random term has, in the order of a fit's variances.
pub(crate) fn pairs(width: usize, is_correlated: bool) -> impl Iterator<Item = [usize; 2]> {
    (0..width).flat_map(move |i| (i..if is_correlated { width } else { i + 1 }).map(move |j| [i, j]))
}

impl PerFit<'_> {
    fn components(&self) -> Vec<&str> {
        self.design.plan.formula.random.iter().map(|part| part.name.as_str()).collect()
    }

    /// A fit's rows in the table `variances`.
    pub(super) fn variance_rows(&self, layout: usize) -> usize {
        let terms = self.design.random_widths(layout).into_iter().zip(&self.design.plan.formula.random);
        1 + terms.map(|(width, part)| pairs(width, part.is_correlated).count()).sum::<usize>()
    }

    /// About how many random effects a fit has.
    pub(super) fn random_effects(&self) -> usize {
        let Design { plan, values, .. } = self.design;
        let rows = values.groups.rows() / values.groups.len().max(1);
        let levels =
            |needs: &Vec<usize>| needs.iter().map(|need| values.absorbed[need].len()).fold(1, usize::saturating_mul);
        let terms = plan.formula.effects.iter().zip(self.design.random_widths(0));
        terms.map(|(needs, width)| levels(needs).saturating_mul(width).min(rows).max(1)).sum()
    }

    pub(super) fn variances(&self, frame: &mut TableBuilder, entries: &[Entry<'_>], rows: &[Entry<'_>]) {
        let (parts, names) = (&self.design.plan.formula.random, EffectNames::new(self.design, entries));
        let (mut cells, mut values) = (Vec::with_capacity(rows.len()), Vec::with_capacity(rows.len()));
        for Entry { fit, layout, .. } in entries {
            for (term, (part, places)) in parts.iter().zip(&names.places[layout]).enumerate() {
                cells.extend(
                    pairs(places.len(), part.is_correlated).map(|[i, j]| [term, places.start + i, places.start + j]),
                );
            }
            values.extend(fit.variances());
            values.resize(cells.len(), f64::NAN);
            cells.push([parts.len(), usize::MAX, usize::MAX]);
            values.push(fit.sigma().powi(2));
        }
        frame.words("component", &[&self.components()[..], &["Residual"]].concat(), cells.iter().map(|cell| cell[0]));
        frame.words("term", &names.words, cells.iter().map(|cell| cell[1]));
        frame.words("other_term", &names.words, cells.iter().map(|cell| cell[2]));
        frame.floats("covariance", values);
        frame.statuses(rows.iter().map(|entry| entry.fit.status()));
    }

    pub(super) fn random(&self, frame: &mut TableBuilder, entries: &[Entry<'_>]) {
        let (factors, names) = (&self.design.plan.formula.effects, EffectNames::new(self.design, entries));
        let (mut cells, mut levels, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        let fits = || entries.iter().filter_map(|entry| Some((entry.fit.random()?, &names.places[&entry.layout])));
        for (fitted, places) in fits().filter_map(|(random, places)| Some((random.levels.as_ref()?, places))) {
            // The targets of a group mostly have the same levels, which are then spelled once.
            let mut level = *known.entry(std::sync::Arc::as_ptr(fitted)).or_insert(levels.len());
            let is_new = level == levels.len();
            for (term, ((needs, places), (width, keys))) in factors.iter().zip(places).zip(&fitted.keys).enumerate() {
                for key in keys.chunks_exact(*width) {
                    if is_new {
                        let labels =
                            needs.iter().zip(key).map(|(need, &code)| self.level_names[need][code as usize].as_str());
                        levels.push(labels.collect::<Vec<_>>().join(":"));
                    }
                    cells.extend(repeat_n([term, level], places.len()).zip(places.clone()));
                    level += 1;
                }
            }
        }
        frame.words("component", &self.components(), cells.iter().map(|([term, _], _)| *term));
        frame.words("level", &levels, cells.iter().map(|([_, level], _)| *level));
        frame.words("term", &names.words, cells.iter().map(|(_, name)| *name));
        for (at, name) in ["estimate", "std_error"].into_iter().enumerate() {
            frame.floats(
                name,
                fits().flat_map(|(random, _)| random.effects.iter().skip(at).step_by(2)).copied().collect(),
            );
        }
    }
}
