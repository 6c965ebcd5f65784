//! Spreads blocks over the CPU's threads.

use std::time::{Duration, Instant};

use super::{NewSink, sink_of};
use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Part, Parts, Reader},
        fits::{Fits, OutputBlock, Route},
        moments::Accumulator,
    },
};

/// Visits every part of the output blocks, with a reader that points at its block. If the batch
/// is cancelled, the rest are passed over.
pub(crate) fn each_part(
    batch: &Batch<'_>,
    outputs: &mut [OutputBlock<'_>],
    visit: impl Fn(&mut Reader<'_>, &mut Accumulator, Part<'_>, &mut OutputBlock<'_>) + Sync,
) {
    let scratch = || (Reader::new(batch, 0..0), Parts::default(), Accumulator::cancellable());
    spread(outputs).map_with(scratch, |(reader, parts, gram), output| {
        if batch.progress.advance(output.block.fits()).is_ok() {
            output.block.open(reader);
            parts.find(&output.block, reader);
            parts.iter().for_each(|part| visit(reader, gram, part, output));
        }
    });
}

/// Hands the moments of every part of the output blocks to a sink, until the batch is cancelled.
pub(crate) fn moments(batch: &Batch<'_>, outputs: &mut [OutputBlock<'_>], new_sink: NewSink<'_>) {
    let scratch = || (Reader::new(batch, 0..0), Parts::default(), Accumulator::cancellable(), new_sink());
    spread(outputs).map_with(scratch, |(reader, parts, gram, sink), output| {
        if batch.progress.advance(output.block.fits()).is_err() {
            return;
        }
        let in_place = gram.of_row_major(reader, &output.block).map(|moments| sink.buffer().copy(moments));
        output.block.open(reader);
        if in_place.is_some() {
            let (group, targets) = (output.block.groups.start, Vec::from_iter(output.block.targets.clone()));
            sink.accept(reader, Part::new(group, &targets), Route::Cpu, output);
        } else {
            parts.find(&output.block, reader);
            for part in parts.iter() {
                gram.write(reader, part, sink.buffer());
                sink.accept(reader, part, Route::Cpu, output);
            }
        }
        sink.flush(reader, Route::Cpu, output);
    });
}

/// How long the batch's moments take, with nothing solved.
pub(crate) fn time_moments(batch: &Batch<'_>) -> Duration {
    let (mut fits, start) = (Fits::placeholder(batch), Instant::now());
    moments(batch, &mut fits.outputs(batch.blocks()), &|| sink_of(|_, _, _| {}));
    start.elapsed()
}
