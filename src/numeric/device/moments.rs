//! The operation that most estimators start from: the moments of every part of a batch, from either device.

use super::{
    BlockWork, Executor, Opened, cpu,
    gpu::{Stages, Upload},
};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, Part, Reader},
        fits::{Fits, OutputBlock, Route},
        moments::Moments,
    },
};

/// Below this many terms the integer kernel's time hides under the upload's on an NVIDIA H100.
const WIDE: usize = 32;
/// What one multiplication and addition takes of a slow core with AVX2.
const PRODUCT_SECONDS: f64 = 0.1e-9;

/// Takes the moments of one block's parts in turn, and writes their fits. Each thread has its own.
pub(crate) trait MomentSink {
    /// The place to write the next part's moments.
    fn buffer(&mut self) -> &mut Moments;

    /// Takes the moments in the buffer. `reader` points at the output block, and `route` says where they were summed.
    fn accept(&mut self, reader: &mut Reader<'_>, part: Part<'_>, route: Route, output: &mut OutputBlock<'_>);

    /// Writes the block's fits that it has held back.
    fn flush(&mut self, _: &mut Reader<'_>, _: Route, _: &mut OutputBlock<'_>) {}
}

/// Makes a sink for one thread.
pub(crate) type NewSink<'a> = &'a (dyn Fn() -> Box<dyn MomentSink + 'a> + Sync);

/// A sink that calls a function for each part.
pub(crate) fn sink_of<'a>(visit: impl Fn(Part<'_>, &Moments, &mut OutputBlock<'_>) + 'a) -> Box<dyn MomentSink + 'a> {
    struct Visitor<F>(Moments, F);

    impl<F: Fn(Part<'_>, &Moments, &mut OutputBlock<'_>)> MomentSink for Visitor<F> {
        fn buffer(&mut self) -> &mut Moments {
            &mut self.0
        }

        fn accept(&mut self, _: &mut Reader<'_>, part: Part<'_>, _: Route, output: &mut OutputBlock<'_>) {
            self.1(part, &self.0, output);
        }
    }
    Box::new(Visitor(Moments::default(), visit))
}

impl Executor {
    /// Hands the moments of every part to a sink, which writes `fits`. Returns the stages' times if a GPU did the work;
    /// they include the kernel's own only if it is `timed`.
    pub fn moments(
        &self,
        batch: &Batch<'_>,
        fits: &mut Fits,
        new_sink: NewSink<'_>,
        timed: bool,
    ) -> Result<Option<Stages>> {
        let mut work = Summation { executor: self, batch, new_sink, timed, stages: None };
        fits.warning = self.fill(batch, &mut fits.outputs(batch.blocks()), &mut work)?;
        Ok(work.stages)
    }
}

struct Summation<'a, 'b> {
    executor: &'a Executor,
    batch: &'a Batch<'a>,
    new_sink: NewSink<'b>,
    timed: bool,
    stages: Option<Stages>,
}

/// The [`BlockWork::row_cost`] of so many terms and targets.
fn row_cost(terms: usize, targets: usize) -> (f64, f64) {
    let (terms, targets) = (terms as f64, targets as f64);
    (terms * (terms / 2.0 + targets) * PRODUCT_SECONDS, terms + targets)
}

impl BlockWork for Summation<'_, '_> {
    fn row_cost(&self) -> (f64, f64) {
        row_cost(self.batch.terms.width(), self.batch.targets.width())
    }

    fn fill(&mut self, gpu: Option<&Opened>, outputs: &mut [OutputBlock<'_>]) -> Result<()> {
        let terms = self.batch.terms.width();
        // A mean has no products for a GPU to form.
        match gpu.filter(|_| terms > 0) {
            Some(gpu) => {
                let upload = Upload::Everything(self.executor.kernel(gpu, terms >= WIDE)?);
                self.stages = Some(gpu.moments(self.batch, upload, outputs, self.timed, self.new_sink)?);
            }
            None => cpu::moments(self.batch, outputs, self.new_sink),
        }
        Ok(())
    }

    /// A few long groups have next to nothing to solve, so only the sums are formed.
    fn try_on(&self, gpu: Option<&Opened>, batch: &Batch<'_>) -> Result<()> {
        let mut trial = Summation {
            executor: self.executor,
            batch,
            new_sink: &|| sink_of(|_, _, _| {}),
            timed: false,
            stages: None,
        };
        trial.fill(gpu, &mut Fits::placeholder(batch).outputs(batch.blocks()))
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Workload, auto::Policy},
        row_cost,
    };

    #[test]
    fn auto_tries_a_gpu_only_where_it_could_pay() {
        let pays = |rows: usize, terms: usize, threads: f64, cpu_seconds: f64| {
            let (rows, (seconds, values)) = (rows as f64, row_cost(terms, 1));
            let workload = Workload { core_seconds: rows * seconds, values: rows * values, divisible: true };
            workload.saving(cpu_seconds, threads) > Policy::default().start_seconds
        };
        // However large, a narrow job is read faster than it could be sent.
        assert!(!pays(1 << 31, 8, 2.0, f64::INFINITY) && !pays(1 << 31, 8, 64.0, f64::INFINITY));
        assert!(!pays(2000, 500, 2.0, f64::INFINITY));
        assert!(pays(800_000, 256, 4.0, f64::INFINITY) && !pays(800_000, 256, 64.0, f64::INFINITY));
        assert!(pays(800_000, 256, 4.0, 1.0) && !pays(800_000, 256, 4.0, 0.45));
    }
}
