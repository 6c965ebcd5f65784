//! Lines that start with `#` or `!`, above and below a table, and the lines above a GCT file's header.

use std::collections::HashSet;

use memchr::{memchr_iter, memchr2, memrchr2};

use super::{
    cells,
    chunks::{Chunker, line_ends, records, scan},
};
use crate::{base::error::Result, data::formula::loose};

/// A line's `#` or `!`, if it starts with one. A spreadsheet may have put a quote before it.
pub(super) fn marker(line: &[u8]) -> Option<u8> {
    line.strip_prefix(b"\"").unwrap_or(line).first().copied().filter(|byte| b"#!".contains(byte))
}

/// The lines that are not blank and have their line end, each after its offset.
fn whole_lines(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    let lines = std::iter::from_fn(move || {
        let start = next;
        next += memchr2(b'\n', b'\r', &bytes[start..])? + 1;
        Some((start, &bytes[start..next - 1]))
    });
    lines.filter(|(_, line)| !line.iter().all(|byte| b",;\t ".contains(byte)))
}

fn split(line: &[u8]) -> impl Iterator<Item = String> {
    line.split(|byte| b",;\t|".contains(byte)).map(|cell| loose(String::from_utf8_lossy(cell).trim_matches('"')))
}

/// Takes the comments off the start of a file, however many there are. The last one stays, since it may be the header,
/// as in a BED file.
pub(super) fn skip_leading(chunks: &mut Chunker, wanted: &HashSet<String>) -> Result<()> {
    // Under a header such as `#tag,x,y`, rows may start with `#` too.
    if let [(_, first), (_, second)] = whole_lines(&chunks.pending.bytes).take(2).collect::<Vec<_>>()[..]
        && !chunks.is_matrix
        && split(first).any(|cell| wanted.contains(&cell))
        && split(first).count() == split(second).count()
    {
        return Ok(());
    }
    loop {
        let comments = whole_lines(&chunks.pending.bytes).take_while(|(_, line)| marker(line).is_some());
        let Some((start, last)) = comments.last() else { return Ok(()) };
        let opens_quote = last[0] != b'"' && memchr_iter(b'"', last).count() % 2 == 1;
        let length = last.len();
        chunks.skip(start);
        if whole_lines(&chunks.pending.bytes).nth(3).is_some() || !chunks.read_more()? {
            chunks.skip(if opens_quote { length } else { 0 });
            return Ok(());
        }
    }
}

/// If a file is in the format GCT 1.2 or 1.3, takes off its version and dimensions, and returns the number of rows
/// below the header that annotate the samples.
pub(super) fn skip_gct_preamble(chunks: &mut Chunker) -> Option<usize> {
    let lines: Vec<_> = whole_lines(&chunks.pending.bytes).take(3).collect();
    let [(_, version), (_, dimensions), (header, _)] = lines[..] else { return None };
    let version = split(version).next().filter(|version| ["#1.2", "#1.3"].contains(&version.as_str()))?;
    let dimensions = std::str::from_utf8(dimensions).ok()?.split([',', ';', '\t', ' ', '"']);
    let counts: Option<Vec<usize>> = dimensions.filter(|cell| !cell.is_empty()).map(|cell| cell.parse().ok()).collect();
    let annotations = match (version.as_str(), &counts?[..]) {
        (_, [_, _]) => 0,
        ("#1.3", [_, _, _, rows]) => *rows,
        _ => return None,
    };
    chunks.skip(header);
    Some(annotations)
}

/// The length of `bytes` without the comments at their end, in a table of so many `columns`.
///
/// A line that fills the columns is a row, whose first cell happens to be such as `#N/A`, unless it is spaced like
/// the sentence `# made in May, 2024`. A matrix's row must also hold a number.
pub(super) fn without_trailing(bytes: &[u8], separator: u8, columns: usize, is_matrix: bool) -> Result<usize> {
    let is_value = |cell: &&[u8]| if is_matrix { cells::is_number(cell) } else { !cell.trim_ascii().is_empty() };
    let is_filler = |byte: &u8| byte.is_ascii_whitespace() || *byte == separator;
    let mut end = bytes.len();
    while let Some(last) = bytes[..end].iter().rposition(|byte| !is_filler(byte)) {
        let start = memrchr2(b'\n', b'\r', &bytes[..last]).map_or(0, |at| at + 1);
        let mut is_row = marker(&bytes[start..end]).is_none() || columns == 1;
        if !is_row {
            records(&bytes[start..end], separator, |_, cells| {
                let is_prose = match separator {
                    b' ' => cells[0].len() == 1,
                    _ => cells[0].get(1) == Some(&b' ') && cells.get(1).is_some_and(|cell| cell.starts_with(b" ")),
                };
                is_row = !is_prose && cells.len() >= columns && cells[1..].iter().any(is_value);
                Ok(false)
            })?;
        }
        if is_row {
            break;
        }
        end = start;
    }
    // Those lines may be the end of a quoted cell.
    Ok(if end < bytes.len() && scan(&bytes[..end], separator).1.is_none() { end } else { bytes.len() })
}

impl Chunker {
    /// Drops the first so many of the pending bytes.
    pub fn skip(&mut self, length: usize) {
        self.pending.line += line_ends(&self.pending.bytes[..length]);
        self.pending.bytes.drain(..length);
    }
}
