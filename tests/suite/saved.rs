//! Saved models: they predict what the live ones do, and damage is refused.

use std::fs;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_cast::cast;
use arrow_schema::{DataType, TimeUnit};
use manyfit::{Model, Table};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::json;

use crate::common::{
    Random, assert_same_table, fails, floats, folder, manyfit, numbers, options, refusal, succeeds, table, texts, with,
    words,
};

/// Groups that are short, collinear or lack levels, among ordinary ones. New data has other groups and levels too.
fn sample(seed: u64, count: usize, label: &dyn Fn(Vec<f64>) -> ArrayRef) -> RecordBatch {
    let mut random = Random::new(seed);
    let groups: Vec<f64> = (0..count)
        .map(|row| if row < 2 { 0.0 } else { (1 + random.below(count / 40 + seed as usize)) as f64 })
        .collect();
    let arms = groups.iter().map(|group| (group % 2.0) + random.below(3 + seed as usize) as f64).collect();
    let z: Vec<f64> =
        groups.iter().map(|&group| if group == 1.0 && seed == 0 { 3.0 } else { random.normal() }).collect();
    let flags = cast(&numbers(random.codes(count, 2)), &DataType::Boolean).unwrap();
    let columns = [
        ("g", label(groups)),
        ("arm", label(arms)),
        ("z", numbers(z)),
        ("flag", flags),
        ("t", numbers((0..count).map(|row| row as f64))),
    ];
    let others = [("w", numbers(random.weights(count))), ("firm", numbers(random.codes(count, 9)))];
    table(
        columns
            .into_iter()
            .chain(others)
            .chain(["x", "y", "y2"].map(|name| (name, numbers(random.gappy(count, 0.04))))),
    )
}

fn as_text(codes: Vec<f64>) -> ArrayRef {
    words(codes.into_iter().map(|code| format!("é{code}")))
}

fn reopened(model: &Model) -> Model {
    let mut bytes = Vec::new();
    model.save_to(&mut bytes).unwrap();
    Model::from_bytes(bytes).unwrap()
}

#[test]
fn every_kind_of_model_is_the_same_once_saved() {
    let (data, new) = (sample(0, 400, &as_text), sample(1, 400, &as_text));
    let bands = json!({ "interval": "prediction", "keep": ["t"], "level": 0.9, "hypothesis": ["x"], "adjust": "bh" });
    let kinds = [
        ("y* ~ x * arm + z", with(json!({ "weights": "sqrt(w)", "pool": true }), bands.clone())),
        ("log(y + 9) ~ . - t - y2 - firm", with(json!({ "se": "hc3" }), bands.clone())),
        (
            "y ~ x + poly(z, 2) + ns(w, df=3) + scale(t) + offset(y2)",
            with(json!({ "cluster": ["firm", "arm"] }), bands.clone()),
        ),
        ("y ~ 0 + x + z:flag + C(arm, ref='é2') + I(arm == 'é1'):w", with(json!({ "moderate": true }), bands.clone())),
        ("y ~ x + lag(z, rows=1)", with(json!({ "order": "t", "se": "newey-west", "device": "reference" }), bands)),
        ("y ~ x + i(arm, flag, ref='é1') + i(firm) + C(arm, ref='é1'):w", json!({ "hypothesis": ["firm[3]"] })),
        ("y + y2 ~ x + z", json!({ "permutations": 19 })),
        ("y ~ x + z + arm", json!({ "lasso": 0.05 })),
        ("y ~ x + z", json!({ "non_negative": true })),
    ];
    for (formula, kind) in kinds {
        let live = manyfit::fit(&data, formula, &options(with(kind, json!({ "by": ["g"] })))).unwrap();
        let (saved, predicted) = (reopened(&reopened(&live)), live.predict(&new).unwrap());
        assert_same_table(&saved.predict(&new).unwrap(), &predicted);
        assert!(
            ["ok", "unseen_group", "missing_term"]
                .iter()
                .all(|own| texts(&predicted, "status").contains(&(*own).to_owned()))
        );
        for table in [Table::Coefficients, Table::Wide, Table::Models, Table::Average, Table::Tests, Table::Covariance]
        {
            match live.table(table) {
                Ok(wanted) => assert_same_table(&saved.table(table).unwrap(), &wanted),
                Err(why) => assert_eq!(refusal(saved.table(table)), why.to_string()),
            }
        }
        assert!(refusal(saved.table(Table::Rows)).contains("saved model"));
    }
}

#[test]
fn every_kind_of_label_is_the_same_once_saved() {
    let types = [
        DataType::Int8,
        DataType::UInt64,
        DataType::Float32,
        DataType::Boolean,
        DataType::Decimal128(20, 2),
        DataType::Utf8View,
        DataType::LargeUtf8,
        DataType::Date32,
        DataType::Timestamp(TimeUnit::Second, Some("Asia/Tokyo".into())),
        DataType::Duration(TimeUnit::Nanosecond),
    ];
    let typed = types.map(|own| {
        Box::new(move |codes| {
            cast(&cast(&numbers(codes), &DataType::Int32).unwrap(), &DataType::Int64)
                .and_then(|whole| cast(&whole, &own))
                .unwrap()
        }) as Box<dyn Fn(Vec<f64>) -> ArrayRef>
    });
    for label in typed {
        let (data, new) = (sample(0, 200, &label), sample(1, 100, &label));
        let live = manyfit::fit(&data, "y ~ x + C(arm)", &options(json!({ "by": ["g", "flag"] }))).unwrap();
        assert_eq!(reopened(&live).predict(&new).unwrap(), live.predict(&new).unwrap());
        assert_eq!(reopened(&live).table(Table::Coefficients).unwrap(), live.table(Table::Coefficients).unwrap());
    }
}

#[test]
fn a_model_that_was_fitted_in_parts_is_saved_whole() {
    let (data, new) = (sample(0, 12_000, &as_text), sample(1, 300, &as_text));
    let json = json!({ "by": ["g"], "interval": "confidence", "moderate": true });
    let [whole, parts] = [json.clone(), with(json, json!({ "memory": "1MB" }))]
        .map(|json| manyfit::fit(&data, "y + y2 ~ scale(x) + z + arm", &options(json)).unwrap());
    assert!(!parts.is_in_memory());
    assert_same_table(&reopened(&parts).predict(&new).unwrap(), &whole.predict(&new).unwrap());
}

const OLD: &[u8] =
    b"store;size;price;units\n007;10;1,5;9\n007;9;2,5;6\n007;10;3;6\n007;9;4;1\n7;9;1;5\n7;9;2;4\n7;9;3;1\n";
const NEW: &[u8] = b"week,Store,size,price\n1,007,10,2\n2,7,9,2\n3,7,10,2\n4,8,9,2\n";

#[test]
fn the_command_saves_and_predicts_and_a_failure_keeps_the_earlier_file() {
    let folder = folder(&[("old.csv", OLD), ("new.csv", NEW), ("bare.csv", b"store,size\n7,9\n")]);
    let run = |arguments: &str| manyfit(folder.path(), &arguments.split(' ').collect::<Vec<_>>());
    let fit = "fit old.csv units~price+C(size) --by store";
    let live = succeeds(&mut run(&format!("{fit} --predict new.csv --interval confidence --keep week --save model")));
    assert_eq!(succeeds(&mut run("predict model new.csv --interval confidence --keep week")), live);
    assert_eq!(
        live.lines().map(|line| line.rsplit(',').next().unwrap()).collect::<Vec<_>>(),
        ["status", "ok", "ok", "unseen_level", "unseen_group"]
    );
    assert_eq!(
        succeeds(&mut run("predict model old.csv --table scores")),
        succeeds(&mut run(&format!("{fit} --table scores")))
    );

    let saved = fs::read(folder.path().join("model")).unwrap();
    fails(&mut run("fit old.csv units~price --hypothesis prize --save model"), 2, &["nearest is `price`"]);
    fails(&mut run(&format!("{fit} --predict bare.csv --save model")), 2, &["bare.csv", "`price`"]);
    fails(&mut run(&format!("{fit} --save model -o model")), 2, &["same file"]);
    fails(&mut run(&format!("{fit} --save old.csv")), 2, &["is the input"]);
    fails(&mut run("predict model new.csv -o model"), 2, &["is the input"]);
    fails(&mut run("predict model bare.csv"), 2, &["bare.csv", "`price`"]);
    assert_eq!(fs::read(folder.path().join("model")).unwrap(), saved);

    succeeds(&mut run(&format!("{fit} -o table.parquet")));
    let first = fs::read(VERSION_1).unwrap();
    let at = first.windows(14).position(|own| own == b"manyfit.format").unwrap() + 16;
    fs::write(folder.path().join("newer"), [&first[..at], b"7", &first[at + 1..]].concat()).unwrap();
    fs::write(folder.path().join("cut"), &saved[..saved.len() - 9]).unwrap();
    for (file, cause) in [
        ("table.parquet", "not a saved model"),
        ("old.csv", "not a saved model"),
        ("newer", "version 7"),
        ("cut", "cut off"),
        ("none", "cannot read"),
    ] {
        fails(&mut run(&format!("predict {file} new.csv")), 2, &[file, cause]);
    }
}

const SALES: &str = "examples/sales.csv";
const VERSION_1: &str = "tests/fixtures/model-v1.parquet";

/// Version 1 has the column of a category's `ref` first. The file is never written again.
#[test]
fn the_first_version_keeps_its_order_of_a_categorys_columns() {
    let live = manyfit::fit(SALES, "units ~ C(promo, ref=1):price", &options(json!({ "by": ["store"] }))).unwrap();
    let saved = Model::load("tests/fixtures/model-v1-ref.parquet").unwrap();
    for (model, version) in [(&saved, "1"), (&live, "2")] {
        assert_same_table(&reopened(model).predict(SALES).unwrap(), &live.predict(SALES).unwrap());
        assert_same_table(&model.table(Table::Wide).unwrap(), &live.table(Table::Wide).unwrap());
        let mut bytes = Vec::new();
        model.save_to(&mut bytes).unwrap();
        let reader = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes)).unwrap();
        assert_eq!(reader.schema().metadata()["manyfit.format"], version);
    }
}

#[test]
fn no_flipped_bit_changes_a_model() {
    let data = sample(0, 90, &as_text);
    let model = manyfit::fit(&data, "y ~ x + arm", &options(json!({ "by": ["g"], "interval": "confidence" }))).unwrap();
    let mut bytes = Vec::new();
    model.save_to(&mut bytes).unwrap();
    let answers = |model: Model| (model.predict(&data).unwrap(), model.table(Table::Coefficients).unwrap());
    let wanted = answers(model);
    assert_eq!(answers(Model::from_bytes(bytes.clone()).unwrap()), wanted);
    // Every bit of the checksums and the footer's length, and one of each other byte.
    let mark = bytes.windows(8).position(|own| own == b"MFSUMS01").unwrap();
    let is_dense = |at: usize| (mark - 32..mark + 8).contains(&at) || at + 8 >= bytes.len();
    for bit in (0..8 * bytes.len()).filter(|bit| is_dense(bit / 8) || bit % 8 == bit / 8 % 8) {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(Model::from_bytes(damaged), Err(manyfit::Error::Input(_))), "bit {bit}");
    }
}

#[test]
fn the_command_checks_what_it_reads_of_a_model_and_no_more() {
    let folder = folder(&[("new.csv", b"group,x1\n3,0.5\n")]);
    let run = |arguments: &str| manyfit(folder.path(), &arguments.split(' ').collect::<Vec<_>>());
    succeeds(&mut run("generate --groups 6000 --rows 5 --terms 1 -o panel.parquet"));
    succeeds(&mut run("fit panel.parquet y~x1 --by group --memory 2MB --save model -o fits.csv"));
    let predict = "predict model new.csv --interval confidence";
    let (bytes, wanted) = (fs::read(folder.path().join("model")).unwrap(), succeeds(&mut run(predict)));
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes.clone())).unwrap();
    let row_groups = reader.metadata().row_groups();
    let middle = |row_group: usize, column: &str| {
        let mut columns = row_groups[row_group].columns().iter();
        let (start, length) = columns.find(|own| own.column_path().parts()[0] == column).unwrap().byte_range();
        (start + length / 2) as usize
    };
    let flipped = |at: usize| {
        let damaged = [&bytes[..at], &[bytes[at] ^ (1 << (at % 8))], &bytes[at + 1..]].concat();
        fs::write(folder.path().join("model"), damaged).unwrap();
        run(predict)
    };
    let last = row_groups.len() - 1;
    assert_eq!(succeeds(&mut flipped(middle(last, "line"))), wanted);
    assert!(refusal(Model::load(folder.path().join("model"))).contains("damaged"));
    for at in [middle(0, "estimates"), middle(last, "group"), bytes.len() - 100] {
        fails(&mut flipped(at), 2, &["model", "damaged"]);
    }
    for at in (0..bytes.len()).step_by(bytes.len() / 60) {
        let output = flipped(at).output().unwrap();
        assert!(
            output.status.code() == Some(2) || (output.status.success() && output.stdout == wanted.as_bytes()),
            "{at}"
        );
    }
}

/// The file is never written again: every later release must open it as it is.
#[test]
fn the_first_version_of_the_format_still_opens() {
    let json = json!({ "by": ["store"], "se": "hc1", "weights": "sqrt(price)", "interval": "prediction" });
    let live =
        manyfit::fit(SALES, "units + log(units) ~ poly(price, 2) + C(promo) + I(2 * promo)", &options(json)).unwrap();
    let saved = Model::load(VERSION_1).unwrap();
    assert!(floats(&saved.predict(SALES).unwrap(), "fitted_low").iter().all(|own| own.is_finite()));
    assert_same_table(&saved.predict(SALES).unwrap(), &live.predict(SALES).unwrap());
    for table in [Table::Coefficients, Table::Models, Table::Covariance] {
        assert_same_table(&saved.table(table).unwrap(), &live.table(table).unwrap());
    }
}
