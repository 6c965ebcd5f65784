//! Arithmetic on columns: what stands inside `I(...)` and the transforms.

/// `C` is a column: first as the formula names it, then as the data numbers it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expression<C> {
    Column(C),
    Number(f64),
    Unary(Function, Box<Self>),
    Binary(Operator, Box<Self>, Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Negate,
    Log,
    Log1p,
    Log2,
    Log10,
    Exp,
    Sqrt,
    Abs,
}

impl Function {
    pub const NAMED: [(&str, Self); 7] = [
        ("log", Self::Log),
        ("log1p", Self::Log1p),
        ("log2", Self::Log2),
        ("log10", Self::Log10),
        ("exp", Self::Exp),
        ("sqrt", Self::Sqrt),
        ("abs", Self::Abs),
    ];

    fn apply(self, values: &mut [f64]) {
        match self {
            Self::Negate => map(values, |value| -value),
            Self::Log => map(values, f64::ln),
            Self::Log1p => map(values, f64::ln_1p),
            Self::Log2 => map(values, f64::log2),
            Self::Log10 => map(values, f64::log10),
            Self::Exp => map(values, f64::exp),
            Self::Sqrt => map(values, f64::sqrt),
            Self::Abs => map(values, f64::abs),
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
}

impl Operator {
    pub fn apply(self, left: &mut [f64], right: &[f64]) {
        match self {
            Self::Add => zip(left, right, |a, b| a + b),
            Self::Subtract => zip(left, right, |a, b| a - b),
            Self::Multiply => zip(left, right, |a, b| a * b),
            Self::Divide => zip(left, right, |a, b| a / b),
            Self::Power => zip(left, right, power),
        }
    }
}

fn power(base: f64, exponent: f64) -> f64 {
    if exponent == 2.0 {
        base * base
    } else if base.is_nan() || exponent.is_nan() {
        // `powf` makes 1 of NaN⁰ and 1^NaN, which would revive a missing value.
        f64::NAN
    } else {
        base.powf(exponent)
    }
}

fn map(values: &mut [f64], function: impl Fn(f64) -> f64) {
    values.iter_mut().for_each(|value| *value = function(*value));
}

fn zip(left: &mut [f64], right: &[f64], function: impl Fn(f64, f64) -> f64) {
    left.iter_mut().zip(right).for_each(|(left, &right)| *left = function(*left, right));
}

impl<C> Expression<C> {
    /// Writes the expression's values to `out`; `read` does the same for a column.
    pub fn evaluate(&self, out: &mut [f64], read: &impl Fn(&C, &mut [f64])) {
        match self {
            Self::Column(column) => read(column, out),
            Self::Number(number) => out.fill(*number),
            Self::Unary(function, argument) => {
                argument.evaluate(out, read);
                function.apply(out);
            }
            Self::Binary(operator, left, right) => {
                let mut other = vec![0.0; out.len()];
                left.evaluate(out, read);
                right.evaluate(&mut other, read);
                operator.apply(out, &other);
            }
        }
    }

    pub fn columns(&self) -> Vec<&C> {
        match self {
            Self::Column(column) => vec![column],
            Self::Number(_) => Vec::new(),
            Self::Unary(_, argument) => argument.columns(),
            Self::Binary(_, left, right) => [left.columns(), right.columns()].concat(),
        }
    }

    /// The same expression over other columns.
    pub fn try_map<D, E>(&self, map: &mut impl FnMut(&C) -> Result<D, E>) -> Result<Expression<D>, E> {
        Ok(match self {
            Self::Column(column) => Expression::Column(map(column)?),
            Self::Number(number) => Expression::Number(*number),
            Self::Unary(function, argument) => Expression::Unary(*function, argument.try_map(map)?.into()),
            Self::Binary(operator, left, right) => {
                Expression::Binary(*operator, left.try_map(map)?.into(), right.try_map(map)?.into())
            }
        })
    }
}
