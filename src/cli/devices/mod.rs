//! `manyfit devices`.

mod curves;
mod test;

use super::print;
use crate::{AdapterChoice, Backend, Result, numeric::device::gpu::DRIVER_ADVICE, results::output::aligned};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Choice {
    /// Run every kernel on the GPU, and compare with the reference; exit code 3 if one differs
    #[arg(long)]
    test: bool,
    #[command(flatten)]
    adapters: Adapters,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Adapters {
    /// Use only a GPU whose name contains this
    #[arg(long, value_name = "NAME")]
    adapter: Option<String>,
    /// Use only a GPU on this backend
    #[arg(long, value_name = "B", value_enum)]
    backend: Option<Backend>,
}

/// The threads, and the widest vectors that the CPU path uses.
pub(super) fn cpu() -> String {
    struct Bits;
    impl pulp::WithSimd for Bits {
        type Output = usize;

        fn with_simd<S: pulp::Simd>(self, _: S) -> usize {
            64 * S::F64_LANES
        }
    }
    format!("{} threads, {}-bit vectors", rayon::current_num_threads(), pulp::Arch::new().dispatch(Bits))
}

impl Choice {
    pub fn run(&self) -> Result<u8> {
        if self.test { test::run(&self.adapters) } else { print(&self.adapters.describe()) }
    }
}

impl Adapters {
    pub fn choice(&self) -> AdapterChoice {
        AdapterChoice { name: self.adapter.clone(), backend: self.backend }
    }

    fn describe(&self) -> String {
        let adapters = self.choice().adapters();
        let Some(first) = adapters.first() else {
            return format!("CPU: {}\nGPU: none found, so `auto` uses the CPU. {DRIVER_ADVICE}.\n", cpu());
        };
        let rows = adapters.iter().enumerate().map(|(index, adapter)| {
            let (mark, float64) = (if index == 0 { "*" } else { "" }, if adapter.float64 { "yes" } else { "no" });
            [mark, &adapter.name, &adapter.backend.to_string(), adapter.kind, float64, &adapter.driver]
                .map(str::to_owned)
                .to_vec()
        });
        let table = aligned(
            ["", "GPU", "backend", "kind", "f64", "driver"].map(str::to_owned).to_vec(),
            rows.collect(),
            [false; 6],
        );
        let auto = match first.is_software() {
            true => "It is software, so `auto` uses the CPU.",
            false => "`auto` tries it on jobs that are large and wide enough, and uses the CPU for the rest.",
        };
        format!(
            "CPU: {}\n\n{table}\n* The device `gpu` uses this one, or the next if it does not open. {auto}\n",
            cpu()
        )
    }
}
