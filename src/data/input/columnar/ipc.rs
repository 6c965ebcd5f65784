//! Arrow IPC files and streams, a message at a time. The Arrow crate's readers would decode each
//! batch whole, whatever its size.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    sync::Arc,
};

use arrow_array::{ArrayRef, UInt64Array};
use arrow_buffer::Buffer;
use arrow_ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow_schema::{ArrowError, SchemaRef};

use super::{Seekable, Used, decode, slices};
use crate::{
    base::{error::Result, memory::Limit},
    data::{
        input::{Need, PieceSink},
        store::Tape,
    },
};

pub(super) fn damaged(why: impl ToString) -> ArrowError {
    ArrowError::ParseError(why.to_string())
}

/// Reads exactly `length` bytes, without trusting that length for an allocation, since the file may be damaged.
fn exactly(reader: &mut dyn Read, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length.min(1 << 28));
    let read = reader.take(length as u64).read_to_end(&mut bytes)?;
    if read == length { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

trait Blocks: Read + Seek + Send {}
impl<T: Read + Seek + Send> Blocks for T {}

enum Messages {
    Stream(Box<dyn Read + Send>),
    /// A file, and the offsets of its remaining messages.
    File(Box<dyn Blocks>, std::vec::IntoIter<i64>),
}

impl Messages {
    /// The next message's header, and a reader for its body.
    fn next(&mut self) -> io::Result<Option<(Vec<u8>, &mut dyn Read)>> {
        let (reader, is_listed): (&mut dyn Read, _) = match self {
            Self::Stream(reader) => (reader, false),
            Self::File(reader, places) => match places.next() {
                Some(place) => (reader.seek(SeekFrom::Start(place as u64)).map(|_| reader)?, true),
                None => return Ok(None),
            },
        };
        // A stream may end without its end-of-stream marker.
        let mut length = [0; 4];
        match reader.read_exact(&mut length) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !is_listed => return Ok(None),
            read => read?,
        }
        if length == [0xff; 4] {
            reader.read_exact(&mut length)?;
        }
        match u32::from_le_bytes(length) {
            0 if !is_listed => Ok(None),
            length => Ok(Some((exactly(reader, length as usize)?, reader))),
        }
    }
}

pub(in crate::data::input) struct Ipc {
    pub schema: SchemaRef,
    /// For each column, the number of its dictionary if it has one.
    ids: Vec<Option<i64>>,
    messages: Messages,
    limit: Limit,
}

impl Ipc {
    fn new(schema: Option<arrow_ipc::Schema<'_>>, messages: Messages, limit: Limit) -> Result<Self, ArrowError> {
        let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
        if !schema.endianness().equals_to_target_endianness() {
            return Err(damaged("its byte order is not this machine's"));
        }
        let ids = schema.fields().into_iter().flatten().map(|field| Some(field.dictionary()?.id())).collect();
        Ok(Self { schema: Arc::new(arrow_ipc::convert::try_fb_to_schema(schema)?), ids, messages, limit })
    }

    pub fn file(bytes: Seekable, limit: Limit) -> Result<Self> {
        decode("Arrow", || {
            let mut reader: Box<dyn Blocks> = match bytes {
                Seekable::File(path) => Box::new(BufReader::new(File::open(path)?)),
                Seekable::Stored(copy) => Box::new(Tape::new(&copy.store, 0)),
            };
            let mut tail = [0; 10];
            reader.seek(SeekFrom::End(-10)).and_then(|_| reader.read_exact(&mut tail))?;
            let length = read_footer_length(tail)?;
            reader.seek(SeekFrom::End(-10 - length as i64))?;
            let footer = exactly(&mut reader, length)?;
            let footer = arrow_ipc::root_as_footer(&footer).map_err(damaged)?;
            let batches = footer.recordBatches().ok_or_else(|| damaged("it lists no batches"))?;
            let blocks = footer.dictionaries().into_iter().flatten().chain(batches);
            let places: Vec<i64> = blocks.map(arrow_ipc::Block::offset).collect();
            Self::new(footer.schema(), Messages::File(reader, places.into_iter()), limit)
        })
    }

    pub fn stream(reader: impl Read + Send + 'static, limit: Limit) -> Result<Self> {
        decode("Arrow", || {
            let mut messages = Messages::Stream(Box::new(reader));
            let (header, _) = messages.next()?.ok_or_else(|| damaged("it is empty"))?;
            Self::new(arrow_ipc::root_as_message(&header).map_err(damaged)?.header_as_schema(), messages, limit)
        })
    }

    pub fn scan(self, needs: &[Need], sink: PieceSink<'_>) -> Result<()> {
        let Self { schema, ids, mut messages, limit } = self;
        let (used, mut dictionaries) = (Used::new(needs), HashMap::<i64, ArrayRef>::new());
        let is_unused = |id: i64| ids.contains(&Some(id)) && used.0.iter().all(|&column| ids[column] != Some(id));
        // Arrow's projection takes quadratic time, so decode all columns if most are used.
        let decoded: Vec<usize> = if 2 * used.0.len() > ids.len() { (0..ids.len()).collect() } else { used.0.clone() };
        let projection = Some(&decoded[..]).filter(|decoded| decoded.len() < ids.len());
        let fits = |bytes: usize| limit.allows(bytes.saturating_sub(4 << 20).saturating_mul(8));

        while let Some((header, reader)) = decode("Arrow", || messages.next())? {
            let message = decode("Arrow", || arrow_ipc::root_as_message(&header))?;
            let (length, version) = (message.bodyLength() as usize, message.version());
            let mut rest = reader.take(length as u64);
            let mut body = || decode("Arrow", || exactly(&mut rest, length).map(Buffer::from_vec));
            if let Some(batch) = message.header_as_record_batch() {
                let nodes = decode("Arrow", || slices::nodes(&schema, batch, version))?;
                let unpacked = |body: &Buffer| {
                    let buffers = decoded.iter().flat_map(|&column| &nodes[column].buffers);
                    buffers.fold(length, |sum, buffer| sum.saturating_add(slices::unpacked(batch, buffer, body)))
                };
                let body = fits(length).then(body).transpose()?;
                if let Some(body) = body.as_ref().filter(|body| fits(unpacked(body))) {
                    let read =
                        || read_record_batch(body, batch, Arc::clone(&schema), &dictionaries, projection, &version);
                    let whole = decode("Arrow", read)?;
                    let own =
                        |column: &usize| Arc::clone(whole.column(decoded.partition_point(|other| other < column)));
                    let mut columns: Vec<ArrayRef> = used.0.iter().map(own).collect();
                    // All columns share one allocation, which the unused ones would keep alive.
                    if used.0.len() < ids.len() {
                        let all = UInt64Array::from_iter_values(0..whole.num_rows() as u64);
                        columns = arrow_select::take::take_arrays(&columns, &all, None)?;
                    }
                    sink(used.piece(needs, whole.num_rows(), &columns))?;
                } else {
                    let column = |&column: &usize| {
                        (schema.field(column), &nodes[column], ids[column].and_then(|id| dictionaries.get(&id)))
                    };
                    let columns = used.0.iter().map(column).collect();
                    let large = match body {
                        Some(body) => slices::LargeBatch::new(batch, columns, &mut body.as_slice())?,
                        None => slices::LargeBatch::new(batch, columns, &mut rest)?,
                    };
                    large.scan(&limit, &mut |rows, columns| sink(used.piece(needs, rows, columns)))?;
                }
            } else if let Some(batch) = message.header_as_dictionary_batch().filter(|batch| !is_unused(batch.id())) {
                let held: usize =
                    dictionaries.values().map(|values| values.get_buffer_memory_size()).max().unwrap_or(0);
                let require =
                    |bytes: usize| limit.require(bytes.saturating_add(held), || "its dictionaries".to_owned());
                let body = require(length).and_then(|()| body())?;
                for values in batch.data().iter() {
                    let buffers = values.buffers().into_iter().flatten();
                    require(
                        buffers
                            .fold(length, |sum, buffer| sum.saturating_add(slices::unpacked(*values, buffer, &body))),
                    )?;
                }
                decode("Arrow", || read_dictionary(&body, batch, &schema, &mut dictionaries, &version))?;
            } else if message.header_as_dictionary_batch().is_none() {
                decode("Arrow", || Err(damaged("a message is neither a batch nor a dictionary")))?;
            }
            decode("Arrow", || slices::skip(rest.limit(), &mut rest))?;
        }
        Ok(())
    }
}
