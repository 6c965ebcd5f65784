//! The memory that fitting some rows takes.

use crate::{
    base::memory::SPARE,
    data::{
        design::Plan,
        input::Piece,
        labels::hash_rows,
        sizes::{ARRAY_BYTES, plain_bytes},
    },
    model::options::{Settings, Window},
    numeric::{batch::MAX_TERMS, fits::Declaration, spec::Depth},
};

/// The fixed bytes for each column: its names, its entry in the formula and its array headers.
const COLUMN_BYTES: usize = 1200;

/// The fixed bytes for each variable of a matrix that the formula lists.
const VARIABLE_BYTES: usize = 400;

/// The bytes that the reference solver takes on one thread for each pair of terms.
const PAIR_BYTES: usize = 128;

/// Estimates the number of distinct hashes from the `SKETCH` smallest (a k-minimum-values sketch; Bar-Yossef et al.,
/// 2002). The relative error is about 1/√`SKETCH`.
#[derive(Clone, Default)]
pub(super) struct DistinctSketch<const SKETCH: usize>(Vec<u64>);

impl<const SKETCH: usize> DistinctSketch<SKETCH> {
    #[inline]
    pub fn note(&mut self, hash: u64) {
        if self.0.get(SKETCH - 1).is_none_or(|&largest| hash < largest)
            && let Err(at) = self.0.binary_search(&hash)
        {
            self.0.insert(at, hash);
            self.0.truncate(SKETCH);
        }
    }

    /// The count is exact while it is below `SKETCH`.
    pub fn count(&self) -> usize {
        self.0
            .get(SKETCH - 1)
            .map_or(self.0.len(), |&largest| (SKETCH as f64 * u64::MAX as f64 / largest as f64) as usize)
    }
}

/// The size of some rows, and their numbers of groups and levels.
#[derive(Clone, Default)]
pub(super) struct RowStatistics {
    pub rows: usize,
    /// The bytes of all columns. `key_bytes` is the part of those in the keys.
    pub bytes: usize,
    pub key_bytes: usize,
    pub groups: DistinctSketch<128>,
    /// The distinct combinations of keys and levels. The count is exact up to the most terms that a fit can have.
    pub cells: DistinctSketch<{ MAX_TERMS + 128 }>,
    /// The columns that each level of a category has.
    pub coded_terms: usize,
}

impl RowStatistics {
    /// Counts a piece's rows and bytes, but not its groups. `size` measures the column of each need.
    pub fn add(&mut self, plan: &Plan, piece: &Piece, size: impl Fn(usize) -> usize) {
        self.rows += piece.rows;
        self.bytes += (0..piece.columns.len()).map(|need| size(need) + ARRAY_BYTES / 2).sum::<usize>();
        self.key_bytes += plan.keys.iter().map(|&key| size(key)).sum::<usize>();
        self.coded_terms = self.coded_terms.max(coded_terms(plan, piece));
    }
}

pub(super) fn coded_terms(plan: &Plan, piece: &Piece) -> usize {
    let categories: Vec<usize> = plan.categories(&piece.columns).collect();
    let is_coded = |&variable: &usize| {
        plan.formula.variables[variable].expression.unchanged().is_some_and(|need| categories.contains(need))
    };
    let coded = plan.formula.terms.iter().filter(|term| !categories.is_empty() && term.iter().any(is_coded));
    coded.map(|term| plan.formula.width_of(term)).sum()
}

/// For each row, the hash of its keys and, if there are categories, that of its keys and levels.
pub(super) fn hashes(plan: &Plan, piece: &Piece, seed: u64) -> [Vec<u64>; 2] {
    let (groups, mut cells) = (super::keys::hashes(piece, &plan.keys, seed), Vec::new());
    for need in plan.categories(&piece.columns) {
        if cells.is_empty() {
            cells.clone_from(&groups);
        }
        hash_rows(&piece.columns[need], &mut cells);
    }
    [groups, cells]
}

/// The rows of a piece that take about so many `bytes` once they are written out.
pub(super) fn rows_in(piece: &Piece, bytes: usize) -> usize {
    let row_bytes = piece.columns.iter().map(plain_bytes).sum::<usize>() / piece.rows.max(1) + 32;
    (bytes.max(ARRAY_BYTES * piece.columns.len()) / row_bytes).max(1)
}

/// The bytes that a model takes at its peak, beside the columns themselves.
#[derive(Clone, Copy)]
pub(super) struct Costs {
    /// The bytes that do not depend on the number of rows.
    pub fixed: usize,
    row: usize,
    group: usize,
    /// The bytes for one coefficient of every target in a group.
    coefficient: usize,
    /// The bytes for one pair of coefficients.
    pair: usize,
    coefficients: usize,
    /// The bytes for one pair of coefficients on each thread, while a fit is solved.
    solving_pair: usize,
}

impl Costs {
    /// With `needs_rows`, the table `rows` is counted too.
    pub fn new(plan: &Plan, settings: &Settings, needs_rows: bool) -> Self {
        let (targets, coefficients, spec) = (plan.formula.targets.len(), plan.formula.width() + 1, &settings.spec);
        let members = plan.formula.each.as_ref().map_or(0, |each| each.members.len());
        let only = |applies: bool, bytes: usize| usize::from(applies) * bytes;
        let values = 8 * (coefficients + targets);
        let Declaration { figures, working_memory, .. } = spec.declaration();
        // What one fit holds for each of its rows while it is made.
        let mut fit_row = working_memory.per_row + working_memory.per_design_value * coefficients;
        let mut costs = Self {
            fixed: COLUMN_BYTES * plan.needs.len()
                + only(!plan.roles.matrices.is_empty(), VARIABLE_BYTES * (targets + members)),
            row: 24
                + working_memory.per_target_value * targets
                + only(plan.order.is_some(), 32)
                + only(plan.uses_calendar(), 24)
                + only(plan.panel.is_some(), 32)
                + 4 * (plan.lags().len() + usize::from(plan.learnt_width > 0))
                + only(spec.is_robust(), 8 * coefficients + 24 * plan.clusters.iter().flatten().count())
                + only(spec.resampling.is_some(), 2 * values)
                + only(needs_rows, 16 + (24 + only(spec.depth == Depth::Covariance, 40)) * targets),
            // Estimates and errors; those of a check; and the lines, or the estimates to average.
            coefficient: targets * (16 + only(settings.check, 24) + only(spec.resampling.is_some(), 32) + 40),
            group: 96
                + 16 * plan.learnt_width
                + targets * ((64 + 8 * figures.len()) * (1 + usize::from(settings.check)) + 80),
            pair: only(spec.depth == Depth::Covariance, targets * (8 + only(spec.is_robust(), 8))),
            coefficients,
            solving_pair: PAIR_BYTES + working_memory.per_gram_value,
        };
        if plan.formula.has_effects_or_instruments() {
            // A copy of each column, and for each effect its codes, its equations, and what is kept of its levels.
            let staged =
                plan.formula.instrumenting.iter().flat_map(|own| own.instrumented.iter().chain(&own.instruments));
            let staged: usize = staged.map(|term| 8 * plan.formula.width_of(term)).sum();
            let absorbed =
                plan.formula.effects.iter().map(|own| 32 + 16 * own.len() + values / 2 + 4 * targets).sum::<usize>();
            fit_row += 32 + values + staged + absorbed + only(plan.formula.effects.len() > 1, 48);
            costs.group += only(absorbed > 0, 256 + 64 * targets) + 48 * targets;
        }
        for part in &plan.formula.random {
            // A copy of the columns, each level's sums, and two figures for each effect of each target. A fit has fewer
            // effects than rows, and mostly far fewer.
            let width =
                usize::from(part.intercept) + part.terms.iter().map(|term| plan.formula.width_of(term)).sum::<usize>();
            fit_row += 32 + 16 * width + 16 * coefficients + 8 * targets.min(256);
            costs.row += 8 * targets;
            costs.group += 256 + targets * (160 + 8 * width * width);
            costs.pair += only(spec.depth == Depth::Covariance, 4 * targets * width * (width + 1));
        }
        // In a scan and in expanding windows, every thread may be fitting all of a group's rows.
        let expands = settings.windowing.is_some_and(|windowing| windowing.window == Window::Expanding);
        let threads = rayon::current_num_threads();
        costs.row += fit_row * if expands || plan.formula.each.is_some() { threads } else { 1 };
        if plan.formula.each.is_some() {
            // The basis and residuals of a missingness pattern, and each thread's candidates. A chunk holds at least
            // one candidate's rows.
            costs.row += 16 + 11 * targets + 16 * coefficients + threads * (96 + 16 * coefficients);
            costs.fixed += crate::base::parallel::items_held() * targets * crate::model::scan::ROW_BYTES;
            (costs.coefficient, costs.pair, costs.group) = (0, 0, 96 + 8 * targets);
        }
        if settings.windowing.is_some() {
            // A chunk has at least one row, and each chunk of an expanding window a checkpoint for each target.
            let one_row = targets * coefficients * crate::model::windows::COEFFICIENT_BYTES;
            let checkpoints = 2 * targets * (500 + 8 * coefficients.pow(2)) / (SPARE / 16 / one_row).max(1);
            costs.fixed += crate::base::parallel::items_held() * one_row;
            costs.row += 2 * values + only(expands, checkpoints);
            (costs.coefficient, costs.pair, costs.group) = (0, 0, 96 + 8 * targets);
        }
        costs
    }

    pub fn of(&self, statistics: &RowStatistics) -> usize {
        let [groups, cells] =
            [statistics.groups.count(), statistics.cells.count()].map(|count| count.min(statistics.rows));
        self.of_rows(statistics).saturating_add(self.of_fits(statistics, groups, cells))
    }

    /// An upper bound on the bytes for rows whose groups have not been counted.
    pub fn at_most(&self, statistics: &RowStatistics) -> usize {
        let [apart, together] = [
            self.of_fits(statistics, statistics.rows, statistics.rows),
            self.solving(MAX_TERMS.min(self.coefficients + statistics.coded_terms * statistics.rows), statistics.rows),
        ];
        self.of_rows(statistics).saturating_add(apart).saturating_add(together)
    }

    fn of_rows(&self, statistics: &RowStatistics) -> usize {
        2 * statistics.bytes + statistics.rows * self.row
    }

    /// The bytes that the fits take even if their rows stay on disk.
    pub fn of_fits(&self, statistics: &RowStatistics, groups: usize, cells: usize) -> usize {
        let (groups, levels) = (groups.max(1), statistics.coded_terms * cells);
        let keys = 3 * statistics.key_bytes / statistics.rows.max(1);
        // Each group may have levels, and so a coding and names, of its own.
        let codings = if levels == 0 { 0 } else { 400 * groups + 120 * levels };
        // A group with too many levels gets only a status.
        let is_overfull = cells / groups > MAX_TERMS && statistics.coded_terms == 1;
        let width = if is_overfull { 0 } else { MAX_TERMS.min(self.coefficients + levels / groups) };
        let results = self.coefficient.saturating_mul(groups * self.coefficients + levels);
        let results = results.saturating_add(self.pair.saturating_mul(width * (groups * self.coefficients + levels)));
        results.saturating_add(groups * (self.group + keys) + codings + self.solving(width, groups))
    }

    /// The bytes of the threads' work matrices, beyond the fixed margin that the limit allows.
    fn solving(&self, width: usize, groups: usize) -> usize {
        (self.solving_pair * width * width * groups.min(rayon::current_num_threads())).saturating_sub(SPARE)
    }
}
