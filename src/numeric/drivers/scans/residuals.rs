//! What the pairs of one missingness pattern share: the basis, and the targets' residuals on it.

use super::{
    ScanProblem, ScanRequest, ScanResults,
    basis::{CovariateBasis, DowndatedBasis},
    candidates::Multipliers,
    effects::ScanEffects,
    pair::TargetResiduals,
    panel::ColumnPanel,
    rows::{ColumnNorms, ScanRows},
};
use crate::{
    base::{distributions::StudentT, error::Result, parallel::spread},
    numeric::{batch::Columns, fits::Status},
};

/// Values that are worth a task of their own.
pub(super) const TASK_VALUES: usize = 1 << 16;

pub(super) struct ResidualTargets {
    pub rows: ScanRows,
    pub effects: Option<ScanEffects>,
    pub basis: CovariateBasis,
    pub multipliers: Multipliers,
    /// Those of a pair's fit with the effects' dummies, and how many of them are not collinear.
    pub coefficients: usize,
    pub rank: usize,
    pub residuals: ColumnPanel,
    pub targets: Vec<ResidualSummary>,
    /// No pair with a smaller t statistic is a hit.
    pub min_statistic: Option<f64>,
}

pub(super) struct ResidualSummary {
    norms: ColumnNorms,
    pub gaps: Vec<u32>,
    pub leverage: f64,
}

impl ResidualTargets {
    pub fn new(
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        weights: &mut [f64],
        targets: &[usize],
    ) -> Option<Self> {
        let (batch, effects) = (&problem.batch, ScanEffects::new(&problem.batch, targets[0], weights));
        let (rows, absorbed) = (ScanRows::new(weights), effects.as_ref().map_or(0, |effects| effects.rank));
        let (first, coefficients) = (usize::from(batch.intercept), batch.coefficients() + absorbed);
        (rows.usable > coefficients).then_some(())?;
        let projection = effects.as_ref().map(|effects| effects.projection(&batch.progress));
        let prepare = |columns: &Columns<'_>, column: usize, out: &mut [f64], gaps: &mut _| {
            columns.0.read(column..column + 1, problem.rows(), &mut out[..rows.all]);
            if let Some(projection) = &projection {
                return rows.absorb(projection, out, columns.0.epsilon(column));
            }
            let shift = if batch.intercept { rows.shift(out) } else { 0.0 };
            rows.prepare(out, shift, None, columns.0.epsilon(column), gaps)
        };
        let (mut axes, mut norms) = (ColumnPanel::new(rows.all, first + problem.covariates.len()), Vec::new());
        norms.extend(batch.intercept.then(|| CovariateBasis::intercept(&rows, axes.column_mut(0))));
        for (at, &term) in problem.covariates.iter().enumerate() {
            norms.push(prepare(&batch.terms, term, axes.column_mut(first + at), &mut Vec::new()));
        }
        let basis = CovariateBasis::new(axes, &norms, &batch.progress)?;

        let mut residuals = ColumnPanel::new(rows.all, targets.len());
        let height = residuals.height();
        let residual = |(scratch, coordinates): &mut (DowndatedBasis, Vec<f64>),
                        (values, &target): (&mut [f64], &usize)| {
            let mut gaps = Vec::new();
            let mut norms = prepare(&batch.targets, target, values, &mut gaps);
            match scratch.set(&basis, &gaps) {
                true => norms.square = basis.residualise(values, scratch, coordinates),
                false => norms.length = f64::NAN,
            }
            // The target's own gaps magnify the error of its residuals by up to 1/√(1 − their leverage).
            norms.length /= (1.0 - scratch.leverage).sqrt();
            ResidualSummary { norms, gaps, leverage: scratch.leverage }
        };
        let each =
            spread(residuals.values_mut().chunks_mut(height).zip(targets)).at_least(TASK_VALUES.div_ceil(height));
        let targets = each.map_with(Default::default, residual);

        let multipliers = Multipliers::new(problem, &rows);
        let rank = absorbed + basis.rank + multipliers.len();
        // Clusters can give a test more degrees of freedom than the residuals have.
        let df = (rows.usable - if batch.clusters.is_some() { 1 } else { rank }) as f64;
        let min_statistic = request.max_p.map(|max_p| min_statistic(StudentT::new(df), max_p));
        Some(Self { rows, effects, basis, multipliers, coefficients, rank, residuals, targets, min_statistic })
    }

    /// Counts so many of a candidate's pairs, which together lack `dropped_rows`, as ordinary fits and no hits.
    pub fn rule_out(
        &self,
        problem: &ScanProblem<'_>,
        pairs: usize,
        dropped_rows: usize,
        results: &mut ScanResults,
    ) -> Result<()> {
        results.count(if self.basis.is_collinear { Status::Collinear } else { Status::Ok }, pairs, dropped_rows);
        problem.terms.iter().for_each(|&term| results.count_unlisted(term, pairs));
        problem.batch.progress.advance(pairs)
    }

    #[inline]
    pub fn target(&self, at: usize) -> TargetResiduals<'_> {
        let ResidualSummary { norms, gaps, .. } = &self.targets[at];
        TargetResiduals { values: self.residuals.column(at), norms: *norms, gaps }
    }
}

/// A little less than the t whose p-value is `max_p`. Fewer degrees of freedom need a greater one.
fn min_statistic(student: StudentT, max_p: f64) -> f64 {
    let (mut low, mut high) = (1e-3_f64, 1e6);
    for _ in 0..16 {
        let middle = (low * high).sqrt();
        *(if student.two_sided(middle) > max_p { &mut low } else { &mut high }) = middle;
    }
    (low - 1e-3) * (1.0 - 1e-6)
}
