//! A Cholesky factor that takes and drops one term at a time, each in quadratic time.
//!
//! It is written by hand because it must also work in double-double, and because nalgebra's updates allocate a new
//! matrix each time.

use crate::numeric::linalg::double_double::Real;

/// L, with L·Lᵀ the system of `terms`.
#[derive(Clone, Default)]
pub(crate) struct UpdatableCholesky<T> {
    pub terms: Vec<usize>,
    /// Row after row, each as far as the diagonal.
    entries: Vec<T>,
}

fn start(row: usize) -> usize {
    row * (row + 1) / 2
}

impl<T: Real> UpdatableCholesky<T> {
    pub fn with_capacity(terms: usize) -> Self {
        Self { terms: Vec::with_capacity(terms), entries: Vec::with_capacity(start(terms)) }
    }

    /// Adds a term, given its products with every term and its own diagonal entry.
    pub fn push(&mut self, term: usize, products: &[T], diagonal: T) {
        let known = self.entries.len();
        self.entries.extend(self.terms.iter().map(|&other| products[other]));
        let (earlier, row) = self.entries.split_at_mut(known);
        substitute(earlier, row);
        // A term that the others explain keeps a pivot of the size of its rounding error, which is a few
        // roundoffs of the diagonal (Higham 2002, theorem 10.3). A solution then runs along the dependence.
        let (pivot, min_pivot) = (diagonal - T::dot(row, row), 4.0 * T::ROUNDOFF * diagonal.to_f64());
        self.entries.push(if pivot.to_f64() > min_pivot { pivot } else { min_pivot.into() }.sqrt());
        self.terms.push(term);
    }

    /// Drops the term at a position. Givens rotations restore the later rows (Golub and Van Loan 2013, section 6.5).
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

    /// Replaces `right`, which is in the order of `terms`, with L⁻¹·`right`.
    pub fn substitute(&self, right: &mut [T]) {
        substitute(&self.entries, right);
    }

    /// Replaces `right`, which is in the order of `terms`, with the system's solution.
    pub fn solve(&self, right: &mut [T]) {
        self.substitute(right);
        for row in (0..right.len()).rev() {
            let (entries, (earlier, current)) = (&self.entries[start(row)..][..=row], right.split_at_mut(row));
            current[0] = current[0] / entries[row];
            T::add_multiple(earlier, -current[0], entries);
        }
    }

    /// U = L⁻ᵀ, column after column, each as far as the diagonal. It stops short once `proceed` is false.
    fn packed_inverse_root(&self, mut proceed: impl FnMut() -> bool) -> Vec<T> {
        let mut root = vec![T::default(); self.entries.len()];
        for j in (0..self.terms.len()).take_while(|_| proceed()) {
            let (row, (earlier, column)) = (&self.entries[start(j)..][..=j], root.split_at_mut(start(j)));
            column[j] = T::from(1.0) / row[j];
            for (i, &entry) in row[..j].iter().enumerate() {
                let factor = -entry * column[j];
                T::add_multiple(&mut column[..=i], factor, &earlier[start(i)..]);
            }
        }
        root
    }

    /// The square roots of the inverse's diagonal, for each of `count` terms; zero for those that are not here.
    pub fn unit_errors(&self, count: usize, proceed: impl FnMut() -> bool) -> Vec<f64> {
        let (root, mut variances) = (self.packed_inverse_root(proceed), vec![0.0; count]);
        for j in 0..self.terms.len() {
            for (&term, entry) in self.terms.iter().zip(&root[start(j)..][..=j]) {
                variances[term] += entry.to_f64().powi(2);
            }
        }
        variances.into_iter().map(f64::sqrt).collect()
    }
}

/// The upper triangular U with U·Uᵀ = C⁻¹, from the lower triangle of C. Both are square and by column. It stops short
/// once `proceed` is false.
pub(crate) fn inverse_root<T: Real>(gram: &[T], width: usize, proceed: impl Fn() -> bool) -> Vec<T> {
    let mut factor = UpdatableCholesky::with_capacity(width);
    for j in (0..width).take_while(|_| proceed()) {
        let row = Vec::from_iter((0..=j).map(|i| gram[i * width + j]));
        factor.push(j, &row, row[j]);
    }
    let (packed, mut root) = (factor.packed_inverse_root(proceed), vec![T::default(); width * width]);
    for j in 0..factor.terms.len() {
        root[j * width..][..=j].copy_from_slice(&packed[start(j)..][..=j]);
    }
    root
}

/// Replaces `right` with L⁻¹·`right`. Leading zeros cost nothing.
fn substitute<T: Real>(entries: &[T], right: &mut [T]) {
    let first = right.iter().take_while(|value| value.to_f64() == 0.0).count();
    for row in first..right.len() {
        let entries = &entries[start(row)..][..=row];
        right[row] = (right[row] - T::dot(&entries[first..row], &right[first..row])) / entries[row];
    }
}
