//! The functions and operators of a formula, and their values on columns. NaN in gives NaN out.

use crate::base::distributions::normal_below;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Negate,
    Not,
    /// Makes a plain number of a truth value.
    Number,
    Log,
    Log1p,
    Log2,
    Log10,
    Exp,
    Sqrt,
    Abs,
    Sin,
    Cos,
    Tan,
    Atan,
    Tanh,
    Pnorm,
    Plogis,
}

impl Function {
    pub const NAMED: [(&str, Self); 15] = [
        ("log", Self::Log),
        ("log1p", Self::Log1p),
        ("log2", Self::Log2),
        ("log10", Self::Log10),
        ("exp", Self::Exp),
        ("sqrt", Self::Sqrt),
        ("abs", Self::Abs),
        ("sin", Self::Sin),
        ("cos", Self::Cos),
        ("tan", Self::Tan),
        ("atan", Self::Atan),
        ("tanh", Self::Tanh),
        ("pnorm", Self::Pnorm),
        ("plogis", Self::Plogis),
        ("as.numeric", Self::Number),
    ];

    pub fn apply(self, values: &mut [f64]) {
        match self {
            Self::Negate => map(values, |value| -value),
            Self::Not => map(values, |value| if value.is_nan() { value } else { (value == 0.0).into() }),
            Self::Number => {}
            Self::Log => map(values, f64::ln),
            Self::Log1p => map(values, f64::ln_1p),
            Self::Log2 => map(values, f64::log2),
            Self::Log10 => map(values, f64::log10),
            Self::Exp => map(values, f64::exp),
            Self::Sqrt => map(values, f64::sqrt),
            Self::Abs => map(values, f64::abs),
            Self::Sin => map(values, f64::sin),
            Self::Cos => map(values, f64::cos),
            Self::Tan => map(values, f64::tan),
            Self::Atan => map(values, f64::atan),
            Self::Tanh => map(values, f64::tanh),
            Self::Pnorm => map(values, normal_below),
            Self::Plogis => map(values, |value| 1.0 / (1.0 + (-value).exp())),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Least,
    Greatest,
    Below,
    AtMost,
    Above,
    AtLeast,
    Equal,
    Unequal,
    And,
    Or,
    /// For `cbind(successes, failures)`: the proportion of successes, which is -1 if either is negative. The next gives
    /// the trials.
    Proportion,
    Trials,
}

impl Operator {
    pub fn compares(self) -> bool {
        matches!(self, Self::Below | Self::AtMost | Self::Above | Self::AtLeast | Self::Equal | Self::Unequal)
    }

    pub fn apply(self, left: &mut [f64], right: &[f64]) {
        match self {
            Self::Add => zip(left, right, |a, b| a + b),
            Self::Subtract => zip(left, right, |a, b| a - b),
            Self::Multiply => zip(left, right, |a, b| a * b),
            Self::Divide => zip(left, right, |a, b| a / b),
            Self::Power => zip_present(left, right, |a, b| if b == 2.0 { a * a } else { a.powf(b) }),
            Self::Least => zip_present(left, right, f64::min),
            Self::Greatest => zip_present(left, right, f64::max),
            Self::Below => zip_present(left, right, |a, b| a < b),
            Self::AtMost => zip_present(left, right, |a, b| a <= b),
            Self::Above => zip_present(left, right, |a, b| a > b),
            Self::AtLeast => zip_present(left, right, |a, b| a >= b),
            Self::Equal => zip_present(left, right, |a, b| a == b),
            Self::Unequal => zip_present(left, right, |a, b| a != b),
            Self::And => zip_present(left, right, |a, b| a != 0.0 && b != 0.0),
            Self::Or => zip_present(left, right, |a, b| a != 0.0 || b != 0.0),
            Self::Proportion => zip(left, right, |a, b| if a.min(b) < 0.0 { 0.0 * (a + b) - 1.0 } else { a / (a + b) }),
            Self::Trials => zip(left, right, |a, b| a.abs() + b.abs()),
        }
    }
}

fn map(values: &mut [f64], function: impl Fn(f64) -> f64) {
    values.iter_mut().for_each(|value| *value = function(*value));
}

fn zip(left: &mut [f64], right: &[f64], function: impl Fn(f64, f64) -> f64) {
    left.iter_mut().zip(right).for_each(|(left, &right)| *left = function(*left, right));
}

/// Applies a function but keeps NaN as NaN, which `powf` would not do for NaN⁰.
fn zip_present<T: Into<f64>>(left: &mut [f64], right: &[f64], function: impl Fn(f64, f64) -> T) {
    zip(left, right, |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { function(a, b).into() });
}
