//! Groups a problem's targets by their patterns of missing rows.

use super::{MissingnessPattern, ScanProblem, ScanRequest, residuals::TASK_VALUES};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::device::Device,
};

/// A target that lacks more than one in so many of the others' rows is faster with a basis of its own.
const FEW_GAPS: usize = 16;

/// Up to so many such patterns each get a basis. More do only where a basis takes less memory than their targets.
const FEW_PATTERNS: usize = 8;

/// Prepares the scan of some of a problem's `targets`, which are in order.
pub(crate) fn missingness_patterns(
    problem: &ScanProblem<'_>,
    request: ScanRequest<'_>,
    targets: Vec<usize>,
) -> Result<Vec<MissingnessPattern>> {
    let (batch, rows) = (&problem.batch, problem.rows());
    // The plain fit handles the negative variances of clusters in two ways, CR2 and AR(1) errors, and the robust errors
    // of a fit with effects.
    let is_two_way = batch.clusters.as_ref().is_some_and(|codes| codes.width() > 1);
    let has_effects = batch.effects.is_some();
    let needs_plain_errors =
        is_two_way || request.spec.errors.estimates_freedom() || (has_effects && request.spec.is_robust());
    let is_linear = request.spec.is_least_squares() && !needs_plain_errors && problem.imposed_status.is_none();
    if !is_linear || request.solver.device() == Device::Reference || rows.is_empty() {
        return Ok(vec![MissingnessPattern::plain(targets)]);
    }
    let (mut weights, mut values) = (vec![1.0; rows.len()], vec![0.0; rows.len()]);
    batch.weights.iter().for_each(|source| source.0.read(0..1, rows.clone(), &mut weights));
    for term in 0..batch.terms.width() {
        batch.terms.0.read(term..term + 1, rows.clone(), &mut values);
        for (weight, value) in weights.iter_mut().zip(&values) {
            *weight = if value.is_finite() && weight.is_finite() { *weight } else { 0.0 };
        }
    }
    if weights.iter().any(|weight| *weight < 0.0) {
        return Ok(vec![MissingnessPattern::plain(targets)]);
    }

    // For each target, a bit for each row that it lacks and could otherwise use.
    let words = rows.len().div_ceil(64);
    let mut missing = vec![0_u64; words * targets.len()];
    let each = spread(missing.chunks_mut(words).zip(&targets)).at_least(TASK_VALUES.div_ceil(rows.len()));
    each.try_map_with(
        || vec![0.0; rows.len()],
        |values, (bits, &target)| {
            batch.targets.0.read(target..target + 1, rows.clone(), values);
            for ((bits, values), weights) in bits.iter_mut().zip(values.chunks(64)).zip(weights.chunks(64)) {
                if values.iter().fold(false, |any, value| any | !value.is_finite()) {
                    let lacks = values.iter().zip(weights).map(|(value, weight)| !value.is_finite() && *weight > 0.0);
                    *bits = lacks.zip(0..).fold(0, |bits, (lacks, at)| bits | u64::from(lacks) << at);
                }
            }
            batch.progress.proceed()
        },
    )?;
    let pattern = |at: &usize| &missing[at * words..][..words];
    let common_gaps = |members: &[usize]| -> Vec<u64> {
        (0..words).map(|word| members.iter().fold(!0, |bits, at| bits & pattern(at)[word])).collect()
    };
    let count = |bits: &[u64]| bits.iter().map(|bits| bits.count_ones() as usize).sum::<usize>();

    let all: Vec<usize> = (0..targets.len()).collect();
    let common = count(&common_gaps(&all));
    // With effects, only targets that lack the very same rows can share a projection.
    let usable = weights.iter().filter(|weight| **weight > 0.0).count() - common;
    let max_gaps = common + if has_effects { 0 } else { usable / FEW_GAPS };
    let (mut main, mut others): (Vec<usize>, Vec<usize>) = all.iter().partition(|at| count(pattern(at)) <= max_gaps);
    others.sort_by_key(pattern);
    let patterns: Vec<&[usize]> = others.chunk_by(|a, b| pattern(a) == pattern(b)).collect();
    let is_apart = |same: &&[usize]| patterns.len() <= FEW_PATTERNS || same.len() > batch.coefficients();
    let mut plain = Vec::new();
    let rare = if has_effects { &mut plain } else { &mut main };
    rare.extend(patterns.iter().filter(|same| !is_apart(same)).copied().flatten());
    rare.sort_unstable();
    let plain = (!plain.is_empty()).then(|| MissingnessPattern::plain(plain.iter().map(|&at| targets[at]).collect()));

    let prepare = |members: &[usize]| {
        let (mut weights, lacking) = (weights.clone(), common_gaps(members));
        (0..rows.len()).filter(|row| lacking[row / 64] >> (row % 64) & 1 != 0).for_each(|row| weights[row] = 0.0);
        MissingnessPattern::new(problem, request, &mut weights, members.iter().map(|&at| targets[at]).collect())
    };
    let apart = patterns.iter().copied().filter(is_apart);
    std::iter::once(&main[..]).filter(|main| !main.is_empty()).chain(apart).map(prepare).chain(plain.map(Ok)).collect()
}
