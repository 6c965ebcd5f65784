//! The units of work: blocks of whole groups, and within them the fits that share their rows.

use std::ops::Range;

use super::{Batch, Reader, segments};
use crate::base::vectors::vectorised;

/// Values in a block of short groups: 128 KiB, which leaves room in the smallest common L2 cache.
const BLOCK_VALUES: usize = 16 << 10;

/// Whole groups and a range of their targets, whose fits lie side by side in the results.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub groups: Range<usize>,
    pub targets: Range<usize>,
}

impl Block {
    pub fn fits(&self) -> usize {
        self.groups.len() * self.targets.len()
    }

    /// A fit's place among the block's.
    #[inline]
    pub fn index(&self, group: usize, target: usize) -> usize {
        (group - self.groups.start) * self.targets.len() + (target - self.targets.start)
    }

    /// Points `reader` at this block, and loads several groups in one go. A lone group may be of
    /// any length, and is loaded a segment at a time as it is used.
    pub fn open(&self, reader: &mut Reader<'_>) {
        reader.select(self.targets.clone());
        if self.groups.len() > 1 {
            reader.load(self.rows(reader.batch));
        }
    }

    pub fn rows(&self, batch: &Batch<'_>) -> Range<usize> {
        batch.offsets[self.groups.start]..batch.offsets[self.groups.end]
    }
}

impl Batch<'_> {
    /// Cuts the batch into blocks, in the order of their fits.
    pub(crate) fn blocks(&self) -> Vec<Block> {
        let (terms, targets) = (self.terms.width(), self.targets.width());
        // Each block forms XᵀX anew, so it takes enough targets to outweigh that.
        let max_targets = (2 * terms).clamp(64, 256);
        let max_rows = BLOCK_VALUES / (terms + targets).max(1);
        let mut blocks = Vec::new();
        let mut start = 0;
        while start < self.group_count() {
            // Counting groups as well bounds a block of empty ones.
            let max_groups = if targets > max_targets { 1 } else { max_rows };
            let ends = &self.offsets[start + 1..];
            let ends = &ends[..ends.len().min(max_groups)];
            let fitting = ends.partition_point(|&end| end - self.offsets[start] <= max_rows);
            let groups = start..start + fitting.max(1);
            start = groups.end;
            let ranges = segments(0..targets, max_targets);
            blocks.extend(ranges.map(|targets| Block { groups: groups.clone(), targets }));
        }
        blocks
    }
}

/// The targets of one group that have the same usable rows, and so share one XᵀX.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part<'a> {
    pub group: usize,
    pub targets: &'a [usize],
    /// Whether the targets are already known to miss some rows.
    pub gaps: bool,
}

impl<'a> Part<'a> {
    /// The only part of a batch that has one group and one target.
    pub const ONLY: Self = Self::new(0, &[0]);

    /// One that is not known to miss any rows.
    pub const fn new(group: usize, targets: &'a [usize]) -> Self {
        Self { group, targets, gaps: false }
    }
}

/// The parts of one block, in the order of their groups.
#[derive(Default)]
pub(crate) struct Parts {
    /// Each part's group, its range of `targets`, and whether it has gaps.
    parts: Vec<(usize, Range<usize>, bool)>,
    targets: Vec<usize>,
    /// One bit for each target and row of the current group, set where the value is missing.
    missing: Vec<u64>,
}

impl Parts {
    /// Finds the parts of `block`, at which `reader` must point.
    pub fn find(&mut self, block: &Block, reader: &mut Reader<'_>) {
        self.parts.clear();
        self.targets.clear();
        self.targets.extend(block.targets.clone());
        let positions = 0..block.targets.len();
        for group in block.groups.clone() {
            if positions.len() > 1 && self.mark_missing(group, reader) {
                self.split(group, block.targets.clone());
            } else {
                self.parts.push((group, positions.clone(), false));
            }
        }
    }

    pub fn len(&self) -> usize {
        self.parts.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Part<'_> {
        let (group, ref targets, gaps) = self.parts[index];
        Part { group, targets: &self.targets[targets.clone()], gaps }
    }

    pub fn iter(&self) -> impl Iterator<Item = Part<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Fills `missing`, and tells whether any bit is set.
    fn mark_missing(&mut self, group: usize, reader: &mut Reader<'_>) -> bool {
        let rows = reader.batch.rows_of(group);
        let words = rows.len().div_ceil(64);
        self.missing.clear();
        self.missing.resize(words * reader.targets().len(), 0);
        for segment in segments(rows.clone(), 512) {
            reader.load(segment.clone());
            for (index, target) in reader.targets().enumerate() {
                let values = &reader.target(target, segment.start)[..segment.len()];
                let bits = &mut self.missing[index * words + (segment.start - rows.start) / 64..];
                vectorised(
                    #[inline(always)]
                    || mark(values, bits),
                );
            }
        }
        self.missing.iter().any(|&bits| bits != 0)
    }

    /// Adds one part for each distinct pattern in `missing`.
    fn split(&mut self, group: usize, targets: Range<usize>) {
        let words = self.missing.len() / targets.len();
        let pattern = |target: &usize| &self.missing[(target - targets.start) * words..][..words];
        let mut start = self.targets.len();
        self.targets.extend(targets.clone());
        self.targets[start..].sort_by_key(pattern);
        for same in self.targets[start..].chunk_by(|a, b| pattern(a) == pattern(b)) {
            let gaps = pattern(&same[0]).iter().any(|&bits| bits != 0);
            self.parts.push((group, start..start + same.len(), gaps));
            start += same.len();
        }
    }
}

#[inline(always)]
fn mark(values: &[f64], bits: &mut [u64]) {
    for (values, bits) in values.chunks(64).zip(bits) {
        let mut word = 0;
        for (at, value) in values.iter().enumerate() {
            word |= u64::from(!value.is_finite()) << at;
        }
        *bits = word;
    }
}
