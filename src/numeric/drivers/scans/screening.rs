//! Turns targets and candidates into what the screen takes, and counts the pairs that it rules out.

use super::{
    Request,
    basis::{Gaps, sum_of_squares},
    candidates::Candidates,
    rows::Staged,
    shared::{Shared, TASK_VALUES},
};
use crate::{
    base::{error::Result, parallel::spread, progress::Progress},
    numeric::{
        device::screen::{PANEL, Pack, Profile, QUAD, Screen, Strip, excess},
        linalg::products::{ColumnView, add_combination, dot_products},
    },
};

/// A column whose residuals are less sure than this passes with every partner. So each pair that is ruled out
/// surely has an ordinary fit, and a p-value that counts.
const MOST_ROUNDING: f64 = 1e-4;

/// For the same reason, a pair passes if its partial r² could be this much, however few its rows.
const MOST_THRESHOLD: f64 = 0.9;

pub(super) struct Screening {
    pub screen: Screen,
    /// For each row, the targets that lack it.
    lacking: Vec<u32>,
    /// The rows that the targets lack of the group's, in all.
    dropped_rows: usize,
}

impl Shared {
    /// Whether residuals with gaps of this leverage are sure enough to be ruled out.
    pub fn is_sure(&self, staged: Staged, leverage: f64) -> bool {
        // The blur counts as a rounding that is a million times coarser, which keeps out ill-conditioned fits.
        let relative = (self.basis.magnified + 1e6 * self.basis.blur) / (1.0 - leverage);
        leverage < 1.0 && 2.0 * staged.rounding + relative * staged.length < MOST_ROUNDING * staged.square.sqrt()
    }

    /// The least partial r² of a hit that lacks at least so many rows. `None` if too few rows could be left.
    pub fn threshold(&self, gaps: usize) -> Option<f64> {
        let (rows, width, least) = (self.rows.usable, self.multipliers.len(), self.least?.powi(2));
        let df = rows.checked_sub(gaps + self.basis.rank + width)? as f64;
        // Collinear covariates cost no degree of freedom, but count towards the fewest rows for a fit.
        (!self.basis.is_collinear || 2 * gaps + self.coefficients < rows).then_some(())?;
        // If any of several terms is a hit, one of their orthonormal columns has at least an even share of that r².
        Some((least / (least + df)).min(MOST_THRESHOLD) / width as f64)
    }

    /// What the screen must know of residuals. `None` if it must not judge them.
    fn profile(&self, values: &[f64], staged: Staged, gaps: usize, leverage: f64) -> Option<Profile> {
        let (rows, threshold) = (self.rows.usable, self.threshold(gaps).filter(|_| self.is_sure(staged, leverage))?);
        Some(Profile {
            threshold,
            leverage,
            gaps: gaps as f64 / rows as f64,
            excess: excess(values, staged.square, rows),
        })
    }

    pub fn screening(&self, request: Request<'_>, candidates: usize, progress: &Progress) -> Result<Screening> {
        let (width, count) = (self.multipliers.len(), self.targets.len());
        let mut pack = Pack::<PANEL>::new(self.rows.all, count);
        let strips =
            spread(pack.strips_mut().into_iter().enumerate()).at_least(TASK_VALUES.div_ceil(PANEL * self.rows.all));
        strips.for_each(|(panel, mut strip)| {
            for (lane, at) in (panel * PANEL..count.min((panel + 1) * PANEL)).enumerate() {
                let (y, leverage) = (self.target(at), self.targets[at].leverage);
                match self.profile(y.values, y.staged, y.gaps.len(), leverage) {
                    // Its gaps take their share of each of a candidate's columns.
                    Some(own) => {
                        strip.put(lane, y.values, y.staged.square, Profile { gaps: own.gaps * width as f64, ..own })
                    }
                    None => strip.exempt(lane),
                }
            }
        });
        let (mut lacking, mut dropped_rows) = (vec![0; self.rows.all], count * (self.rows.all - self.rows.usable));
        for &row in self.targets.iter().flat_map(|target| &target.gaps) {
            lacking[row as usize] += 1;
            dropped_rows += 1;
        }
        Ok(Screening {
            screen: Screen::new(&request.solver.executor, pack, candidates * width, progress)?,
            lacking,
            dropped_rows,
        })
    }

    /// Makes the one candidate that is staged orthonormal, and writes it to the pack from column `first` on.
    pub fn pack(&self, staged: &mut Candidates, gaps: &mut Gaps, strips: &mut [Strip<'_, QUAD>], first: usize) {
        let (width, height, mut shares) = (self.multipliers.len(), staged.panel.height(), Vec::new());
        let (mut profiles, is_usable) = (Vec::new(), gaps.set(&self.basis, staged.gaps(0)));
        for j in 0..width * usize::from(is_usable) {
            let (earlier, own) = staged.panel.values_mut().split_at_mut(j * height);
            let (own, earlier) = (&mut own[..height], ColumnView::contiguous(earlier, height, j));
            let mut square = self.basis.residualise(own, gaps, &mut shares);
            if j > 0 {
                dot_products(earlier, ColumnView::single(own), &mut shares);
                shares.iter_mut().zip(&staged.staged).for_each(|(share, earlier)| *share /= earlier.square);
                add_combination(own, -1.0, earlier, &shares);
                square = sum_of_squares(own);
            }
            staged.staged[j].square = square;
            profiles.extend(self.profile(own, staged.staged[j], gaps.rows.len(), gaps.leverage));
        }
        let excess = profiles.iter().map(|profile| profile.excess).sum();
        for (j, column) in (first..first + width).enumerate() {
            let (strip, lane) = (&mut strips[column / QUAD], column % QUAD);
            match profiles.len() == width {
                true => {
                    strip.put(lane, staged.panel.column(j), staged.staged[j].square, Profile { excess, ..profiles[j] })
                }
                false => strip.exempt(lane),
            }
        }
    }
}

impl Screening {
    /// The rows that the fits of a candidate with these gaps lack in all, over so many targets.
    pub fn dropped_rows(&self, gaps: &[u32], targets: usize) -> usize {
        self.dropped_rows + gaps.iter().map(|&row| targets - self.lacking[row as usize] as usize).sum::<usize>()
    }
}
