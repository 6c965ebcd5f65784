//! Spreads blocks over the CPU's threads.

use std::time::{Duration, Instant};

use crate::{
    base::parallel::spread,
    numeric::{
        batch::{Batch, Part, Parts, Reader},
        fits::{Fits, Route, Sheet},
        moments::{Gram, Wanted},
        solve::{Ladder, Lanes},
        spec::PLAIN,
    },
};

/// Visits every part of the sheets' blocks, with a reader that points at its block. If the batch
/// is cancelled, the rest are passed over.
pub(crate) fn each_part(
    batch: &Batch<'_>,
    sheets: &mut [Sheet<'_>],
    visit: impl Fn(&mut Reader<'_>, &mut Gram, Part<'_>, &mut Sheet<'_>) + Sync,
) {
    each_block(batch, sheets, |Scratch { reader, parts, gram, .. }, sheet| {
        sheet.block.open(reader);
        parts.find(&sheet.block, reader);
        parts.iter().for_each(|part| visit(reader, gram, part, sheet));
    });
}

/// Fits the sheets' blocks from sums that the CPU forms.
pub(super) fn on_cpu(batch: &Batch<'_>, ladder: &Ladder<'_>, sheets: &mut [Sheet<'_>]) {
    each_block(batch, sheets, |Scratch { reader, parts, gram, lanes }, sheet| {
        if let Some(moments) = gram.across(reader, &sheet.block) {
            let (group, targets) = (sheet.block.groups.start, Vec::from_iter(sheet.block.targets.clone()));
            let part = Part::new(group, &targets);
            if !ladder.spec.is_robust() {
                return ladder.answer(part, moments, Route::Cpu, sheet);
            }
            lanes.next().copy(moments);
            sheet.block.open(reader);
            lanes.answer(ladder, reader, part, Route::Cpu, sheet);
        } else {
            sheet.block.open(reader);
            parts.find(&sheet.block, reader);
            for part in parts.iter() {
                gram.write(reader, part, lanes.next());
                lanes.answer(ladder, reader, part, Route::Cpu, sheet);
            }
        }
        lanes.finish(ladder, reader, Route::Cpu, sheet);
    });
}

/// What a thread keeps from one block to the next.
struct Scratch<'a> {
    reader: Reader<'a>,
    parts: Parts,
    gram: Gram,
    lanes: Lanes,
}

/// Visits the sheets until the batch is cancelled.
fn each_block(batch: &Batch<'_>, sheets: &mut [Sheet<'_>], visit: impl Fn(&mut Scratch<'_>, &mut Sheet<'_>) + Sync) {
    let scratch = || Scratch {
        reader: Reader::new(batch, 0..0),
        parts: Parts::default(),
        gram: Gram::cancellable(),
        lanes: Lanes::default(),
    };
    spread(sheets).map_with(scratch, |scratch, sheet| {
        if batch.progress.advance(sheet.block.fits()).is_ok() {
            visit(scratch, sheet);
        }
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
