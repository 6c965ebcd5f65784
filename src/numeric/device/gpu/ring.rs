//! The buffers of one submission. Three take turns: one is filled while one runs and one is read.

use std::{
    sync::{Arc, OnceLock, PoisonError},
    time::Duration,
};

use wgpu::{BufferUsages as Usage, WriteOnly};

use super::{
    Gpu,
    job::{Job, Load, Segment, Tiling},
    kernel::{Kernel, Shader, WORKGROUP},
};
use crate::base::error::Result;

pub(super) const RING: usize = 3;

/// Two timestamps come back ahead of the entries.
const TIMES_BYTES: usize = 16;

pub(super) struct Slot {
    room: Load,
    /// Mapped whenever no submission is running: the values, then the job and its segments.
    upload: wgpu::Buffer,
    job: wgpu::Buffer,
    values: wgpu::Buffer,
    weighted: wgpu::Buffer,
    entries: wgpu::Buffer,
    readback: wgpu::Buffer,
    clock: Option<(wgpu::QuerySet, wgpu::Buffer)>,
    /// The outcomes of mapping `upload` and `readback` after the last submission.
    mapped: Arc<[OnceLock<Result<(), wgpu::BufferAsyncError>>; 2]>,
}

/// What the shaders are to do with a filled slot.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub kernel: Kernel,
    pub tiling: Tiling,
    pub load: Load,
    /// Where the terms are, if they were not sent.
    pub design: Option<&'a wgpu::Buffer>,
    pub timed: bool,
}

fn job_bytes(load: Load) -> usize {
    size_of::<Job>() + load.segments * size_of::<Segment>()
}

impl Gpu {
    /// A slot with room for `load`: a spare one if it is large enough.
    pub(super) fn take_slot(&self, load: Load) -> Result<Slot> {
        let spare = self.spare_slots.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let room = match spare {
            Some(slot) if load.fits(1, slot.room) => return Ok(slot),
            Some(slot) => slot.room,
            None => Load::default(),
        };
        let room = room.with(load, |had, needs| had.max(needs.next_power_of_two()));
        let entries = 4 * room.tiles * Kernel::Integer.entry_bytes();
        let clock = match self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            false => None,
            true => {
                let queries = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
                let times = self.buffer(TIMES_BYTES, Usage::QUERY_RESOLVE | Usage::COPY_SRC, false)?;
                Some((self.device.create_query_set(&queries), times))
            }
        };
        Ok(Slot {
            room,
            upload: self.buffer(8 * room.values + job_bytes(room), Usage::MAP_WRITE | Usage::COPY_SRC, true)?,
            job: self.buffer(job_bytes(room), Usage::STORAGE | Usage::COPY_DST, false)?,
            values: self.buffer(8 * room.values, Usage::STORAGE | Usage::COPY_DST, false)?,
            weighted: self.buffer(8 * room.weighted, Usage::STORAGE, false)?,
            entries: self.buffer(entries, Usage::STORAGE | Usage::COPY_SRC, false)?,
            readback: self.buffer(TIMES_BYTES + entries, Usage::MAP_READ | Usage::COPY_DST, false)?,
            clock,
            mapped: Arc::default(),
        })
    }

    /// Keeps an idle slot for later calls.
    pub(super) fn return_slot(&self, slot: Slot) {
        let mut spare = self.spare_slots.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < RING {
            spare.push(slot);
        }
    }
}

impl Slot {
    /// Lets `write` fill in the values and the segments.
    pub fn fill<T>(
        &self,
        gpu: &Gpu,
        work: Work<'_>,
        write: impl FnOnce(WriteOnly<'_, [u8]>, WriteOnly<'_, [u8]>) -> T,
    ) -> Result<T> {
        let Work { tiling, load, .. } = work;
        let job = Job {
            segment_count: load.segments as u32,
            tile_count: load.tiles as u32,
            terms: tiling.terms as u32,
            triangle_tiles: tiling.triangle_tiles() as u32,
        };
        let mut view = self.upload.get_mapped_range_mut(..).map_err(|error| gpu.fail(error))?;
        let (values, rest) = view.slice(..8 * load.values + job_bytes(load)).split_at(8 * load.values);
        let (mut header, segments) = rest.split_at(size_of::<Job>());
        header.copy_from_slice(bytemuck::bytes_of(&job));
        Ok(write(values, segments))
    }

    pub fn submit(&mut self, gpu: &Gpu, work: Work<'_>) -> Result<()> {
        let Work { kernel, load, .. } = work;
        self.upload.unmap();
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        let value_bytes = 8 * load.values as u64;
        encoder.copy_buffer_to_buffer(&self.upload, 0, &self.values, 0, value_bytes);
        encoder.copy_buffer_to_buffer(&self.upload, value_bytes, &self.job, 0, job_bytes(load) as u64);

        let clock = self.clock.as_ref().filter(|_| work.timed);
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
            label: None,
            timestamp_writes: clock.map(|(query_set, _)| wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            }),
        });
        let mut dispatch = |shader, terms: &wgpu::Buffer, out: &wgpu::Buffer, workgroups: usize| {
            gpu.dispatch(
                &mut pass,
                gpu.pipeline(kernel, shader),
                [&self.job, terms, &self.values, out],
                [workgroups, 1],
            );
        };
        let mut terms = work.design.unwrap_or(&self.values);
        if load.weighted > 0 {
            dispatch(Shader::Weigh, terms, &self.weighted, load.segments);
            terms = &self.weighted;
        }
        dispatch(Shader::Gram, terms, &self.entries, load.tiles.div_ceil(WORKGROUP));
        drop(pass);

        if let Some((queries, times)) = clock {
            encoder.resolve_query_set(queries, 0..2, times, 0);
            encoder.copy_buffer_to_buffer(times, 0, &self.readback, 0, TIMES_BYTES as u64);
        }
        let entry_bytes = (4 * load.tiles * kernel.entry_bytes()) as u64;
        encoder.copy_buffer_to_buffer(&self.entries, 0, &self.readback, TIMES_BYTES as u64, entry_bytes);
        gpu.queue.submit([encoder.finish()]);

        self.mapped = Arc::default();
        let (for_upload, for_readback) = (Arc::clone(&self.mapped), Arc::clone(&self.mapped));
        self.upload.map_async(wgpu::MapMode::Write, .., move |outcome| _ = for_upload[0].set(outcome));
        let returned = ..TIMES_BYTES as u64 + entry_bytes;
        self.readback.map_async(wgpu::MapMode::Read, returned, move |outcome| _ = for_readback[1].set(outcome));
        gpu.healthy()
    }

    /// Waits for the submission to end.
    pub fn wait(&self, gpu: &Gpu) -> Result<()> {
        gpu.wait_until(|| self.mapped.iter().all(|outcome| outcome.get().is_some()))?;
        self.mapped.iter().filter_map(OnceLock::get).try_for_each(Clone::clone).map_err(|error| gpu.fail(error))
    }

    /// Shows `read` the entries of a submission that has ended, and returns the shaders' time if
    /// it was taken. The slot is then ready to be filled again.
    pub fn read(&self, gpu: &Gpu, work: Work<'_>, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<Option<Duration>> {
        let bytes = TIMES_BYTES + 4 * work.load.tiles * work.kernel.entry_bytes();
        let view = self.readback.get_mapped_range(..bytes as u64).map_err(|error| gpu.fail(error))?;
        let [start, end] = bytemuck::pod_read_unaligned::<[u64; 2]>(&view[..TIMES_BYTES]);
        read(&view[TIMES_BYTES..])?;
        drop(view);
        self.readback.unmap();
        let nanoseconds = end.saturating_sub(start) as f64 * f64::from(gpu.queue.get_timestamp_period());
        Ok((work.timed && self.clock.is_some()).then(|| Duration::from_nanos(nanoseconds as u64)))
    }
}
