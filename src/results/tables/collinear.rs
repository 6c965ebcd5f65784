//! The dependences of collinear fits. They take a pass over the rows, and so are found only when they are wanted.

use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;
use rayon::prelude::*;

use super::{Entry, SolvedDesign};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::{
        batch::{Batch, Block, Parts, Reader, segments},
        fits::Dependences,
        moments::{Accumulator, CrossProducts},
    },
};

/// The most targets whose moments are formed together.
const TARGETS_AT_ONCE: usize = 128;

/// The linear dependences of some fits, keyed by group, origin and target.
#[derive(Clone, Default)]
pub(crate) struct Dependent(HashMap<[u32; 3], Arc<Dependences>, foldhash::fast::FixedState>);

impl Dependent {
    #[inline]
    pub fn get(&self, entry: &Entry<'_>) -> Option<&Dependences> {
        if self.0.is_empty() { None } else { self.0.get(&[entry.group, entry.origin, entry.target]).map(Arc::as_ref) }
    }

    /// `origin` is as an [`Entry`] has it.
    pub fn insert(&mut self, [group, origin, target]: [usize; 3], dependences: Arc<Dependences>) {
        self.0.insert([group, origin, target].map(|index| index as u32), dependences);
    }
}

/// A cache of the dependences that have been computed.
#[derive(Default)]
pub(crate) struct Collinear(Mutex<Arc<Dependent>>);

impl From<Dependent> for Collinear {
    fn from(known: Dependent) -> Self {
        Self(Mutex::new(Arc::new(known)))
    }
}

impl SolvedDesign<'_> {
    /// The dependences of at least these groups' fits. Only the rows of collinear ones are read, and only once.
    pub fn dependent(&self, groups: impl IndexedParallelIterator<Item = Option<usize>>) -> Result<Arc<Dependent>> {
        let (design, lock) = (self.design, || self.collinear.0.lock().unwrap_or_else(PoisonError::into_inner));
        let known = Arc::clone(&lock());
        let is_open = |group, target| {
            let entry = self.entry(group, target);
            entry.fit.is_collinear() && known.get(&entry).is_none()
        };
        let blocks = |group: usize| {
            let open = segments(0..design.targets(), TARGETS_AT_ONCE)
                .filter(move |own| own.clone().any(|target| is_open(group, target)));
            open.map(move |targets| Block { groups: group..group + 1, targets })
        };
        let blocks: Vec<Block> = groups.with_min_len(4096).flatten_iter().flat_map_iter(blocks).collect();
        if blocks.is_empty() {
            return Ok(known);
        }
        drop(known);
        design.values.verify(Some(&blocks.iter().map(|block| block.groups.start).collect::<Vec<_>>()))?;
        let chunk_length = blocks.len().div_ceil(8 * rayon::current_num_threads()).clamp(1, 256);
        let found: Vec<Dependent> = spread(blocks.chunks(chunk_length)).map(|blocks| self.find(blocks));
        design.progress.proceed()?;
        let mut all = lock();
        Arc::make_mut(&mut all).0.extend(found.into_iter().flat_map(|found| found.0));
        Ok(Arc::clone(&all))
    }

    fn find(&self, blocks: &[Block]) -> Dependent {
        let (design, mut found) = (self.design, Dependent::default());
        let layout = |block: &Block, target| design.place(block.groups.start, target).layout;
        let mut batches: HashMap<usize, Batch<'_>, foldhash::fast::FixedState> = HashMap::default();
        for own in blocks.iter().flat_map(|block| block.targets.clone().map(|target| layout(block, target))) {
            batches.entry(own).or_insert_with(|| design.batch_of(own));
        }
        let (mut parts, mut gram) = (Parts::default(), Accumulator::default());
        for (&own, batch) in batches.iter().filter(|_| design.progress.proceed().is_ok()) {
            let mut reader = Reader::new(batch, 0..0);
            for block in blocks.iter().filter(|block| block.targets.clone().any(|target| layout(block, target) == own))
            {
                block.open(&mut reader);
                parts.find(block, &mut reader);
                for part in parts.iter() {
                    let entries = part.targets.iter().map(|&target| self.entry(part.group, target));
                    let mut entries =
                        entries.filter(|entry| entry.layout as usize == own && entry.fit.is_collinear()).peekable();
                    let Some(first) = entries.peek() else { continue };
                    // Fits of the same rows leave out the same terms.
                    let shared = first.fit.absorbed().and_then(|own| own.dependences().cloned()).unwrap_or_else(|| {
                        let moments = gram.of(&mut reader, part, CrossProducts::All);
                        Arc::new(Dependences::new(first.fit.estimates(), moments, |term| batch.terms.0.epsilon(term)))
                    });
                    found
                        .0
                        .extend(entries.map(|entry| ([entry.group, entry.origin, entry.target], Arc::clone(&shared))));
                }
            }
        }
        found
    }
}
