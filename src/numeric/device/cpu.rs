//! Spreads blocks over the CPU's threads.

use std::time::{Duration, Instant};

use super::{NewSink, sink_of};
use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Part, Parts, Reader},
        fits::{Fits, Route, Sheet},
        moments::Gram,
    },
};

/// Visits every part of the sheets' blocks, with a reader that points at its block. If the batch
/// is cancelled, the rest are passed over.
pub(crate) fn each_part(
    batch: &Batch<'_>,
    sheets: &mut [Sheet<'_>],
    visit: impl Fn(&mut Reader<'_>, &mut Gram, Part<'_>, &mut Sheet<'_>) + Sync,
) {
    let scratch = || (Reader::new(batch, 0..0), Parts::default(), Gram::cancellable());
    spread(sheets).map_with(scratch, |(reader, parts, gram), sheet| {
        if batch.progress.advance(sheet.block.fits()).is_ok() {
            sheet.block.open(reader);
            parts.find(&sheet.block, reader);
            parts.iter().for_each(|part| visit(reader, gram, part, sheet));
        }
    });
}

/// Hands the moments of every part of the sheets' blocks to a sink, until the batch is cancelled.
pub(crate) fn moments(batch: &Batch<'_>, sheets: &mut [Sheet<'_>], new_sink: NewSink<'_>) {
    let scratch = || (Reader::new(batch, 0..0), Parts::default(), Gram::cancellable(), new_sink());
    spread(sheets).map_with(scratch, |(reader, parts, gram, sink), sheet| {
        if batch.progress.advance(sheet.block.fits()).is_err() {
            return;
        }
        let in_place = gram.across(reader, &sheet.block).map(|moments| sink.buffer().copy(moments));
        sheet.block.open(reader);
        if in_place.is_some() {
            let (group, targets) = (sheet.block.groups.start, Vec::from_iter(sheet.block.targets.clone()));
            sink.accept(reader, Part::new(group, &targets), Route::Cpu, sheet);
        } else {
            parts.find(&sheet.block, reader);
            for part in parts.iter() {
                gram.write(reader, part, sink.buffer());
                sink.accept(reader, part, Route::Cpu, sheet);
            }
        }
        sink.flush(reader, Route::Cpu, sheet);
    });
}

/// How long the batch's moments take, with nothing solved.
pub(crate) fn time_moments(batch: &Batch<'_>) -> Duration {
    let (mut fits, start) = (Fits::placeholder(batch), Instant::now());
    moments(batch, &mut fits.sheets(batch.blocks()), &|| sink_of(|_, _, _| {}));
    start.elapsed()
}
