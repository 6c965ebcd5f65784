//! A scan's candidates, and each group as a problem for the numeric core.
//!
//! In the design, `each(...)` is a variable whose value is 1. The columns that hold it are then just what a
//! candidate must be multiplied by, and they are coded as in the plain fit.

use super::{
    CodedTerms, Coding, Design, TermColumn, matrices::MatrixSource, observed_levels::observed_levels, sources::Plain,
};
use crate::{
    base::error::Result,
    data::formula::Each,
    numeric::{
        batch::{Batch, Columns},
        drivers::scans::{ScanProblem, ScanRequest, ScanResults},
        fits::Status,
    },
};

/// Gives a number to the name of a term that holds `each(...)`.
pub(crate) type Numbering<'a> = &'a (dyn Fn(String) -> u32 + Sync);

impl Design {
    fn each(&self) -> &Each {
        self.plan.formula.each.as_ref().expect("only a scan has candidates")
    }

    pub fn candidates(&self) -> Columns<'_> {
        match self.each().matrix {
            Some(matrix) => Columns::new(MatrixSource::new(&self.values.matrices[matrix], &self.values.groups)),
            None => Columns::new(Plain { values: &self.values, variables: &self.each().members, targets: false }),
        }
    }

    pub fn candidate_name(&self, candidate: usize) -> &str {
        match self.each().matrix {
            Some(matrix) => self.values.matrices[matrix].variables.value(candidate),
            None => &self.each().members[candidate].label,
        }
    }

    /// The most columns that a candidate has in any layout.
    pub fn candidate_width(&self) -> usize {
        let is_of_candidate = |&&column: &&usize| self.holds_candidate(&self.coding.columns[column]);
        self.coding
            .layouts
            .iter()
            .map(|layout| layout.columns.iter().filter(is_of_candidate).count())
            .fold(1, usize::max)
    }

    fn holds_candidate(&self, column: &TermColumn) -> bool {
        self.plan.formula.terms[column.term].contains(&self.each().variable)
    }

    /// What stands for the candidate in the name of a term.
    pub fn candidate_mark(&self) -> &str {
        &self.plan.formula.variables[self.each().variable].label
    }

    /// A group's problems, each with its targets. There are several only if the targets' gaps hide different levels.
    pub fn problems(&self, group: usize, number: Numbering<'_>) -> Vec<(ScanProblem<'_>, Vec<usize>)> {
        let problem = |(layout, targets)| (self.problem(&self.coding, layout, group, number), targets);
        self.targets_by_layout(group).into_iter().map(problem).collect()
    }

    /// The layouts of a group's fits, each with its targets in order.
    pub fn targets_by_layout(&self, group: usize) -> Vec<(usize, Vec<usize>)> {
        by_layout((0..self.targets()).map(|target| (self.place(group, target).layout, target)))
    }

    fn problem<'a>(
        &'a self,
        coding: &'a Coding,
        layout: usize,
        group: usize,
        number: Numbering<'_>,
    ) -> ScanProblem<'a> {
        let (formula, values, columns) = (&self.plan.formula, &self.values, &coding.layouts[layout].columns);
        if coding.layouts[layout].overfull {
            let terms = vec![number(self.candidate_mark().to_owned())];
            return ScanProblem { terms, imposed_status: Some(Status::TooManyTerms), ..self.over_variables(group) };
        }
        let column = |at: usize| &coding.columns[columns[at]];
        let (multipliers, covariates): (Vec<usize>, _) =
            (0..columns.len()).partition(|&at| self.holds_candidate(column(at)));
        let terms = multipliers.iter().map(|&at| number(column(at).name(formula, &values.levels))).collect();
        let batch = self.of_group(group, Columns::new(CodedTerms { coding, formula, values, columns }));
        ScanProblem {
            group,
            batch,
            covariates,
            multipliers,
            terms,
            candidates: self.candidates(),
            imposed_status: None,
            start: None,
        }
    }

    /// A problem with one covariate for each variable, and then the candidate. Its missing rows are those of any
    /// layout.
    fn over_variables(&self, group: usize) -> ScanProblem<'_> {
        ScanProblem {
            group,
            batch: self.of_group(group, self.variables()),
            covariates: (0..self.plan.formula.variables.len()).collect(),
            multipliers: vec![self.each().variable],
            terms: Vec::new(),
            candidates: self.candidates(),
            imposed_status: None,
            start: None,
        }
    }

    fn of_group<'a>(&'a self, group: usize, terms: Columns<'a>) -> Batch<'a> {
        let rows = self.values.groups.rows_of(group);
        Batch { offsets: [rows.start, rows.end].into(), ..self.batch_over(terms) }
    }

    /// Adds the plain fits of one candidate, each with the levels that the candidate's gaps leave it.
    pub fn fit_plainly(
        &self,
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        candidate: usize,
        targets: &[usize],
        number: Numbering<'_>,
        results: &mut ScanResults,
    ) -> Result<()> {
        let (formula, levels) = (&self.plan.formula, &self.values.levels);
        if levels.iter().all(Option::is_none) || !problem.has_gaps(candidate) {
            return problem.fit(request, candidate, targets, results);
        }
        let (seen, layouts) = observed_levels(
            &self.over_variables(problem.group).plain(candidate, targets),
            formula,
            &self.values,
            self.plan.roles.uninformative,
        );
        let coding = Coding::new(formula, levels, seen);
        for (layout, targets) in
            by_layout(layouts.into_iter().map(|layout| layout as usize).zip(targets.iter().copied()))
        {
            let recoded = self.problem(&coding, layout, problem.group, number);
            // Missing values can only remove columns, so an equal count means the same columns, and the same starting
            // values apply.
            let start = problem.start.clone().filter(|_| recoded.batch.coefficients() == problem.batch.coefficients());
            ScanProblem { start, ..recoded }.fit(request, candidate, &targets, results)?;
        }
        Ok(())
    }
}

fn by_layout(targets: impl Iterator<Item = (usize, usize)>) -> Vec<(usize, Vec<usize>)> {
    let mut all: Vec<_> = targets.collect();
    all.sort_by_key(|(layout, _)| *layout);
    all.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0, same.iter().map(|(_, target)| *target).collect())).collect()
}
