//! Spreads blocks over the CPU's threads.

use std::time::{Duration, Instant};

use rayon::prelude::*;

use crate::numeric::{
    batch::{Batch, Part, Parts, Reader},
    fits::{Fits, Route, Sheet},
    moments::{Gram, Wanted},
    solve::Ladder,
    spec::PLAIN,
};

/// Visits every part of the sheets' blocks, with a reader that points at its block. If the batch
/// is cancelled, the rest are passed over.
pub(crate) fn each_part(
    batch: &Batch<'_>,
    sheets: &mut [Sheet<'_>],
    visit: impl Fn(&mut Reader<'_>, &mut Gram, Part<'_>, &mut Sheet<'_>) + Sync,
) {
    let scratch = || (Reader::new(batch, 0..0), Parts::default(), Gram::default());
    sheets.par_iter_mut().for_each_init(scratch, |(reader, parts, gram), sheet| {
        if batch.progress.advance(sheet.block.fits()).is_err() {
            return;
        }
        sheet.block.open(reader);
        parts.find(&sheet.block, reader);
        for part in parts.iter() {
            visit(reader, gram, part, sheet);
        }
    });
}

/// Fits the sheets' blocks from sums that the CPU forms.
pub(super) fn on_cpu(batch: &Batch<'_>, ladder: &Ladder<'_>, sheets: &mut [Sheet<'_>]) {
    each_part(batch, sheets, |reader, gram, part, sheet| {
        ladder.answer(part, gram.of(reader, part, Wanted::All), Route::Cpu, sheet);
    });
}

/// How long the batch's moments take, with nothing solved.
pub(super) fn time_moments(batch: &Batch<'_>, wanted: Wanted) -> Duration {
    let mut fits = Fits::new(batch, &PLAIN);
    let start = Instant::now();
    each_part(batch, &mut fits.sheets(batch.blocks()), |reader, gram, part, _| {
        std::hint::black_box(gram.of(reader, part, wanted));
    });
    start.elapsed()
}
