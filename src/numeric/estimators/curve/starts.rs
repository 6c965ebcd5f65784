//! The fixed set of starts, scaled to each fit's data and bounds.
//!
//! A parameter's place in the formula says what its values should be. In x − m it is a location, and takes values
//! across the range of x. In exp(−k·x) it is a rate, and takes those for which the exponent changes by about 1 between
//! neighbouring values of x, or over all of them. In K + x it is of the size of x. So the starts change with the units
//! as the solution does. The rules are themselves a graph, in uniform numbers and a few statistics of the rows.

use std::f64::consts::PI;

use super::{
    draws::{DrawGoal, Draws, Spacing},
    symmetry::Symmetries,
};
use crate::numeric::expression::{Graph, Node, NodeId, Operator, Primitive::*, Program};

pub(crate) struct StartRule {
    /// Its parameters are a fit's [statistics](super::draws::statistics), its inputs one uniform number for each
    /// nonlinear parameter, and its outputs the starts of those.
    pub program: Program,
    /// Whether the curve oscillates, so that the loss has many minima.
    pub is_periodic: bool,
    /// Whether it has steps, peaks or waves at all, and so more minima than a sum of decays has.
    pub is_rugged: bool,
    /// The parameters that are locations, a bit for each.
    pub locations: u64,
    /// If the curve is a sum of several parts that could each settle in the wrong place: the parameters of each.
    pub parts: Vec<u64>,
}

/// What a sum of data and a parameter means where it stands.
#[derive(Clone, Copy, PartialEq)]
enum Context {
    Plain,
    /// Its zero lies within the data, as at a step.
    Centred,
    /// The same, and the curve is even about it.
    Peak,
    /// Its zero is a pole, and lies outside the data.
    Pole,
}

impl StartRule {
    pub fn new(
        graph: &Graph,
        root: NodeId,
        shape: [usize; 2],
        linear: usize,
        bounds: [&[f64]; 2],
        symmetries: &Symmetries,
    ) -> Self {
        let mut draws = Draws::new(graph.clone(), shape, linear, bounds, symmetries.unsigned);
        let (size, one) = (draws.target_size(), draws.source.number(1.0));
        let goal = draws.like(size);
        draws.visit(root, Some(goal), Context::Plain);
        for parameter in linear..shape[0] {
            let (node, goal) = (draws.source.parameter(parameter), draws.like(one));
            draws.visit(node, Some(goal), Context::Plain);
        }
        let is_wave = |id: NodeId| {
            matches!(graph.node(id), Node::Apply(Sin | Cos, _)) && graph.varies(id) && graph.parameters_of(id) != 0
        };
        let (is_periodic, locations) = (graph.needed(&[root], &[]).into_iter().any(is_wave), draws.locations);
        let slopes = Vec::from_iter((0..linear).map(|at| draws.source.derivative(root, at)));
        let mut parts = Vec::from_iter(slopes.into_iter().map(|slope| draws.source.parameters_of(slope)));
        let all = parts.iter().fold(0, |all, part| all | part);
        parts.retain(|&part| part != 0 && part != all && (is_periodic || locations != 0));
        parts.sort_unstable();
        parts.dedup();
        let is_step = |id: NodeId| matches!(graph.node(id), Node::Apply(Plogis | Divide, _)) && graph.varies(id);
        let is_rugged = is_periodic || locations != 0 || graph.needed(&[root], &[]).into_iter().any(is_step);
        Self { is_periodic, is_rugged, locations, parts, program: draws.finish() }
    }
}

impl Draws<'_> {
    /// Draws the parameters in `node`. Without a `goal` it leaves those that only scale the node.
    fn visit(&mut self, node: NodeId, goal: Option<DrawGoal>, context: Context) {
        if self.is_known(node) || (goal.is_none() && !self.visited.insert(node)) {
            return;
        } else if !self.source.varies(node) {
            return goal.into_iter().for_each(|goal| self.draw_size(node, goal));
        }
        let Node::Apply(primitive, [a, b, c]) = self.source.node(node) else { return };
        let (one, raised) =
            (self.source.number(1.0), |power: f64| goal.map(|goal| DrawGoal { power: goal.power * power, ..goal }));
        let (unit, change) = (self.like(one), self.change(Spacing::Geometric, [2.0, 0.3]));
        let centred = if context == Context::Pole { context } else { Context::Peak };
        match primitive {
            Multiply if a == b => self.visit(a, raised(2.0), centred),
            Abs => self.visit(a, goal, centred),
            Negate => self.visit(a, goal, context),
            Sqrt => self.visit(a, raised(0.5), Context::Pole),
            Power => self.visit(a, self.source.as_number(b).map_or(Some(unit), raised), Context::Pole),
            Multiply | Times => self.visit_product([(a, 1.0, context), (b, 1.0, context)], goal),
            Divide => self.visit_product([(a, 1.0, context), (b, -1.0, Context::Pole)], goal),
            Add | Subtract => self.visit_sum([a, b], primitive == Subtract, goal, context),
            Below | Equal => self.visit_sum([a, b], true, None, Context::Centred),
            Select | Finite => [a, b, c].into_iter().for_each(|operand| self.visit(operand, goal, context)),
            Log | Log1p => self.visit(a, Some(unit), Context::Pole),
            Sin | Cos => {
                let waves = self.change(Spacing::Even, [PI, 1.0]);
                self.visit(a, Some(waves), Context::Centred);
            }
            Exp if self.is_power_of_data(a) => self.source.operands(a).to_vec().into_iter().for_each(|factor| {
                self.visit(factor, Some(unit), Context::Pole);
            }),
            Exp => {
                let offset = self.logarithm_of(goal);
                self.visit(a, Some(DrawGoal { offset, ..change }), Context::Centred);
            }
            Atan | Tanh | Pnorm | Plogis => {
                let steps = DrawGoal { changes: [16.0, 1.0], ..change };
                self.visit(a, Some(steps), Context::Centred);
            }
        }
    }

    /// Whether this is the h·log x of xʰ.
    fn is_power_of_data(&self, node: NodeId) -> bool {
        let is_constant = |id: &NodeId| !self.source.varies(*id);
        let is_logarithm = |id: &NodeId| matches!(self.source.node(*id), Node::Apply(Log, _));
        let Node::Apply(Times, operands) = self.source.node(node) else { return false };
        operands.iter().any(is_constant) && !operands.iter().any(|id| is_constant(id) && is_logarithm(id))
    }

    /// Each factor comes with its power and its context.
    fn visit_product(&mut self, mut factors: [(NodeId, f64, Context); 2], goal: Option<DrawGoal>) {
        factors.sort_by_key(|(node, ..)| !self.source.varies(*node));
        if factors.iter().all(|(node, ..)| !self.is_known(*node)) {
            factors.into_iter().for_each(|(node, _, context)| self.visit(node, None, context));
        }
        if self.is_known(factors[1].0) {
            factors.swap(0, 1);
        }
        let [(first, first_power, first_context), (second, power, context)] = factors;
        let Some(goal) = goal else { return self.visit(second, None, context) };
        let one = self.source.number(1.0);
        let unit = self.like(one);
        self.visit(first, Some(unit), first_context);
        let exponent = self.source.number(goal.power * first_power);
        let size = self.source.apply(Abs, &[first]);
        let known = if goal.power.abs() == 1.0 { first } else { size };
        let known = self.source.binary(Operator::Power, known, exponent);
        let (factor, offset) = (self.source.multiply(goal.factor, known), unit.offset);
        self.visit(second, Some(DrawGoal { factor, offset, power: goal.power * power, ..goal }), context);
    }

    fn visit_sum(&mut self, mut terms: [NodeId; 2], is_difference: bool, goal: Option<DrawGoal>, context: Context) {
        let (left, inner) = (terms[0], if context == Context::Pole { Context::Plain } else { context });
        terms.sort_by_key(|&term| (!self.is_known(term), !self.source.varies(term)));
        let [first, second] = terms;
        self.visit(first, goal, inner);
        let is_centred = matches!(context, Context::Centred | Context::Peak);
        if !self.is_known(first) || self.is_known(second) {
            self.visit(second, None, inner);
        } else if is_centred && self.source.varies(first) && !self.source.varies(second) {
            let offset = goal.map_or(self.source.number(0.0), |goal| goal.offset);
            let value = match (is_difference, first == left) {
                (false, _) => self.source.subtract(offset, first),
                (true, true) => self.source.subtract(first, offset),
                (true, false) => self.source.add(first, offset),
            };
            self.draw_location(second, value, context == Context::Peak);
        } else if self.has_linear(first) || (is_centred && goal.is_some_and(|goal| goal.like.is_none())) {
            self.visit(second, goal, inner);
        } else {
            let like = self.like(first);
            self.visit(second, Some(like), inner);
        }
    }
}
