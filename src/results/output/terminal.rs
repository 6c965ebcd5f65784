//! A table for people: aligned, rounded, and shortened when long.

use arrow_array::{Array, RecordBatch, cast::AsArray, types::Float64Type};
use arrow_schema::{DataType, SchemaRef};
use comfy_table::{CellAlignment, Table, presets};

use crate::{
    base::{
        error::Result,
        text::{printable, significant},
    },
    data::labels::display,
};

const HEAD_ROWS: usize = 30;
const TAIL_ROWS: usize = 10;
const HEAD_COLUMNS: usize = 16;
const TAIL_COLUMNS: usize = 4;
const MAX_CHARACTERS: usize = 48;

/// The first and last rows of a table.
pub(crate) struct Preview {
    schema: SchemaRef,
    rows: usize,
    shown: Vec<Vec<String>>,
}

impl Preview {
    pub fn new(schema: SchemaRef) -> Self {
        Self { schema, rows: 0, shown: Vec::new() }
    }

    /// The indices of the columns to show; `None` stands for those left out.
    fn columns(&self) -> Vec<Option<usize>> {
        let all = self.schema.fields().len();
        if all <= HEAD_COLUMNS + TAIL_COLUMNS + 4 {
            return (0..all).map(Some).collect();
        }
        (0..HEAD_COLUMNS).map(Some).chain([None]).chain((all - TAIL_COLUMNS..all).map(Some)).collect()
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let head = batch.num_rows().min(HEAD_ROWS.saturating_sub(self.rows));
        for row in (0..head).chain(head.max(batch.num_rows().saturating_sub(TAIL_ROWS))..batch.num_rows()) {
            let cell = |column: Option<usize>| {
                let Some(column) = column else { return Ok("…".to_owned()) };
                let cell = batch.column(column).slice(row, 1);
                let is_key = self.schema.field(column).metadata().contains_key(super::KEY_MARK);
                Ok(match cell.data_type() {
                    _ if cell.is_null(0) => String::new(),
                    DataType::Float64 if !is_key => significant(cell.as_primitive::<Float64Type>().value(0), 6),
                    _ => printable(display(&cell)?.value(0), MAX_CHARACTERS),
                })
            };
            self.shown.push(self.columns().into_iter().map(cell).collect::<Result<_>>()?);
        }
        self.rows += batch.num_rows();
        if self.shown.len() > HEAD_ROWS + TAIL_ROWS {
            self.shown.drain(HEAD_ROWS..self.shown.len() - TAIL_ROWS);
        }
        Ok(())
    }

    pub fn render(mut self) -> String {
        let columns = self.columns();
        let fields: Vec<_> = columns.iter().map(|column| column.map(|column| self.schema.field(column))).collect();
        let shortened = self.rows > self.shown.len();
        if shortened {
            self.shown.insert(HEAD_ROWS, vec!["…".to_owned(); columns.len()]);
        }
        let names =
            fields.iter().map(|field| field.map_or("…".to_owned(), |field| printable(field.name(), MAX_CHARACTERS)));
        let numeric = fields.iter().map(|field| field.is_some_and(|field| field.data_type().is_numeric()));
        let mut text = aligned(names.collect(), self.shown, numeric);
        if shortened || columns.contains(&None) {
            let all = self.schema.fields().len();
            text += &format!("{} rows and {all} columns; a file or another format has them all\n", self.rows);
        }
        text
    }
}

/// Rows under a header, with the columns that are `numeric` to the right.
pub(crate) fn aligned(header: Vec<String>, rows: Vec<Vec<String>>, numeric: impl IntoIterator<Item = bool>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (column, numeric) in table.column_iter_mut().zip(numeric) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if numeric { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt() + "\n"
}
