//! Puts named columns together as a batch.

use std::{collections::HashSet, sync::Arc};

use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, cast::AsArray};
use arrow_buffer::{BooleanBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow_schema::{DataType, Field, Schema};

use crate::{base::error::Result, data::input::with_nans, results::output::KEY_MARK};

#[derive(Default)]
pub(crate) struct TableBuilder {
    /// Each with whether the user chose its name.
    fields: Vec<(Field, bool)>,
    columns: Vec<ArrayRef>,
}

impl TableBuilder {
    fn push(&mut self, name: &str, chosen: bool, column: ArrayRef) {
        self.fields.push((Field::new(name, column.data_type().clone(), true), chosen));
        self.columns.push(column);
    }

    pub fn column(&mut self, name: &str, column: ArrayRef) {
        self.push(name, false, column);
    }

    pub fn key(&mut self, name: &str, column: ArrayRef) {
        self.push(name, true, column);
        self.mark(KEY_MARK, name);
    }

    /// Gives the last column a piece of metadata.
    pub fn mark(&mut self, key: &str, value: &str) {
        if let Some((field, _)) = self.fields.last_mut() {
            field.metadata_mut().insert(key.to_owned(), value.to_owned());
        }
    }

    pub fn floats(&mut self, name: &str, values: Vec<f64>) {
        self.push(name, false, floats(values));
    }

    /// A column to be filled once all fits are known.
    pub fn blank(&mut self, name: &str, rows: usize) {
        self.push(name, false, Arc::new(Float64Array::new_null(rows)));
    }

    /// A column of estimates, named after their term.
    pub fn term(&mut self, name: &str, values: Vec<f64>) {
        self.push(name, true, floats(values));
    }

    pub fn counts(&mut self, name: &str, values: impl Iterator<Item = Option<usize>>) {
        let values: Vec<i64> = values.map(|count| count.map_or(-1, |count| count as i64)).collect();
        let known = nulls(values.len(), |row| values[row] >= 0);
        self.push(name, false, Arc::new(Int64Array::new(values.into(), known)));
    }

    /// The words that `indices` pick; a null for an index past the last.
    pub fn words(&mut self, name: &str, words: &[impl AsRef<str>], indices: impl Iterator<Item = usize>) {
        let (indices, word) = (indices.collect::<Vec<_>>(), |index: usize| words.get(index).map_or("", AsRef::as_ref));
        let (ends, mut bytes) =
            (OffsetBuffer::from_lengths(indices.iter().map(|&index| word(index).len())), Vec::new());
        if let [first, ..] = indices[..]
            && indices.iter().all(|&index| index == first)
        {
            bytes = word(first).as_bytes().repeat(indices.len());
        } else {
            bytes.reserve(ends[indices.len()] as usize);
            // Most words are short, and a call to `memcpy` would take longer than their bytes.
            indices.iter().for_each(|&index| bytes.extend(word(index).bytes()));
        }
        let known = nulls(indices.len(), |row| indices[row] < words.len());
        self.push(name, false, Arc::new(StringArray::new(ends, bytes.into(), known)));
    }

    /// A key or term whose name is taken gets underscores until it is not.
    pub fn finish(self) -> Result<RecordBatch> {
        let mut taken: HashSet<String> =
            self.fields.iter().filter(|(_, chosen)| !chosen).map(|(field, _)| field.name().clone()).collect();
        let unique = |(field, chosen): (Field, bool)| {
            let mut name = field.name().clone();
            while chosen && !taken.insert(name.clone()) {
                name.push('_');
            }
            field.with_name(name)
        };
        let fields: Vec<Field> = self.fields.into_iter().map(unique).collect();
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), self.columns)?)
    }
}

fn nulls(length: usize, known: impl Fn(usize) -> bool) -> Option<NullBuffer> {
    Some(NullBuffer::new(BooleanBuffer::collect_bool(length, known))).filter(|nulls| nulls.null_count() > 0)
}

/// NaN becomes null.
pub(crate) fn floats(values: Vec<f64>) -> ArrayRef {
    let known = nulls(values.len(), |row| !values[row].is_nan());
    Arc::new(Float64Array::new(values.into(), known))
}

fn place(batch: &RecordBatch, name: &str) -> Result<usize> {
    Ok(batch.schema_ref().index_of(name)?)
}

/// A column of a table that was made here, though it may since have been to Spark and back.
pub(crate) fn read(batch: &RecordBatch, name: &str, data_type: &DataType) -> Result<ArrayRef> {
    Ok(arrow_cast::cast(batch.column(place(batch, name)?), data_type)?)
}

/// The same as numbers, with NaN for null.
pub(crate) fn read_floats(batch: &RecordBatch, name: &str) -> Result<ScalarBuffer<f64>> {
    Ok(with_nans(read(batch, name, &DataType::Float64)?.as_primitive()))
}

pub(crate) fn read_words(batch: &RecordBatch, name: &str) -> Result<StringArray> {
    Ok(read(batch, name, &DataType::Utf8)?.as_string().clone())
}

/// Fills a column that was left [blank](TableBuilder::blank).
pub(crate) fn fill(batch: RecordBatch, name: &str, values: Vec<f64>) -> Result<RecordBatch> {
    let (place, (schema, mut columns, _)) = (place(&batch, name)?, batch.into_parts());
    columns[place] = floats(values);
    Ok(RecordBatch::try_new(schema, columns)?)
}
