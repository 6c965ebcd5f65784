//! Scans: each row is the plain fit's, and a limit on the p-value keeps just the rows that the full scan would.

use std::collections::HashMap;

use arrow_array::{ArrayRef, RecordBatch};
use manyfit::{Solver, Table};
use serde_json::{Value, json};

use crate::common::*;

/// Named columns on their way to a table.
#[derive(Default)]
struct Sheet(Vec<(String, ArrayRef)>);

impl Sheet {
    fn add(&mut self, name: &str, values: impl IntoIterator<Item = f64>) {
        self.0.push((name.to_owned(), numbers(values)));
    }

    /// Adds the next of the columns `prefix0`, `prefix1` and so on.
    fn next(&mut self, prefix: &str, values: impl IntoIterator<Item = f64>) {
        let count = self.0.iter().filter(|(name, _)| name.starts_with(prefix)).count();
        self.add(&format!("{prefix}{count}"), values);
    }

    fn table(&self) -> RecordBatch {
        table(self.0.iter().map(|(name, column)| (name.as_str(), column.clone())))
    }
}

fn with_gaps(random: &mut Random, values: Vec<f64>, share: f64) -> Vec<f64> {
    values.into_iter().map(|value| if random.chance(share) { f64::NAN } else { value }).collect()
}

/// Targets `y*` and candidates `m*` of every awkward kind, with `more` ordinary ones of each.
fn study(seed: u64, rows: usize, more: usize) -> RecordBatch {
    let (mut random, mut sheet) = (Random::new(seed), Sheet::default());
    let (mut x, z) = (random.normals(rows), random.gappy(rows, 0.02));
    x[1] = 1e4;
    // Only the last row has the first level.
    let level = |row: usize| if row + 1 == rows { "a" } else { ["b", "c", "d"][row % 3] };
    sheet.0.push(("arm".into(), words((0..rows).map(level))));
    sheet.add("x", x.clone());
    sheet.add("z", z.clone());
    sheet.add("time", (0..rows).map(|row| 1.7e9 + row as f64));
    sheet.add("flag", random.codes(rows, 2));
    sheet.add("site", (0..rows).map(|row| f64::from(row > rows / 2) + f64::from(row < 4) * 2.0));
    sheet.add("firm", random.codes(rows, 9));
    let weights = random.weights(rows).into_iter().enumerate();
    sheet.add("w", weights.map(|(row, weight)| if row == 7 { 0.0 } else { weight }));

    let marker = random.codes(rows, 3);
    let without =
        |values: Vec<f64>, gap: usize| (0..rows).map(move |row| if row == gap { f64::NAN } else { values[row] });
    sheet.next("m", marker.clone());
    sheet.next("m", vec![2.0; rows]);
    sheet.next("m", vec![f64::NAN; rows]);
    sheet.next("m", marker.iter().map(|value| value + 1.7e9));
    sheet.next("m", marker.iter().map(|value| value * 1e-200));
    sheet.next("m", z.iter().map(|value| 3.0 * value - 1.0));
    sheet.next("m", without(random.normals(rows), 1));
    sheet.next("m", without(random.normals(rows), rows - 1));
    sheet.next("m", (0..rows).map(|row| f64::from(row == 9)));
    sheet.next("m", random.gappy(rows, 0.6));
    for noise in [1e-1, 1e-3, 1e-5] {
        sheet.next("m", z.iter().zip(random.normals(rows)).map(|(z, own)| z + noise * own));
    }
    sheet.next("y", vec![5.0; rows]);
    sheet.next("y", vec![f64::NAN; rows]);
    sheet.next("y", marker.iter().map(|value| 2.0 * value + 1.0));
    sheet.next("y", marker.iter().zip(random.normals(rows)).map(|(marker, own)| 1e6 + marker + own));
    sheet.next("y", z.iter().zip(random.normals(rows)).map(|(z, own)| z + 1e-4 * own));
    sheet.next("y", without(random.normals(rows), 9));
    sheet.next("y", without(random.normals(rows), rows - 1));
    sheet.next("y", random.gappy(rows, 0.4));
    for at in 0..more {
        let (share, codes) = ([0.0, 0.02, 0.05][at % 3], random.codes(rows, 3));
        let target =
            codes.iter().zip(random.normals(rows)).map(|(code, own)| 0.3 * code + own.powi(1 + at as i32 % 2 * 2));
        sheet.next("y", with_gaps(&mut random, target.collect(), [0.0, 0.03][at / 3 % 2]));
        sheet.next("m", with_gaps(&mut random, codes, share));
    }
    sheet.table()
}

/// Each row's group, target and term.
fn identities(table: &RecordBatch) -> Vec<String> {
    let columns = ["site", "target", "term"].into_iter().filter(|name| table.column_by_name(name).is_some());
    let columns: Vec<_> = columns.map(|name| texts(table, name)).collect();
    (0..table.num_rows()).map(|row| columns.iter().map(|column| column[row].clone() + " ").collect()).collect()
}

/// `formula` has `@` for the candidate, as its last terms.
#[track_caller]
fn assert_rows_are_plain_fits(data: &RecordBatch, formula: &str, json: &Value) {
    let scan = fit_on(&Solver::default(), data, &formula.replace('@', "each(m*)"), json);
    let (table, mut compared) = (scan.table(Table::Coefficients).unwrap(), 0);
    let figures = |table: &RecordBatch| ["estimate", "std_error", "p_value", "n"].map(|name| floats(table, name));
    let places: HashMap<String, usize> = identities(&table).into_iter().zip(0..).collect();
    let (ours, statuses, mut dropped_rows) = (figures(&table), texts(&table, "status"), 0);
    for name in data.schema_ref().fields().iter().map(|field| field.name()).filter(|name| name.starts_with('m')) {
        let plain = fit_on(&Solver::default(), data, &formula.replace('@', name), json);
        dropped_rows += plain.summary().unwrap().dropped_rows;
        let plain = plain.table(Table::Coefficients).unwrap();
        let (theirs, terms, their_statuses) = (figures(&plain), texts(&plain, "term"), texts(&plain, "status"));
        for (row, identity) in identities(&plain).into_iter().enumerate().filter(|(row, _)| terms[*row].contains(name))
        {
            let at = *places.get(&identity).unwrap_or_else(|| panic!("{formula} {json}: no row {identity}"));
            let (got, wanted) = (ours.each_ref().map(|all| all[at]), theirs.each_ref().map(|all| all[row]));
            let scales = [wanted[0].abs().max(wanted[1]), wanted[1], 1e3 * wanted[2], 0.0];
            let is_close = |at: usize| {
                (got[at] - wanted[at]).abs() <= 1e-9 * scales[at] || (got[at].is_nan() && wanted[at].is_nan())
            };
            // The status of a robust fit may speak of a covariate's error, which a scan does not list.
            let is_robust = json.get("se").or(json.get("cluster")).is_some();
            let agrees = match (statuses[at].as_str(), their_statuses[row].as_str()) {
                ("ok", "ill_conditioned") => is_robust && got[3] == wanted[3],
                ("ill_conditioned", "ill_conditioned") => got[3] == wanted[3],
                (ours, theirs) => ours == theirs && (0..4).all(is_close),
            };
            assert!(
                agrees,
                "{formula} {json}: {identity}{got:?} {}, not {wanted:?} {}",
                statuses[at], their_statuses[row]
            );
            compared += 1;
        }
    }
    assert_eq!((compared, dropped_rows), (table.num_rows(), scan.summary().unwrap().dropped_rows));
}

#[test]
fn each_row_is_the_plain_fit() {
    let data = study(1, 90, 6);
    let formulas = [
        "y* ~ @",
        "y* ~ x + z + @",
        "y* ~ z + time + arm + @",
        "y* ~ z + I(2 * z) + @",
        "y* ~ 0 + z + @",
        "y* ~ 0 + arm + @",
        "y* ~ z + flag * @",
        "y* ~ z * @",
        "y* ~ arm * @",
        "y* ~ z + arm:@",
        "y* ~ offset(z) + @",
    ];
    for formula in formulas {
        for json in [json!({}), json!({"by": ["site"], "weights": "w"})] {
            assert_rows_are_plain_fits(&data, formula, &json);
        }
    }
}

#[test]
fn each_row_has_the_plain_fit_s_robust_errors() {
    let data = study(2, 80, 4);
    let kinds = ["hc0", "hc1", "hc2", "hc3"].map(|se| json!({"se": se})).into_iter().chain([
        json!({"se": "newey-west", "order": "time", "weights": "w"}),
        json!({"cluster": ["firm"], "by": ["site"]}),
        json!({"cluster": ["firm", "site"]}),
    ]);
    for json in kinds {
        ["y* ~ x + z + @", "y* ~ arm + flag * @"]
            .iter()
            .for_each(|formula| assert_rows_are_plain_fits(&data, formula, &json));
    }
}

#[test]
fn each_row_is_the_plain_fit_of_a_family() {
    let data = study(8, 90, 3);
    for (formula, json) in [
        ("flag ~ z + arm + @", json!({"family": "binomial", "by": ["site"]})),
        ("cbind(flag, firm) ~ 0 + @", json!({"family": "quasibinomial"})),
        ("firm + flag ~ offset(z) + arm * @", json!({"family": "poisson", "se": "hc0", "weights": "w"})),
    ] {
        assert_rows_are_plain_fits(&data, formula, &json);
    }
}

#[test]
fn each_row_is_the_plain_fit_of_a_loss_or_a_quantile() {
    let data = study(9, 60, 2);
    for json in [json!({"loss": "huber", "weights": "w"}), json!({"quantile": 0.31, "by": ["site"]})] {
        assert_rows_are_plain_fits(&data, "y* ~ z + arm + @", &json);
    }
}

#[test]
fn each_row_is_the_plain_fit_with_absorbed_effects() {
    let data = study(10, 90, 6);
    // One level of `arm` is a singleton, and `flag` absorbs the term of the same name.
    for formula in
        ["y* ~ @ | firm", "y* ~ x + z + @ | firm + arm", "y* ~ time + flag * @ | firm^flag", "y* ~ arm + z * @ | firm"]
    {
        for json in [json!({}), json!({"by": ["site"], "weights": "w"}), json!({"cluster": ["firm"]})] {
            assert_rows_are_plain_fits(&data, formula, &json);
        }
    }
}

#[test]
fn a_screened_scan_with_effects_counts_the_singletons_of_a_candidate_with_gaps() {
    let (mut random, mut sheet) = (Random::new(11), Sheet::default());
    sheet.add("pair", (0..120).map(|row| f64::from(row / 2)));
    sheet.add("year", random.codes(120, 5));
    for at in 0..30 {
        sheet.next("y", random.normals(120));
        sheet.next("m", random.gappy(120, [0.0, 0.03][at % 2]));
    }
    let json = json!({"check": true});
    assert_keeps_the_hits(&Solver::default(), &sheet.table(), "y* ~ each(m*) | pair + year", &json, &[0.02]);
}

#[test]
fn a_kept_scan_can_be_narrowed_but_not_widened() {
    let (data, formula) = (study(9, 60, 6), "y* ~ each(m*)");
    let scan = fit_on(&Solver::default(), &data, formula, &json!({"max_p": 0.1}));
    let again = |json| scan.reporting(&options(json))?.table(Table::Coefficients);
    let narrow = json!({"max_p": 0.01, "adjust": "holm"});
    assert_eq!(again(narrow.clone()).unwrap(), fitted(&data, formula, narrow, Table::Coefficients));
    assert!(refusal(again(json!({"max_p": 0.2}))).contains("scan again"));
}

/// The limit must keep the very rows of the full scan, and count the same fits and tests.
#[track_caller]
fn assert_keeps_the_hits(solver: &Solver, data: &RecordBatch, formula: &str, json: &Value, limits: &[f64]) {
    let json = with(json.clone(), json!({"adjust": "bonferroni"}));
    let full = fit_on(solver, data, formula, &json);
    let all = full.table(Table::Coefficients).unwrap();
    let p_values = floats(&all, "p_value");
    let mut sorted: Vec<f64> = p_values.iter().copied().filter(|p_value| *p_value > 0.0).collect();
    sorted.sort_by(f64::total_cmp);
    // Each limit is one of the p-values.
    for max_p in limits.iter().map(|limit| sorted[sorted.partition_point(|p_value| p_value < limit)]) {
        let screened = fit_on(solver, data, formula, &with(json.clone(), json!({"max_p": max_p})));
        let (hits, wanted) =
            (screened.table(Table::Coefficients).unwrap(), (0..all.num_rows()).filter(|&row| p_values[row] <= max_p));
        let wanted = rows(&all, wanted);
        assert_eq!(identities(&hits), identities(&wanted), "{formula} {json} at {max_p}");
        assert!(hits == wanted, "{formula} {json} at {max_p}");
        assert_eq!(screened.summary().unwrap().to_string(), full.summary().unwrap().to_string());
        assert!(screened.summary().unwrap().check.is_none_or(|check| check.passed()));
    }
}

/// Pairs whose partial correlations all lie within a millionth of one value, under gaps that favour them.
fn planted(seed: u64, rows: usize, gaps: usize) -> RecordBatch {
    let (mut random, mut sheet) = (Random::new(seed), Sheet::default());
    let z = random.normals(rows);
    sheet.add("z", z.clone());
    for _ in 0..30 {
        let lacking: Vec<usize> = (0..2 * gaps).map(|_| random.below(rows)).collect();
        let keep =
            |values: Vec<f64>| (0..rows).map(|row| if lacking.contains(&row) { 0.0 } else { values[row] }).collect();
        let mut basis: Vec<Vec<f64>> = Vec::new();
        for mut column in
            [vec![1.0; rows], z.clone(), random.normals(rows), random.normals(rows)].map::<_, Vec<f64>>(keep)
        {
            for axis in &basis {
                let share: f64 = column.iter().zip(axis).map(|(a, b)| a * b).sum();
                column.iter_mut().zip(axis).for_each(|(value, axis)| *value -= share * axis);
            }
            let length = column.iter().map(|value| value * value).sum::<f64>().sqrt();
            basis.push(column.iter().map(|value| value / length).collect());
        }
        let slope = 4.0 / (rows as f64).sqrt() * (1.0 + 1e-6 * random.normal());
        let mut x: Vec<f64> = (0..rows).map(|row| basis[2][row] + 1e3 + 0.5 * z[row]).collect();
        let mut y: Vec<f64> = (0..rows).map(|row| slope * basis[2][row] + basis[3][row] - z[row]).collect();
        // Where one of the two is missing, the other is large, which hides the pair in the product over all rows.
        for (at, &row) in lacking.iter().enumerate() {
            let (lacks, has) = if at < gaps { (&mut x, &mut y) } else { (&mut y, &mut x) };
            (lacks[row], has[row]) = (f64::NAN, has[row] + 0.2 * random.normal());
        }
        sheet.next("m", x);
        sheet.next("y", y);
    }
    sheet.table()
}

on_every_device! {
    fn a_limit_keeps_the_rows_of_the_full_scan(solver) {
        let data = study(3, 150, 20);
        for (formula, json) in [
            ("y* ~ each(m*) + x + z", json!({})),
            ("y* ~ each(m*) + z + I(2 * z) + arm", json!({"weights": "w"})),
            ("y* ~ each(m*) * flag + time", json!({"by": ["site"]})),
            ("y* ~ each(m*) + z | firm + arm", json!({"weights": "w"})),
        ] {
            assert_keeps_the_hits(solver, &data, formula, &json, &[1e-4, 0.05]);
        }
    }

    fn no_hit_at_the_threshold_is_lost(solver) {
        for (rows, gaps) in [(40, 0), (40, 1), (300, 0), (300, 4), (1100, 10)] {
            let data = planted(rows as u64, rows, gaps);
            let mut p_values = floats(&fitted(&data, "y* ~ each(m*) + z", json!({}), Table::Coefficients), "p_value");
            p_values.sort_by(f64::total_cmp);
            assert_keeps_the_hits(solver, &data, "y* ~ each(m*) + z", &json!({}), &[p_values[15]]);
        }
    }

    fn a_check_compares_every_pair(solver) {
        let data = study(4, 60, 18);
        for json in [json!({"check": true}), json!({"check": true, "max_p": 0.01})] {
            let scan = match solver.fit_table(&data, "y* ~ each(m*) + z + arm", &options(json)) {
                Err(error) => return assert!(format!("{solver:?}").contains("reference"), "{error}"),
                Ok(scan) => scan,
            };
            let summary = scan.summary().unwrap();
            assert!(summary.check.is_some_and(|check| check.passed() && check.fits + check.skipped == 31 * 26), "{summary:?}");
        }
    }
}

#[test]
fn clusters_may_have_more_degrees_of_freedom_than_the_residuals() {
    let (data, json) = (study(11, 7, 20), json!({"cluster": ["time"]}));
    assert_keeps_the_hits(&Solver::default(), &data, "y* ~ each(m*) + z + w + firm", &json, &[0.01, 0.1]);
}

#[test]
fn no_hit_is_lost_to_the_prescreen_of_the_first_rows() {
    let (mut random, mut sheet, rows) = (Random::new(10), Sheet::default(), 800);
    let (y, z) = (random.normals(rows), random.normals(rows));
    sheet.add("y", y.clone());
    sheet.add("z", z.clone());
    sheet.add("late", (0..rows).map(|row| f64::from(row > 600)));
    sheet.add("w", (0..rows).map(|row| (row % 5) as f64));
    for at in 0..200 {
        let (slope, noise) = (random.uniform(0.0, 0.6), random.normals(rows));
        // The bound is tight for a candidate that varies only in the first rows.
        let own = (0..rows).map(|row| f64::from(at % 2 == 0 || row < 100) * (slope * y[row] + noise[row]));
        let values = own.zip(&z).map(|(own, z)| [own, own + 1e6, own + 1e3 * z, 7.0, own][at % 5]).collect();
        sheet.next("m", with_gaps(&mut random, values, if at % 7 == 0 { 0.01 } else { 0.0 }));
    }
    for json in [json!({}), json!({"weights": "w", "check": true})] {
        assert_keeps_the_hits(&Solver::default(), &sheet.table(), "y ~ each(m*) + z + late", &json, &[1e-7, 1e-4]);
    }
}

#[test]
fn rows_are_listed_by_group_candidate_and_target() {
    let found =
        fitted(&study(5, 40, 0), "y3 + y4 ~ each(m6 + log(m3)) * flag", json!({"by": ["site"]}), Table::Coefficients);
    let first = ["y3 m6", "y3 m6:flag", "y4 m6", "y4 m6:flag", "y3 log(m3)"].map(|row| format!("0.0 {row} "));
    assert_eq!(identities(&found)[..5], first);
}

#[test]
fn a_listing_passes_over_what_the_formula_uses() {
    let data = study(6, 40, 0);
    let terms = |formula| texts(&fitted(&data, formula, json!({}), Table::Coefficients), "term").join(" ");
    assert_eq!(terms("y3 ~ each(m1*) + m10"), "m1 m11 m12");
    assert_eq!(terms("y3 ~ each(m1* + m0 + m1 - m11)"), "m1 m10 m12 m0");
    assert_eq!(terms("y3 ~ each(. - m* - y*) + arm + x"), "z time flag site firm w");
    assert_eq!(terms("y3 ~ each(m0) + each( m0 ):z"), "m0 m0:z");
}

#[test]
fn a_scan_in_parts_or_as_it_is_written_is_the_same() {
    let (mut random, mut sheet, rows) = (Random::new(7), Sheet::default(), 6000);
    sheet.add("site", random.codes(rows, 40));
    for at in 0..60 {
        sheet.next(["m", "y"][at % 2], random.gappy(rows, 0.01));
    }
    for json in [json!({"by": ["site"]}), json!({"by": ["site"], "max_p": 0.01, "adjust": "bh"})] {
        let [whole, parts] = [json!({}), json!({"memory": "4MB"})]
            .map(|more| fit_on(&Solver::default(), &sheet.table(), "y* ~ each(m*)", &with(json.clone(), more)));
        assert!(whole.is_in_memory() && !parts.is_in_memory());
        assert_same_table(&parts.table(Table::Coefficients).unwrap(), &whole.table(Table::Coefficients).unwrap());
        assert_eq!(parts.summary().unwrap().to_string(), whole.summary().unwrap().to_string());
    }
}

#[test]
fn what_makes_no_sense_in_a_scan_is_refused() {
    let folder = folder(&[("d.csv", b"y,a1,a2,b1,name,t\n1,2,3,4,u,1\n2,1,5,2,v,2\n4,4,1,1,w,3\n3,0,2,7,u,4\n")]);
    let cases: [(&[&str], &str); 16] = [
        (&["y ~ each(a*) | b1 ~ t"], "instruments"),
        (&["y ~ each(a*) + each(b*)"], "only one each"),
        (&["y ~ each(q*)"], "no unused column matches `q*`"),
        (&["y ~ each(a* + name)"], "`name` must hold numbers"),
        (&["y ~ each(C(a1))"], "not a category"),
        (&["y ~ each(poly(a1, 2))"], "one column"),
        (&["y ~ each(a1 - a1)"], "no column to scan"),
        (&["y ~ each(a1:a2)"], "products go outside"),
        (&["each(a*) ~ y"], "whole term"),
        (&["y ~ log(each(a*))"], "whole term"),
        (&["y ~ each(a*)", "--table", "models"], "each(...)"),
        (&["y ~ each(a*)", "--predict", "d.csv"], "each(...)"),
        (&["y ~ each(a*)", "--save", "m.parquet"], "each(...)"),
        (&["y ~ each(a*)", "--order", "t", "--window", "3"], "--window"),
        (&["y ~ each(a*)", "--ridge", "1"], "--ridge"),
        (&["y ~ each(a*)", "--permutations", "9"], "--permutations"),
    ];
    for (arguments, word) in cases {
        fails(manyfit(folder.path(), &["fit", "d.csv"]).args(arguments), 2, &[word]);
    }
}

#[test]
fn under_firth_a_pair_climbs_the_same_maximum_as_its_plain_fit() {
    let (mut random, count) = (Random::new(1), 8 * 500);
    let x = random.normals(count);
    let data = table([
        ("g", numbers((0..count).map(|row| (row / 8) as f64))),
        ("y", numbers(x.iter().map(|&x| f64::from(x > 0.0)))),
        ("x", numbers(x)),
        ("c", numbers(random.weights(count))),
    ]);
    let json = json!({ "by": ["g"], "family": "binomial", "firth": true });
    let [scan, plain] =
        ["y ~ x + each(c)", "y ~ x + c"].map(|own| fitted(&data, own, json.clone(), Table::Coefficients));
    assert_same_table(&scan, &rows(&plain, (2..plain.num_rows()).step_by(3)));
}
