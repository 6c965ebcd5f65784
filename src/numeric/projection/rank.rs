//! The rank of the fixed effects' dummies, which is the number of degrees of freedom that they cost.

use std::cmp::Reverse;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Components, Effect};

/// The rank is exact if all effects but the largest have at most so many levels together.
const MOST_EXACT_LEVELS: usize = 1000;

/// The rank does not depend on the order of the effects. Past [`MOST_EXACT_LEVELS`] it may be too high, so that
/// standard errors are too large and never too small.
pub(crate) fn rank<'a>(effects: impl Iterator<Item = &'a Effect>) -> usize {
    let mut effects: Vec<&Effect> = effects.collect();
    effects.sort_by_key(|effect| Reverse(effect.count()));
    let Some((largest, others)) = effects.split_first() else { return 0 };
    let (levels, known) = (others.iter().map(|effect| effect.count()).sum::<usize>(), pairwise_redundancy(&effects));
    let is_exact = others.len() > 1 && levels <= MOST_EXACT_LEVELS;
    largest.count() + levels - if is_exact { nullity(largest, others, known) } else { known }
}

/// The number of dummies that are redundant because of two effects alone (Abowd, Creecy and Kramarz 2002).
///
/// Beside an earlier effect, another loses one dummy for each connected part that the two form; one that is nested
/// loses all. The best choice of an earlier effect for each is a maximum spanning tree, by Prim's algorithm.
fn pairwise_redundancy(effects: &[&Effect]) -> usize {
    let (mut latest, mut waiting) = (effects[0], Vec::from_iter(effects[1..].iter().map(|&effect| (0, effect))));
    let mut redundant = 0;
    loop {
        waiting.iter_mut().for_each(|(parts, effect)| *parts = Components::new(latest, effect).count.max(*parts));
        let Some(best) = (0..waiting.len()).max_by_key(|&index| waiting[index].0) else { return redundant };
        let (parts, effect) = waiting.swap_remove(best);
        (redundant, latest) = (redundant + parts, effect);
    }
}

/// The dimension of the values of the `others`' levels whose sum is the same in all rows of each level of `largest`.
/// It is known to be `at_least` so large.
fn nullity(largest: &Effect, others: &[&Effect], at_least: usize) -> usize {
    let mut space = NullSpace::new(others.iter().map(|effect| effect.count()).sum());
    let levels_of = |row: usize| {
        others.iter().scan(0, move |end, effect| {
            Some(std::mem::replace(end, *end + effect.count()) + effect.of_row[row] as usize)
        })
    };
    let mut first_rows = vec![None; largest.count()];
    for (row, &level) in largest.of_row.iter().enumerate() {
        if space.basis.len() == at_least {
            break;
        }
        space.constrain(levels_of(row).zip(levels_of(*first_rows[level as usize].get_or_insert(row))));
    }
    space.basis.len()
}

/// A Mersenne prime. Modulo it, elimination has no rounding. A matrix of small integers keeps its rank there, unless
/// the prime divides all of its largest minors.
const PRIME: u64 = (1 << 61) - 1;

/// a + b·c, modulo the prime.
fn multiply_add(a: u64, b: u64, c: u64) -> u64 {
    let whole = u128::from(a) + u128::from(b) * u128::from(c);
    let folded = (whole as u64 & PRIME) + (whole >> 61) as u64;
    if folded >= PRIME { folded - PRIME } else { folded }
}

/// By Fermat's little theorem, as the power `PRIME - 2`.
fn reciprocal(value: u64) -> u64 {
    (0..61).rev().fold(1, |power, bit| {
        multiply_add(0, multiply_add(0, power, power), if (PRIME - 2) >> bit & 1 == 1 { value } else { 1 })
    })
}

/// The vectors that satisfy some linear constraints, modulo the prime.
struct NullSpace {
    basis: Vec<Vec<u64>>,
    /// A random member. A constraint that it satisfies holds in the whole space, but for a chance of 1 in the prime.
    sample: Vec<u64>,
}

impl NullSpace {
    fn new(dimension: usize) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let axis = |index: usize| (0..dimension).map(|other| u64::from(other == index)).collect();
        let sample = (0..dimension).map(|_| random.random_range(0..PRIME)).collect();
        Self { basis: (0..dimension).map(axis).collect(), sample }
    }

    /// Requires that the entries at the pairs' first places have the same sum as those at their second places.
    fn constrain(&mut self, pairs: impl Iterator<Item = (usize, usize)> + Clone) {
        let excess = |vector: &[u64]| {
            pairs.clone().fold(0, |sum, (first, second)| (sum + vector[first] + PRIME - vector[second]) % PRIME)
        };
        if excess(&self.sample) == 0 {
            return;
        }
        let Some(index) = self.basis.iter().position(|vector| excess(vector) != 0) else { return };
        let pivot = self.basis.swap_remove(index);
        let scale = PRIME - reciprocal(excess(&pivot));
        let entries: Vec<(usize, u64)> = pivot.into_iter().enumerate().filter(|&(_, entry)| entry != 0).collect();
        for vector in self.basis[index..].iter_mut().chain([&mut self.sample]) {
            let factor = multiply_add(0, excess(vector), scale);
            if factor != 0 {
                entries.iter().for_each(|&(place, entry)| vector[place] = multiply_add(vector[place], factor, entry));
            }
        }
    }
}
