//! One file or stream, in the format that its first bytes show.

use std::{
    fs,
    io::{Cursor, Read},
    path::Path,
    sync::Arc,
};

use arrow_schema::Schema;

use super::{
    ColumnKind, Findings, Need, PieceSink,
    columnar::{Copied, Ipc, Parquet, Seekable},
    hints::{Hint, hints},
    text::Text,
};
use crate::{
    base::error::{Error, Result, refuse},
    data::{input::Reading, store::Store},
};

pub(super) enum File {
    Text(Text),
    Parquet(Parquet),
    Ipc(Ipc),
}

fn unreadable(error: std::io::Error) -> Error {
    Error::Input(format!("cannot read it: {error}"))
}

impl File {
    /// `wanted` are names that a text file's header is likely to hold. `-` is standard input.
    pub fn open(path: &Path, wanted: &[&str], reading: &Reading) -> Result<Self> {
        if path == Path::new("-") {
            return Self::from_stream(Box::new(std::io::stdin()), None, true, wanted, reading);
        }
        let reader = Box::new(fs::File::open(path).map_err(unreadable)?);
        Self::from_stream(reader, Some(path).filter(|path| path.is_file()), true, wanted, reading)
    }

    /// `path` is where the same bytes can be read again, if anywhere.
    fn from_stream(
        mut reader: Box<dyn Read + Send>,
        path: Option<&Path>,
        may_unpack: bool,
        wanted: &[&str],
        reading: &Reading,
    ) -> Result<Self> {
        let mut magic = Vec::new();
        reader.by_ref().take(8).read_to_end(&mut magic).map_err(unreadable)?;
        let mut reader = Cursor::new(magic.clone()).chain(reader);
        let limit = reading.limit();
        let mut seekable = || match path {
            Some(path) => Ok(Seekable::File(path.to_owned())),
            None => {
                let store = Arc::new(Store::new(limit.get() / 16));
                store
                    .append_all(&mut reader, unreadable)
                    .map(|all| Seekable::Stored(Copied { store, bytes: all.bytes }))
            }
        };
        let unpacked = |reader| Self::from_stream(reader, None, false, wanted, reading);
        match magic[..] {
            // A header may begin with PAR1, but goes on with printable text.
            [b'P', b'A', b'R', b'1', ref rest @ ..]
                if rest.first().is_none_or(|&byte| byte < b' ' && !byte.is_ascii_whitespace()) =>
            {
                Parquet::open(seekable()?, limit).map(Self::Parquet)
            }
            [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0] => Ipc::file(seekable()?, limit).map(Self::Ipc),
            [0xff, 0xff, 0xff, 0xff, ..] => Ipc::stream(reader, limit).map(Self::Ipc),
            [0x1f, 0x8b, ..] if may_unpack => unpacked(Box::new(flate2::read::MultiGzDecoder::new(reader))),
            [0x28, 0xb5, 0x2f, 0xfd, ..] if may_unpack => {
                unpacked(Box::new(zstd::Decoder::new(reader).map_err(unreadable)?))
            }
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                refuse!("it is a workbook or a zip archive; save or unpack the table as CSV")
            }
            _ => Text::open(Box::new(reader), wanted, reading).map(Self::Text),
        }
    }

    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Text(text) => text.names.clone(),
            Self::Parquet(parquet) => names(parquet.schema()),
            Self::Ipc(ipc) => names(&ipc.schema),
        }
    }

    pub fn hints(&self) -> Vec<Hint> {
        match self {
            Self::Text(text) => vec![Hint::of(ColumnKind::Untyped); text.names.len()],
            Self::Ipc(ipc) => hints(&ipc.schema),
            Self::Parquet(parquet) => {
                let mut hints = hints(parquet.schema());
                for (column, hint) in hints.iter_mut().enumerate() {
                    if hint.kind.is_declared() && !hint.carries_its_order() && !parquet.keeps_dictionary(column) {
                        hint.kind = ColumnKind::Typed;
                    }
                }
                hints
            }
        }
    }

    /// A `low_memory` scan holds less in memory, and uses fewer threads.
    pub fn scan(self, needs: &[Need], low_memory: bool, findings: &mut Findings, sink: PieceSink<'_>) -> Result<()> {
        match self {
            Self::Text(text) => text.scan(needs, findings, sink),
            Self::Parquet(parquet) => parquet.scan(needs, low_memory, sink),
            Self::Ipc(ipc) => ipc.scan(needs, sink),
        }
    }
}

pub(super) fn names(schema: &Schema) -> Vec<String> {
    schema.fields().iter().map(|field| field.name().clone()).collect()
}
