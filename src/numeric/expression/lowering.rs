//! A formula's functions and operators in terms of the primitives.

use super::{Function, Graph, Node, NodeId, Operator, Primitive};

/// Whole powers up to this one are products.
const MAX_PRODUCT: f64 = 16.0;

impl Graph {
    pub fn unary(&mut self, function: Function, a: NodeId) -> NodeId {
        let primitive = match function {
            Function::Number => return a,
            Function::Not => {
                let zero = self.number(0.0);
                return self.apply(Primitive::Equal, &[a, zero]);
            }
            Function::Log2 | Function::Log10 => {
                let base = self.number(if function == Function::Log2 { 2.0 } else { 10.0 });
                let [own, of_base] = [a, base].map(|id| self.apply(Primitive::Log, &[id]));
                return self.divide(own, of_base);
            }
            Function::Tan => {
                let [sine, cosine] = [Primitive::Sin, Primitive::Cos].map(|primitive| self.apply(primitive, &[a]));
                return self.divide(sine, cosine);
            }
            Function::Negate => Primitive::Negate,
            Function::Log => Primitive::Log,
            Function::Log1p => Primitive::Log1p,
            Function::Exp => Primitive::Exp,
            Function::Sqrt => Primitive::Sqrt,
            Function::Abs => Primitive::Abs,
            Function::Sin => Primitive::Sin,
            Function::Cos => Primitive::Cos,
            Function::Atan => Primitive::Atan,
            Function::Tanh => Primitive::Tanh,
            Function::Pnorm => Primitive::Pnorm,
            Function::Plogis => Primitive::Plogis,
        };
        self.apply(primitive, &[a])
    }

    pub fn binary(&mut self, operator: Operator, a: NodeId, b: NodeId) -> NodeId {
        let not = |graph: &mut Self, operator, a, b| {
            let opposite = graph.binary(operator, a, b);
            graph.unary(Function::Not, opposite)
        };
        match operator {
            Operator::Add => self.add(a, b),
            Operator::Subtract => self.subtract(a, b),
            Operator::Multiply => self.multiply(a, b),
            Operator::Divide => self.quotient(a, b),
            Operator::Power => self.power(a, b),
            Operator::Below => self.apply(Primitive::Below, &[a, b]),
            Operator::Above => self.apply(Primitive::Below, &[b, a]),
            Operator::Equal => self.apply(Primitive::Equal, &[a, b]),
            Operator::AtMost => not(self, Operator::Above, a, b),
            Operator::AtLeast => not(self, Operator::Below, a, b),
            Operator::Unequal => not(self, Operator::Equal, a, b),
            Operator::Least | Operator::Greatest => {
                let is_below = self.apply(Primitive::Below, &[a, b]);
                if operator == Operator::Least { self.if_else(is_below, a, b) } else { self.if_else(is_below, b, a) }
            }
            Operator::And | Operator::Or => {
                let [a, b] = [a, b].map(|id| self.unary(Function::Not, id));
                not(self, if operator == Operator::And { Operator::Add } else { Operator::Multiply }, a, b)
            }
            Operator::Proportion | Operator::Trials => unreachable!("only a target counts successes and failures"),
        }
    }

    pub fn if_else(&mut self, condition: NodeId, yes: NodeId, no: NodeId) -> NodeId {
        self.apply(Primitive::Select, &[condition, yes, no])
    }

    fn quotient(&mut self, a: NodeId, b: NodeId) -> NodeId {
        let one = self.number(1.0);
        // a / (1 + exp u) is a·plogis(−u), whose derivatives stay finite where the exponential overflows.
        if let Node::Apply(Primitive::Add, [first, second, _]) = self.node(b)
            && (first == one || second == one)
            && let Node::Apply(Primitive::Exp, [power, ..]) = self.node(if first == one { second } else { first })
        {
            let negated = self.apply(Primitive::Negate, &[power]);
            let logistic = self.apply(Primitive::Plogis, &[negated]);
            return self.multiply(a, logistic);
        }
        // A divisor that is the same in every row is inverted once.
        if self.varies(a) && !self.varies(b) && self.parameters_of(b) != 0 {
            let reciprocal = self.divide(one, b);
            return self.multiply(a, reciprocal);
        }
        self.divide(a, b)
    }

    pub(super) fn power(&mut self, base: NodeId, exponent: NodeId) -> NodeId {
        match self.as_number(exponent) {
            Some(0.0) => self.number(1.0),
            Some(1.0) => base,
            Some(0.5) => self.apply(Primitive::Sqrt, &[base]),
            Some(power) if power < 0.0 && power.fract() == 0.0 => {
                let (one, opposite) = (self.number(1.0), self.number(-power));
                let divisor = self.power(base, opposite);
                self.divide(one, divisor)
            }
            Some(power) if power <= MAX_PRODUCT && power.fract() == 0.0 => {
                let half = self.number((power / 2.0).floor());
                let root = self.power(base, half);
                let square = self.multiply(root, root);
                if power % 2.0 == 0.0 { square } else { self.multiply(square, base) }
            }
            _ if self.parameters_of(exponent) == 0 => self.apply(Primitive::Power, &[base, exponent]),
            _ => {
                let logarithm = self.apply(Primitive::Log, &[base]);
                let product = self.apply(Primitive::Times, &[exponent, logarithm]);
                self.apply(Primitive::Exp, &[product])
            }
        }
    }
}
