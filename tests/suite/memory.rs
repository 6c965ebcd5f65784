//! Tables that are larger than the memory allowed.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_ipc::{
    CompressionType,
    writer::{FileWriter, IpcWriteOptions, StreamWriter},
};
use arrow_schema::DataType;
use manyfit::{Bytes, Options, Output, Table};
use serde_json::json;

use crate::common::{
    Random, assert_same_table, fails, fitted, folder, manyfit, numbers, options, rows, succeeds, table, words,
};

const LENGTH: usize = 30_000;

/// Groups of 20 rows that lie together, though not in key order. Late groups have other levels.
fn grouped() -> RecordBatch {
    let random = &mut Random::new(1);
    let month = |count: usize| format!("{}-{:02}", 1900 + count / 12, count % 12 + 1);
    table([
        ("g", words((0..LENGTH).map(|row| month(row / 20 * 7 % 1500)))),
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
        ["27000 rows", "`huge`", "`memory`", "`se=\"hc3\"`"].iter().all(|word| message.contains(word)),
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

#[test]
fn keys_and_parts_too_many_to_hold_at_once_keep_their_order() {
    // Keys that are sorted as numbers, and take several rounds to rank and two to merge.
    let (groups, random) = (150_000, &mut Random::new(3));
    let key = |group: usize| (group * 7919 % groups) as f64;
    let data = table([("g", numbers((0..groups).map(key))), ("y", numbers(random.weights(groups)))]);
    // The last row's key comes back after more groups than are remembered while reading.
    for data in [rows(&data, (0..groups).chain([groups - 9000])), data] {
        assert_same_in_parts(&data, "y ~ 1", Options::by(["g"]), &[Table::Wide, Table::Average].map(Output::Table));
    }
}

#[test]
fn an_arrow_batch_that_is_read_in_slices_gives_the_same_table() {
    let (length, random) = (70_001, &mut Random::new(4));
    let text = words((0..length).map(|row| format!("{}{}", "long key ".repeat(row % 3 * 4), row % 5)));
    let typed = |column: &ArrayRef, data_type| arrow_cast::cast(column, &data_type).unwrap();
    let gappy = |column: ArrayRef| {
        arrow_select::nullif::nullif(&column, &(0..length).map(|row| Some(row % 11 == 3)).collect()).unwrap()
    };
    let list = DataType::new_list(DataType::Utf8View, true);
    let data = table([
        ("unused", typed(&typed(&text, DataType::Utf8View), list)),
        ("plain", gappy(text.clone())),
        ("large", typed(&text, DataType::LargeUtf8)),
        ("view", gappy(typed(&text, DataType::Utf8View))),
        ("coded", gappy(typed(&text, DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into())))),
        ("flag", gappy(typed(&numbers(random.codes(length, 2)), DataType::Boolean))),
        ("x", typed(&numbers(random.normals(length)), DataType::Float32)),
        ("y", gappy(numbers(random.normals(length)))),
    ]);
    let (folder, by) = (folder(&[]), json!(["plain", "large", "view", "coded"]));
    let wanted = fitted(&data, "y ~ x + flag", json!({ "by": by }), Table::Wide);
    for packing in [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)] {
        let (packing, schema) = (IpcWriteOptions::default().try_with_compression(packing).unwrap(), data.schema());
        let mut file = FileWriter::try_new_with_options(Vec::new(), &schema, packing.clone()).unwrap();
        let mut stream = StreamWriter::try_new_with_options(Vec::new(), &schema, packing).unwrap();
        (0..2).for_each(|_| file.write(&data.slice(0, 0)).and_then(|()| stream.write(&data.slice(0, 0))).unwrap());
        file.write(&data).and_then(|()| stream.write(&data)).unwrap();
        for bytes in [file.into_inner().unwrap(), stream.into_inner().unwrap()] {
            let (path, options) = (folder.path().join("data"), options(json!({ "by": by, "memory": "4MB" })));
            std::fs::write(&path, &bytes).unwrap();
            assert_same_table(
                &manyfit::fit(&*path, "y ~ x + flag", &options).unwrap().table(Table::Wide).unwrap(),
                &wanted,
            );
            std::fs::write(&path, &bytes[..bytes.len() * 9 / 10]).unwrap();
            let cut_off = manyfit::fit(&*path, "y ~ x + flag", &options).and_then(|model| model.table(Table::Wide));
            assert!(cut_off.unwrap_err().to_string().contains("cut off"));
        }
    }
}

#[cfg(target_os = "linux")]
mod peak {
    use std::{fs::File, path::Path, process::Stdio, sync::Arc};

    use arrow_array::{DictionaryArray, Int32Array};
    use parquet::{arrow::ArrowWriter, file::properties::WriterProperties};

    use super::*;

    /// Runs the command with `--memory 8MB`, holds it to its bound, and returns its exit code and what it said.
    fn bounded(folder: &Path, arguments: &[&str], input: Stdio) -> (Option<i32>, String) {
        let mut command =
            manyfit(folder, &[&["fit", "--memory=8MB", "--format=arrow", "-o", "/dev/null"], arguments].concat());
        let (mut child, mut peak) = (command.stdin(input).stderr(Stdio::piped()).spawn().unwrap(), 0);
        // What `wait4` tells would include this process's own memory.
        while child.try_wait().unwrap().is_none() {
            let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let so_far =
                status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
            peak = so_far.unwrap_or(peak);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!((1..90_000_000).contains(&(1024 * peak)), "{arguments:?} took {peak} kB");
        let ended = child.wait_with_output().unwrap();
        (ended.status.code(), String::from_utf8(ended.stderr).unwrap())
    }

    fn saved(data: &RecordBatch) -> tempfile::TempDir {
        let folder = folder(&[]);
        let create = |name| File::create(folder.path().join(name)).unwrap();
        let packing = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
        let mut arrow = FileWriter::try_new_with_options(create("data.arrow"), &data.schema(), packing).unwrap();
        arrow.write(data).and_then(|()| arrow.finish()).unwrap();
        folder
    }

    #[track_caller]
    fn assert_fits(ended: (Option<i32>, String), fits: usize) {
        assert!(ended.0 == Some(0) && ended.1.contains(&format!("{fits} fits")), "{ended:?}");
    }

    #[test]
    fn one_packed_batch_a_piped_file_and_many_groups() {
        let length = 3_000_000;
        let column = |value: fn(usize) -> usize| numbers((0..length).map(|row| value(row) as f64));
        let data = table([
            ("g", column(|row| row / 3)),
            ("h", column(|row| row / 3000)),
            ("x", column(|row| row % 7)),
            ("y", column(|row| row % 5)),
        ]);
        let (folder, plain) = (saved(&data), WriterProperties::builder().set_dictionary_enabled(false).build());
        assert_fits(
            bounded(folder.path(), &["data.arrow", "y ~ x", "--by=g", "--table=average"], Stdio::null()),
            1_000_000,
        );

        let path = folder.path().join("data.parquet");
        let mut parquet = ArrowWriter::try_new(File::create(&path).unwrap(), data.schema(), Some(plain)).unwrap();
        parquet.write(&data).and_then(|()| parquet.close()).unwrap();
        assert_fits(bounded(folder.path(), &["-", "y ~ x", "--by=h"], File::open(path).unwrap().into()), 1000);
    }

    #[test]
    fn long_keys() {
        let (length, random) = (80_000, &mut Random::new(1));
        let keys = words((0..400).map(|key| format!("{key:k>1500}")));
        let keys = DictionaryArray::new(Int32Array::from_iter_values((0..length).map(|row| row % 400)), keys);
        let folder =
            saved(&table([("g", Arc::new(keys) as ArrayRef), ("y", numbers(random.normals(length as usize)))]));
        assert_fits(bounded(folder.path(), &["data.arrow", "y ~ 1", "--by=g", "--table=rows"], Stdio::null()), 400);
    }

    #[test]
    fn many_targets() {
        let (names, values): (Vec<String>, _) =
            ((0..6000).map(|target| format!("y{target}")).collect(), numbers(Random::new(1).normals(300)));
        let groups = ("g", numbers((0..300).map(|row| f64::from(row % 30))));
        let folder = saved(&table(names.iter().map(|name| (name.as_str(), values.clone())).chain([groups])));
        assert_fits(bounded(folder.path(), &["data.arrow", "y* ~ 1", "--by=g"], Stdio::null()), 180_000);
    }

    #[test]
    fn levels_that_differ_by_group() {
        let column = |value: fn(usize) -> usize| numbers((0..60_000).map(|row| value(row) as f64));
        let folder =
            saved(&table([("g", column(|row| row / 6)), ("s", column(|row| row / 2)), ("y", column(|row| row % 7))]));
        let run = |table| bounded(folder.path(), &["data.arrow", "y ~ C(s)", "--by=g", table], Stdio::null());
        assert_fits(run("--table=coefficients"), 10_000);
        let (code, message) = run("--table=wide");
        assert!(code == Some(2) && message.contains("`wide` would have") && message.contains("--memory"), "{message}");
    }

    #[test]
    fn the_default_stays_within_the_address_space() {
        let column = |value: fn(usize) -> usize| numbers((0..6_000_000).map(|row| value(row) as f64));
        let folder =
            saved(&table([("g", column(|row| row / 3)), ("x", column(|row| row % 7)), ("y", column(|row| row % 5))]));
        let script = "ulimit -d 250000; exec \"$0\" fit data.arrow 'y ~ x' --by=g --table=average --device=cpu";
        let mut shell = std::process::Command::new("sh");
        let means = succeeds(shell.current_dir(folder.path()).args(["-c", script, env!("CARGO_BIN_EXE_manyfit")]));
        assert!(means.contains(",2000000,0,ok"), "{means}");
    }
}

#[test]
fn parquet_pages_that_alone_would_pass_the_limit_are_refused() {
    let (data, folder) = (table([("y", numbers((0..2_500_000).map(f64::from)))]), folder(&[]));
    for (name, page_bytes) in [("long", usize::MAX), ("short", 1 << 20)] {
        let properties = parquet::file::properties::WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_data_page_size_limit(page_bytes)
            .set_data_page_row_count_limit(usize::MAX)
            .set_max_row_group_row_count(None);
        let file = std::fs::File::create(folder.path().join(name)).unwrap();
        let mut writer = parquet::arrow::ArrowWriter::try_new(file, data.schema(), Some(properties.build())).unwrap();
        writer.write(&data).and_then(|()| writer.close()).unwrap();
    }
    fails(&mut manyfit(folder.path(), &["fit", "long", "y ~ 1", "--memory=8MB"]), 2, &["--memory", "pages"]);
    succeeds(&mut manyfit(folder.path(), &["fit", "short", "y ~ 1", "--memory=8MB"]));
    succeeds(&mut manyfit(folder.path(), &["fit", "long", "y ~ 1", "--memory=64MB"]));
}
