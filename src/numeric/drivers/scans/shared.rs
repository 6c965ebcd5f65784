//! What all of a cohort's pairs share: the basis, and the targets' residuals on it.

use super::{
    Found, Problem, Request,
    basis::{Basis, Gaps},
    candidates::Multipliers,
    pair::Target,
    panel::ColumnPanel,
    rows::{Rows, Staged},
};
use crate::{
    base::{distributions::StudentT, error::Result, parallel::spread},
    numeric::{batch::Columns, fits::Status},
};

/// Values that are worth a task of their own.
pub(super) const TASK_VALUES: usize = 1 << 16;

pub(super) struct Shared {
    pub rows: Rows,
    pub basis: Basis,
    pub multipliers: Multipliers,
    pub coefficients: usize,
    pub residuals: ColumnPanel,
    pub targets: Vec<Residual>,
    /// No pair with a smaller t statistic is a hit.
    pub least: Option<f64>,
}

pub(super) struct Residual {
    staged: Staged,
    pub gaps: Vec<u32>,
    pub leverage: f64,
}

impl Shared {
    pub fn new(problem: &Problem<'_>, request: Request<'_>, weights: &[f64], targets: &[usize]) -> Option<Self> {
        let (batch, rows) = (&problem.batch, Rows::new(weights));
        let (first, coefficients) = (usize::from(batch.intercept), batch.coefficients());
        (rows.usable > coefficients).then_some(())?;
        let stage = |columns: &Columns<'_>, column: usize, out: &mut [f64], gaps: &mut _| {
            columns.0.read(column..column + 1, problem.rows(), &mut out[..rows.all]);
            let shift = if batch.intercept { rows.shift(out) } else { 0.0 };
            rows.stage(out, shift, None, columns.0.epsilon(column), gaps)
        };
        let (mut axes, mut staged) = (ColumnPanel::new(rows.all, first + problem.covariates.len()), Vec::new());
        staged.extend(batch.intercept.then(|| Basis::intercept(&rows, axes.column_mut(0))));
        for (at, &term) in problem.covariates.iter().enumerate() {
            staged.push(stage(&batch.terms, term, axes.column_mut(first + at), &mut Vec::new()));
        }
        let basis = Basis::new(axes, &staged, &batch.progress)?;

        let mut residuals = ColumnPanel::new(rows.all, targets.len());
        let height = residuals.height();
        let residual = |(scratch, shares): &mut (Gaps, Vec<f64>), (values, &target): (&mut [f64], &usize)| {
            let mut gaps = Vec::new();
            let mut staged = stage(&batch.targets, target, values, &mut gaps);
            match scratch.set(&basis, &gaps) {
                true => staged.square = basis.residualise(values, scratch, shares),
                false => staged.length = f64::NAN,
            }
            // Its own gaps magnify what its residuals lose.
            staged.length /= (1.0 - scratch.leverage).sqrt();
            Residual { staged, gaps, leverage: scratch.leverage }
        };
        let each =
            spread(residuals.values_mut().chunks_mut(height).zip(targets)).at_least(TASK_VALUES.div_ceil(height));
        let targets = each.map_with(Default::default, residual);

        let multipliers = Multipliers::new(problem, &rows);
        // Clusters can give a test more degrees of freedom than the residuals have.
        let df = (rows.usable - if batch.clusters.is_some() { 1 } else { basis.rank + multipliers.len() }) as f64;
        let least = request.max_p.map(|max_p| least_statistic(StudentT::new(df), max_p));
        Some(Self { rows, basis, multipliers, coefficients, residuals, targets, least })
    }

    /// Counts so many of a candidate's pairs, which together lack `dropped_rows`, as ordinary fits and no hits.
    pub fn rule_out(&self, problem: &Problem<'_>, pairs: usize, dropped_rows: usize, found: &mut Found) -> Result<()> {
        found.count(if self.basis.is_collinear { Status::Collinear } else { Status::Ok }, pairs, dropped_rows);
        problem.terms.iter().for_each(|&term| found.count_unlisted(term, pairs));
        problem.batch.progress.advance(pairs)
    }

    #[inline]
    pub fn target(&self, at: usize) -> Target<'_> {
        let Residual { staged, gaps, .. } = &self.targets[at];
        Target { values: self.residuals.column(at), staged: *staged, gaps }
    }
}

/// A little less than the t whose p-value is `max_p`. Fewer degrees of freedom need a greater one.
fn least_statistic(student: StudentT, max_p: f64) -> f64 {
    let (mut low, mut high) = (1e-3_f64, 1e6);
    for _ in 0..16 {
        let middle = (low * high).sqrt();
        *(if student.two_sided(middle) > max_p { &mut low } else { &mut high }) = middle;
    }
    (low - 1e-3) * (1.0 - 1e-6)
}
