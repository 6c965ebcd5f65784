//! Permutation tests.

use arrow_array::RecordBatch;
use manyfit::{
    Device, Error, Options, Progress, Solver, Table,
    nalgebra::{DMatrix, DVector},
};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::common::{Random, floats, numbers, table};

/// Correlated targets that depend on `z` but not on `x`.
fn null_data(seed: u64, groups: usize, rows: usize, targets: usize, gaps: f64) -> RecordBatch {
    let (random, length) = (&mut Random::new(seed), groups * rows);
    let (z, shared) = (random.normals(length), random.normals(length));
    let x: Vec<f64> = z.iter().map(|z| z + random.normal()).collect();
    let names: Vec<String> = (0..targets).map(|target| format!("y{target}")).collect();
    let mut target = || {
        numbers(random.gappy(length, gaps).into_iter().enumerate().map(|(row, own)| 2.0 * z[row] + shared[row] + own))
    };
    let targets: Vec<_> = names.iter().map(|name| (name.as_str(), target())).collect();
    table(
        [("g", numbers((0..length).map(|row| (row / rows) as f64))), ("x", numbers(x)), ("z", numbers(z))]
            .into_iter()
            .chain(targets),
    )
}

/// Each test's own p-value and its family's.
fn p_values(solver: &Solver, data: &RecordBatch, formula: &str, shuffles: usize, test: &[&str]) -> [Vec<f64>; 2] {
    let options = Options {
        permutations: Some(shuffles),
        test: test.iter().map(|&term| term.into()).collect(),
        seed: Some(5),
        ..Options::by(["g"])
    };
    let fits = solver.fit_table(data, formula, &options).unwrap().table(Table::Coefficients).unwrap();
    ["permutation_p_value", "family_p_value"]
        .map(|name| floats(&fits, name).into_iter().filter(|p| !p.is_nan()).collect())
}

/// Zeros and ones, so that many shuffles tie exactly.
fn tied_data() -> RecordBatch {
    let random = &mut Random::new(3);
    table(
        [("g", 3), ("x", 2), ("z", 2), ("y0", 2), ("y1", 2), ("y2", 3)]
            .map(|(name, levels)| (name, numbers(random.codes(72, levels)))),
    )
}

/// Shuffle `number` of the seed 5. No release may change it.
fn shuffle(rows: usize, number: u64) -> Vec<usize> {
    let base = Xoshiro256PlusPlus::seed_from_u64(5).next_u64() ^ ((rows as u64) << 32);
    let (mut random, mut order) =
        (Xoshiro256PlusPlus::seed_from_u64(base.wrapping_add(number)), Vec::from_iter(0..rows));
    (0..rows).for_each(|row| order.swap(row, ((u128::from(random.next_u64()) * (row as u128 + 1)) >> 64) as usize));
    order
}

/// The observed |t| of `term`, then that of a refit under each shuffle. `rows` start with a 1.
fn refits(rows: &[Vec<f64>], columns: usize, term: usize, target: usize, shuffles: usize) -> Vec<f64> {
    let used: Vec<usize> = (0..rows.len()).filter(|&row| !rows[row][target].is_nan()).collect();
    let x = DMatrix::from_fn(used.len(), columns, |at, column| rows[used[at]][column]);
    let y = DVector::from_fn(used.len(), |at, _| rows[used[at]][target]);
    let inverse = |x: &DMatrix<f64>| x.tr_mul(x).try_inverse().unwrap();
    let (reduced, full) = (x.clone().remove_column(term), inverse(&x));
    let fitted = &reduced * (inverse(&reduced) * reduced.tr_mul(&y));
    let t = |y: &DVector<f64>| {
        let estimates = &full * x.tr_mul(y);
        let variance = (y - &x * &estimates).norm_squared() / (used.len() - columns) as f64;
        estimates[term].abs() / (variance * full[(term, term)]).sqrt()
    };
    let shuffled = |number: usize| {
        let order = shuffle(rows.len(), number as u64);
        let source = |row: usize| {
            let mut onward = std::iter::successors(Some(order[row]), |&row| Some(order[row]));
            onward.find_map(|row| used.binary_search(&row).ok()).unwrap()
        };
        t(&DVector::from_fn(used.len(), |at, _| fitted[at] + y[source(used[at])] - fitted[source(used[at])]))
    };
    [t(&y)].into_iter().chain((0..shuffles).map(shuffled)).collect()
}

/// Freedman and Lane's test by the book, of every term. The table has the group, the terms, then the targets.
fn by_refitting(data: &RecordBatch, terms: usize, shuffles: usize) -> [Vec<f64>; 2] {
    let columns: Vec<Vec<f64>> = data.schema().fields().iter().map(|field| floats(data, field.name())).collect();
    let mut rows: Vec<Vec<f64>> =
        (0..data.num_rows()).map(|row| columns.iter().map(|column| column[row]).collect()).collect();
    rows.retain(|row| row[terms + 1..].iter().any(|value| !value.is_nan()));
    rows.sort_by(|a, b| a.partial_cmp(b).unwrap());
    let (mut own, mut family) = (Vec::new(), Vec::new());
    for group in rows.chunk_by_mut(|a, b| a[0] == b[0]) {
        group.iter_mut().for_each(|row| row[0] = 1.0);
        let of_target = |target| (1..=terms).map(|term| refits(group, terms + 1, term, target, shuffles)).collect();
        let all: Vec<Vec<Vec<f64>>> = (terms + 1..columns.len()).map(of_target).collect();
        for (term, statistics) in all.iter().flat_map(|target| target.iter().enumerate()) {
            let p_value = |under: &dyn Fn(usize) -> f64| {
                let at_least = (1..=shuffles).filter(|&number| under(number) >= statistics[0] * (1.0 - 1e-9) - 1e-9);
                (1 + at_least.count()) as f64 / (1 + shuffles) as f64
            };
            own.push(p_value(&|number| statistics[number]));
            family.push(p_value(&|number| all.iter().map(|target| target[term][number]).fold(0.0, f64::max)));
        }
    }
    [own, family]
}

fn panel(groups: usize, rows: usize, terms: usize, targets: usize, gaps: f64) -> RecordBatch {
    let (random, length) = (&mut Random::new(terms as u64), groups * rows);
    let names = Vec::from_iter(
        (0..terms).map(|term| format!("x{term}")).chain((0..targets).map(|target| format!("y{target}"))),
    );
    // The first target has no gaps.
    let columns = names
        .iter()
        .enumerate()
        .map(|(at, name)| (&name[..], numbers(random.gappy(length, if at > terms { gaps } else { 0.0 }))));
    table([("g", numbers((0..length).map(|row| (row / rows) as f64)))].into_iter().chain(columns))
}

on_every_device! {
    fn a_seed_gives_the_counts_of_plain_refits(solver) {
        // Lanes filled by targets, by groups and by terms, without gaps and with few or many.
        let cases = [
            (panel(1, 70, 2, 100, 0.0), 2, 150),
            (panel(45, 13, 3, 1, 0.0), 3, 333),
            (panel(2, 30, 8, 1, 0.0), 8, 130),
            (panel(1, 30, 7, 19, 0.0), 7, 70),
            (panel(7, 40, 2, 5, 0.02), 2, 99),
            (panel(1, 60, 1, 40, 0.5), 1, 99),
            (panel(1, 50, 9, 3, 0.1), 9, 99),
            (tied_data(), 2, 999),
        ];
        for (data, terms, shuffles) in cases {
            assert_eq!(p_values(solver, &data, "y* ~ .", shuffles, &[]), by_refitting(&data, terms, shuffles), "{terms} terms");
        }
    }

    fn a_cancelled_test_ends_whatever_its_shape(solver) {
        // Each of these would take hours.
        for data in [panel(1, 300, 3, 500, 0.0), panel(1, 300, 3, 100, 0.04), panel(1, 20_000, 2, 1, 0.0), panel(1, 300, 40, 1, 0.0)] {
            let progress = Progress::default();
            let options = Options { permutations: Some(1_000_000_000), progress: progress.clone(), ..Options::by(["g"]) };
            std::thread::scope(|scope| {
                let job = scope.spawn(|| solver.fit_table(&data, "y* ~ .", &options).map(drop));
                while progress.read().0 != "shuffling" && !job.is_finished() {
                    std::thread::yield_now();
                }
                std::thread::sleep(std::time::Duration::from_millis(30));
                progress.cancel();
                assert!(matches!(job.join().unwrap(), Err(Error::Cancelled)));
            });
        }
    }
}

/// Formulas that the plain refits do not take.
fn assert_counts_of_f64(solver: &Solver) {
    let wide = "y* ~ x * z + I(x^2) + I(z^2) + I(x^3) + I(z^3) + abs(x)";
    let cases = [
        (null_data(2, 45, 13, 1, 0.0), "y* ~ x + z - 1", 333),
        (null_data(4, 2, 50, 3, 0.0), wide, 130),
        (tied_data(), "y* ~ x", 999),
    ];
    for (data, formula, shuffles) in cases {
        let ours = p_values(solver, &data, formula, shuffles, &[]);
        assert!(ours[0].len() >= 9);
        assert_eq!(ours, p_values(&Solver::new(Device::Reference), &data, formula, shuffles, &[]), "{formula}");
    }
}

#[test]
fn the_cpu_kernel_gives_the_counts_of_f64() {
    assert_counts_of_f64(&Solver::new(Device::Cpu));
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_kernel_gives_the_counts_of_f64() {
    assert_counts_of_f64(&crate::common::GPU);
}

#[test]
fn other_groups_and_the_row_order_change_no_count() {
    let (solver, data) = (Solver::default(), null_data(5, 6, 20, 3, 0.03));
    let together = p_values(&solver, &data, "y* ~ x + z", 500, &["x"]);
    assert_eq!(together, p_values(&solver, &Random::new(1).shuffled(&data), "y* ~ x + z", 500, &["x"]));
    assert_eq!(
        together.map(|all| all[6..9].to_vec()),
        p_values(&solver, &data.slice(40, 20), "y* ~ x + z", 500, &["x"])
    );
}

#[test]
fn ties_count_as_at_least() {
    // Fisher's tea lady: 34 of the 70 ways to choose four cups are at least as extreme as three right.
    let column = |values: [u8; 8]| numbers(values.map(f64::from));
    let data = table([
        ("g", column([0; 8])),
        ("x", column([1, 1, 1, 1, 0, 0, 0, 0])),
        ("y", column([1, 1, 1, 0, 1, 0, 0, 0])),
    ]);
    let [own, _] = p_values(&Solver::default(), &data, "y ~ x", 99_999, &[]);
    assert!((own[0] - 34.0 / 70.0).abs() < 0.006, "{own:?}");
}

#[test]
fn under_the_null_p_values_are_uniform_and_the_family_wise_error_is_at_its_level() {
    for gaps in [0.0, 0.05] {
        let [own, family] = p_values(&Solver::default(), &null_data(6, 1500, 25, 4, gaps), "y* ~ x + z", 99, &["x"]);
        // Four standard errors of a share among 1,500 independent groups.
        let near = |share: f64, level: f64| (share - level).abs() < 4.0 * (level * (1.0 - level) / 1500.0).sqrt();
        for level in [0.05, 0.2, 0.5, 0.8] {
            assert!(near(own.iter().filter(|p| **p <= level).count() as f64 / 6000.0, level), "own, at {level}");
            assert!(
                near(family.chunks(4).filter(|four| four.iter().any(|p| *p <= level)).count() as f64 / 1500.0, level),
                "family, at {level}"
            );
        }
    }
}
