//! White's and Newey and West's errors for several short fits at once, a lane each.
//!
//! These are the sums of [`Sandwich`](crate::numeric::inference::sandwich::Sandwich), whose bookkeeping for one
//! fit would cost many times its few rows. The basis is the level's constant and then each whitened term, and
//! is zero where a lane has no such column. A fit that is in any doubt goes to the ladder alone.

use nalgebra::DMatrix;
use pulp::Simd;

use super::Place;
use crate::{
    base::{
        lanes::{Lane, MOST_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::Reader,
        fits::{Outcome, Slot},
        inference::sandwich::default_lags,
        linalg::tolerances::{TINY, TOLERANCE},
        moments::Moments,
        spec::Errors,
    },
};

/// With more terms or rows, a fit's own sums outweigh its bookkeeping.
pub(super) const MOST_TERMS: usize = 8;
pub(super) const MOST_ROWS: usize = 8192;

const MOST_RANK: usize = MOST_TERMS + 1;

/// A variance is taken from the meat only if its parts cancel by less than this.
const MOST_CANCELLED: f64 = 1e4;

/// A pivot of the meat below this share of its trace may come from a row with a leverage of 1.
const LEAST_PIVOT: f64 = 1e-7;

/// Solved fits, without the size in their type, so that what follows is compiled once.
pub(super) struct Solved<'a, S: Simd> {
    pub simd: S,
    pub places: &'a [Place],
    pub moments: &'a [Moments],
    /// As in the factor and the solution.
    pub inverse: &'a [Vector<S>],
    pub mean: &'a [Vector<S>],
    pub slopes: &'a [Vector<S>],
    pub projection: &'a [Vector<S>],
    pub pull: Vector<S>,
    pub level_term: Vector<S>,
    pub level_value: Vector<S>,
    pub weight: Vector<S>,
    pub factor_doubt: Vector<S>,
    pub fitted_doubt: Vector<S>,
}

/// What a thread keeps from one vector of fits to the next.
#[derive(Default)]
pub(super) struct Scratch {
    /// Columns with the lanes of each row side by side.
    cells: Vec<f64>,
    usable: [Vec<bool>; MOST_LANES],
}

/// The robust figures of each lane, by column of the basis.
pub(super) struct Sandwiches<S: Simd> {
    meat: [[Vector<S>; MOST_RANK]; MOST_RANK],
    /// Of the estimate that each column of the basis brings in.
    errors: [Vector<S>; MOST_RANK],
    wald: Vector<S>,
    /// 1 where every figure keeps its digits.
    accurate: Vector<S>,
}

/// The lags of a fit with so many rows.
pub(super) fn lags(kind: Errors, rows: usize) -> usize {
    if let Errors::NeweyWest(lags) = kind { lags.unwrap_or_else(|| default_lags(rows)) } else { 0 }
}

#[inline(always)]
fn add_multiple<S: Simd>(simd: S, sum: &mut [S::f64s], factor: Vector<S>, values: &[S::f64s]) {
    let factor = factor.raw();
    for (sum, &value) in sum.iter_mut().zip(values) {
        *sum = simd.mul_add_e_f64s(factor, value, *sum);
    }
}

/// Both have a length that four divides.
#[inline(always)]
fn dot<S: Simd>(simd: S, left: &[S::f64s], right: &[S::f64s]) -> Vector<S> {
    let mut sums = [simd.splat_f64s(0.0); 4];
    for (left, right) in left.as_chunks::<4>().0.iter().zip(right.as_chunks::<4>().0) {
        for at in 0..4 {
            sums[at] = simd.mul_add_e_f64s(left[at], right[at], sums[at]);
        }
    }
    Vector::new(simd, simd.add_f64s(simd.add_f64s(sums[0], sums[1]), simd.add_f64s(sums[2], sums[3])))
}

impl<S: Simd> Solved<'_, S> {
    /// The entry of U that adds term `i` to the whitened term `j`.
    #[inline(always)]
    fn whitener(&self, i: usize, j: usize) -> Vector<S> {
        self.inverse[j * self.mean.len() + i]
    }

    /// 1 in the lanes that have a level.
    #[inline(always)]
    fn centred(&self) -> Vector<S> {
        self.pull.splat(1.0).only(self.pull.is_zero())
    }

    /// Right for the lanes that have so many `lags`. Their groups' rows must fit in one window of `reader`.
    #[inline(never)]
    pub fn sandwiches(
        &self,
        kind: Errors,
        lags: usize,
        reader: &mut Reader<'_>,
        scratch: &mut Scratch,
    ) -> Sandwiches<S> {
        let zero = self.pull.splat(0.0);
        let mut all =
            Sandwiches { meat: [[zero; MOST_RANK]; MOST_RANK], errors: [zero; MOST_RANK], wald: zero, accurate: zero };
        compiled_for(
            self.simd,
            #[inline(always)]
            || {
                let (mut columns, mut count) = ([0; MOST_RANK], 1);
                for term in 0..self.mean.len() {
                    columns[count] = 1 + term;
                    count += usize::from(self.whitener(term, term) != zero);
                }
                let least_slack = self.sum_meat(kind, lags, &columns[..count], reader, scratch, &mut all.meat);
                self.judge(&columns[..count], least_slack, &mut all);
                // An intercept is not tested, so it comes last in the meat's factor.
                columns[..count].rotate_left(usize::from(reader.batch.intercept));
                self.wald(&columns[..count], reader.batch.intercept, &mut all);
            },
        );
        all
    }

    /// Writes each lane's usable `values`, less their centre, and then zeros.
    #[inline(always)]
    fn pack(&self, values: [&[f64]; MOST_LANES], column: Option<usize>, usable: &[Vec<bool>], out: &mut [S::f64s]) {
        let (simd, centred) = (self.simd, self.centred());
        let centre = |lane: usize| column.map(|column| self.moments[lane].columns[column]).unwrap_or_default();
        let shift = Vector::from_fn(simd, |lane| centre(lane).shift) * centred;
        let offset = Vector::from_fn(simd, |lane| centre(lane).offset) * centred;
        let rows = values[0].len();
        if (0..S::F64_LANES).all(|lane| usable[lane].is_empty() && values[lane].len() == rows) {
            let (own, rest) = out.split_at_mut(rows);
            let mut cut = values;
            for values in &mut cut[..S::F64_LANES] {
                *values = &values[..rows];
            }
            for (row, out) in (0..rows).zip(own) {
                *out = (Vector::from_fn(simd, |lane| cut[lane][row]) - shift - offset).raw();
            }
            return rest.fill(simd.splat_f64s(0.0));
        }
        out.fill(simd.splat_f64s(0.0));
        let cells: &mut [f64] = bytemuck::cast_slice_mut(out);
        for lane in 0..S::F64_LANES {
            let (shift, offset, mut at) = (shift.get(lane), offset.get(lane), lane);
            for (row, value) in values[lane].iter().enumerate() {
                cells[at] = value - shift - offset;
                at += S::F64_LANES * usize::from(usable[lane].get(row) != Some(&false));
            }
            cells[at] = 0.0;
        }
    }

    /// Fills in the meat for these `columns` of the basis, and returns the least of one less a row's leverage.
    #[inline(always)]
    fn sum_meat(
        &self,
        kind: Errors,
        lags: usize,
        columns: &[usize],
        reader: &mut Reader<'_>,
        Scratch { cells, usable }: &mut Scratch,
        meat: &mut [[Vector<S>; MOST_RANK]; MOST_RANK],
    ) -> Vector<S> {
        let (simd, terms, one, batch) = (self.simd, self.mean.len(), self.pull.splat(1.0), reader.batch);
        let rows_of = |lane: usize| batch.rows_of(self.places[lane].group);
        let (mut all, mut longest) = (rows_of(0), 0);
        for lane in 0..S::F64_LANES {
            (all, longest) =
                (all.start.min(rows_of(lane).start)..all.end.max(rows_of(lane).end), longest.max(rows_of(lane).len()));
        }
        reader.load(all);
        for (lane, usable) in usable.iter_mut().enumerate().take(S::F64_LANES) {
            usable.clear();
            if self.moments[lane].counts.rows < rows_of(lane).len() {
                reader.usable(self.places[lane].target, rows_of(lane), usable);
            }
        }
        // Longer runs would hold every row, and all scores sum to zero.
        let span = lags.min(longest) + 1;
        let length = (longest + span).next_multiple_of(4);
        cells.resize((columns.len() + 3) * length * S::F64_LANES, 0.0);
        let (residuals, rest) = S::as_mut_simd_f64s(cells).0.split_at_mut(length);
        let (weights, rest) = rest.split_at_mut(length);
        let (spare, basis) = rest.split_at_mut(length);

        let mut values = [&[][..]; MOST_LANES];
        for (lane, own) in values.iter_mut().enumerate().take(S::F64_LANES) {
            *own = &reader.target(self.places[lane].target, rows_of(lane).start)[..rows_of(lane).len()];
        }
        self.pack(values, Some(terms), usable, residuals);
        for (&column, out) in columns.iter().zip(basis.chunks_exact_mut(length)).skip(1) {
            for (lane, own) in values.iter_mut().enumerate().take(S::F64_LANES) {
                *own = &reader.term(column - 1, rows_of(lane).start)[..rows_of(lane).len()];
            }
            self.pack(values, Some(column - 1), usable, out);
            add_multiple(simd, residuals, self.slopes[column - 1] * -1.0, out);
        }
        // Each term becomes its whitened column over that column's own scale, which goes into the meat.
        let mut scales = [self.centred() / self.weight.sqrt(); MOST_RANK];
        basis[..length].fill(simd.splat_f64s(1.0));
        for j in (1..columns.len()).rev() {
            let (earlier, own) = basis.split_at_mut(j * length);
            scales[j] = self.whitener(columns[j] - 1, columns[j] - 1);
            for i in 1..j {
                let share = (self.whitener(columns[i] - 1, columns[j] - 1) / scales[j]).only(!scales[j].is_zero());
                add_multiple(simd, &mut own[..length], share, &earlier[i * length..]);
            }
        }
        if batch.weights.is_some() {
            for (lane, own) in values.iter_mut().enumerate().take(S::F64_LANES) {
                *own = &reader.weights(rows_of(lane).start).unwrap_or_default()[..rows_of(lane).len()];
            }
            self.pack(values, None, usable, weights);
            for (residual, &weight) in residuals.iter_mut().zip(&*weights) {
                *residual = simd.mul_f64s(*residual, weight);
            }
        }

        let mut least_slack = one;
        if matches!(kind, Errors::Hc2 | Errors::Hc3) {
            for (row, residual) in residuals.iter_mut().enumerate() {
                let mut leverage = one.splat(0.0);
                for j in 0..columns.len() {
                    leverage += (Vector::new(simd, basis[j * length + row]) * scales[j]).squared();
                }
                let slack =
                    one - if batch.weights.is_some() { leverage * Vector::new(simd, weights[row]) } else { leverage };
                least_slack = Vector::select(slack.below(least_slack), slack, least_slack);
                let divisor = if kind == Errors::Hc2 { slack.sqrt() } else { slack };
                *residual = simd.div_f64s(*residual, divisor.raw());
            }
        }
        for column in basis.chunks_exact_mut(length) {
            if span == 1 {
                for (value, &residual) in column.iter_mut().zip(&*residuals) {
                    *value = simd.mul_f64s(*value, residual);
                }
                continue;
            }
            let mut sum = simd.splat_f64s(0.0);
            for row in 0..length {
                sum = simd.add_f64s(sum, simd.mul_f64s(column[row], residuals[row]));
                spare[row] = sum;
                column[row] = if row < span { sum } else { simd.sub_f64s(sum, spare[row - span]) };
            }
        }

        let rows = Vector::from_fn(simd, |lane| self.moments[lane].counts.rows as f64);
        let mut rank = one.splat(0.0);
        for scale in &scales[..columns.len()] {
            rank += one.only(!scale.is_zero());
        }
        let factor = if kind == Errors::Hc1 { rows / (rows - rank) } else { one.splat(1.0 / (lags as f64 + 1.0)) };
        for i in 0..columns.len() {
            for j in 0..=i {
                let sum = dot(simd, &basis[i * length..][..length], &basis[j * length..][..length]);
                // Without their scales, the squares may have lost digits to underflow.
                let is_sound =
                    one.splat(if i == j { TINY * TINY.sqrt() } else { 0.0 }).at_most(sum.abs()) | scales[i].is_zero();
                meat[columns[i]][columns[j]] =
                    Vector::select(is_sound, sum, one.splat(f64::NAN)) * scales[i] * scales[j] * factor;
                meat[columns[j]][columns[i]] = meat[columns[i]][columns[j]];
            }
        }
        least_slack
    }

    /// Finds the errors, and whether they keep their digits.
    #[inline(always)]
    fn judge(&self, columns: &[usize], least_slack: Vector<S>, all: &mut Sandwiches<S>) {
        let (zero, centred) = (self.pull.splat(0.0), self.centred());
        let (mut roots, mut scale) = ([zero; MOST_RANK], zero);
        for &i in columns {
            roots[i] = all.meat[i][i].sqrt();
            scale = Vector::select(scale.below(roots[i]), roots[i], scale);
        }
        let doubt = (self.fitted_doubt + self.factor_doubt * scale) / least_slack;
        let mut accurate = zero.below(least_slack);
        for (first, &estimate) in columns.iter().enumerate() {
            // The estimate as a combination of the basis.
            let mut influence = [zero; MOST_RANK];
            for &j in &columns[first..] {
                influence[j] = match (estimate, j) {
                    (0, 0) => centred / (self.weight.sqrt() * self.level_value),
                    (0, _) => {
                        let mut along = zero;
                        for i in 0..j {
                            along = along - self.whitener(i, j - 1) * self.mean[i];
                        }
                        along * centred / self.level_value
                    }
                    _ => self.whitener(estimate - 1, j - 1),
                };
            }
            let (mut variance, mut spread, mut most) = (zero, zero, zero);
            for (at, &i) in columns.iter().enumerate().skip(first) {
                let mut across = zero;
                for &j in &columns[first..at] {
                    across += all.meat[i][j] * influence[j];
                }
                variance += influence[i] * (across * 2.0 + all.meat[i][i] * influence[i]);
                (spread, most) = (spread + influence[i].squared(), most + influence[i].abs() * roots[i]);
            }
            all.errors[estimate] = variance.sqrt();
            let is_sound = zero.splat(f64::MIN_POSITIVE).at_most(variance)
                & most.squared().below(variance * MOST_CANCELLED)
                & (spread.sqrt() * doubt).at_most(all.errors[estimate] * TOLERANCE);
            accurate = accurate & (is_sound | influence[estimate].is_zero());
        }
        all.accurate = zero.splat(1.0).only(accurate);
    }

    /// Finds the F statistic that every coefficient but an `intercept` is zero, and declines the lanes whose meat is
    /// nearly singular.
    #[inline(always)]
    fn wald(&self, columns: &[usize], intercept: bool, all: &mut Sandwiches<S>) {
        let (zero, one) = (self.pull.splat(0.0), self.pull.splat(1.0));
        let (mut lower, mut whitened) = (all.meat, [zero; MOST_RANK]);
        let (mut total, mut count, mut trace) = (zero, zero, zero);
        for &i in columns {
            trace += all.meat[i][i];
        }
        for (at, &i) in columns.iter().enumerate() {
            let (is_present, mut rest) = match i {
                0 => {
                    let mean = Vector::from_fn(self.simd, |lane| self.moments[lane].columns[self.mean.len()].mean());
                    (self.pull.is_zero(), mean * self.weight.sqrt())
                }
                _ => (!self.whitener(i - 1, i - 1).is_zero(), self.projection[i - 1]),
            };
            // The diagonal ends as its reciprocal, or as zero for a column that a lane lacks.
            for (own, &j) in columns[..=at].iter().enumerate() {
                for &k in &columns[..own] {
                    lower[i][j] = lower[i][j] - lower[i][k] * lower[j][k];
                }
                if own < at {
                    lower[i][j] = lower[i][j] * lower[j][j];
                    rest = rest - lower[i][j] * whitened[j];
                }
            }
            all.accurate = all.accurate.only((trace * LEAST_PIVOT).below(lower[i][i]) | !is_present);
            if i > 0 || !intercept {
                lower[i][i] = (one / lower[i][i].sqrt()).only(is_present);
                whitened[i] = rest * lower[i][i];
                (total, count) = (total + whitened[i].squared(), count + one.only(is_present));
            }
        }
        all.wald = total / count;
    }

    /// Replaces one lane's classical errors, unless the new ones could have under 9 digits.
    #[inline(always)]
    pub fn write(&self, all: &Sandwiches<S>, lane: usize, outcome: Outcome, slot: &mut Slot<'_>) -> Option<Outcome> {
        if all.accurate.get(lane) == 0.0 {
            return None;
        }
        let first = slot.estimates.len() - self.mean.len();
        let place = |column: usize| match column.checked_sub(1) {
            None if first == 1 => Some(0),
            None => usize::try_from(self.level_term.get(lane) as i32).ok(),
            Some(term) => (self.whitener(term, term).get(lane) != 0.0).then_some(first + term),
        };
        for column in 0..=self.mean.len() {
            if let Some(place) = place(column) {
                slot.std_errors[place] = all.errors[column].get(lane);
            }
        }
        if !slot.covariance.is_empty() {
            let own: Vec<usize> = (0..=self.mean.len()).filter(|&column| place(column).is_some()).collect();
            let meat = DMatrix::from_fn(own.len(), own.len(), |i, j| all.meat[own[i]][own[j]].get(lane));
            slot.meat(Some(&meat), outcome.sigma());
        }
        Some(Outcome { wald: all.wald.get(lane), ..outcome })
    }
}
