//! Least squares and penalties by the textbook formulas, in fixed point with 180 digits.

use std::ops::{Add, Div, Mul, Sub};

use num_bigint::BigInt;
use num_traits::{Float, Signed, ToPrimitive, Zero};

const BITS: i64 = 600;

#[derive(Clone, Default)]
struct Fixed(BigInt);

impl Fixed {
    /// `value` over 2^`exponent`.
    fn new(value: f64, exponent: i32) -> Self {
        let (mantissa, power, sign) = value.integer_decode();
        let (integer, shift) = (BigInt::from(mantissa) * sign, BITS + i64::from(power) - i64::from(exponent));
        Self(if shift >= 0 { integer << shift } else { integer >> -shift })
    }

    /// Times 2^`exponent`.
    fn float(&self, exponent: i32) -> f64 {
        libm::ldexp(self.0.to_f64().unwrap(), exponent - BITS as i32)
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, |$a:ident, $b:ident| $value:expr) => {
        impl $trait for &Fixed {
            type Output = Fixed;

            fn $method(self, other: Self) -> Fixed {
                let ($a, $b) = (&self.0, &other.0);
                Fixed($value)
            }
        }
    };
}
operator!(Add, add, |a, b| a + b);
operator!(Sub, sub, |a, b| a - b);
operator!(Mul, mul, |a, b| (a * b) >> BITS);
operator!(Div, div, |a, b| (a << BITS) / b);

fn sum(values: impl Iterator<Item = Fixed>) -> Fixed {
    Fixed(values.map(|value| value.0).sum())
}

fn dot(left: &[Fixed], right: &[Fixed]) -> Fixed {
    sum(left.iter().zip(right).map(|(left, right)| left * right))
}

fn whole(count: usize) -> Fixed {
    Fixed::new(count as f64, 0)
}

/// A column over the power of two that brings it near 1, and that power.
fn scaled(values: &[f64]) -> (Vec<Fixed>, i32) {
    let exponent = libm::frexp(values.iter().fold(0.0, |largest, value| value.abs().max(largest))).1;
    (values.iter().map(|&value| Fixed::new(value, exponent)).collect(), exponent)
}

/// Gauss-Jordan on a definite matrix beside the identity.
fn invert(mut rows: Vec<Vec<Fixed>>) -> Vec<Vec<Fixed>> {
    let k = rows.len();
    rows.iter_mut().enumerate().for_each(|(i, row)| row.extend((0..k).map(|j| whole(usize::from(i == j)))));
    for pivot in 0..k {
        let own: Vec<Fixed> = rows[pivot].iter().map(|value| value / &rows[pivot][pivot]).collect();
        rows.iter_mut()
            .for_each(|row| *row = row.iter().zip(&own).map(|(value, own)| value - &(&row[pivot] * own)).collect());
        rows[pivot] = own;
    }
    rows.into_iter().map(|mut row| row.split_off(k)).collect()
}

pub enum Errors<'a> {
    Classical,
    White(u8),
    /// Each clustering's code for each row.
    Clustered(&'a [Vec<f64>]),
    NeweyWest(usize),
}

pub struct Exact {
    pub estimates: Vec<f64>,
    pub std_errors: Vec<f64>,
}

/// `design` has full rank, and holds any column of ones itself.
pub fn fit(design: &[Vec<f64>], target: &[f64], weights: Option<&[f64]>, errors: &Errors<'_>) -> Exact {
    let ((columns, exponents), (target, target_exponent)): ((Vec<_>, Vec<_>), _) =
        (design.iter().map(|column| scaled(column)).unzip(), scaled(target));
    let (n, k) = (target.len(), columns.len());
    let weights = weights.map_or(vec![whole(1); n], |weights| scaled(weights).0);
    let weigh =
        |column: &[Fixed]| column.iter().zip(&weights).map(|(value, weight)| value * weight).collect::<Vec<_>>();
    let weighted: Vec<Vec<Fixed>> = columns.iter().map(|column| weigh(column)).collect();

    let inverse = invert((0..k).map(|i| (0..k).map(|j| dot(&weighted[i], &columns[j])).collect()).collect());
    let cross: Vec<Fixed> = weighted.iter().map(|column| dot(column, &target)).collect();
    let estimates: Vec<Fixed> = inverse.iter().map(|row| dot(row, &cross)).collect();
    let across =
        |columns: &[Vec<Fixed>], row: usize| columns.iter().map(|column| column[row].clone()).collect::<Vec<_>>();
    let residuals: Vec<Fixed> = (0..n).map(|row| &target[row] - &dot(&across(&columns, row), &estimates)).collect();

    let variance = |j: usize| {
        let scores =
            || (0..n).map(|row| &dot(&inverse[j], &across(&weighted, row)) * &residuals[row]).collect::<Vec<_>>();
        let slack = |row: usize| {
            &whole(1)
                - &dot(
                    &across(&columns, row),
                    &inverse.iter().map(|line| dot(line, &across(&weighted, row))).collect::<Vec<_>>(),
                )
        };
        match *errors {
            Errors::Classical => &(&dot(&weigh(&residuals), &residuals) * &inverse[j][j]) / &whole(n - k),
            Errors::White(kind @ (0 | 1)) => {
                &(&dot(&scores(), &scores()) * &whole(n)) / &whole(n - k * usize::from(kind))
            }
            Errors::White(kind) => sum(scores()
                .iter()
                .enumerate()
                .map(|(row, score)| (1..kind).fold(score * score, |square, _| &square / &slack(row)))),
            Errors::NeweyWest(lags) => {
                let scores = scores();
                let lagged = |lag: usize| {
                    &(&dot(&scores, &scores[lag..]) * &whole((lags + 1 - lag) * (1 + usize::from(lag > 0))))
                        / &whole(lags + 1)
                };
                sum((0..=lags.min(n)).map(lagged))
            }
            Errors::Clustered(codes) => {
                let one_way = |codes: &[Vec<f64>]| {
                    let mut sums = std::collections::HashMap::<Vec<u64>, Fixed>::new();
                    for (row, score) in scores().into_iter().enumerate() {
                        sums.entry(codes.iter().map(|codes| codes[row].to_bits()).collect()).or_default().0 += score.0;
                    }
                    &(&sum(sums.values().map(|sum| sum * sum)) * &whole(sums.len() * (n - 1)))
                        / &whole((sums.len() - 1) * (n - k))
                };
                if codes.len() == 1 {
                    one_way(codes)
                } else {
                    &(&one_way(&codes[..1]) + &one_way(&codes[1..])) - &one_way(codes)
                }
            }
        }
    };
    let std_error = |j: usize| match variance(j) {
        variance if variance.0.is_zero() => 0.0,
        variance => libm::ldexp(variance.float(0).sqrt(), target_exponent - exponents[j]),
    };
    Exact {
        estimates: (0..k).map(|j| estimates[j].float(target_exponent - exponents[j])).collect(),
        std_errors: (0..k).map(std_error).collect(),
    }
}

impl Exact {
    /// The worst relative error, as the promise measures it. Infinite if only one side is missing a figure.
    pub fn error(&self, estimates: &[f64], std_errors: &[f64]) -> f64 {
        let relative = |got: f64, wanted: f64, scale: f64| match (got.is_nan(), wanted.is_nan()) {
            (false, false) => (got - wanted).abs() / scale,
            (got, wanted) => {
                if got == wanted {
                    0.0
                } else {
                    f64::INFINITY
                }
            }
        };
        let of_term = |j: usize| {
            let (estimate, std_error) = (self.estimates[j], self.std_errors[j]);
            relative(estimates[j], estimate, estimate.abs().max(std_error)).max(relative(
                std_errors[j],
                std_error,
                std_error,
            ))
        };
        (0..estimates.len()).map(of_term).fold(0.0, f64::max)
    }
}

/// ½·Σ w·r² + l1·Σ |b| + ½·l2·Σ b², as the docs define each penalty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Objective {
    pub l1: f64,
    pub l2: f64,
    /// Whether both are multiplied by the sum of the weights.
    pub per_weight: bool,
    pub standardize: bool,
    pub non_negative: bool,
    pub intercept: bool,
}

impl Objective {
    /// The worst relative error of some estimates and their residual length; infinite unless their
    /// zeros and signs are the optimum's.
    pub fn error(
        &self,
        terms: &[Vec<f64>],
        target: &[f64],
        weights: Option<&[f64]>,
        estimates: &[f64],
        residual: f64,
    ) -> f64 {
        let (n, first, (y, y_exponent)) = (target.len(), usize::from(self.intercept), scaled(target));
        let (w, w_exponent) = weights.map_or((vec![whole(1); n], 0), scaled);
        let ones = self.intercept.then(|| (vec![whole(1); n], 0));
        let (columns, exponents): (Vec<_>, Vec<_>) = ones.into_iter().chain(terms.iter().map(|x| scaled(x))).unzip();
        let product = |a: &[Fixed], b: &[Fixed]| sum((0..n).map(|row| &(&w[row] * &a[row]) * &b[row]));
        let total = sum(w.iter().cloned());
        let centred_square = |column: &[Fixed]| {
            let sum = dot(&w, column);
            &product(column, column) - &(&(&sum * &sum) / &total)
        };
        let strengths = |j: usize| {
            let variance = &centred_square(&columns[j]) / &total;
            let (variance, own) = match self.standardize && variance.float(0) > 1e-60 {
                true => (variance, 0),
                false => (whole(1), exponents[j]),
            };
            let (scale, shared) = if self.per_weight { (total.clone(), 0) } else { (whole(1), w_exponent) };
            let (deviation, scale) = (Fixed((&variance.0 << BITS).sqrt()), &scale * &whole(usize::from(j >= first)));
            let (l1, l2) = (Fixed::new(self.l1, shared + own + y_exponent), Fixed::new(self.l2, shared + 2 * own));
            (&(&l1 * &scale) * &deviation, &(&l2 * &scale) * &variance)
        };
        let (l1, l2): (Vec<_>, Vec<_>) = (0..columns.len()).map(strengths).unzip();

        let is_signed = |j: usize| j >= first && (self.non_negative || self.l1 > 0.0);
        let active: Vec<usize> = (0..columns.len()).filter(|&j| !is_signed(j) || estimates[j] != 0.0).collect();
        let entry = |i: usize, j: usize| &product(&columns[i], &columns[j]) + &(&l2[i] * &whole(usize::from(i == j)));
        let inverse = invert(active.iter().map(|&i| active.iter().map(|&j| entry(i, j)).collect()).collect());
        let right = |&j: &usize| &product(&columns[j], &y) - &(&l1[j] * &Fixed::new(estimates[j].signum(), 0));
        let right: Vec<Fixed> = active.iter().map(right).collect();
        let solution: Vec<Fixed> = inverse.iter().map(|row| dot(row, &right)).collect();
        let fitted = |row: usize| sum(active.iter().zip(&solution).map(|(&j, b)| b * &columns[j][row]));
        let residuals: Vec<Fixed> = (0..n).map(|row| &y[row] - &fitted(row)).collect();

        // Under a penalty beyond 1e150 times a term's scale, fixed point has no digits left of its slope.
        let is_judged = |j: usize| l2[j].float(0) < 1e150;
        // A pull that meets the penalty to its last bit is a tie between optima.
        let is_pulled = |j: usize| {
            let pull = product(&columns[j], &residuals).0;
            let excess = Fixed(if self.non_negative { pull } else { pull.abs() } - &l1[j].0).float(0);
            is_judged(j) && excess > 1e-150 + 1e-16 * l1[j].float(0)
        };
        let is_outside = |j: usize| self.non_negative && estimates[j] < 0.0;
        if (first..columns.len()).any(|j| is_outside(j) || (!active.contains(&j) && is_pulled(j))) {
            return f64::INFINITY;
        }
        let rss = product(&residuals, &residuals);
        let level_error = libm::ldexp((&rss / &(&total * &whole(n))).float(0).sqrt(), y_exponent);
        let of_term = |(&j, exact): (&usize, &Fixed)| {
            let exact = exact.float(y_exponent - exponents[j]);
            // 9 digits of this are a hundredth of what the target's rounding could do to a lone term.
            let square = if self.intercept { centred_square(&columns[j]) } else { product(&columns[j], &columns[j]) };
            let reach = (&product(&y, &y) * &square).float(0).sqrt() / (&square + &l2[j]).float(0);
            let least = libm::ldexp(1e-9 * reach, y_exponent - exponents[j]);
            (estimates[j] - exact).abs() / exact.abs().max(if j < first { level_error } else { least })
        };
        let length = |square: &Fixed| libm::ldexp(square.float(w_exponent).sqrt(), y_exponent);
        let of_residual = (residual - length(&rss)).abs() / length(&rss).max(1e-9 * length(&product(&y, &y)));
        let judged = active.iter().zip(&solution).filter(|&(&j, _)| is_judged(j));
        let errors = judged.map(of_term).chain(residual.is_normal().then_some(of_residual));
        errors.fold(0.0, |worst, error| if error.is_nan() { f64::INFINITY } else { error.max(worst) })
    }
}
