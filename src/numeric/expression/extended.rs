//! The back end for double-double numbers. Its functions are good to about 25 digits, and share no code with those of
//! the vectors.

use std::f64::consts::{FRAC_PI_2, LN_2};

use super::{Instruction, Primitive, Program};
use crate::{
    base::vectors::vectorised,
    numeric::linalg::double_double::{DoubleDouble, Real},
};

const ONE: DoubleDouble = DoubleDouble { high: 1.0, low: 0.0 };
const LOG_TWO: DoubleDouble = DoubleDouble { high: LN_2, low: 2.319_046_813_846_299_6e-17 };
const HALF_PI: DoubleDouble = DoubleDouble { high: FRAC_PI_2, low: 6.123_233_995_736_766e-17 };

impl Program {
    /// Like [`Self::evaluate`], in double-double.
    pub fn evaluate_extended(&self, parameters: &[DoubleDouble], inputs: &[&[f64]], rows: usize) -> Vec<DoubleDouble> {
        // Register r has its rows from `r * rows` on.
        let mut values = vec![DoubleDouble::default(); self.registers * rows];
        let constants = parameters[..self.parameters].iter().copied().chain(self.numbers.iter().map(|&n| n.into()));
        values.chunks_exact_mut(rows).zip(constants).for_each(|(register, value)| register.fill(value));
        for (register, input) in values.chunks_exact_mut(rows).skip(self.inputs.start).zip(inputs) {
            register.iter_mut().zip(*input).for_each(|(out, &value)| *out = value.into());
        }
        vectorised(
            #[inline(always)]
            || {
                for (instructions, count) in [(&self.once, 1), (&self.each_row, rows)] {
                    for &Instruction { primitive, result, operands: [a, b, c] } in instructions {
                        for row in 0..count {
                            let operands = [values[a * rows + row], values[b * rows + row], values[c * rows + row]];
                            values[result * rows + row] = apply(primitive, operands);
                        }
                        let first = values[result * rows];
                        values[result * rows..][count..rows].fill(first);
                    }
                }
            },
        );
        self.outputs.iter().flat_map(|output| &values[output * rows..][..rows]).copied().collect()
    }
}

#[inline(always)]
fn apply(primitive: Primitive, [a, b, c]: [DoubleDouble; 3]) -> DoubleDouble {
    // The low part of an infinite value is NaN, so such values take their f64 result.
    let or = |exact: DoubleDouble, plain: f64| {
        if (exact.high + exact.low).is_finite() { DoubleDouble::sum(exact.high, exact.low) } else { plain.into() }
    };
    match primitive {
        Primitive::Times if a.high == 0.0 || b.high == 0.0 => 0.0.into(),
        Primitive::Select if a.high.is_nan() => a,
        Primitive::Select => [b, c][usize::from(a.high == 0.0)],
        Primitive::Add => or(a + b, a.high + b.high),
        Primitive::Subtract => or(a - b, a.high - b.high),
        Primitive::Multiply | Primitive::Times => or(a * b, a.high * b.high),
        Primitive::Divide => or(a / b, a.high / b.high),
        Primitive::Finite => f64::from(a.high.is_finite()).into(),
        Primitive::Negate => -a,
        Primitive::Abs => [a, -a][usize::from(a.high < 0.0)],
        _ if a.high.is_nan() || b.high.is_nan() => f64::NAN.into(),
        Primitive::Below => f64::from((a.high, a.low) < (b.high, b.low)).into(),
        Primitive::Equal => f64::from(a == b).into(),
        Primitive::Power => match a.high.powf(b.high) {
            plain if !plain.is_normal() || a.high == 0.0 || !(a.high * b.high).is_finite() => plain.into(),
            plain => exp(b * log(if a.high < 0.0 { -a } else { a })) * plain.signum().into(),
        },
        Primitive::Sqrt => or(a.sqrt(), a.high.sqrt()),
        Primitive::Exp => exp(a),
        Primitive::Log => log(a),
        Primitive::Log1p if a.high.abs() < 1e-9 => a - a * a * (0.5 - a.high / 3.0).into(),
        Primitive::Log1p => log(or(a + ONE, a.high)),
        Primitive::Sin => sine(a),
        Primitive::Cos => sine(a + HALF_PI),
        Primitive::Atan => {
            // One step of Newton's method doubles the digits.
            let angle = DoubleDouble::from(a.high.atan());
            let (sin, cos) = (sine(angle), sine(angle + HALF_PI));
            or(angle + (a * cos - sin) / (cos + a * sin), angle.high)
        }
        Primitive::Tanh if a.high.abs() < 1e-6 => a - a * a * a / 3.0.into(),
        Primitive::Tanh => or(ONE - (ONE + ONE) / (exp(a + a) + ONE), a.high.signum()),
        Primitive::Plogis => or(ONE / (ONE + exp(-a)), f64::from(a.high > 0.0)),
        Primitive::Pnorm => or(normal_probability(a), f64::from(a.high > 0.0)),
    }
}

/// With x = k·ln 2 + 64·r, exp x = 2ᵏ·(exp r)⁶⁴. The series of exp r − 1 needs double-double only up to r³.
#[inline(always)]
fn exp(x: DoubleDouble) -> DoubleDouble {
    if x.high.is_nan() || x.high.abs() > 700.0 {
        return x.high.exp().into();
    }
    let whole = (x.high / LN_2).round_ties_even();
    let r = (x - LOG_TWO * whole.into()) * (1.0 / 64.0).into();
    let tail = [9.0, 8.0, 7.0, 6.0, 5.0].iter().fold(1.0, |sum, order| 1.0 + sum * r.high * (1.0 / order));
    let sixth = DoubleDouble { high: 1.0 / 6.0, low: 9.251_858_538_542_97e-18 };
    let mut excess = r + r * r * (r * (sixth + (r.high * tail / 24.0).into()) + 0.5.into());
    for _ in 0..6 {
        excess = excess * (excess + 2.0.into());
    }
    (excess + ONE) * f64::from_bits(((whole as i64 + 1023) as u64) << 52).into()
}

#[inline(always)]
fn log(x: DoubleDouble) -> DoubleDouble {
    match x.high.ln() {
        plain if plain.abs() < 700.0 => x * exp((-plain).into()) - ONE + plain.into(),
        plain => plain.into(),
    }
}

fn sine(x: DoubleDouble) -> DoubleDouble {
    let half_turns = (x.high / (2.0 * FRAC_PI_2)).round();
    let r = x - HALF_PI * (2.0 * half_turns).into();
    let series = (1..=15).rev().fold(ONE, |sum, n| ONE - sum * r * r / f64::from(2 * n * (2 * n + 1)).into());
    if half_turns % 2.0 == 0.0 { r * series } else { -r * series }
}

/// By the series of Marsaglia (2004) near zero, and Laplace's continued fraction in the tails.
fn normal_probability(x: DoubleDouble) -> DoubleDouble {
    let density = exp(x * x * (-0.5).into()) / (HALF_PI * 4.0.into()).sqrt();
    if x.high.abs() < 4.0 {
        let series = (1..70).rev().fold(ONE, |sum, n| ONE + sum * x * x / f64::from(2 * n + 1).into());
        return density * x * series + 0.5.into();
    }
    let size = if x.high < 0.0 { -x } else { x };
    let tail = density / (1..90).rev().fold(size, |rest, n| size + DoubleDouble::from(f64::from(n)) / rest);
    if x.high < 0.0 { tail } else { ONE - tail }
}
