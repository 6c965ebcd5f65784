//! An Arrow batch that is too large to decode at once. The buffers of its used columns are unpacked
//! into a temporary file, and read from there some rows at a time.

use std::{
    collections::HashMap,
    io::{self, BufReader, Read},
    ops::Range,
    sync::Arc,
};

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{ArrowNativeType, Buffer, MutableBuffer, ScalarBuffer};
use arrow_data::{ArrayData, BufferSpec, ByteView, MAX_INLINE_VIEW_LEN, layout};
use arrow_ipc::{CompressionType, MetadataVersion};
use arrow_schema::{ArrowError, DataType, Field, Schema};

use super::{decode, ipc::damaged, undecodable};
use crate::{
    base::{
        error::{Error, Result, refuse},
        memory::Limit,
        message::opt,
        text::quote,
    },
    data::{
        input::PIECE_ROWS,
        store::{ByteRange, Store, Tape},
    },
    numeric::batch::segments,
};

/// Where one column, with any that are nested in it, lies in a batch's body.
pub(super) struct FieldBuffers {
    has_nulls: bool,
    pub buffers: Vec<arrow_ipc::Buffer>,
}

/// A node for each column.
pub(super) fn nodes(
    schema: &Schema,
    batch: arrow_ipc::RecordBatch<'_>,
    version: MetadataVersion,
) -> Result<Vec<FieldBuffers>, ArrowError> {
    let (mut nodes, mut buffers) = (batch.nodes().into_iter().flatten(), batch.buffers().into_iter().flatten());
    let mut counts = batch.variadicBufferCounts().into_iter().flatten();
    let node = |field: &Field| {
        let (mut open, mut nulls, mut own) = (vec![field.data_type()], None, Vec::new());
        while let Some(data_type) = open.pop() {
            let (layout, count) = (layout(data_type), nodes.next()?.null_count());
            let has_mask = layout.can_contain_null_mask
                || (matches!(data_type, DataType::Union(..)) && version < MetadataVersion::V5);
            let texts = if layout.variadic { usize::try_from(counts.next()?).ok()? } else { 0 };
            for _ in 0..texts + usize::from(has_mask) + layout.buffers.len() {
                own.push(*buffers.next()?);
            }
            nulls.get_or_insert(count);
            open.extend(children(data_type).into_iter().rev().map(Field::data_type));
        }
        Some(FieldBuffers { has_nulls: nulls? > 0, buffers: own })
    };
    let all = schema.fields().iter().map(AsRef::as_ref).map(node).collect::<Option<_>>();
    all.ok_or_else(|| damaged("a batch has fewer columns than the schema"))
}

fn children(data_type: &DataType) -> Vec<&Field> {
    use DataType::{FixedSizeList, LargeList, LargeListView, List, ListView, Map, RunEndEncoded, Struct, Union};
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) | Map(item, _) => {
            vec![item]
        }
        RunEndEncoded(ends, values) => vec![ends, values],
        Struct(fields) => fields.iter().map(AsRef::as_ref).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.as_ref()).collect(),
        _ => Vec::new(),
    }
}

/// The bytes that unpacking a buffer of `body` adds. A packed one starts with that number, or with -1 if it is as it was.
pub(super) fn unpacked(batch: arrow_ipc::RecordBatch<'_>, buffer: &arrow_ipc::Buffer, body: &[u8]) -> usize {
    let packed = body.get(buffer.offset() as usize..).filter(|_| batch.compression().is_some() && buffer.length() > 0);
    packed.and_then(<[u8]>::first_chunk).map_or(0, |length| i64::from_le_bytes(*length).max(0) as usize)
}

pub(super) fn skip(bytes: u64, reader: &mut impl Read) -> io::Result<()> {
    let skipped = io::copy(&mut reader.take(bytes), &mut io::sink())?;
    if skipped == bytes { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

/// A used column, with its dictionary if it has one.
type Column<'a> = (&'a Field, &'a FieldBuffers, Option<&'a ArrayRef>);

pub(super) struct LargeBatch<'a> {
    rows: usize,
    columns: Vec<Column<'a>>,
    store: Arc<Store>,
    /// The stored byte range of each buffer of each column.
    extents: Vec<Vec<ByteRange>>,
}

impl<'a> LargeBatch<'a> {
    /// Reads `body` as far as the columns lie in it.
    pub fn new(batch: arrow_ipc::RecordBatch<'_>, columns: Vec<Column<'a>>, mut body: &mut dyn Read) -> Result<Self> {
        if let Some((field, ..)) = columns.iter().find(|(field, ..)| !children(field.data_type()).is_empty()) {
            refuse!(
                "a batch of {} rows is too large for {}, and the type of column {} cannot be read in parts; write smaller batches",
                batch.length(),
                opt("memory"),
                quote(field.name())
            );
        }
        let mut extents: Vec<Vec<ByteRange>> =
            columns.iter().map(|(_, node, _)| vec![ByteRange::default(); node.buffers.len()]).collect();
        let buffers = columns.iter().zip(&mut extents).flat_map(|((_, node, _), own)| node.buffers.iter().zip(own));
        let mut buffers: Vec<_> = buffers.filter(|(buffer, _)| buffer.length() > 0).collect();
        buffers.sort_by_key(|(buffer, _)| buffer.offset());
        let (store, mut position) = (Arc::new(Store::new(0)), 0_u64);
        for (buffer, extent) in buffers {
            let (start, length) = (buffer.offset() as u64, buffer.length() as u64);
            decode("Arrow", || skip(start.checked_sub(position).ok_or(io::ErrorKind::InvalidData)?, &mut body))?;
            let mut own = body.take(length);
            let unpacking =
                decode("Arrow", || unpacking(batch.compression().map(|packing| packing.codec()), &mut own))?;
            *extent = store.append_all(unpacking, |error| undecodable("Arrow", error))?;
            position = start + length - own.limit();
        }
        Ok(Self { rows: decode("Arrow", || usize::try_from(batch.length()))?, columns, store, extents })
    }

    pub fn scan(&self, limit: &Limit, sink: &mut dyn FnMut(usize, &[ArrayRef]) -> Result<()>) -> Result<()> {
        let bytes: usize = self.extents.iter().flatten().map(|extent| extent.bytes).sum();
        let length = limit.piece_bytes(self.columns.len()) / bytes.div_ceil(self.rows.max(1)).max(1);
        // Pieces are a multiple of 8 rows long, so that their bitmaps start on a byte.
        for rows in segments(0..self.rows, length.clamp(1, PIECE_ROWS).next_multiple_of(8)) {
            let columns =
                self.columns.iter().zip(&self.extents).map(|(column, own)| self.slice(*column, own, rows.clone()));
            sink(rows.len(), &columns.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    fn read(&self, extent: ByteRange, bytes: Range<usize>) -> Result<Buffer> {
        if bytes.start > bytes.end || bytes.end > extent.bytes {
            return Err(too_short());
        }
        let mut buffer = MutableBuffer::from_len_zeroed(bytes.len());
        self.store.read(extent.start + bytes.start as u64, &mut buffer).map(|()| buffer.into())
    }

    fn slice(
        &self,
        (field, node, dictionary): Column<'_>,
        extents: &[ByteRange],
        rows: Range<usize>,
    ) -> Result<ArrayRef> {
        let (layout, bits) =
            (layout(field.data_type()), |extent| self.read(extent, rows.start / 8..rows.end.div_ceil(8)));
        let fixed = |width: usize, more: usize| self.read(extents[1], rows.start * width..(rows.end + more) * width);
        let buffers = match layout.buffers[..] {
            [] => Vec::new(),
            [BufferSpec::FixedWidth { byte_width: 4, .. }, _] => self.texts::<i32>(fixed(4, 1)?, extents[2])?,
            [BufferSpec::FixedWidth { byte_width: 8, .. }, _] => self.texts::<i64>(fixed(8, 1)?, extents[2])?,
            [_] if layout.variadic => self.views(fixed(16, 0)?, &extents[2..])?,
            [BufferSpec::FixedWidth { byte_width, .. }] => vec![fixed(byte_width, 0)?],
            _ => vec![bits(extents[1])?],
        };
        let nulls = extents.first().filter(|_| node.has_nulls).map(|&extent| bits(extent)).transpose()?;
        let values = match field.data_type() {
            DataType::Dictionary(_, values) => {
                vec![dictionary.map_or_else(|| ArrayData::new_empty(values), |own| own.to_data())]
            }
            _ => Vec::new(),
        };
        decode("Arrow", || {
            ArrayData::try_new(field.data_type().clone(), rows.len(), nulls, 0, buffers, values).map(make_array)
        })
    }

    /// The offsets of some texts from zero, and their bytes.
    fn texts<O: ArrowNativeType>(&self, offsets: Buffer, text: ByteRange) -> Result<Vec<Buffer>> {
        let offsets = ScalarBuffer::<O>::from(offsets);
        let (first, last) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        let moved: Vec<O> = offsets.iter().map(|offset| O::usize_as(offset.as_usize().wrapping_sub(first))).collect();
        Ok(vec![Buffer::from_vec(moved), self.read(text, first..last)?])
    }

    /// Some views and the texts that they point to, each only once.
    fn views(&self, views: Buffer, texts: &[ByteRange]) -> Result<Vec<Buffer>> {
        let (mut views, mut text, mut copied) =
            (ScalarBuffer::<u128>::from(views).to_vec(), Vec::new(), HashMap::new());
        let (mut reader, mut position) = (BufReader::new(Tape::new(&self.store, 0)), 0);
        for view in views.iter_mut().filter(|view| **view as u32 > MAX_INLINE_VIEW_LEN) {
            let (old, start) = (ByteView::from(*view), text.len());
            let offset = *copied.entry(*view).or_insert(start);
            if offset == start {
                let holds = |extent: &&ByteRange| old.offset as usize + old.length as usize <= extent.bytes;
                let place = texts.get(old.buffer_index as usize).filter(holds).ok_or_else(too_short)?.start
                    + u64::from(old.offset);
                text.resize(start + old.length as usize, 0);
                reader
                    .seek_relative(place as i64 - position as i64)
                    .and_then(|()| reader.read_exact(&mut text[start..]))?;
                position = place + u64::from(old.length);
            }
            *view = old.with_buffer_index(0).with_offset(offset as u32).as_u128();
        }
        Ok(vec![Buffer::from_vec(views), Buffer::from_vec(text)])
    }
}

fn too_short() -> Error {
    undecodable("Arrow", "a buffer is too short")
}

fn unpacking<'a>(codec: Option<CompressionType>, mut buffer: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut length = [0xff; 8];
    if codec.is_some() {
        buffer.read_exact(&mut length)?;
    }
    Ok(match (i64::from_le_bytes(length), codec) {
        (-1, _) => Box::new(buffer),
        (length, Some(CompressionType::ZSTD)) => Box::new(zstd::Decoder::new(buffer)?.take(length as u64)),
        (length, _) => Box::new(lz4_flex::frame::FrameDecoder::new(buffer).take(length as u64)),
    })
}
