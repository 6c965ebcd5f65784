//! The example fits that the report draws with their rows. Only their rows are scored, not the whole table `rows`.

use std::collections::BTreeMap;

use super::{
    Estimates, ListedRow,
    keep::{Reservoir, TopK},
    rows::identities,
};
use crate::{
    base::error::Result,
    results::{
        report::About,
        tables::{Chunk, FittedPoint, SolvedDesign, points},
    },
};

const MAX_SAMPLES: usize = 6;

pub(crate) struct ExampleFit {
    /// Its row for the term that the page begins with.
    pub(in crate::results::report) listed: ListedRow,
    /// Why it is shown.
    pub reason: &'static str,
    /// Some of its usable rows at random, and those that lie furthest out.
    pub points: Vec<FittedPoint>,
    pub rows: usize,
    /// The means of the term and of the fitted values, if the fit is a straight line in that term.
    pub centre: Option<[f64; 2]>,
    /// The name of the one variable that the fitted values are a function of, if there is only one.
    pub only_variable: Option<String>,
}

impl Estimates<'_> {
    /// The fits to show, as yet without their rows.
    pub fn samples(&self) -> Vec<ExampleFit> {
        let Some(topic) = self.topics.iter().find(|topic| topic.usable.rows > 0) else { return Vec::new() };
        let (spread, mut picks) = (&topic.usable, Vec::new());
        if spread.rows > MAX_SAMPLES {
            picks.extend(spread.hits.iter().take(1).map(|own| (own, "the most significant")));
            picks.extend(spread.highest.iter().take(1).map(|own| (own, "the highest")));
            picks.extend(spread.lowest.iter().take(1).map(|own| (own, "the lowest")));
            picks.extend(spread.typical.iter().map(|own| (own, "drawn at random")));
        } else {
            let all = topic.first.iter().chain(spread.typical.iter());
            picks.extend(all.filter(|own| own.figures.is_usable).map(|own| (own, "")));
        }
        let mut samples: Vec<ExampleFit> = Vec::new();
        for (listed, reason) in picks {
            if samples.len() < MAX_SAMPLES && samples.iter().all(|own| own.listed.figures.fit != listed.figures.fit) {
                let (listed, points) = (listed.clone(), Vec::new());
                samples.push(ExampleFit { listed, reason, points, rows: 0, centre: None, only_variable: None });
            }
        }
        samples
    }
}

impl ExampleFit {
    /// Fills in the points of each of `samples` whose fit is in `models`, a chunk of that table.
    pub fn find(samples: &mut [Self], models: &Chunk, solved: SolvedDesign<'_>, about: &About) -> Result<()> {
        let [_, fits] = identities(&models.batch, about.keys.len())?;
        for sample in samples {
            if let Some(row) = fits.iter().position(|fit| *fit == sample.listed.figures.fit) {
                sample.read(solved, models.ranks[row])?;
            }
        }
        Ok(())
    }

    fn read(&mut self, solved: SolvedDesign<'_>, group: usize) -> Result<()> {
        let (design, name) = (solved.design, &self.listed.name);
        let (formula, names) = (&design.plan.formula, design.term_names());
        let entry = solved.entry(group, formula.targets.iter().position(|own| own.label == name.target).unwrap_or(0));
        let terms: Vec<usize> = design.coefficients(entry.layout as usize).skip(formula.intercept.into()).collect();
        let (term, only) = match formula.curve_inputs.as_deref() {
            Some([input]) if input.expression.unchanged().is_some() => (Some(0), Some(input.label.clone())),
            Some(_) => (None, None),
            None => {
                let term = terms.iter().position(|&term| names[term] == name.term);
                let is_alone = terms.len() == 1 && formula.effects.is_empty() && formula.offset.is_none();
                (term, term.filter(|_| is_alone).map(|_| name.term.clone()))
            }
        };

        let (mut some, mut means) = (Reservoir::<_, 300>::default(), [0.0; 2]);
        let mut furthest: [TopK<f64, (usize, FittedPoint), 10>; 6] = Default::default();
        points(design, &entry, term, &mut |point| {
            let own = (some.seen, point);
            some.push(own);
            for (mean, value) in means.iter_mut().zip([point.term, point.fitted]) {
                *mean += (value - *mean) / some.seen as f64;
            }
            for (ends, value) in furthest.chunks_mut(2).zip([point.residual, point.term, point.fitted]) {
                ends[0].offer(value, own.0 as u64, || own);
                ends[1].offer(-value, own.0 as u64, || own);
            }
        })?;
        let kept: BTreeMap<usize, FittedPoint> =
            some.kept.iter().chain(furthest.iter().flat_map(TopK::iter)).copied().collect();
        (self.points, self.rows) = (kept.into_values().collect(), some.seen);
        self.centre = term.filter(|_| design.plan.roles.family.is_none()).map(|_| means);
        self.only_variable = only;
        Ok(())
    }
}
