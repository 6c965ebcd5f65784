//! Finds a text file's separator and header.

use std::collections::HashSet;

use super::{
    cells,
    chunks::{Chunker, line_ends, records, scan},
    column::{not_utf8, unpad},
    comments::{self, marker, without_trailing},
};
use crate::{
    base::{
        error::{Result, refuse},
        message::choice,
    },
    data::formula::loose,
};

/// A space, which R writes by default, is tried only if no other makes sense of the file.
const SEPARATORS: [u8; 5] = *b",;\t| ";

/// Records that may stand above the header, beside comments.
const MAX_TITLES: usize = 100;

pub(super) struct TextHeader {
    pub names: Vec<String>,
    pub padded: bool,
}

/// Takes everything up to and with the header off `chunks`, and sets their separator.
///
/// The header is the early record that, under some separator, holds the most of the `wanted`
/// names; then the one with the most words. That passes over titles, however they are padded.
pub(super) fn read(chunks: &mut Chunker, wanted: &[&str]) -> Result<TextHeader> {
    let wanted: HashSet<String> = wanted.iter().map(|name| loose(name)).collect();
    chunks.read_more()?;
    // A header of thousands of names may be longer than a chunk.
    while line_ends(&chunks.pending.bytes) < 3 && chunks.read_more()? {}
    if chunks.pending.bytes.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).any(|&byte| byte == 0) {
        refuse!("it is not CSV, Parquet or Arrow; if it is text in UTF-16, use {}", choice("encoding", "utf-16"));
    }
    let annotations = if chunks.is_matrix { comments::skip_gct_preamble(chunks) } else { None };
    if annotations.is_none() {
        comments::skip_leading(chunks, &wanted)?;
    }

    while line_ends(&chunks.pending.bytes) < 3 && chunks.read_more()? {}

    let mut best: Option<(Line, u8)> = None;
    for separator in SEPARATORS {
        if separator == b' ' && best.is_some_and(|(line, _)| line.found > 0 || line.words > 1) {
            break;
        }
        let most = if annotations.is_some() { 0 } else { MAX_TITLES };
        let lines = Line::first(&chunks.pending.bytes, separator, &wanted, most)?;
        if let Some(line) = likeliest_header(&lines, separator, chunks.is_matrix)
            && best.is_none_or(|(best, _)| line.score() > best.score())
        {
            best = Some((line, separator));
        }
    }
    let Some((Line { offset, filled: 1.., .. }, mut separator)) = best else { refuse!("it is empty") };
    let line = chunks.pending.line_at(offset);
    chunks.skip(offset);
    let cells = take_record(chunks, separator)?;
    for _ in 0..annotations.unwrap_or(0) {
        if take_record(chunks, separator)?.is_empty() {
            break;
        }
    }

    let (mut names, mut padded) = (Vec::new(), false);
    for cell in cells {
        let Ok(name) = std::str::from_utf8(&cell) else { refuse!("line {line}: {}", not_utf8(&cell)) };
        padded |= name.trim() != name;
        names.push(
            if name.trim_start().starts_with('"') && name.starts_with(' ') { unpad(name, true) } else { name }
                .to_owned(),
        );
    }
    // The rows below a long header may not have been read yet.
    while line_ends(&chunks.pending.bytes) < 4 && chunks.read_more()? {}
    // A header of one name does not show the separator.
    for candidate in if names.len() == 1 { SEPARATORS.to_vec() } else { vec![separator] } {
        if has_row_names(chunks, candidate, names.len())? {
            names.insert(0, String::new());
            separator = candidate;
            break;
        }
    }
    (chunks.separator, chunks.columns) = (separator, names.len());
    Ok(TextHeader { names, padded })
}

/// Takes the next record off `chunks`. It has no cells if the file has ended.
fn take_record(chunks: &mut Chunker, separator: u8) -> Result<Vec<Vec<u8>>> {
    loop {
        let (bytes, mut cells, mut end) = (&chunks.pending.bytes, None::<Vec<Vec<u8>>>, None);
        records(bytes, separator, |offset, record| {
            end = cells.is_some().then_some(offset);
            cells.get_or_insert_with(|| record.iter().map(|cell| cell.to_vec()).collect());
            Ok(end.is_none())
        })?;
        if let Some(end) = end.or(chunks.reader.is_none().then_some(bytes.len())) {
            // The parser stops between the two halves of a CRLF.
            chunks.skip(end + usize::from(bytes.get(end) == Some(&b'\n')));
            return Ok(cells.unwrap_or_default());
        }
        chunks.read_more()?;
    }
}

/// The properties of one of the first records, when it is split at one separator.
#[derive(Clone, Copy)]
struct Line {
    offset: usize,
    /// How many of the wanted names it holds.
    found: usize,
    /// Its cells that start with a letter. Numbers are no names: decimal commas must not outvote the header.
    words: usize,
    cells: usize,
    /// Its cells that are not blank.
    filled: usize,
    /// Its cells up to the last that is not blank.
    width: usize,
    has_number: bool,
    is_quoted: bool,
    /// The `#` or `!` that it starts with.
    marker: Option<u8>,
    /// Whether it has a marker, and does not start like the header `#chr`.
    is_remark: bool,
}

impl Line {
    /// The first record and so many more, not counting comments.
    fn first(bytes: &[u8], separator: u8, wanted: &HashSet<String>, more: usize) -> Result<Vec<Self>> {
        let (mut lines, mut seen) = (Vec::new(), 0);
        records(bytes, separator, |offset, cells| {
            let names: Vec<String> =
                cells.iter().map(|cell| loose(unpad(&String::from_utf8_lossy(cell), true))).collect();
            let filled = || names.iter().filter(|name| !name.is_empty());
            let is_word = |name: &&String| name.strip_prefix('#').unwrap_or(name).starts_with(char::is_alphabetic);
            let marker = marker(cells[0]);
            lines.push(Self {
                offset,
                found: filled().filter(|name| wanted.contains(*name)).collect::<HashSet<_>>().len(),
                words: filled().filter(is_word).count(),
                cells: cells.len(),
                filled: filled().count(),
                width: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
                has_number: cells.iter().any(|cell| cells::is_number(cell)),
                is_quoted: bytes[offset..].trim_ascii_start().starts_with(b"\""),
                marker,
                is_remark: marker.is_some() && !is_word(&&names[0]),
            });
            seen += usize::from(marker.is_none() || more == 0);
            Ok(seen <= more)
        })?;
        Ok(lines)
    }

    fn score(&self) -> (usize, usize, bool) {
        (self.found, self.words, self.filled > 0)
    }

    /// Whether it spans the table that the lines `below` form, as a header does and a title does not.
    fn spans(&self, below: &[Self], separator: u8, is_matrix: bool) -> bool {
        let mut rows = below.iter().filter(|line| line.marker.is_none() && line.filled > 0).peekable();
        let Some(next) = rows.peek().copied() else { return false };
        let width = rows.map(|line| line.width).max().unwrap_or(0);
        // R leaves out the heading of the row names.
        let may_lack_one = match self.width {
            ..=1 => self.is_quoted && next.is_quoted && b" \t".contains(&separator),
            _ => is_matrix || self.is_quoted && next.is_quoted || separator == b'\t',
        };
        let is_wide_enough = match self.marker {
            None => self.width + usize::from(may_lack_one) >= width && self.cells <= next.cells + 1,
            Some(marker) => marker == b'#' && self.width >= width && self.cells == next.cells,
        };
        is_wide_enough && self.filled > 0 && 2 * self.filled >= self.width
    }
}

/// The likeliest header. Once a line spans the table, those below it are taken as rows unless they hold more of the
/// wanted names; and in a matrix, one that has a number is a row in any case.
fn likeliest_header(lines: &[Line], separator: u8, is_matrix: bool) -> Option<Line> {
    let (mut best, mut has_begun) = (None::<Line>, false);
    for (at, line) in lines.iter().enumerate().filter(|(_, line)| !(is_matrix && line.marker == Some(b'!'))) {
        let is_first_to_span = !has_begun && line.spans(&lines[at + 1..], separator, is_matrix);
        let holds_values = has_begun && line.has_number;
        let is_better = |best: Line| match () {
            _ if is_matrix && holds_values => false,
            _ if line.found != best.found => line.found > best.found,
            // A comment may list the same names as the header below it.
            _ if best.marker.is_some() && line.marker.is_none() && line.found > 0 => !holds_values,
            _ if best.is_remark && line.marker.is_none() => line.filled > 0,
            _ if line.is_remark => false,
            _ => !has_begun && (line.score() > best.score() || is_matrix && is_first_to_span && line.found == 0),
        };
        if best.is_none_or(is_better) {
            best = Some(*line);
        }
        has_begun |= is_first_to_span;
    }
    best
}

/// Whether the first rows each start with a name of their own that the header has no cell for, as R's
/// `write.table` leaves them.
fn has_row_names(chunks: &Chunker, separator: u8, header_cells: usize) -> Result<bool> {
    let bytes = &chunks.pending.bytes;
    let rows = &bytes[..if chunks.reader.is_some() { scan(bytes, separator).0 } else { bytes.len() }];
    let rows = &rows[..without_trailing(rows, separator, header_cells + 1, chunks.is_matrix)?];
    let (mut names, mut count, mut alike, mut last_filled) = (HashSet::new(), 0, true, false);
    records(rows, separator, |offset, cells| {
        count += 1;
        let quoted = rows[offset..].trim_ascii_start().starts_with(b"\"");
        let may_be_name = match separator {
            // A bare number may be the first half of a number with a decimal comma.
            b',' => quoted || fast_float2::parse::<f64, _>(cells[0]).is_err(),
            // A space may be part of the only cell.
            b' ' if header_cells == 1 => {
                quoted || cells[0] == count.to_string().as_bytes() && !cells::is_number(&cells.join(&b' '))
            }
            _ => true,
        };
        // Unlike a data frame's, the row names of a matrix may repeat.
        let is_new = names.insert(cells[0].to_vec()) || chunks.is_matrix;
        alike &= cells.len() == header_cells + 1 && may_be_name && is_new;
        last_filled |= !cells[cells.len() - 1].trim_ascii().is_empty();
        Ok(alike && count < MAX_TITLES)
    })?;
    Ok(alike && last_filled && count > usize::from(!chunks.is_matrix))
}
