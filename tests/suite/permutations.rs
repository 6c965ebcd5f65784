//! Permutation tests.

use arrow_array::RecordBatch;
use manyfit::{Options, Solver, Table};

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

on_every_device! {
    fn a_seed_gives_the_counts_of_f64(solver) {
        let wide = "y* ~ x * z + I(x^2) + I(z^2) + I(x^3) + I(z^3) + abs(x)";
        let cases = [
            (null_data(1, 1, 70, 300, 0.0), "y* ~ x + z", 150),
            (null_data(2, 45, 13, 1, 0.0), "y* ~ x + z - 1", 333),
            (null_data(3, 7, 40, 5, 0.01), "y* ~ x + z", 99),
            (null_data(4, 2, 50, 3, 0.0), wide, 130),
            (tied_data(), "y* ~ x", 999),
            (tied_data(), "y* ~ x + C(z)", 999),
        ];
        for (data, formula, shuffles) in cases {
            let ours = p_values(solver, &data, formula, shuffles, &[]);
            assert!(ours[0].len() >= 9 && ours[0].iter().zip(&ours[1]).all(|(own, family)| own <= family));
            assert_eq!(ours, p_values(&Solver::new(Device::Reference), &data, formula, shuffles, &[]), "{formula}");
        }
    }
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
