//! Nonlinear least squares, and Poisson's likelihood with a curve as the mean.

use super::Estimator;
use crate::{
    base::error::{Result, refuse},
    numeric::{
        batch::Batch,
        device::Executor,
        fits::{Declaration, Feature, FitStatistic, Fits, RowDiagnosis, WorkingMemory},
        spec::CurveLoss,
    },
};

const OF_SQUARES: &[FitStatistic] = &[
    FitStatistic::stored("r_squared"),
    FitStatistic::derived("sigma", |fit| fit.sigma()),
    FitStatistic::derived("rss", |fit| fit.rss()),
    FitStatistic::derived("f_statistic", |fit| fit.f_statistic()),
    FitStatistic::derived("f_p_value", |fit| fit.f_p_value()),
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
                diagnose: Some(|_, mean, count| {
                    let half = if count == 0.0 { mean } else { count * (count / mean).ln() - (count - mean) };
                    RowDiagnosis {
                        information: mean.recip(),
                        deviance_residual: (2.0 * half).max(0.0).sqrt().copysign(count - mean),
                        pearson_residual: (count - mean) / mean.sqrt(),
                        sigma: 1.0,
                    }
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

    fn fit(&self, _: &Executor, _: &Batch<'_>, _: &mut Fits) -> Result<()> {
        refuse!("curves cannot be fitted yet")
    }
}
