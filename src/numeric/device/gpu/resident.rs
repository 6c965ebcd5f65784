//! A design that stays in the GPU's memory.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use rayon::prelude::*;

use super::{
    Feed, Gpu, Kernel,
    job::segment_rows,
    pack::{Packer, Receipts, Record},
    stream::take,
};
use crate::{
    base::error::Result,
    numeric::batch::{Batch, Columns, Part, Reader, segments},
};

/// Values in one buffer: WebGPU's default limit on a binding.
const BUFFER_VALUES: usize = 16 << 20;

/// Values that one thread packs at a time.
const TASK_VALUES: usize = 64 << 10;

/// Where a segment's terms lie.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub buffer: usize,
    pub start: usize,
}

/// A batch's unweighted terms on the GPU, and what the host needs to use and check them.
pub(crate) struct Uploaded {
    pub(super) kernel: Kernel,
    pub(super) terms: usize,
    pub(super) buffers: Vec<wgpu::Buffer>,
    offsets: Arc<[usize]>,
    /// Each group's first segment.
    first_segments: Vec<usize>,
    places: Vec<Place>,
    /// `terms` for each segment.
    records: Vec<Record>,
    /// Each row's Xv, so that a checksum need not read the design again. NaN where a term is missing.
    probe: Vec<f64>,
}

impl Uploaded {
    fn segment(&self, group: usize, row: usize) -> usize {
        self.first_segments[group] + (row - self.offsets[group]) / segment_rows(self.terms)
    }

    /// The place of the segment that starts at `row`.
    pub(super) fn place(&self, group: usize, row: usize) -> Place {
        self.places[self.segment(group, row)]
    }

    pub(super) fn records(&self, group: usize, row: usize) -> &[Record] {
        &self.records[self.segment(group, row) * self.terms..][..self.terms]
    }

    /// `batch` with the probe in place of its terms, which leaves out the same rows.
    pub(super) fn stand_in<'a>(&'a self, batch: &Batch<'a>) -> Batch<'a> {
        Batch { terms: (&self.probe).into(), ..batch.clone() }
    }
}

impl Gpu {
    /// Copies the terms of `batch`, which must have one, to the GPU.
    pub fn upload(&self, batch: &Batch<'_>, kernel: Kernel) -> Result<Uploaded> {
        let batch = Batch { targets: Columns::none(), weights: None, ..batch.clone() };
        let terms = batch.terms.width();
        let (mut first_segments, mut places, mut pieces) = (Vec::new(), Vec::new(), Vec::new());
        let mut next = Place::default();
        for group in 0..batch.group_count() {
            first_segments.push(places.len());
            for rows in segments(batch.rows_of(group), segment_rows(terms)) {
                if next.start + terms * rows.len() > BUFFER_VALUES {
                    next = Place { buffer: next.buffer + 1, start: 0 };
                }
                places.push(next);
                pieces.push(Shard { group, rows: rows.clone(), place: next });
                next.start += terms * rows.len();
            }
        }

        let (mut buffers, mut records, mut probe) = (Vec::new(), Vec::new(), vec![0.0; batch.rows()]);
        for pieces in pieces.chunk_by(|a, b| a.place.buffer == b.place.buffer) {
            let rows = span(pieces);
            let buffer = self.buffer(8 * terms * rows.len(), wgpu::BufferUsages::STORAGE, true)?;
            let mut view = buffer.get_mapped_range_mut(..).map_err(|error| self.fail(error))?;
            records.extend(fill(&batch, kernel, pieces, view.slice(..), &mut probe[rows]).concat());
            drop(view);
            buffer.unmap();
            buffers.push(buffer);
            self.flush()?;
        }
        Ok(Uploaded {
            kernel,
            terms,
            buffers,
            offsets: Arc::clone(&batch.offsets),
            first_segments,
            places,
            records,
            probe,
        })
    }

    /// Finishes pending copies, which frees their staging memory.
    fn flush(&self) -> Result<()> {
        let done = Arc::new(AtomicBool::new(false));
        let signal = Arc::clone(&done);
        self.queue.submit([]);
        self.queue.on_submitted_work_done(move || signal.store(true, Ordering::Release));
        self.wait_until(|| done.load(Ordering::Acquire))
    }
}

struct Shard {
    group: usize,
    rows: Range<usize>,
    place: Place,
}

fn span(pieces: &[Shard]) -> Range<usize> {
    pieces[0].rows.start..pieces[pieces.len() - 1].rows.end
}

/// Packs one buffer's pieces, and returns their records in order.
fn fill(
    batch: &Batch<'_>,
    kernel: Kernel,
    pieces: &[Shard],
    mut values: wgpu::WriteOnly<'_, [u8]>,
    mut probe: &mut [f64],
) -> Vec<Vec<Record>> {
    let tasks = pieces.chunk_by(|a, b| a.place.start / TASK_VALUES == b.place.start / TASK_VALUES).map(|pieces| {
        let rows = span(pieces).len();
        let probe = probe.split_off_mut(..rows).expect("the pieces cover the rows");
        (pieces, take(&mut values, 8 * batch.terms.width() * rows), probe)
    });
    let scratch = || (Reader::new(batch, 0..0), Packer::default());
    let tasks: Vec<_> = tasks.collect();
    let packed = tasks.into_par_iter().map_init(scratch, |(reader, packer), (pieces, mut values, probe)| {
        let (mut receipts, first) = (Receipts::default(), pieces[0].rows.start);
        reader.load(span(pieces));
        for Shard { group, rows, .. } in pieces {
            let part = Part { group: *group, targets: &[], gaps: false };
            let bytes = packer.pack(reader, part, rows.clone(), Feed::Everything(kernel), &mut receipts);
            take(&mut values, bytes.len()).copy_from_slice(bytes);
            packer.probe(&mut probe[rows.start - first..rows.end - first]);
        }
        receipts.records
    });
    packed.collect()
}
