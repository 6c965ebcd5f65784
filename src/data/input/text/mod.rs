//! Delimited text, as people and spreadsheets save it. Chunks are parsed on all threads.

pub(crate) mod cells;
mod chunks;
mod column;
mod header;

use std::{collections::HashMap, io::Read};

use chunks::{Cutter, Records, records};
use column::{Builder, Fault, Spelling, Witness};

use super::{Need, Piece, Role, Sink};
use crate::{
    base::{
        error::{Error, Result, refuse},
        parallel::pipeline,
        text::quote,
    },
    data::input::Reading,
};

/// The most records and cells from which the spelling of numbers and dates is learnt.
const SAMPLE_RECORDS: usize = 10_000;
const SAMPLE_CELLS: usize = 100_000;

pub(super) struct Text {
    chunks: Cutter,
    pub names: Vec<String>,
    spelling: Spelling,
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
        let mut chunks = Cutter { reader: Some(Box::new(decoded)), pending, separator: b',', columns: 0 };
        let header = header::read(&mut chunks, wanted)?;
        let spelling = Spelling {
            decimal: reading.decimal.map(|mark| mark as usize),
            date_order: reading.dates.map(|order| order as usize),
            padded: header.padded,
            doubts_points: chunks.separator == b';',
        };
        Ok(Self { chunks, names: header.names, spelling })
    }

    pub fn scan(mut self, needs: &[Need], sink: Sink<'_>) -> Result<()> {
        let Some(first) = self.chunks.next().transpose()? else { return Ok(()) };
        let mut parser =
            Parser { names: &self.names, needs, separator: self.chunks.separator, spelling: self.spelling };
        parser.learn_spelling(&first)?;
        let mut kinds: Vec<Option<Witness>> = vec![None; needs.len()];
        pipeline(
            std::iter::once(Ok(first)).chain(self.chunks),
            |chunk| Ok(parser.parse(&chunk?)),
            |(witnesses, piece)| {
                for ((known, witness), need) in kinds.iter_mut().zip(witnesses).zip(needs) {
                    match (&known, witness) {
                        (Some(known), Some(witness)) if known.kind != witness.kind => {
                            return Err(parser.mixed(need, known, &witness));
                        }
                        (None, witness) => *known = witness,
                        _ => {}
                    }
                }
                sink(piece?)
            },
        )
    }
}

struct Parser<'a> {
    names: &'a [String],
    needs: &'a [Need],
    separator: u8,
    spelling: Spelling,
}

impl Parser<'_> {
    /// Settles the conventions that no option has, if the first cells allow only one.
    fn learn_spelling(&mut self, chunk: &Records) -> Result<()> {
        let (mut sample, mut seen) = (Vec::new(), 0);
        records(&chunk.bytes, self.separator, |_, record| {
            let values = self.needs.iter().filter(|need| need.role == Role::Value);
            let cells = values.filter_map(|need| record.get(need.column));
            sample.extend(cells.map(|cell| String::from_utf8_lossy(cell.trim_ascii()).into_owned()));
            seen += 1;
            Ok(seen < SAMPLE_RECORDS && sample.len() < SAMPLE_CELLS)
        })?;
        let Spelling { decimal, date_order, doubts_points, .. } = &mut self.spelling;
        if *doubts_points || sample.iter().any(|cell| cell.contains(',')) {
            *decimal = decimal.or_else(|| cells::settle(sample.iter().map(|cell| cells::number(cell))));
        }
        let dates = sample.iter().filter(|cell| fast_float2::parse::<f64, _>(cell).is_err());
        *date_order = date_order.or_else(|| cells::settle(dates.map(|cell| cells::instant(cell))));
        Ok(())
    }

    /// The chunk's columns and, even after an error, the cell that showed each one's kind.
    fn parse(&self, chunk: &Records) -> (Vec<Option<Witness>>, Result<Piece>) {
        let mut builders: Vec<Builder> =
            self.needs.iter().map(|need| Builder::new(need.role, self.spelling, chunk.lines + 1)).collect();
        let named = self.names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        let blank = |cells: &[&[u8]]| cells.iter().all(|cell| cell.trim_ascii().is_empty());
        let mut lines = HashMap::new();
        let mut located = |witness: Witness| Witness {
            at: *lines.entry(witness.at).or_insert_with(|| chunk.line_at(witness.at)),
            ..witness
        };
        let mut rows = 0;
        let parsed = records(&chunk.bytes, self.separator, |offset, cells| {
            if blank(cells) {
                return Ok(true);
            }
            if cells.len() < named || cells.get(self.names.len()..).is_some_and(|extra| !blank(extra)) {
                let hint = if cells.len() < named {
                    "is the file cut off, or is this a note?"
                } else {
                    "does a cell hold the separator without quotes?"
                };
                refuse!("line {} has {} of the header's {named} cells; {hint}", chunk.line_at(offset), cells.len());
            }
            for (builder, need) in builders.iter_mut().zip(self.needs) {
                match builder.push(cells.get(need.column).copied().unwrap_or_default(), offset) {
                    Ok(()) => {}
                    Err(Fault::Other(why)) => {
                        refuse!("line {}, column {}: {why}", chunk.line_at(offset), quote(&self.names[need.column]))
                    }
                    Err(Fault::Mixed(odd)) => {
                        let first = builder.witness.clone().unwrap_or_else(|| odd.clone());
                        return Err(self.mixed(need, &located(first), &located(odd)));
                    }
                }
            }
            rows += 1;
            Ok(true)
        });
        let witnesses = builders.iter_mut().map(|builder| builder.witness.take().map(&mut located)).collect();
        (witnesses, parsed.map(|()| Piece { rows, columns: builders.into_iter().map(Builder::finish).collect() }))
    }

    fn mixed(&self, need: &Need, first: &Witness, second: &Witness) -> Error {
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

/// A column of one cell, such as a partition folder's value.
pub(super) fn single_cell(cell: &str, role: Role) -> Result<arrow_array::ArrayRef, String> {
    let mut builder = Builder::new(role, Spelling::default(), 1);
    match builder.push(cell.as_bytes(), 0) {
        Err(Fault::Other(why)) => Err(why),
        _ => Ok(builder.finish()),
    }
}
