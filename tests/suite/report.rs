//! The report says what the tables say. How a browser shows it is tested from Python.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray, TimestampNanosecondArray, TimestampSecondArray};
use manyfit::{Model, Options, Table};
use serde_json::{Value, json};

use crate::common::{Random, floats, folder, manyfit, numbers, options, refusal, succeeds, table, texts, with, words};

/// Each stretch of `html` that lies between these two.
fn each<'a>(html: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    html.split(start).skip(1).map(move |rest| rest.split(end).next().unwrap())
}

#[track_caller]
fn first<'a>(html: &'a str, start: &'a str, end: &'a str) -> &'a str {
    each(html, start, end).next().unwrap()
}

/// The text of some HTML, which may begin inside a tag.
fn plain(html: &str) -> String {
    let text: String = html.split('<').map(|piece| piece.split_once('>').map_or(piece, |own| own.1)).collect();
    text.replace('−', "-").replace("&lt;", "<").replace("&quot;", "\"").replace("&nbsp;", " ")
}

/// The cells of each row, the headings first, and without any status.
fn cells(html: &str) -> Vec<Vec<String>> {
    let cell = |cell: &str| plain(cell.split(" <span class=\"status\">").next().unwrap());
    each(html, "<tr", "</tr>").map(|row| row.split("<t").skip(1).map(cell).collect()).collect()
}

/// The cell must be the value, rounded to its last digit, and to no fewer `digits` than these.
#[track_caller]
fn assert_shows(cell: &str, value: f64, digits: i32) {
    if cell.is_empty() || cell == "<1e-300" {
        return assert!(if cell.is_empty() { value.is_nan() } else { value < 1e-300 }, "{cell:?} for {value}");
    }
    let (mantissa, exponent) = cell.split_once('e').unwrap_or((cell, "0"));
    let place = exponent.parse::<i32>().unwrap() - mantissa.split_once('.').map_or(0, |own| own.1.len() as i32);
    let error = (cell.replace(',', "").parse::<f64>().unwrap() - value).abs();
    assert!(error <= 0.5001 * 10.0_f64.powi(place).min(value.abs() * 10.0_f64.powi(1 - digits)), "{cell} for {value}");
}

#[track_caller]
fn assert_says(page: &str, phrases: &[&str]) {
    let text = plain(first(&page.replace("</d", " </d"), "<body>", "</body>"));
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in {text}"));
}

fn report(data: &RecordBatch, formula: &str, json: Value) -> String {
    manyfit::fit(data, formula, &options(json)).unwrap().report().unwrap()
}

/// Twenty-four groups, then one of two rows and one of a single row. Those two rows have the steepest line by far.
fn panel(length: usize) -> RecordBatch {
    let (random, rows) = (&mut Random::new(1), 24 * length + 3);
    let group = |row: usize| (row / length).min(24) + usize::from(row == rows - 1);
    let [mut x, z] = [(); 2].map(|()| random.normals(rows));
    x[rows - 2] = x[rows - 3] + 1e-4;
    let mut target =
        || numbers(Vec::from_iter((0..rows).map(|row| (group(row) as f64 - 8.0) / 10.0 * x[row] + random.normal())));
    let targets = ["y", "y2", "y3", "y4", "y5"].map(|name| (name, target()));
    let others = [
        ("g", words((0..rows).map(|row| format!("g{:02}", group(row))))),
        ("t", numbers((0..rows).map(|row| (row % length) as f64))),
        ("f", numbers((0..rows).map(|row| (row % 4) as f64))),
        ("w", numbers(random.weights(rows))),
        ("hit", numbers(random.codes(rows, 2))),
        ("near", numbers(Vec::from_iter(x.iter().map(|x| x + 0.3 * random.normal())))),
        ("x", numbers(x)),
        ("z", numbers(z)),
    ];
    table(targets.into_iter().chain(others))
}

const COLUMNS: [(&str, &str); 10] = [
    ("estimate", "estimate"),
    ("low", "conf_low"),
    ("high", "conf_high"),
    ("pooled", "pooled_estimate"),
    ("statistic", "statistic"),
    ("adjusted p", "adjusted_p_value"),
    ("family p", "family_p_value"),
    ("permutation p", "permutation_p_value"),
    ("p", "p_value"),
    ("rows", "n"),
];

/// Checks the line at the top and every list for each term or hypothesis, as `noun` says.
fn compare(page: &str, results: &RecordBatch, noun: &str) {
    let [subjects, targets, statuses] = [noun, "target", "status"].map(|name| texts(results, name));
    let [estimates, p_values] = ["estimate", "p_value"].map(|name| floats(results, name));
    let has_tests = p_values.iter().any(|p| !p.is_nan());
    let is_usable = |row: usize| match has_tests {
        true => !p_values[row].is_nan(),
        false => !estimates[row].is_nan() && !["saturated", "perfect_fit"].contains(&statuses[row].as_str()),
    };
    let glance = each(page, "<table class=\"glance\">", "</table>").map(cells).find(|rows| rows[0][0] == noun).unwrap();
    assert!(glance.len() > 1);
    for (index, line) in glance[1..].iter().enumerate() {
        let (subject, target) = line[0].split_once(" for ").unzip();
        let subject = subject.unwrap_or(&line[0]);
        let is_subject =
            |own: &str| own == subject || (subject.starts_with("each(") && own.contains(':') == subject.contains(':'));
        let is_own = |row: &usize| is_subject(&subjects[*row]) && target.is_none_or(|own| own == targets[*row]);
        let own: Vec<usize> = (0..results.num_rows()).filter(is_own).collect();
        let usable = |column: &[f64]| {
            let mut values = Vec::from_iter(
                own.iter().filter(|row| is_usable(**row)).map(|&row| column[row]).filter(|own| !own.is_nan()),
            );
            values.sort_by(f64::total_cmp);
            values
        };
        let values = usable(&estimates);
        let median = if values.is_empty() {
            f64::NAN
        } else {
            values[values.len() / 2].midpoint(values[(values.len() - 1) / 2])
        };
        assert_shows(&line[1], median, 2);
        let kinds = COLUMNS[5..9].iter().filter(|own| results.column_by_name(own.1).is_some());
        let deciding = kinds.map(|own| (own.0, usable(&floats(results, own.1)))).find(|own| !own.1.is_empty());
        let counts =
            deciding.as_ref().map(|(_, all)| format!("{} of {}", all.partition_point(|p| *p <= 0.05), all.len()));
        assert_eq!(line[3].split("by ").next().unwrap().replace(',', ""), counts.unwrap_or(values.len().to_string()));

        let start = format!("id=\"{noun}-{index}\"");
        let section = first(page, &start, "</details>\n");
        let lists: Vec<_> = each(section, "<table class=\"listing\">", "</table>").map(cells).collect();
        let mut shown = Vec::new();
        for list in &lists {
            let keys =
                Vec::from_iter(list[0][0].split(" · ").map(|key| texts(results, &key.replace("candidate", "term"))));
            let named = |row: usize| Vec::from_iter(keys.iter().map(|key| key[row].as_str())).join(" · ");
            for cells in &list[1..] {
                let row = *own.iter().find(|row| named(**row) == cells[0]).unwrap();
                assert!(is_usable(row) || own.len() <= 20, "{cells:?}");
                for (heading, cell) in list[0].iter().zip(cells).skip(1) {
                    if let Some((_, column)) = COLUMNS.iter().find(|own| own.0 == heading) {
                        assert_shows(cell, floats(results, column)[row], if heading.ends_with('p') { 2 } else { 3 });
                    }
                }
                shown.push(row);
            }
        }
        for end in values.first().into_iter().chain(values.last()) {
            assert!(shown.iter().any(|&row| estimates[row] == *end), "{end} is not listed for {subject}");
        }
        if let Some((heading, all)) = deciding {
            let column = floats(results, COLUMNS.iter().find(|own| own.0 == heading).unwrap().1);
            // A series lists only one of its windows.
            let hits = if page.contains("Over time") { 1 } else { 10 };
            assert!(all.iter().take(hits).all(|p| shown.iter().any(|&row| column[row] == *p)), "{subject}");
        }
    }
}

#[test]
fn every_kind_of_model_has_the_figures_of_its_tables() {
    let data = panel(30);
    let cases: [(&str, Value, &[&str]); 19] = [
        (
            "y ~ x",
            json!({}),
            &[
                "26 fits: 24 usable, 1 kept apart and 1 without estimates",
                "The first: g24.",
                "Kept apart from these figures: 1 estimate",
                "R squared: median",
            ],
        ),
        ("y + y2 ~ x + z", json!({ "weights": "w", "se": "hc3" }), &["robust (HC3)", "Weights w", "x for y2"]),
        (
            "y ~ x",
            json!({ "cluster": ["f"], "adjust": "holm" }),
            &["clustered by f", "(Holm)", "Most significant, by adjusted p"],
        ),
        ("y ~ x", json!({ "se": "newey-west", "order": "t", "lags": 2 }), &["Newey-West with 2 lags"]),
        ("y ~ x", json!({ "lags": 1, "by": ["t"] }), &["Fama-MacBeth", "The mean over 30 groups"]),
        (
            "y ~ x + z",
            json!({ "lasso": 0.2 }),
            &["lasso with alpha 0.2", "none, so no intervals or tests", "Exactly zero: "],
        ),
        (
            "y ~ x",
            json!({ "order": "t", "window": "12", "half_life": "4" }),
            &["the last 12 rows by t, with a half-life of 4 rows", "Over time, by g"],
        ),
        ("y* ~ x + z", json!({ "permutations": 39, "test": ["z"] }), &["39 shuffles", "by family p", "all 5 targets"]),
        ("y ~ x + z", json!({ "hypothesis": ["x = z", "x, z"], "adjust": "bh" }), &["Benjamini-Hochberg"]),
        (
            "y* ~ x",
            json!({ "max_p": 0.01, "adjust": "bh" }),
            &["with a p-value up to 0.01 are listed", "listed estimates"],
        ),
        ("y ~ x", json!({ "moderate": true }), &["moderated", "25 usable"]),
        ("y ~ x", json!({ "pool": true }), &["Shrinkage", "The pooled mean", "After pooling"]),
        (
            "hit ~ x",
            json!({ "family": "binomial", "firth": true }),
            &["binomial family, logit link, with Firth’s penalty", "deviance explained"],
        ),
        ("w ~ x", json!({ "family": "gamma" }), &["gamma family, log link"]),
        (
            "y ~ z | f | x ~ near",
            json!({}),
            &["two-stage least squares", "Absorbed f", "Instrumented x", "First-stage F"],
        ),
        ("y ~ x", json!({ "loss": "bisquare" }), &["bisquare", "Scale of the residuals"]),
        ("y ~ x", json!({ "quantile": 0.25 }), &["quantile regression at 0.25", "Objective"]),
        (
            "y* ~ each(x + z + near) * w",
            json!({ "adjust": "by" }),
            &["Size against significance", "each(x + z + near):w"],
        ),
        ("y* ~ each(x + z)", json!({ "max_p": 0.001 }), &["Of the tests in 260 fits, only the "]),
    ];
    for (formula, json, phrases) in cases {
        let model = manyfit::fit(&data, formula, &options(with(json!({ "by": ["g"] }), json.clone()))).unwrap();
        let page = model.report().unwrap();
        println!("{formula} {json}");
        assert_says(&page, phrases);
        compare(&page, &model.table(Table::Coefficients).unwrap(), "term");
        if json["hypothesis"].is_array() {
            compare(&page, &model.table(Table::Tests).unwrap(), "hypothesis");
        }
        assert_eq!(page.contains("% intervals"), json["lasso"].is_null());
        if json["pool"] == true {
            let (average, text) = (model.table(Table::Average).unwrap(), plain(&page));
            assert_shows(first(&text, "The pooled mean is ", " "), floats(&average, "estimate")[1], 2);
            assert_shows(first(&text, "τ = ", ". "), floats(&average, "tau")[1], 2);
        }
    }
}

#[test]
fn parts_and_saved_models_get_the_same_page() {
    let data = Random::new(2).shuffled(&panel(500));
    for (formula, json) in [
        ("y + y2 ~ x + z", json!({ "pool": true, "adjust": "bh" })),
        ("y ~ x", json!({ "order": "t", "window": "50" })),
        ("y* ~ each(x + z + near)", json!({ "adjust": "bh", "max_p": 0.5 })),
    ] {
        let json = with(json, json!({ "by": ["g"] }));
        let [whole, spilled] = [json.clone(), with(json.clone(), json!({ "memory": "1MB" }))]
            .map(|json| manyfit::fit(&data, formula, &options(json)).unwrap());
        let page = whole.report().unwrap();
        assert!(whole.is_in_memory() && !spilled.is_in_memory() && page == spilled.report().unwrap(), "{formula}");
        if json["pool"] == true {
            let mut bytes = Vec::new();
            whole.save_to(&mut bytes).unwrap();
            let saved = Model::from_bytes(bytes).unwrap().report().unwrap();
            let (shared, rest) = page.split_once("<section class=\"card\" id=\"samples\">").unwrap();
            assert!(
                rest.contains("of 500 rows")
                    && plain(saved.strip_prefix(shared).unwrap()).starts_with("A saved model holds no rows")
            );
        }
    }
}

#[test]
fn a_matrix_has_a_page_which_cannot_replace_it() {
    let folder = folder(&[("genes.tsv", &std::fs::read("examples/genes.tsv").unwrap())]);
    let (genes, path) = (folder.path().join("genes.tsv"), folder.path().join("page.html"));
    let matrix = vec![format!("genes={}", genes.display()).parse().unwrap()];
    let model = manyfit::fit("examples/samples.csv", "genes ~ arm", &Options { matrix, ..Options::default() }).unwrap();
    assert!(refusal(model.save_report(&genes)).contains("is the input"));
    let page = model.save_report(&path).unwrap();
    assert!(page == std::fs::read_to_string(path).unwrap());
    compare(&page, &model.table(Table::Coefficients).unwrap(), "term");
    assert_says(&page, &["Size against significance", "the most significant; 12 rows"]);
}

#[test]
fn the_command_writes_a_page_for_a_scan() {
    let folder = folder(&[("d.csv", b"y,a1,a2\n1,2,3\n2,1,5\n4,4,1\n3,0,2\n")]);
    succeeds(&mut manyfit(folder.path(), &["fit", "d.csv", "y ~ each(a*)", "--report", "page.html"]));
    let page = std::fs::read_to_string(folder.path().join("page.html")).unwrap();
    assert_says(&page, &["0 of 2 tests are significant", "Size against significance"]);
}

#[test]
fn hits_are_found_among_larger_estimates() {
    let (random, names) = (&mut Random::new(3), Vec::from_iter((0..300).map(|gene| format!("gene{gene}"))));
    let mut gene = |gene: usize| {
        let (effect, noise) = if gene % 30 == 7 { (1.0, 0.1) } else { (0.0, 10.0) };
        numbers(Vec::from_iter((0..16).map(|row| effect * f64::from(row % 2) + noise * random.normal())))
    };
    let genes = names.iter().enumerate().map(|(index, name)| (name.as_str(), gene(index)));
    let data = table(genes.chain([("arm", numbers((0..16).map(|row| f64::from(row % 2))))]));
    for json in [json!({ "adjust": "holm" }), json!({ "permutations": 199 })] {
        let page = report(&data, "gene* ~ arm", json);
        assert_says(&page, &["10 of 300 tests are significant", "all above zero", "chance alone gives about 15"]);
        let hits = cells(first(&page, "<table class=\"listing\">", "</table>"));
        assert!(
            hits.len() == 11 && hits[1..].iter().all(|hit| hit[0][4..].parse::<usize>().unwrap() % 30 == 7),
            "{hits:?}"
        );
        // Each is a coloured point of the volcano.
        assert!((5..=10).contains(&first(&page, "class=\"dots above\" d=\"", "\"").matches('M').count()));
    }
}

#[test]
fn a_page_says_so_when_nothing_is_usable_or_there_is_one_fit() {
    let data = panel(2);
    assert_says(
        &report(&data, "y ~ x + z", json!({ "by": ["g"] })),
        &["No fit has an estimate. The status is too_few_rows"],
    );
    let saturated = report(&data, "y ~ x", json!({ "by": ["g"] }));
    assert_says(&saturated, &["No fit has an estimate that can be judged", "All have no error"]);
    assert_says(&report(&data, "z ~ each(w + hit)", json!({ "max_p": 1e-9 })), &["None of the tests in 2 fits"]);

    // Both are collinear, and the second is perfect too.
    let flat = [[0.0, 0.0, 0.0, 1.0, 1.0, 1.0], [2.0; 6], [1.0, 2.0, 4.0, 3.0, 3.0, 3.0]].map(numbers);
    let page = report(&table(["g", "x", "y"].into_iter().zip(flat)), "y ~ x", json!({ "by": ["g"] }));
    assert_says(&page, &["2 fits: 1 usable and 1 kept apart", "No fit has an estimate of this"]);

    let model = manyfit::fit(&data, "y ~ x", &options(json!({}))).unwrap();
    let (page, results) = (model.report().unwrap(), model.table(Table::Coefficients).unwrap());
    let rows = cells(first(&page, "<table class=\"listing\">", "</table>"));
    assert_eq!([&rows[1][0], &rows[2][0]], ["x", "Intercept"]);
    assert_shows(&rows[1][1], floats(&results, "estimate")[1], 4);
    assert!(!page.contains("<details"));
}

#[test]
fn what_is_left_out_is_named_and_outliers_are_kept() {
    let (random, rows) = (&mut Random::new(4), 4000);
    let mut y = random.normals(rows);
    y[1234] = 500.0;
    let levels = words((0..rows).map(|row| format!("l{:02}", row % 40)));
    let data = table([("x", numbers(random.normals(rows))), ("y", numbers(y)), ("s", levels)]);
    let page = report(&data, "y ~ x + s", json!({}));
    assert_says(
        &page,
        &["5 more are left out of this page, beginning with s[l35 vs l00]", "of 4,000 rows: the outermost"],
    );
    // The residuals' axis reaches the outlier.
    assert!(each(&page, "<div class=\"levels\">", "</div>").last().unwrap().contains(">400<"));
}

#[test]
fn time_is_drawn_as_time() {
    // A thousand days, and then as many fifteen years later.
    let days = || (0..2000).map(|row| 10_957 + row + row / 1000 * 5479);
    let dates: ArrayRef =
        Arc::new(TimestampSecondArray::from_iter_values(days().map(|day| day * 86_400)).with_timezone("Asia/Tokyo"));
    let typed = |day| chrono::DateTime::from_timestamp(day * 86_400, 0).unwrap().format("%d/%m/%Y").to_string();
    let months = words(
        (0..2000)
            .map(|row| 12_000 + row + row / 1000 * 5479)
            .map(|month| format!("{}-{:02}", month / 12, month % 12 + 1)),
    );
    let nanos: ArrayRef = Arc::new(TimestampNanosecondArray::from_iter_values(days().map(|day| (1 << 60) + day)));
    let y = numbers(Random::new(5).normals(2000));
    for (times, tick) in [
        (dates, ">2010<"),
        (words(days().map(typed)), ">2010<"),
        (numbers(days().map(|day| day as f64)), ">14000<"),
        (months, ""),
        (nanos, ""),
    ] {
        let page = report(&table([("t", times), ("y", y.clone())]), "y ~ 1", json!({ "order": "t", "window": "100" }));
        assert_says(
            &page,
            &["1,901 windows after a warm-up of 99, all usable", "The line breaks at gaps", "their highs and lows"],
        );
        assert!(first(&page, "class=\"ticks wide\"", "</div>").contains(tick));
        let ends = |run: &str| {
            let places =
                Vec::from_iter(run.trim_end_matches("h0").split(' ').step_by(2).map(|x| x.parse::<f64>().unwrap()));
            [places[0], places[places.len() - 1]]
        };
        let runs = Vec::from_iter(first(&page, "class=\"line\" d=\"M", "\"").split('M').map(ends));
        let gap = (runs[1][0] - runs[0][1]) / (runs[1][1] - runs[0][0]);
        assert!(runs.len() == 2 && runs[0][0] < 50.0 && (gap - 5480.0 / 7379.0).abs() < 0.01, "{runs:?}");
    }
}

#[test]
fn labels_tell_fits_apart() {
    let long = |middle: &str| Some(format!("{0}{middle}{0}", "a/very/long/path/".repeat(5)));
    let keys = [long("1"), long("2"), long("21"), Some(String::new()), Some(" ".into()), Some("שלום".into()), None];
    let shops: ArrayRef = Arc::new(StringArray::from_iter((0..35).map(|row| keys[row % 7].clone())));
    // A key may have the name of one of the table's own columns.
    let data = table([("pooled_estimate", shops), ("y", numbers(Random::new(6).normals(35)))]);
    let page = report(&data, "y ~ 1", json!({ "by": ["pooled_estimate"] }));
    let mut names = Vec::from_iter(
        cells(first(&page, "<table class=\"listing\">", "</table>")).into_iter().map(|row| row[0].clone()),
    );
    assert_eq!([&names[0], &names[1], &names[2], &names[7]], ["pooled_estimate", "(empty)", "\" \"", "(missing)"]);
    names.dedup();
    assert!(names.len() == 8 && names.iter().all(|name| name.chars().count() < 70) && page.contains("<bdi>שלום</bdi>"));
}

#[test]
fn many_fits_are_all_counted_and_sampled_in_step_with_no_key() {
    // Of each item's four channels, the first has a mean of 0 and the others of 1, 2 and 3.
    let (rows, random) = (60_000, &mut Random::new(7));
    let data = table([
        ("item", numbers((0..rows).map(|row| (row / 8) as f64))),
        ("channel", numbers((0..rows).map(|row| (row % 4) as f64))),
        ("y", numbers(Vec::from_iter((0..rows).map(|row| (row % 4) as f64 + random.uniform(0.0, 1.0))))),
    ]);
    let model = manyfit::fit(&data, "y ~ 1", &options(json!({ "by": ["item", "channel"] }))).unwrap();
    let page = model.report().unwrap();
    compare(&page, &model.table(Table::Coefficients).unwrap(), "term");
    assert_says(&page, &["All estimates are counted, rounded"]);
    let channels = Vec::from_iter(
        each(&page, "<div class=\"sample\"><h3>", "</h3>")
            .skip(3)
            .map(|title| plain(title).rsplit(" · ").next().unwrap().to_owned()),
    );
    assert!(
        channels.len() == 3 && channels.iter().any(|own| *own != channels[0]) && page.len() < 200_000,
        "{channels:?}"
    );
}
