//! An effect's levels among some rows: their numbers, and how two effects connect.

use hashbrown::HashMap;

use crate::base::vectors::sift;

/// One category, or a combination of several, in a part's rows.
#[derive(Clone)]
pub(crate) struct Effect {
    /// Each row's level, from zero.
    pub of_row: Vec<u32>,
    /// The number of categories that it combines.
    pub width: usize,
    /// Each level's code in each of those. They rise from level to level.
    pub keys: Vec<u32>,
}

/// Each key's place among the distinct ones, and those in rising order.
fn ranks<Key: Copy + Ord + Into<u64>>(keys: &[Key]) -> (Vec<u32>, Vec<u64>) {
    let Some(&first) = keys.first() else { return Default::default() };
    let (low, high) = keys.iter().fold((first, first), |(low, high), &key| (low.min(key), high.max(key)));
    let (low, high): (u64, u64) = (low.into(), high.into());
    if high - low <= 4 * keys.len() as u64 {
        let (mut places, mut distinct) = (vec![0_u32; (high - low) as usize + 1], Vec::new());
        keys.iter().for_each(|&key| places[(key.into() - low) as usize] = 1);
        for (place, key) in places.iter_mut().zip(low..).filter(|(place, _)| **place == 1) {
            *place = distinct.len() as u32;
            distinct.push(key);
        }
        return (keys.iter().map(|&key| places[(key.into() - low) as usize]).collect(), distinct);
    }
    let mut met = HashMap::<u64, u32, foldhash::fast::FixedState>::default();
    let number = |&key: &Key| {
        let next = met.len() as u32;
        *met.entry(key.into()).or_insert(next)
    };
    let mut of_row: Vec<u32> = keys.iter().map(number).collect();
    let (mut places, mut sorted) = (vec![0; met.len()], Vec::from_iter(met));
    sorted.sort_unstable();
    sorted.iter().zip(0..).for_each(|(&(_, number), place)| places[number as usize] = place);
    of_row.iter_mut().for_each(|number| *number = places[*number as usize]);
    (of_row, sorted.into_iter().map(|(key, _)| key).collect())
}

impl Effect {
    /// An intercept.
    pub fn constant(rows: usize) -> Self {
        Self { of_row: vec![0; rows], width: 1, keys: vec![0; rows.min(1)] }
    }

    pub fn new(codes: &[u32]) -> Self {
        let (of_row, distinct) = ranks(codes);
        Self { of_row, width: 1, keys: distinct.into_iter().map(|code| code as u32).collect() }
    }

    /// Its combination with another.
    pub fn by(self, other: Self) -> Self {
        let count = other.count() as u64;
        let pairs =
            self.of_row.iter().zip(&other.of_row).map(|(&own, &theirs)| u64::from(own) * count + u64::from(theirs));
        let (of_row, distinct) = ranks(&pairs.collect::<Vec<_>>());
        let keys = distinct.into_iter().flat_map(|pair| self.key(pair / count).iter().chain(other.key(pair % count)));
        Self { of_row, width: self.width + other.width, keys: keys.copied().collect() }
    }

    pub fn count(&self) -> usize {
        self.keys.len() / self.width
    }

    fn key(&self, level: u64) -> &[u32] {
        &self.keys[level as usize * self.width..][..self.width]
    }

    /// The same effect on the rows that are marked, without the levels that none of those has.
    pub fn on_rows(&self, keep: &[bool]) -> Self {
        let mut levels = self.of_row.clone();
        sift(&mut levels, keep);
        let (of_row, distinct) = ranks(&levels);
        Self {
            of_row,
            width: self.width,
            keys: distinct.into_iter().flat_map(|level| self.key(level)).copied().collect(),
        }
    }

    /// The rows in the order of their levels, by a counting sort; and where each level's begin, and the last one's end.
    pub fn rows_by_level(&self) -> (Vec<u32>, Vec<u32>) {
        let (mut rows, mut starts) = (vec![0; self.of_row.len()], vec![0; self.count() + 1]);
        self.of_row.iter().for_each(|&level| starts[level as usize] += 1);
        (1..starts.len()).for_each(|level| starts[level] += starts[level - 1]);
        for (row, &level) in self.of_row.iter().enumerate().rev() {
            starts[level as usize] -= 1;
            rows[starts[level as usize] as usize] = row as u32;
        }
        (rows, starts)
    }

    /// Whether each of its levels lies within one cluster.
    pub fn is_nested_in(&self, clusters: &[u32]) -> bool {
        let mut homes = vec![None; self.count()];
        self.of_row.iter().zip(clusters).all(|(&level, &own)| *homes[level as usize].get_or_insert(own) == own)
    }
}

/// The connected components of the graph whose vertices are two effects' levels and whose edges are the rows, by union-find.
pub(crate) struct Components {
    pub count: usize,
    /// For each level of the first effect, one of the second's that it shares a row with.
    partners: Vec<u32>,
    /// A forest of the second's levels.
    parents: Vec<u32>,
}

impl Components {
    pub fn new(first: &Effect, second: &Effect) -> Self {
        let (count, mut partners) = (second.count(), vec![0; first.count()]);
        let links = || first.of_row.iter().zip(&second.of_row);
        links().for_each(|(&own, &other)| partners[own as usize] = other);
        let mut all = Self { count, partners, parents: (0..count as u32).collect() };
        for (&own, &other) in links() {
            let (left, right) = (all.root(all.partners[own as usize]), all.root(other));
            all.parents[left.max(right) as usize] = left.min(right);
            all.count -= usize::from(left != right);
            if all.count == 1 {
                break;
            }
        }
        all
    }

    fn root(&mut self, mut level: u32) -> u32 {
        while self.parents[level as usize] != level {
            self.parents[level as usize] = self.parents[self.parents[level as usize] as usize];
            level = self.parents[level as usize];
        }
        level
    }

    /// A value for each level of both effects. Those of two levels cancel only if they are connected.
    pub fn marks(mut self) -> Vec<f64> {
        let own = std::mem::take(&mut self.partners).into_iter().map(|level| (level, 1.0));
        let levels = own.chain((0..self.parents.len() as u32).map(|level| (level, -1.0)));
        levels.map(|(level, sign)| sign * f64::from(self.root(level))).collect()
    }
}
