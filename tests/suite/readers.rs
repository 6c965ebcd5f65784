//! Whatever is typed as a formula, hypothesis, period or cell, and whatever a model's file holds, there is a result
//! or a refusal. `MANYFIT_SWEEP` sets the number of tries.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, RecordBatch, TimestampSecondArray, cast::AsArray};
use arrow_buffer::OffsetBuffer;
use arrow_cast::cast;
use arrow_schema::{DataType, Field, Schema};
use manyfit::{Error, Model, Options, Output, Result, Table};
use parquet::{
    arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder},
    file::metadata::KeyValue,
};
use serde_json::{Value, json};

use crate::common::{Random, fitted, floats, folder, numbers, options, problems, refusal, rows, table, with, words};

/// Each symbol, and its choices between `¦`. Any other symbol stands for some digits.
const GRAMMAR: [(&str, &str); 24] = [
    ("formula", "{target} ~ {terms}¦{target} ~ {terms}¦y ~ {terms} | {effect}¦y ~ {term} | {term} ~ {terms}"),
    ("target", "y¦y¦y*¦y + {call}¦cbind({sum}, {sum})¦I({sum})¦{name}"),
    ("terms", "{term}¦{term}¦{term} + {terms}¦{terms} - {term}¦0 + {term}¦.¦1"),
    ("term", "{name}¦{name}¦{call}¦{whole}¦{term}:{term}¦{term} * {term}¦{term} / {term}¦({terms} + w)^{count}"),
    ("whole", "poly({sum}, {count})¦ns({sum}, df={count})¦offset({sum})¦each({name})¦C({name})¦C(s, ref={level})"),
    ("call", "I({sum})¦log({sum})¦scale({sum})¦pmax({sum}, {sum})¦lag({sum}, rows={count})¦lag({name}, '{span}')"),
    ("sum", "{name}¦{name}¦{number}¦{call}¦{sum} {sign} {sum}¦-({sum})¦!{sum}¦s == {level}¦t > '{time}'"),
    ("sign", "+¦-¦*¦/¦^¦<¦==¦&¦|"),
    ("effect", "s¦s + firm¦s^firm¦{name} + {name}^{name} + {name}"),
    ("name", "x¦x¦x¦z¦z¦w¦w¦s¦t¦firm¦flag¦`z`¦Q('w')¦z*¦y2"),
    ("level", "'k1'¦\"k2\"¦'é'"),
    ("count", "1¦2¦2¦3¦3¦30¦0¦4294967295¦99999999999999999999"),
    ("number", "0¦1¦2¦7¦0.5¦2.5e3¦1e308¦1e999¦5e-324¦9223372036854775807¦pi"),
    ("span", "{number}¦{number}{unit}¦{number} {unit}¦{digits}{unit}¦expanding"),
    ("unit", "w¦d¦d¦h¦min¦s¦ms"),
    ("hypothesis", "{linear}¦{linear} = {linear}¦{linear} = {number}¦{linear}, {hypothesis}"),
    ("linear", "{reference}¦{reference}¦{number} * {linear}¦({linear}) / {number}¦{linear} - {reference}"),
    ("reference", "x¦Intercept¦flag¦s¦s[k1]¦s[k2 vs k1]¦x:s[k0]¦x:s¦poly(z, 2)¦poly(z,2)[{count}]¦s[{level}]"),
    ("time", "{year}-{part}-{part}¦{part}/{part}/{year}¦{year}-{part}-{part}T{part}:{part}:{part}.{digits}{zone}"),
    ("period", "{year}{mark}{part}¦{year}{mark}{part}¦Q{part} {year}¦Mar-{year}¦{time}¦{time}/{time}¦{number}"),
    ("year", "2024¦2024¦1970¦0000¦9999¦1677¦2263¦69¦99999999999"),
    ("part", "1¦2¦01¦02¦03¦12¦12¦00¦29¦53¦60¦4294967295"),
    ("mark", "-¦Q¦-W¦H¦m¦/"),
    ("zone", "¦Z¦+02:00¦-99:99"),
];

impl Random {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Fills in a pattern's symbols. Past some depth, it takes only their first choices.
    fn expanded(&mut self, pattern: &str, depth: usize) -> String {
        let Some((before, rest)) = pattern.split_once('{') else { return pattern.to_owned() };
        let (symbol, after) = rest.split_once('}').unwrap();
        let own = match GRAMMAR.iter().find(|(name, _)| *name == symbol) {
            None => (0..=self.below(12)).map(|_| self.below(10).to_string()).collect(),
            Some((_, choices)) => {
                let choices: Vec<&str> = choices.split('¦').take(if depth < 7 { usize::MAX } else { 1 }).collect();
                let choice = self.pick(&choices);
                self.expanded(choice, depth + 1)
            }
        };
        format!("{before}{own}{}", self.expanded(after, depth))
    }

    /// The same, with a slip or two now and then.
    fn typed(&mut self, pattern: &str) -> String {
        let mut text: Vec<char> = self.expanded(pattern, 0).chars().collect();
        while self.chance(0.25) {
            let start = self.below(text.len() + 1);
            let end = text.len().min(start + self.below(3));
            let stray = self.pick(&Vec::from_iter("()[]`'\"~|^*:,=.-−e9é\0\n\u{202e} ".chars()));
            let twice = text[start..end].repeat(2);
            text.splice(start..end, self.pick(&[vec![], vec![stray], twice]));
        }
        text.into_iter().collect()
    }
}

/// One of its three groups has two rows.
fn sample(seed: u64) -> RecordBatch {
    let (random, count) = (&mut Random::new(seed), 42);
    let labels = words((0..count).map(|_| format!("k{}", random.below(3))));
    let given = [
        ("g", words((0..count).map(|row| ["a", "b", "c"][row / 20]))),
        ("s", labels),
        ("t", Arc::new(TimestampSecondArray::from_iter_values((0..count as i64).map(|row| 86_400 * row)))),
        ("firm", numbers(random.codes(count, 4))),
        ("flag", cast(&numbers(random.codes(count, 2)), &DataType::Boolean).unwrap()),
        ("w", numbers(random.weights(count))),
    ];
    table(given.into_iter().chain(["x", "z", "y", "y2"].map(|name| (name, numbers(random.gappy(count, 0.05))))))
}

/// Makes all that a model can give.
fn use_up(model: Result<Model>, new: &RecordBatch) -> Result<()> {
    use Table::{Average, Coefficients, Covariance, Models, Rows, Scores, Tests, Wide};
    let (model, tables) = (model?, [Coefficients, Wide, Models, Rows, Average, Tests, Covariance, Scores]);
    let of_new = [Output::Predictions(new.into()), Output::Scores(new.into())];
    let made = tables.map(Output::from).into_iter().chain(of_new).map(|output| model.table(output).map(drop));
    made.chain([model.save_to(Vec::new())]).filter(|made| !matches!(made, Err(Error::Input(_)))).collect()
}

/// Tries inputs, of which enough must be taken and enough refused to show that they reach both ends.
#[track_caller]
fn try_all(count: u64, mut draw: impl FnMut(&mut Random) -> String, read: impl Fn(&str, &mut Random) -> Result<()>) {
    let (count, mut taken, mut faults) = (problems(count), 0, Vec::new());
    for seed in 0..count {
        let random = &mut Random::new(seed);
        let input = draw(random);
        match catch_unwind(AssertUnwindSafe(|| read(&input, random))) {
            Ok(Ok(())) => taken += 1,
            Ok(Err(Error::Input(_))) => {}
            fault => faults.push(format!("seed {seed}, {input:?}: {fault:?}")),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!((count / 20..count - count / 20).contains(&taken), "{taken} of {count} were taken");
}

fn by_group(more: Value) -> Options {
    options(with(json!({ "by": ["g"], "device": "cpu" }), more))
}

#[test]
fn no_formula_panics() {
    let (data, new) = (sample(0), sample(1));
    let read = |formula: &str, random: &mut Random| {
        let order = if formula.contains("lag(") { json!({ "order": "t" }) } else { json!({}) };
        let kinds =
            [json!({}), json!({}), json!({ "family": "binomial" }), json!({ "weights": random.typed("{sum}") })];
        use_up(manyfit::fit(&data, formula, &by_group(with(order, random.pick(&kinds)))), &new)
    };
    try_all(400, |random| random.typed("{formula}"), read);
}

#[test]
fn no_hypothesis_panics() {
    let kinds =
        [json!({}), json!({ "cluster": ["firm"] })].map(|more| by_group(with(more, json!({ "covariances": true }))));
    let models = kinds.map(|options| manyfit::fit(sample(0), "y ~ x * s + flag + poly(z, 2)", &options).unwrap());
    let read = |hypothesis: &str, random: &mut Random| {
        random.pick(&models).reporting(&options(json!({ "hypothesis": [hypothesis] })))?.table(Table::Tests).map(drop)
    };
    try_all(1000, |random| random.typed("{hypothesis}"), read);
}

#[test]
fn no_length_of_a_window_panics() {
    let data = sample(0);
    let read = |text: &str, random: &mut Random| {
        let [window, half_life] = [json!({ "window": text }), json!({ "window": "expanding", "half_life": text })];
        let given = with(random.pick(&[window, half_life]), json!({ "by": ["g"], "order": "t" }));
        let given = serde_json::from_value(given).map_err(|why| Error::Input(why.to_string()))?;
        use_up(manyfit::fit(&data, "y ~ x", &given), &data)
    };
    try_all(100, |random| random.typed("{span}"), read);
}

#[test]
fn no_label_of_a_time_panics() {
    let draw = |random: &mut Random| {
        let kind = random.pick(&["{period}", "{time}", "{year}Q{part}", "{year}-W{part}", "{year}-{part}", "{number}"]);
        (0..=random.below(3)).map(|_| random.typed(kind)).collect::<Vec<_>>().join("¦")
    };
    let read = |labels: &str, random: &mut Random| {
        let labels = words(labels.split('¦'));
        let data = table([("y", numbers(random.normals(labels.len()))), ("t", labels)]);
        let (formula, given) = random.pick(&[
            ("y ~ lag(y)", json!({ "order": "t" })),
            ("y ~ lag(y, '1w')", json!({ "order": "t", "dates": "dmy" })),
            ("y ~ 1", json!({ "order": "t", "window": "9d", "half_life": "1h" })),
            ("y ~ 1", json!({ "order": "t", "window": "2" })),
            ("y ~ 1", json!({ "by": ["t"], "lags": 1 })),
        ]);
        use_up(manyfit::fit(&data, formula, &options(given)), &data)
    };
    try_all(500, draw, read);
}

#[test]
fn no_cell_panics() {
    let cells = ["{digits}", "{number}", "-{part}.{digits}", "{part},{digits}", "1 234,5", "{time}", "NA", "true", ""];
    let draw = |random: &mut Random| {
        let header = random.pick(&["g,x,y", "g;x;y", "\u{feff}g\tx\ty", "title\ng, x, y"]);
        let (mark, end) = (header.chars().rfind(|c| ",;\t".contains(*c)).unwrap(), random.pick(&["\n", "\r\n", "\r"]));
        let row = |_| format!("{end}{}", [(); 3].map(|()| random.pick(&cells)).join(&mark.to_string()));
        let body: String = (0..3).map(row).collect();
        header.to_owned() + &random.typed(&body)
    };
    let read = |text: &str, _: &mut Random| {
        let folder = folder(&[("data.csv", text.as_bytes())]);
        manyfit::fit(folder.path().join("data.csv").as_path(), "y ~ x", &Options::by(["g"]))?
            .table(Table::Rows)
            .map(drop)
    };
    try_all(500, draw, read);
}

#[test]
fn what_is_too_deep_or_too_large_is_refused() {
    let nested = |open: &str, inner: &str, close: &str, depth| open.repeat(depth) + inner + &close.repeat(depth);
    // No bracket is deep, and no sum is long, but each sum starts with all the earlier ones.
    let sums = nested("(", "x", &format!("{})", "+x".repeat(90)), 90);
    let six = "(x + z + w + y2 + firm + flag)";
    let formulas = [
        (nested("(", "x", ")", 100_000), "nests"),
        (nested("log(", "x", ")", 100_000), "nests"),
        (nested("C(", "x", ")", 100_000), "nests"),
        (format!("I({}x)", "-".repeat(100_000)), "nests"),
        (format!("I(x{})", "^x".repeat(100_000)), "nests"),
        (format!("I{sums}"), "nests"),
        (format!("({six} + abs(x) + abs(z) + abs(w) + s + t)^11"), "terms"),
        (nested("(", six, "^1024)", 90), "products"),
        ("poly(x, 30):poly(z, 30):ns(w, df=1000):ns(y2, df=1000)".to_owned(), "terms"),
    ];
    for (terms, cause) in formulas {
        let why = refusal(manyfit::fit(sample(0), &format!("y ~ {terms}"), &Options::default()));
        assert!(why.contains(cause), "{why}");
    }
    let deep = options(json!({ "hypothesis": [nested("(", "x", ")", 100_000)] }));
    assert!(refusal(manyfit::fit(sample(0), "y ~ x", &deep)).contains("nests"));
    let [deep, plain] = [nested("abs(", "x", ")", 190), "abs(x)".to_owned()]
        .map(|term| floats(&fitted(&sample(0), &format!("y ~ {term}"), json!({}), Table::Coefficients), "estimate"));
    assert_eq!(deep, plain);
}

/// Saved models of every kind, with all their columns.
fn saved() -> Vec<Vec<u8>> {
    let bands = json!({ "interval": "confidence", "hypothesis": ["x", "x, z"] });
    let kinds = [
        ("y + y2 ~ x * s + z + I(2 * z)", with(json!({ "se": "hc1", "pool": true }), bands.clone())),
        ("y ~ x + z + poly(w, 2) + ns(t, df=2) + scale(y2):flag", with(json!({ "moderate": true }), bands.clone())),
        ("y ~ x + z + I(2 * x) | firm + s^flag", json!({ "cluster": ["firm"] })),
        ("y ~ z + lag(w, rows=1) | x ~ y2", with(json!({ "order": "t" }), bands.clone())),
        ("flag ~ x + z", with(json!({ "family": "binomial", "weights": "w" }), bands.clone())),
        ("firm ~ x + z", with(json!({ "family": "negative-binomial" }), bands.clone())),
        ("y ~ x + z + C(firm, ref=1)", with(json!({ "quantile": 0.3 }), bands)),
        ("y + y2 ~ x + s", json!({ "permutations": 9, "adjust": "bh" })),
        ("y ~ x + s", json!({ "lasso": 0.05 })),
    ];
    let save = |(formula, more)| {
        let mut bytes = Vec::new();
        manyfit::fit(sample(0), formula, &by_group(more)).and_then(|model| model.save_to(&mut bytes)).unwrap();
        bytes
    };
    kinds.map(save).into()
}

#[test]
fn no_damaged_model_panics() {
    // Without these marks they are read as files that have no checksums, so the damage reaches the decoder.
    let unchecked = |mut bytes: Vec<u8>| {
        for mark in [&b"MFSUMS01"[..], b"with-checksums"] {
            let at = bytes.windows(mark.len()).position(|own| own == mark).unwrap();
            bytes[at] = b'-';
        }
        bytes
    };
    let (files, new) = (Vec::from_iter(saved().into_iter().map(unchecked)), sample(1));
    let read = |_: &str, random: &mut Random| {
        let mut bytes = random.pick(&files);
        let at = random.below(bytes.len());
        match random.below(8) {
            0 => bytes.truncate(at),
            1 => _ = bytes.remove(at),
            2 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            _ => bytes[at] ^= 1 << random.below(8),
        }
        use_up(Model::from_bytes(bytes), &new)
    };
    try_all(200, |_| String::new(), read);
}

/// A model's file as its rows and its header.
fn opened(bytes: Vec<u8>) -> (RecordBatch, Value) {
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes)).unwrap();
    let header = reader.schema().metadata()["manyfit.model"].parse().unwrap();
    (reader.build().unwrap().next().unwrap().unwrap(), header)
}

/// A column with other values, lengths or types, where it has any to give.
fn altered(column: &ArrayRef, random: &mut Random) -> Option<ArrayRef> {
    let some = BooleanArray::from_iter((0..column.len()).map(|_| Some(random.chance(0.4))));
    let Some(list) = column.as_list_opt::<i32>().filter(|_| random.chance(0.9)) else {
        let number = random.pick(&[f64::NAN, f64::INFINITY, 0.0, -1.0, 1.0, 3.0, 1e-300, 1e300, 7e4, 1e11]);
        let status = random.pick(&["ok", "collinear", "saturated", "perfect_fit", "too_few_rows", "too_many_terms"]);
        let filler = if column.data_type().is_numeric() { numbers([number]) } else { words([status]) };
        let filler = arrow_array::Scalar::new(cast(&filler, column.data_type()).ok()?);
        return match random.below(5) {
            0 => arrow_select::nullif::nullif(column, &some).ok(),
            1 => cast(column, &random.pick(&[DataType::Utf8, DataType::Int8, DataType::Boolean])).ok(),
            _ => arrow_select::zip::zip(&some, &filler, column).ok(),
        };
    };
    let (mut values, mut lengths) = (list.values().clone(), Vec::from_iter(list.offsets().lengths()));
    match random.chance(0.6) {
        true => values = altered(&values, random)?,
        false => {
            let [from, to] = [(); 2].map(|()| random.below(lengths.len()));
            let moved = random.pick(&[1, lengths[from]]).min(lengths[from]);
            lengths[from] -= moved;
            lengths[to] += moved * random.below(2);
        }
    }
    let field = Field::new_list_field(values.data_type().clone(), true);
    Some(Arc::new(ListArray::new(field.into(), OffsetBuffer::from_lengths(lengths), values, None)))
}

#[test]
fn no_model_with_the_wrong_content_panics() {
    let (models, new) = (Vec::from_iter(saved().into_iter().map(opened)), sample(1));
    let values = json!([null, 0, 2, -1, 1e300, "x", [], ["s"], ["g", "s"], true, { "y": [] }, { "flag": ["a"] }]);
    let read = |formula: &str, random: &mut Random| {
        let ((mut fits, mut header), (_, other)) = (random.pick(&models), random.pick(&models));
        let entry = random.pick(&["formula", "columns", "options", "conventions", "kinds", "matrices"]);
        let option = random.pick(&["by", "cluster", "level", "lags", "prior", "outcomes", "moderate", "window", "id"]);
        let (change, value) = (random.below(16), random.pick(values.as_array().unwrap()));
        match change {
            0 => header["formula"] = formula.into(),
            1 => header[entry] = random.pick(&[other[entry].clone(), value]),
            2 => header["options"][option] = value,
            3 => header["options"] = with(header["options"].take(), other["options"].clone()),
            4 => fits = rows(&fits, (0..random.below(8)).map(|_| random.below(fits.num_rows())).collect::<Vec<_>>()),
            5 => _ = fits.remove_column(random.below(fits.num_columns())),
            _ => {}
        }
        let (mut columns, at) = (fits.columns().to_vec(), random.below(fits.num_columns()));
        match change {
            6 => columns[at] = random.pick(&columns),
            7.. => columns[at] = altered(&columns[at], random).unwrap_or(columns[at].clone()),
            _ => {}
        }
        let field = |(own, column): (&Arc<Field>, &ArrayRef)| {
            Field::clone(own).with_data_type(column.data_type().clone()).with_nullable(true)
        };
        let schema = Arc::new(Schema::new(Vec::from_iter(fits.schema_ref().fields().iter().zip(&columns).map(field))));
        let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), None).unwrap();
        writer.write(&RecordBatch::try_new(schema, columns).unwrap()).unwrap();
        for (key, value) in [("manyfit.format", json!(1)), ("manyfit.model", header)] {
            writer.append_key_value_metadata(KeyValue::new(key.to_owned(), value.to_string()));
        }
        use_up(Model::from_bytes(writer.into_inner().unwrap()), &new)
    };
    try_all(300, |random| random.typed("{formula}"), read);
}
