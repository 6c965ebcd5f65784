//! Separation: whether a likelihood has no maximum (Albert and Anderson 1984).
//!
//! Give a row the sign + if its log-likelihood rises for ever with η, − if it does so as η falls, and both signs
//! otherwise. The likelihood rises for ever along a direction d if no signed row has a negative product with d, and
//! some row has a positive one. By Stiemke's theorem there is no such d exactly if minus the sum of the one-sided rows
//! lies in the cone of all signed rows. Non-negative least squares (Lawson and Hanson 1974) finds the cone's nearest
//! point, here in double-double, and its residual is then −d.

use crate::{
    base::error::Result,
    numeric::{
        linalg::double_double::{DoubleDouble, Real},
        reference::{RowChunk, ScaledRows},
    },
};

/// The relative rounding error of a length in double-double, about 10⁴·u², while the rows in use are far from
/// dependent.
const RELATIVE_ROUNDING: f64 = 1e-28;

/// Each pass over the rows brings the cone much nearer, so only rounding could take more than this many.
const MAX_PASSES: usize = 1000;

/// `side` gives a row's sign, or zero for both. The directions are those of the `kept` columns, which must have
/// full rank, and they are not negative from the column `bounded` on.
pub(crate) fn is_separated(
    rows: &ScaledRows<'_>,
    kept: &[usize],
    bounded: usize,
    side: &(dyn Fn(&RowChunk, usize) -> f64 + Sync),
) -> Result<bool> {
    let (width, units) = (kept.len(), units(rows, kept));
    // Scaling a row changes nothing, and with all about as long, one tolerance serves.
    let write_row = |chunk: &RowChunk, row: usize, out: &mut Vec<DoubleDouble>| {
        out.clear();
        out.extend(
            kept.iter()
                .zip(&units)
                .map(|(&column, &(centre, scale))| times(DoubleDouble::sum(chunk.value(row, column), -centre), scale)),
        );
        let scale = power_of_two(1.0 / out.iter().fold(0.0, |largest, cell| cell.high.abs().max(largest)));
        out.iter_mut().for_each(|cell| *cell = times(*cell, scale));
    };
    let of_chunk = |chunk: &RowChunk| {
        let (mut sum, mut cells, mut count) = (vec![DoubleDouble::default(); width], Vec::new(), 0.0);
        for row in (0..chunk.len()).filter(|&row| side(chunk, row) != 0.0) {
            write_row(chunk, row, &mut cells);
            sum.iter_mut().zip(&cells).for_each(|(sum, &cell)| *sum = *sum - times(cell, side(chunk, row)));
            count += 1.0;
        }
        (sum, count)
    };
    let (goal, count) = rows.reduce(of_chunk, |(mut sum, count), (other, more)| {
        DoubleDouble::add_multiple(&mut sum, 1.0.into(), &other);
        (sum, count + more)
    })?;

    let (mut cone, max_violators) = (Cone::new(goal, count), 64 + 4 * width);
    let axis = |index: usize| (0..width).map(|other| f64::from(other == index).into()).collect();
    let bounds: Vec<Vec<DoubleDouble>> = (0..width).filter(|&index| kept[index] >= bounded).map(axis).collect();
    let keep_best = |mut violators: Vec<(f64, Vec<DoubleDouble>)>| {
        violators.sort_by(|a, b| b.0.total_cmp(&a.0));
        violators.truncate(max_violators);
        violators
    };
    for _ in 0..MAX_PASSES {
        let (residual, rounding_error) = (cone.residual(), cone.rounding_error());
        if DoubleDouble::dot(&residual, &residual).high.sqrt() <= 1e3 * rounding_error {
            break;
        }
        let of_chunk = |chunk: &RowChunk| {
            let (mut violators, mut cells) = (Vec::new(), Vec::new());
            for row in 0..chunk.len() {
                write_row(chunk, row, &mut cells);
                let product = DoubleDouble::dot(&cells, &residual).high;
                if product.abs() > rounding_error && side(chunk, row) * product >= 0.0 {
                    violators.push((product.abs(), cells.iter().map(|&cell| times(cell, product.signum())).collect()));
                }
            }
            keep_best(violators)
        };
        let violators = rows.reduce(of_chunk, |first, second| keep_best([first, second].concat()))?;
        let pool: Vec<&[DoubleDouble]> =
            violators.iter().map(|(_, cells)| cells).chain(&bounds).map(Vec::as_slice).collect();
        if !cone.approach(&pool, || rows.may_proceed()) {
            return rows.batch.progress.proceed().map(|()| true);
        }
    }
    Ok(false)
}

/// A centre and a scale for each column, from the medians of some rows, which an outlier does not move.
fn units(rows: &ScaledRows<'_>, kept: &[usize]) -> Vec<(f64, f64)> {
    let chunk = rows.chunks().find(|chunk| chunk.len() > 0);
    let median = |mut values: Vec<f64>| {
        let middle = values.len() / 2;
        (!values.is_empty()).then(|| *values.select_nth_unstable_by(middle, f64::total_cmp).1)
    };
    let of_column = |&column: &usize| {
        let values = || chunk.iter().flat_map(|chunk| (0..chunk.len().min(15)).map(|row| chunk.value(row, column)));
        let centre = median(values().collect()).filter(|_| rows.batch.intercept && column > 0).unwrap_or(0.0);
        let distances = values().map(|value| (value - centre).abs()).filter(|distance| *distance > 0.0);
        (centre, power_of_two(1.0 / median(distances.collect()).unwrap_or(1.0)))
    };
    kept.iter().map(of_column).collect()
}

/// The greatest that is not above `value`, but well within the range of f64.
fn power_of_two(value: f64) -> f64 {
    f64::from_bits(value.clamp(1e-300, 1e300).to_bits() & (u64::MAX << 52))
}

/// For a factor that is a power of two, or its negative.
fn times(value: DoubleDouble, factor: f64) -> DoubleDouble {
    DoubleDouble { high: value.high * factor, low: value.low * factor }
}

/// The point nearest to a goal in the cone of some rows. All is held in an orthonormal basis in which the rows in
/// use make a triangle.
struct Cone {
    basis: Vec<Vec<DoubleDouble>>,
    goal: Vec<DoubleDouble>,
    used: Vec<Vec<DoubleDouble>>,
    /// How much of each the point has.
    amounts: Vec<DoubleDouble>,
    /// The number of rows in the goal, and the smallest pivot so far.
    count: f64,
    min_pivot: f64,
}

impl Cone {
    fn new(goal: Vec<DoubleDouble>, count: f64) -> Self {
        let axis = |index: usize| (0..goal.len()).map(|other| f64::from(other == index).into()).collect();
        let basis = (0..goal.len()).map(axis).collect();
        Self { basis, goal, used: Vec::new(), amounts: Vec::new(), count, min_pivot: 1.0 }
    }

    fn rounding_error(&self) -> f64 {
        RELATIVE_ROUNDING * self.count * self.goal.len() as f64 / self.min_pivot
    }

    /// The goal less the point.
    fn residual(&self) -> Vec<DoubleDouble> {
        let mut residual = vec![DoubleDouble::default(); self.goal.len()];
        for (axis, &fraction) in self.basis.iter().zip(&self.goal).skip(self.used.len()) {
            DoubleDouble::add_multiple(&mut residual, fraction, axis);
        }
        residual
    }

    /// Takes in rows of the pool while they bring the point nearer, and tells whether any did.
    fn approach(&mut self, pool: &[&[DoubleDouble]], proceed: impl Fn() -> bool) -> bool {
        for taken in 0..4 * pool.len() + 1 {
            let (residual, rounding_error) = (self.residual(), self.rounding_error());
            let products = pool.iter().map(|row| (DoubleDouble::dot(row, &residual).high, row));
            match products
                .max_by(|a, b| a.0.total_cmp(&b.0))
                .filter(|(product, _)| *product > rounding_error && proceed())
            {
                Some((_, row)) => self.take(row),
                None => return taken > 0,
            }
        }
        true
    }

    /// Adds a row, and goes towards the nearest point of the span. A row whose amount reaches zero on the way leaves.
    fn take(&mut self, row: &[DoubleDouble]) {
        let new = self.used.len();
        self.used.push(self.basis.iter().map(|axis| DoubleDouble::dot(axis, row)).collect());
        self.amounts.push(DoubleDouble::default());
        (new + 1..self.goal.len()).rev().for_each(|axis| self.rotate(new, axis));
        self.min_pivot = self.min_pivot.min(self.used[new][new].high.abs());
        loop {
            let mut best = self.goal[..self.used.len()].to_vec();
            for (index, column) in self.used.iter().enumerate().rev() {
                let amount = best[index] / column[index];
                DoubleDouble::add_multiple(&mut best[..index], -amount, column);
                best[index] = amount;
            }
            let fraction = |index: usize| self.amounts[index] / (self.amounts[index] - best[index]);
            let blocking =
                (0..best.len()).filter(|&index| best[index].high < 0.0).map(|index| (fraction(index), index));
            let Some((fraction, index)) = blocking.min_by(|a, b| (a.0 - b.0).high.total_cmp(&0.0)) else {
                self.amounts = best;
                return;
            };
            self.amounts
                .iter_mut()
                .zip(best)
                .for_each(|(amount, best)| *amount = *amount + fraction * (best - *amount));
            self.amounts.remove(index);
            self.used.remove(index);
            (index..self.used.len()).for_each(|later| self.rotate(later, later + 1));
        }
    }

    /// A Givens rotation of `axis` and the axis before it, which makes one row's entry on `axis` zero.
    fn rotate(&mut self, row: usize, axis: usize) {
        let (kept, gone) = (self.used[row][axis - 1], self.used[row][axis]);
        let scale = power_of_two(1.0 / kept.high.abs().max(gone.high.abs()));
        let (kept, gone) = (times(kept, scale), times(gone, scale));
        if gone.high == 0.0 {
            return;
        }
        let length = (kept * kept + gone * gone).sqrt();
        let (cosine, sine) = (kept / length, gone / length);
        let turn =
            |a: &mut DoubleDouble, b: &mut DoubleDouble| (*a, *b) = (cosine * *a + sine * *b, cosine * *b - sine * *a);
        for column in self.used[row..].iter_mut().chain([&mut self.goal]) {
            let (before, after) = column.split_at_mut(axis);
            turn(&mut before[axis - 1], &mut after[0]);
        }
        let (before, after) = self.basis.split_at_mut(axis);
        before[axis - 1].iter_mut().zip(&mut after[0]).for_each(|(a, b)| turn(a, b));
    }
}
