//! Delimited text, as people and spreadsheets save it. Chunks are parsed on all threads.

pub(crate) mod cells;
mod chunks;
mod column;
mod comments;
mod header;
mod totals;

use std::{collections::HashMap, io::Read};

use cells::ShortYears;
use chunks::{Chunker, Records, records};
use column::{Builder, ExampleCell, Fault, Spelling};
use totals::TotalsRow;

use super::{Conventions, DateOrder, Decimal, Findings, Marks, Need, Piece, PieceSink, Role};
use crate::{
    base::{
        error::{Error, Result, refuse},
        parallel::narrow_pipeline,
        text::quote,
    },
    data::input::Reading,
};

/// The most records and cells from which the spelling of numbers and dates is learnt.
const SAMPLE_RECORDS: usize = 10_000;
const SAMPLE_CELLS: usize = 100_000;

pub(super) struct Text {
    chunks: Chunker,
    pub names: Vec<String>,
    spelling: Spelling,
    marks: Marks,
}

impl Text {
    pub fn open(reader: Box<dyn Read + Send>, wanted: &[&str], reading: &Reading) -> Result<Self> {
        let encoding = reading.encoding.as_deref().map(|label| {
            encoding_rs::Encoding::for_label(label.as_bytes()).ok_or_else(|| {
                Error::Input(format!("there is no encoding {}; try windows-1252 or utf-16", quote(label)))
            })
        });
        let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .encoding(encoding.transpose()?)
            .utf8_passthru(true)
            .strip_bom(true)
            .bom_override(true)
            .build(reader);
        let pending = Records { bytes: Vec::new(), line: 1, lines: 0 };
        let mut chunks = Chunker {
            reader: Some(Box::new(decoded)),
            pending,
            separator: b',',
            columns: 0,
            limit: reading.limit(),
            is_matrix: reading.is_matrix,
        };
        let header = header::read(&mut chunks, wanted)?;
        let spelling = Spelling {
            decimal: reading.conventions.decimal.map(|mark| mark as usize),
            date_order: reading.conventions.dates.map(|order| order as usize),
            padded: header.padded,
            point_may_group_digits: chunks.separator == b';',
        };
        Ok(Self { chunks, names: header.names, spelling, marks: reading.marks.clone() })
    }

    pub fn scan(mut self, needs: &[Need], findings: &mut Findings, sink: PieceSink<'_>) -> Result<()> {
        let Some(first) = self.chunks.next().transpose()? else { return Ok(()) };
        let mut parser = Parser {
            names: &self.names,
            needs,
            marks: &self.marks,
            separator: self.chunks.separator,
            spelling: self.spelling,
        };
        let conventions = parser.learn_spelling(&first)?;
        findings.learning.learn(conventions);
        let (mut learnt, mut held) = (vec![ColumnEvidence::default(); needs.len()], None::<TotalsRow>);
        let mut take = |learnt: &mut [ColumnEvidence], (columns, piece): (Vec<ColumnEvidence>, Result<Piece>)| {
            for ((known, new), need) in learnt.iter_mut().zip(columns).zip(needs) {
                parser.join(need, known, new, findings)?;
            }
            sink(piece?)
        };
        let parse = |chunk: Result<Records>| {
            let mut chunk = chunk?;
            let last = TotalsRow::split_off(&mut chunk, parser.separator);
            Ok((parser.parse(&chunk), last))
        };
        narrow_pipeline(
            self.chunks.at_once(),
            std::iter::once(Ok(first)).chain(self.chunks),
            parse,
            |(parsed, last)| {
                if last.is_some() || !matches!(parsed.1, Ok(Piece { rows: 0, .. })) {
                    // The row that was held back as possible totals was not the last, so it is data.
                    std::mem::replace(&mut held, last)
                        .map_or(Ok(()), |row| take(&mut learnt, parser.parse(&row.record)))?;
                }
                take(&mut learnt, parsed)
            },
        )?;
        let Some(last) = held else { return Ok(()) };
        let sums = needs.iter().zip(&learnt).map(|(need, learnt)| (need.column, learnt.sum));
        if !last.holds(sums, conventions.decimal.unwrap_or(Decimal::Point)) {
            return take(&mut learnt, parser.parse(&last.record));
        }
        let (line, name) = (last.record.line, quote(&last.name));
        findings.notes.push(format!("the row {name} is left out: on line {line}, it holds the sums of its columns"));
        Ok(())
    }
}

/// What was inferred about a column from some of its cells.
#[derive(Clone, Default)]
struct ColumnEvidence {
    /// The cell that showed its kind.
    example: Option<ExampleCell>,
    short_years: ShortYears,
    /// The sum and the count of its numbers, for recognising a row of totals.
    sum: (f64, usize),
}

struct Parser<'a> {
    names: &'a [String],
    needs: &'a [Need],
    marks: &'a Marks,
    separator: u8,
    spelling: Spelling,
}

impl Parser<'_> {
    /// Infers the decimal mark and the date order from the first cells, unless an option gives them.
    fn learn_spelling(&mut self, chunk: &Records) -> Result<Conventions> {
        let (mut sample, mut seen) = (Vec::new(), 0);
        records(&chunk.bytes, self.separator, |_, record| {
            let values =
                self.needs.iter().filter(|need| matches!(need.role, Role::Value | Role::Order | Role::Date(_)));
            let cells = values.filter_map(|need| record.get(need.column));
            let cells = cells.map(|cell| String::from_utf8_lossy(cell.trim_ascii()).into_owned());
            sample.extend(cells.filter(|cell| !self.marks.has(cell)));
            seen += 1;
            Ok(seen < SAMPLE_RECORDS && sample.len() < SAMPLE_CELLS)
        })?;
        let Spelling { decimal, date_order, point_may_group_digits, .. } = &mut self.spelling;
        let is_open = *point_may_group_digits || sample.iter().any(|cell| cell.contains(','));
        if is_open {
            *decimal = decimal.or_else(|| cells::infer_convention(sample.iter().map(|cell| cells::number(cell))));
        }
        let dates = sample.iter().filter(|cell| fast_float2::parse::<f64, _>(cell).is_err());
        *date_order = date_order.or_else(|| cells::infer_convention(dates.map(|cell| cells::instant(cell))));
        Ok(Conventions {
            decimal: decimal.map(|mark| Decimal::ALL[mark]).or((!is_open).then_some(Decimal::Point)),
            dates: date_order.map(|order| DateOrder::ALL[order]),
        })
    }

    /// Merges what a later chunk showed about a column, and fails if the column's kind differs from the earlier
    /// chunks'.
    fn join(
        &self,
        need: &Need,
        known: &mut ColumnEvidence,
        new: ColumnEvidence,
        findings: &mut Findings,
    ) -> Result<()> {
        match (&known.example, new.example) {
            (Some(first), Some(other)) if first.kind != other.kind => return Err(self.mixed(need, first, &other)),
            (None, example) => known.example = example,
            _ => {}
        }
        known.sum = (known.sum.0 + new.sum.0, known.sum.1 + new.sum.1);
        if new.short_years == ShortYears::default() {
            return Ok(());
        }
        let name = self.names[need.column].trim();
        let short_years = findings.short_years.entry(name.to_owned()).or_default();
        short_years.absorb(new.short_years);
        short_years.validate().map_err(|why| Error::Input(format!("column {}: {why}", quote(name))))
    }

    /// Parses a chunk. Returns what was inferred about each column, even after an error, and the rows.
    fn parse(&self, chunk: &Records) -> (Vec<ColumnEvidence>, Result<Piece>) {
        let mut builders: Vec<Builder<'_>> =
            self.needs.iter().map(|need| Builder::new(need.role, self.marks, self.spelling, chunk.lines + 1)).collect();
        let named = self.names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        let blank = |cells: &[&[u8]]| cells.iter().all(|cell| cell.trim_ascii().is_empty());
        let mut lines = HashMap::new();
        let mut located = |example: ExampleCell| ExampleCell {
            at: *lines.entry(example.at).or_insert_with(|| chunk.line_at(example.at)),
            ..example
        };
        let mut rows = 0;
        let parsed = records(&chunk.bytes, self.separator, |offset, cells| {
            if blank(cells) {
                return Ok(true);
            }
            if cells.len() < named || cells.get(self.names.len()..).is_some_and(|extra| !blank(extra)) {
                let (line, count) = (chunk.line_at(offset), cells.len());
                if count < named {
                    refuse!(
                        "line {line} has {count} of the header's {named} cells; is the file cut off, or is this a note?"
                    );
                }
                refuse!(
                    "line {line} has {count} cells, and the header {named}; does a cell hold the separator without quotes?"
                );
            }
            for (builder, need) in builders.iter_mut().zip(self.needs) {
                match builder.push(cells.get(need.column).copied().unwrap_or_default(), offset) {
                    Ok(()) => {}
                    Err(Fault::Other(why)) => {
                        refuse!("line {}, column {}: {}", chunk.line_at(offset), quote(&self.names[need.column]), why)
                    }
                    Err(Fault::Mixed(odd)) => {
                        let first = builder.example.clone().unwrap_or_else(|| odd.clone());
                        return Err(self.mixed(need, &located(first), &located(odd)));
                    }
                }
            }
            rows += 1;
            Ok(true)
        });
        let learnt = |builder: &mut Builder<'_>| ColumnEvidence {
            example: builder.example.take().map(&mut located),
            short_years: std::mem::take(&mut builder.short_years),
            sum: builder.sum(),
        };
        (
            builders.iter_mut().map(learnt).collect(),
            parsed.map(|()| Piece { rows, columns: builders.into_iter().map(Builder::finish).collect() }),
        )
    }

    fn mixed(&self, need: &Need, first: &ExampleCell, second: &ExampleCell) -> Error {
        let (usual, odd) = if first.kind == "text" { (second, first) } else { (first, second) };
        let name = self.names[need.column].trim();
        Error::Input(format!(
            "line {}, column {}: {} is {}, but {} on line {} is {}. Correct the cell, or write C({}) to take the column as categories",
            odd.at,
            quote(name),
            quote(&odd.cell),
            odd.kind,
            quote(&usual.cell),
            usual.at,
            usual.kind,
            crate::base::text::printable(name, 60),
        ))
    }
}
