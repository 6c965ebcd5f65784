//! Windows in months, steps, panels and the parts of dates.

use std::sync::Arc;

use arrow_array::{ArrayRef, Date32Array, DurationSecondArray, RecordBatch, TimestampSecondArray, timezone::Tz};
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime};
use manyfit::{Model, Table};
use serde_json::{Value, json};

use crate::common::{
    Random, assert_close, assert_same_table, fitted, floats, numbers, options, refusal, rows, table, texts, with, words,
};

/// Rising times from late 2023, over a leap day and both changes of the clock. Half are near midnight in `zone`.
fn times(random: &mut Random, count: usize, zone: &str) -> Vec<DateTime<Tz>> {
    let (zone, mut day) = (zone.parse::<Tz>().unwrap(), NaiveDate::from_ymd_opt(2023, 11, 20).unwrap());
    let mut times = Vec::from_iter((0..count).map(|_| {
        day = day + chrono::Days::new(random.below(3) as u64);
        let hour = if random.chance(0.5) { [0, 23][random.below(2)] } else { 3 + random.below(20) as u32 };
        day.and_hms_opt(hour, random.below(60) as u32, 0).unwrap().and_local_timezone(zone).earliest().unwrap()
    }));
    times.sort();
    times.dedup();
    times
}

fn stamps(times: &[DateTime<Tz>], zone: &str) -> ArrayRef {
    Arc::new(TimestampSecondArray::from_iter_values(times.iter().map(DateTime::timestamp)).with_timezone(zone))
}

/// The same time so many months before, on the same day or the month's last.
fn months_before(time: NaiveDateTime, months: i32) -> NaiveDateTime {
    let month = 12 * time.year() + time.month0() as i32 - months;
    let on = |day| NaiveDate::from_ymd_opt(month / 12, month as u32 % 12 + 1, day);
    (1..=time.day()).rev().find_map(on).unwrap().and_time(time.time())
}

/// What the rows of one step have in common.
fn period(step: &str, row: usize, time: NaiveDateTime) -> (i32, u32) {
    match step {
        "1" => (0, row as u32),
        "25" => (0, row as u32 / 25),
        "1w" => (time.iso_week().year(), time.iso_week().week()),
        "1mo" => (time.year(), time.month()),
        "1q" => (time.year(), time.month0() / 3),
        _ => (time.year(), 0),
    }
}

#[test]
fn each_stepped_window_is_the_plain_fit_of_its_rows_and_forecasts_the_next_step() {
    let methods = [json!({}), json!({"weights": "w"}), json!({"lasso": 0.02}), json!({"se": "hc1"})];
    let windows =
        [("1mo", "1"), ("3mo", "1mo"), ("2mo", "1w"), ("1mo", "1q"), ("40", "25"), ("expanding", "1mo"), ("1y", "1y")];
    for (seed, (window, step)) in windows.into_iter().cycle().take(14).enumerate() {
        let (random, zone) = (&mut Random::new(seed as u64), ["Europe/Berlin", "America/New_York", "UTC"][seed % 3]);
        let times = times(random, 400, zone);
        let (local, count) = (Vec::from_iter(times.iter().map(DateTime::naive_local)), times.len());
        let mut x = random.gappy(count, 0.02 * (seed % 2) as f64);
        x[count / 3] = 1e9;
        let d = Vec::from_iter((0..count).map(|row| if row > 2 * count / 3 { 0.5 } else { random.normal() }));
        // Text names each row's offset in place of the zone.
        let order = if seed % 4 == 1 { words(times.iter().map(DateTime::to_rfc3339)) } else { stamps(&times, zone) };
        let data = table([
            ("t", order),
            ("x", numbers(x)),
            ("d", numbers(d)),
            ("y", numbers(random.gappy(count, 0.05))),
            ("z", numbers(random.normals(count))),
            ("w", numbers(random.weights(count))),
        ]);
        let (formula, method) = (["y + z ~ x + d", "z ~ x + d"][seed % 2], &methods[seed % 5 % 4]);
        let json = with(json!({"order": "t", "window": window, "step": step, "min_rows": 1}), method.clone());
        let listed = fitted(&random.shuffled(&data), formula, json.clone(), Table::Coefficients);
        let (forecasts, targets) = (floats(&fitted(&data, formula, json, Table::Rows), "fitted"), 2 - seed % 2);

        let is_last =
            |&row: &usize| row + 1 == count || period(step, row, local[row]) != period(step, row + 1, local[row + 1]);
        let ends = Vec::from_iter((0..count).filter(is_last));
        assert_eq!(listed.num_rows(), 3 * targets * ends.len(), "{window} by {step}");
        assert!(forecasts[..(ends[0] + 1) * targets].iter().all(|value| value.is_nan()));
        for (at, &end) in ends.iter().enumerate() {
            let is_inside = |&row: &usize| match (window, window.strip_suffix("mo")) {
                (_, Some(months)) => local[row] > months_before(local[end], months.parse().unwrap()),
                ("1y", _) => local[row] > months_before(local[end], 12),
                ("40", _) => end - row < 40,
                _ => true,
            };
            let plain =
                manyfit::fit(rows(&data, (0..=end).filter(is_inside)), formula, &options(method.clone())).unwrap();
            assert_same_table(&listed.slice(3 * targets * at, 3 * targets), &plain.table(Table::Coefficients).unwrap());
            if let Some(&next) = ends.get(at + 1).filter(|_| end > 20) {
                let wanted = floats(&plain.predict(rows(&data, end + 1..=next)).unwrap(), "fitted");
                let got = &forecasts[(end + 1) * targets..(next + 1) * targets];
                let is_near =
                    |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-8 * b.abs().max(1.0) || (a.is_nan() && b.is_nan());
                assert!(got.iter().zip(&wanted).all(is_near), "{got:?} is not {wanted:?}");
            }
        }
    }
}

/// Long enough for many chunks, with ties, rows without a time, and a group that has only those.
#[test]
fn a_step_lists_some_of_the_unstepped_windows_in_memory_and_spilled() {
    let (random, count) = (&mut Random::new(3), 24_000);
    let day = |row: usize| (!row.is_multiple_of(997) && row >= 5).then_some(19_000 + (row % 3000 / 2) as i32);
    let x = random.normals(count);
    let data = table([
        ("g", numbers((0..count).map(|row| if row < 5 { -1.0 } else { (row / 3000) as f64 }))),
        ("t", Arc::new(Date32Array::from_iter((0..count).map(day))) as _),
        ("exact", numbers(x.iter().map(|x| 2.0 * x + 1.0))),
        ("y", numbers(random.normals(count))),
        ("x", numbers(x)),
    ]);
    for more in [json!({"window": "6mo"}), json!({"window": "expanding"}), json!({"window": "1y", "half_life": "40d"})]
    {
        let json = with(json!({"by": ["g"], "order": "t"}), more);
        let all = fitted(&data, "y + exact ~ x", json.clone(), Table::Wide);
        let (groups, days) = (texts(&all, "g"), texts(&all, "t"));
        let week = |row: usize| Some((groups.get(row)?, days[row].parse::<NaiveDate>().ok()?.iso_week()));
        let wanted = rows(&all, (0..days.len()).filter(|&row| week(row).is_some() && week(row) != week(row + 2)));
        let stepped = |memory| with(json.clone(), json!({"step": "1w", "memory": memory, "check": true}));
        let models =
            ["1GB", "2MB"].map(|memory| manyfit::fit(&data, "y + exact ~ x", &options(stepped(memory))).unwrap());
        assert!(!models[1].is_in_memory());
        for model in &models {
            assert_same_table(&model.table(Table::Wide).unwrap(), &wanted);
            assert!(model.summary().unwrap().check.unwrap().passed());
        }
        assert_same_table(&models[1].table(Table::Rows).unwrap(), &models[0].table(Table::Rows).unwrap());
    }
}

fn series(order: ArrayRef) -> RecordBatch {
    table([("x", numbers((1..=order.len()).map(|row| row as f64))), ("t", order)])
}

/// The values of an expression, with zero for a missing one.
fn values(data: &RecordBatch, expression: &str, json: Value) -> Vec<f64> {
    let rows = fitted(data, &format!("{expression} ~ 1"), json, Table::Rows);
    let sums = floats(&rows, "fitted").into_iter().zip(floats(&rows, "residual")).map(|(a, b)| (a + b).round());
    sums.map(|sum| if sum.is_nan() { 0.0 } else { sum }).collect()
}

#[test]
fn months_count_periods_and_end_on_the_last_day() {
    let cases: [(&[&str], &str, &[f64]); 5] = [
        (&["2024-01-31", "2024-02-29", "2024-03-29", "2024-03-31", "2024-04-30"], "1mo", &[0.0, 0.0, 2.0, 2.0, 0.0]),
        (
            &["2023-02-28 09:00", "2023-02-28 15:00", "2023-03-30 15:00", "2023-03-31 09:00"],
            "1mo",
            &[0.0, 0.0, 2.0, 1.0],
        ),
        (&["2024-03-01 00:00+01:00", "2024-04-01 00:00+02:00", "2024-11-01 00:00+01:00"], "1mo", &[0.0, 1.0, 0.0]),
        (&["2023Q3", "2023Q4", "2024Q3", "2024Q4"], "1y", &[0.0, 0.0, 1.0, 2.0]),
        (&["202311", "202312", "202402", "202403"], "1q", &[0.0, 0.0, 1.0, 2.0]),
    ];
    for (order, lag, wanted) in cases {
        assert_eq!(values(&series(words(order)), &format!("lag(x, '{lag}')"), json!({"order": "t"})), wanted);
    }
    let quarters = series(words(["2022Q3", "2022Q4", "2023Q1", "2023Q3", "2023Q4", "2024Q2"]));
    let models = fitted(&quarters, "x ~ 1", json!({"order": "t", "window": "1y", "step": "1y"}), Table::Models);
    assert_eq!(texts(&models, "t"), ["2022Q4", "2023Q4", "2024Q2"]);
    assert_eq!(floats(&models, "n"), [2.0, 3.0, 3.0]);
    assert_eq!(texts(&models, "status"), ["too_few_rows", "ok", "ok"]);
}

#[test]
fn a_window_in_months_follows_a_clock_that_is_set_back() {
    // Each half hour from the night on which Berlin's clocks go back, and the same a month later.
    let seconds = [1_729_983_600, 1_732_662_000].into_iter().flat_map(|first| (0..10).map(move |at| first + 1800 * at));
    let order = TimestampSecondArray::from_iter_values(seconds).with_timezone("Europe/Berlin");
    let json = json!({"order": "t", "window": "1mo", "min_rows": 1});
    let counts = floats(&fitted(&series(Arc::new(order)), "x ~ 1", json, Table::Models), "n");
    // The first night has 1:00 to 4:30, with 2:00 and 2:30 twice. The second has 0:00 to 4:30.
    assert_eq!(counts[10..], [11.0, 12.0, 12.0, 12.0, 12.0, 10.0, 10.0, 10.0, 10.0, 10.0]);
}

#[test]
fn the_parts_of_a_date_are_those_of_its_own_zone() {
    let times = times(&mut Random::new(1), 500, "Pacific/Auckland");
    let local = || times.iter().map(DateTime::naive_local);
    let columns = [
        stamps(&times, "Pacific/Auckland"),
        words(times.iter().map(DateTime::to_rfc3339)),
        Arc::new(Date32Array::from_iter_values(local().map(|time| time.date().to_epoch_days()))),
        numbers(local().map(|time| f64::from(time.year() as u32 * 10_000 + time.month() * 100 + time.day()))),
    ];
    for data in columns.map(series) {
        for part in ["year", "quarter", "month", "weekday", "yday"] {
            let wanted = local().map(|time| match part {
                "year" => time.year() as u32,
                "quarter" => time.month0() / 3 + 1,
                "month" => time.month(),
                "weekday" => time.weekday().num_days_from_monday() + 1,
                _ => time.ordinal(),
            });
            assert_eq!(values(&data, &format!("{part}(t)"), json!({})), Vec::from_iter(wanted.map(f64::from)));
        }
    }
    assert_eq!(values(&series(words(["2011-12", "NA", "2012-02"])), "quarter(t)", json!({})), [4.0, 0.0, 1.0]);

    let data = series(stamps(&times, "Pacific/Auckland"));
    let model = manyfit::fit(&data, "x ~ t + C(month(t)) + C(weekday(t))", &options(json!({}))).unwrap();
    assert!(texts(&model.table(Table::Coefficients).unwrap(), "term").contains(&"C(month(t))[12 vs 1]".to_owned()));
    let mut saved = Vec::new();
    model.save_to(&mut saved).unwrap();
    let predicted = Model::from_bytes(saved).unwrap().predict(rows(&data, 100..103)).unwrap();
    assert_close(&floats(&predicted, "fitted"), &floats(&model.table(Table::Rows).unwrap(), "fitted")[100..103]);
}

/// Firms with gaps in their years, and each one's x of the year before.
fn panel(firms: usize) -> RecordBatch {
    let (random, count) = (&mut Random::new(5), 20 * firms);
    let (x, is_kept) = (random.normals(count), Vec::from_iter((0..count).map(|_| random.chance(0.85))));
    let before = |row: usize| if !row.is_multiple_of(20) && is_kept[row - 1] { x[row - 1] } else { f64::NAN };
    let all = table([
        ("firm", words((0..count).map(|row| format!("f{}", row / 20)))),
        ("year", numbers((0..count).map(|row| (2000 + row % 20) as f64))),
        ("before", numbers((0..count).map(before))),
        ("y", numbers(random.normals(count))),
        ("x", numbers(x.clone())),
    ]);
    random.shuffled(&rows(&all, (0..count).filter(|&row| is_kept[row])))
}

#[test]
fn a_lag_in_a_panel_is_the_column_made_by_hand_whatever_the_groups() {
    let (data, lagged) = (panel(1500), json!({"order": "year", "panel": "firm"}));
    for by in [json!([]), json!(["year"]), json!(["firm"])] {
        let json = with(lagged.clone(), json!({"by": by}));
        let wanted = fitted(&data, "y ~ exp(before)", json!({"by": by}), Table::Rows);
        let (model, mut saved) = (manyfit::fit(&data, "y ~ lag(exp(x))", &options(json.clone())).unwrap(), Vec::new());
        assert_same_table(&model.table(Table::Rows).unwrap(), &wanted);
        model.save_to(&mut saved).unwrap();
        assert_same_table(&Model::from_bytes(saved).unwrap().predict(&data).unwrap(), &wanted);

        let spilled = manyfit::fit(&data, "y ~ lag(exp(x))", &options(with(json, json!({"memory": "1MB"}))));
        match spilled.and_then(|model| model.table(Table::Models)) {
            got if by == json!(["firm"]) => assert_same_table(&got.unwrap(), &model.table(Table::Models).unwrap()),
            refused => assert!(refusal(refused).contains("panel")),
        }
    }
}

#[test]
fn a_lag_that_finds_no_row_names_the_step_of_the_data() {
    let cases = [
        (numbers([2000.0, 2002.0, 2004.0, 2008.0]), "lag(x)", "step is 2; for the row before, write lag(x, 2)"),
        (words(["2024-01-01", "2024-01-08", "2024-01-15"]), "lag(x, '1d')", "step is 7 days"),
        (words(["2024-01-01", "2024-02-01", "2024-03-01"]), "lag(x, '30d')", r#"lag(x, "1mo")"#),
    ];
    for (order, lag, wanted) in cases {
        let model = manyfit::fit(series(order), &format!("x ~ {lag}"), &options(json!({"order": "t"}))).unwrap();
        assert!(model.known_notes()[0].contains(wanted), "{:?}", model.known_notes());
    }
}

#[test]
fn what_has_no_calendar_is_refused_with_the_cause() {
    let (years, lengths) = (numbers([2001.0, 2002.0]), Arc::new(DurationSecondArray::from(vec![1, 2])) as ArrayRef);
    let (quarters, tied) = (words(["2024Q1", "2024Q2"]), numbers([1.0, 1.0]));
    let cases = [
        (&years, "x ~ 1", json!({"window": "3y"}), "a window in months needs a calendar"),
        (&years, "x ~ 1", json!({"window": "2", "step": "1mo"}), "these are plain numbers"),
        (&lengths, "x ~ 1", json!({"window": "2", "step": "1w"}), "lengths of time"),
        (&years, "x ~ lag(x, '1y')", json!({}), "a lag in months needs a calendar"),
        (&years, "x ~ month(t)", json!({"order": null}), "month() needs dates"),
        (&quarters, "x ~ month(t)", json!({"order": null}), "do not each have one month"),
        (&quarters, "x ~ 1", json!({"window": "4mo"}), "no whole number of these periods"),
        (&quarters, "x ~ 1", json!({"window": "1y", "step": "1w"}), "no whole number of these periods"),
        (&quarters, "x ~ lag(x)", json!({"step": "1q"}), "needs `window`"),
        (&quarters, "x ~ 1", json!({"window": "2", "panel": "x"}), "needs a lag"),
        (&tied, "x ~ 1", json!({"window": "expanding", "step": "2"}), "a step in rows would depend"),
        (&tied, "x ~ lag(x)", json!({"panel": "t"}), "two rows of the panel `t`"),
    ];
    for (order, formula, json, cause) in cases {
        let message =
            refusal(manyfit::fit(series(order.clone()), formula, &options(with(json!({"order": "t"}), json))));
        assert!(message.contains(cause), "{message}");
    }
}
