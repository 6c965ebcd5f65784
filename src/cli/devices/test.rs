//! `manyfit devices --test`: every kernel of a GPU against the reference.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Adapters, print};
use crate::{
    Batch, Check, Columns, Device, Error, Fits, Result, Route, Solver, Spec,
    numeric::{
        device::{gpu::ScreenForm, permute::MAX_COLUMNS},
        drivers::{
            permutations::PermutationRequest,
            scans::{ScanProblem, ScanRequest},
        },
    },
};

/// What was compared, or how it differs.
type Comparison = std::result::Result<String, String>;

/// A kind of fit that runs one variant of the shaders that form sums.
#[derive(Clone, Copy, PartialEq)]
enum Case {
    Plain,
    Weighted,
    Narrow,
    Resident,
    Reweighted,
}

const CASES: [(Case, &str); 5] = [
    (Case::Plain, "plain fits"),
    (Case::Weighted, "weights and gaps"),
    (Case::Narrow, "f32 and small integers"),
    (Case::Resident, "resident design"),
    (Case::Reweighted, "resident design, new weights"),
];

/// Prints a line for each test as it ends, and returns the exit code.
pub(super) fn run(adapters: &Adapters) -> Result<u8> {
    let solver = Solver::with_adapter(Device::GpuPortable, adapters.choice());
    let gpu = solver.executor.required_gpu()?;
    let adapter = &gpu.adapter;
    print(&format!("{} on {} ({}; {})\n\n", adapter.name, adapter.backend, adapter.kind, adapter.driver))?;
    let mut kernels = vec![("integer", solver.clone())];
    kernels.extend(adapter.float64.then(|| ("f64", solver.with_float64())));
    let mut failures = 0;
    let mut report = |kernel: &str, name: &str, outcome: Result<Comparison>| {
        let (mark, text) = match outcome {
            Ok(Ok(text)) => ("ok", text),
            Ok(Err(text)) | Err(Error::Gpu(text)) => ("FAILED", text),
            Err(error) => return Err(error),
        };
        failures += usize::from(mark != "ok");
        print(&format!("{mark:8}{kernel:14}{name:31}{text}\n")).map(drop)
    };
    for (kernel, solver) in &kernels {
        for (case, name) in CASES {
            report(kernel, name, case.compare(solver))?;
        }
    }
    report("curve", "searches without starts", super::curves::compare(&solver))?;
    // Each number of columns is a shader of its own, and so is a basis that the targets share.
    let few = |targets| (1..=MAX_COLUMNS).map(move |terms| (terms, targets));
    report("permutations", "few targets", compare_counts(&solver, few(3)))?;
    report("permutations", "many targets", compare_counts(&solver, few(40)))?;
    report("permutations", "many terms", compare_counts(&solver, [(11, 1), (20, 17)]))?;
    for form in gpu.screen_forms() {
        let name = match form {
            ScreenForm::Plain => "f32".to_owned(),
            ScreenForm::Matrix { side, .. } => format!("f16 in {side}x{side} matrices"),
        };
        // A device keeps the form that it starts with, so each needs its own.
        let solver = Solver::with_adapter(Device::GpuPortable, adapters.choice());
        solver.executor.required_gpu()?.faster_screen.get_or_init(|| (form, 0.0));
        report("screen", &name, compare_hits(&solver))?;
    }
    if failures == 0 {
        print("\nEvery kernel agrees with the reference.\n")
    } else {
        print(&format!("\n{failures} tests failed. Use the device `cpu` on this machine, and please report this.\n"))
            .map(|_| 3)
    }
}

/// Seeded columns of values between -1 and 1.
fn noise(columns: usize, rows: usize) -> Vec<Vec<f64>> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(columns as u64);
    (0..columns).map(|_| (0..rows).map(|_| random.random_range(-1.0..1.0)).collect()).collect()
}

fn view(columns: &[Vec<f64>]) -> Columns<'_> {
    columns.iter().map(Vec::as_slice).collect::<Vec<_>>().into()
}

impl Case {
    fn compare(self, solver: &Solver) -> Result<Comparison> {
        let mut whole = Check::default();
        for terms in [1, 4, 37] {
            let (check, fits) = self.fit(solver, terms)?;
            if fits.iter().any(|fit| fit.route() != Route::Gpu) {
                return Ok(Err("the CPU had to redo some fits".into()));
            }
            whole = whole.join(check);
        }
        Ok(describe_check(whole))
    }

    fn fit(self, solver: &Solver, terms: usize) -> Result<(Check, Fits)> {
        let lengths = [2 * terms + 13, 128, 301, 1300];
        let mut columns = noise(terms + 4, lengths.iter().sum());
        let weights: Vec<f64> = columns.pop().unwrap_or_default().into_iter().map(f64::exp).collect();
        for (index, column) in columns.iter_mut().enumerate() {
            for (row, value) in column.iter_mut().enumerate() {
                *value = match (self, index % 4) {
                    (Self::Weighted | Self::Reweighted, _) if index == terms && row % 17 == 3 => f64::NAN,
                    (Self::Narrow, 0) => f64::from((1e-3 * *value) as f32),
                    (Self::Narrow, 1) => (50.0 * *value).round(),
                    (Self::Narrow, 2) => 2e6 + (9e3 * *value).round(),
                    (_, 1) => 1.7e9 + 1e3 * *value,
                    (_, 2) => 1e-20 * *value,
                    _ => *value,
                };
            }
        }
        let (design, targets) = columns.split_at(terms);
        let plain = Batch::new(view(design), view(targets))?.groups(lengths)?;
        let is_weighted = matches!(self, Self::Weighted | Self::Reweighted);
        let batch = if is_weighted { plain.clone().weights(&weights)? } else { plain.clone() };
        let fits = match self {
            Self::Resident => solver.upload(&plain)?.fit(view(targets))?,
            Self::Reweighted => solver.upload(&plain)?.fit_weighted(view(targets), &weights)?,
            _ => solver.fit(&batch)?,
        };
        Ok((Check::new(&batch, &fits)?, fits))
    }
}

fn describe_check(check: Check) -> Comparison {
    match check.passed() {
        true => Ok(format!("{} fits, off by at most {:.0e}", check.fits, check.worst)),
        false => Err(check.to_string()),
    }
}

/// Tests every term of some numbers of terms and targets.
fn compare_counts(solver: &Solver, shapes: impl IntoIterator<Item = (usize, usize)>) -> Result<Comparison> {
    let (lengths, reference, mut tests) = ([45, 45, 70], Solver::new(Device::Reference), 0);
    for (terms, targets) in shapes {
        let columns = noise(terms + targets, lengths.iter().sum());
        let batch = Batch::new(view(&columns[..terms]), view(&columns[terms..]))?.groups(lengths)?;
        let fits = Solver::new(Device::Cpu).fit(&batch)?;
        let request = PermutationRequest {
            batch: &batch,
            fits: &fits,
            tested: &|_| (1..=terms).collect(),
            shuffles: 150,
            seed: 1,
        };
        let [ours, theirs] = [request.run(solver)?, request.run(&reference)?].map(|p_values| {
            p_values.per_test.into_iter().chain(p_values.family).filter(|p| !p.is_nan()).collect::<Vec<_>>()
        });
        if ours != theirs {
            return Ok(Err(format!("the counts differ with {terms} terms and {targets} targets")));
        }
        tests += ours.len() / 2;
    }
    Ok(Ok(format!("{tests} tests, the same counts")))
}

/// Scans with gaps on both sides, in shapes that end inside a workgroup and inside a strip.
fn compare_hits(solver: &Solver) -> Result<Comparison> {
    let (cpu, mut hits) = (Solver::new(Device::Cpu), 0);
    for (rows, candidates, targets) in [(21, 3, 1), (150, 131, 141), (700, 40, 20)] {
        let mut columns = noise(targets + candidates + 2, rows);
        columns.iter_mut().step_by(3).enumerate().for_each(|(at, column)| column[at % rows] = f64::NAN);
        columns.push(vec![1.0; rows]);
        let batch = Batch::new(view(&columns[targets + candidates..]), view(&columns[..targets]))?;
        let problem = ScanProblem::of_slices(batch, view(&columns[targets..][..candidates]));
        let scan = |solver| {
            let found = problem.scan(ScanRequest {
                solver,
                spec: &Spec::default(),
                max_p: Some(0.05),
                check: false,
                whole: None,
            })?;
            Ok::<_, Error>(found.tests.iter().map(|test| (test.candidate, test.target)).collect::<Vec<_>>())
        };
        let ours = scan(solver)?;
        if ours != scan(&cpu)? {
            return Ok(Err(format!("the hits differ with {candidates} candidates and {targets} targets")));
        }
        hits += ours.len();
    }
    Ok(Ok(format!("{hits} hits, the same pairs")))
}
