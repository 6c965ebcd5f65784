//! White's and Newey and West's errors for several short fits at once, one in each SIMD lane.
//!
//! These are the sums of [`Sandwich`](crate::numeric::inference::sandwich::Sandwich), whose bookkeeping for one
//! fit would cost many times its few rows. A fit whose meat is nearly singular, or inaccurate, is left to that.

use nalgebra::DMatrix;
use pulp::Simd;

use super::LanePart;
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::Reader,
        estimators::ols::sandwich::WhitenedFit,
        fits::{Caution, Outcome, Slot},
        inference::{
            sandwich::{ar1::Ar1Correction, concentration::is_influential, default_lags},
            wald::{MIN_ACCURATE_PIVOT, WaldTest},
        },
        linalg::{accuracy::is_accurate_length, tolerances::TINY},
        moments::Moments,
        spec::Errors,
    },
};

/// With more terms or rows, a fit's own sums outweigh its bookkeeping.
pub(super) const MAX_TERMS: usize = 8;
pub(super) const MAX_ROWS: usize = 8192;

const MAX_RANK: usize = MAX_TERMS + 1;

/// The variance aᵀMa is off by about u·(Σ |aⱼ|·√Mⱼⱼ)². That square may be so many times the variance.
const MAX_CANCELLATION: f64 = 1e4;

/// A least-squares fit in each lane.
pub(super) struct LaneFits<'a, S: Simd> {
    pub simd: S,
    pub parts: &'a [LanePart],
    pub moments: &'a [Moments],
    pub fit: WhitenedFit<'a, Vector<S>>,
}

/// What a thread keeps from one vector of fits to the next.
#[derive(Default)]
pub(super) struct LaneScratch {
    /// Columns with the lanes of each row side by side.
    cells: Vec<f64>,
    /// Empty for a lane that uses all its rows.
    usable: [Vec<bool>; MAX_LANES],
}

/// The robust figures of each lane. Both arrays are indexed by the columns of the basis.
pub(super) struct LaneSandwiches<S: Simd> {
    meat: [[Vector<S>; MAX_RANK]; MAX_RANK],
    std_errors: [Vector<S>; MAX_RANK],
    wald: Vector<S>,
    /// Of AR(1) errors.
    freedom: Vector<S>,
    /// The highest of any row, except under AR(1) errors.
    leverage: Vector<S>,
    /// 1 where every figure has 9 digits.
    is_accurate: Vector<S>,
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

/// The largest value in each lane. None is negative, and four divides their number.
#[inline(always)]
fn largest<S: Simd>(simd: S, values: &[S::f64s]) -> Vector<S> {
    let mut maxima = [simd.splat_f64s(0.0); 4];
    for values in values.as_chunks::<4>().0 {
        for at in 0..4 {
            maxima[at] = simd.max_f64s(values[at], maxima[at]);
        }
    }
    Vector::new(simd, simd.max_f64s(simd.max_f64s(maxima[0], maxima[1]), simd.max_f64s(maxima[2], maxima[3])))
}

impl<S: Simd> LaneFits<'_, S> {
    /// Valid in the lanes that have so many `lags`. The rows of all their groups are loaded into `reader` at once.
    #[inline(never)]
    pub fn sandwiches(
        &self,
        kind: Errors,
        lags: usize,
        reader: &mut Reader<'_>,
        scratch: &mut LaneScratch,
    ) -> LaneSandwiches<S> {
        let (zero, terms) = (self.fit.target_mean.splat(0.0), self.fit.means.len());
        let mut out = LaneSandwiches {
            meat: [[zero; MAX_RANK]; MAX_RANK],
            std_errors: [zero; MAX_RANK],
            wald: zero,
            freedom: zero,
            leverage: zero,
            is_accurate: zero,
        };
        compiled_for(
            self.simd,
            #[inline(always)]
            || {
                // The columns that any lane has, and last the constant.
                let (mut columns, mut count) = ([0; MAX_RANK], 0);
                for column in 0..=terms {
                    columns[count] = column;
                    count += usize::from(column == terms || self.fit.scale(column) != zero);
                }
                let divisor = self.sum_meat(kind, lags, &columns[..count], reader, scratch, &mut out);
                self.find_errors(&columns[..count], divisor, &mut out);
            },
        );
        out
    }

    /// Writes the usable values of each lane's `source`, less the centre of the moments' `column`, and then zeros.
    #[inline(always)]
    fn pack<'v>(
        &self,
        source: impl Fn(usize) -> &'v [f64],
        column: Option<usize>,
        usable: &[Vec<bool>],
        out: &mut [S::f64s],
    ) {
        let (simd, is_centred, mut values) = (self.simd, self.fit.centring.is_centred(), [&[][..]; MAX_LANES]);
        let centre = |lane: usize| column.map(|column| self.moments[lane].columns[column]).unwrap_or_default();
        let shift = Vector::from_fn(simd, |lane| centre(lane).shift).only(is_centred);
        let offset = Vector::from_fn(simd, |lane| centre(lane).offset).only(is_centred);
        values[..S::F64_LANES].iter_mut().enumerate().for_each(|(lane, values)| *values = source(lane));
        let rows = values[0].len();
        if (0..S::F64_LANES).all(|lane| usable[lane].is_empty() && values[lane].len() == rows) {
            // Slicing to one length lets the compiler drop the checks of bounds.
            values[..S::F64_LANES].iter_mut().for_each(|values| *values = &values[..rows]);
            let (filled, padding) = out.split_at_mut(rows);
            for (row, out) in (0..rows).zip(filled) {
                *out = (Vector::from_fn(simd, |lane| values[lane][row]) - shift - offset).raw();
            }
            return padding.fill(simd.splat_f64s(0.0));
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

    /// Fills in the meat for these `columns` of the basis, and returns what divides the error of a sum of scores. Under
    /// HC2 and HC3 that is the least 1 − h.
    #[inline(always)]
    fn sum_meat(
        &self,
        kind: Errors,
        lags: usize,
        columns: &[usize],
        reader: &mut Reader<'_>,
        LaneScratch { cells, usable }: &mut LaneScratch,
        LaneSandwiches { meat, freedom, leverage: highest, .. }: &mut LaneSandwiches<S>,
    ) -> Vector<S> {
        let (simd, fit, batch) = (self.simd, &self.fit, reader.batch);
        let (one, terms) = (fit.target_mean.splat(1.0), &columns[..columns.len() - 1]);
        let rows_of: [_; MAX_LANES] = std::array::from_fn(|lane| batch.rows_of(self.parts[lane % S::F64_LANES].group));
        let (mut all_rows, mut longest) = (rows_of[0].clone(), 0);
        for rows in &rows_of[..S::F64_LANES] {
            (all_rows, longest) = (all_rows.start.min(rows.start)..all_rows.end.max(rows.end), longest.max(rows.len()));
        }
        reader.load(all_rows);
        for (lane, usable) in usable.iter_mut().enumerate().take(S::F64_LANES) {
            usable.clear();
            if self.moments[lane].counts.rows < rows_of[lane].len() {
                reader.usable(self.parts[lane].target, rows_of[lane].clone(), usable);
            }
        }
        // Longer runs would hold every row, and all scores sum to zero.
        let span = lags.min(longest) + 1;
        let length = (longest + span).next_multiple_of(4);
        cells.resize((columns.len() + 3) * length * S::F64_LANES, 0.0);
        let (residuals, rest) = S::as_mut_simd_f64s(cells).0.split_at_mut(length);
        let (weights, rest) = rest.split_at_mut(length);
        let (running_sums, basis) = rest.split_at_mut(length);

        let target = |lane: usize| &reader.target(self.parts[lane].target, rows_of[lane].start)[..rows_of[lane].len()];
        self.pack(target, Some(fit.means.len()), usable, residuals);
        for (&term, out) in terms.iter().zip(basis.chunks_exact_mut(length)) {
            self.pack(|lane| &reader.term(term, rows_of[lane].start)[..rows_of[lane].len()], Some(term), usable, out);
            add_multiple(simd, residuals, fit.slopes[term] * -1.0, out);
        }
        if batch.weights.is_some() {
            let source = |lane: usize| &reader.weights(rows_of[lane].start).unwrap_or_default()[..rows_of[lane].len()];
            self.pack(source, None, usable, weights);
            for (residual, &weight) in residuals.iter_mut().zip(&*weights) {
                let weight = Vector::new(simd, weight);
                *residual =
                    (Vector::new(simd, *residual) * if kind == Errors::Ar1 { weight.sqrt() } else { weight }).raw();
            }
        }
        let rows = Vector::from_fn(simd, |lane| self.moments[lane].counts.rows as f64);
        if kind == Errors::Ar1 {
            // The last of the residuals is padding, and so zero.
            running_sums[..length - 1].copy_from_slice(&residuals[1..]);
            running_sums[length - 1] = simd.splat_f64s(0.0);
            let sums = [dot(simd, residuals, residuals), dot(simd, residuals, running_sums)];
            let correction = Ar1Correction::new(sums[0], sums[1], rows, fit.rank);
            for &column in columns {
                meat[column][column] = correction.variance.only(!fit.scale(column).is_zero());
            }
            *freedom = correction.freedom;
            return one / correction.error_factor;
        }
        // Each column of the basis is formed without its scale, by which the meat is multiplied at the end.
        let mut scales = [fit.scale(fit.means.len()); MAX_RANK];
        basis[terms.len() * length..].fill(simd.splat_f64s(1.0));
        for j in (0..terms.len()).rev() {
            let (earlier, column) = basis.split_at_mut(j * length);
            scales[j] = fit.scale(terms[j]);
            for i in 0..j {
                let coefficient = (fit.root_column(terms[j])[terms[i]] / scales[j]).only(!scales[j].is_zero());
                add_multiple(simd, &mut column[..length], coefficient, &earlier[i * length..]);
            }
        }
        let leverages = &mut *running_sums;
        leverages.fill(scales[terms.len()].squared().raw());
        for (column, &scale) in basis.chunks_exact(length).zip(&scales[..terms.len()]) {
            for (leverage, &value) in leverages.iter_mut().zip(column) {
                let value = simd.mul_f64s(value, scale.raw());
                *leverage = simd.mul_add_e_f64s(value, value, *leverage);
            }
        }
        if batch.weights.is_some() {
            for (leverage, &weight) in leverages.iter_mut().zip(&*weights) {
                *leverage = simd.mul_f64s(*leverage, weight);
            }
        }
        *highest = largest(simd, leverages);
        if matches!(kind, Errors::Hc2 | Errors::Hc3) {
            for (residual, &leverage) in residuals.iter_mut().zip(&*leverages) {
                let rest = one - Vector::new(simd, leverage);
                *residual = simd.div_f64s(*residual, if kind == Errors::Hc2 { rest.sqrt() } else { rest }.raw());
            }
        }
        // The basis becomes the scores or, for Bartlett's weights, their sums over each run of `span` rows.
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
                running_sums[row] = sum;
                column[row] = if row < span { sum } else { simd.sub_f64s(sum, running_sums[row - span]) };
            }
        }

        let factor = if kind == Errors::Hc1 { rows / (rows - fit.rank) } else { one.splat(1.0 / (lags as f64 + 1.0)) };
        for i in 0..columns.len() {
            for j in 0..=i {
                let sum = dot(simd, &basis[i * length..][..length], &basis[j * length..][..length]);
                // Without their scales, the squares may have lost digits to underflow.
                let is_in_range =
                    one.splat(if i == j { TINY * TINY.sqrt() } else { 0.0 }).at_most(sum.abs()) | scales[i].is_zero();
                meat[columns[i]][columns[j]] =
                    Vector::select(is_in_range, sum, one.splat(f64::NAN)) * scales[i] * scales[j] * factor;
                meat[columns[j]][columns[i]] = meat[columns[i]][columns[j]];
            }
        }
        if matches!(kind, Errors::Hc2 | Errors::Hc3) { one - *highest } else { one }
    }

    /// Finds the standard errors and Wald's F from the meat, and whether they have 9 digits.
    #[inline(always)]
    fn find_errors(&self, columns: &[usize], divisor: Vector<S>, out: &mut LaneSandwiches<S>) {
        let (fit, count, meat) = (&self.fit, columns.len(), &out.meat);
        let (zero, one) = (fit.target_mean.splat(0.0), fit.target_mean.splat(1.0));
        let [mut roots, mut kept, mut coordinates, mut influence] = [[zero; MAX_RANK]; 4];
        let (mut scale, mut trace, mut covariance) = (zero, zero, [zero; MAX_RANK * MAX_RANK]);
        for (at, &i) in columns.iter().enumerate() {
            (roots[i], kept[at], coordinates[at]) =
                (meat[i][i].sqrt(), one.only(!fit.scale(i).is_zero()), fit.coordinate(i));
            (scale, trace) = (scale.max(roots[i]), trace + meat[i][i]);
            columns.iter().zip(&mut covariance[at * count..]).for_each(|(&j, entry)| *entry = meat[i][j]);
            covariance[at * (count + 1)] += one - kept[at];
        }
        // An intercept is not tested, which is why the constant comes last.
        let (tested, scratch) = (count - usize::from(fit.centring.intercept), &mut [zero; MAX_RANK * (MAX_RANK + 1)]);
        let test = WaldTest::in_place(
            &mut covariance[..count * count],
            &mut coordinates[..count],
            tested,
            |at| kept[at],
            scratch,
            one,
        );
        // A small pivot costs F digits, and may come from a row with a leverage of 1. The scalar route handles both.
        let mut is_accurate = zero.below(divisor) & (trace * MIN_ACCURATE_PIVOT).below(test.min_pivot);

        // The same bound as in `Variances::verify_std_errors`.
        let error = (fit.fitted_error + fit.bread_error * scale) / divisor;
        for (at, &estimate) in columns.iter().enumerate() {
            // A slope depends only on its own column and those of later terms.
            let moving = if at + 1 < count { &columns[at..count - 1] } else { columns };
            let (mut variance, mut unit_variance, mut magnitude) = (zero, zero, zero);
            for (earlier, &i) in moving.iter().enumerate() {
                influence[i] = fit.influence(i, estimate);
                let mut off_diagonal = zero;
                for &j in &moving[..earlier] {
                    off_diagonal += meat[i][j] * influence[j];
                }
                variance += influence[i] * (off_diagonal * 2.0 + meat[i][i] * influence[i]);
                (unit_variance, magnitude) =
                    (unit_variance + influence[i].squared(), magnitude + influence[i].abs() * roots[i]);
            }
            out.std_errors[estimate] = variance.sqrt();
            let has_digits = zero.splat(f64::MIN_POSITIVE).at_most(variance)
                & magnitude.squared().below(variance * MAX_CANCELLATION)
                & is_accurate_length(unit_variance.sqrt() * error, out.std_errors[estimate]);
            is_accurate = is_accurate & (has_digits | kept[at].is_zero());
        }
        (out.wald, out.is_accurate) = (test.statistic, one.only(is_accurate));
    }

    /// Replaces one lane's classical errors. `None` if the new ones could have under 9 digits.
    #[inline(always)]
    pub fn write(
        &self,
        found: &LaneSandwiches<S>,
        lane: usize,
        outcome: Outcome,
        slot: &mut Slot<'_>,
    ) -> Option<Outcome> {
        let outcome = outcome.verify_accuracy(found.is_accurate.get(lane) != 0.0, false)?;
        self.fit.columns(lane).for_each(|(column, index)| slot.std_errors[index] = found.std_errors[column].get(lane));
        slot.freedoms.fill(found.freedom.get(lane));
        if is_influential(found.leverage.get(lane), 1, [outcome.count, outcome.count, outcome.rank]) {
            *slot.caution = Caution::FewEffectiveUnits;
        }
        if !slot.covariance.is_empty() {
            let columns = Vec::from_iter(self.fit.columns(lane).map(|(column, _)| column));
            let meat =
                DMatrix::from_fn(columns.len(), columns.len(), |i, j| found.meat[columns[i]][columns[j]].get(lane));
            slot.meat(Some(&meat), outcome.sigma());
        }
        Some(Outcome { wald: found.wald.get(lane), ..outcome })
    }
}
