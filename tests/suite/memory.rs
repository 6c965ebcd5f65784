//! Tables that are larger than the memory allowed.

use arrow_array::RecordBatch;
use manyfit::{Bytes, Options, Output, Table};
use serde_json::json;

use crate::common::{
    Random, assert_same_table, fails, folder, manyfit, numbers, options, rows, succeeds, table, words,
};

const LENGTH: usize = 30_000;

/// Groups of 20 rows that lie together, though not in key order. Late groups have other levels.
fn grouped() -> RecordBatch {
    let random = &mut Random::new(1);
    table([
        ("g", words((0..LENGTH).map(|row| format!("k{}", row / 20 * 7 % 1500)))),
        ("h", numbers((0..LENGTH).map(|row| f64::from(row % 20 < 10)))),
        ("t", numbers((0..LENGTH).map(|row| row as f64))),
        ("s", words((0..LENGTH).map(|row| ["m", "z", if row < LENGTH - 100 { "p" } else { "n" }][row % 3]))),
        ("x", numbers(random.normals(LENGTH))),
        ("y", numbers(random.gappy(LENGTH, 0.05))),
        ("w", numbers(random.weights(LENGTH))),
    ])
}

fn assert_same_in_parts(data: &RecordBatch, formula: &str, options: Options, outputs: &[Output]) {
    let whole = manyfit::fit(data, formula, &options).unwrap();
    let parts = manyfit::fit(data, formula, &Options { memory: Some(Bytes(1_000_000)), ..options }).unwrap();
    assert!(whole.is_in_memory() && !parts.is_in_memory());
    for output in outputs {
        let (ours, theirs) = (parts.table(output.clone()).unwrap(), whole.table(output.clone()).unwrap());
        assert_eq!(ours.schema(), theirs.schema());
        assert_same_table(&ours, &theirs);
    }
    assert_eq!(parts.summary().unwrap().to_string(), whole.summary().unwrap().to_string());
}

#[test]
fn parts_give_the_same_rows_in_the_same_order() {
    let grouped = grouped();
    let tables = [Table::Coefficients, Table::Wide, Table::Models, Table::Rows, Table::Average].map(Output::Table);
    let all = [&tables[..], &[Output::Predictions(rows(&grouped, (0..LENGTH).step_by(97)).into())]].concat();
    // The last one looks grouped until its very last row.
    for data in [grouped.clone(), Random::new(2).shuffled(&grouped), rows(&grouped, (1..LENGTH).chain([0]))] {
        assert_same_in_parts(&data, "y + w ~ x", options(json!({ "by": ["g"], "lags": 2 })), &all);
        assert_same_in_parts(&data, "y ~ x + s", options(json!({ "by": ["g", "h"], "weights": "w" })), &tables[..4]);
        assert_same_in_parts(
            &data,
            "y ~ x",
            options(json!({ "by": ["g"], "order": "t", "window": "8", "min_rows": 4 })),
            &[tables[1].clone(), tables[3].clone()],
        );
    }
    assert_same_in_parts(
        &grouped,
        "y ~ x + C(s, ref='n')",
        options(json!({ "by": ["g"], "permutations": 19, "test": ["x"] })),
        &tables[..1],
    );
}

#[test]
fn one_group_larger_than_memory_has_plain_and_weighted_fits_and_no_others() {
    let (data, tables) = (grouped(), [Table::Coefficients, Table::Models].map(Output::Table));
    assert_same_in_parts(&data, "y ~ x + I(2 * x) + t", options(json!({ "weights": "w" })), &tables);
    let mut columns = data.columns().to_vec();
    columns[0] =
        words((0..LENGTH).map(|row| if row % 10 == 0 { format!("k{}", row % 3000) } else { "huge".to_owned() }));
    let data = RecordBatch::try_new(data.schema(), columns).unwrap();
    assert_same_in_parts(&data, "y ~ x", Options::by(["g"]), &tables);

    let model = manyfit::fit(data, "y ~ x", &options(json!({ "by": ["g"], "memory": "1MB", "se": "hc3" }))).unwrap();
    let message = model.table(Table::Wide).unwrap_err().to_string();
    assert!(
        ["27000 rows", "`huge`", "`memory`", "robust errors"].iter().all(|word| message.contains(word)),
        "{message}"
    );
}

#[test]
fn temporary_files_leave_nothing_and_their_failure_spares_the_output() {
    let folder = folder(&[("out.csv", b"earlier"), ("scratch/kept", b"")]);
    succeeds(&mut manyfit(folder.path(), &["generate", "--groups=2000", "--shuffle", "-o", "data.csv"]));
    let fit = ["fit", "data.csv", "y ~ .", "--by=group", "--table=wide"];
    let spilling = |more: &[&str], scratch: &str| {
        let mut command = manyfit(folder.path(), &[&fit[..], &["--memory=1MB"], more].concat());
        command.envs(["TMPDIR", "TMP"].map(|name| (name, folder.path().join(scratch))));
        command
    };
    assert_eq!(succeeds(&mut spilling(&[], "scratch")), succeeds(&mut manyfit(folder.path(), &fit)));
    fails(&mut spilling(&["-o", "out.csv"], "absent"), 1, &["temporary file", "TMPDIR"]);
    assert_eq!(std::fs::read(folder.path().join("out.csv")).unwrap(), b"earlier");
    assert_eq!([".", "scratch"].map(|name| folder.path().join(name).read_dir().unwrap().count()), [3, 1]);
}
