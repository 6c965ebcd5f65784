//! Seeded data, tables, and the binary.

use std::{
    path::Path,
    process::{Command, Output},
    sync::{Arc, LazyLock},
};

use arrow_array::{ArrayRef, Float64Array, RecordBatch, StringArray, cast::AsArray, types::Float64Type};
use arrow_schema::DataType;
use manyfit::{Device, Options, Solver, Table};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;

/// Opened once, since that takes longer than most tests.
pub static GPU: LazyLock<Solver> = LazyLock::new(|| Solver::new(Device::GpuPortable));

/// The number of seeded problems to try.
pub fn problems(default: u64) -> u64 {
    std::env::var("MANYFIT_SWEEP").map_or(default, |count| count.parse().unwrap())
}

pub struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn normal(&mut self) -> f64 {
        self.0.sample(StandardNormal)
    }

    pub fn normals(&mut self, count: usize) -> Vec<f64> {
        (0..count).map(|_| self.normal()).collect()
    }

    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        self.0.random_range(low..high)
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    /// Normal values, of which about a `share` are missing.
    pub fn gappy(&mut self, count: usize, share: f64) -> Vec<f64> {
        (0..count).map(|_| if self.chance(share) { f64::NAN } else { self.normal() }).collect()
    }

    pub fn weights(&mut self, count: usize) -> Vec<f64> {
        (0..count).map(|_| self.normal().exp()).collect()
    }

    pub fn codes(&mut self, count: usize, levels: usize) -> Vec<f64> {
        (0..count).map(|_| self.below(levels) as f64).collect()
    }

    pub fn shuffled(&mut self, table: &RecordBatch) -> RecordBatch {
        let mut order: Vec<usize> = (0..table.num_rows()).collect();
        rand::seq::SliceRandom::shuffle(&mut order[..], &mut self.0);
        rows(table, order)
    }
}

pub fn slices(columns: &[Vec<f64>]) -> Vec<&[f64]> {
    columns.iter().map(Vec::as_slice).collect()
}

pub fn numbers(values: impl IntoIterator<Item = f64>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(values))
}

pub fn words(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values.into_iter().collect::<Vec<_>>()))
}

pub fn table<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

pub fn rows(table: &RecordBatch, rows: impl IntoIterator<Item = usize>) -> RecordBatch {
    let indices = arrow_array::UInt64Array::from_iter_values(rows.into_iter().map(|row| row as u64));
    arrow_select::take::take_record_batch(table, &indices).unwrap()
}

/// The rows whose text in one column is wanted.
pub fn only(table: &RecordBatch, column: &str, is_wanted: impl Fn(&str) -> bool) -> RecordBatch {
    let values = texts(table, column);
    rows(table, (0..values.len()).filter(|&row| is_wanted(&values[row])))
}

/// A column as floats, with NaN for null.
pub fn floats(table: &RecordBatch, name: &str) -> Vec<f64> {
    let column = arrow_cast::cast(&table[name], &DataType::Float64).unwrap();
    column.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::NAN)).collect()
}

/// A column as text, with nothing for null.
pub fn texts(table: &RecordBatch, name: &str) -> Vec<String> {
    let column = arrow_cast::cast(&table[name], &DataType::Utf8).unwrap();
    column.as_string::<i32>().iter().map(|value| value.unwrap_or_default().to_owned()).collect()
}

/// Options as a JSON object gives them.
pub fn options(json: serde_json::Value) -> Options {
    serde_json::from_value(json).unwrap()
}

/// One JSON object with the entries of another.
pub fn with(mut json: serde_json::Value, more: serde_json::Value) -> serde_json::Value {
    json.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json
}

/// The message with which bad input was refused.
#[track_caller]
pub fn refusal<T: std::fmt::Debug>(outcome: manyfit::Result<T>) -> String {
    match outcome {
        Err(manyfit::Error::Input(why)) => why,
        other => panic!("{other:?}"),
    }
}

pub fn fitted(data: &RecordBatch, formula: &str, json: serde_json::Value, table: Table) -> RecordBatch {
    manyfit::fit(data, formula, &options(json)).unwrap().table(table).unwrap()
}

pub fn fit_on(solver: &Solver, data: &RecordBatch, formula: &str, json: &serde_json::Value) -> manyfit::Model {
    solver.fit_table(data, formula, &options(json.clone())).unwrap()
}

/// To 9 digits, however small the values are. A wanted zero has no digits, and stands for anything under
/// 1e-11. NaN equals only NaN.
#[track_caller]
pub fn assert_close(got: &[f64], wanted: &[f64]) {
    assert_digits(got, wanted, |wanted| if wanted == 0.0 { 0.01 } else { wanted.abs() }, "");
}

/// To 9 digits of the size that `scale` gives each wanted value.
#[track_caller]
fn assert_digits(got: &[f64], wanted: &[f64], scale: impl Fn(f64) -> f64, name: &str) {
    assert_eq!(got.len(), wanted.len());
    for (at, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
        let same = got == wanted || (got.is_nan() && wanted.is_nan());
        let near = wanted.is_finite() && (got - wanted).abs() <= 1e-9 * scale(wanted);
        assert!(same || near, "{name}[{at}]: {got:e} is not {wanted:e}");
    }
}

#[test]
fn tiny_values_must_agree_too() {
    assert_close(&[1e-30, 1e-16], &[1.0000000001e-30, 0.0]);
    for (got, wanted) in [(1e-30, 2e-30), (0.0, 1e-300), (1e-10, 0.0), (1.0, f64::INFINITY), (f64::NAN, 0.0)] {
        assert!(std::panic::catch_unwind(|| assert_close(&[got], &[wanted])).is_err(), "{got} passed for {wanted}");
    }
}

/// The same rows in the same order, in every column of `wanted` that does not say how they were found.
#[track_caller]
pub fn assert_same_table(got: &RecordBatch, wanted: &RecordBatch) {
    for field in wanted.schema_ref().fields().iter().filter(|field| field.name() != "route") {
        match field.data_type() {
            DataType::Float64 => {
                // A figure that is near zero by chance is a difference of those of its column's size.
                let (name, values) = (field.name(), floats(wanted, field.name()));
                let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
                let least = if name.ends_with("p_value") { 0.0 } else { 0.01 * largest.min(1.0) };
                assert_digits(&floats(got, name), &values, |wanted| wanted.abs().max(least), name);
            }
            _ => assert_eq!(texts(got, field.name()), texts(wanted, field.name()), "in {}", field.name()),
        }
    }
}

/// The binary, to be run in `folder`.
pub fn manyfit(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_manyfit"));
    command.current_dir(folder).args(arguments);
    command
}

pub fn folder(files: &[(&str, &[u8])]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
    }
    folder
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The command must end with `code`, print no results, and mention each of `words`.
#[track_caller]
pub fn fails(command: &mut Command, code: i32, words: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(
        status.code() == Some(code) && stdout.is_empty() && !message.contains("panicked"),
        "{command:?}: {status}, {message}"
    );
    words.iter().for_each(|word| assert!(message.contains(word), "{command:?}: no {word:?} in {message}"));
}
