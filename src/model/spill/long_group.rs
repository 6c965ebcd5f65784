//! One group that is larger than memory. The solver reads rows a tile at a time, so its columns
//! can stay on disk.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    Room,
    buckets::{Bucket, Buckets, runs},
    costs::Costs,
};
use crate::{
    base::{
        error::{Error, Result, refuse},
        memory::SPARE,
    },
    data::{
        design::{Context, Gather, Numbers, Plan, Values},
        formula::Expression,
        groups::Groups,
        input::Piece,
        store::Store,
    },
    model::options::Settings,
};

/// The columns as f64, each piece's one after another.
pub(super) struct OnDisk {
    store: Store,
    /// Each piece's first row, then the number of rows.
    starts: Vec<usize>,
    width: usize,
    /// Reading has no way to fail, so the first failure waits here.
    failure: Mutex<Option<Error>>,
}

impl OnDisk {
    pub fn check(&self) -> Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

struct Column(Arc<OnDisk>, usize);

impl Gather for Column {
    fn read(&self, _: &Groups, rows: Range<usize>, out: &mut [f64]) {
        let Self(disk, column) = self;
        let first = disk.starts.partition_point(|&start| start <= rows.start) - 1;
        for ends in disk.starts[first..].windows(2).take_while(|ends| ends[0] < rows.end) {
            let (start, end) = (rows.start.max(ends[0]), rows.end.min(ends[1]));
            let at = ends[0] * disk.width + column * (ends[1] - ends[0]) + (start - ends[0]);
            if let Err(error) =
                disk.store.read(8 * at as u64, bytemuck::cast_slice_mut(&mut out[start - rows.start..end - rows.start]))
            {
                disk.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            }
        }
    }
}

/// The values of a bucket that holds one group.
pub(super) fn values(
    plan: &Plan,
    settings: &Settings,
    buckets: &Buckets,
    bucket: &Bucket,
    (costs, room): (&Costs, &Room),
    needs_rows: bool,
) -> Result<(Values, Arc<OnDisk>)> {
    let in_memory = |piece: Piece| {
        let pieces = buckets.prototypes().chain([piece]).collect();
        Values::new(plan, pieces, Context::Part(&buckets.known))
    };
    let first = in_memory(buckets.piece(&bucket.stored[..1])?.slice(0..1))?;
    let tally = &bucket.tally;
    let obstacles = [
        (needs_rows, "the table `rows`"),
        (settings.windowing.is_some(), "--window"),
        (settings.spec.is_robust(), "robust errors"),
        (settings.spec.resampling.is_some(), "--permutations"),
        (first.levels.iter().any(Option::is_some), "categories"),
    ];
    if let Some((_, obstacle)) = obstacles.into_iter().find(|(applies, _)| *applies) {
        refuse!(
            "the {} rows{} need about {} MB, more than --memory allows; a group that large can have a plain or weighted fit, but not {obstacle}",
            tally.rows,
            first.groups.describe(0)?,
            (costs.of(tally) + room.limit.get() - room.bytes).div_ceil(1_000_000),
        );
    }
    room.limit.require(costs.of_fits(tally, 1, 0) / 2 + SPARE, || "the fits of one group".to_owned())?;

    let numeric: Vec<usize> = (0..plan.needs.len()).filter(|need| !plan.keys.contains(need)).collect();
    let mut disk = OnDisk { store: Store::new(0), starts: vec![0], width: numeric.len(), failure: Mutex::default() };
    for run in runs(&bucket.stored) {
        let values = in_memory(buckets.piece(run)?)?;
        let mut column = vec![0.0; values.groups.rows()];
        for &need in &numeric {
            values.read(&Expression::Column(need), 0..column.len(), &mut column);
            disk.store.append(bytemuck::cast_slice(&column))?;
        }
        disk.starts.push(disk.starts[disk.starts.len() - 1] + column.len());
    }
    let disk = Arc::new(disk);
    let column = |need: usize| {
        let column = Column(Arc::clone(&disk), numeric.binary_search(&need).ok()?);
        Some(Numbers { pieces: Box::new(column), epsilon: first.epsilon(&Expression::Column(need)), seal: None })
    };
    let columns = (0..plan.needs.len()).map(column).collect();
    let groups = Groups { offsets: [0, tally.rows].into(), starts: vec![0, tally.rows], ..first.groups };
    Ok((Values::of_columns(groups, columns, first.levels), disk))
}
