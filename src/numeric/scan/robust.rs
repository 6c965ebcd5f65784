//! Robust errors for a candidate's terms. By Frisch and Waugh's theorem, those need only the residuals of its columns.

use nalgebra::DMatrix;

use super::{
    basis::{Basis, subtract},
    pair::{Candidate, Pairs, Solved, Target},
    panel::Panel,
    rows::Rows,
};
use crate::{
    base::vectors::{add_multiple, vectorised},
    numeric::{
        inference::robust::{Sandwich, Scheme, Scores},
        solve::TOLERANCE,
    },
};

/// Keeps what depends only on the fit's rows, or only on those and the candidate.
#[derive(Default)]
pub(super) struct Robust {
    /// The gaps for which `scheme`, `usable` and `slack` hold.
    gaps: Vec<u32>,
    scheme: Option<Scheme>,
    usable: Vec<u32>,
    /// One less each row's leverage under the covariates, if the scheme needs it.
    slack: Vec<f64>,
    /// Which of the pairs' factors `whitened` comes from.
    factor: usize,
    /// The candidate's orthonormal residuals.
    whitened: Panel,
    residuals: Vec<f64>,
    shares: Vec<f64>,
    scores: Scores,
}

impl Robust {
    /// Replaces the errors of the pair that has just been solved, unless the new ones could have under 9 digits.
    pub fn apply(
        &mut self,
        (rows, basis): (&Rows, &Basis),
        pairs: &mut Pairs,
        (x, y): (&Candidate<'_>, Target<'_>),
        solved: Solved,
        scheme: impl FnOnce() -> Option<Scheme>,
    ) -> Option<Solved> {
        let (width, rank, axis) = (x.staged.len(), basis.rank, |axis| basis.axis(axis));
        if self.scheme.is_none() || self.gaps != pairs.gaps.rows {
            self.turn_to(rows, basis, pairs, scheme()?);
        }
        let Self { scheme, usable, slack, whitened, residuals, shares, scores, .. } = self;
        let mut residualise = |values: &[f64], column: usize, out: &mut [f64]| {
            out.copy_from_slice(values);
            // A target is a residual already, unless the candidate brings more gaps.
            if column < width || y.gaps != pairs.gaps.rows {
                shares.clear();
                shares.extend_from_slice(&pairs.shares[column * rank..][..rank]);
                pairs.gaps.unwhiten(shares);
                subtract(out, shares, &axis, &pairs.gaps.rows);
            }
        };
        residuals.resize(y.values.len(), 0.0);
        if std::mem::replace(&mut self.factor, pairs.factors) != pairs.factors {
            whitened.reset(rows.all, width);
            for i in 0..width {
                residualise(x.panel.column(x.first + i), i, residuals);
                (i..width).for_each(|j| add_multiple(whitened.column_mut(j), pairs.whitener[j * width + i], residuals));
            }
        }
        residualise(y.values, width, residuals);

        let scheme = scheme.as_ref()?;
        let mut sandwich = Sandwich::new(scheme, DMatrix::from_row_slice(width, width, &pairs.whitener));
        let pick = |values: &[f64], out: &mut Vec<f64>| match usable.len() == rows.all {
            true => out.extend_from_slice(&values[..rows.all]),
            false => out.extend(usable.iter().map(|&row| values[row as usize])),
        };
        [&mut scores.basis, &mut scores.residuals].into_iter().for_each(Vec::clear);
        vectorised(
            #[inline(always)]
            || {
                for (j, share) in pairs.projection.iter().enumerate() {
                    add_multiple(residuals, -share, whitened.column(j));
                    pick(whitened.column(j), &mut scores.basis);
                }
                pick(residuals, &mut scores.residuals);
                if scheme.needs_leverage() {
                    scores.find_slack();
                    scores.slack.iter_mut().zip(&*usable).for_each(|(own, &row)| *own += slack[row as usize] - 1.0);
                }
                sandwich.add(scores);
            },
        );
        let errors = sandwich.beside(rank).finish()?;
        let doubt = (solved.fitted_doubt + pairs.doubt() * errors.scale) / errors.least_slack;
        for (j, (variance, magnitude)) in errors.variances.iter().zip(&errors.magnitudes).enumerate() {
            let std_error = variance.sqrt();
            let keeps_digits = pairs.spreads[j] * doubt * magnitude.sqrt() <= TOLERANCE * variance
                && pairs.spreads[j] * solved.fitted_doubt <= TOLERANCE * pairs.estimates[j].abs().max(std_error);
            pairs.std_errors[j] = (variance.is_normal() && keeps_digits).then_some(std_error)?;
        }
        Some(Solved { df: scheme.clusters().map_or(solved.df, |clusters| clusters as f64 - 1.0), ..solved })
    }

    fn turn_to(&mut self, rows: &Rows, basis: &Basis, pairs: &Pairs, scheme: Scheme) {
        self.gaps.clone_from(&pairs.gaps.rows);
        let mut gaps = self.gaps.iter().peekable();
        self.usable.clear();
        let all = (0..rows.all as u32).filter(|&row| rows.roots()[row as usize] > 0.0);
        self.usable.extend(all.filter(|row| gaps.next_if_eq(&row).is_none()));
        if scheme.needs_leverage() {
            self.slack = vec![1.0; rows.all];
            for axis in 0..basis.rank {
                let mut shares: Vec<f64> = (0..basis.rank).map(|other| f64::from(other == axis)).collect();
                let mut whitened = vec![0.0; rows.all];
                pairs.gaps.unwhiten(&mut shares);
                subtract(&mut whitened, &shares[..=axis], &|axis| basis.axis(axis), &[]);
                self.slack.iter_mut().zip(whitened).for_each(|(slack, value)| *slack -= value * value);
            }
        }
        self.scheme = Some(scheme);
    }
}
