//! The normal equations of the smaller effects, once the largest has been eliminated.
//!
//! For one further effect their matrix is a graph's Laplacian, whose exact factor is cheap if the levels are few.
//! Otherwise conjugate gradients solve them. The diagonal is all that well connected levels need, and those that
//! are not soon show it, and get a [`Laplacian`] factor for each effect, under which a chain takes no more steps.

use std::{ops::Range, sync::OnceLock};

use super::{laplacian::Laplacian, sample::Sample};
use crate::{base::progress::Progress, numeric::linalg::double_double::Real};

/// The diagonal is given up once its steps shrink the squared residual by less than this each, after the first few.
const SLOW: f64 = 0.25;
const TRIAL_STEPS: i32 = 4;

/// It is also given up before a step this long. That crosses a weak link, or follows rounding in a direction that
/// changes no row and so would grow the effects until they have no digits. A factor allows for both.
const LONG_STEP: f64 = 1e3;

const MOST_STEPS: i32 = 20_000;

/// The distinct rows of the effects, by level of the largest. A level with only one says nothing, and is left out.
struct Cells {
    /// Where each level's cells end, and the reciprocal of its weight.
    stars: Vec<(usize, f64)>,
    /// The number of other effects, and each cell's level in each.
    ways: usize,
    levels: Vec<u32>,
    weights: Vec<f64>,
}

pub(super) struct Reduced {
    cells: Cells,
    /// Each effect's levels.
    places: Vec<Range<usize>>,
    /// The reciprocal of each level's weight in the cells, or zero.
    diagonal: Vec<f64>,
    factors: OnceLock<Vec<Laplacian>>,
    /// Whether one exact factor solves them, without steps.
    pub is_direct: bool,
}

/// What solving for one column has shown.
pub(super) struct Pace {
    is_factored: bool,
    pub has_stepped: bool,
    /// The longest step: by about this much, a preconditioned residual can understate the error.
    stretch: f64,
}

impl Pace {
    pub fn new(is_factored: bool) -> Self {
        Self { is_factored, has_stepped: false, stretch: 1.0 }
    }
}

impl Cells {
    /// For one other effect with so few `levels` that each pair of levels can have a place.
    fn tabled(sample: &Sample, (largest, count): (&[u32], usize), of_row: &[u32], levels: usize) -> Self {
        let mut table = vec![0.0; count * levels];
        for (row, (&level, &other)) in largest.iter().zip(of_row).enumerate() {
            table[level as usize * levels + other as usize] += sample.weight(row);
        }
        let (mut cells, mut kept) =
            (Self { stars: Vec::new(), ways: 1, levels: vec![0; table.len()], weights: table }, 0);
        for start in (0..count * levels).step_by(levels) {
            let first = kept;
            for other in 0..levels {
                (cells.levels[kept], cells.weights[kept]) = (other as u32, cells.weights[start + other]);
                kept += usize::from(cells.weights[kept] > 0.0);
            }
            kept = cells.close(first..kept);
        }
        cells.ended(kept)
    }

    /// Ends a level that has these cells, and returns where those of the next begin.
    fn close(&mut self, own: Range<usize>) -> usize {
        if own.len() < 2 {
            return own.start;
        }
        self.stars.push((own.end, 1.0 / self.weights[own.clone()].iter().sum::<f64>()));
        own.end
    }

    fn ended(mut self, cells: usize) -> Self {
        self.levels.truncate(cells * self.ways);
        self.weights.truncate(cells);
        self
    }

    fn new(sample: &Sample, (largest, count): (&[u32], usize), others: &[(&[u32], Range<usize>)]) -> Self {
        if let [(of_row, place)] = others
            && count * place.len() <= 2 * largest.len()
        {
            return Self::tabled(sample, (largest, count), of_row, place.len());
        }
        let (ways, mut ends) = (others.len(), vec![0_u32; count]);
        largest.iter().for_each(|&level| ends[level as usize] += 1);
        ends.iter_mut().fold(0, |start, end| start + std::mem::replace(end, start));
        let (mut levels, mut weights) = (vec![0; largest.len() * ways], vec![1.0; largest.len()]);
        for (row, &level) in largest.iter().enumerate() {
            let at = ends[level as usize] as usize;
            ends[level as usize] += 1;
            for (own, (of_row, place)) in levels[at * ways..].iter_mut().zip(others) {
                *own = place.start as u32 + of_row[row];
            }
            sample.weights.get(row).inspect(|&&weight| weights[at] = weight);
        }

        // The latest cell with each level of the first of the others.
        let mut latest = vec![usize::MAX; others[0].1.end];
        let (mut cells, mut start, mut kept) = (Self { stars: Vec::new(), ways, levels, weights }, 0, 0);
        for end in ends {
            let (first, Self { levels, weights, .. }) = (kept, &mut cells);
            for row in std::mem::replace(&mut start, end as usize)..end as usize {
                let twin = &mut latest[levels[row * ways] as usize];
                if (first..kept).contains(twin)
                    && (0..ways).all(|way| levels[*twin * ways + way] == levels[row * ways + way])
                {
                    weights[*twin] += weights[row];
                } else {
                    (0..ways).for_each(|way| levels[kept * ways + way] = levels[row * ways + way]);
                    (weights[kept], *twin) = (weights[row], kept);
                    kept += 1;
                }
            }
            kept = cells.close(first..kept);
        }
        cells.ended(kept)
    }

    /// Each level's cells, with the reciprocal of their weight.
    fn stars(&self) -> impl Iterator<Item = (Range<usize>, f64)> + Clone {
        self.stars.iter().scan(0, |start, &(end, share)| Some((std::mem::replace(start, end)..end, share)))
    }

    /// Writes the matrix times `vector`. `ways` is its own, as a constant where that is possible.
    #[inline(always)]
    fn multiply(&self, ways: usize, vector: &[f64], out: &mut [f64]) {
        out.fill(0.0);
        let value = |levels: &[u32]| {
            levels[1..].iter().fold(vector[levels[0] as usize], |sum, &own| sum + vector[own as usize])
        };
        for (own, share) in self.stars() {
            let (levels, weights) = (&self.levels[own.start * ways..own.end * ways], &self.weights[own]);
            // Measured from the first cell, a vector that is large and nearly level keeps its digits.
            let (cells, base) = (|| levels.chunks_exact(ways).zip(weights), value(&levels[..ways]));
            let mean = share * cells().map(|(levels, weight)| weight * (value(levels) - base)).sum::<f64>();
            for (levels, weight) in cells() {
                let left = weight * (value(levels) - base - mean);
                levels.iter().for_each(|&level| out[level as usize] += left);
            }
        }
    }
}

impl Reduced {
    pub fn new(sample: &Sample, largest: (&[u32], usize), others: &[(&[u32], Range<usize>)]) -> Self {
        let (cells, places) =
            (Cells::new(sample, largest, others), Vec::from_iter(others.iter().map(|own| own.1.clone())));
        let mut diagonal = vec![0.0; places[places.len() - 1].end];
        let is_direct = cells.ways == 1 && Laplacian::is_cheap(diagonal.len(), cells.stars().map(|(own, _)| own.len()));
        if !is_direct {
            for (levels, weight) in cells.levels.chunks_exact(cells.ways).zip(&cells.weights) {
                levels.iter().for_each(|&level| diagonal[level as usize] += weight);
            }
            diagonal.iter_mut().filter(|weight| **weight > 0.0).for_each(|weight| *weight = weight.recip());
        }
        Self { cells, places, diagonal, factors: OnceLock::new(), is_direct }
    }

    fn factor(&self, (way, place): (usize, &Range<usize>)) -> Laplacian {
        let Cells { levels, weights, ways, .. } = &self.cells;
        let spoke = |cell: usize| (levels[cell * ways + way] - place.start as u32, weights[cell]);
        Laplacian::new(place.len(), self.cells.stars().map(|(own, _)| own.map(spoke)))
    }

    fn precondition(&self, gaps: &[f64], pace: &Pace, out: &mut Vec<f64>) {
        gaps.clone_into(out);
        if !(self.is_direct || pace.is_factored) {
            return out.iter_mut().zip(&self.diagonal).for_each(|(out, share)| *out *= share);
        }
        let factors = self.factors.get_or_init(|| self.places.iter().enumerate().map(|own| self.factor(own)).collect());
        factors.iter().zip(&self.places).for_each(|(factor, place)| factor.solve(&mut out[place.clone()]));
    }

    /// The squared length of what the effects still explain of a column that has these sums in their levels.
    pub fn distance(&self, gaps: &[f64], pace: &Pace) -> f64 {
        let mut solved = Vec::new();
        self.precondition(gaps, pace, &mut solved);
        f64::dot(gaps, &solved).abs() * pace.stretch
    }

    /// Effects that bring that distance down to `goal`. `None` if the steps run out, or are cancelled.
    pub fn solve(&self, mut gaps: Vec<f64>, goal: f64, pace: &mut Pace, progress: &Progress) -> Option<Vec<f64>> {
        let mut solved = Vec::new();
        if self.is_direct {
            self.precondition(&gaps, pace, &mut solved);
            return Some(solved);
        }
        pace.has_stepped = true;
        let [mut effects, mut direction, mut image] = [(); 3].map(|()| vec![0.0; gaps.len()]);
        let (mut last, mut allowed) = (f64::INFINITY, f64::INFINITY);
        for step in 0..MOST_STEPS {
            progress.proceed().ok()?;
            self.precondition(&gaps, pace, &mut solved);
            let size = f64::dot(&gaps, &solved);
            if size * pace.stretch <= goal {
                return Some(effects);
            }
            allowed = if step == 0 { size / SLOW.powi(TRIAL_STEPS) } else { SLOW * allowed };
            let carried = size / std::mem::replace(&mut last, size);
            direction.iter_mut().zip(&solved).for_each(|(own, solved)| *own = solved + carried * *own);
            match self.cells.ways {
                1 => self.cells.multiply(1, &direction, &mut image),
                2 => self.cells.multiply(2, &direction, &mut image),
                ways => self.cells.multiply(ways, &direction, &mut image),
            }
            let length = size / f64::dot(&direction, &image);
            if !pace.is_factored && (size > allowed || length > LONG_STEP) {
                (pace.is_factored, pace.stretch, last) = (true, 1.0, f64::INFINITY);
                continue;
            }
            // Only rounding is left, in a direction that changes no row.
            if !(length > 0.0 && length < 1e14) {
                return Some(effects);
            }
            pace.stretch = pace.stretch.max(length);
            f64::add_multiple(&mut effects, length, &direction);
            f64::add_multiple(&mut gaps, -length, &image);
        }
        None
    }
}
