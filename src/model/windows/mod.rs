//! Rolling and expanding windows: a fit that ends at each row, or at the last row of each step.
//!
//! This module finds each row's window on its group's time line, and cuts the rows into chunks, which are fitted as a
//! table asks for them. The fits are made by [`crate::numeric::drivers::windows`], on the CPU under every device.

mod bounds;
mod fitting;
mod forecast;

use std::{collections::HashMap, ops::Range};

use bounds::WindowBounds;

use crate::{
    base::{error::Result, parallel::spread},
    data::{design::Design, sizes::key_bytes},
    model::options::{Settings, Windowing},
    numeric::{
        device::Device,
        drivers::{Check, Solver, windows::Checkpoints},
        fits::{Fits, Status},
        spec::Depth,
    },
    results::tables::Entry,
};

/// Coefficients in a chunk, unless its windows are so long that starting one would outweigh it.
const CHUNK_COEFFICIENTS: usize = 1 << 17;

/// Rows in a chunk, where a step leaves them few windows. More would keep threads idle.
const CHUNK_ROWS: usize = 1 << 18;

/// The bytes that a coefficient takes in the longest table, apart from its keys.
pub(crate) const COEFFICIENT_BYTES: usize = 256;

/// The windows of a design.
pub(crate) struct Windows<'a> {
    design: &'a Design,
    settings: &'a Settings,
    /// For the CPU or the reference.
    solver: Solver,
    bounds: WindowBounds<'a>,
    windowing: Windowing,
    /// Whether each row gets the last window before its own time.
    forecast: bool,
    /// Ranges of grouped rows.
    pub chunks: Vec<Range<usize>>,
    /// For expanding windows, those of each target, by group and layout, wherever a chunk starts inside a group.
    checkpoints: HashMap<(usize, usize), Vec<Checkpoints>>,
    /// The fit of any window whose group has too many terms.
    overfull: Fits,
}

/// The windows that end at some rows of one group.
pub(crate) struct WindowRun {
    pub group: usize,
    pub rows: Range<usize>,
    /// The row that each window belongs to. One for a forecast also serves the rows before the next one's.
    origins: Vec<usize>,
    pub windows: Vec<Range<usize>>,
    /// For each layout among the group's targets, the fits of its targets, with a group for each window.
    fits: Vec<Fits>,
    /// For each target, the index in `fits` and its position there. `None` if it has too many terms.
    places: Vec<Option<(usize, usize)>>,
    pub check: Option<Check>,
}

impl<'a> Windows<'a> {
    /// `None` unless the settings ask for windows.
    pub fn new(design: &'a Design, settings: &'a Settings, device: Device, forecast: bool) -> Option<Self> {
        let (windowing, groups) = (settings.windowing?, &design.values.groups);
        let bounds = WindowBounds::new(design.values.order.as_ref()?, groups, windowing);
        let (width, keys) = (design.coding.columns.len() + 1, key_bytes(groups));
        // A covariance takes about a row of a table for each of its entries.
        let coefficients = design.targets() * width * if settings.spec.depth == Depth::Covariance { width } else { 1 };
        let row_bytes = coefficients * (COEFFICIENT_BYTES + 2 * keys);
        let room = settings.reading.limit().in_chunk(groups.rows(), row_bytes).max(1);
        let max_rows = (CHUNK_COEFFICIENTS / (coefficients * (1 + keys / 128))).max(16).min(room);
        let mut chunks = Vec::new();
        let mut start = 0;
        while start < groups.rows() {
            let mut end = groups.rows().min(bounds.reach(start, max_rows, CHUNK_ROWS));
            let group = groups.rows_of(groups.group_of(end - 1));
            let restart = end - if bounds.expands() { end } else { bounds.start_of(group.start..end, end - 1) };
            end = end.max(bounds.reach(start, room, 2 * restart));
            if group.end <= bounds.reach(end, max_rows / 2, CHUNK_ROWS / 2) {
                end = group.end;
            }
            chunks.push(std::mem::replace(&mut start, end)..end);
        }
        let mut overfull = Fits::with_groups(&design.batch_of(0), &settings.spec, 1, false);
        overfull.overrule(0, 0, Status::TooManyTerms);
        let mut windows = Self {
            design,
            settings,
            solver: Solver::new(device.without_gpu()),
            bounds,
            windowing,
            forecast,
            chunks,
            checkpoints: HashMap::new(),
            overfull,
        };
        if windows.bounds.expands() {
            // They fail only if the job is cancelled, and then no chunk's fits are used.
            windows.checkpoints = windows.checkpoints().unwrap_or_default();
        }
        Some(windows)
    }

    /// The first row that the chunk's part of `group` has to read, if the windows expand.
    fn resume_at(&self, group: usize, first: usize) -> usize {
        let rows = self.design.values.groups.rows_of(group);
        self.bounds.windows(rows, first..first + 1, true).1[0].end
    }

    fn checkpoints(&self) -> Result<HashMap<(usize, usize), Vec<Checkpoints>>> {
        let (design, groups) = (self.design, &self.design.values.groups);
        let starts = self.chunks.iter().map(|chunk| (groups.group_of(chunk.start), chunk.start));
        let inside: Vec<(usize, usize)> = starts.filter(|&(group, first)| first > groups.offsets[group]).collect();
        let by_group = inside.chunk_by(|a, b| a.0 == b.0);
        let tasks = by_group
            .flat_map(|starts| design.targets_by_layout(starts[0].0).into_iter().map(move |layout| (starts, layout)));
        let sum = |starts: &[(usize, usize)], layout: usize, targets: Vec<usize>| {
            let (group, batch) = (starts[0].0, design.batch_of(layout));
            let ends = starts.iter().map(|&(_, first)| self.resume_at(group, first));
            let ends: Vec<usize> = [groups.offsets[group]].into_iter().chain(ends).collect();
            let of_target = |target| Checkpoints::new(&batch, self.bounds.decay(), target, ends.clone());
            Ok(((group, layout), spread(targets).try_map(of_target)?))
        };
        Ok(spread(tasks).try_map(|(starts, (layout, targets))| sum(starts, layout, targets))?.into_iter().collect())
    }

    /// The fits of some runs, by row and then by target.
    pub fn entries<'b>(&'b self, runs: &'b [WindowRun]) -> impl Iterator<Item = Entry<'b>> {
        let windows = runs.iter().flat_map(|run| (0..run.windows.len()).map(move |window| (run, window)));
        windows.flat_map(move |(run, window)| {
            let (row, rows) = (run.origins[window], run.windows[window].len());
            (0..self.design.targets()).map(move |target| {
                let layout = self.design.place(run.group, target).layout;
                let fit = match run.places[target] {
                    Some((index, position)) => run.fits[index].get(window, position),
                    None => self.overfull.get(0, 0),
                };
                let [group, target, layout, origin] = [run.group, target, layout, row].map(|index| index as u32);
                Entry { fit, group, target, layout, origin, rows }
            })
        })
    }
}
