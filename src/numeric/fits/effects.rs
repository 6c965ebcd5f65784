//! What a fit keeps of its fixed effects, for fitted values and predictions.

use std::sync::Arc;

use super::Dependences;
use crate::base::vectors::bisect;

/// A new row's value is estimable if |null·row| ≤ this·(1 + Σ|nullⱼ·rowⱼ|), where `null` is zero on every fitted row.
pub(crate) const ESTIMABLE_TOLERANCE: f64 = 1e-6;

/// The levels that the fits of one part have seen.
#[derive(Debug)]
pub(crate) struct FittedLevels {
    /// For each effect, the number of categories that it combines, and each level's codes in those, which rise.
    pub keys: Vec<(usize, Vec<u32>)>,
    /// A factor for each centred term, then a value for each level: a combination that is zero in every row that was
    /// fitted, and in no other whose fitted value is not determined. Empty if all are.
    pub null: Vec<f64>,
    pub dependences: Option<Arc<Dependences>>,
}

impl FittedLevels {
    /// From each effect's [codes](Self::codes), whose levels may be in any order. It also gives, for the levels in their
    /// new order, each one's place among those given. `None` if an effect's codes do not suit each other.
    pub fn restored(codes: &[Vec<&[u32]>]) -> Option<(Self, Vec<usize>)> {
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
        Some((Self { keys, null: Vec::new(), dependences: None }, places))
    }

    /// Each level's code in one of the categories that an effect combines.
    pub fn codes(&self, effect: usize, category: usize) -> impl ExactSizeIterator<Item = u32> {
        let (width, keys) = &self.keys[effect];
        keys.chunks_exact(*width).map(move |key| key[category])
    }

    /// The number of an effect's levels.
    #[inline]
    pub fn count(&self, effect: usize) -> usize {
        self.keys[effect].1.len() / self.keys[effect].0
    }

    /// The place among an effect's levels of the one with these codes.
    #[inline]
    pub fn find(&self, effect: usize, wanted: &[u32]) -> Option<usize> {
        let ((width, keys), count) = (&self.keys[effect], self.count(effect));
        match *wanted {
            [code] if keys.get(code as usize) == Some(&code) => Some(code as usize),
            [code] => keys.binary_search(&code).ok(),
            _ => {
                let key = |level: usize| &keys[level * width..][..*width];
                (bisect(0..count, |level| key(level) < wanted)..count).next().filter(|&level| key(level) == wanted)
            }
        }
    }
}

/// One fit's effects. A row's fitted value is the fit's line, plus the value of each of its levels.
#[derive(Clone, Debug)]
pub(crate) struct Absorbed {
    pub levels: Arc<FittedLevels>,
    /// One effect's after another's.
    pub values: Vec<f64>,
}

/// What a row's levels add up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct EffectSum {
    pub effect: f64,
    null: f64,
}

impl Absorbed {
    pub fn new(levels: Arc<FittedLevels>, values: Vec<f64>) -> Self {
        Self { levels, values }
    }

    /// From each effect's codes, as for [`FittedLevels::restored`], and the rest as it was kept. `None` if they do not suit
    /// each other.
    pub fn restored(codes: &[Vec<&[u32]>], values: &[f64], null: &[f64], terms: usize) -> Option<Self> {
        let (levels, places) = FittedLevels::restored(codes)?;
        (values.len() == places.len() && [0, terms + places.len()].contains(&null.len())).then_some(())?;
        let null =
            null.iter().take(terms).chain(places.iter().filter_map(|place| null.get(terms + place))).copied().collect();
        let levels = Arc::new(FittedLevels { null, ..levels });
        Some(Self { levels, values: places.into_iter().map(|place| values[place]).collect() })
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
    pub fn find(&self, mut codes: &[u32]) -> Option<EffectSum> {
        let (mut sum, mut start, null) = (EffectSum::default(), 0, self.null());
        for (effect, (width, _)) in self.levels.keys.iter().enumerate() {
            let level = self.levels.find(effect, codes.split_off(..*width)?)?;
            sum.effect += self.values[start + level];
            sum.null += null.len().checked_sub(self.values.len()).map_or(0.0, |terms| null[terms + start + level]);
            start += self.levels.count(effect);
        }
        Some(sum)
    }

    /// Whether the fit determines the value of a row with these levels and centred terms; `None` if that cannot be told.
    pub fn determines(&self, levels: EffectSum, centred: impl Fn(usize) -> f64) -> Option<bool> {
        let factors = &self.null()[..self.null().len().saturating_sub(self.values.len())];
        let parts = factors.iter().enumerate().map(|(term, factor)| factor * centred(term));
        let (gap, size) = parts.fold((levels.null, 1.0), |(gap, size), part: f64| (gap + part, size + part.abs()));
        (!gap.is_nan()).then_some(gap.abs() <= ESTIMABLE_TOLERANCE * size)
    }
}
