//! The groups' keys: their labels, their order in time, and which group a row of new data belongs to.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, UInt32Array, cast::AsArray, types::Int64Type};
use rayon::prelude::*;

use super::{Groups, KeyColumn};
use crate::{
    base::{
        error::{Error, Result, refuse},
        message::opt,
        parallel::spread,
        text::quote,
        vectors::bisect,
    },
    data::{
        input::{ChunkedColumns, Piece, Role},
        labels::{Coded, Collation, Labels, Match, Timeline, display},
    },
};

/// A key's labels, and which of them each group has.
#[derive(Clone)]
pub(crate) struct Key {
    pub name: String,
    pub labels: Labels,
    codes: Vec<u32>,
}

impl Key {
    /// Its value in some groups.
    pub fn values(&self, groups: impl Iterator<Item = usize>) -> Result<ArrayRef> {
        let codes = UInt32Array::from_iter_values(groups.map(|group| self.codes[group]));
        Ok(arrow_select::take::take(&self.labels.values, &codes, None)?)
    }

    fn name_key_in(&self, why: Error) -> Error {
        why.about(format_args!("key {}", quote(&self.name)))
    }
}

/// Several keys as one code.
#[derive(Default)]
pub(super) struct Combined {
    /// For each key, its label at each combined code.
    keys: Vec<Key>,
    /// For each piece.
    pub codes: Vec<Vec<u32>>,
}

impl Combined {
    pub fn count(&self) -> usize {
        self.keys[0].codes.len()
    }

    /// Adds a key, whose `codes` are among its `labels`.
    pub fn and(mut self, name: &str, labels: Labels, codes: Vec<Vec<u32>>) -> Result<Self> {
        let (name, radix) = (name.to_owned(), labels.len() as u64);
        if self.keys.is_empty() {
            return Ok(Self { keys: vec![Key { name, labels, codes: (0..radix as u32).collect() }], codes });
        }
        // With up to 2^32 labels on each side, a pair fits 64 bits but may need the sign bit.
        let pair = |(&first, second): (&u32, u32)| (u64::from(first) * radix + u64::from(second)) as i64 ^ i64::MIN;
        let pairs = spread(self.codes.into_iter().zip(codes)).map(|(first, second)| {
            Arc::new(Int64Array::from_iter_values(first.iter().zip(second).map(pair))) as ArrayRef
        });
        let Coded { levels, codes } = Coded::new(&pairs)?;
        let pairs = || levels.as_primitive::<Int64Type>().iter().flatten().map(|pair| (pair ^ i64::MIN) as u64);
        for key in &mut self.keys {
            key.codes = pairs().map(|pair| key.codes[(pair / radix) as usize]).collect();
        }
        self.keys.push(Key { name, labels, codes: pairs().map(|pair| (pair % radix) as u32).collect() });
        Ok(Self { keys: self.keys, codes })
    }

    /// The keys of the groups with the `used` codes.
    pub fn keys(self, used: &[u32]) -> Result<Vec<Key>> {
        let of_groups = |Key { name, labels, codes }: Key| {
            let mut codes = [used.iter().map(|&code| codes[code as usize]).collect()];
            let labels = labels.compact(&mut codes, |_| true)?;
            let [codes] = codes;
            Ok(Key { name, labels, codes })
        };
        self.keys.into_iter().map(of_groups).collect()
    }
}

impl Groups {
    /// The groups of at least one batch, by its first columns, which have these names and collations.
    pub fn of_leading<'a>(batches: &[RecordBatch], keys: impl Iterator<Item = (&'a str, Collation)>) -> Result<Self> {
        let keys: Vec<(&str, Collation)> = keys.collect();
        let piece =
            |batch: &RecordBatch| Piece { rows: batch.num_rows(), columns: batch.columns()[..keys.len()].to_vec() };
        let uses: Vec<(&str, Role)> = keys.iter().map(|(name, _)| (*name, Role::Key)).collect();
        let ChunkedColumns { columns, starts } = ChunkedColumns::new(batches.iter().map(piece).collect(), &uses)?;
        let keys =
            keys.into_iter().zip(columns).map(|((name, collation), pieces)| KeyColumn { name, pieces, collation });
        Self::new(keys.collect(), starts)
    }

    /// Keeps only the keys of `groups`, which must be in rising order. `lengths` are their numbers of rows.
    pub fn select(&self, groups: &[usize], lengths: impl Iterator<Item = usize>) -> Self {
        let own = |key: &Key| Key {
            name: key.name.clone(),
            labels: key.labels.clone(),
            codes: groups.iter().map(|&group| key.codes[group]).collect(),
        };
        let mut end = 0;
        let offsets: Arc<[usize]> = [0]
            .into_iter()
            .chain(lengths.map(|length| {
                end += length;
                end
            }))
            .collect();
        Self {
            keys: self.keys.iter().map(own).collect(),
            offsets,
            starts: vec![0, end],
            positions: None,
            arrangements: Vec::new(),
        }
    }

    /// A group's keys as text.
    pub fn label(&self, group: usize) -> Result<Vec<String>> {
        self.keys.iter().map(|key| Ok(display(&key.values([group].into_iter())?)?.iter().flatten().collect())).collect()
    }

    /// Names a group in a message, after a noun; nothing if there are no keys.
    pub fn describe(&self, group: usize) -> Result<String> {
        let keys: Vec<String> = self.label(group)?.iter().map(|key| quote(key)).collect();
        Ok(if keys.is_empty() { String::new() } else { format!(" of the group {}", keys.join(", ")) })
    }

    /// Warnings about the keys' labels, such as two that differ only in case.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.keys.iter().filter_map(|key| key.labels.warning(&key.name))
    }

    /// For each of the `new` groups, the one with the same keys.
    pub fn find(&self, new: &Self) -> Result<Vec<Option<Match>>> {
        let pairs = || self.keys.iter().zip(&new.keys);
        let found = pairs().map(|(own, new)| own.labels.find(&new.labels).map_err(|why| new.name_key_in(why)));
        let found = found.collect::<Result<Vec<_>>>()?;
        let find = |group: usize| {
            // A lone key has a group for each label, unless some were selected.
            if let ([own], [new], [found]) = (&self.keys[..], &new.keys[..], &found[..])
                && own.labels.len() == self.len()
            {
                return found[new.codes[group] as usize];
            }
            // The groups are sorted by their first key, then by their second, and so on.
            let (mut groups, mut exact) = (0..self.len(), true);
            for ((own, new), found) in pairs().zip(&found) {
                let found = found[new.codes[group] as usize]?;
                let start = bisect(groups.clone(), |group| own.codes[group] < found.code);
                groups = start..bisect(start..groups.end, |group| own.codes[group] == found.code);
                exact &= found.exact;
            }
            groups.next().map(|group| Match { code: group as u32, exact })
        };
        Ok((0..new.len()).into_par_iter().with_min_len(1024).map(find).collect())
    }

    fn timelines(&self) -> Result<Vec<Timeline>> {
        self.keys.iter().map(|key| key.labels.timeline(false).map_err(|why| key.name_key_in(why))).collect()
    }

    /// Whether the keys are times, and some group misses one.
    pub fn has_timeless(&self) -> bool {
        let misses =
            |(key, line): (&Key, Timeline)| key.codes.iter().any(|&code| line.instants[code as usize].is_none());
        self.timelines().is_ok_and(|timelines| self.keys.iter().zip(timelines).any(misses))
    }

    /// Each group's place in time, going by its keys; none where a key is missing.
    pub fn ranks_in_time(&self) -> Result<Vec<Option<usize>>> {
        let timelines = self.timelines()?;
        let time = |group: usize| {
            self.keys.iter().zip(&timelines).map(move |(key, line)| line.instants[key.codes[group] as usize])
        };
        let mut order: Vec<usize> =
            (0..self.len()).filter(|&group| time(group).all(|instant| instant.is_some())).collect();
        order.par_sort_by(|&a, &b| time(a).cmp(time(b)));
        if let Some(pair) = order.windows(2).find(|pair| time(pair[0]).eq(time(pair[1]))) {
            let [first, second] = [self.label(pair[0])?, self.label(pair[1])?].map(|keys| quote(&keys.join(", ")));
            refuse!("the groups {first} and {second} are of the same time, so {} has no order to follow", opt("lags"));
        }
        let mut ranks = vec![None; self.len()];
        order.into_iter().enumerate().for_each(|(rank, group)| ranks[group] = Some(rank));
        Ok(ranks)
    }
}
