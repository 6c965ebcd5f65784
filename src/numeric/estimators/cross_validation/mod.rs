//! A penalised fit whose strength is chosen by cross-validation.
//!
//! Each part's rows are copied and divided into [`folds`], and each target gets a [`grid`] of strengths. Least squares
//! finds its held-out errors from the folds' [`sums`], or for a ridge in the closed form of [`leave_one_out`], each with an
//! estimate of its rounding error. The strengths that may be the best and lack 9 digits go on to the exact routes, which
//! are also those of families and of the reference: [`plain`] fits of each fold, or the closed form in double-double.
//! Last of all, each fit is made on all its rows at its own strength.

mod folds;
mod grid;
mod leave_one_out;
mod plain;
mod spectrum;
mod sums;

use std::sync::LazyLock;

use folds::FoldedRows;

use super::{Estimator, ols::MomentSolver, penalty::PenaltyByFit};
use crate::{
    base::{error::Result, parallel::spread},
    numeric::{
        batch::{Batch, Block, Part, Parts, Reader, Sample},
        device::{Device, Executor},
        fits::{Caution, Declaration, Feature, FitStatistic, Fits, Status, WorkingMemory},
        linalg::{accuracy::is_accurate_length, tolerances::TINY},
        spec::{CrossValidation, Family, Folds, Glm, Penalty},
    },
};

/// What it adds to the figures of the plain fit.
const FIGURES: [&str; 2] = ["penalty", "cv_error"];

/// Held-out losses within this fraction of the least are equal to it, so that rounding does not choose.
const TIE: f64 = 1e-12;

/// The most values of targets in a block of one group. All of them share a ridge's decomposition.
const BLOCK_VALUES: usize = 1 << 20;

impl CrossValidation {
    fn plain(&self) -> &dyn Estimator {
        self.glm.as_ref().map_or(&self.penalty, |glm| glm)
    }
}

impl Estimator for CrossValidation {
    fn declaration(&self) -> Declaration {
        /// The figures and columns of least squares, of a family, and of the family that also has θ.
        static COLUMNS: LazyLock<[(Vec<&str>, Vec<FitStatistic>); 3]> = LazyLock::new(|| {
            let [family, with_theta] =
                [Family::Poisson, Family::NegativeBinomial].map(|own| Glm::new(own).declaration());
            [Penalty::none().declaration(), family, with_theta].map(|Declaration { figures, statistics, .. }| {
                ([figures, &FIGURES].concat(), [statistics, &FIGURES.map(FitStatistic::stored)].concat())
            })
        });
        let (figures, statistics) = &COLUMNS[self.glm.map_or(0, |glm| 1 + usize::from(glm.has_theta()))];
        let plain = self.plain().declaration();
        // A copy of the rows and their folds' sums, and a masked target for each of the folds that are fitted together.
        let working_memory = WorkingMemory {
            per_row: 64 + 8 * plain::FOLDS_AT_ONCE,
            per_design_value: 24,
            per_gram_value: plain.working_memory.per_gram_value.max(256),
            ..plain.working_memory
        };
        Declaration { supports: &[Feature::Windows], figures, statistics, working_memory, ..plain }
    }

    fn description(&self) -> String {
        self.plain().description()
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        executor.require_device()?;
        let uncounted = &batch.clone().watched(&batch.progress.uncounted());
        let chooser = Chooser { model: self, batch: uncounted, executor: &executor.on(executor.device.without_gpu()) };
        let scratch = || (Reader::new(batch, 0..0), Parts::default());
        let choices = spread(blocks(batch)).try_map_with(scratch, |(reader, parts), block| {
            batch.progress.advance(block.fits())?;
            reader.select(block.targets.clone());
            parts.find(&block, reader);
            let mut choices = vec![Choice::none(Status::TooFewRows); block.fits()];
            for part in parts.iter() {
                for (&target, choice) in part.targets.iter().zip(chooser.choose(part)?) {
                    choices[block.index(part.group, target)] = choice;
                }
            }
            Ok(choices)
        })?;

        let (choices, targets, spec) = (choices.concat(), batch.targets.width(), fits.spec);
        let strengths = Vec::from_iter(choices.iter().map(|choice| choice.strength));
        match self.glm {
            Some(glm) => glm.fit_at(&strengths, executor, uncounted, fits)?,
            None => {
                let penalty_of = |group, target| self.penalty.times(strengths[group * targets + target]);
                MomentSolver::new(uncounted, &spec, &PenaltyByFit(&penalty_of)).fit_batch(executor, fits, false)?;
            }
        }
        for (index, Choice { strength, cv_error, caution, status }) in choices.into_iter().enumerate() {
            let (group, target) = (index / targets, index % targets);
            let mut output = fits.output(Block { groups: 0..batch.group_count(), targets: 0..targets });
            let slot = output.slot(group, target);
            *slot.figures.last_chunk_mut().expect("they are declared") = [strength, cv_error];
            *slot.caution = caution;
            if status != Status::Ok && fits.at(index).status().has_estimates() {
                fits.overrule(group, target, status);
            }
        }
        Ok(())
    }
}

/// The batch's blocks, with those of one group joined as far as they may be.
fn blocks(batch: &Batch<'_>) -> Vec<Block> {
    let (mut blocks, threads) = (batch.blocks(), rayon::current_num_threads());
    let share = (batch.group_count() * batch.targets.width()).div_ceil(4 * threads);
    blocks.dedup_by(|next, block| {
        let targets = block.targets.start..next.targets.end;
        let joins = next.groups == block.groups
            && targets.len() <= share
            && targets.len() * block.rows(batch).len() <= BLOCK_VALUES;
        if joins {
            block.targets = targets;
        }
        joins
    });
    blocks
}

#[derive(Clone, Copy)]
struct Choice {
    strength: f64,
    cv_error: f64,
    caution: Caution,
    /// Unless it is `Ok`, it replaces that of a fit with estimates.
    status: Status,
}

impl Choice {
    fn none(status: Status) -> Self {
        Self { strength: 1.0, cv_error: f64::NAN, caution: Caution::None, status }
    }
}

/// One strength that a target may choose.
#[derive(Clone, Copy)]
struct Candidate {
    strength: f64,
    /// The sum of the held-out squared errors or deviances. It is infinite if some fold has no fit.
    loss: f64,
    /// An estimate of that sum's rounding error. It is infinite while the loss is yet to be found.
    error: f64,
    /// The worst of its folds' fits.
    status: Status,
}

impl Candidate {
    fn is_pending(&self) -> bool {
        self.error == f64::INFINITY
    }

    fn make_pending(&mut self) {
        (self.loss, self.error) = (0.0, f64::INFINITY);
    }
}

#[derive(Clone, Copy)]
struct Chooser<'a> {
    model: &'a CrossValidation,
    batch: &'a Batch<'a>,
    /// The CPU or the reference.
    executor: &'a Executor,
}

impl Chooser<'_> {
    /// The choice of each of the part's targets.
    fn choose(self, part: Part<'_>) -> Result<Vec<Choice>> {
        let singly = || part.targets.chunks(1).map(|targets| self.choose(Part { targets, ..part }));
        let (CrossValidation { penalty, glm, folds }, count) = (*self.model, part.targets.len());
        let is_shared = count == 1 || glm.is_none();
        let rows = is_shared.then(|| FoldedRows::new(self.batch, part, Sample::read(self.batch, part), folds));
        let Some(rows) = rows.flatten() else { return Ok(singly().collect::<Result<Vec<_>>>()?.concat()) };
        if rows.folds() < 2 || rows.sample.has_negative_weight() {
            return Ok(vec![Choice::none(Status::TooFewRows); count]);
        }
        let mut grids = match self.grids(&rows)? {
            Ok(grids) => grids,
            Err(status) => return Ok(vec![Choice::none(status); count]),
        };

        let is_smooth = glm.is_none() && rows.is_smooth(&penalty);
        let has_closed_form = is_smooth && folds == Folds::LeaveOneOut && !penalty.standardize && !penalty.per_weight;
        if glm.is_none() && self.executor.device != Device::Reference {
            match has_closed_form {
                true => leave_one_out::from_spectrum(&rows, &penalty, &mut grids),
                false => sums::from_sums(&rows, &penalty, &mut grids),
            }
            grids.iter_mut().for_each(|grid| mark_inexact_rivals(grid));
        }
        if has_closed_form {
            leave_one_out::in_double_double(&rows, &penalty, &mut grids)?;
        }
        for (position, grid) in grids.iter_mut().enumerate() {
            self.fit_each_fold(&rows, position, grid)?;
        }
        self.batch.progress.proceed()?;
        let weight = rows.sample.prior_weights().iter().sum();
        Ok(grids.iter().zip(&rows.sample.targets).map(|(grid, target)| best(grid, weight, target)).collect())
    }
}

/// Unless every candidate that may be the best has 9 digits, leaves all of those to an exact route.
fn mark_inexact_rivals(grid: &mut [Candidate]) {
    let ceiling = grid.iter().fold(f64::INFINITY, |least, own| least.min(own.loss + own.error)) * (1.0 + TIE);
    let is_beaten = |own: &Candidate| own.loss - own.error > ceiling;
    let is_exact = grid.iter().all(|own| is_beaten(own) || is_accurate_length(own.error, own.loss));
    for own in grid {
        if is_beaten(own) {
            own.loss = f64::INFINITY;
        } else if !is_exact {
            own.make_pending();
        }
    }
}

/// The strongest of the candidates with the least loss. `weight` is the sum of the rows' weights.
fn best(grid: &[Candidate], weight: f64, target: &[f64]) -> Choice {
    let least = grid.iter().fold(f64::INFINITY, |least, own| least.min(own.loss));
    let Some(at) = grid.iter().position(|own| own.loss <= least * (1.0 + TIE) && least.is_finite()) else {
        return Choice::none(if grid[0].status.has_estimates() { Status::NotConverged } else { grid[0].status });
    };
    let caution = match at {
        _ if grid.len() == 1 => Caution::None,
        0 => Caution::StrongestPenalty,
        _ if at + 1 == grid.len() => Caution::WeakestPenalty,
        _ => Caution::None,
    };
    // The squares of such targets underflow.
    let is_tiny =
        least < TINY && target.iter().all(|value| value * value < TINY) && target.iter().any(|value| *value != 0.0);
    let status = if is_tiny { Status::IllConditioned } else { grid[at].status };
    Choice { strength: grid[at].strength, cv_error: grid[at].loss / weight, caution, status }
}
