//! Submissions to the GPU: upload through staging buffers, dispatch and readback. Buffers are reused from a pool.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::Ordering},
    time::Duration,
};

use wgpu::{Buffer, BufferUsages as Usage, WriteOnly};

use super::Gpu;
use crate::base::{error::Result, parallel::spread};

/// The most submissions in flight: one is filled while one runs and one is read back.
pub(crate) const MAX_IN_FLIGHT: usize = 3;

/// The most idle buffers in the pool: those of the submissions in flight, and a few of other sizes.
const MAX_IDLE_BUFFERS: usize = 6 * MAX_IN_FLIGHT;

/// Bytes that one thread copies at a time.
const COPY_BYTES: usize = 256 << 10;

/// Two timestamps.
const TIMES_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Mapped for writing whenever it is idle.
    Upload,
    Readback,
    /// Never mapped by the host.
    DeviceOnly,
}

/// A staging buffer that the host maps, and the buffer that shaders bind. With unified memory they are the same.
#[derive(Clone)]
struct PooledBuffer {
    role: Role,
    staging: Buffer,
    device: Buffer,
}

/// Idle buffers, the longest idle first.
#[derive(Default)]
pub(super) struct BufferPool(Mutex<Vec<PooledBuffer>>);

impl BufferPool {
    fn idle(&self) -> MutexGuard<'_, Vec<PooledBuffer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps buffers for later submissions, in place of those that have been idle longest.
    fn release(&self, buffers: impl IntoIterator<Item = PooledBuffer>) {
        let mut idle = self.idle();
        idle.extend(buffers);
        let excess = idle.len().saturating_sub(MAX_IDLE_BUFFERS);
        idle.drain(..excess);
    }

    #[cfg(all(test, feature = "faults"))]
    pub fn idle_count(&self) -> usize {
        self.idle().len()
    }
}

/// Uploaded data that outlasts a submission. Its buffer returns to the pool when it is dropped.
pub(super) struct DeviceBuffer(PooledBuffer, Arc<BufferPool>);

impl DeviceBuffer {
    pub fn buffer(&self) -> &Buffer {
        &self.0.device
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        self.1.release([self.0.clone()]);
    }
}

/// A pipeline, its buffers in the order of their bindings, and its workgroups.
pub(super) type Dispatch<'a> = (wgpu::ComputePipeline, Vec<&'a Buffer>, [usize; 2]);

/// A submission that is being recorded.
pub(super) struct Submission<'a> {
    gpu: &'a Gpu,
    pub encoder: wgpu::CommandEncoder,
    /// Its buffers, each with the bytes of it that are in use. Results come before timestamps.
    buffers: Vec<(PooledBuffer, u64)>,
}

/// A running submission, whose results can be read once it ends.
pub(super) struct Readback<'a> {
    pub gpu: &'a Gpu,
    number: u32,
    buffers: Vec<(PooledBuffer, u64)>,
    /// The outcome of mapping each buffer that the host sees.
    mapped: Vec<Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>>,
}

impl Gpu {
    pub(super) fn submission(&self) -> Submission<'_> {
        let encoder = self.device.create_command_encoder(&Default::default());
        Submission { gpu: self, encoder, buffers: Vec::new() }
    }

    /// The smallest idle buffer with room for `bytes`, or a new one. It may hold the data of an earlier submission.
    fn acquire(&self, role: Role, bytes: usize) -> Result<PooledBuffer> {
        let mut idle = self.pool.idle();
        let fitting = (0..idle.len()).filter(|&at| idle[at].role == role && idle[at].staging.size() >= bytes as u64);
        if let Some(at) = fitting.min_by_key(|&at| idle[at].staging.size()) {
            return Ok(idle.remove(at));
        }
        drop(idle);
        let (bytes, storage) = (bytes.next_power_of_two(), Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
        let visible = match role {
            Role::Upload => Usage::MAP_WRITE | Usage::COPY_SRC,
            Role::Readback => Usage::MAP_READ | Usage::COPY_DST,
            Role::DeviceOnly => Usage::empty(),
        };
        let single =
            role == Role::DeviceOnly || self.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        let staging = self.buffer(bytes, if single { visible | storage } else { visible })?;
        Ok(PooledBuffer { role, device: if single { staging.clone() } else { self.buffer(bytes, storage)? }, staging })
    }

    /// Copies `parts`, one after another, to the GPU's memory, and waits until they are there.
    pub(super) fn upload_parts(&self, parts: &[&[u8]]) -> Result<DeviceBuffer> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        let data = DeviceBuffer(self.acquire(Role::DeviceOnly, bytes)?, Arc::clone(&self.pool));
        let mut submission = self.submission();
        let staged = submission.stage_parts(parts)?;
        submission.encoder.copy_buffer_to_buffer(&staged, 0, data.buffer(), 0, bytes as u64);
        submission.submit(&[], false)?.wait().map(|()| data)
    }
}

impl<'a> Submission<'a> {
    /// Lets `write` fill a staging buffer, and returns the buffer to bind. Only the ranges that `write` returns are
    /// copied.
    pub fn stage(
        &mut self,
        bytes: usize,
        write: impl FnOnce(WriteOnly<'_, [u8]>) -> Vec<Range<usize>>,
    ) -> Result<Buffer> {
        let pooled = self.gpu.acquire(Role::Upload, bytes)?;
        let mut view = pooled.staging.get_mapped_range_mut(..).map_err(|error| self.gpu.fail(error))?;
        let written = write(view.slice(..bytes));
        drop(view);
        pooled.staging.unmap();
        if pooled.staging != pooled.device {
            for run in written.chunk_by(|a, b| a.end == b.start) {
                let (start, end) = (run[0].start as u64, run[run.len() - 1].end as u64);
                self.encoder.copy_buffer_to_buffer(&pooled.staging, start, &pooled.device, start, end - start);
            }
        }
        Ok(self.hold(pooled, bytes))
    }

    /// Stages `parts`, one after another, and returns the buffer to bind.
    pub fn stage_parts(&mut self, parts: &[&[u8]]) -> Result<Buffer> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        self.stage(bytes, |mut view| {
            let pieces = parts.iter().flat_map(|part| part.chunks(COPY_BYTES));
            let pieces = pieces.map(|piece| (take(&mut view, piece.len()), piece));
            let copy = |(mut out, piece): (WriteOnly<'_, [u8]>, &[u8])| out.copy_from_slice(piece);
            if bytes > 4 * COPY_BYTES {
                spread(pieces).for_each(copy);
            } else {
                pieces.for_each(copy);
            }
            std::iter::once(0..bytes).collect()
        })
    }

    /// A buffer that one shader writes and the next reads.
    pub fn scratch(&mut self, bytes: usize) -> Result<Buffer> {
        Ok(self.hold(self.gpu.acquire(Role::DeviceOnly, bytes)?, bytes))
    }

    fn hold(&mut self, pooled: PooledBuffer, bytes: usize) -> Buffer {
        let buffer = pooled.device.clone();
        self.buffers.push((pooled, bytes as u64));
        buffer
    }

    /// A buffer for shaders to write, whose first `bytes` are read back.
    pub fn readback_buffer(&mut self, bytes: usize) -> Result<Buffer> {
        // An empty range cannot be mapped.
        let bytes = bytes.max(8);
        Ok(self.hold(self.gpu.acquire(Role::Readback, bytes)?, bytes))
    }

    /// Submits the dispatches, which run in order. If `timed`, timestamps are read back too, and there must be a
    /// readback buffer for results already.
    pub fn submit(mut self, dispatches: &[Dispatch<'_>], timed: bool) -> Result<Readback<'a>> {
        let Gpu { device, queue, .. } = self.gpu;
        // Metal allows a process only 32 of these, so none outlasts its submission.
        let clock = (timed && device.features().contains(wgpu::Features::TIMESTAMP_QUERY)).then(|| {
            device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 })
        });
        let timestamp_writes = clock.as_ref().map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        let mut pass = self.encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        for (pipeline, buffers, [x, y]) in dispatches {
            let entry =
                |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
            let entries: Vec<_> = (0..).zip(buffers.iter().copied()).map(entry).collect();
            let layout = &pipeline.get_bind_group_layout(0);
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, &group, &[]);
            pass.dispatch_workgroups(*x as u32, *y as u32, 1);
        }
        drop(pass);
        if let Some(queries) = &clock {
            let times = self.gpu.buffer(TIMES_BYTES, Usage::QUERY_RESOLVE | Usage::COPY_SRC)?;
            let out = self.readback_buffer(TIMES_BYTES)?;
            self.encoder.resolve_query_set(queries, 0..2, &times, 0);
            self.encoder.copy_buffer_to_buffer(&times, 0, &out, 0, TIMES_BYTES as u64);
        }

        let Self { gpu, mut encoder, buffers } = self;
        for (pooled, bytes) in readbacks(&buffers).filter(|(pooled, _)| pooled.staging != pooled.device) {
            encoder.copy_buffer_to_buffer(&pooled.device, 0, &pooled.staging, 0, *bytes);
        }
        queue.submit([encoder.finish()]);
        let number = gpu.submissions.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let map = |(pooled, bytes): &(PooledBuffer, u64)| {
            let (mode, bytes) = match pooled.role {
                Role::Upload => (wgpu::MapMode::Write, pooled.staging.size()),
                Role::Readback => (wgpu::MapMode::Read, *bytes),
                Role::DeviceOnly => return None,
            };
            let outcome = Arc::new(OnceLock::new());
            let signal = Arc::clone(&outcome);
            pooled.staging.map_async(mode, ..bytes, move |mapped| _ = signal.set(mapped));
            Some(outcome)
        };
        let mapped = buffers.iter().filter_map(map).collect();
        gpu.healthy().map(|()| Readback { gpu, number, buffers, mapped })
    }
}

fn readbacks(buffers: &[(PooledBuffer, u64)]) -> impl Iterator<Item = &(PooledBuffer, u64)> {
    buffers.iter().filter(|(pooled, _)| pooled.role == Role::Readback)
}

impl Readback<'_> {
    /// Waits for the submission to end, calling `meanwhile` between polls, and passes the results to `read`. Also
    /// returns the time that the shaders took, if it was measured.
    pub fn read<T>(
        self,
        mut meanwhile: impl FnMut() -> Result<()>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<(T, Option<Duration>)> {
        let Self { gpu, number, buffers, mapped } = self;
        let ended = || mapped.iter().all(|outcome| outcome.get().is_some());
        gpu.wait_until(number, || if ended() { Ok(true) } else { meanwhile().map(|()| false) })?;
        mapped
            .iter()
            .filter_map(|outcome| outcome.get())
            .try_for_each(Clone::clone)
            .map_err(|error| gpu.fail(error))?;

        let views = readbacks(&buffers).map(|(pooled, bytes)| pooled.staging.get_mapped_range(..*bytes));
        let views = views.collect::<Result<Vec<_>, _>>().map_err(|error| gpu.fail(error))?;
        let result = read(views.first().map_or(&[], |view| view));
        let time = views.get(1).map(|times| {
            let [start, end] = bytemuck::pod_read_unaligned::<[u64; 2]>(times);
            Duration::from_nanos(
                (end.saturating_sub(start) as f64 * f64::from(gpu.queue.get_timestamp_period())) as u64,
            )
        });
        drop(views);
        readbacks(&buffers).for_each(|(pooled, _)| pooled.staging.unmap());
        gpu.pool.release(buffers.into_iter().map(|(pooled, _)| pooled));
        Ok((result, time))
    }

    /// Waits for the submission to end, and ignores any results.
    pub fn wait(self) -> Result<()> {
        self.read(|| Ok(()), |_| ()).map(drop)
    }
}

/// Splits the first `bytes` off `view`.
pub(super) fn take<'a>(view: &mut WriteOnly<'a, [u8]>, bytes: usize) -> WriteOnly<'a, [u8]> {
    let (first, rest) = std::mem::take(view).split_at(bytes);
    *view = rest;
    first
}
