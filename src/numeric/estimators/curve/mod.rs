//! Nonlinear least squares, and Poisson's likelihood with a curve as the mean.
//!
//! `model` compiles the curve. `search` takes each fit from `starts` through the `screen` and `marquardt`'s steps to the
//! `certificate`, or on to the `reference`, and `results` writes it.

mod certificate;
mod draws;
mod lanes;
mod marquardt;
mod model;
mod reference;
mod results;
mod rows;
mod screen;
mod search;
mod starts;
mod step;
mod symmetry;

use certificate::Verdict;
pub(crate) use model::CurveModel;
pub(crate) use rows::{CurveRows, FitRows, Parameters};
use search::CurveSearch;

use super::Estimator;
use crate::{
    base::{
        distributions::f_tail,
        error::{Result, refuse},
        parallel::spread,
        vectors::Vectors,
    },
    numeric::{
        batch::{Batch, Block, Part, Reader, Scheme, segments},
        device::{Device, Executor},
        fits::{Declaration, Feature, FitStatistic, Fits, OutputBlock, Route, RowDiagnosis, Status, WorkingMemory},
        spec::{CurveLoss, Errors},
    },
};

/// The most rows in a block of one group, counted for each of its targets, since each has a copy of them.
const MAX_BLOCK_ROWS: usize = 16 << 10;

const OF_SQUARES: &[FitStatistic] = &[
    FitStatistic::stored("r_squared"),
    FitStatistic::derived("sigma", |fit| fit.sigma()),
    FitStatistic::derived("rss", |fit| fit.rss()),
    FitStatistic::derived("f_statistic", |fit| fit.f_statistic()),
    FitStatistic::derived("f_p_value", |fit| {
        let [model, residual] = [fit.df_model(), fit.df_resid()].map(|df| df.map_or(f64::NAN, |df| df as f64));
        f_tail(fit.f_statistic().max(0.0) + 0.0 * fit.f_statistic(), model, residual)
    }),
    FitStatistic::derived("log_likelihood", |fit| fit.log_likelihood()),
    FitStatistic::derived("aic", |fit| fit.aic()),
    FitStatistic::derived("bic", |fit| fit.bic()),
    FitStatistic::ITERATIONS,
];

const OF_POISSON: &[FitStatistic] = &[
    FitStatistic::stored("deviance"),
    FitStatistic::stored("null_deviance"),
    FitStatistic::stored("log_likelihood"),
    FitStatistic::stored("aic"),
    FitStatistic::stored("bic"),
    FitStatistic::ITERATIONS,
];

impl Estimator for CurveLoss {
    fn declaration(&self) -> Declaration {
        use Feature::*;
        const SUPPORTS: &[Feature] = &[
            PredictionIntervals,
            Tests,
            WhiteErrors,
            LeverageErrors,
            NeweyWestErrors,
            ClusteredErrors,
            Bands,
            Diagnostics,
        ];
        let working_memory = WorkingMemory { per_row: 96, per_design_value: 16, ..WorkingMemory::default() };
        match self {
            Self::Squares => Declaration {
                supports: SUPPORTS,
                figures: &["iterations", "r_squared", "f_statistic"],
                statistics: OF_SQUARES,
                working_memory,
                ..Declaration::default()
            },
            Self::Poisson => Declaration {
                supports: &SUPPORTS[1..],
                figures: &["iterations", "deviance", "null_deviance", "log_likelihood", "aic", "bic"],
                statistics: OF_POISSON,
                has_z_tests: true,
                diagnose: Some(|_, mean, count| RowDiagnosis {
                    information: mean.recip(),
                    deviance_residual: results::unit_deviance(count, mean).max(0.0).sqrt().copysign(count - mean),
                    pearson_residual: (count - mean) / mean.sqrt(),
                    sigma: 1.0,
                }),
                working_memory,
                ..Declaration::default()
            },
        }
    }

    fn description(&self) -> String {
        match self {
            Self::Squares => "nonlinear least squares".to_owned(),
            Self::Poisson => "a curve by Poisson’s likelihood".to_owned(),
        }
    }

    fn fit(&self, executor: &Executor, batch: &Batch<'_>, fits: &mut Fits) -> Result<()> {
        let Some(curve) = &batch.curve else { refuse!("the batch has no curve") };
        executor.require_device()?;
        let model = CurveModel::new(curve, *self);
        let fitter = CurveFitter::new(&model, batch, fits.spec.errors, executor.device == Device::Reference);
        let scratch = || (Reader::new(batch, 0..0), CurveRows::default());
        spread(fits.outputs(blocks(batch))).map_with(scratch, |(reader, rows), mut output| {
            if batch.progress.advance(output.block.fits()).is_ok() {
                rows.read(&model, &output.block, reader);
                fitter.fit_block(rows, &[], &mut output);
            }
        });
        Ok(())
    }
}

fn blocks(batch: &Batch<'_>) -> Vec<Block> {
    let split = |block: Block| {
        let most =
            if block.groups.len() > 1 { block.targets.len() } else { MAX_BLOCK_ROWS / block.rows(batch).len().max(1) };
        segments(block.targets.clone(), most.max(1)).map(move |targets| Block { targets, ..block.clone() })
    };
    batch.blocks().into_iter().flat_map(split).collect()
}

/// Fits the blocks of one batch.
pub(crate) struct CurveFitter<'a> {
    model: &'a CurveModel,
    batch: &'a Batch<'a>,
    errors: Errors,
    is_reference: bool,
    epsilons: Vec<f64>,
    vectors: Vectors,
}

impl<'a> CurveFitter<'a> {
    pub fn new(model: &'a CurveModel, batch: &'a Batch<'a>, errors: Errors, is_reference: bool) -> Self {
        Self { model, batch, errors, is_reference, epsilons: batch.targets.epsilons(), vectors: Vectors::default() }
    }

    /// `proposals` is empty, or has for each of the rows' fits the parameters at which a device's search ended, in the
    /// model's order. A fit is searched on the CPU if they are NaN, or lead to no minimum.
    pub fn fit_block(&self, rows: &CurveRows, proposals: &[f64], output: &mut OutputBlock<'_>) {
        let (model, progress, epsilons) = (self.model, &self.batch.progress, &self.epsilons[..]);
        let scheme = |fit: &FitRows| Scheme::new(self.errors, self.batch, Part::new(fit.group, &[fit.target]));
        let route = if self.is_reference { Route::Reference } else { Route::Cpu };
        let refuse = |fit: &FitRows, status: Status, output: &mut OutputBlock<'_>| {
            output.write_status(
                Part::new(fit.group, &[fit.target]),
                status,
                fit.counts.rows,
                route,
                scheme(fit).as_ref(),
            );
        };
        rows.fits.iter().for_each(|fit| fit.refusal.into_iter().for_each(|status| refuse(fit, status, output)));
        for is_long in
            [false, true].into_iter().filter(|&long| (0..rows.fits.len()).any(|fit| rows.is_long(fit) == long))
        {
            for mut solution in
                self.vectors.dispatch(CurveSearch { model, rows, is_long, epsilons, proposals, progress })
            {
                let fit = &rows.fits[solution.point.fit];
                let scheme = scheme(fit);
                solution.route = if self.is_reference { route } else { solution.route };
                for by_reference in [self.is_reference, true] {
                    let is_due = by_reference || (solution.route == Route::Reference && scheme.is_some());
                    if is_due && solution.verdict == Verdict::Certified {
                        reference::refine(model, rows, &mut solution, scheme.is_some(), progress);
                    }
                    if solution.verdict == Verdict::Failed(Status::NotConverged) {
                        refuse(fit, Status::NotConverged, output);
                        break;
                    } else if results::write(
                        model,
                        rows,
                        &solution,
                        scheme.as_ref(),
                        output.slot(fit.group, fit.target),
                    )
                    .is_some()
                    {
                        break;
                    }
                }
            }
        }
    }
}
