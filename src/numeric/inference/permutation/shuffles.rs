//! The shuffles. Each depends only on the seed, the number of rows and its own number.

use std::ops::Range;

use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};
use rayon::prelude::*;

/// Consecutive shuffles of some rows: row `i` takes the residual of row `shuffle[i]`.
pub(crate) struct Shuffles {
    pub rows: usize,
    /// One after another, and padded to a multiple of four of them.
    table: Vec<u32>,
    count: usize,
}

impl Shuffles {
    pub fn new(seed: u64, rows: usize, numbers: Range<usize>) -> Self {
        let base = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64() ^ ((rows as u64) << 32);
        let mut table = vec![0; rows * numbers.len().next_multiple_of(4)];
        table.par_chunks_mut(rows).with_min_len(1 + 16_384 / rows).enumerate().for_each(|(index, shuffle)| {
            let mut random = Xoshiro256PlusPlus::seed_from_u64(base.wrapping_add((numbers.start + index) as u64));
            // Fisher and Yates's, written out so that no library's upgrade changes a seed's results.
            for row in 0..rows {
                let other = ((u128::from(random.next_u64()) * (row as u128 + 1)) >> 64) as usize;
                shuffle[row] = shuffle[other];
                shuffle[other] = row as u32;
            }
        });
        Self { rows, table, count: numbers.len() }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u32] {
        &self.table[index * self.rows..][..self.rows]
    }
}
