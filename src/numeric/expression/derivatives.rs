//! Exact derivatives by the chain rule, as further nodes of the graph, and what follows from them.

use std::f64::consts::TAU;

use super::{
    Graph, Node, NodeId,
    Primitive::{self, *},
    graph::bit,
};

impl Graph {
    /// ∂`root`/∂θ for one parameter θ.
    pub fn derivative(&mut self, root: NodeId, parameter: usize) -> NodeId {
        let (order, zero) = (self.needed(&[root], &[]), self.number(0.0));
        let (product, mut slopes) = (self.product_for(&order), vec![zero; root.0 + 1]);
        for id in order {
            slopes[id.0] = match self.node(id) {
                _ if self.parameters_of(id) & bit(parameter) == 0 => zero,
                Node::Parameter(index) => self.number(f64::from(index == parameter)),
                Node::Apply(Select, [condition, yes, no]) => self.if_else(condition, slopes[yes.0], slopes[no.0]),
                Node::Apply(Subtract, [a, b, _]) => self.subtract(slopes[a.0], slopes[b.0]),
                Node::Apply(Multiply, [a, b, _]) if a == b => {
                    let (twice, slope) = (self.number(2.0), slopes[a.0]);
                    let twice = self.multiply(twice, slope);
                    self.apply(product, &[a, twice])
                }
                Node::Apply(primitive, operands) => (0..primitive.operands()).fold(zero, |sum, at| {
                    let partial = if slopes[operands[at].0] == zero { zero } else { self.partial(id, at) };
                    let term = self.apply(product, &[partial, slopes[operands[at].0]]);
                    self.add(sum, term)
                }),
                _ => zero,
            };
        }
        slopes[root.0]
    }

    /// A first-order bound on the error of evaluating `root`, in units of the roundoff u: each operation adds the size
    /// of its result, and passes on its operands' errors times its partial derivatives (Higham 2002, section 3.3).
    pub fn rounding(&mut self, root: NodeId) -> NodeId {
        let (order, zero) = (self.needed(&[root], &[]), self.number(0.0));
        let (product, mut errors) = (self.product_for(&order), vec![zero; root.0 + 1]);
        for id in order {
            errors[id.0] = match self.node(id) {
                Node::Apply(Select, [condition, yes, no]) => self.if_else(condition, errors[yes.0], errors[no.0]),
                Node::Apply(Negate | Abs, [a, ..]) => errors[a.0],
                Node::Apply(Below | Equal, _) => zero,
                Node::Apply(primitive, operands) => {
                    let error = (0..primitive.operands()).fold(self.apply(Abs, &[id]), |sum, at| {
                        let partial = if errors[operands[at].0] == zero { zero } else { self.partial(id, at) };
                        let size = self.apply(Abs, &[partial]);
                        let term = self.apply(product, &[size, errors[operands[at].0]]);
                        self.add(sum, term)
                    });
                    // The limit 0·∞ is exact.
                    if primitive == Times { self.if_else(id, error, zero) } else { error }
                }
                _ => zero,
            };
        }
        errors[root.0]
    }

    /// A set of the first `count` parameters in which `root` is jointly linear, a bit for each.
    pub fn linear_parameters(&mut self, root: NodeId, count: usize) -> u64 {
        // A comparison has no slope, so its parameters do not show in the derivatives.
        let comparisons = self.needed(&[root], &[]).into_iter().filter_map(|id| match self.node(id) {
            Node::Apply(Below | Equal, _) => Some(self.parameters_of(id)),
            Node::Apply(Select, [condition, ..]) => Some(self.parameters_of(condition)),
            _ => None,
        });
        let compared = comparisons.fold(0, |all, set| all | set);
        let slopes = Vec::from_iter((0..count).map(|parameter| self.derivative(root, parameter)));
        // Of a·(1 + b·x) either parameter is linear. The outer one, whose slope has the most parameters, is preferred.
        let mut order = Vec::from_iter((0..count).filter(|&parameter| compared & bit(parameter) == 0));
        order.sort_by_key(|&parameter| std::cmp::Reverse(self.needed(&[slopes[parameter]], &[]).len()));
        order.into_iter().fold(0, |set, parameter| {
            let larger = set | bit(parameter);
            if self.parameters_of(slopes[parameter]) & larger == 0 { larger } else { set }
        })
    }

    /// The product for the chain rule. It must keep 0·∞ at zero if one of these nodes can be infinite in some rows.
    fn product_for(&self, nodes: &[NodeId]) -> Primitive {
        let is_singular = |&id: &NodeId| match self.node(id) {
            Node::Apply(Log | Log1p | Sqrt | Power, _) => self.varies(id),
            Node::Apply(Divide, [_, divisor, _]) => self.varies(divisor),
            _ => false,
        };
        if nodes.iter().any(is_singular) { Times } else { Multiply }
    }

    /// The derivative of a node by its operand number `at`.
    fn partial(&mut self, id: NodeId, at: usize) -> NodeId {
        let (zero, one) = (self.number(0.0), self.number(1.0));
        let Node::Apply(primitive, [a, b, _]) = self.node(id) else { return zero };
        match (primitive, at) {
            (Add, _) | (Subtract, 0) => one,
            (Subtract | Negate, _) => self.number(-1.0),
            (Multiply | Times, _) => [b, a][at],
            (Divide, 0) => self.divide(one, b),
            (Divide, _) => {
                let (reciprocal, negated) = (self.divide(one, b), self.apply(Negate, &[id]));
                self.multiply(negated, reciprocal)
            }
            (Power, 0) => {
                let less = self.subtract(b, one);
                let power = self.power(a, less);
                self.apply(Times, &[b, power])
            }
            (Power, _) => {
                let size = self.apply(Abs, &[a]);
                let logarithm = self.apply(Log, &[size]);
                self.apply(Times, &[id, logarithm])
            }
            (Below | Equal | Select | Finite, _) => zero,
            (Abs, _) => {
                let (is_positive, is_negative) = (self.apply(Below, &[zero, a]), self.apply(Below, &[a, zero]));
                self.subtract(is_positive, is_negative)
            }
            (Sqrt, _) => {
                let half = self.number(0.5);
                self.divide(half, id)
            }
            (Exp, _) => id,
            (Log, _) => self.divide(one, a),
            (Log1p | Atan, _) => {
                let addend = if primitive == Atan { self.multiply(a, a) } else { a };
                let divisor = self.add(one, addend);
                self.divide(one, divisor)
            }
            (Sin, _) => self.apply(Cos, &[a]),
            (Cos, _) => {
                let sine = self.apply(Sin, &[a]);
                self.apply(Negate, &[sine])
            }
            (Tanh, _) => {
                let square = self.multiply(id, id);
                self.subtract(one, square)
            }
            (Pnorm, _) => {
                let square = self.multiply(a, a);
                let power = self.affine(square, -0.5, 0.0);
                let density = self.apply(Exp, &[power]);
                self.affine(density, TAU.sqrt().recip(), 0.0)
            }
            (Plogis, _) => {
                let rest = self.subtract(one, id);
                self.multiply(id, rest)
            }
        }
    }
}
