//! The graph that turns uniform numbers into starts, once [`starts`](super::starts) has found each parameter's role.

use std::f64::consts::PI;

use foldhash::HashSet;

use super::CurveRows;
use crate::numeric::expression::{Graph, Node, NodeId, Operator, Primitive::*, Program};

/// The share of the starts that are negative, for a parameter whose sign is open.
const NEGATIVE_SHARE: f64 = 0.25;

/// The share of a peak's starts that lie at the most extreme row.
const EXTREME_SHARE: f64 = 0.15;

/// A term that should be like another is tried from 1/this to this times its size.
const LIKENESS: f64 = 4.0;

/// The statistics of each feature: the end of its range that is nearer to zero, the way from there to the other end,
/// its skew, and the fraction of that way between the closest values. With the skew s, the value at the quantile p is
/// the fraction (exp(s·p) − 1) / (exp(s) − 1) of the way, which is exact for even and for geometric steps.
const PER_FEATURE: usize = 4;

/// Appends a feature's statistics. `sorted` is scratch.
pub(crate) fn feature_statistics(values: &[f64], sorted: &mut Vec<f64>, out: &mut Vec<f64>) {
    sorted.clear();
    sorted.extend(values.iter().filter(|value| value.is_finite()));
    sorted.sort_unstable_by(f64::total_cmp);
    sorted.dedup();
    if sorted.len() < 2 {
        return out.extend([sorted.first().copied().unwrap_or(0.0), 0.0, 1.0, 1.0]);
    } else if sorted[0] + sorted[sorted.len() - 1] < 0.0 {
        sorted.reverse();
    }
    let gaps = sorted.len() - 1;
    let (near, median, far) = (sorted[0], sorted[gaps / 2].midpoint(sorted[gaps.div_ceil(2)]), sorted[gaps]);
    let skew = (2.0 * ((far - median) / (median - near)).ln()).clamp(-30.0, 30.0);
    let skew = if skew.abs() < 0.01 { 0.01 } else { skew };
    out.extend([near, far - near, skew, (skew.abs() / gaps as f64).exp_m1() / skew.abs().exp_m1()]);
}

/// Completes a fit's statistics, after those of its features: the size of the target, each feature's value in the row
/// `extreme`, where a peak is most likely, and for each nonlinear parameter 1 and its start, or 0 twice.
pub(crate) fn statistics(rows: &CurveRows, fit: usize, extreme: usize, starts: &[f64], out: &mut Vec<f64>) {
    let columns = rows.columns(fit);
    let features = columns.len() - 2;
    out.push((rows.fits[fit].raw_squares / rows.fits[fit].counts.weight).sqrt());
    out.extend(columns.take(features).map(|values| if values[extreme].is_finite() { values[extreme] } else { 0.0 }));
    out.extend(starts.iter().flat_map(|&start| if start.is_nan() { [0.0; 2] } else { [1.0, start] }));
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spacing {
    Geometric,
    Even,
}

/// What `factor`·node^`power` should be: of the size of `like`, or else such that it changes by `changes` between the
/// closest values and over the whole range.
#[derive(Clone, Copy)]
pub(super) struct DrawGoal {
    pub like: Option<NodeId>,
    pub changes: [f64; 2],
    pub spacing: Spacing,
    pub factor: NodeId,
    pub power: f64,
    /// What a sum should be at its location.
    pub offset: NodeId,
}

pub(super) struct Draws<'a> {
    /// The curve's graph, with further nodes for the goals.
    pub source: Graph,
    pub visited: HashSet<NodeId>,
    pub locations: u64,
    graph: Graph,
    /// Each parameter's start in `graph`, once it is drawn. A linear one counts as 1.
    values: Vec<Option<NodeId>>,
    /// A location parameter, a feature, and the fraction of that feature's way at which it lies.
    anchors: Vec<(usize, usize, NodeId)>,
    features: usize,
    linear: usize,
    bounds: [&'a [f64]; 2],
    unsigned: u64,
}

impl<'a> Draws<'a> {
    /// The sign of an `unsigned` parameter makes no difference.
    pub fn new(
        source: Graph,
        [width, features]: [usize; 2],
        linear: usize,
        bounds: [&'a [f64]; 2],
        unsigned: u64,
    ) -> Self {
        let mut graph = Graph::default();
        let mut values = Vec::from_iter((0..width).map(|at| (at < linear).then(|| graph.number(1.0))));
        values.push(Some(graph.parameter(features * PER_FEATURE)));
        let (visited, anchors) = Default::default();
        Self { source, visited, locations: 0, graph, values, anchors, features, linear, bounds, unsigned }
    }

    pub fn finish(mut self) -> Program {
        let starts = Vec::from_iter(self.values[self.linear..self.values.len() - 1].iter().flatten().copied());
        Program::new(&mut self.graph, [self.features * (PER_FEATURE + 1) + 1 + 2 * starts.len(), starts.len()], &starts)
    }

    /// The root mean square of the target, as a node of the source.
    pub fn target_size(&mut self) -> NodeId {
        self.source.parameter(self.values.len() - 1)
    }

    pub fn change(&mut self, spacing: Spacing, changes: [f64; 2]) -> DrawGoal {
        DrawGoal {
            like: None,
            changes,
            spacing,
            factor: self.source.number(1.0),
            power: 1.0,
            offset: self.source.number(0.0),
        }
    }

    pub fn like(&mut self, other: NodeId) -> DrawGoal {
        DrawGoal { like: Some(other), ..self.change(Spacing::Geometric, [1.0; 2]) }
    }

    /// The exponent at which an exponential meets a goal.
    pub fn logarithm_of(&mut self, goal: Option<DrawGoal>) -> NodeId {
        let Some(DrawGoal { like: Some(like), factor, power, .. }) = goal else { return self.source.number(0.0) };
        let ratio = self.source.divide(like, factor);
        let size = self.source.apply(Abs, &[ratio]);
        let logarithm = self.source.apply(Log, &[size]);
        self.source.affine(logarithm, if self.has_linear(factor) { 0.0 } else { power.recip() }, 0.0)
    }

    fn first_unknown(&self, node: NodeId) -> Option<usize> {
        (0..self.values.len()).find(|&at| self.source.parameters_of(node) >> at & 1 == 1 && self.values[at].is_none())
    }

    pub fn is_known(&self, node: NodeId) -> bool {
        self.first_unknown(node).is_none()
    }

    pub fn has_linear(&self, node: NodeId) -> bool {
        self.source.parameters_of(node) & ((1 << self.linear) - 1) != 0
    }

    /// A known node of the source, where each feature has gone `way(graph, feature)` of its way.
    fn at(&mut self, node: NodeId, way: impl Fn(&mut Graph, usize) -> NodeId) -> NodeId {
        self.graph.import(&self.source, node, |graph, node| match node {
            Node::Parameter(at) => self.values[at].or(Some(graph.number(1.0))),
            Node::Variable(feature) => {
                let ([near, whole], way) =
                    ([0, 1].map(|at| graph.parameter(feature * PER_FEATURE + at)), way(graph, feature));
                let distance = graph.multiply(whole, way);
                Some(graph.add(near, distance))
            }
            _ => None,
        })
    }

    /// Draws `node` so that it equals `value` somewhere in the range of the data, or a little outside.
    pub fn draw_location(&mut self, node: NodeId, value: NodeId, is_peak: bool) {
        let Some(parameter) = self.first_unknown(node) else { return };
        let (share, earlier) = (if is_peak { EXTREME_SHARE } else { 0.0 }, self.anchors.len());
        for id in self.source.needed(&[value], &[]) {
            let (Node::Variable(feature), graph) = (self.source.node(id), &mut self.graph) else { continue };
            // The coordinates of a peak in several features go to the extreme row together.
            let is_partner = |anchor: &&(usize, usize, NodeId)| anchor.1 != feature && is_peak;
            let leader = self.anchors[..earlier].last().filter(is_partner).map_or(parameter, |anchor| anchor.0);
            let [uniform, of_leader] = [parameter, leader].map(|at| graph.variable(at - self.linear));
            let skipped = if leader == parameter { share } else { 0.0 };
            let quantile = graph.affine(uniform, 1.1 / (1.0 - skipped), -0.05 - 1.1 * skipped / (1.0 - skipped));
            let [near, whole, extreme] =
                [feature * PER_FEATURE, feature * PER_FEATURE + 1, self.features * PER_FEATURE + 1 + feature]
                    .map(|at| graph.parameter(at));
            let (distance, share) = (graph.subtract(extreme, near), graph.number(share));
            let (to_extreme, usual) = (graph.divide(distance, whole), way_to(graph, feature, quantile));
            let is_extreme = graph.apply(Below, &[of_leader, share]);
            self.anchors.push((parameter, feature, graph.if_else(is_extreme, to_extreme, usual)));
        }
        self.locations |= 1 << parameter;
        let own = self.anchors[earlier..].to_vec();
        let value = self.at(value, |graph, feature| way_of(graph, &own, feature));
        self.solve(node, value, None);
    }

    /// Draws `node`, which is the same in every row, between the sizes that meet the goal on the smallest and on the
    /// largest scale of the data.
    pub fn draw_size(&mut self, node: NodeId, goal: DrawGoal) {
        let Some(parameter) = self.first_unknown(node) else { return };
        let around =
            self.source.parameters_of(goal.factor) | goal.like.map_or(0, |like| self.source.parameters_of(like));
        let anchors = Vec::from_iter(self.anchors.iter().copied().filter(|anchor| around >> anchor.0 & 1 == 1));
        // From the location, or else the near end, a probe goes nowhere, to the closest value, or the whole way.
        let probe = |draws: &mut Self, node: NodeId, which: usize| {
            draws.at(node, |graph, feature| {
                let distance =
                    [graph.number(0.0), graph.parameter(feature * PER_FEATURE + 3), graph.number(1.0)][which];
                let from = way_of(graph, &anchors, feature);
                graph.add(from, distance)
            })
        };
        let is_change = goal.like.is_none() && self.source.varies(goal.factor);
        let [first, second] = [1, 2].map(|which| {
            let (mut factor, base) = (probe(self, goal.factor, which), probe(self, goal.factor, 0));
            factor = if is_change { self.graph.subtract(factor, base) } else { factor };
            let wanted = goal.like.map_or(self.graph.number(goal.changes[which - 1]), |like| probe(self, like, which));
            let ratio = self.graph.divide(wanted, factor);
            self.graph.apply(Abs, &[ratio])
        });

        let graph = &mut self.graph;
        let (uniform, negative) = (graph.variable(parameter - self.linear), graph.number(NEGATIVE_SHARE));
        let [lower, upper] = self.bounds.map(|bounds| bounds[parameter]);
        let (sign, fraction) = if lower >= 0.0 || upper <= 0.0 || self.unsigned >> parameter & 1 == 1 {
            (graph.number(if upper <= 0.0 { -1.0 } else { 1.0 }), uniform)
        } else {
            let is_negative = graph.apply(Below, &[uniform, negative]);
            let down = graph.affine(uniform, -1.0 / NEGATIVE_SHARE, 1.0);
            let up = graph.affine(uniform, 1.0 / (1.0 - NEGATIVE_SHARE), NEGATIVE_SHARE / (NEGATIVE_SHARE - 1.0));
            (graph.affine(is_negative, -2.0, 1.0), graph.if_else(is_negative, down, up))
        };
        let margin = if goal.like.is_some() { LIKENESS.powf(goal.power.abs()) } else { 1.0 };
        let [small, large] =
            [(Operator::Least, margin.recip()), (Operator::Greatest, margin)].map(|(extreme, margin)| {
                let end = graph.binary(extreme, first, second);
                let end = graph.affine(end, margin, 0.0);
                if goal.spacing == Spacing::Even { end } else { graph.apply(Log, &[end]) }
            });
        let span = graph.subtract(large, small);
        let part = graph.multiply(span, fraction);
        let between = graph.add(small, part);
        let logarithm = if goal.spacing == Spacing::Even { graph.apply(Log, &[between]) } else { between };
        let logarithm = graph.affine(logarithm, goal.power.recip(), 0.0);
        // Data that gives no scale, as when a feature is constant, leaves sizes around 1.
        let plain = graph.affine(fraction, 10.0, -5.0);
        let logarithm = finite_or(graph, logarithm, plain);
        let size = graph.apply(Exp, &[logarithm]);
        self.solve(node, size, Some(sign));
    }

    /// Draws the parameters of a node that is the same in every row, so that it has this `value`. With a `sign`, only
    /// the value's size counts, and the parameter gets that sign.
    fn solve(&mut self, node: NodeId, value: NodeId, sign: Option<NodeId>) {
        let Some(parameter) = self.first_unknown(node) else { return };
        let size = self.graph.apply(Abs, &[value]);
        let signed = sign.map_or(value, |sign| self.graph.multiply(sign, size));
        let Node::Apply(primitive, [a, b, _]) = self.source.node(node) else { return self.assign(parameter, signed) };
        let one = self.source.number(1.0);
        let unit = self.like(one);
        if a != b && !self.is_known(b) {
            self.draw_size(a, unit);
        }
        let (unknown, other) = if self.is_known(a) { (b, a) } else { (a, b) };
        let (known, graph) = (self.at(other, |graph, _| graph.number(0.0)), &mut self.graph);
        let (value, sign) = match primitive {
            Multiply if a == b => (graph.apply(Sqrt, &[size]), sign),
            Multiply | Times => (graph.divide(value, known), sign),
            Divide if unknown == a => (graph.multiply(value, known), sign),
            Divide => (graph.divide(known, value), sign),
            Add => (graph.subtract(signed, known), None),
            Subtract if unknown == a => (graph.add(signed, known), None),
            Subtract => (graph.subtract(known, signed), None),
            Negate => (graph.apply(Negate, &[value]), sign),
            Abs => (size, sign),
            Sqrt => (graph.multiply(value, value), None),
            Power => {
                let one = graph.number(1.0);
                let exponent = graph.divide(one, known);
                (graph.apply(Power, &[size, exponent]), None)
            }
            Exp => (graph.apply(Log, &[size]), None),
            Log | Log1p => {
                // The base of a power such as bˣ is more often below 1.
                let exponent = if sign.is_some() { graph.apply(Negate, &[signed]) } else { value };
                (graph.apply(Exp, &[exponent]), None)
            }
            _ => {
                let uniform = graph.variable(parameter - self.linear);
                (graph.affine(uniform, 2.0 * PI, -PI), None)
            }
        };
        self.solve(unknown, value, sign);
    }

    /// A value outside two bounds gives way to one between them, and one outside a single bound is reflected.
    fn assign(&mut self, parameter: usize, mut value: NodeId) {
        let (graph, [lower, upper]) = (&mut self.graph, self.bounds.map(|bounds| bounds[parameter]));
        let uniform = graph.variable(parameter - self.linear);
        let plain = graph.affine(uniform, 4.0, -2.0);
        value = finite_or(graph, value, plain);
        for (bound, beyond) in
            [(lower, Operator::Below), (upper, Operator::Above)].into_iter().filter(|(b, _)| b.is_finite())
        {
            let inside = match (upper - lower).is_finite() {
                true => graph.affine(uniform, upper - lower, lower),
                false => graph.affine(value, -1.0, 2.0 * bound),
            };
            let bound = graph.number(bound);
            let is_beyond = graph.binary(beyond, value, bound);
            value = graph.if_else(is_beyond, inside, value);
        }
        let first = self.features * (PER_FEATURE + 1) + 1 + 2 * (parameter - self.linear);
        let [is_given, given] = [first, first + 1].map(|at| graph.parameter(at));
        self.values[parameter] = Some(graph.if_else(is_given, given, value));
    }
}

/// The fraction of a feature's way at which its last anchor lies, or zero.
fn way_of(graph: &mut Graph, anchors: &[(usize, usize, NodeId)], feature: usize) -> NodeId {
    anchors.iter().rfind(|anchor| anchor.1 == feature).map_or(graph.number(0.0), |anchor| anchor.2)
}

/// The fraction of a feature's way at which it has this quantile.
fn way_to(graph: &mut Graph, feature: usize, quantile: NodeId) -> NodeId {
    let skew = graph.parameter(feature * PER_FEATURE + 2);
    let [part, whole] = [graph.multiply(skew, quantile), skew].map(|exponent| {
        let power = graph.apply(Exp, &[exponent]);
        graph.affine(power, 1.0, -1.0)
    });
    graph.divide(part, whole)
}

fn finite_or(graph: &mut Graph, value: NodeId, other: NodeId) -> NodeId {
    let is_finite = graph.apply(Finite, &[value]);
    graph.if_else(is_finite, value, other)
}
