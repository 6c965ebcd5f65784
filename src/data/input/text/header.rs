//! Finds a text file's separator and header.

use std::collections::HashSet;

use super::{
    chunks::{Cutter, line_ends, records, scan},
    column::{not_utf8, unpad},
};
use crate::{
    base::error::{Result, refuse},
    data::formula::loose,
};

/// A space, which R writes by default, is tried only if no other makes sense of the file.
const SEPARATORS: [u8; 5] = *b",;\t| ";

/// Records that may stand above the header.
const MOST_TITLES: usize = 100;

pub(super) struct Header {
    pub names: Vec<String>,
    pub padded: bool,
}

/// Takes everything up to and with the header off `chunks`, and sets their separator.
///
/// The header is the early record that, under some separator, holds the most of the `wanted`
/// names; then the one with the most cells. That passes over titles, however they are padded.
pub(super) fn read(chunks: &mut Cutter, wanted: &[&str]) -> Result<Header> {
    let wanted: HashSet<String> = wanted.iter().map(|name| loose(name)).collect();
    chunks.read_more()?;
    // A header of thousands of names may be longer than a chunk.
    while line_ends(&chunks.pending.bytes) < 3 && chunks.read_more()? {}
    let bytes = &chunks.pending.bytes;
    if bytes.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).any(|&byte| byte == 0) {
        refuse!("it is not CSV, Parquet or Arrow; if it is text in UTF-16, use --encoding utf-16");
    }

    let mut best: Option<((usize, usize, bool), u8, usize)> = None;
    for separator in SEPARATORS {
        if separator == b' ' && best.is_some_and(|((found, words, _), ..)| found > 0 || words > 1) {
            break;
        }
        let mut seen = 0;
        // A look at the first 64 KiB is enough unless the lines are long.
        let head = &bytes[..bytes.len().min(64 << 10)];
        records(if line_ends(head) > MOST_TITLES { head } else { bytes }, separator, |offset, cells| {
            let names = cells.iter().map(|cell| loose(unpad(&String::from_utf8_lossy(cell), true)));
            let names: Vec<String> = names.filter(|name| !name.is_empty()).collect();
            let found = names.iter().filter(|name| wanted.contains(*name)).collect::<HashSet<_>>().len();
            // Numbers are no names: decimal commas must not outvote the header.
            let words = names.iter().filter(|name| name.starts_with(char::is_alphabetic)).count();
            let score = (found, words, !names.is_empty());
            if best.is_none_or(|(best, ..)| score > best) {
                best = Some((score, separator, offset));
            }
            seen += 1;
            Ok(seen <= MOST_TITLES)
        })?;
    }
    let Some(((.., true), separator, start)) = best else { refuse!("it is empty") };

    let (mut cells, mut end) = (None::<Vec<Vec<u8>>>, None);
    records(&bytes[start..], separator, |offset, record| {
        end = cells.is_some().then_some(start + offset);
        cells.get_or_insert_with(|| record.iter().map(|cell| cell.to_vec()).collect());
        Ok(end.is_none())
    })?;
    let mut end = end.unwrap_or_else(|| if chunks.reader.is_some() { scan(bytes, separator).0 } else { bytes.len() });
    // The parser stops between the two halves of a CRLF.
    end += usize::from(bytes.get(end) == Some(&b'\n'));

    let (mut names, mut padded) = (Vec::new(), false);
    for cell in cells.unwrap_or_default() {
        let Ok(name) = std::str::from_utf8(&cell) else {
            refuse!("line {}: {}", chunks.pending.line_at(start), not_utf8(&cell))
        };
        padded |= name.trim() != name;
        names.push(
            if name.trim_start().starts_with('"') && name.starts_with(' ') { unpad(name, true) } else { name }
                .to_owned(),
        );
    }
    if has_row_names(&bytes[end..scan(bytes, separator).0.max(end)], separator, names.len())? {
        names.insert(0, String::new());
    }
    chunks.pending.line += line_ends(&bytes[..end]);
    chunks.pending.bytes.drain(..end);
    (chunks.separator, chunks.columns) = (separator, names.len());
    Ok(Header { names, padded })
}

/// Whether the first rows each start with a name of their own that the header has no cell for, as R's
/// `write.table` leaves them.
fn has_row_names(rows: &[u8], separator: u8, header_cells: usize) -> Result<bool> {
    let (mut names, mut alike, mut last_filled) = (HashSet::new(), true, false);
    records(rows, separator, |offset, cells| {
        // Between commas, a bare number may be the first half of a number with a decimal comma.
        let quoted = rows[offset..].trim_ascii_start().starts_with(b"\"");
        let may_be_name = separator != b',' || quoted || fast_float2::parse::<f64, _>(cells[0]).is_err();
        alike &= cells.len() == header_cells + 1 && may_be_name && names.insert(cells[0].to_vec());
        last_filled |= !cells[cells.len() - 1].trim_ascii().is_empty();
        Ok(alike && names.len() < MOST_TITLES)
    })?;
    Ok(alike && last_filled && names.len() > 1)
}
