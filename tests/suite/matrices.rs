//! Variables that are stored as rows.

use std::sync::Arc;

use arrow_array::{ArrayRef, Float64Array, RecordBatch};
use arrow_schema::DataType;
use manyfit::{Matrix, Model, Options, Table};
use serde_json::json;

use crate::common::{
    Random, assert_close, assert_same_table, fails, fitted, floats, folder, manyfit, numbers, options, succeeds, table,
    texts, words,
};

/// A sample sheet, the same with each variable as a column `v0` and so on, and the variables as rows.
fn study(samples: usize, variables: &[Vec<f64>]) -> [RecordBatch; 3] {
    let (random, names) =
        (&mut Random::new(1), |prefix: &str, count| (0..count).map(|at| format!("{prefix}{at}")).collect::<Vec<_>>());
    let (ids, labels) = (names("s", samples), names("v", variables.len()));
    let sheet = [
        ("sample", words(&ids)),
        ("site", numbers(random.codes(samples, 2))),
        ("arm", words((0..samples).map(|row| ["a", "b", "c"][row % 3]))),
        ("age", numbers(random.gappy(samples, 0.05))),
    ];
    let columns = labels.iter().zip(variables).map(|(name, values)| (name.as_str(), numbers(values.iter().copied())));
    let by_sample = (0..samples).rev().map(|at| (ids[at].as_str(), numbers(variables.iter().map(|values| values[at]))));
    let rows = [("name", words(&labels)), ("symbol", words(&labels))].into_iter().chain(by_sample);
    [table(sheet.clone()), table(sheet.into_iter().chain(columns)), table(rows)]
}

fn with_matrix(matrix: Matrix, json: serde_json::Value) -> Options {
    Options { matrix: vec![matrix], ..options(json) }
}

#[test]
fn a_matrix_is_its_variables_as_columns() {
    let random = &mut Random::new(2);
    let kinds: [fn(f64) -> f64; 5] = [
        |value| (value.abs() * 90.0).round().clamp(0.0, 254.0),
        |value| (value.abs() * 200.0).round().clamp(0.0, 255.0),
        |value| (value * 3e4).round().clamp(-32768.0, 32767.0),
        |value| (value * 64.0).round() / 64.0,
        |value| value,
    ];
    for kind in kinds {
        let variables: Vec<Vec<f64>> = (0..4).map(|_| random.gappy(60, 0.05).into_iter().map(kind).collect()).collect();
        let [sheet, wide, rows] = study(60, &variables);
        let cases = [
            ("m ~ arm + offset(age)", json!({"by": ["site"]}), Table::Coefficients),
            ("scale(abs(m)) + m + age ~ arm", json!({"se": "hc1"}), Table::Models),
            ("age ~ m * arm", json!({"hypothesis": ["v1 - v2"]}), Table::Tests),
            ("m ~ age", json!({"by": ["arm"]}), Table::Rows),
            ("age ~ each(m) + arm", json!({"by": ["site"]}), Table::Coefficients),
            ("age ~ each(abs(m))", json!({}), Table::Coefficients),
        ];
        for (formula, json, wanted) in cases {
            let as_columns = formula.replace("arm", "ARM").replace('m', "v?").replace("ARM", "arm");
            let model = manyfit::fit(&sheet, formula, &with_matrix(Matrix::table("m", &rows), json.clone())).unwrap();
            assert_same_table(&model.table(wanted).unwrap(), &fitted(&wide, &as_columns, json, wanted));
            assert!(model.summary().unwrap().notes[0].ends_with("left out: `symbol`"));
        }
    }
}

#[test]
fn an_array_of_any_type_goes_by_the_order_of_the_rows() {
    let random = &mut Random::new(3);
    let variables: Vec<Vec<f64>> = (0..3).map(|_| random.codes(40, 100)).collect();
    let [sheet, wide, _] = study(40, &variables);
    let (all, json): (ArrayRef, _) = (Arc::new(Float64Array::from(variables.concat())), json!({"by": ["site"]}));
    let wanted = floats(&fitted(&wide, "v? ~ age", json.clone(), Table::Coefficients), "estimate");
    use DataType::{Float32, Float64, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64};
    for data_type in [Float32, Float64, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64] {
        let matrix = Matrix::array("m", arrow_cast::cast(&all, &data_type).unwrap(), 3).unwrap();
        let got = manyfit::fit(&sheet, "m ~ age", &with_matrix(matrix, json.clone()))
            .unwrap()
            .table(Table::Coefficients)
            .unwrap();
        assert_close(&floats(&got, "estimate"), &wanted);
        assert_eq!(texts(&got, "target")[2], "m[1]");
    }
    let turned = manyfit::fit(&sheet, "m ~ age", &with_matrix(Matrix::array("m", all.clone(), 40).unwrap(), json));
    assert!(turned.unwrap_err().to_string().contains("the data has 40 rows"));
    assert!(Matrix::array("m", all.clone(), 7).is_err() && Matrix::strided("m", &all, 1, &[(3, 40), (40, 1)]).is_err());
}

#[test]
fn a_matrix_larger_than_memory_is_read_from_disk() {
    let random = &mut Random::new(4);
    let variables: Vec<Vec<f64>> = (0..400).map(|_| random.gappy(3000, 0.001)).collect();
    let [sheet, wide, rows] = study(3000, &variables);
    for (json, by) in
        [(json!({"memory": "4MB"}), json!({})), (json!({"memory": "4MB", "by": ["site"]}), json!({"by": ["site"]}))]
    {
        let model = manyfit::fit(&sheet, "m ~ age", &with_matrix(Matrix::table("m", &rows), json)).unwrap();
        assert_same_table(&model.table(Table::Wide).unwrap(), &fitted(&wide, "v* ~ age", by, Table::Wide));
    }
}

#[test]
fn a_saved_model_knows_the_variables_and_finds_them_among_new_columns() {
    let [sheet, wide, rows] = study(30, &[Random::new(5).normals(30), Random::new(6).normals(30)]);
    for (formula, as_columns) in [("m ~ . - site", "v? ~ arm + age"), ("age ~ exp(m)", "age ~ exp(v?)")] {
        let (model, mut bytes) =
            (manyfit::fit(&sheet, formula, &with_matrix(Matrix::table("m", &rows), json!({}))).unwrap(), Vec::new());
        model.save_to(&mut bytes).unwrap();
        let wanted = fitted(&wide, as_columns, json!({}), Table::Rows);
        assert_same_table(&Model::from_bytes(bytes).unwrap().predict(&wide).unwrap(), &wanted);
        assert_eq!(model.predict(&sheet).is_ok(), formula.starts_with('m'));
    }
}

#[test]
fn the_command_matches_samples_by_name_and_names_what_is_wrong() {
    let files: [(&str, &[u8]); 8] = [
        ("sheet.csv", b"x,sample\n0,007\n1,8\n2,9\n"),
        ("twice.csv", b"sample,x\n8,0\n8,1\n9,2\n"),
        ("r.txt", b"\"9\" \"8\" \"007\"\n\"g\" 5 3 1\n\"h\" NA 4 7\n"),
        ("alike.csv", b",007,8,9\ng,1,2,3\ng,4,5,7\n"),
        ("short.tsv", b"gene\t8\t9\ng\t1\t2\n"),
        ("doubled.csv", b"gene,007,8,9,9\ng,1,2,3,4\n"),
        ("text.csv", b"gene,007,8,9\ng,1,low,3\n"),
        ("empty.csv", b"gene,007,8,9\n"),
    ];
    let place = folder(&files);
    let run = |sheet, formula, more: &[&str]| manyfit(place.path(), &[&["fit", sheet, formula], more].concat());
    let out = succeeds(&mut run("sheet.csv", "m ~ x", &["--matrix=m=r.txt", "--id=sample", "--table=wide"]));
    let rounded =
        |cell: &str| cell.parse::<f64>().map_or(cell.into(), |value| ((value * 1e12).round() / 1e12).to_string());
    let starts: Vec<Vec<String>> = out.lines().map(|line| line.split(',').take(3).map(rounded).collect()).collect();
    assert_eq!(starts, [["target", "Intercept", "x"], ["g", "1", "2"], ["h", "7", "-3"]]);
    let alike = succeeds(&mut run("sheet.csv", "m + x ~ 1", &["--matrix=m=alike.csv", "--id=sample"]));
    assert_eq!(alike.lines().filter(|line| line.starts_with("g,")).count(), 2);
    let cases: [(&str, &str, &[&str], &str); 11] = [
        ("sheet.csv", "m ~ x", &["--matrix=m=short.tsv", "--id=sample"], "no column for the sample `007`"),
        ("sheet.csv", "m ~ 1", &["--matrix=m=r.txt", "--id=x"], "--id chooses another"),
        ("twice.csv", "m ~ x", &["--matrix=m=r.txt"], "`8` is named twice"),
        ("sheet.csv", "m ~ x", &["--matrix=m=doubled.csv", "--id=sample"], "two of its columns are named `9`"),
        ("sheet.csv", "m ~ x", &["--matrix=m=text.csv", "--id=sample"], "text such as `low`"),
        ("sheet.csv", "m ~ x", &["--matrix=m=empty.csv", "--id=sample"], "no rows"),
        ("sheet.csv", "x ~ 1", &["--matrix=m=r.txt"], "does not use the matrix"),
        ("sheet.csv", "x ~ 1", &["--id=sample"], "--id needs"),
        ("sheet.csv", "x ~ 1", &["--matrix=x=r.txt"], "both a matrix and a column"),
        ("sheet.csv", "x ~ C(m)", &["--matrix=m=r.txt"], "not categories"),
        ("sheet.csv", "m ~ x", &["--matrix=m=empty.csv", "-o", "empty.csv"], "input"),
    ];
    cases.into_iter().for_each(|(sheet, formula, more, cause)| fails(&mut run(sheet, formula, more), 2, &[cause]));
}

#[test]
fn a_model_of_version_1_keeps_the_names_of_its_transformed_targets() {
    // Release 0.2.0 fitted `log2(g + 1) ~ x` to p = 1, 3, 7, 15 and q = 7, 1, 3, 0 at x = 0, 1, 2, 3.
    let (model, mut bytes) = (Model::load("tests/fixtures/matrix-v1.parquet").unwrap(), Vec::new());
    model.save_to(&mut bytes).unwrap();
    for model in [model, Model::from_bytes(bytes).unwrap()] {
        let rows = model.predict(table([("x", numbers([5.0]))])).unwrap();
        assert_eq!(texts(&rows, "target"), ["log2(p + 1)", "log2(q + 1)"]);
        assert_close(&floats(&rows, "fitted"), &[6.0, -1.3]);
    }
}
