//! Rolling and expanding windows: a fit that ends at each row.
//!
//! Windows run on the CPU under every device, since a step is a few merges of small moments and
//! sending those to a GPU would cost more than making them. They are fitted a chunk at a time, as
//! a table asks for them.

mod clock;
mod fitting;
mod forecast;

use std::{collections::HashMap, ops::Range};

use clock::Clock;

use crate::{
    base::{error::Result, parallel::spread},
    data::{design::Design, sizes::key_bytes},
    model::options::{Settings, Windowing},
    numeric::{
        drivers::{Check, windows::Checkpoints},
        fits::{Fit, Fits, Status},
        spec::Depth,
    },
    results::tables::Entry,
};

/// Coefficients in a chunk, unless its windows are so long that starting one would outweigh it.
const CHUNK_COEFFICIENTS: usize = 1 << 17;

/// What one takes on its way out in the longest table, beside its keys.
pub(crate) const COEFFICIENT_BYTES: usize = 256;

/// The windows of a design.
pub(crate) struct Windows<'a> {
    design: &'a Design,
    settings: &'a Settings,
    /// Whether the reference answers every window.
    by_reference: bool,
    clock: Clock<'a>,
    windowing: Windowing,
    /// Whether each row gets the last window before its own time.
    forecast: bool,
    /// Ranges of grouped rows.
    pub chunks: Vec<Range<usize>>,
    /// For expanding windows, each target's in each group inside which a chunk starts.
    checkpoints: HashMap<usize, Vec<Checkpoints>>,
    /// What stands for a window whose group has too many terms.
    overfull: Fits,
}

/// The windows that end at some rows of one group.
pub(crate) struct Run {
    pub group: usize,
    pub rows: Range<usize>,
    pub windows: Vec<Range<usize>>,
    /// For each layout among the group's targets, a "group" for each row.
    fits: Vec<(usize, Fits)>,
    pub check: Option<Check>,
}

impl Run {
    #[inline]
    fn fit(&self, row: usize, target: usize, layout: usize) -> Fit<'_> {
        let (_, fits) = self.fits.iter().find(|(own, _)| *own == layout).expect("every layout of the group was fitted");
        fits.get(row - self.rows.start, target)
    }
}

impl<'a> Windows<'a> {
    /// `None` unless the settings ask for windows.
    pub fn new(design: &'a Design, settings: &'a Settings, by_reference: bool, forecast: bool) -> Option<Self> {
        let (windowing, groups) = (settings.windowing?, &design.values.groups);
        let clock = Clock::new(design.values.order.as_ref()?, windowing);
        let (width, keys) = (design.coding.columns.len() + 1, key_bytes(groups));
        // A covariance takes about a row of a table for each of its entries.
        let coefficients = design.targets() * width * if settings.spec.depth == Depth::Covariance { width } else { 1 };
        let row_bytes = coefficients * (COEFFICIENT_BYTES + 2 * keys);
        let room = settings.reading.limit().in_chunk(groups.rows(), row_bytes).max(1);
        let most_rows = (CHUNK_COEFFICIENTS / (coefficients * (1 + keys / 128))).max(16).min(room);
        let mut chunks = Vec::new();
        let mut start = 0;
        while start < groups.rows() {
            let mut end = groups.rows().min(start + most_rows);
            let group = groups.rows_of(groups.group_of(end - 1));
            let restart = if clock.expands() { 0 } else { clock.windows(group.clone(), end - 1..end, false)[0].len() };
            end = end.max(start + room.min(2 * restart));
            if group.end < end + most_rows / 2 {
                end = group.end;
            }
            chunks.push(std::mem::replace(&mut start, end)..end);
        }
        let mut overfull = Fits::with_groups(&design.batch_of(0), &settings.spec, 1, false);
        overfull.overrule(0, 0, Status::TooManyTerms);
        let mut windows = Self {
            design,
            settings,
            by_reference,
            clock,
            windowing,
            forecast,
            chunks,
            checkpoints: HashMap::new(),
            overfull,
        };
        if clock.expands() {
            // They fail only if the job is cancelled, and then no chunk's fits are used.
            windows.checkpoints = windows.checkpoints().unwrap_or_default();
        }
        Some(windows)
    }

    /// The first row that the chunk's part of `group` has to read, if the windows expand.
    fn resume_at(&self, group: usize, first: usize) -> usize {
        let rows = self.design.values.groups.rows_of(group);
        self.clock.windows(rows, first..first + 1, true)[0].end
    }

    fn checkpoints(&self) -> Result<HashMap<usize, Vec<Checkpoints>>> {
        let (design, groups) = (self.design, &self.design.values.groups);
        let starts = self.chunks.iter().map(|chunk| (groups.group_of(chunk.start), chunk.start));
        let inside: Vec<(usize, usize)> = starts.filter(|&(group, first)| first > groups.offsets[group]).collect();
        let of_group = |starts: &[(usize, usize)]| {
            let group = starts[0].0;
            let ends = starts.iter().map(|&(_, first)| self.resume_at(group, first));
            let ends: Vec<usize> = [groups.offsets[group]].into_iter().chain(ends).collect();
            let of_target = |target: usize| {
                let batch = design.batch_of(design.place(group, target).layout);
                Checkpoints::new(&batch, self.clock.decay(), target, ends.clone())
            };
            Ok((group, spread(0..design.targets()).try_map(of_target)?))
        };
        Ok(spread(inside.chunk_by(|a, b| a.0 == b.0)).try_map(of_group)?.into_iter().collect())
    }

    /// The fits of some runs, by row and then by target.
    pub fn entries<'b>(&'b self, runs: &'b [Run]) -> impl Iterator<Item = Entry<'b>> {
        let ends = runs
            .iter()
            .flat_map(|run| run.rows.clone().zip(&run.windows).map(move |(row, window)| (run, row, window.len())));
        ends.flat_map(move |(run, row, rows)| {
            (0..self.design.targets()).map(move |target| {
                let layout = self.design.place(run.group, target).layout;
                let fit = if self.design.is_overfull(layout) {
                    self.overfull.get(0, 0)
                } else {
                    run.fit(row, target, layout)
                };
                let [group, target, layout, origin] = [run.group, target, layout, row].map(|index| index as u32);
                Entry { fit, group, target, layout, origin, rows }
            })
        })
    }
}
