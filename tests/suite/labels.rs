//! Labels: one identity, order and spelling in every role and format.

use std::sync::Arc;

use arrow_array::{ArrayRef, DictionaryArray, Int32Array, RecordBatch};
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Schema};
use manyfit::{Model, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, floats, folder, numbers, options, refusal, rows, table, texts, words,
};

fn from_csv(text: &str, formula: &str, json: Value) -> manyfit::Result<Model> {
    manyfit::fit(folder(&[("data", text.as_bytes())]).path().join("data").as_path(), formula, &options(json))
}

fn typed(labels: &[&str], data_type: DataType) -> ArrayRef {
    cast(&words(labels), &data_type).unwrap()
}

/// The error of a mean over groups with these keys, which are given in the order of their time.
fn lagged_error(keys: ArrayRef) -> manyfit::Result<f64> {
    let series = numbers((0..keys.len()).map(|time| (time as f64 * 0.6).sin()));
    let data = Random::new(1).shuffled(&table([("t", keys), ("y", series)]));
    let over_groups = manyfit::fit(&data, "y ~ 1", &options(json!({ "by": ["t"], "lags": 2 })))?.table(Table::Average);
    let in_order = manyfit::fit(&data, "y ~ 1", &options(json!({ "order": "t", "se": "newey-west", "lags": 2 })));
    assert_eq!(over_groups.is_ok(), in_order.is_ok());
    let errors = [over_groups?, in_order?.table(Table::Coefficients)?].map(|table| floats(&table, "std_error"));
    assert_close(&errors[0], &errors[1]);
    Ok(errors[0][0])
}

#[test]
fn lags_follow_time_however_it_is_written() {
    const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    let spellings: [fn(usize) -> String; 15] = [
        |at| format!("{}-{:02}", 2023 + at / 12, at % 12 + 1),
        |at| format!("{}/{}", at % 12 + 1, 2023 + at / 12),
        |at| format!("{}-{}", MONTHS[at % 12], 2023 + at / 12),
        |at| format!("{}-{}", 2023 + at / 12, MONTHS[at % 12].to_uppercase()),
        |at| format!("{}m{}", 2023 + at / 12, at % 12 + 1),
        |at| format!("{}Q{}", 2023 + at / 4, at % 4 + 1),
        |at| format!("Q{} {}", at % 4 + 1, 2023 + at / 4),
        |at| format!("2024-W{at}"),
        |at| format!("{}-{:02}", 1995 + at, (96 + at) % 100),
        |at| format!("{}/13/{}", at % 12 + 1, 2023 + at / 12),
        // The day may be the month, but the order is the same.
        |at| format!("01/{:02}/{}", at % 12 + 1, 2023 + at / 12),
        |at| format!("2024-01-01 00:00:00.{:09}", 50 * at),
        |at| format!("{}", 1_700_000_000_000_000_000 + at),
        |at| format!("{}", at as f64 - 7.5),
        |at| format!("1700000000.{at:09}"),
    ];
    let wanted = lagged_error(numbers((0..20).map(f64::from))).unwrap();
    for spell in spellings {
        assert_close(
            &[lagged_error(words((0..20).map(spell))).unwrap_or_else(|why| panic!("{}: {why}", spell(0)))],
            &[wanted],
        );
    }
    for exact in [DataType::UInt64, DataType::Decimal128(38, 0), DataType::Decimal256(50, 2)] {
        let keys = cast(&words((0..20).map(|at| format!("{}", 17_000_000_000_000_000_000_u64 + at))), &exact).unwrap();
        assert_close(&[lagged_error(keys).unwrap()], &[wanted]);
    }
    let refused: [(&[&str], &str); 6] = [
        (&["wave 1", "wave 2", "wave 10"], "`wave"),
        (&["2024-01", "2024-02", "2024Q3"], "`2024Q3`"),
        (&["2024-01", "2024-02", "2024-13"], "`2024-13`"),
        (&["01/02/2024", "02/01/2024", "03/01/2024"], "`dates=\"dmy\"`"),
        (&["1/31/69", "1/31/70", "1/31/71"], "centuries"),
        (&["Jan-2024", "January-2024", "Feb-2024"], "same time"),
    ];
    for (keys, cause) in refused {
        let why = refusal(lagged_error(words(keys)));
        assert!(why.contains(cause), "{why}");
    }
}

#[test]
fn a_group_without_a_time_is_left_out_of_a_lagged_average_with_a_note() {
    let model = from_csv("t,y\n1,1\n2,3\n3,2\nNA,100\n", "y ~ 1", json!({ "by": ["t"], "lags": 1 })).unwrap();
    assert_close(&floats(&model.table(Table::Average).unwrap(), "estimate"), &[2.0]);
    assert!(model.summary().unwrap().notes[0].contains("missing key"));
}

#[test]
fn text_stays_as_typed_in_every_role_with_one_warning() {
    for (first, second) in [("25.1", "25.10"), ("7", "007"), ("Lyon", "lyon"), ("a", "a ")] {
        let text = format!("g,y\n{first},1\n{second},2\n{first},4\n{second},8\n");
        let roles =
            [("y ~ 1", json!({ "by": ["g"] })), ("y ~ C(g)", json!({})), ("y ~ C(g)", json!({ "cluster": ["g"] }))];
        for (formula, json) in roles {
            let model = from_csv(&text, formula, json).unwrap();
            let notes = &model.summary().unwrap().notes;
            assert_eq!(model.table(Table::Coefficients).unwrap().num_rows(), 2);
            assert!(
                notes.len() == 1 && [first, second].iter().all(|label| notes[0].contains(&format!("`{label}`"))),
                "{notes:?}"
            );
        }
    }
}

#[test]
fn canonically_equal_text_is_one_label() {
    let (composed, split) = ("Besan\u{e7}on", "Besanc\u{327}on");
    let data = table([("g", words([split, "Bz", composed, split])), ("y", numbers([1.0, 9.0, 2.0, 6.0]))]);
    let model = manyfit::fit(&data, "y ~ 1", &options(json!({ "by": ["g"] }))).unwrap();
    assert_eq!(texts(&model.table(Table::Wide).unwrap(), "g"), [composed, "Bz"]);
    assert_close(&floats(&model.predict(table([("g", words([split]))])).unwrap(), "fitted"), &[3.0]);
    assert!(model.summary().unwrap().notes.is_empty());
}

fn ordered(levels: &[&str], codes: &[i32]) -> RecordBatch {
    let dose = DictionaryArray::new(Int32Array::from(codes.to_vec()), words(levels));
    let fields = [
        Field::new("dose", arrow_array::Array::data_type(&dose).clone(), true).with_dict_is_ordered(true),
        Field::new("y", DataType::Float64, true),
    ];
    RecordBatch::try_new(
        Schema::new(fields.to_vec()).into(),
        vec![Arc::new(dose), numbers(Random::new(2).normals(codes.len()))],
    )
    .unwrap()
}

#[test]
fn a_declared_order_is_kept_though_each_part_declares_only_some_of_it() {
    let codes = [1, 0].repeat(15_000);
    let batches = vec![
        ordered(&["mid", "high"], &codes),
        ordered(&["none", "mid"], &codes),
        ordered(&["none", "low", "mid"], &codes),
    ];
    for memory in [Value::Null, json!("1MB")] {
        let fit = |formula, by: Value| {
            manyfit::fit(batches.clone(), formula, &options(json!({ "by": by, "memory": memory }))).unwrap()
        };
        assert_eq!(
            texts(&fit("y ~ 1", json!(["dose"])).table(Table::Wide).unwrap(), "dose"),
            ["none", "low", "mid", "high"]
        );
    }
    let terms = texts(
        &manyfit::fit(batches, "y ~ dose", &options(json!({}))).unwrap().table(Table::Coefficients).unwrap(),
        "term",
    );
    assert_eq!(terms[1..], ["dose[low vs none]", "dose[mid vs none]", "dose[high vs none]"]);

    let at_odds = vec![ordered(&["b", "a"], &[0, 1]), ordered(&["a", "b"], &[0, 1])];
    let model = manyfit::fit(at_odds, "y ~ 1", &options(json!({ "by": ["dose"] }))).unwrap();
    assert_eq!(texts(&model.table(Table::Wide).unwrap(), "dose"), ["a", "b"]);
    assert!(model.summary().unwrap().notes[0].contains("different orders"));
}

#[test]
fn long_keys_keep_their_digits_between_types_or_are_refused() {
    let keys = ["100000000000000001", "100000000000000002"];
    let part = |data_type| table([("g", typed(&keys, data_type)), ("y", numbers([1.0, 2.0]))]);
    let fit = |types: [DataType; 2]| manyfit::fit(types.map(part).to_vec(), "y ~ 1", &options(json!({ "by": ["g"] })));
    for other in [DataType::Decimal128(38, 0), DataType::UInt64, DataType::Decimal128(38, 10), DataType::Int64] {
        assert_eq!(
            floats(&fit([DataType::Decimal128(18, 0), other]).unwrap().table(Table::Wide).unwrap(), "n"),
            [2.0, 2.0]
        );
    }
    assert!(refusal(fit([DataType::Int64, DataType::Float64])).contains("all its digits"));
}

/// For each of the `new` labels, the index of the `known` one that it finds as a key and as a level.
fn found(known: ArrayRef, new: ArrayRef) -> Vec<Option<usize>> {
    let data = table([("y", numbers((0..known.len()).map(|index| index as f64))), ("g", known)]);
    let [by_key, by_level] = [("y ~ 1", json!({ "by": ["g"] })), ("y ~ C(g)", json!({}))].map(|(formula, json)| {
        let fitted = floats(
            &manyfit::fit(&data, formula, &options(json)).unwrap().predict(table([("g", Arc::clone(&new))])).unwrap(),
            "fitted",
        );
        fitted.into_iter().map(|value| value.is_finite().then_some(value.round() as usize)).collect::<Vec<_>>()
    });
    assert_eq!(by_key, by_level);
    by_key
}

#[test]
fn new_labels_are_matched_by_value_across_types() {
    use DataType::{Boolean, Date32, Decimal128, Float32, Float64, Int8, Int64, Timestamp};
    let (first, second) = (Some(0), Some(1));
    assert_eq!(found(typed(&["2", "3"], Int64), numbers([3.0, 2.5, 2.0])), [second, None, first]);
    assert_eq!(found(numbers([0.1, 3.0]), typed(&["3", "4"], Int8)), [second, None]);
    assert_eq!(found(typed(&["0.1", "3"], Float32), typed(&["0.10", "3"], Decimal128(9, 2))), [first, second]);
    assert_eq!(found(typed(&["1.1", "3"], Float64), words(["1.10", "3", "x"])), [first, second, None]);
    assert_eq!(found(words(["1.1", "3"]), words(["1.10", "3.0", "3"])), [None, None, second]);
    assert_eq!(found(words(["007", "1.1", "1.10", "x"]), numbers([7.0, 1.1])), [first, None]);
    assert_eq!(found(typed(&["false", "true"], Boolean), words(["True", "FALSE", "yes"])), [second, first, None]);
    assert_eq!(
        found(typed(&["2024-01-13", "2024-02-01"], Date32), words(["02/01/2024", "1/13/2024"])),
        [second, first]
    );
    let noon =
        typed(&["2024-02-01T00:00:00", "2024-02-01T12:00:00"], Timestamp(arrow_schema::TimeUnit::Nanosecond, None));
    assert_eq!(found(typed(&["2024-01-13", "2024-02-01"], Date32), noon), [second, None]);
    assert_eq!(found(typed(&["9007199254740992", "9007199254740993"], Int64), words(["9007199254740993"])), [second]);
    // With many known labels and few new ones, they are found by bisection.
    let many: Vec<String> = (0..500).map(|index| format!("{}", 3 * index)).collect();
    assert_eq!(found(cast(&words(&many), &Int64).unwrap(), words(["300.0", "301"])), [Some(100), None]);
    assert_eq!(found(words(&many), words(["300", "301"])), [Some(100), None]);
}

#[test]
fn between_text_files_a_printed_number_finds_its_value_but_a_code_only_itself() {
    let filler: String = (10..60_000).map(|key| format!("{key},0\n")).collect();
    let files = folder(&[
        ("known", format!("g,y\n2,1\n1.1,2\n5,3\n5.0,4\n{filler}").as_bytes()),
        ("new", b"g\n2.0\n1.10\n5.0\n5\n02\n"),
    ]);
    for memory in [Value::Null, json!("1MB")] {
        let model = manyfit::fit(
            files.path().join("known").as_path(),
            "y ~ 1",
            &options(json!({ "by": ["g"], "memory": memory })),
        )
        .unwrap();
        assert_close(
            &floats(&model.predict(files.path().join("new").as_path()).unwrap(), "fitted"),
            &[1.0, f64::NAN, 4.0, 3.0, f64::NAN],
        );
    }
}

#[test]
fn a_row_without_a_fitted_value_says_why() {
    let known =
        "g,s,x,z,c,y\na,u,0,1,7,1\na,u,1,3,7,3\na,v,2,5,7,2\na,v,3,7,7,6\na,u,4,9,7,4\na,v,5,11,7,9\nb,u,0,0,0,1\n";
    let new =
        "g,s,x,z,c\na,u,1000,2001,7\na,u,1,3.001,7\na,u,1,3,8\nq,u,1,3,7\na,w,1,3,7\na,,1,3,7\na,u,1,,7\nb,u,0,0,0\n";
    let files = folder(&[("new", new.as_bytes())]);
    for formula in ["y ~ x + z + c + s", "y ~ 0 + c + x + z + s"] {
        let model = from_csv(known, formula, json!({ "by": ["g"] })).unwrap();
        let rows = model.predict(files.path().join("new").as_path()).unwrap();
        let wanted = [
            "ok",
            "not_estimable",
            "not_estimable",
            "unseen_group",
            "unseen_level",
            "missing_term",
            "missing_term",
            "no_fit",
        ];
        assert_eq!(texts(&rows, "status"), wanted, "{formula}");
        assert!(
            floats(&rows, "fitted").iter().zip(wanted).all(|(fitted, status)| fitted.is_finite() == (status == "ok"))
        );
        assert_eq!(texts(&model.table(Table::Rows).unwrap(), "status"), ["ok", "ok", "ok", "ok", "ok", "ok", "no_fit"]);
    }
}

#[test]
fn a_forecast_is_not_made_for_a_term_that_its_window_never_saw_vary() {
    let text = "t,d,s,y\n1,0,u,1\n2,0,u,3\n3,0,u,2\n4,0,u,5\n5,1,u,9\n6,0,v,2\n";
    let model = from_csv(text, "y ~ d + s", json!({ "order": "t", "window": "3" })).unwrap();
    assert_eq!(
        texts(&model.table(Table::Rows).unwrap(), "status"),
        ["no_fit", "no_fit", "no_fit", "ok", "not_estimable", "unseen_level"]
    );
    let fresh = from_csv(text, "y ~ d + s", json!({ "order": "t", "window": "3" })).unwrap();
    assert_eq!(model.summary().unwrap().to_string(), fresh.summary().unwrap().to_string());
}

#[test]
fn a_group_with_too_many_levels_spoils_no_other() {
    let group = |row: usize| if row < 1100 { 0.0 } else { (row / 10) as f64 };
    let data = table([
        ("g", numbers((0..30_000).map(group))),
        ("t", numbers((0..30_000).map(f64::from))),
        ("s", words((0..30_000).map(|row| format!("s{}", if row < 1100 { row } else { row % 2 })))),
        ("y", numbers(Random::new(3).normals(30_000))),
    ]);
    let others = rows(&data, 1100..30_000);
    for more in
        [json!({}), json!({ "memory": "1MB" }), json!({ "permutations": 9 }), json!({ "order": "t", "window": "10" })]
    {
        let mut json = more.clone();
        json["by"] = json!(["g"]);
        let fit = |data: &RecordBatch| {
            manyfit::fit(data, "y ~ s", &options(json.clone())).and_then(|model| model.table(Table::Coefficients))
        };
        let (all, refused) = (fit(&data).unwrap(), if more["window"].is_null() { 1 } else { 1100 });
        assert_same_table(&all.slice(refused, all.num_rows() - refused), &fit(&others).unwrap());
        let first = all.slice(0, 1);
        assert!(
            texts(&first, "status") == ["too_many_terms"] && first["term"].is_null(0) && first["estimate"].is_null(0)
        );
        assert!(refusal(fit(&rows(&data, 0..1100))).contains("1100 levels"));
    }
    let model = manyfit::fit(&data, "y ~ s", &options(json!({ "by": ["g"] }))).unwrap();
    assert_eq!(floats(&model.table(Table::Models).unwrap(), "n")[0], 1100.0);
    assert_eq!(texts(&model.table(Table::Rows).unwrap(), "status")[1099..1101], ["no_fit", "ok"]);
    assert_eq!(floats(&model.table(Table::Average).unwrap(), "n"), [2890.0; 2]);
    assert!(model.report().unwrap().contains("too_many_terms"));
}

#[test]
fn targets_whose_gaps_hide_different_levels_keep_their_own_permutation_tests() {
    let mut random = Random::new(4);
    let hidden = |(row, value): (usize, f64)| if row < 30 && row % 3 == 2 { f64::NAN } else { value };
    let data = table([
        ("g", numbers((0..60).map(|row| f64::from(row / 30)))),
        ("s", words((0..60).map(|row| ["a", "b", "c"][row % 3]))),
        ("x", numbers(random.normals(60))),
        ("y1", numbers(random.normals(60))),
        ("y2", numbers(random.normals(60).into_iter().enumerate().map(hidden))),
    ]);
    let fit = |data: &RecordBatch, formula| {
        crate::common::fitted(data, formula, json!({ "by": ["g"], "permutations": 99 }), Table::Coefficients)
    };
    let both = fit(&data, "y1 + y2 ~ s");
    assert_eq!(texts(&both, "status")[..6], ["no_family", "no_family", "no_family", "no_family", "no_family", "ok"]);
    assert!(floats(&both, "family_p_value")[..5].iter().all(|p_value| p_value.is_nan()));
    let own = |table: &RecordBatch| floats(table, "permutation_p_value");
    assert_close(&own(&both)[..5], &[&own(&fit(&data, "y1 ~ s"))[..3], &own(&fit(&data, "y2 ~ s"))[..2]].concat());
    assert_same_table(&both.slice(5, 6), &fit(&rows(&data, 30..60), "y1 + y2 ~ s"));
    // The tested term stands at another place for each target.
    let only_x = crate::common::fitted(
        &data,
        "y2 + y1 ~ s + x",
        json!({ "by": ["g"], "permutations": 9, "test": ["x"] }),
        Table::Coefficients,
    );
    assert!(
        own(&only_x).iter().zip(texts(&only_x, "term")).all(|(p_value, term)| p_value.is_finite() == (term == "x"))
    );
}

#[test]
fn grouped_input_is_listed_alike_when_late_keys_change_the_order() {
    let rows: String = (0..40_000).map(|row| format!("{},{}\n", row / 4, row % 7)).collect();
    let files = folder(&[("data", format!("g,y\n{rows}none,1\n").as_bytes())]);
    let [whole, spilled] = [Value::Null, json!("1MB")].map(|memory| {
        let model = manyfit::fit(
            files.path().join("data").as_path(),
            "y ~ 1",
            &options(json!({ "by": ["g"], "memory": memory })),
        );
        model.unwrap().table(Table::Wide).unwrap()
    });
    assert_eq!(texts(&whole, "g")[..3], ["0", "1", "10"]);
    assert_same_table(&spilled, &whole);
}

#[test]
fn messages_name_fields_and_not_flags() {
    let data = table([("x", numbers([1.0, 2.0])), ("--by", numbers([1.0, 2.0]))]);
    let why = |formula, json| refusal(manyfit::fit(&data, formula, &options(json)));
    assert_eq!(why("x ~ 1", json!({ "min_rows": 3 })), "`min_rows` needs `window`");
    assert!(why("x ~ 1", json!({ "lags": 3 })).starts_with("`lags` needs `se=\"newey-west\"` or `by`"));
    assert!(
        why("x ~ 1", json!({ "by": ["--bye"] })).starts_with("`by`: there is no column `--bye`; the nearest is `--by`")
    );
}

#[test]
fn shuffled_text_keys_of_each_length_are_grouped_as_sorted_ones() {
    const ROWS: usize = 280_000;
    let mut random = Random::new(5);
    // Text of up to 7, 12 and 15 bytes is hashed in ways of its own, and the groups' runs differ in length.
    let shapes = [
        (3, 1, DataType::Utf8),
        (9000, 12, DataType::Utf8View),
        (70_000, 7, DataType::Utf8View),
        (500, 15, DataType::Utf8),
    ];
    for (groups, width, data_type) in shapes {
        let keys = cast(&words((0..ROWS).map(|row| format!("{:0width$}", row * groups / ROWS))), &data_type).unwrap();
        let sorted = table([("g", keys), ("x", numbers(random.normals(ROWS))), ("y", numbers(random.normals(ROWS)))]);
        let shuffled = random.shuffled(&sorted);
        let [model, wanted] =
            [&shuffled, &sorted].map(|data| manyfit::fit(data, "y ~ x", &options(json!({ "by": ["g"] }))).unwrap());
        assert_same_table(&model.table(Table::Wide).unwrap(), &wanted.table(Table::Wide).unwrap());
        assert_same_table(&model.table(Table::Rows).unwrap(), &wanted.predict(&shuffled).unwrap());
    }
}

#[test]
fn levels_are_named_as_their_owners_print_them() {
    use arrow_schema::TimeUnit::Second;
    let cases = [
        (DataType::Timestamp(Second, None), 86_400, "C(t)[1970-01-02 vs 1970-01-01]"),
        (DataType::Timestamp(Second, None), 90, "C(t)[1970-01-01 00:01:30 vs 1970-01-01 00:00:00]"),
        (DataType::Duration(Second), 86_400, "C(t)[1 days vs 0 days]"),
        (DataType::Duration(Second), 90, "C(t)[0 days 00:01:30 vs 0 days 00:00:00]"),
        (DataType::Float64, 2008, "C(t)[2008 vs 0]"),
    ];
    for (data_type, value, name) in cases {
        let levels = cast(&arrow_array::Int64Array::from(vec![0, value]), &data_type).unwrap();
        let fits = crate::common::fitted(
            &table([("t", levels), ("y", numbers([1.0, 2.0]))]),
            "y ~ C(t)",
            json!({}),
            Table::Coefficients,
        );
        assert_eq!(texts(&fits, "term")[1], name);
    }
}
