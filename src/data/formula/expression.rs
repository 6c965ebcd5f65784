//! Arithmetic on columns: what stands inside `I(...)` and the transforms.

use crate::data::input::{DatePart, Role};
pub(crate) use crate::numeric::expression::{Function, Operator};
use crate::numeric::expression::{Graph, NodeId};

/// `C` is a column: first as the formula names it, then as the data numbers it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expression<C> {
    Column(C),
    /// One of the matrices, and one of its variables.
    Matrix(usize, usize),
    Number(f64),
    Unary(Function, Box<Self>),
    Binary(Operator, Box<Self>, Box<Self>),
    /// `ifelse`: a test, the value where it holds, and the value where it does not.
    IfElse(Box<[Self; 3]>),
    /// Whether a column, read as labels, has this one.
    Is(C, String),
    /// A part of a column's dates. A plan reads it as a column of its own.
    Date(DatePart, C),
    /// The value in an earlier row of the group or the panel.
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
    Months(u32),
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

/// What a name in a curve or a hypothesis stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Leaf {
    Parameter(usize),
    Input(usize),
}

impl Expression<Leaf> {
    /// The same arithmetic as a graph and its root. Input j is the graph's variable `variables[j]`.
    pub fn graph(&self, variables: &[usize]) -> (Graph, NodeId) {
        let (mut graph, mut stack) = (Graph::default(), Vec::new());
        for part in self.parts() {
            let operands = stack.split_off(stack.len() - part.operands().count());
            stack.push(match *part {
                Self::Column(Leaf::Parameter(index)) => graph.parameter(index),
                Self::Column(Leaf::Input(index)) => graph.variable(variables[index]),
                Self::Number(number) => graph.number(number),
                Self::Unary(function, _) => graph.unary(function, operands[0]),
                Self::Binary(operator, ..) => graph.binary(operator, operands[0], operands[1]),
                Self::IfElse(_) => graph.if_else(operands[0], operands[1], operands[2]),
                Self::Matrix(..) | Self::Is(..) | Self::Date(..) | Self::Lag(..) | Self::Basis(..) => {
                    unreachable!("these are inputs")
                }
            });
        }
        (graph, stack[0])
    }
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
        for operand in self.operands() {
            operand.list_inner(list);
            list.push(operand);
        }
    }

    /// The expressions that it is made of.
    pub fn operands(&self) -> impl Iterator<Item = &Self> {
        let (first, last): (&[Self], Option<&Self>) = match self {
            Self::Column(_) | Self::Matrix(..) | Self::Number(_) | Self::Is(..) | Self::Date(..) => (&[], None),
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => (&[], Some(inner)),
            Self::Binary(_, left, right) => (std::slice::from_ref(left), Some(right)),
            Self::IfElse(operands) => (&operands[..], None),
        };
        first.iter().chain(last)
    }

    /// The height of the expression tree.
    pub fn height(&self) -> usize {
        1 + self.operands().map(Self::height).max().unwrap_or(0)
    }

    /// Changes each of [`Self::parts`] in turn.
    pub fn rewrite(&mut self, change: &mut impl FnMut(&mut Self)) {
        match self {
            Self::Column(_) | Self::Matrix(..) | Self::Number(_) | Self::Is(..) | Self::Date(..) => {}
            Self::Unary(_, inner) | Self::Lag(_, inner) | Self::Basis(_, _, inner) => inner.rewrite(change),
            Self::Binary(_, left, right) => [left, right].into_iter().for_each(|side| side.rewrite(change)),
            Self::IfElse(operands) => operands.iter_mut().for_each(|operand| operand.rewrite(change)),
        }
        change(self);
    }

    pub fn columns(&self) -> Vec<&C> {
        let columns = self.parts().filter_map(|part| match part {
            Self::Column(column) | Self::Is(column, _) | Self::Date(_, column) => Some(column),
            _ => None,
        });
        columns.collect()
    }

    /// The matrix and the variable, if it reads one.
    pub fn matrix(&self) -> Option<(usize, usize)> {
        match self {
            Self::Matrix(matrix, variable) => Some((*matrix, *variable)),
            _ => self.operands().find_map(Self::matrix),
        }
    }

    /// The column whose values it has unchanged, though perhaps from earlier rows. Only such a one can be a category.
    /// A part of a date counts as a column.
    pub fn unchanged(&self) -> Option<&C> {
        match self {
            Self::Column(column) | Self::Date(_, column) => Some(column),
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

    /// The same number or arithmetic with each operand mapped. `None` for a part that reads the table itself.
    pub fn map_operands<D, E>(
        &self,
        map: &mut dyn FnMut(&Self) -> Result<Expression<D>, E>,
    ) -> Result<Option<Expression<D>>, E> {
        Ok(Some(match self {
            Self::Number(number) => Expression::Number(*number),
            Self::Unary(function, argument) => map(argument)?.unary(*function),
            Self::Binary(operator, left, right) => map(left)?.binary(*operator, map(right)?),
            Self::IfElse(own) => Expression::IfElse([map(&own[0])?, map(&own[1])?, map(&own[2])?].into()),
            _ => return Ok(None),
        }))
    }

    /// The same expression with each column mapped. `map` is also told how the column must be read.
    pub fn try_map<D, E>(&self, map: &mut impl FnMut(&C, Role) -> Result<D, E>) -> Result<Expression<D>, E> {
        Ok(match self {
            Self::Column(column) => Expression::Column(map(column, Role::Value)?),
            Self::Matrix(matrix, variable) => Expression::Matrix(*matrix, *variable),
            Self::Is(column, label) => Expression::Is(map(column, Role::Label)?, label.clone()),
            Self::Date(part, column) => Expression::Date(*part, map(column, Role::Date(*part))?),
            Self::Lag(lag, inner) => Expression::Lag(*lag, inner.try_map(map)?.into()),
            Self::Basis(basis, at, inner) => Expression::Basis(*basis, *at, inner.try_map(map)?.into()),
            _ => self.map_operands(&mut |operand| operand.try_map(map))?.expect("all else is arithmetic"),
        })
    }
}
