//! A formula's expressions as numbers, on a few grouped rows at a time.

use std::ops::Range;

use super::values::Values;
use crate::{
    data::formula::{Expression, Lag, Operator, Variable},
    numeric::batch::TEXT_EPSILON,
};

impl Values {
    /// Writes an expression's values on some grouped rows to `out`. Of several columns, as many are
    /// written as `out` has room for.
    pub fn read(&self, expression: &Expression<usize>, rows: Range<usize>, out: &mut [f64]) {
        match expression {
            _ if rows.is_empty() => {}
            Expression::Column(need) => self.column(*need).read(&self.groups, rows, out),
            Expression::Matrix(matrix, at) => self.matrices[*matrix].read(&self.groups, *at..at + 1, rows, out),
            Expression::Number(number) => out.fill(*number),
            Expression::Unary(function, argument) => {
                self.read(argument, rows, out);
                function.apply(out);
            }
            Expression::Binary(operator, left, right) => {
                self.read(left, rows.clone(), out);
                operator.apply(out, &self.collect(right, rows));
            }
            Expression::IfElse(operands) => {
                let [yes, no] = [1, 2].map(|at| self.collect(&operands[at], rows.clone()));
                self.read(&operands[0], rows, out);
                for ((test, yes), no) in out.iter_mut().zip(yes).zip(no).filter(|((test, _), _)| !test.is_nan()) {
                    *test = if *test != 0.0 { yes } else { no };
                }
            }
            Expression::Is(need, label) => {
                self.column(*need).read(&self.groups, rows, out);
                let code = self.compared[need].get(label).copied().flatten().map_or(-1.0, f64::from);
                Operator::Equal.apply(out, &vec![code; out.len()]);
            }
            Expression::Date(..) => unreachable!("the plan has made it a column"),
            Expression::Lag(lag, inner) => self.read_earlier(*lag, inner, rows, out),
            Expression::Basis(basis, at, inner) => self.read_basis(*basis, *at, inner, rows, out),
        }
    }

    pub(super) fn collect(&self, expression: &Expression<usize>, rows: Range<usize>) -> Vec<f64> {
        let mut values = vec![0.0; rows.len()];
        self.read(expression, rows, &mut values);
        values
    }

    fn read_earlier(&self, lag: Lag, inner: &Expression<usize>, rows: Range<usize>, out: &mut [f64]) {
        let (_, distances) = self.lags.iter().find(|(known, _)| *known == lag).expect("every lag was measured");
        self.column(*distances).read(&self.groups, rows.clone(), out);
        // In a panel, the earlier row may stand anywhere among the grouped rows.
        let source = |row: usize, back: f64| (back != 0.0).then(|| row.wrapping_add_signed(-back as isize));
        let sources = rows.clone().zip(&*out).filter_map(|(row, &back)| source(row, back));
        let (first, end) = sources.fold((usize::MAX, 0), |(first, end), row| (first.min(row), end.max(row + 1)));
        // The span of the lagged rows can be far longer than `rows`, so do not read it whole in that case.
        let earlier = (end.saturating_sub(first) <= 16 * rows.len()).then(|| self.collect(inner, first.min(end)..end));
        for (row, value) in rows.zip(out) {
            match (source(row, *value), &earlier) {
                (None, _) => *value = f64::NAN,
                (Some(row), Some(earlier)) => *value = earlier[row - first],
                (Some(row), None) => self.read(inner, row..row + 1, std::slice::from_mut(value)),
            }
        }
    }

    pub fn has_offset(&self) -> bool {
        self.offset.is_some()
    }

    /// Writes the sum of the offsets, which is zero if there are none.
    pub fn read_offset(&self, rows: Range<usize>, out: &mut [f64]) {
        self.read(self.offset.as_ref().unwrap_or(&Expression::Number(0.0)), rows, out);
    }

    /// The targets as they are fitted: less the offset unless that is kept apart, and missing where
    /// anything that is required is.
    pub fn read_targets(&self, targets: &[Variable], rows: Range<usize>, out: &mut [f64]) {
        let mut taken = vec![0.0; if self.are_targets_plain() { 0 } else { rows.len() }];
        if self.has_offset() && !self.offset_apart {
            self.read_offset(rows.clone(), &mut taken);
        }
        for required in self.required.iter().chain(self.offset.iter().filter(|_| self.offset_apart)) {
            let values = &mut out[..rows.len()];
            self.read(required, rows.clone(), values);
            taken.iter_mut().zip(values).for_each(|(taken, value)| *taken += *value * 0.0);
        }
        // Neighbours in a matrix are read together.
        let follows = |earlier: &Variable, later: &Variable| matches!(earlier.expression, Expression::Matrix(matrix, at) if later.expression == Expression::Matrix(matrix, at + 1));
        let mut rest = &mut *out;
        for run in targets.chunk_by(follows) {
            let own = rest.split_off_mut(..run.len() * rows.len()).unwrap_or_default();
            match run[0].expression {
                Expression::Matrix(matrix, at) => {
                    self.matrices[matrix].read(&self.groups, at..at + run.len(), rows.clone(), own)
                }
                _ => self.read(&run[0].expression, rows.clone(), own),
            }
        }
        out.chunks_exact_mut(rows.len()).for_each(|out| Operator::Subtract.apply(out, &taken));
    }

    fn are_targets_plain(&self) -> bool {
        self.required.is_empty() && !self.has_offset()
    }

    /// An expression's values without a copy, if it is a plain column that allows that.
    pub fn borrow(&self, expression: &Expression<usize>, rows: Range<usize>) -> Option<&[f64]> {
        let &Expression::Column(need) = expression else { return None };
        self.column(need).borrow(&self.groups, rows)
    }

    pub fn borrow_target(&self, target: &Variable, rows: Range<usize>) -> Option<&[f64]> {
        self.are_targets_plain().then(|| self.borrow(&target.expression, rows))?
    }

    /// The coarsest rounding among the columns that an expression's values are made of.
    pub fn epsilon(&self, expression: &Expression<usize>) -> f64 {
        match expression {
            Expression::Column(need) => self.column(*need).epsilon,
            Expression::Matrix(matrix, _) => self.matrices[*matrix].epsilon(),
            _ if expression.is_truth(&|_| false) => TEXT_EPSILON,
            _ => expression.operands().map(|operand| self.epsilon(operand)).reduce(f64::max).unwrap_or(TEXT_EPSILON),
        }
    }

    /// Like [`Self::epsilon`], for a target after any offset is subtracted.
    pub fn target_epsilon(&self, target: &Variable) -> f64 {
        let offset = self.offset.iter().filter(|_| !self.offset_apart);
        offset.chain([&target.expression]).map(|part| self.epsilon(part)).fold(0.0, f64::max)
    }
}
