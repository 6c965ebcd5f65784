//! What a fit keeps of its effects, for fitted values and predictions.

use std::sync::Arc;

use super::{
    absorb::{Absorber, Column},
    levels::Connected,
    stages::Regressor,
};
use crate::{
    base::vectors::{add_multiple, bisect, scattered},
    numeric::fits::{Dependences, Status},
};

/// How far a row may stray from what held in all that were fitted, beside the spread of what is in that.
const SLACK: f64 = 1e-6;

/// The levels that the fits of one part have seen.
#[derive(Debug)]
pub(super) struct Levels {
    /// For each effect, the number of categories that it combines, and each level's codes in those, which rise.
    keys: Vec<(usize, Vec<u32>)>,
    /// A factor for each centred term, then a value for each level: a combination that is zero in every row that was
    /// fitted, and in no other whose fitted value is not determined. Empty if all are.
    null: Vec<f64>,
    dependences: Option<Arc<Dependences>>,
}

/// One fit's effects. A row's fitted value is the fit's line, plus the value of each of its levels.
#[derive(Clone, Debug)]
pub(crate) struct Absorbed {
    levels: Arc<Levels>,
    /// One effect's after another's.
    pub values: Vec<f64>,
}

/// What a row's levels add up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum {
    pub effect: f64,
    null: f64,
}

impl Levels {
    pub fn new(
        regressor: &mut Regressor<'_>,
        absorber: &Absorber<'_>,
        terms: &[Column],
        slopes: &[f64],
    ) -> Result<Self, Status> {
        let (sample, count) = (regressor.sample, absorber.levels());
        let mut of_levels = match &sample.effects[..] {
            [] | [_] => Vec::new(),
            [first, second] => {
                Some(Connected::new(first, second)).filter(|own| own.count > 1).map_or(Vec::new(), Connected::marks)
            }
            // Arbitrary effects, less those that are found for their sum, cancel in just the rows that are determined.
            effects => {
                let made: Vec<f64> = (0..count).map(|level| (1e4 * scattered(level + 1)).sin()).collect();
                let (mut column, mut start) = (Column::new(vec![0.0; sample.counts.rows], 1e-12), 0);
                for effect in effects {
                    column
                        .values
                        .iter_mut()
                        .zip(&effect.of_row)
                        .for_each(|(sum, &level)| *sum += made[start + level as usize]);
                    start += effect.count();
                }
                absorber.absorb(&mut column, false)?;
                column.effects[..effects[0].count()].iter_mut().for_each(|effect| *effect += column.shift);
                made.iter().zip(column.effects).map(|(made, found)| made - found).collect()
            }
        };
        let dependences =
            slopes.iter().any(|slope| slope.is_nan()).then(|| regressor.dependences(terms, slopes)).transpose()?;
        let mut null = vec![0.0; terms.len()];
        if let Some(dependences) = &dependences {
            of_levels.resize(count, 0.0);
            let spread = |term: &Column| {
                let within = (term.length + term.rounding * 100.0 / SLACK) / sample.counts.weight.sqrt();
                within + term.effects.iter().fold(0.0, |largest, effect| effect.abs().max(largest))
            };
            let spreads: Vec<f64> = terms.iter().map(spread).collect();
            match dependences.combinations() {
                None => null.fill(f64::NAN),
                Some(all) => all.enumerate().for_each(|(index, shares)| {
                    let size: f64 = shares.iter().zip(&spreads).map(|(share, spread)| share.abs() * spread).sum();
                    add_multiple(&mut null, (1.0 + scattered(index)) / if size > 0.0 { size } else { 1.0 }, shares);
                }),
            }
            for (share, term) in null.iter_mut().zip(terms) {
                add_multiple(&mut of_levels, -*share, &term.effects);
                *share /= term.unit;
            }
        }
        Ok(Self {
            keys: sample.effects.iter().map(|effect| (effect.width, effect.keys.clone())).collect(),
            null: if of_levels.is_empty() { of_levels } else { [null, of_levels].concat() },
            dependences: dependences.map(Arc::new),
        })
    }
}

impl Absorbed {
    pub(super) fn new(levels: Arc<Levels>, terms: &[Column], slopes: &[f64], target: &Column) -> Self {
        let mut values = target.effects.clone();
        for (term, slope) in terms.iter().zip(slopes).filter(|(_, slope)| !slope.is_nan()) {
            add_multiple(&mut values, -slope, &term.effects);
        }
        values.iter_mut().for_each(|value| *value *= target.unit);
        Self { levels, values }
    }

    /// From each effect's [codes](Self::codes), whose levels may be in any order, and the rest as it was kept.
    /// `None` if they do not suit each other.
    pub fn restored(codes: &[Vec<&[u32]>], values: &[f64], null: &[f64], terms: usize) -> Option<Self> {
        let (mut keys, mut places) = (Vec::new(), Vec::new());
        for columns in codes {
            let (count, start) = (columns.first()?.len(), places.len());
            columns.iter().all(|column| column.len() == count).then_some(())?;
            let key = |level: usize| columns.iter().map(move |column| column[level]);
            let mut order = Vec::from_iter(0..count);
            order.sort_by(|&a, &b| key(a).cmp(key(b)));
            keys.push((columns.len(), order.iter().flat_map(|&level| key(level)).collect()));
            places.extend(order.into_iter().map(|level| start + level));
        }
        (values.len() == places.len() && [0, terms + places.len()].contains(&null.len())).then_some(())?;
        let null =
            null.iter().take(terms).chain(places.iter().filter_map(|place| null.get(terms + place))).copied().collect();
        let levels = Arc::new(Levels { keys, null, dependences: None });
        Some(Self { levels, values: places.into_iter().map(|place| values[place]).collect() })
    }

    /// Each level's code in one of the categories that an effect combines.
    pub fn codes(&self, effect: usize, category: usize) -> impl ExactSizeIterator<Item = u32> {
        let (width, keys) = &self.levels.keys[effect];
        keys.chunks_exact(*width).map(move |key| key[category])
    }

    /// What [`Self::determines`] goes by.
    pub fn null(&self) -> &[f64] {
        &self.levels.null
    }

    /// Those of the terms, once the effects are taken from them.
    pub fn dependences(&self) -> Option<&Arc<Dependences>> {
        self.levels.dependences.as_ref()
    }

    /// For a row with these codes, one effect's after another's. `None` if a level was not seen.
    pub fn find(&self, mut codes: &[u32]) -> Option<Sum> {
        let (mut sum, mut start, null) = (Sum::default(), 0, self.null());
        for (width, keys) in &self.levels.keys {
            let (wanted, count) = (codes.split_off(..*width)?, keys.len() / width);
            let level = match *wanted {
                [code] if keys.get(code as usize) == Some(&code) => code as usize,
                [code] => keys.binary_search(&code).ok()?,
                _ => {
                    let key = |level: usize| &keys[level * width..][..*width];
                    (bisect(0..count, |level| key(level) < wanted)..count)
                        .next()
                        .filter(|&level| key(level) == wanted)?
                }
            };
            sum.effect += self.values[start + level];
            sum.null += null.len().checked_sub(self.values.len()).map_or(0.0, |terms| null[terms + start + level]);
            start += count;
        }
        Some(sum)
    }

    /// Whether the fit determines the value of a row with these levels and centred terms; `None` if that cannot be told.
    pub fn determines(&self, levels: Sum, centred: impl Fn(usize) -> f64) -> Option<bool> {
        let shares = &self.null()[..self.null().len().saturating_sub(self.values.len())];
        let parts = shares.iter().enumerate().map(|(term, share)| share * centred(term));
        let (gap, size) = parts.fold((levels.null, 1.0), |(gap, size), part: f64| (gap + part, size + part.abs()));
        (!gap.is_nan()).then_some(gap.abs() <= SLACK * size)
    }
}
