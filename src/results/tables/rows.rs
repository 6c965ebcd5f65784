//! The tables `rows`, with fitted values in the order of the input, and `scores`, which sums up their residuals.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rayon::prelude::*;

use super::{
    CHUNK_CELLS, Chunk, Chunks, Consumer, RowStatus, Table,
    builder::TableBuilder,
    score::{RowRequest, Score, ScoreBlock},
};
use crate::{
    base::{
        error::Result,
        parallel::{split_mut, spread},
    },
    data::{groups::Groups, labels::Match, sizes::key_bytes},
    numeric::batch::segments,
    results::summary::Summary,
};

/// The scores of a table's rows, by grouped row and then by target.
pub(crate) struct RowValues<'a> {
    pub source: RowRequest<'a>,
    scores: Vec<Score>,
    /// The intervals and diagnostics that `source` asks for.
    more: Vec<f64>,
    /// For each group, the fitted one that it is scored by.
    found: Vec<Option<Match>>,
}

impl<'a> RowValues<'a> {
    /// No row has been scored yet.
    pub fn new(source: RowRequest<'a>) -> Self {
        let (groups, targets) = (&source.values.groups, source.plan.formula.targets.len());
        let scores = rayon::iter::repeat_n(RowStatus::UnseenGroup.into(), groups.rows() * targets)
            .with_min_len(1 << 16)
            .collect();
        let more = vec![f64::NAN; groups.rows() * targets * source.more().count()];
        Self { source, scores, more, found: vec![None; groups.len()] }
    }

    fn groups(&self) -> &'a Groups {
        &self.source.values.groups
    }

    fn targets(&self) -> usize {
        self.source.plan.formula.targets.len()
    }

    /// Matches each group with itself, for scoring the rows that were fitted.
    pub fn match_own(&mut self) -> Vec<Option<Match>> {
        self.better((0..self.groups().len() as u32).map(|code| Some(Match { code, exact: true })).collect())
    }

    /// Keeps only the matches in `found` that are better than those with earlier parts. Only those groups are scored
    /// again.
    pub fn better(&mut self, mut found: Vec<Option<Match>>) -> Vec<Option<Match>> {
        let (groups, targets, more) = (self.groups(), self.targets(), self.source.more().count());
        for (group, (known, new)) in self.found.iter_mut().zip(&mut found).enumerate() {
            match (*known, *new) {
                (_, None) => {}
                (None, _) => *known = *new,
                (Some(Match { exact: true, .. }), _) => *new = None,
                (Some(_), Some(Match { exact, .. })) => {
                    let cells = groups.offsets[group] * targets..groups.offsets[group + 1] * targets;
                    self.more[cells.start * more..cells.end * more].fill(f64::NAN);
                    self.scores[cells].fill(RowStatus::UnseenGroup.into());
                    // A label that matches two fitted labels by value alone is ambiguous, and gets neither.
                    (*known, *new) = (*new, new.filter(|_| exact));
                }
            }
        }
        found
    }

    /// Splits the output into one mutable block for each of `tasks`, which are consecutive ranges of grouped rows from
    /// row 0.
    pub fn split(&mut self, tasks: &[Range<usize>]) -> Vec<ScoreBlock<'_>> {
        let (targets, more) = (self.targets(), self.source.more().count());
        let scores = split_mut(&mut self.scores, tasks.iter().map(|rows| rows.len() * targets));
        let more = split_mut(&mut self.more, tasks.iter().map(|rows| rows.len() * targets * more));
        let block =
            |((scores, more), rows): (_, &Range<usize>)| ScoreBlock { first_row: rows.start, targets, scores, more };
        scores.into_iter().zip(more).zip(tasks).map(block).collect()
    }

    /// Hands either table to `consume`. `number` gives each input row's place in the whole input, from zero.
    /// Returns the count of each status.
    pub fn emit(
        &self,
        table: Table,
        number: &(dyn Fn(usize) -> usize + Sync),
        consume: Consumer<'_>,
    ) -> Result<Summary> {
        let (groups, kept) = (self.groups(), self.source.values.kept.row_bytes());
        let cells = (6 + self.source.more().count() + (key_bytes(groups) + kept) / 8) * self.targets();
        let length = (CHUNK_CELLS / cells).max(1);
        if table == Table::Scores {
            consume(Chunks::new(0..0, segments(0..groups.len(), length), &|groups| self.sums(groups))?)?;
        } else {
            let (places, mut rows) = (places(groups), Vec::from_iter(0..groups.rows() as u32));
            rows.par_sort_by_key(|&row| number(row as usize));
            consume(Chunks::new(&[][..], rows.chunks(length), &|rows| self.chunk(rows, &places, number))?)?;
        }
        let count = |scores: &[Score]| Summary::of_rows(scores.iter().map(|score| score.status));
        Ok(spread(self.scores.chunks(1 << 16)).map(count).into_iter().fold(Summary::default(), Summary::and))
    }

    fn labels(&self) -> Vec<&'a str> {
        self.source.plan.formula.target_labels()
    }

    fn chunk(&self, rows: &[u32], places: &[u64], number: &dyn Fn(usize) -> usize) -> Result<Chunk> {
        let (RowRequest { plan, values, .. }, groups, targets) = (self.source, self.groups(), self.targets());
        let rows: Vec<usize> = rows.iter().flat_map(|&row| std::iter::repeat_n(row as usize, targets)).collect();
        let (grouped, all_targets) =
            (|| rows.iter().map(|&row| places[row] as u32 as usize), || (0..targets).cycle().take(rows.len()));
        let cells: Vec<usize> = grouped().zip(all_targets()).map(|(row, target)| row * targets + target).collect();
        let scores: Vec<Score> = cells.iter().map(|&cell| self.scores[cell]).collect();
        let ranks: Vec<usize> = rows.iter().map(|&row| number(row)).collect();

        let mut frame = TableBuilder::default();
        frame.keys(groups, rows.iter().map(|&row| (places[row] >> 32) as usize))?;
        frame.window_ends(plan, values, grouped())?;
        for (name, column) in values.kept.columns(groups, &rows)? {
            frame.key(name, column);
        }
        frame.words("target", &self.labels(), all_targets());
        frame.counts("row", ranks.iter().map(|rank| Some(rank + 1)));
        frame.floats("fitted", scores.iter().map(|score| score.fitted).collect());
        frame.floats("residual", scores.iter().map(|score| score.residual).collect());
        let more = self.source.more().count();
        for (index, name) in self.source.more().enumerate() {
            frame.floats(name, cells.iter().map(|cell| self.more[cell * more + index]).collect());
        }
        frame.words("status", &RowStatus::NAMES, scores.iter().map(|score| score.status as usize));
        Ok(Chunk { batch: frame.finish()?, ranks })
    }

    /// The table `scores` for those among some groups that have fits.
    fn sums(&self, groups: Range<usize>) -> Result<Chunk> {
        let (all, targets) = (self.groups(), self.targets());
        let is_known = |&group: &usize| {
            self.found[group].is_some()
                && all.rows_of(group).take(1).all(|row| self.scores[row * targets].status != RowStatus::UnseenGroup)
        };
        let fits: Vec<(usize, usize)> =
            groups.filter(is_known).flat_map(|group| (0..targets).map(move |target| (group, target))).collect();
        let sum = |&(group, target): &(usize, usize)| {
            let sizes = || {
                all.rows_of(group)
                    .map(|row| self.scores[row * targets + target].residual.abs())
                    .filter(|size| !size.is_nan())
            };
            // Divide by the largest residual, so that no square overflows.
            let (count, unit) = sizes().fold((0, f64::MIN_POSITIVE), |(count, unit), size| (count + 1, size.max(unit)));
            let (sum, squares) = sizes()
                .map(|size| size / unit)
                .fold((0.0, 0.0), |(sum, squares), size| (sum + size, squares + size * size));
            (count, unit * (squares / count as f64).sqrt(), unit * (sum / count as f64))
        };
        let (sums, mut frame) = (fits.iter().map(sum).collect::<Vec<_>>(), TableBuilder::default());
        frame.keys(all, fits.iter().map(|&(group, _)| group))?;
        frame.words("target", &self.labels(), fits.iter().map(|&(_, target)| target));
        frame.counts("n", sums.iter().map(|own| Some(own.0)));
        frame.floats("rmse", sums.iter().map(|own| own.1).collect());
        frame.floats("mae", sums.iter().map(|own| own.2).collect());
        Ok(Chunk { batch: frame.finish()?, ranks: fits.iter().map(|&(group, _)| group).collect() })
    }
}

/// For each input row: its group in the upper half, and its grouped row in the lower.
fn places(groups: &Groups) -> Vec<u64> {
    // Threads write to disjoint places. The atomics only make that safe without `unsafe`.
    let places: Vec<AtomicU64> = vec![0; groups.rows()].into_iter().map(AtomicU64::new).collect();
    spread(segments(0..groups.rows(), 1 << 16).filter(|rows| !rows.is_empty())).for_each(|rows| {
        let mut group = groups.group_of(rows.start);
        for ((piece, place), row) in groups.places(rows.clone()).zip(rows) {
            group += usize::from(row == groups.offsets[group + 1]);
            places[groups.starts[piece] + place].store((group as u64) << 32 | row as u64, Relaxed);
        }
    });
    places.into_iter().map(AtomicU64::into_inner).collect()
}
