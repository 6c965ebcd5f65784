//! Each device on the five standard shapes, cut down to a few MB.

use arrow_array::{cast::AsArray, types::Float64Type};
use criterion::{Criterion, Throughput};
use manyfit::{AdapterChoice, Batch, Device, Panel, Solver};

/// Groups, rows, and columns with the target.
const SHAPES: [(&str, usize, usize, usize); 5] = [
    ("tiny", 10_000, 24, 4),
    ("panel", 500, 252, 8),
    ("medium", 32, 1_000, 32),
    ("wide", 8, 2_500, 64),
    ("very-wide", 2, 5_000, 128),
];

fn main() -> manyfit::Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut devices = vec![("cpu", Solver::new(Device::Cpu)), ("reference", Solver::new(Device::Reference))];
    if let Some(adapter) = AdapterChoice::default().adapters().first() {
        devices.push((if adapter.is_software() { "software-gpu" } else { "gpu" }, Solver::new(Device::Gpu)));
    }
    for (name, groups, rows, width) in SHAPES {
        let table =
            Panel { groups, rows, terms: width - 1, noise: (width * width) as f64, ..Panel::default() }.batch()?;
        let columns: Vec<&[f64]> =
            table.columns()[1..].iter().map(|column| &column.as_primitive::<Float64Type>().values()[..]).collect();
        let batch = Batch::new(columns[..width - 1].to_vec(), columns[width - 1])?.groups(vec![rows; groups])?;
        let mut shape = criterion.benchmark_group(name);
        shape.throughput(Throughput::Bytes((8 * groups * rows * width) as u64));
        for (device, solver) in &devices {
            shape.bench_function(*device, |bencher| bencher.iter(|| solver.fit(&batch).expect("the device works")));
        }
    }
    criterion.final_summary();
    Ok(())
}
