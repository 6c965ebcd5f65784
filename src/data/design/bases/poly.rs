//! R's `poly`, by Stieltjes' recurrence.
//!
//! With u the distance from the origin in units of the range, q₀ = 1 and
//! qₖ₊₁ = ((u - aₖ) qₖ - bₖ qₖ₋₁) / bₖ₊₁ have a mean square of one, and the columns are q / √n. Each
//! division by b magnifies the rounding so far. Where an outlier makes that matter, all is done in
//! double-double. That takes a pass for each degree, so for a low one the sums of powers are tried first.
//!
//! The parameters are those of [`Head`], then aₖ and bₖ₊₁ for each degree, each as a high and a low part.

use super::{GroupValues, Out, zero_if_within};
use crate::{
    base::vectors::vectorised,
    data::formula::MAX_DEGREE,
    numeric::linalg::double_double::{DoubleDouble, Real},
};

/// The largest error growth that leaves 12 digits: growth × ε ≤ 1e-12, for f64 (ε ≈ 1e-16) and double-double (ε ≈
/// 1e-32).
const MAX_GROWTH: [f64; 2] = [1e4, 1e20];

/// Rows that go through the recurrence together, in registers.
const LANES: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Head {
    unit: f64,
    /// 1 / √n.
    factor: f64,
    /// The highest degree that the rows' distinct values can determine.
    degree: f64,
    /// A bound on the size of the next polynomial on the rows. Smaller values are taken as zero.
    tolerance: f64,
    /// 1 if the recurrence runs in double-double, and otherwise 0.
    precise: f64,
}

const HEAD: usize = size_of::<Head>() / 8;

/// The coefficients of the recurrence from one degree to the next.
#[derive(Clone, Copy)]
struct Step<T> {
    centre: T,
    /// The last step's norm, and the reciprocal of this one's.
    back: T,
    factor: T,
}

/// f64 or double-double, which is stored as a high and a low part.
trait Precision: Real + Send + Sync {
    fn pair(self) -> [f64; 2];

    fn of_pair(pair: &[f64]) -> Self {
        Self::from(pair[0]) + pair[1].into()
    }
}

impl Precision for f64 {
    fn pair(self) -> [f64; 2] {
        [self, 0.0]
    }
}

impl Precision for DoubleDouble {
    fn pair(self) -> [f64; 2] {
        [self.high, self.low]
    }
}

impl<T: Precision> Step<T> {
    #[inline(always)]
    fn next(self, u: T, this: T, last: T) -> T {
        ((u - self.centre) * this - self.back * last) * self.factor
    }
}

pub(super) fn learn(sample: &GroupValues<'_>, parameters: &mut [f64]) {
    let (head, steps) = parameters.split_at_mut(HEAD);
    let learnt = match steps.len() / 4 {
        ..=4 => learn_from_powers::<8>(sample, steps),
        5..=8 => learn_from_powers::<16>(sample, steps),
        _ => None,
    };
    let learnt = learnt
        .or_else(|| learn_in::<f64>(sample, steps, false))
        .or_else(|| learn_in::<DoubleDouble>(sample, steps, true));
    head.copy_from_slice(bytemuck::cast_slice(learnt.as_slice()));
}

/// Computes the parameters from the first `POWERS` central moments, unless cancellation would make them inaccurate.
fn learn_from_powers<const POWERS: usize>(sample: &GroupValues<'_>, parameters: &mut [f64]) -> Option<Head> {
    let (count, unit, degree) = (sample.extent.count as f64, sample.unit(), parameters.len() / 4);
    let mean = sample.extent.sum / count * unit;
    let join = |a: [f64; POWERS], b: [f64; POWERS]| std::array::from_fn(|at| a[at] + b[at]);
    let sums = sample.fold(&|values| power_sums::<POWERS>(values, unit, mean), &join).map(|sum| sum / count);
    let moment = |power: usize| power.checked_sub(1).map_or(1.0, |at| sums[at]);
    // The coefficients of the last two polynomials, whose highest is 1, and this one's mean square.
    let (mut last, mut this, mut square, mut back) = ([0.0; POWERS], [0.0; POWERS], 1.0, 0.0);
    this[0] = 1.0;
    for k in 0..degree {
        let along =
            |own: &[f64]| own.iter().zip(k + 1..).map(|(coefficient, power)| coefficient * moment(power)).sum::<f64>();
        let centre = along(&this[..=k]) / square + k.checked_sub(1).map_or(0.0, |below| this[below]);
        let next: [f64; POWERS] = std::array::from_fn(|at| {
            at.checked_sub(1).map_or(0.0, |below| this[below]) - centre * this[at] - back * last[at]
        });
        let own = along(&next[..=k + 1]);
        let parts = (k + 2) as f64 * (0..=k + 1).map(|at| next[at] * next[at] * moment(2 * at)).sum::<f64>();
        (last, this, square, back) = (this, next, own, own / square);
        let (norm, rounding) = (back.sqrt(), sample.rounding() * unit);
        if !(parts <= MAX_GROWTH[0] * square && square * MAX_GROWTH[0].powi(2) >= 1.0 && norm > rounding) {
            return None;
        }
        parameters[4 * k..][..4].copy_from_slice(&[mean + centre, 0.0, norm, 0.0]);
    }
    Some(Head { unit, factor: count.sqrt().recip(), degree: degree as f64, tolerance: 0.0, precise: 0.0 })
}

fn power_sums<const POWERS: usize>(values: &[f64], unit: f64, mean: f64) -> [f64; POWERS] {
    let (chunks, rest) = values.as_chunks::<4>();
    let last: [f64; 4] = std::array::from_fn(|lane| rest.get(lane).map_or(0.0, |value| value * unit - mean));
    vectorised(
        #[inline(always)]
        || {
            let mut sums = [[0.0; 4]; POWERS];
            add_powers(&mut sums, last);
            for chunk in chunks {
                add_powers(
                    &mut sums,
                    [chunk[0] * unit - mean, chunk[1] * unit - mean, chunk[2] * unit - mean, chunk[3] * unit - mean],
                );
            }
            // `black_box` stops the compiler from vectorising for the final reduction in place of the loop above.
            std::hint::black_box(sums).map(|[a, b, c, d]| (a + b) + (c + d))
        },
    )
}

#[inline(always)]
fn add_powers<const POWERS: usize>(sums: &mut [[f64; 4]; POWERS], u: [f64; 4]) {
    let mut power = u;
    for sum in sums {
        for lane in 0..4 {
            sum[lane] += power[lane];
            power[lane] *= u[lane];
        }
    }
}

/// Computes the parameters in the precision `T`. Returns `None` if that is f64 and double-double is needed.
fn learn_in<T: Precision>(sample: &GroupValues<'_>, parameters: &mut [f64], precise: bool) -> Option<Head> {
    let (count, unit, degree) = (sample.extent.count as f64, sample.unit(), parameters.len() / 4);
    let mut head = Head { unit, factor: count.sqrt().recip(), degree: 0.0, tolerance: 0.0, precise: precise.into() };
    let (zero, one) = (T::default(), T::from(1.0));
    let (mut steps, mut growth) = ([Step { centre: zero, back: zero, factor: one }; MAX_DEGREE + 1], 1.0);
    for k in 0..=degree {
        // The last of these steps has no factor yet.
        let [square, moment] =
            sample.fold(&|values| sums(values, unit, &steps[..k]), &|a: [T; 2], b| [a[0] + b[0], a[1] + b[1]]);
        steps[k].centre = moment / square;
        if k > 0 {
            let norm = (square / count.into()).sqrt();
            growth /= norm.to_f64();
            parameters[4 * k - 4..4 * k].copy_from_slice([steps[k - 1].centre.pair(), norm.pair()].as_flattened());
            if !(growth <= MAX_GROWTH[usize::from(precise)] && norm.to_f64() > sample.rounding() * unit / 2.0) {
                head.tolerance = 2.0 * (square.to_f64().sqrt() + sample.rounding() * unit);
                return precise.then_some(head);
            }
            (steps[k - 1].factor, steps[k].back, head.degree) = (one / norm, norm, k as f64);
        }
    }
    Some(head)
}

/// Σq² and Σuq², for the polynomial that `steps` lead to.
fn sums<T: Precision>(values: &[f64], unit: f64, steps: &[Step<T>]) -> [T; 2] {
    let (zero, (chunks, rest)) = (T::default(), values.as_chunks::<LANES>());
    let (mut padded, mut present) = ([0.0; LANES], [zero; LANES]);
    padded[..rest.len()].copy_from_slice(rest);
    present[..rest.len()].fill(1.0.into());
    vectorised(
        #[inline(always)]
        || {
            let (mut squares, mut moments) = ([zero; LANES], [zero; LANES]);
            for index in 0..values.len().div_ceil(LANES) {
                let (chunk, mut this) =
                    chunks.get(index).map_or((&padded, present), |chunk| (chunk, [1.0.into(); LANES]));
                let (mut u, mut last) = ([zero; LANES], [zero; LANES]);
                for lane in 0..LANES {
                    u[lane] = (chunk[lane] * unit).into();
                }
                for step in steps {
                    for lane in 0..LANES {
                        (this[lane], last[lane]) = (step.next(u[lane], this[lane], last[lane]), this[lane]);
                    }
                }
                for lane in 0..LANES {
                    let square = this[lane] * this[lane];
                    (squares[lane], moments[lane]) = (squares[lane] + square, moments[lane] + square * u[lane]);
                }
            }
            [squares, moments].map(|lanes| lanes.into_iter().fold(zero, |total, lane| total + lane))
        },
    )
}

pub(super) fn write(parameters: &[f64], values: &[f64], out: &mut Out<'_>, scratch: &mut Vec<f64>) {
    let (head, steps) = (bytemuck::cast_slice::<f64, Head>(&parameters[..HEAD])[0], &parameters[HEAD..]);
    if head.precise == 0.0 {
        write_in(head, steps, values, out, scratch)
    } else {
        write_in::<DoubleDouble>(head, steps, values, out, &mut Vec::new())
    }
}

fn write_in<T: Precision>(head: Head, parameters: &[f64], values: &[f64], out: &mut Out<'_>, scratch: &mut Vec<T>) {
    scratch.clear();
    scratch.resize(values.len(), head.factor.into());
    scratch.resize(2 * values.len(), T::default());
    let (mut this, mut last) = scratch.split_at_mut(values.len());
    let (mut back, degree) = (T::default(), head.degree as usize);
    for (k, parameters) in parameters.chunks_exact(4).enumerate().take(out.width()) {
        let (centre, norm, out) = (T::of_pair(parameters), T::of_pair(&parameters[2..]), out.column(k));
        if k > degree {
            out.fill(0.0);
            continue;
        }
        let step = Step { centre, back, factor: if k < degree { T::from(1.0) / norm } else { 1.0.into() } };
        vectorised(
            #[inline(always)]
            || {
                for (((out, value), this), last) in out.iter_mut().zip(values).zip(&*this).zip(&mut *last) {
                    *last = step.next((value * head.unit).into(), *this, *last);
                    *out = last.to_f64();
                }
            },
        );
        if k == degree {
            out.iter_mut().for_each(|value| *value = zero_if_within(*value, head.tolerance * head.factor));
        }
        (this, last, back) = (last, this, norm);
    }
}
