//! `manyfit bench`: this machine's GPU against its CPU.

mod curve;
mod measure;
mod scan;
mod timing;

use std::{
    io::{self, IsTerminal},
    num::{NonZeroU32, NonZeroUsize},
};

use measure::{Benchmark, BenchmarkData, Measurement};
use serde::Serialize;

use super::{devices, print, say};
use crate::{
    Device, MAX_TERMS, Result,
    base::{error::refuse, memory::half_of_free_memory},
    results::output::aligned,
};

pub(super) const EXAMPLES: &str = "\
Examples:
  manyfit bench
  manyfit bench --shape 20000x250x8 --device cpu,gpu,auto --format json
  manyfit bench --shape many-targets --targets 2500 --permutations 1000";

const SHAPES: [Benchmark; 9] = [
    Benchmark::fits("tiny", 1_000_000, 24, 4),
    Benchmark::fits("panel", 100_000, 252, 8),
    Benchmark::fits("medium", 5_000, 1_000, 32),
    Benchmark::fits("wide", 1_000, 2_500, 64),
    Benchmark::fits("very-wide", 250, 5_000, 128),
    Benchmark { targets: 20_000, shuffles: 10_000, ..Benchmark::fits("many-targets", 1, 500, 20_005) },
    Benchmark { shuffles: 2_000, ..Benchmark::fits("many-groups", 5_000, 100, 4) },
    Benchmark { targets: 10_000, candidates: 50_000, ..Benchmark::fits("scan", 1, 500, 60_008) },
    Benchmark { curve: true, ..Benchmark::fits("curves", 100_000, 48, 2) },
];

/// No GPU takes part in a family's fit, so this is timed only if it is named.
const LOGIT: Benchmark = Benchmark { logit: true, ..Benchmark::fits("logit", 5_000, 1_000, 32) };

/// With fewer threads than this, permutation tests get fewer shuffles.
const FULL_THREADS: usize = 16;

/// A software adapter is about this much slower than a GPU, and gets this much less data.
const SOFTWARE_SLOWDOWN: usize = 32;

const BAR_WIDTH: f64 = 20.0;

#[derive(clap::Args)]
pub(super) struct Bench {
    /// Fits: tiny, panel, medium, wide, very-wide, or GROUPSxROWSxCOLUMNS with the target among the columns.
    /// Permutation tests: many-targets, many-groups. A scan with a limit on the p-value: scan. Peaks without starts: curves. By default these nine, cut down to fit this machine. A family, which runs on the CPU: logit
    #[arg(long, value_name = "SHAPE", value_delimiter = ',', value_parser = parse_shape)]
    shape: Vec<Benchmark>,
    /// Time a permutation test of the first term on each shape, with this many shuffles
    #[arg(long, value_name = "N", requires = "shape", value_parser = clap::value_parser!(u32).range(1..))]
    permutations: Option<u32>,
    /// The targets of the shapes `many-targets` and `scan`
    #[arg(long, value_name = "N", requires = "shape")]
    targets: Option<NonZeroU32>,
    /// The candidates of the shape `scan`
    #[arg(long, value_name = "N", requires = "shape")]
    candidates: Option<NonZeroU32>,
    /// Time a logit on each shape, which runs on the CPU whatever the device
    #[arg(long, requires = "shape", conflicts_with = "permutations")]
    logit: bool,
    /// The devices to time; by default the CPU, and the GPU if there is one
    #[arg(long, value_name = "D", value_enum, value_delimiter = ',')]
    device: Vec<Device>,
    /// Warm runs, of which the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// How to print the results
    #[arg(long, value_name = "F", value_parser = ["table", "json"], default_value = "table")]
    format: String,
    #[command(flatten)]
    choice: devices::Adapters,
}

fn parse_shape(text: &str) -> Result<Benchmark> {
    if let Some(shape) = SHAPES.into_iter().chain([LOGIT]).find(|shape| shape.name == text) {
        return Ok(shape);
    }
    match text.split('x').map(|size| size.trim().parse()).collect::<Result<Vec<usize>, _>>().as_deref() {
        Ok(&[groups @ 1..=usize::MAX, rows @ 1..=usize::MAX, columns]) if (2..=MAX_TERMS + 1).contains(&columns) => {
            Ok(Benchmark::fits("given", groups, rows, columns))
        }
        _ => refuse!(
            "expected a shape's name, or GROUPSxROWSxCOLUMNS such as 20000x250x8 with 2 to {} columns",
            MAX_TERMS + 1
        ),
    }
}

#[derive(Serialize)]
struct Report {
    cpu: String,
    gpu: Option<String>,
    /// Whether the adapter is a software rasteriser, whose times say nothing about real GPUs.
    software_gpu: bool,
    shapes: Vec<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    shape: Benchmark,
    read_limit_gb_per_second: Option<f64>,
    measurements: Vec<Measurement>,
}

impl Bench {
    pub fn run(mut self, quiet: bool) -> Result<u8> {
        if self.targets.is_some() && self.shape.iter().any(|shape| shape.targets == 1) {
            refuse!("--targets applies only to the shapes `many-targets` and `scan`");
        } else if self.candidates.is_some() && self.shape.iter().any(|shape| shape.candidates == 0) {
            refuse!("--candidates applies only to the shape `scan`");
        }
        for shape in &mut self.shape {
            let given = |count: Option<NonZeroU32>, own| count.map_or(own, |count| count.get() as usize);
            *shape = shape.with(given(self.targets, shape.targets), given(self.candidates, shape.candidates));
        }
        let (choice, wants_gpu) =
            (self.choice.choice(), self.device.iter().any(|device| !matches!(device, Device::Cpu | Device::Reference)));
        // The first adapter need not be the one that opens.
        let opened = (wants_gpu || self.device.is_empty()).then(|| choice.open(true).ok().flatten());
        let adapter = opened.flatten().map(|gpu| gpu.adapter.clone());
        let devices = if self.device.is_empty() {
            [Device::Cpu].into_iter().chain(adapter.as_ref().map(|_| Device::Gpu)).collect()
        } else {
            self.device
        };
        let software_gpu = adapter.as_ref().is_some_and(crate::Adapter::is_software);
        let slow = software_gpu && devices.iter().any(|device| device.needs_gpu());

        if self.permutations.is_some()
            && self.shape.iter().any(|shape| shape.candidates > 0 || shape.logit || shape.curve)
        {
            refuse!("--permutations does not combine with the shapes `scan`, `curves` and `logit`");
        } else if self.logit && self.shape.iter().any(|shape| shape.candidates + shape.shuffles > 0 || shape.curve) {
            refuse!("--logit does not combine with the shapes of scans, curves and permutation tests");
        }
        // The data, its keys, the results and a resident copy all need room.
        let room = half_of_free_memory() / 2;
        if let Some(shape) = self.shape.iter().find(|shape| shape.bytes() > room) {
            refuse!(
                "that shape is {} MB, and this machine has room for {} MB",
                shape.bytes() / 1_000_000,
                room / 1_000_000
            );
        }
        let cut_down = |shape: Benchmark| {
            let divisor = shape.bytes().div_ceil(room).max(if slow { SOFTWARE_SLOWDOWN } else { 1 });
            match shape.shuffles {
                _ if shape.candidates > 0 => {
                    // A software adapter is slowest at scans, so cut their size further.
                    shape.with(shape.targets, shape.candidates.div_ceil(divisor.pow(1 + u32::from(slow))))
                }
                0 => Benchmark { groups: shape.groups.div_ceil(divisor), ..shape },
                all => {
                    let shuffles = all * rayon::current_num_threads().min(FULL_THREADS) / FULL_THREADS;
                    Benchmark { shuffles: shuffles.div_ceil(divisor), ..shape }
                }
            }
        };
        let gpu = adapter.map(|adapter| format!("{} on {}", adapter.name, adapter.backend));
        let mut report = Report { cpu: devices::cpu(), gpu, software_gpu, shapes: Vec::new() };
        for shape in if self.shape.is_empty() { SHAPES.map(cut_down).to_vec() } else { self.shape } {
            let shape =
                Benchmark { shuffles: self.permutations.map_or(shape.shuffles, |count| count as usize), ..shape };
            let shape = Benchmark { logit: shape.logit || self.logit, ..shape };
            if !quiet && io::stderr().is_terminal() {
                say(format_args!("timing {} …", shape.name));
            }
            let workload = (shape.candidates == 0 && !shape.curve)
                .then(|| BenchmarkData::new(shape, self.runs.get()))
                .transpose()?;
            let read_limit_gb_per_second = workload.as_ref().map(BenchmarkData::read_limit).transpose()?;
            let mut outcome = Outcome { shape, read_limit_gb_per_second, measurements: Vec::new() };
            for &device in &devices {
                outcome.measurements.extend(match &workload {
                    Some(workload) => workload.measure(device, &choice)?,
                    None if shape.curve => curve::measure(shape, self.runs.get(), device, &choice)?,
                    None => scan::measure(shape, self.runs.get(), device, &choice)?,
                });
            }
            outcome.find_ceilings();
            report.shapes.push(outcome);
        }
        match self.format.as_str() {
            "json" => print(&(serde_json::to_string_pretty(&report).map_err(io::Error::from)? + "\n")),
            _ => print(&report.render()),
        }
    }
}

impl Report {
    fn render(&self) -> String {
        let label =
            if self.software_gpu { " (SOFTWARE: it runs on the CPU, and its times are not a GPU's)" } else { "" };
        let head = format!("CPU: {}\nGPU: {}{label}\n", self.cpu, self.gpu.as_deref().unwrap_or("none"));
        let legend = "\ncold: with opening the device. warm: from host memory. resident: a new target for a design that is there.\n\
                      rows, wait and solve are the mean thread's, and add up to a run; the kernel overlaps them.\n\
                      host: the CPU time of all threads but the driver's. ceiling: the CPU's over the GPU's, which is the speed-up\n\
                      that a GPU would give if it took no time. It is a bound, not a GPU's result, and holds on a software adapter too.\n\
                      error: the worst against the reference. In a permutation test each shuffle of a target counts as a fit, and in a scan each pair.\n";
        [head].into_iter().chain(self.shapes.iter().map(Outcome::render)).collect::<String>() + legend
    }
}

impl Outcome {
    /// Compares each warm run on a GPU with the CPU's run of the same mode, if that was timed.
    fn find_ceilings(&mut self) {
        let on_cpu = self.measurements.iter().filter(|measured| measured.device == "cpu" && measured.mode != "cold");
        for (mode, cpu_ms) in Vec::from_iter(on_cpu.map(|measured| (measured.mode, measured.host_ms))) {
            let on_gpu = self.measurements.iter_mut().filter(|measured| measured.device.starts_with("gpu"));
            // Windows counts CPU time in steps of 16 ms, so a short job may show none.
            on_gpu
                .filter(|measured| measured.mode == mode && measured.host_ms > 0.0 && cpu_ms > 0.0)
                .for_each(|measured| measured.ceiling = Some(cpu_ms / measured.host_ms));
        }
    }

    fn render(&self) -> String {
        let Benchmark { name, groups, rows, columns, targets, shuffles, candidates, logit, curve } = self.shape;
        let tests = match (shuffles, candidates) {
            (0, 0) if logit => ", a logit".to_owned(),
            (0, 0) if curve => ", a peak of 4 parameters without starts".to_owned(),
            (0, 0) => String::new(),
            (0, _) => format!(", {targets} against each of {candidates}"),
            _ => format!(", {targets} tested with {shuffles} shuffles"),
        };
        let slowest = self.measurements.iter().fold(0.0, |slowest, measured| measured.ms.max(slowest));
        let time = |ms: Option<f64>| ms.map_or(String::new(), |ms| format!("{ms:.1}"));
        let row = |measured: &Measurement| {
            let mut row = vec![measured.device.clone(), measured.mode.to_owned(), time(Some(measured.ms))];
            row.push("█".repeat((measured.ms / slowest * BAR_WIDTH).ceil() as usize));
            row.extend([measured.rows_ms, measured.wait_ms, measured.solve_ms, measured.kernel_ms].map(time));
            row.extend([
                time(Some(measured.host_ms)),
                measured.ceiling.map_or(String::new(), |ceiling| format!("{ceiling:.1}x")),
                format!("{:.0}", measured.fits_per_second),
                format!("{:.1}", measured.gb_per_second),
                format!("{:.0e}", measured.worst_difference),
            ]);
            row
        };
        let header = [
            "device", "mode", "ms", "", "rows", "wait", "solve", "kernel", "host", "ceiling", "fits/s", "GB/s", "error",
        ];
        let table = aligned(
            header.map(str::to_owned).to_vec(),
            self.measurements.iter().map(row).collect(),
            (0..header.len()).map(|column| column == 2 || column > 3),
        );
        let limit = self.read_limit_gb_per_second.map(|limit| format!("; reading alone runs at {limit:.1} GB/s"));
        let (megabytes, limit) = (self.shape.bytes() / 1_000_000, limit.unwrap_or_default());
        format!("\n{name}: {groups} groups x {rows} rows x {columns} columns{tests}, {megabytes} MB{limit}\n{table}")
    }
}
