//! A Cholesky factor that takes and drops one term at a time, each in quadratic time.

use crate::numeric::linalg::double_double::Real;

/// L, with L·Lᵀ the system of `terms`.
#[derive(Default)]
pub(super) struct Triangle<T> {
    pub terms: Vec<usize>,
    /// Row after row, each as far as the diagonal.
    entries: Vec<T>,
}

fn start(row: usize) -> usize {
    row * (row + 1) / 2
}

impl<T: Real> Triangle<T> {
    pub fn with_room(terms: usize) -> Self {
        Self { terms: Vec::with_capacity(terms), entries: Vec::with_capacity(start(terms)) }
    }

    /// Adds a term, given its products with every term and its own diagonal entry.
    pub fn push(&mut self, term: usize, products: &[T], diagonal: T) {
        let known = self.entries.len();
        self.entries.extend(self.terms.iter().map(|&other| products[other]));
        let (earlier, row) = self.entries.split_at_mut(known);
        substitute(earlier, row);
        // A term that the others explain keeps a pivot of the size of its rounding. Newton's step
        // then runs along the dependence, until one of its terms reaches zero and leaves.
        let (pivot, least) = (diagonal - T::dot(row, row), 4.0 * T::ROUNDOFF * diagonal.rough());
        self.entries.push(if pivot.rough() > least { pivot } else { least.into() }.sqrt());
        self.terms.push(term);
    }

    /// Drops the term at a position. Givens rotations restore the later rows.
    pub fn remove(&mut self, at: usize) {
        self.terms.remove(at);
        let mut rotations: Vec<(T, T)> = Vec::with_capacity(self.terms.len() - at);
        for row in at..self.terms.len() {
            let (new, old) = self.entries[start(row)..].split_at_mut(row + 1);
            new[..at].copy_from_slice(&old[..at]);
            let mut carried = old[at];
            for ((new, &old), &(cosine, sine)) in new[at..].iter_mut().zip(&old[at + 1..]).zip(&rotations) {
                (*new, carried) = (cosine * carried + sine * old, cosine * old - sine * carried);
            }
            new[row] = (carried * carried + old[row + 1] * old[row + 1]).sqrt();
            rotations.push((carried / new[row], old[row + 1] / new[row]));
        }
        self.entries.truncate(start(self.terms.len()));
    }

    /// Replaces `right`, which is in the order of `terms`, with the system's solution.
    pub fn solve(&self, right: &mut [T]) {
        substitute(&self.entries, right);
        for row in (0..right.len()).rev() {
            let (entries, (earlier, own)) = (&self.entries[start(row)..][..=row], right.split_at_mut(row));
            own[0] = own[0] / entries[row];
            T::add_multiple(earlier, -own[0], entries);
        }
    }

    /// The root of the inverse's diagonal, for each of `count` terms; zero for those that are not here.
    pub fn spreads(&self, count: usize, mut proceed: impl FnMut() -> bool) -> Vec<f64> {
        let (mut inverse, mut spreads) = (vec![T::default(); self.entries.len()], vec![0.0; count]);
        for row in (0..self.terms.len()).take_while(|_| proceed()) {
            let (entries, (earlier, own)) = (&self.entries[start(row)..][..=row], inverse.split_at_mut(start(row)));
            own[row] = T::from(1.0) / entries[row];
            for (other, &entry) in entries[..row].iter().enumerate() {
                let factor = -entry * own[row];
                T::add_multiple(&mut own[..=other], factor, &earlier[start(other)..]);
            }
            self.terms.iter().zip(&own[..=row]).for_each(|(&term, entry)| spreads[term] += entry.rough().powi(2));
        }
        spreads.iter_mut().for_each(|variance| *variance = variance.sqrt());
        spreads
    }
}

/// Replaces `right` with L⁻¹·`right`. Leading zeros cost nothing.
fn substitute<T: Real>(entries: &[T], right: &mut [T]) {
    let first = right.iter().take_while(|value| value.rough() == 0.0).count();
    for row in first..right.len() {
        let entries = &entries[start(row)..][..=row];
        right[row] = (right[row] - T::dot(&entries[first..row], &right[first..row])) / entries[row];
    }
}
