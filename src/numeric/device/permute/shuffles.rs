//! The shuffles. Each depends only on the seed, the number of rows and its own number.

use std::ops::Range;

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::base::parallel::spread;

/// Consecutive shuffles of some rows.
pub(crate) struct Shuffles {
    rows: usize,
    /// Four at a time and row by row, as the kernels read them.
    pub table: Vec<[u32; 4]>,
    count: usize,
}

/// One shuffle of a [`Shuffles`].
#[derive(Clone, Copy)]
pub(crate) struct Shuffle<'a> {
    four: &'a [[u32; 4]],
    which: usize,
}

impl Shuffles {
    pub fn new(seed: u64, rows: usize, numbers: Range<usize>) -> Self {
        let base = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64() ^ ((rows as u64) << 32);
        let mut table = vec![[0; 4]; rows * numbers.len().div_ceil(4)];
        spread(table.chunks_mut(rows).enumerate()).at_least(1 + 4096 / rows).for_each(|(index, four)| {
            for which in 0..4 {
                let number = (numbers.start + 4 * index + which) as u64;
                let mut random = Xoshiro256PlusPlus::seed_from_u64(base.wrapping_add(number));
                // The inside-out Fisher-Yates shuffle, written out so that no library's upgrade changes a seed's results.
                for row in 0..four.len() {
                    let other = ((u128::from(random.next_u64()) * (row as u128 + 1)) >> 64) as usize;
                    four[row][which] = four[other][which];
                    four[other][which] = row as u32;
                }
            }
        });
        Self { rows, table, count: numbers.len() }
    }

    /// The identity permutation alone.
    pub fn identity(rows: usize) -> Self {
        Self { rows, table: (0..rows as u32).map(|row| [row; 4]).collect(), count: 1 }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// The table of the four shuffles that include number `index`.
    #[inline(always)]
    pub fn four(&self, index: usize) -> &[[u32; 4]] {
        &self.table[index / 4 * self.rows..][..self.rows]
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Shuffle<'_> {
        Shuffle { four: self.four(index), which: index % 4 }
    }
}

impl Shuffle<'_> {
    /// The row whose residual `row` takes.
    #[inline(always)]
    pub fn source(self, row: usize) -> usize {
        self.four[row][self.which % 4] as usize
    }

    /// [`Self::source`] for a target with missing rows, by cycle walking (Black and Rogaway, 2002): follow the
    /// permutation until it reaches a usable row. That gives a uniform permutation of the usable rows, which mostly
    /// agrees with the other targets'. A missing row whose cycle has no usable row is its own source.
    #[inline(always)]
    pub fn usable_source(self, row: usize, is_missing: impl Fn(usize) -> bool) -> usize {
        let mut source = self.source(row);
        while is_missing(source) && source != row {
            source = self.source(source);
        }
        source
    }
}
