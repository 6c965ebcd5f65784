//! A design that stays in the GPU's memory.

use std::{collections::VecDeque, sync::Arc};

use super::{
    Gpu, Kernel, Upload,
    job::{Load, segment_rows},
    pack::ColumnRecord,
    plan::{SubmissionPlan, packets},
    send::GramRun,
    stream::StageTimer,
    submission::{MAX_IN_FLIGHT, Readback},
};
use crate::{
    base::error::Result,
    numeric::batch::{Batch, Columns},
};

/// Values in one buffer: WebGPU's default limit on a binding.
const BUFFER_VALUES: usize = 16 << 20;

/// Where a segment's terms lie.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DesignOffset {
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
    places: Vec<DesignOffset>,
    /// `terms` for each segment.
    records: Vec<ColumnRecord>,
    /// Each row's Xv, so that a checksum need not read the design again. NaN where a term is missing.
    probe: Vec<f64>,
}

impl Uploaded {
    fn segment(&self, group: usize, row: usize) -> usize {
        self.first_segments[group] + (row - self.offsets[group]) / segment_rows(self.terms)
    }

    /// The place of the segment that starts at `row`.
    pub(super) fn place(&self, group: usize, row: usize) -> DesignOffset {
        self.places[self.segment(group, row)]
    }

    pub(super) fn records(&self, group: usize, row: usize) -> &[ColumnRecord] {
        &self.records[self.segment(group, row) * self.terms..][..self.terms]
    }

    /// `batch` with the probe Xv as its only term. The probe is missing in the same rows as the terms.
    pub(super) fn probe_batch<'a>(&'a self, batch: &Batch<'a>) -> Batch<'a> {
        Batch { terms: (&self.probe).into(), ..batch.clone() }
    }
}

impl Gpu {
    /// Copies the terms of `batch`, which must have one, to the GPU.
    pub fn upload(&self, batch: &Batch<'_>, kernel: Kernel) -> Result<Uploaded> {
        let batch = Batch { targets: Columns::none(), weights: None, ..batch.clone() };
        let work = GramRun { gpu: self, upload: Upload::Design(kernel), terms: batch.terms.width(), timed: false };
        let plans = work.plan(&batch, batch.blocks());
        let mut waiting = packets(&plans);
        let submissions = Vec::from_iter(std::iter::from_fn(|| SubmissionPlan::take(&mut waiting, Load::LIMIT)));
        let mut design = Uploaded {
            kernel,
            terms: work.terms,
            buffers: Vec::new(),
            offsets: Arc::clone(&batch.offsets),
            first_segments: Vec::new(),
            places: Vec::new(),
            records: Vec::new(),
            probe: Vec::with_capacity(batch.rows()),
        };
        let mut next = 0;
        for group in 0..batch.group_count() {
            design.first_segments.push(next);
            next += batch.rows_of(group).len().div_ceil(segment_rows(work.terms)).max(1);
        }

        let mut running = VecDeque::<Readback<'_>>::new();
        for together in submissions.chunks(BUFFER_VALUES / Load::LIMIT.sent) {
            let values: usize = together.iter().map(|submission| submission.load.held).sum();
            let (buffer, mut base) = (self.buffer(8 * values, wgpu::BufferUsages::STORAGE)?, 0);
            for submission in together {
                batch.progress.proceed()?;
                running.drain(..usize::from(running.len() == MAX_IN_FLIGHT)).try_for_each(Readback::wait)?;
                let (staged, checksums) = work.fill(&batch, submission, base, &StageTimer::default())?;
                let starts = staged.segments.iter().flatten().map(|segment| segment.start as usize);
                design.places.extend(starts.map(|start| DesignOffset { buffer: design.buffers.len(), start }));
                running.push_back(work.submit(staged, Some(&buffer))?);
                for checksums in checksums {
                    design.records.extend(checksums.records);
                    design.probe.extend(checksums.probe);
                }
                base += submission.load.held;
            }
            design.buffers.push(buffer);
        }
        running.into_iter().try_for_each(Readback::wait).map(|()| design)
    }
}
