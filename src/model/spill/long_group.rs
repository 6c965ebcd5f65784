//! One group that is larger than memory. The solver reads rows a tile at a time, so its columns
//! can stay on disk.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{
    MemoryBudget,
    buckets::{Bucket, Buckets, runs},
    costs::Costs,
};
use crate::{
    base::{
        error::{Result, refuse},
        memory::SPARE,
        message::{Message, message, opt},
    },
    data::{
        design::{Context, Gather, NEVER, Order, Plan, Reach, Values, missing_lag_note},
        formula::{Expression, Lag},
        groups::Groups,
        input::Piece,
        labels::TimeUnits,
        store::{Failure, Store},
    },
    model::options::Settings,
};

/// Columns of f64, each piece's one after another.
struct OnDisk {
    store: Store,
    /// Each piece's first row, then the number of rows.
    starts: Vec<usize>,
    width: usize,
    failure: Failure,
}

impl OnDisk {
    fn new(width: usize, failure: &Failure) -> Self {
        Self { store: Store::new(0), starts: vec![0], width, failure: failure.clone() }
    }

    /// Adds a piece. `fill` writes the column with this index.
    fn push(&mut self, rows: usize, mut fill: impl FnMut(usize, &mut [f64])) -> Result<()> {
        let mut values = vec![0.0; rows];
        for column in 0..self.width {
            fill(column, &mut values);
            self.store.append(bytemuck::cast_slice(&values))?;
        }
        self.starts.push(self.starts[self.starts.len() - 1] + rows);
        Ok(())
    }

    fn read(&self, column: usize, rows: Range<usize>, out: &mut [f64]) {
        let first = self.starts.partition_point(|&start| start <= rows.start) - 1;
        for ends in self.starts[first..].windows(2).take_while(|ends| ends[0] < rows.end) {
            let (start, end) = (rows.start.max(ends[0]), rows.end.min(ends[1]));
            let at = ends[0] * self.width + column * (ends[1] - ends[0]) + (start - ends[0]);
            let own = bytemuck::cast_slice_mut(&mut out[start - rows.start..end - rows.start]);
            self.failure.note(self.store.read(8 * at as u64, own));
        }
    }
}

struct Column(Arc<OnDisk>, usize);

impl Gather for Column {
    fn read(&self, _: &Groups, rows: Range<usize>, out: &mut [f64]) {
        self.0.read(self.1, rows, out);
    }
}

/// The group's instants, for its lags. They cannot be sorted here, so they must come in order.
struct Instants {
    /// The instants and their local times, stored as the bit patterns of two f64 columns.
    disk: OnDisk,
    units: Option<TimeUnits>,
    latest: Option<i64>,
}

impl Instants {
    /// Appends the instants of a sorted piece. Returns whether they come after the earlier ones and have the same
    /// units.
    fn push(&mut self, order @ Order { instants, units, .. }: &Order) -> Result<bool> {
        let columns = [instants, order.local()];
        self.disk.push(instants.len(), |at, out| out.copy_from_slice(bytemuck::cast_slice(columns[at])))?;
        let present = &instants[..instants.partition_point(|&instant| instant != NEVER)];
        let Some(&last) = present.last() else { return Ok(true) };
        let are_alike = *self.units.get_or_insert(*units) == *units && units.are_measured();
        Ok(are_alike && self.latest.replace(last) < Some(present[0]))
    }

    /// Also returns a note if the lag finds no row.
    fn distances(&self, lag: Lag) -> Result<(OnDisk, Option<String>)> {
        let (starts, mut all) = (&self.disk.starts, OnDisk::new(1, &self.disk.failure));
        let reach = self.units.map_or(Ok(Reach::Instants(None)), |units| Reach::new(lag, units))?;
        let times = starts.windows(2).flat_map(|ends| {
            let mut instants = vec![0_i64; ends[1] - ends[0]];
            self.disk.read(
                usize::from(matches!(lag, Lag::Months(_))),
                ends[0]..ends[1],
                bytemuck::cast_slice_mut(&mut instants),
            );
            instants
        });
        let mut is_found = false;
        let mut distances = reach.distances(times.clone()).inspect(|&distance| is_found |= distance > 0);
        for ends in starts.windows(2) {
            all.push(ends[1] - ends[0], |_, out| out.fill_with(|| distances.next().unwrap_or(0).into()))?;
        }
        drop(distances);
        let first = Vec::from_iter(times.filter(|&time| time != NEVER).take(if is_found { 0 } else { 10_000 }));
        let gaps = first.windows(2).map(|pair| pair[0].abs_diff(pair[1])).collect();
        Ok((all, self.units.and_then(|units| missing_lag_note(gaps, units))))
    }
}

/// The values of a bucket that holds one group.
pub(super) fn values(
    plan: &Plan,
    settings: &Settings,
    buckets: &Buckets,
    bucket: &Bucket,
    costs: &Costs,
    budget: &MemoryBudget,
    needs_rows: bool,
) -> Result<(Values, Failure)> {
    let in_memory = |piece: Piece| {
        let pieces = buckets.prototypes().chain([piece]).collect();
        Values::new(plan, pieces, Context::Part(&buckets.known))
    };
    let mut first = in_memory(buckets.piece(&bucket.stored[..1])?.slice(0..1))?;
    let statistics = &bucket.statistics;
    let obstacles = [
        (needs_rows, message!("the table `rows`")),
        (plan.panel.is_some() && plan.keys.is_empty(), message!("{}", opt("panel"))),
        (first.levels.iter().flatten().any(|levels| !levels.truth), message!("categories")),
    ];
    let refusal = |obstacle: Message| {
        refuse!(
            "the {} rows{} need about {} MB, more than {} allows; a group that large can have a plain or weighted fit, but not {}",
            statistics.rows,
            first.groups.describe(0)?,
            (costs.of(statistics) + budget.limit.get() - budget.bytes).div_ceil(1_000_000),
            opt("memory"),
            obstacle
        )
    };
    let of_table = obstacles.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle));
    if let Some(obstacle) = of_table.or_else(|| settings.needs_memory(&plan.formula)) {
        return refusal(obstacle);
    }
    budget.limit.require(costs.of_fits(statistics, 1, 0) / 2 + SPARE, || "the fits of one group".to_owned())?;

    let is_copied = |column: &usize| plan.order != Some(*column) && first.lags.iter().all(|(_, own)| own != column);
    let copied: Vec<usize> = first.held_columns().filter(is_copied).chain(plan.order).collect();
    let failure = Failure::default();
    let mut disk = OnDisk::new(copied.len(), &failure);
    let mut instants = Instants { disk: OnDisk::new(2, &failure), units: None, latest: None };
    for run in runs(&bucket.stored) {
        let values = in_memory(buckets.piece(run)?)?;
        disk.push(values.groups.rows(), |at, out| match &values.order {
            Some(order) if plan.order == Some(copied[at]) => {
                out.iter_mut()
                    .zip(&order.instants)
                    .for_each(|(out, &at)| *out = if at == NEVER { f64::NAN } else { 0.0 });
            }
            _ => values.read(&Expression::Column(copied[at]), 0..out.len(), out),
        })?;
        if let Some(order) = &values.order
            && !instants.push(order)?
        {
            return refusal(message!(
                "a lag, unless its rows come in the strictly rising order of whole numbers, periods or times"
            ));
        }
        settings.progress.proceed()?;
    }
    let disk = Arc::new(disk);
    let mut places: HashMap<usize, (Arc<OnDisk>, usize)> =
        copied.iter().enumerate().map(|(at, &column)| (column, (Arc::clone(&disk), at))).collect();
    for &(lag, column) in &first.lags {
        let (distances, note) = instants.distances(lag)?;
        first.warnings.extend(note);
        places.insert(column, (Arc::new(distances), 0));
    }
    let elsewhere = |column| places.get(&column).map(|(disk, at)| Box::new(Column(Arc::clone(disk), *at)) as _);
    Ok((first.lengthened(plan, statistics.rows, elsewhere), failure))
}
