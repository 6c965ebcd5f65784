//! A graph in which equal subexpressions are one node. Each node comes after its operands.

use foldhash::HashMap;

use crate::numeric::linalg::double_double::DoubleDouble;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    /// The bits of an f64.
    Number(u64),
    /// The same in every row of a fit.
    Parameter(usize),
    Variable(usize),
    /// A primitive with fewer than three operands repeats its last.
    Apply(Primitive, [NodeId; 3]),
}

/// What a back end must be able to compute. A NaN operand gives NaN, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Primitive {
    Add,
    Subtract,
    Multiply,
    /// A product that is zero if either factor is, whatever the other. It gives xʰ·log x its limit at x = 0.
    Times,
    Divide,
    /// With an exponent that has no parameter. The base may be negative if the exponent is whole.
    Power,
    /// Comparisons give 1 or 0.
    Below,
    Equal,
    /// The second operand where the first is not zero, and otherwise the third. The other one may be NaN.
    Select,
    /// 1 or 0, and never NaN.
    Finite,
    Negate,
    Abs,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Sin,
    Cos,
    Atan,
    Tanh,
    Pnorm,
    Plogis,
}

impl Primitive {
    pub fn operands(self) -> usize {
        use Primitive::*;
        match self {
            Select => 3,
            Add | Subtract | Multiply | Times | Divide | Power | Below | Equal => 2,
            _ => 1,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    /// Each with the set of its parameters, and whether it has a variable.
    nodes: Vec<(Node, u64, bool)>,
    known: HashMap<Node, NodeId>,
}

/// A parameter as a set. Those past the last bit share it.
pub(super) fn bit(parameter: usize) -> u64 {
    1 << parameter.min(63)
}

impl Graph {
    pub fn node(&self, id: NodeId) -> Node {
        self.nodes[id.0].0
    }

    /// The parameters on which it depends, a bit for each.
    pub fn parameters_of(&self, id: NodeId) -> u64 {
        self.nodes[id.0].1
    }

    /// Whether it depends on a variable.
    pub fn varies(&self, id: NodeId) -> bool {
        self.nodes[id.0].2
    }

    pub fn as_number(&self, id: NodeId) -> Option<f64> {
        if let Node::Number(bits) = self.node(id) { Some(f64::from_bits(bits)) } else { None }
    }

    pub fn operands(&self, id: NodeId) -> &[NodeId] {
        match &self.nodes[id.0].0 {
            Node::Apply(primitive, operands) => &operands[..primitive.operands()],
            _ => &[],
        }
    }

    /// The nodes that `roots` need, operands first. It does not look inside the `leaves`.
    pub fn needed(&self, roots: &[NodeId], leaves: &[NodeId]) -> Vec<NodeId> {
        let mut is_needed = vec![false; roots.iter().map(|root| root.0 + 1).max().unwrap_or(0)];
        roots.iter().for_each(|root| is_needed[root.0] = true);
        for id in (0..is_needed.len()).rev().map(NodeId) {
            if is_needed[id.0] && !leaves.contains(&id) {
                self.operands(id).iter().for_each(|operand| is_needed[operand.0] = true);
            }
        }
        (0..is_needed.len()).filter(|&at| is_needed[at]).map(NodeId).collect()
    }

    fn intern(&mut self, node: Node) -> NodeId {
        let (parameters, varies) = match node {
            Node::Number(_) => (0, false),
            Node::Parameter(index) => (bit(index), false),
            Node::Variable(_) => (0, true),
            Node::Apply(_, operands) => operands
                .iter()
                .fold((0, false), |(set, varies), &id| (set | self.parameters_of(id), varies | self.varies(id))),
        };
        *self.known.entry(node).or_insert_with(|| {
            self.nodes.push((node, parameters, varies));
            NodeId(self.nodes.len() - 1)
        })
    }

    pub fn number(&mut self, value: f64) -> NodeId {
        self.intern(Node::Number((value + 0.0).to_bits()))
    }

    pub fn parameter(&mut self, index: usize) -> NodeId {
        self.intern(Node::Parameter(index))
    }

    pub fn variable(&mut self, index: usize) -> NodeId {
        self.intern(Node::Variable(index))
    }

    /// Simplifies only where that changes no finite value.
    pub fn apply(&mut self, primitive: Primitive, operands: &[NodeId]) -> NodeId {
        use Primitive::*;
        let [a, b, c] = [0, 1, 2].map(|at| operands[at.min(operands.len() - 1)]);
        let exact = |value: DoubleDouble| (value.low == 0.0).then_some(value.high);
        let folded = match (primitive, self.as_number(a), self.as_number(b)) {
            (Negate, Some(a), _) => Some(-a),
            (Abs, Some(a), _) => Some(a.abs()),
            (Add, Some(a), Some(b)) => exact(DoubleDouble::sum(a, b)),
            (Subtract, Some(a), Some(b)) => exact(DoubleDouble::sum(a, -b)),
            (Multiply | Times, Some(a), Some(b)) => exact(DoubleDouble::from(a) * b.into()),
            (Divide, Some(a), Some(b)) => exact(DoubleDouble::from(a) / b.into()),
            _ => None,
        };
        match (primitive, self.as_number(a), self.as_number(b), folded) {
            (.., Some(value)) => self.number(value),
            (Add, Some(0.0), ..) | (Multiply | Times, Some(1.0), ..) | (Multiply | Times, _, Some(0.0), _) => b,
            (Add | Subtract, _, Some(0.0), _) | (Multiply | Times | Divide, _, Some(1.0), _) => a,
            (Multiply | Times | Divide, Some(0.0), ..) => a,
            (Subtract, Some(0.0), ..) | (Multiply | Times, Some(-1.0), ..) => self.apply(Negate, &[b]),
            (Multiply | Times, _, Some(-1.0), _) => self.apply(Negate, &[a]),
            (Select, ..) if b == c => b,
            (Negate, ..) if matches!(self.node(a), Node::Apply(Negate, _)) => self.operands(a)[0],
            (Add | Multiply | Times, ..) => self.intern(Node::Apply(primitive, [a.min(b), a.max(b), a.max(b)])),
            _ => self.intern(Node::Apply(primitive, [a, b, c])),
        }
    }

    pub fn add(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Primitive::Add, &[a, b])
    }

    pub fn subtract(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Primitive::Subtract, &[a, b])
    }

    pub fn multiply(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Primitive::Multiply, &[a, b])
    }

    pub fn divide(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Primitive::Divide, &[a, b])
    }

    /// `factor`·`a` + `addend`.
    pub fn affine(&mut self, a: NodeId, factor: f64, addend: f64) -> NodeId {
        let (factor, addend) = (self.number(factor), self.number(addend));
        let product = self.multiply(a, factor);
        self.add(product, addend)
    }

    /// A copy of another graph's `root`, in which `replace` may give a node of this graph for any node of that one.
    pub fn import(
        &mut self,
        from: &Self,
        root: NodeId,
        mut replace: impl FnMut(&mut Self, Node) -> Option<NodeId>,
    ) -> NodeId {
        let mut copies = vec![root; root.0 + 1];
        for id in from.needed(&[root], &[]) {
            copies[id.0] = replace(self, from.node(id)).unwrap_or_else(|| match from.node(id) {
                Node::Apply(primitive, operands) => self.apply(primitive, &operands.map(|operand| copies[operand.0])),
                leaf => self.intern(leaf),
            });
        }
        copies[root.0]
    }
}
