//! A curve compiled for fitting: the programs that give each row's residual and derivatives, and the sums to take.

use super::{starts::StartRule, symmetry::Symmetries};
use crate::numeric::{
    expression::{Graph, Node, NodeId, Primitive, Program},
    spec::{Curve, CurveLoss, Start},
};

/// Added to a Poisson mean, so that a mean of zero is no obstacle where the count is zero too.
const LEAST_MEAN: f64 = 1e-150;

/// Its parameters are numbered with the linear ones first, and its variables are the curve's `features`.
pub(crate) struct CurveModel {
    pub graph: Graph,
    pub root: NodeId,
    pub loss: CurveLoss,
    /// Each parameter's place among the coefficients.
    pub order: Vec<usize>,
    /// The number of parameters in which the curve is linear.
    pub linear: usize,
    /// The linear parameters whose columns of the Jacobian never change, a bit for each.
    pub fixed_columns: u64,
    pub lower: Vec<f64>,
    pub upper: Vec<f64>,
    pub given: Vec<Start>,
    /// From a batch's terms to the largest parts of the curve that have no parameter, such as log(dose).
    pub features: Program,
    /// Least squares in the linear parameters alone, at [`Self::origin`].
    pub screen: RowSums,
    pub gauss_newton: RowSums,
    pub newton: RowSums,
    pub closing: RowSums,
    pub symmetries: Symmetries,
    pub starts: StartRule,
}

/// A program on the features, the target and the root of the weight, and the sums of products of its outputs. The first
/// outputs are the weighted Jacobian J and residual r, so that a Poisson curve is summed as least squares is.
pub(crate) struct RowSums {
    pub program: Program,
    /// Two outputs, and the place of the sum of their products. All other sums are zero.
    pub products: Vec<[usize; 3]>,
    pub places: Places,
}

/// Where each sum is, for so many parameters. Matrices are square and by column, with only their lower triangle written.
#[derive(Clone, Copy)]
pub(crate) struct Places {
    pub width: usize,
    /// JᵀJ comes first, and then Jᵀr.
    pub gradient: usize,
    /// The sum of squares, or the deviance.
    pub loss: usize,
    /// JᵀJ less the Hessian of half the loss.
    pub curvature: usize,
    /// ‖∂Jᵢ/∂θⱼ‖².
    pub bends: usize,
    /// The squared lengths of the rounding errors of each column of J and then of r, over u². Then ‖r‖².
    pub roundings: usize,
    pub count: usize,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Detail {
    Slopes,
    Curvature,
    Errors,
}

impl CurveModel {
    pub fn new(curve: &Curve, loss: CurveLoss) -> Self {
        let (mut source, width) = (Graph::clone(&curve.graph), curve.parameters());
        let linear_set = source.linear_parameters(curve.root, width);
        let mut order = Vec::from_iter(0..width);
        order.sort_by_key(|parameter| linear_set >> parameter & 1 == 0);
        let linear = linear_set.count_ones() as usize;

        let mut features = Vec::new();
        for id in source.needed(&[curve.root], &[]).into_iter().filter(|&id| source.parameters_of(id) != 0) {
            features
                .extend(source.operands(id).iter().filter(|&&id| source.varies(id) && source.parameters_of(id) == 0));
        }
        features.sort();
        features.dedup();
        let mut graph = Graph::default();
        let root = graph.import(&source, curve.root, |graph, node| match node {
            Node::Parameter(index) => order.iter().position(|&own| own == index).map(|at| graph.parameter(at)),
            _ => features.iter().position(|&id| source.node(id) == node).map(|at| graph.variable(at)),
        });

        let [lower, upper] =
            [&curve.lower, &curve.upper].map(|bounds| Vec::from_iter(order.iter().map(|&at| bounds[at])));
        let shape = [width, features.len()];
        let slopes = Vec::from_iter((0..width).map(|parameter| graph.derivative(root, parameter)));
        let at_origin = graph.import(&graph.clone(), root, |graph, node| match node {
            Node::Parameter(at) if at < linear => Some(graph.number(0.0_f64.max(lower[at]).min(upper[at]))),
            _ => None,
        });
        let symmetries = Symmetries::find(&mut graph, root, shape, linear);
        let [gauss_newton, newton, closing] = [Detail::Slopes, Detail::Curvature, Detail::Errors]
            .map(|detail| RowSums::new(&mut graph, (root, &slopes), shape, loss, detail));
        Self {
            screen: RowSums::new(&mut graph, (at_origin, &slopes[..linear]), shape, CurveLoss::Squares, Detail::Slopes),
            starts: StartRule::new(&graph, root, shape, linear, [&lower, &upper], &symmetries),
            fixed_columns: (0..linear).map(|at| u64::from(graph.parameters_of(slopes[at]) == 0) << at).sum(),
            given: order.iter().map(|&at| curve.starts[at]).collect(),
            features: Program::new(&mut source, [0, curve.variables], &features),
            gauss_newton,
            newton,
            closing,
            symmetries,
            graph,
            root,
            loss,
            order,
            linear,
            lower,
            upper,
        }
    }

    pub fn width(&self) -> usize {
        self.order.len()
    }

    /// The number of columns in a fit's rows: the features, the target and the root of the weight.
    pub fn columns(&self) -> usize {
        self.features.outputs.len() + 2
    }

    /// The value of a parameter that is nearest to `value` and within its bounds.
    pub fn clamp(&self, parameter: usize, value: f64) -> f64 {
        if value.is_nan() { value } else { value.max(self.lower[parameter]).min(self.upper[parameter]) }
    }

    /// Where the screen evaluates a linear parameter.
    pub fn origin(&self, parameter: usize) -> f64 {
        self.clamp(parameter, 0.0)
    }
}

impl RowSums {
    fn new(
        graph: &mut Graph,
        (value, slopes): (NodeId, &[NodeId]),
        [parameters, features]: [usize; 2],
        loss: CurveLoss,
        detail: Detail,
    ) -> Self {
        let (width, zero) = (slopes.len(), graph.number(0.0));
        let (gradient, curvature) = (width * width, width * width + width + 1);
        let (bends, roundings) = (curvature + width * width, curvature + 2 * width * width);
        let count = [curvature, bends, roundings + width + 2][detail as usize];
        let places = Places { width, gradient, loss: curvature - 1, curvature, bends, roundings, count };

        let (target, root_weight) = (graph.variable(features), graph.variable(features + 1));
        let (difference, mean) = (graph.subtract(target, value), graph.affine(value, 1.0, LEAST_MEAN));
        let factor = match loss {
            CurveLoss::Squares => root_weight,
            CurveLoss::Poisson => {
                let spread = graph.apply(Primitive::Sqrt, &[mean]);
                graph.divide(root_weight, spread)
            }
        };
        let mut outputs = Vec::from_iter(slopes.iter().chain([&difference]).map(|&id| graph.multiply(factor, id)));
        let (columns, residual) = (outputs.clone(), outputs[width]);
        let mut products = Vec::new();
        let mut sum = |a: NodeId, b: NodeId, place: usize| {
            if a != zero && b != zero {
                let [a, b] = [a, b].map(|id| {
                    outputs.iter().position(|&known| known == id).unwrap_or_else(|| {
                        outputs.push(id);
                        outputs.len() - 1
                    })
                });
                products.push([a, b, place]);
            }
        };
        let one = graph.number(1.0);
        let reciprocal = if loss == CurveLoss::Poisson { graph.divide(one, mean) } else { zero };
        if loss == CurveLoss::Poisson {
            // The deviance is 2·Σ w·(y·ln(y/μ) − (y − μ)).
            let excess = graph.divide(difference, mean);
            let logarithm = graph.apply(Primitive::Log1p, &[excess]);
            let term = graph.apply(Primitive::Times, &[target, logarithm]);
            let (half, weight) = (graph.subtract(term, difference), graph.multiply(root_weight, root_weight));
            sum(half, graph.affine(weight, 2.0, 0.0), places.loss);
        } else {
            sum(residual, residual, places.loss);
        }
        for j in 0..width {
            sum(columns[j], residual, gradient + j);
            for i in j..width {
                sum(columns[i], columns[j], j * width + i);
                if detail >= Detail::Curvature {
                    // Poisson's weight 1/μ has a derivative too. The Hessian has all of it, and a column of J half.
                    let (second, relative) = (graph.derivative(slopes[j], i), graph.multiply(slopes[i], reciprocal));
                    let of_weight = graph.multiply(slopes[j], relative);
                    let [whole, bend] = [-1.0, -0.5].map(|share| {
                        let term = graph.affine(of_weight, share, 0.0);
                        let total = graph.add(second, term);
                        graph.multiply(factor, total)
                    });
                    sum(whole, residual, curvature + j * width + i);
                    sum(bend, if detail == Detail::Errors { bend } else { zero }, bends + j * width + i);
                }
            }
        }
        if detail == Detail::Errors {
            for (at, &column) in columns.iter().enumerate() {
                let error = graph.rounding(column);
                sum(error, error, roundings + at);
            }
            sum(residual, residual, roundings + width + 1);
        }
        Self { program: Program::new(graph, [parameters, features + 2], &outputs), products, places }
    }
}
