//! `cargo bench`: the GPU against the CPU, each kernel, and each solve. `cargo bench -- kernel/` picks one group.
//!
//! The data is a few MB, so that a run takes minutes. `manyfit bench` has sizes that fill a large GPU.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use criterion::{Bencher, Criterion, Throughput};
use manyfit::{
    AdapterChoice, Batch, Columns, Device, Errors, Loss, Options, Panel, Penalty, Result, Route, Solver, Spec, Stages,
    Table,
    arrow_array::{RecordBatch, cast::AsArray, types::Float64Type},
    factorise_in_lanes,
    nalgebra::{Cholesky, DMatrix},
};

/// A name, then the groups, their rows, and the terms.
const SHAPES: [(&str, [usize; 3]); 5] = [
    ("tiny", [10_000, 24, 3]),
    ("panel", [500, 252, 7]),
    ("medium", [32, 1_000, 31]),
    ("wide", [8, 2_500, 63]),
    ("very-wide", [2, 5_000, 127]),
];
const PANEL: [usize; 3] = SHAPES[1].1;

/// Seeded columns, with one target.
struct Sample {
    terms: Vec<Vec<f64>>,
    target: Vec<f64>,
    lengths: Vec<usize>,
}

impl Sample {
    fn new([groups, rows, terms]: [usize; 3]) -> Result<Self> {
        // Against the generator's rising coefficients, this much noise keeps R squared ordinary.
        let table = Panel { groups, rows, terms, noise: (terms * terms) as f64, ..Panel::default() }.batch()?;
        let column = |index: usize| table.column(index).as_primitive::<Float64Type>().values().to_vec();
        Ok(Self { terms: (1..=terms).map(column).collect(), target: column(terms + 1), lengths: vec![rows; groups] })
    }

    /// The same with a target of 0 or 1.
    fn binary(mut self) -> Self {
        self.target.iter_mut().for_each(|value| *value = f64::from(*value > 0.0));
        self
    }

    fn batch(&self) -> Result<Batch<'_>> {
        Batch::new(Vec::from_iter(self.terms.iter().map(Vec::as_slice)), &self.target)?.groups(self.lengths.clone())
    }

    fn throughput(&self) -> Throughput {
        Throughput::Bytes((8 * self.target.len() * (self.terms.len() + 1)) as u64)
    }
}

/// The CPU, and a GPU if there is one. A software adapter is named as such, since its times say nothing of hardware.
fn solvers() -> Vec<(&'static str, Solver)> {
    let gpu = AdapterChoice::default().adapters().into_iter().next();
    let gpu = gpu.map(|adapter| (if adapter.is_software() { "software-gpu" } else { "gpu" }, Solver::new(Device::Gpu)));
    [("cpu", Solver::new(Device::Cpu))].into_iter().chain(gpu).collect()
}

fn time<T>(bencher: &mut Bencher<'_>, work: impl Fn() -> Result<T>) {
    bencher.iter(|| work().expect("the device works"));
}

/// Times one stage of a least-squares fit.
fn time_stage(bencher: &mut Bencher<'_>, solver: &Solver, batch: &Batch<'_>, stage: fn(Stages) -> Duration) {
    bencher.iter_custom(|runs| (0..runs).map(|_| stage(solver.profile(batch).expect("the device works").1)).sum());
}

/// Whole least-squares fits from host memory.
fn devices(criterion: &mut Criterion, solvers: &[(&str, Solver)]) -> Result<()> {
    let mut group = criterion.benchmark_group("device");
    for (shape, size) in SHAPES {
        let sample = Sample::new(size)?;
        let batch = sample.batch()?;
        group.throughput(sample.throughput());
        for (device, solver) in solvers {
            group.bench_function(format!("{shape}/{device}"), |bencher| time(bencher, || solver.fit(&batch)));
        }
    }
    Ok(())
}

/// The Gram kernels alone, by the GPU's own clock where it has one.
fn gram_kernels(criterion: &mut Criterion, solvers: &[(&str, Solver)]) -> Result<()> {
    let mut kernels = vec![("cpu".to_owned(), solvers[0].1.clone())];
    if let [_, (device, solver)] = solvers {
        kernels.push((format!("{device}-integer"), Solver::new(Device::GpuPortable)));
        if AdapterChoice::default().adapters()[0].float64 {
            kernels.push((format!("{device}-f64"), solver.with_float64()));
        }
    }
    let mut group = criterion.benchmark_group("kernel/gram");
    for (shape, size) in SHAPES {
        let sample = Sample::new(size)?;
        let batch = sample.batch()?;
        group.throughput(sample.throughput());
        for (kernel, solver) in &kernels {
            let stage = |stages: Stages| stages.kernel.unwrap_or(stages.rows + stages.wait);
            group.bench_function(format!("{shape}/{kernel}"), |bencher| time_stage(bencher, solver, &batch, stage));
        }
    }
    Ok(())
}

/// Each other kernel, in the smallest job that consists mostly of it.
fn other_kernels(criterion: &mut Criterion, solvers: &[(&str, Solver)]) -> Result<()> {
    let (sample, binary) = (Sample::new(PANEL)?, Sample::new(PANEL)?.binary());
    let weights: Vec<f64> = sample.terms[0].iter().map(|value| 1.0 + value.abs()).collect();
    let singles: Vec<f32> = sample.terms.iter().flatten().map(|&value| value as f32).collect();
    let singles = Columns::from(Vec::from_iter(singles.chunks(sample.target.len())));
    let batch = sample.batch()?;
    let narrow = Batch::new(singles, &binary.target)?.groups(sample.lengths.clone())?;

    let table = |terms, targets| Panel { groups: 1, rows: 200, terms, targets, noise: 1e5, ..Panel::default() }.batch();
    let (genes, markers) = (table(3, 500)?, table(1000, 500)?);
    let permuted = Options { permutations: Some(999), test: vec!["x1".into()], ..Options::default() };
    let screened = Options { max_p: Some(1e-5), ..Options::default() };

    let mut group = criterion.benchmark_group("kernel");
    for (device, solver) in solvers {
        let resident = solver.upload(&batch)?;
        let coefficients = |data: &RecordBatch, formula: &str, options: &Options| {
            solver.fit_table(data, formula, options)?.table(Table::Coefficients)
        };
        let jobs: [(&str, &dyn Fn() -> Result<()>); 4] = [
            ("weigh", &|| resident.fit_weighted(&sample.target, &weights).map(discard)),
            ("widen", &|| solver.fit(&narrow).map(discard)),
            ("permute", &|| coefficients(&genes, "y* ~ x1 + x2 + x3", &permuted).map(discard)),
            ("screen", &|| coefficients(&markers, "y* ~ each(x*)", &screened).map(discard)),
        ];
        for (kernel, job) in jobs {
            group.bench_function(format!("{kernel}/{device}"), |bencher| time(bencher, job));
        }
    }
    Ok(())
}

fn discard<T>(result: T) {
    black_box(result);
}

/// The solves on the CPU: Cholesky's alone, and then each other as part of a whole fit.
fn solves(criterion: &mut Criterion) -> Result<()> {
    let (mut group, cpu) = (criterion.benchmark_group("solve"), Solver::new(Device::Cpu));
    for (shape, [groups, _, terms]) in SHAPES {
        // With hardly more rows than terms, the solve is most of the work.
        let sample = Sample::new([groups, 2 * terms + 2, terms])?;
        let batch = sample.batch()?;
        group.bench_function(format!("cholesky/{shape}"), |bencher| {
            time_stage(bencher, &cpu, &batch, |stages| stages.solve);
        });
    }

    let (sample, mut collinear) = (Sample::new(PANEL)?, Sample::new(PANEL)?);
    collinear.terms[1] = sample.terms[0].iter().zip(&sample.terms[1]).map(|(a, b)| a + 2e-3 * b).collect();
    let (batch, collinear) = (sample.batch()?, collinear.batch()?);
    assert!(cpu.fit(&collinear)?.iter().all(|fit| fit.route() == Route::SecondGram));
    group.bench_function("cholesky-qr2", |bencher| time(bencher, || cpu.fit(&collinear)));
    group.bench_function("householder-qr", |bencher| time(bencher, || Solver::new(Device::Reference).fit(&batch)));

    let levels: Vec<u32> = (0..sample.target.len() as u32).map(|row| row % 20).collect();
    let absorbing = sample.batch()?.absorbing(&[&levels])?;
    group.bench_function("fixed-effects", |bencher| time(bencher, || cpu.fit(&absorbing)));
    let specs = [
        ("sandwich", Spec::least_squares(Errors::Hc3)),
        ("lasso", Spec::penalised(Penalty::lasso(1.0))?),
        ("huber", Spec::m_estimate(Loss::Huber)),
        ("median", Spec::quantile(0.5)?),
    ];
    for (name, spec) in specs {
        group.bench_function(name, |bencher| time(bencher, || cpu.fit_with(&batch, &spec)));
    }
    Ok(())
}

/// One Cholesky factor and its inverse, by our body with a matrix in each SIMD lane, and by nalgebra. Times are for one matrix.
fn lanes_against_nalgebra(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cholesky");
    for (_, [_, _, terms]) in SHAPES {
        let gram = DMatrix::from_fn(terms, terms, |i, j| 0.5f64.powi(i.abs_diff(j) as i32));
        group.bench_function(format!("{terms}/lanes"), |bencher| {
            bencher.iter_custom(|runs| {
                let start = Instant::now();
                let lanes = factorise_in_lanes(gram.as_slice(), runs as usize);
                start.elapsed() / lanes as u32
            });
        });
        group.bench_function(format!("{terms}/nalgebra"), |bencher| {
            bencher.iter(|| {
                let lower = Cholesky::new_unchecked(black_box(&gram).clone()).unpack();
                lower.solve_lower_triangular_unchecked(&DMatrix::identity(terms, terms))
            });
        });
    }
}

fn main() -> Result<()> {
    let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(500));
    let (mut criterion, solvers) = (brief.measurement_time(Duration::from_secs(2)).configure_from_args(), solvers());
    devices(&mut criterion, &solvers)?;
    gram_kernels(&mut criterion, &solvers)?;
    other_kernels(&mut criterion, &solvers)?;
    solves(&mut criterion)?;
    lanes_against_nalgebra(&mut criterion);
    criterion.final_summary();
    Ok(())
}
