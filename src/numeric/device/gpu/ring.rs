//! One submission's way to the GPU and back, on buffers that take turns.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, PoisonError},
    time::Duration,
};

use wgpu::{Buffer, BufferUsages as Usage, WriteOnly};

use super::Gpu;
use crate::base::{error::Result, parallel::spread};

/// Submissions under way: one is filled while one runs and one is read.
pub(crate) const RING: usize = 3;

/// Idle buffers that are kept: those of a full ring, and a few of other sizes.
const SPARE_PORTS: usize = 6 * RING;

/// Bytes that one thread copies at a time.
const COPY_BYTES: usize = 256 << 10;

/// Two timestamps.
const TIMES_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Mapped for writing whenever it is idle.
    In,
    Out,
    /// Never seen by the host.
    Inner,
}

/// A buffer as the host and as a shader sees it. They are one unless a copy has to cross a bus.
pub(super) struct Port {
    role: Role,
    host: Buffer,
    pub device: Buffer,
}

/// A pipeline, its buffers in the order of their bindings, and its workgroups.
pub(super) type Dispatch<'a> = (&'a wgpu::ComputePipeline, Vec<&'a Buffer>, [usize; 2]);

/// A submission that is being put together.
pub(super) struct Trip<'a> {
    gpu: &'a Gpu,
    pub encoder: wgpu::CommandEncoder,
    ports: Vec<Port>,
    /// What comes back, with its size: any result, then any times.
    returns: Vec<(Port, u64)>,
}

/// A submission that is running.
pub(super) struct Flight<'a> {
    gpu: &'a Gpu,
    ports: Vec<Port>,
    returns: Vec<(Port, u64)>,
    /// The outcome of mapping each buffer that the host sees.
    mapped: Vec<Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>>,
}

impl Gpu {
    pub(super) fn trip(&self) -> Trip<'_> {
        let encoder = self.device.create_command_encoder(&Default::default());
        Trip { gpu: self, encoder, ports: Vec::new(), returns: Vec::new() }
    }

    /// The smallest spare port with room for `bytes`, or a new one. It may hold old numbers.
    fn port(&self, role: Role, bytes: usize) -> Result<Port> {
        let mut spare = self.spare_ports.lock().unwrap_or_else(PoisonError::into_inner);
        let fitting = (0..spare.len()).filter(|&at| spare[at].role == role && spare[at].host.size() >= bytes as u64);
        if let Some(at) = fitting.min_by_key(|&at| spare[at].host.size()) {
            return Ok(spare.remove(at));
        }
        drop(spare);
        let (bytes, storage) = (bytes.next_power_of_two(), Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
        let visible = match role {
            Role::In => Usage::MAP_WRITE | Usage::COPY_SRC,
            Role::Out => Usage::MAP_READ | Usage::COPY_DST,
            Role::Inner => Usage::empty(),
        };
        let single = role == Role::Inner || self.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        let host = self.buffer(bytes, if single { visible | storage } else { visible })?;
        Ok(Port { role, device: if single { host.clone() } else { self.buffer(bytes, storage)? }, host })
    }

    /// Memory on the GPU that outlasts a submission, until it is given to [`Self::keep`].
    pub(super) fn borrow(&self, bytes: usize) -> Result<Port> {
        self.port(Role::Inner, bytes)
    }

    /// Keeps ports for later submissions, in place of those that have been idle longest.
    pub(super) fn keep(&self, ports: impl IntoIterator<Item = Port>) {
        let mut spare = self.spare_ports.lock().unwrap_or_else(PoisonError::into_inner);
        spare.extend(ports);
        let excess = spare.len().saturating_sub(SPARE_PORTS);
        spare.drain(..excess);
    }
}

impl<'a> Trip<'a> {
    /// A buffer that `write` fills. Only the ranges that it returns are sent.
    pub fn send(
        &mut self,
        bytes: usize,
        write: impl FnOnce(WriteOnly<'_, [u8]>) -> Vec<Range<usize>>,
    ) -> Result<Buffer> {
        let port = self.gpu.port(Role::In, bytes)?;
        let mut view = port.host.get_mapped_range_mut(..).map_err(|error| self.gpu.fail(error))?;
        let written = write(view.slice(..bytes));
        drop(view);
        port.host.unmap();
        if port.host != port.device {
            for run in written.chunk_by(|a, b| a.end == b.start) {
                let (start, end) = (run[0].start as u64, run[run.len() - 1].end as u64);
                self.encoder.copy_buffer_to_buffer(&port.host, start, &port.device, start, end - start);
            }
        }
        Ok(self.hold(port))
    }

    /// A buffer that holds `parts`, one after another.
    pub fn send_parts(&mut self, parts: &[&[u8]]) -> Result<Buffer> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        self.send(bytes, |mut view| {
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
        Ok(self.hold(self.gpu.borrow(bytes)?))
    }

    fn hold(&mut self, port: Port) -> Buffer {
        let buffer = port.device.clone();
        self.ports.push(port);
        buffer
    }

    /// The buffer whose first `bytes` come back.
    pub fn result(&mut self, bytes: usize) -> Result<Buffer> {
        // Nothing cannot be mapped.
        let bytes = bytes.max(8);
        let port = self.gpu.port(Role::Out, bytes)?;
        let buffer = port.device.clone();
        self.returns.push((port, bytes as u64));
        Ok(buffer)
    }

    /// Runs the shaders in order. If `timed`, it asks the GPU's clock too, which needs a result.
    pub fn submit(mut self, dispatches: &[Dispatch<'_>], timed: bool) -> Result<Flight<'a>> {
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
            let out = self.result(TIMES_BYTES)?;
            self.encoder.resolve_query_set(queries, 0..2, &times, 0);
            self.encoder.copy_buffer_to_buffer(&times, 0, &out, 0, TIMES_BYTES as u64);
        }

        let Self { gpu, mut encoder, ports, returns } = self;
        for (port, bytes) in returns.iter().filter(|(port, _)| port.host != port.device) {
            encoder.copy_buffer_to_buffer(&port.device, 0, &port.host, 0, *bytes);
        }
        queue.submit([encoder.finish()]);
        let map = |port: &Port, mode, bytes: u64| {
            let outcome = Arc::new(OnceLock::new());
            let signal = Arc::clone(&outcome);
            port.host.map_async(mode, ..bytes, move |mapped| _ = signal.set(mapped));
            outcome
        };
        let inputs = ports.iter().filter(|port| port.role == Role::In);
        let mapped = (inputs.map(|port| map(port, wgpu::MapMode::Write, port.host.size())))
            .chain(returns.iter().map(|(port, bytes)| map(port, wgpu::MapMode::Read, *bytes)))
            .collect();
        gpu.healthy().map(|()| Flight { gpu, ports, returns, mapped })
    }
}

impl Flight<'_> {
    /// Waits for the end, calling `meanwhile` until then, and shows `read` the result. Also returns
    /// the shaders' time if it was taken.
    pub fn land<T>(
        self,
        mut meanwhile: impl FnMut() -> Result<()>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<(T, Option<Duration>)> {
        let Self { gpu, ports, returns, mapped } = self;
        let ended = || mapped.iter().all(|outcome| outcome.get().is_some());
        gpu.wait_until(|| if ended() { Ok(true) } else { meanwhile().map(|()| false) })?;
        mapped
            .iter()
            .filter_map(|outcome| outcome.get())
            .try_for_each(Clone::clone)
            .map_err(|error| gpu.fail(error))?;

        let views = returns.iter().map(|(port, bytes)| port.host.get_mapped_range(..*bytes));
        let views = views.collect::<Result<Vec<_>, _>>().map_err(|error| gpu.fail(error))?;
        let result = read(views.first().map_or(&[], |view| view));
        let time = views.get(1).map(|times| {
            let [start, end] = bytemuck::pod_read_unaligned::<[u64; 2]>(times);
            Duration::from_nanos(
                (end.saturating_sub(start) as f64 * f64::from(gpu.queue.get_timestamp_period())) as u64,
            )
        });
        drop(views);
        returns.iter().for_each(|(port, _)| port.host.unmap());
        gpu.keep(ports.into_iter().chain(returns.into_iter().map(|(port, _)| port)));
        Ok((result, time))
    }

    /// Waits for a submission whose result, if any, is of no interest.
    pub fn finish(self) -> Result<()> {
        self.land(|| Ok(()), |_| ()).map(drop)
    }
}

/// Splits the first `bytes` off `view`.
pub(super) fn take<'a>(view: &mut WriteOnly<'a, [u8]>, bytes: usize) -> WriteOnly<'a, [u8]> {
    let (first, rest) = std::mem::take(view).split_at(bytes);
    *view = rest;
    first
}
