//! The reference: Newton's method in double-double, with its own functions, sums and factors. It starts where the
//! search ended, and verifies that a strict minimum is there.

use super::{
    CurveModel, CurveRows,
    certificate::{CurveSolution, Verdict, jacobian_change},
    model::{Places, RowSums},
};
use crate::{
    base::{progress::Progress, vectors::length},
    numeric::{
        batch::segments,
        fits::{Route, Status},
        linalg::{
            cholesky_update::inverse_root,
            double_double::{DoubleDouble, Real},
            tolerances::{MAX_CONDITION, RANK_MARGIN, ROUNDOFF, TOLERANCE, negligible_length},
        },
        spec::CurveLoss,
    },
};

/// From a start with two digits, Newton's method has all of them after four steps.
const MAX_STEPS: usize = 12;

/// The rows that are evaluated at a time.
const CHUNK: usize = 256;

/// Replaces a solution with the reference's. `wants_basis` asks for what a sandwich needs.
pub(super) fn refine(
    model: &CurveModel,
    rows: &CurveRows,
    solution: &mut CurveSolution,
    wants_basis: bool,
    progress: &Progress,
) {
    let (columns, start) = (Vec::from_iter(rows.columns(solution.point.fit)), solution.point);
    let (Places { width, gradient, loss, curvature, .. }, zero) = (model.newton.places, DoubleDouble::default());
    let mut point = Vec::from_iter(start.parameters[..width].iter().map(|&value| DoubleDouble::from(value)));
    (solution.route, solution.verdict) = (Route::Reference, Verdict::Failed(Status::NotIdentified));
    let mut lengths = error_lengths(model, &columns, &start.parameters);
    // A parameter whose minimum is within rounding of its bound is held there, whichever sign its gradient has.
    let mut tied = 0_u64;
    for steps in (1..=MAX_STEPS).take_while(|_| progress.proceed().is_ok()) {
        let mut sums = vec![zero; model.newton.places.count];
        each_chunk(&model.newton, &columns, &point, |outputs| {
            for &[a, b, place] in &model.newton.products {
                sums[place] = sums[place] + DoubleDouble::dot(outputs[a], outputs[b]);
            }
        });
        let is_held = |at: usize| {
            let (value, slope) = (point[at].high, sums[gradient + at].high);
            tied >> at & 1 == 1
                || (value <= model.lower[at] && slope <= 0.0)
                || (value >= model.upper[at] && slope >= 0.0)
        };
        let held: u64 = (0..width).map(|at| u64::from(is_held(at)) << at).sum();
        let [root, hessian_root] = [false, true].map(|is_hessian| {
            let entry = |at: usize| match (held >> (at / width) | held >> (at % width)) & 1 {
                0 => sums[at] - if is_hessian { sums[curvature + at] } else { zero },
                _ => f64::from(at / width == at % width).into(),
            };
            let mut root = inverse_root(&Vec::from_iter((0..width * width).map(entry)), width, || true);
            (0..width).filter(|&at| is_held(at)).for_each(|at| root[at * (width + 1)] = zero);
            root
        });
        let mut step = vec![zero; width];
        for column in hessian_root.chunks_exact(width) {
            DoubleDouble::add_multiple(&mut step, DoubleDouble::dot(column, &sums[gradient..]), column);
        }

        let row_length =
            |row: usize| length(&Vec::from_iter(root[row..].iter().step_by(width).map(|entry| entry.high)));
        let (unit_errors, moves) =
            (Vec::from_iter((0..width).map(row_length)), Vec::from_iter(step.iter().map(|s| s.high)));
        let column_length = |at: usize| sums[at * (width + 1)].high.sqrt();
        let over_lengths =
            Vec::from_iter((0..width).map(|at| if is_held(at) { 0.0 } else { column_length(at).recip() }));
        let inflation: f64 = (0..width).map(|at| (unit_errors[at] * column_length(at)).powi(2)).sum();
        // The rank rule, for columns of J that are known to their rounding in f64.
        let (bends, roundings) = lengths.split_at(width * width);
        let magnified: f64 =
            (0..width).map(|at| unit_errors[at] * (column_length(at) + roundings[at]) * ROUNDOFF).sum();
        if !(magnified * RANK_MARGIN < 1.0 && moves.iter().all(|value| value.is_finite())) {
            return;
        }
        let (fall, squares) = (DoubleDouble::dot(&step, &sums[gradient..]).high.abs(), sums[loss].high.abs());
        let has_converged = jacobian_change(bends, &moves, &unit_errors) < TOLERANCE / 10.0
            && fall <= 1e-20 * squares + (1e-5 * solution.input_rounding).powi(2);
        let (is_large, mut is_cut) = (jacobian_change(bends, &moves, &over_lengths) > 0.1, false);
        let mut end = point.clone();
        for (at, (value, &step)) in end.iter_mut().zip(&step).enumerate() {
            *value = *value + step;
            if model.clamp(at, value.high) != value.high {
                (*value, is_cut) = (model.clamp(at, value.high).into(), true);
            }
        }
        for at in (0..width).filter(|at| has_converged && held >> at & 1 == 0) {
            let margin = unit_errors[at] * solution.input_rounding * RANK_MARGIN;
            let is_tied = |bound: &f64| (end[at].high - bound).abs() <= margin;
            if let Some(bound) = [model.lower[at], model.upper[at]].into_iter().find(is_tied) {
                (end[at], tied, is_cut) = (bound.into(), tied | 1 << at, true);
            }
        }
        if has_converged && !is_cut {
            if jacobian_change(bends, &unit_errors, &over_lengths) * solution.input_rounding * RANK_MARGIN < 1.0 {
                solution.point.parameters.iter_mut().zip(end).for_each(|(out, value)| *out = value.high);
                (solution.point.loss, solution.point.passes) = (squares, start.passes + steps);
                (solution.verdict, solution.held) = (Verdict::Certified, held);
                solution.is_perfect =
                    model.loss == CurveLoss::Squares && squares.sqrt() <= negligible_length(solution.input_rounding);
                solution.condition = (inflation + 1.0 - (width - held.count_ones() as usize) as f64).sqrt();
                solution.inverse_root = root.iter().map(|entry| entry.high).collect();
                (solution.residual_error, solution.inverse_error) =
                    (fall.sqrt() + ROUNDOFF * squares.sqrt(), 4.0 * ROUNDOFF);
                solution.basis = if wants_basis { basis(model, &columns, &point, &root) } else { Vec::new() };
            }
            return;
        } else if is_large && inflation < MAX_CONDITION.powi(2) {
            return;
        } else if is_large {
            // The search could not get near a minimum of columns that are so nearly dependent.
            lengths = error_lengths(model, &columns, &Vec::from_iter(end.iter().map(|value| value.high)));
        }
        point = end;
    }
}

/// Hands the outputs of some rows at a time to `visit`.
fn each_chunk(sums: &RowSums, columns: &[&[f64]], point: &[DoubleDouble], mut visit: impl FnMut(&[&[DoubleDouble]])) {
    for rows in segments(0..columns[0].len(), CHUNK) {
        let inputs = Vec::from_iter(columns.iter().map(|column| &column[rows.clone()]));
        visit(&Vec::from_iter(sums.program.evaluate_extended(point, &inputs, rows.len()).chunks_exact(rows.len())));
    }
}

/// The bends and then the roundings of [`Places`], as lengths. Only their sizes matter, so f64 serves.
fn error_lengths(model: &CurveModel, columns: &[&[f64]], point: &[f64]) -> Vec<f64> {
    let (RowSums { program, products, places }, mut outputs) = (&model.closing, Vec::new());
    let mut sums = vec![0.0; places.count];
    for rows in segments(0..columns[0].len(), CHUNK) {
        let inputs = Vec::from_iter(columns.iter().map(|column| &column[rows.clone()]));
        program.evaluate(&point[..places.width], &inputs, rows.len(), &mut outputs);
        let output = |index: usize| &outputs[index * rows.len()..][..rows.len()];
        for &[a, b, place] in products.iter().filter(|[.., place]| *place >= places.bends) {
            sums[place] += f64::dot(output(a), output(b));
        }
    }
    sums[places.bends..].iter().map(|sum| sum.sqrt()).collect()
}

/// The columns of J·U and then r, rounded to f64.
fn basis(model: &CurveModel, columns: &[&[f64]], point: &[DoubleDouble], root: &[DoubleDouble]) -> Vec<f64> {
    let mut out = vec![Vec::new(); point.len() + 1];
    each_chunk(&model.gauss_newton, columns, point, |outputs| {
        for (out, factors) in out.iter_mut().zip(root.chunks_exact(point.len())) {
            let row =
                |row: usize| DoubleDouble::dot_of(factors.iter().copied(), outputs.iter().map(|column| column[row]));
            out.extend((0..outputs[0].len()).map(|at| row(at).high));
        }
        out[point.len()].extend(outputs[point.len()].iter().map(|residual| residual.high));
    });
    out.concat()
}
