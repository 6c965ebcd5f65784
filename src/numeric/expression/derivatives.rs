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
                    let twice = self.chain(Multiply, twice, slope);
                    self.chain(product, a, twice)
                }
                Node::Apply(primitive, operands) => (0..primitive.operands()).fold(zero, |sum, at| {
                    let partial = if slopes[operands[at].0] == zero { zero } else { self.partial(id, at) };
                    let term = self.chain(product, partial, slopes[operands[at].0]);
                    self.add(sum, term)
                }),
                _ => zero,
            };
        }
        slopes[root.0]
    }

    /// A product in which the factors that are the same in every row are gathered, and so multiplied only once.
    fn chain(&mut self, product: Primitive, a: NodeId, b: NodeId) -> NodeId {
        let ([a_uniform, a_varying], [b_uniform, b_varying]) = (self.factors(a), self.factors(b));
        let uniform = self.apply(product, &[a_uniform, b_uniform]);
        let varying = self.apply(product, &[a_varying, b_varying]);
        self.apply(product, &[uniform, varying])
    }

    /// A factor that is the same in every row, and the rest.
    fn factors(&mut self, id: NodeId) -> [NodeId; 2] {
        match self.node(id) {
            _ if !self.varies(id) => [id, self.number(1.0)],
            Node::Apply(Negate, [a, ..]) => [self.number(-1.0), a],
            Node::Apply(Multiply | Times, [a, b, _]) if !self.varies(a) => [a, b],
            Node::Apply(Multiply | Times, [a, b, _]) if !self.varies(b) => [b, a],
            _ => [self.number(1.0), id],
        }
    }

    /// A first-order bound on the error of evaluating `root`, in units of the roundoff u: each operation adds the size
    /// of its result, and passes on its operands' errors times its partial derivatives (Higham 2002, section 3.3).
    pub fn rounding(&mut self, root: NodeId) -> NodeId {
        let (order, zero) = (self.needed(&[root], &[]), self.number(0.0));
        let (product, mut errors) = (self.product_for(&order), vec![zero; root.0 + 1]);
        // Where it is known, the relative error as a number plus a node. In products those only add up.
        let mut relative = vec![Some((0.0, zero)); root.0 + 1];
        for id in order {
            let Node::Apply(primitive, operands @ [a, b, c]) = self.node(id) else { continue };
            relative[id.0] = match (primitive, relative[a.0].zip(relative[b.0])) {
                (Negate | Abs, _) => relative[a.0],
                (Below | Equal | Finite, _) => continue,
                (Select | Power | Pnorm, _) => None,
                (Exp, _) => Some((1.0, errors[a.0])),
                (Multiply | Times | Divide, Some((a, b))) => Some((1.0 + a.0 + b.0, self.add(a.1, b.1))),

                _ => (errors[a.0] == zero && errors[b.0] == zero).then_some((1.0, zero)),
            };
            let mut size = self.apply(Abs, &[id]);
            errors[id.0] = if let Some((number, rest)) = relative[id.0] {
                let factor = self.affine(rest, 1.0, number);
                self.apply(product, &[size, factor])
            } else if primitive == Select {
                self.if_else(a, errors[b.0], errors[c.0])
            } else {
                if matches!(primitive, Power | Pnorm) {
                    // These take the exponential of a rounded logarithm.
                    let logarithm = self.apply(Log, &[size]);
                    let magnified = self.apply(Abs, &[logarithm]);
                    let factor = self.affine(magnified, 2.0, 2.0);
                    size = self.apply(Times, &[size, factor]);
                }
                let error = (0..primitive.operands()).fold(size, |sum, at| {
                    let partial = if errors[operands[at].0] == zero { zero } else { self.partial(id, at) };
                    let size = self.apply(Abs, &[partial]);
                    let term = self.apply(product, &[size, errors[operands[at].0]]);
                    self.add(sum, term)
                });
                // The limit 0·∞ is exact.
                if primitive == Times { self.if_else(id, error, zero) } else { error }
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

    /// Whether one of these nodes can be infinite in some rows, for all that the curve is finite.
    pub fn is_singular(&self, nodes: &[NodeId]) -> bool {
        nodes.iter().any(|&id| match self.node(id) {
            Node::Variable(_) => self.has_infinite_variables,
            Node::Apply(Log | Log1p | Sqrt | Power, _) => self.varies(id),
            Node::Apply(Divide, [_, divisor, _]) => self.varies(divisor),
            _ => false,
        })
    }

    /// The product for the chain rule, which keeps 0·∞ at zero where that can occur.
    fn product_for(&self, nodes: &[NodeId]) -> Primitive {
        if self.is_singular(nodes) { Times } else { Multiply }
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
