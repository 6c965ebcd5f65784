//! Tests through the public API and the real binary. They are one program, so that they link once.
//!
//! Those that need a GPU are ignored unless `--include-ignored` asks for them, and then fail without one.

/// A test on the CPU and the reference, and its twin on the GPU.
macro_rules! on_every_device {
    ($(fn $name:ident($solver:ident) $body:block)*) => {$(
        mod $name {
            use manyfit::{Device, Solver};

            use super::*;

            fn check($solver: &Solver) $body

            #[test]
            fn on_the_cpu() {
                [Device::Cpu, Device::Reference].into_iter().for_each(|device| check(&Solver::new(device)));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_the_gpu() {
                check(&crate::common::GPU);
            }
        }
    )*};
}

mod accuracy;
mod baselines;
mod bases;
mod calendar;
mod cancelling;
mod clusters;
mod command;
mod common;
mod cross_validation;
mod curve_formulas;
mod curve_search;
mod curves_on_gpu;
mod detailed;
mod devices;
mod effects;
mod effects_combined;
mod exact;
mod families;
mod files;
mod formulas;
mod hypotheses;
mod labels;
mod lags;
mod layers;
mod loss_sandwich;
mod matrices;
mod memory;
mod messages;
mod mixed;
mod models;
mod optima;
mod outliers;
mod outputs;
mod overall;
mod penalties;
mod permutations;
mod properties;
mod public_data;
mod readers;
mod report;
mod sandwiches;
mod saved;
mod scans;
mod solver;
mod target_weights;
mod time_lines;
mod windows;
