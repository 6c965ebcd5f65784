//! Prepares the columns of a few candidates at a time.

use std::ops::Range;

use super::{
    ScanProblem,
    panel::ColumnPanel,
    residuals::ResidualTargets,
    rows::{ColumnNorms, ScanRows},
};
use crate::{base::progress::Progress, numeric::projection::Projection};

/// What a problem's candidates are multiplied by.
pub(super) struct Multipliers {
    /// Each times the roots of the weights, unless there are effects, which are absorbed before weighting.
    scales: ColumnPanel,
    kinds: Vec<MultiplierKind>,
}

struct MultiplierKind {
    is_one: bool,
    epsilon: f64,
}

impl Multipliers {
    pub fn new(problem: &ScanProblem<'_>, rows: &ScanRows) -> Self {
        let is_weighted = problem.batch.effects.is_none();
        let (terms, mut scales) = (&problem.batch.terms.0, ColumnPanel::new(rows.all, problem.multipliers.len()));
        let kind = |(at, &term): (usize, &usize)| {
            let column = scales.column_mut(at);
            terms.read(term..term + 1, problem.rows(), &mut column[..rows.all]);
            for (value, root) in column.iter_mut().zip(rows.roots()) {
                *value = if *root > 0.0 { *value * if is_weighted { *root } else { 1.0 } } else { 0.0 };
            }
            MultiplierKind { is_one: column == rows.roots(), epsilon: terms.epsilon(term) }
        };
        let kinds = problem.multipliers.iter().enumerate().map(kind).collect();
        Self { scales, kinds }
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }
}

/// The columns of some candidates, one candidate after another.
pub(super) struct CandidateBlock<'a> {
    projection: Option<Projection<'a>>,
    pub panel: ColumnPanel,
    pub norms: Vec<ColumnNorms>,
    /// The rows that each lacks, and where those end.
    gaps: Vec<u32>,
    ends: Vec<usize>,
}

impl<'a> CandidateBlock<'a> {
    /// With room for so many columns.
    pub fn new(shared: &'a ResidualTargets, columns: usize, progress: &'a Progress) -> Self {
        let projection = shared.effects.as_ref().map(|effects| effects.projection(progress));
        Self {
            projection,
            panel: ColumnPanel::new(shared.rows.all, columns),
            norms: Vec::new(),
            gaps: Vec::new(),
            ends: Vec::new(),
        }
    }

    pub fn prepare(
        &mut self,
        problem: &ScanProblem<'_>,
        ResidualTargets { rows, multipliers, .. }: &ResidualTargets,
        candidates: Range<usize>,
    ) {
        let (source, width, height) = (&problem.candidates.0, multipliers.len(), self.panel.height());
        let mut other_gaps = Vec::new();
        self.norms.clear();
        self.gaps.clear();
        self.ends.clear();
        for (candidate, columns) in candidates.zip(self.panel.values_mut().chunks_exact_mut(width * height)) {
            source.read(candidate..candidate + 1, problem.rows(), &mut columns[..rows.all]);
            (1..width).for_each(|at| columns.copy_within(..height, at * height));
            let (shift, epsilon, start) = (rows.shift(columns), source.epsilon(candidate), self.gaps.len());
            for (at, (values, kind)) in columns.chunks_exact_mut(height).zip(&multipliers.kinds).enumerate() {
                if let Some(projection) = &self.projection {
                    values
                        .iter_mut()
                        .zip(multipliers.scales.column(at))
                        .for_each(|(value, multiplier)| *value *= multiplier);
                    self.norms.push(rows.absorb(projection, values, epsilon.max(kind.epsilon)));
                    continue;
                }
                // A product keeps its offset, as in the plain fit, whose status may depend on that.
                let (shift, scales) =
                    (if kind.is_one && problem.batch.intercept { shift } else { 0.0 }, multipliers.scales.column(at));
                other_gaps.clear();
                let gaps = if at == 0 { &mut self.gaps } else { &mut other_gaps };
                let norms =
                    rows.prepare(values, shift, (!kind.is_one).then_some(scales), epsilon.max(kind.epsilon), gaps);
                // A product that overflows has gaps of its own.
                let agrees = at == 0 || other_gaps == self.gaps[start..];
                self.norms.push(if agrees { norms } else { ColumnNorms { length: f64::NAN, ..norms } });
            }
            self.ends.push(self.gaps.len());
        }
    }

    /// The gaps of the candidate at this place.
    pub fn gaps(&self, at: usize) -> &[u32] {
        &self.gaps[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]]
    }
}
