//! Random expressions: their derivatives and their rounding against extra precision.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Function, Graph, NodeId, Operator, Program};
use crate::numeric::linalg::{double_double::DoubleDouble, tolerances::ROUNDOFF};

const PARAMETERS: usize = 3;

fn random_expression(graph: &mut Graph, random: &mut Xoshiro256PlusPlus, depth: usize) -> NodeId {
    use Operator::*;
    let choice = random.random_range(if depth == 0 { 0..4 } else { 2..12 });
    let mut operand = |random: &mut Xoshiro256PlusPlus| random_expression(graph, random, depth - 1);
    match choice {
        0 | 1 => graph.parameter(random.random_range(0..PARAMETERS)),
        2 => graph.variable(0),
        3 => graph.number([1.0, 2.0, 3.0, 0.5, -1.0, -2.0, 0.3][random.random_range(0..7)]),
        4..7 => {
            let a = operand(random);
            graph.unary(Function::NAMED[random.random_range(0..Function::NAMED.len())].1, a)
        }
        _ => {
            let (a, b) = (operand(random), operand(random));
            graph.binary([Add, Subtract, Multiply, Divide, Power, Least, Greatest][random.random_range(0..7)], a, b)
        }
    }
}

#[test]
fn derivatives_and_rounding_agree_with_extra_precision() {
    const STEP: f64 = 1.0 / (1_u64 << 30) as f64;
    let (mut random, mut compared) = (Xoshiro256PlusPlus::seed_from_u64(1), 0);
    for case in 0..3000 {
        let mut graph = Graph::default();
        let root = random_expression(&mut graph, &mut random, 4);
        let [i, j] = [(); 2].map(|()| random.random_range(0..PARAMETERS));
        let first = graph.derivative(root, i);
        let second = graph.derivative(first, j);
        let roundings = [root, first, second].map(|id| graph.rounding(id));
        let program = Program::new(&mut graph, [PARAMETERS, 1], &[[root, first, second], roundings].concat());
        let (point, x) = ([(); PARAMETERS].map(|()| random.random_range(0.2..2.0)), [random.random_range(0.2..2.0)]);
        let exact_at = |moved: usize, step: f64| {
            let point = [0, 1, 2].map(|at| DoubleDouble::sum(point[at], if at == moved { step } else { 0.0 }));
            program.evaluate_extended(&point, &[&x], 1)
        };
        let (exact, mut plain) = (exact_at(0, 0.0), Vec::new());
        program.evaluate(&point, &[&x], 1, &mut plain);
        if !plain.iter().all(|value| value.abs() < 1e4) {
            continue;
        }
        compared += usize::from(plain[2] != 0.0);
        for order in 0..3 {
            let error = (exact[order] - plain[order].into()).high.abs();
            assert!(error <= 4.0 * ROUNDOFF * plain[3 + order] + 1e-24, "case {case}: {plain:?} against {exact:?}");
        }
        for (order, moved) in [i, j].into_iter().enumerate() {
            let slope = (exact_at(moved, STEP)[order] - exact_at(moved, -STEP)[order]).high / (2.0 * STEP);
            let wanted = exact[order + 1].high;
            assert!((slope - wanted).abs() <= 1e-12 * (1.0 + plain[4 + order]), "case {case}: {wanted} is not {slope}");
        }
    }
    assert!(compared > 300, "{compared}");
}

#[test]
fn each_function_is_the_formulas_own_over_its_whole_range() {
    let sizes = [0.0, 1e-310, 1e-9, 0.3, 1.0, 2.5, 7.0, 22.0, 250.0, 400.0, 800.0, 3e6, 1e200, f64::INFINITY, f64::NAN];
    let x = Vec::from_iter(sizes.into_iter().flat_map(|size| [size, -size]));
    for (name, function) in Function::NAMED {
        let mut graph = Graph::default();
        let variable = graph.variable(0);
        let root = graph.unary(function, variable);
        let (mut wanted, mut found) = (x.clone(), Vec::new());
        function.apply(&mut wanted);
        Program::new(&mut graph, [0, 1], &[root]).evaluate(&[], &[&x], x.len(), &mut found);
        for ((x, wanted), found) in x.iter().zip(wanted).zip(found) {
            let is_same = found == wanted || (found.is_nan() && wanted.is_nan());
            assert!(is_same || (found - wanted).abs() <= 1e-13 * wanted.abs() + 1e-130, "{name}({x}) is not {found}");
        }
    }
}

#[test]
fn a_power_of_zero_has_the_limit_as_its_derivative() {
    let mut graph = Graph::default();
    let (x, [scale, power]) = (graph.variable(0), [0, 1].map(|at| graph.parameter(at)));
    let ratio = graph.binary(Operator::Divide, x, scale);
    let (root, mut found) = (graph.binary(Operator::Power, ratio, power), Vec::new());
    Program::with_gradient(&graph, [2, 1], root).evaluate(&[2.0, 0.7], &[&[0.0]], 1, &mut found);
    assert_eq!(found, [0.0; 3]);
}
