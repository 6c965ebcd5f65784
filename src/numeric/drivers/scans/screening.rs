//! Turns targets and candidates into what the screen takes, and counts the pairs that it rules out.

use std::ops::Range;

use super::{
    ScanProblem, ScanRequest,
    basis::{DowndatedBasis, sum_of_squares},
    candidates::CandidateBlock,
    residuals::{ResidualTargets, TASK_VALUES},
    rows::ColumnNorms,
};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::{
        device::screen::{PANEL, Pack, Passed, Profile, QUAD, Screen, Strip, excess},
        linalg::products::{ColumnView, add_combination, dot_products},
    },
};

/// A column whose residuals have a larger relative error passes with every partner. So each pair that is ruled out
/// surely has an ordinary fit, and a p-value that counts.
const MAX_RELATIVE_ERROR: f64 = 1e-4;

/// For the same reason, a pair passes if its partial r² could be this much, however few its rows.
const MAX_THRESHOLD: f64 = 0.9;

pub(super) struct PairScreen {
    pub screen: Screen,
    /// For each row, the targets that lack it.
    lacking: Vec<u32>,
    /// The rows that the targets lack of the group's, in all.
    dropped_rows: usize,
}

/// What the screen has found of some candidates.
pub(crate) struct ScreenedBlock {
    first: usize,
    width: usize,
    passed: Passed,
    /// For each candidate, the rows that its fits lack in all.
    dropped_rows: Vec<usize>,
    pub(super) warning: Option<String>,
}

impl ResidualTargets {
    /// Whether residuals with gaps of this leverage are accurate enough for their pairs to be ruled out.
    pub fn can_rule_out(&self, norms: ColumnNorms, leverage: f64) -> bool {
        // The error of the projection counts a million times, which keeps out ill-conditioned fits.
        let relative = (self.basis.magnified_rounding + 1e6 * self.basis.residual_error) / (1.0 - leverage);
        leverage < 1.0 && 2.0 * norms.rounding + relative * norms.length < MAX_RELATIVE_ERROR * norms.square.sqrt()
    }

    /// The least partial r² of a hit that lacks at least so many rows. `None` if too few rows could be left.
    pub fn threshold(&self, gaps: usize) -> Option<f64> {
        let (rows, width, min_t_squared) = (self.rows.usable, self.multipliers.len(), self.min_statistic?.powi(2));
        let df = rows.checked_sub(gaps + self.rank)? as f64;
        // Collinear covariates cost no degree of freedom, but count towards the fewest rows for a fit.
        (!self.basis.is_collinear || 2 * gaps + self.coefficients < rows).then_some(())?;
        // If any of several terms is a hit, one of their orthonormal columns has at least 1/width of that r².
        Some((min_t_squared / (min_t_squared + df)).min(MAX_THRESHOLD) / width as f64)
    }

    /// What the screen must know of residuals. `None` if it must pass all their pairs.
    fn profile(&self, values: &[f64], norms: ColumnNorms, gaps: usize, leverage: f64) -> Option<Profile> {
        let (rows, threshold) =
            (self.rows.usable, self.threshold(gaps).filter(|_| self.can_rule_out(norms, leverage))?);
        Some(Profile {
            threshold,
            leverage,
            gaps: gaps as f64 / rows as f64,
            excess: excess(values, norms.square, rows),
        })
    }

    pub fn screening(&self, problem: &ScanProblem<'_>, request: ScanRequest<'_>) -> Result<PairScreen> {
        let (width, count) = (self.multipliers.len(), self.targets.len());
        let mut pack = Pack::<PANEL>::new(self.rows.all, count);
        let strips =
            spread(pack.strips_mut().into_iter().enumerate()).at_least(TASK_VALUES.div_ceil(PANEL * self.rows.all));
        strips.for_each(|(panel, mut strip)| {
            for (lane, at) in (panel * PANEL..count.min((panel + 1) * PANEL)).enumerate() {
                let (y, leverage) = (self.target(at), self.targets[at].leverage);
                match self.profile(y.values, y.norms, y.gaps.len(), leverage) {
                    // Its gaps take rows from each of a candidate's columns.
                    Some(current) => strip.put(
                        lane,
                        y.values,
                        y.norms.square,
                        Profile { gaps: current.gaps * width as f64, ..current },
                    ),
                    None => strip.exempt(lane),
                }
            }
        });
        let (mut lacking, mut dropped_rows) = (vec![0; self.rows.all], count * (self.rows.all - self.rows.usable));
        for &row in self.targets.iter().flat_map(|target| &target.gaps) {
            lacking[row as usize] += 1;
            dropped_rows += 1;
        }
        let candidates = (problem.candidates.width(), width, &(|some| self.pack(problem, some, |_| ())) as _);
        let screen = Screen::new(&request.solver.executor, request.whole, pack, candidates, &problem.batch.progress)?;
        Ok(PairScreen { screen, lacking, dropped_rows })
    }

    /// Packs some candidates, and shows `visit` the gaps of each.
    fn pack(&self, problem: &ScanProblem<'_>, some: Range<usize>, mut visit: impl FnMut(&[u32])) -> Result<Pack<QUAD>> {
        let (width, progress) = (self.multipliers.len(), &problem.batch.progress);
        let (mut pack, mut block) =
            (Pack::new(self.rows.all, some.len() * width), CandidateBlock::new(self, width, progress));
        let (mut strips, mut scratch) = (pack.strips_mut(), Default::default());
        for (at, candidate) in some.enumerate() {
            progress.proceed()?;
            block.prepare(problem, self, candidate..candidate + 1);
            visit(block.gaps(0));
            self.pack_candidate(&mut block, &mut scratch, &mut strips, at * width);
        }
        Ok(pack)
    }

    /// Makes the block's only candidate orthonormal, and writes it to the pack from column `first` on.
    fn pack_candidate(
        &self,
        block: &mut CandidateBlock<'_>,
        (gaps, coordinates, profiles): &mut (DowndatedBasis, Vec<f64>, Vec<Profile>),
        strips: &mut [Strip<'_, QUAD>],
        first: usize,
    ) {
        let (width, height) = (self.multipliers.len(), block.panel.height());
        let is_usable = gaps.set(&self.basis, block.gaps(0));
        profiles.clear();
        for j in 0..width * usize::from(is_usable) {
            let (earlier, current) = block.panel.values_mut().split_at_mut(j * height);
            let (current, earlier) = (&mut current[..height], ColumnView::contiguous(earlier, height, j));
            let mut square = self.basis.residualise(current, gaps, coordinates);
            if j > 0 {
                dot_products(earlier, ColumnView::single(current), coordinates);
                coordinates
                    .iter_mut()
                    .zip(&block.norms)
                    .for_each(|(coordinate, earlier)| *coordinate /= earlier.square);
                add_combination(current, -1.0, earlier, coordinates);
                square = sum_of_squares(current);
            }
            block.norms[j].square = square;
            profiles.extend(self.profile(current, block.norms[j], gaps.rows.len(), gaps.leverage));
        }
        let excess = profiles.iter().map(|profile| profile.excess).sum();
        for (j, column) in (first..first + width).enumerate() {
            let (strip, lane) = (&mut strips[column / QUAD], column % QUAD);
            match profiles.len() == width {
                true => {
                    strip.put(lane, block.panel.column(j), block.norms[j].square, Profile { excess, ..profiles[j] })
                }
                false => strip.exempt(lane),
            }
        }
    }
}

impl PairScreen {
    pub fn run(
        &self,
        shared: &ResidualTargets,
        problem: &ScanProblem<'_>,
        request: ScanRequest<'_>,
        candidates: Range<usize>,
    ) -> Result<ScreenedBlock> {
        let (mut dropped_rows, mut warning) = (Vec::new(), self.screen.warning.clone());
        let others = |&row: &u32| shared.targets.len() - self.lacking[row as usize] as usize;
        let count = |gaps: &[u32]| dropped_rows.push(self.dropped_rows + gaps.iter().map(others).sum::<usize>());
        let pack = shared.pack(problem, candidates.clone(), count)?;
        let passed = self.screen.run(&request.solver.executor, &pack, &problem.batch.progress, &mut warning)?;
        Ok(ScreenedBlock { first: candidates.start, width: shared.multipliers.len(), passed, dropped_rows, warning })
    }
}

impl ScreenedBlock {
    fn columns(&self, candidate: usize) -> Range<usize> {
        (candidate - self.first) * self.width..(candidate + 1 - self.first) * self.width
    }

    /// At least the number of a candidate's pairs that pass.
    pub fn passing(&self, candidate: usize) -> usize {
        self.passed.count(self.columns(candidate))
    }

    /// Lists the places of the targets that pass with a candidate. Returns the rows that all its fits lack.
    pub(super) fn partners(&self, candidate: usize, out: &mut Vec<u32>) -> usize {
        self.passed.partners(self.columns(candidate), out);
        self.dropped_rows[candidate - self.first]
    }
}
