//! The normal equations of the smaller effects once the largest has been eliminated: a Schur complement.
//!
//! For one further effect that matrix is a graph's Laplacian, whose exact factor is cheap if the levels are few.
//! Otherwise preconditioned conjugate gradients solve it. They start with the diagonal, which is enough for well
//! connected levels. If they converge slowly, they switch to an approximate [`Laplacian`] factor for each effect.

use std::{ops::Range, sync::OnceLock};

use super::{RowWeights, laplacian::Laplacian};
use crate::{base::progress::Progress, numeric::linalg::double_double::Real};

/// The diagonal preconditioner is kept while ‖rₖ‖² ≤ `MIN_REDUCTION`^(k - `TRIAL_STEPS`)·‖r₀‖².
const MIN_REDUCTION: f64 = 0.25;
const TRIAL_STEPS: i32 = 4;
/// It is also replaced before a step this long, which shows a small eigenvalue: levels that are weakly linked, or rounding
/// in the null space, which would grow the effects until they have no digits.
const MAX_DIAGONAL_STEP: f64 = 1e3;
const MAX_STEPS: i32 = 20_000;

/// The distinct rows of the effects, by level of the largest. A level with only one says nothing, and is left out.
struct Cells {
    /// Where each level's cells end, and the reciprocal of its weight.
    stars: Vec<(usize, f64)>,
    /// The number of other effects, and each cell's level in each.
    ways: usize,
    levels: Vec<u32>,
    weights: Vec<f64>,
}

pub(super) struct SchurComplement {
    cells: Cells,
    /// Each effect's levels.
    places: Vec<Range<usize>>,
    /// The reciprocal of each level's weight in the cells, or zero.
    diagonal: Vec<f64>,
    factors: OnceLock<Vec<Laplacian>>,
    /// Whether one exact factor solves them, without steps.
    pub is_direct: bool,
}

/// What conjugate gradients have learnt while solving for one column.
pub(super) struct Preconditioning {
    uses_factors: bool,
    pub has_iterated: bool,
    /// About the reciprocal of the least eigenvalue, by which a preconditioned residual can understate the squared error.
    longest_step: f64,
}

impl Preconditioning {
    pub fn new(uses_factors: bool) -> Self {
        Self { uses_factors, has_iterated: false, longest_step: 1.0 }
    }
}

impl Cells {
    /// For one other effect with so few `levels` that each pair of levels can have a place.
    fn tabled(row_weights: &RowWeights, (largest, count): (&[u32], usize), of_row: &[u32], levels: usize) -> Self {
        let mut table = vec![0.0; count * levels];
        for (row, (&level, &other)) in largest.iter().zip(of_row).enumerate() {
            table[level as usize * levels + other as usize] += row_weights.at(row);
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

    fn new(row_weights: &RowWeights, (largest, count): (&[u32], usize), others: &[(&[u32], Range<usize>)]) -> Self {
        if let [(of_row, place)] = others
            && count * place.len() <= 2 * largest.len()
        {
            return Self::tabled(row_weights, (largest, count), of_row, place.len());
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
            row_weights.values.get(row).inspect(|&&weight| weights[at] = weight);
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
        self.stars.iter().scan(0, |start, &(end, reciprocal)| Some((std::mem::replace(start, end)..end, reciprocal)))
    }

    /// Writes the matrix times `vector`. `ways` is its own, as a constant where that is possible.
    #[inline(always)]
    fn multiply(&self, ways: usize, vector: &[f64], out: &mut [f64]) {
        out.fill(0.0);
        let value = |levels: &[u32]| {
            levels[1..].iter().fold(vector[levels[0] as usize], |sum, &own| sum + vector[own as usize])
        };
        for (own, reciprocal) in self.stars() {
            let (levels, weights) = (&self.levels[own.start * ways..own.end * ways], &self.weights[own]);
            // Measured from the first cell, a vector that is large and nearly level keeps its digits.
            let (cells, base) = (|| levels.chunks_exact(ways).zip(weights), value(&levels[..ways]));
            let mean = reciprocal * cells().map(|(levels, weight)| weight * (value(levels) - base)).sum::<f64>();
            for (levels, weight) in cells() {
                let left = weight * (value(levels) - base - mean);
                levels.iter().for_each(|&level| out[level as usize] += left);
            }
        }
    }
}

impl SchurComplement {
    pub fn new(row_weights: &RowWeights, largest: (&[u32], usize), others: &[(&[u32], Range<usize>)]) -> Self {
        let (cells, places) =
            (Cells::new(row_weights, largest, others), Vec::from_iter(others.iter().map(|own| own.1.clone())));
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

    fn precondition(&self, residual: &[f64], state: &Preconditioning, out: &mut Vec<f64>) {
        residual.clone_into(out);
        if !(self.is_direct || state.uses_factors) {
            return out.iter_mut().zip(&self.diagonal).for_each(|(out, reciprocal)| *out *= reciprocal);
        }
        let factors = self.factors.get_or_init(|| self.places.iter().enumerate().map(|own| self.factor(own)).collect());
        factors.iter().zip(&self.places).for_each(|(factor, place)| factor.solve(&mut out[place.clone()]));
    }

    /// The squared length of what the effects still explain of a column that has these sums in their levels.
    pub fn distance(&self, residual: &[f64], state: &Preconditioning) -> f64 {
        let mut preconditioned = Vec::new();
        self.precondition(residual, state, &mut preconditioned);
        f64::dot(residual, &preconditioned).abs() * state.longest_step
    }

    /// Effects that bring that distance down to `goal`. `None` if the steps run out, or are cancelled.
    pub fn solve(
        &self,
        mut residual: Vec<f64>,
        goal: f64,
        state: &mut Preconditioning,
        progress: &Progress,
    ) -> Option<Vec<f64>> {
        let mut preconditioned = Vec::new();
        if self.is_direct {
            self.precondition(&residual, state, &mut preconditioned);
            return Some(preconditioned);
        }
        state.has_iterated = true;
        let [mut effects, mut direction, mut image] = [(); 3].map(|()| vec![0.0; residual.len()]);
        let (mut last, mut allowed) = (f64::INFINITY, f64::INFINITY);
        for step in 0..MAX_STEPS {
            progress.proceed().ok()?;
            self.precondition(&residual, state, &mut preconditioned);
            let size = f64::dot(&residual, &preconditioned);
            if size * state.longest_step <= goal {
                return Some(effects);
            }
            allowed = if step == 0 { size / MIN_REDUCTION.powi(TRIAL_STEPS) } else { MIN_REDUCTION * allowed };
            let carried = size / std::mem::replace(&mut last, size);
            direction
                .iter_mut()
                .zip(&preconditioned)
                .for_each(|(own, preconditioned)| *own = preconditioned + carried * *own);
            match self.cells.ways {
                1 => self.cells.multiply(1, &direction, &mut image),
                2 => self.cells.multiply(2, &direction, &mut image),
                ways => self.cells.multiply(ways, &direction, &mut image),
            }
            let length = size / f64::dot(&direction, &image);
            if !state.uses_factors && (size > allowed || length > MAX_DIAGONAL_STEP) {
                (state.uses_factors, state.longest_step, last) = (true, 1.0, f64::INFINITY);
                continue;
            }
            // The direction lies in the null space, so only rounding is left.
            if !(length > 0.0 && length < 1e14) {
                return Some(effects);
            }
            state.longest_step = state.longest_step.max(length);
            f64::add_multiple(&mut effects, length, &direction);
            f64::add_multiple(&mut residual, -length, &image);
        }
        None
    }
}
