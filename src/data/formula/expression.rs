//! Arithmetic on columns: what stands inside `I(...)` and the transforms.

/// `C` is a column: first as the formula names it, then as the data numbers it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expression<C> {
    Column(C),
    /// One of the matrices, and one of its variables.
    Matrix(usize, usize),
    Number(f64),
    Unary(Function, Box<Self>),
    Binary(Operator, Box<Self>, Box<Self>),
    /// Whether a column, read as labels, has this one.
    Is(C, String),
    /// The value in an earlier row of the group.
    Lag(Lag, Box<Self>),
    /// A basis expansion, the offset of its parameters among those of a group, and its argument.
    Basis(Expansion, usize, Box<Self>),
}

/// How much earlier a row is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lag {
    /// Whole numbers or periods.
    Steps(u32),
    Seconds(f64),
    Rows(u32),
}

/// A transform that has several columns, or depends on all of a group's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expansion {
    Scale {
        centre: bool,
        scale: bool,
    },
    /// Orthogonal polynomials up to this degree.
    Poly(usize),
    /// Plain powers up to this one.
    Powers(usize),
    /// Natural cubic splines with so many columns.
    Spline(usize),
}

impl Expansion {
    /// The number of its columns, if they are numbered.
    pub fn columns(self) -> Option<usize> {
        match self {
            Self::Scale { .. } => None,
            Self::Poly(columns) | Self::Powers(columns) | Self::Spline(columns) => Some(columns),
        }
    }

    /// The number of parameters that it estimates from a group. Saved models depend on their order and meaning.
    pub fn parameters(self) -> usize {
        match self {
            Self::Scale { .. } => 4,
            Self::Poly(degree) => 6 + 4 * degree,
            Self::Powers(_) => 0,
            Self::Spline(columns) => 2 + columns,
        }
    }
}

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
}

impl Function {
    pub const NAMED: [(&str, Self); 10] = [
        ("log", Self::Log),
        ("log1p", Self::Log1p),
        ("log2", Self::Log2),
        ("log10", Self::Log10),
        ("exp", Self::Exp),
        ("sqrt", Self::Sqrt),
        ("abs", Self::Abs),
        ("sin", Self::Sin),
        ("cos", Self::Cos),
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

impl<C> Expression<C> {
    pub fn unary(self, function: Function) -> Self {
        Self::Unary(function, self.into())
    }

    pub fn binary(self, operator: Operator, right: Self) -> Self {
        Self::Binary(operator, self.into(), right.into())
    }

    /// All its subexpressions in post-order, ending with itself.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        // Most are plain columns, and then nothing is allocated.
        let mut inner = Vec::new();
        self.list_inner(&mut inner);
        inner.into_iter().chain([self])
    }

    fn list_inner<'a>(&'a self, list: &mut Vec<&'a Self>) {
        let sides = match self {
            Self::Column(_) | Self::Matrix(..) | Self::Number(_) | Self::Is(..) => return,
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => [Some(inner), None],
            Self::Binary(_, left, right) => [Some(left), Some(right)],
        };
        for side in sides.into_iter().flatten() {
            side.list_inner(list);
            list.push(side);
        }
    }

    /// The height of the expression tree.
    pub fn height(&self) -> usize {
        1 + match self {
            Self::Column(_) | Self::Matrix(..) | Self::Number(_) | Self::Is(..) => 0,
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => inner.height(),
            Self::Binary(_, left, right) => left.height().max(right.height()),
        }
    }

    /// Changes each of [`Self::parts`] in turn.
    pub fn rewrite(&mut self, change: &mut impl FnMut(&mut Self)) {
        match self {
            Self::Column(_) | Self::Matrix(..) | Self::Number(_) | Self::Is(..) => {}
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => inner.rewrite(change),
            Self::Binary(_, left, right) => [left, right].into_iter().for_each(|side| side.rewrite(change)),
        }
        change(self);
    }

    pub fn columns(&self) -> Vec<&C> {
        let columns = self.parts().filter_map(|part| match part {
            Self::Column(column) | Self::Is(column, _) => Some(column),
            _ => None,
        });
        columns.collect()
    }

    /// The matrix and the variable, if it reads one.
    pub fn matrix(&self) -> Option<(usize, usize)> {
        match self {
            Self::Matrix(matrix, variable) => Some((*matrix, *variable)),
            Self::Column(_) | Self::Number(_) | Self::Is(..) => None,
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => inner.matrix(),
            Self::Binary(_, left, right) => left.matrix().or_else(|| right.matrix()),
        }
    }

    /// The column whose values it has unchanged, though perhaps from earlier rows. Only such a one can be a category.
    pub fn unchanged(&self) -> Option<&C> {
        match self {
            Self::Column(column) => Some(column),
            Self::Lag(_, inner) => inner.unchanged(),
            _ => None,
        }
    }

    /// Whether its values are truth values, given which columns hold those.
    pub fn is_truth(&self, holds_truth: &impl Fn(&C) -> bool) -> bool {
        match self {
            Self::Column(column) => holds_truth(column),
            Self::Lag(_, inner) => inner.is_truth(holds_truth),
            Self::Binary(operator, ..) => operator.compares() || matches!(operator, Operator::And | Operator::Or),
            Self::Unary(Function::Not, _) | Self::Is(..) => true,
            _ => false,
        }
    }

    /// The number of its columns, if they are numbered.
    pub fn numbered_columns(&self) -> Option<usize> {
        if let Self::Basis(basis, ..) = self { basis.columns() } else { None }
    }

    /// The same expression with each column mapped. `map` is also told whether the column is compared with a label.
    pub fn try_map<D, E>(&self, map: &mut impl FnMut(&C, bool) -> Result<D, E>) -> Result<Expression<D>, E> {
        Ok(match self {
            Self::Column(column) => Expression::Column(map(column, false)?),
            Self::Matrix(matrix, variable) => Expression::Matrix(*matrix, *variable),
            Self::Number(number) => Expression::Number(*number),
            Self::Unary(function, argument) => argument.try_map(map)?.unary(*function),
            Self::Binary(operator, left, right) => left.try_map(map)?.binary(*operator, right.try_map(map)?),
            Self::Is(column, label) => Expression::Is(map(column, true)?, label.clone()),
            Self::Lag(lag, inner) => Expression::Lag(*lag, inner.try_map(map)?.into()),
            Self::Basis(basis, at, inner) => Expression::Basis(*basis, *at, inner.try_map(map)?.into()),
        })
    }
}
