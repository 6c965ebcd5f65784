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

const SEPARATORS: [u8; 4] = *b",;\t|";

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
    chunks.pending.line += line_ends(&bytes[..end]);
    chunks.pending.bytes.drain(..end);
    (chunks.separator, chunks.columns) = (separator, names.len());
    Ok(Header { names, padded })
}
