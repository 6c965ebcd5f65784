//! Cross-validation by its definition: the plain fit without each fold, and its loss on that fold.

use super::{Candidate, Chooser, FoldedRows};
use crate::{
    base::error::Result,
    numeric::{
        batch::{Batch, segments},
        estimators,
        fits::{Fit, Fits, Status},
        spec::{Depth, Glm, Kind, PLAIN, Spec},
    },
};

/// The folds that are fitted as the targets of one batch. A family has a SIMD lane for each.
pub(super) const FOLDS_AT_ONCE: usize = 16;

impl Chooser<'_> {
    /// The fits at one strength.
    pub(super) fn fit_plainly(self, batch: &Batch<'_>, strength: f64) -> Result<Fits> {
        let penalty = self.model.penalty.times(strength);
        let kind = self.model.glm.map_or(Kind::Penalised(penalty), |glm| Kind::Family(glm.penalised(penalty)));
        let mut fits = Fits::new(batch, &Spec { kind, depth: Depth::Line, ..PLAIN });
        estimators::fit(self.executor, batch, &mut fits).map(|()| fits)
    }

    /// Finds the losses that are pending for the target at this position.
    pub(super) fn fit_each_fold(self, rows: &FoldedRows<'_>, position: usize, grid: &mut [Candidate]) -> Result<()> {
        let mut pending = Vec::from_iter(grid.iter_mut().filter(|own| own.is_pending()));
        let Some(weakest) = pending.last() else { return Ok(()) };
        // Deviances under different θ cannot be compared, so all take that of the weakest penalty on all rows.
        let has_theta = self.model.glm.is_some_and(|glm| glm.has_theta());
        let weakest = has_theta.then(|| self.fit_plainly(&rows.whole(), weakest.strength)).transpose()?;
        let theta = weakest.and_then(|fits| fits.at(0).theta()).unwrap_or(f64::INFINITY);

        let (target, weights) = (&rows.sample.targets[position], rows.sample.prior_weights());
        let epsilon = rows.epsilons[rows.sample.terms.len() + position];
        for folds in segments(0..rows.folds(), FOLDS_AT_ONCE) {
            let mut masked = vec![target.clone(); folds.len()];
            folds.clone().zip(&mut masked).for_each(|(fold, values)| values[rows.rows_of(fold)].fill(f64::NAN));
            let (batch, mut last) = (rows.batch(&masked, vec![epsilon; folds.len()]), None::<Fits>);
            for candidate in &mut pending {
                let start = last.as_ref().map(Fits::estimates).filter(|_| self.model.glm.is_some());
                let fits = self.fit_plainly(&Batch { start, ..batch.clone() }, candidate.strength)?;
                for (fold, fit) in folds.clone().zip(fits.iter()) {
                    let loss = self.held_out_loss(rows, fold, fit, (target, &weights), theta);
                    candidate.loss += loss.filter(|loss| !loss.is_nan()).unwrap_or(f64::INFINITY);
                    if loss.is_none() || (fit.status() == Status::IllConditioned && candidate.status == Status::Ok) {
                        candidate.status = fit.status();
                    }
                }
                last = Some(fits);
            }
        }
        pending.into_iter().for_each(|candidate| candidate.error = 0.0);
        Ok(())
    }

    /// `None` if the fit has no estimates.
    fn held_out_loss(
        self,
        rows: &FoldedRows<'_>,
        fold: usize,
        fit: Fit<'_>,
        (target, weights): (&[f64], &[f64]),
        theta: f64,
    ) -> Option<f64> {
        let (line, held_out) = (fit.line()?, rows.rows_of(fold));
        let mut sums = vec![0.0; held_out.len()];
        for ((values, centre), slope) in rows.sample.terms.iter().zip(line.centre).zip(line.slopes) {
            if slope.abs() > 0.0 {
                sums.iter_mut()
                    .zip(&values[held_out.start..])
                    .for_each(|(sum, value)| *sum += slope * (value - centre));
            }
        }
        let of_row = |(row, sum): (usize, f64)| {
            let offset = rows.sample.offsets.get(row).copied().unwrap_or(0.0);
            let [predictor, _, residual] = line.evaluate(sum, offset, target[row], None);
            let deviance = |glm: Glm| glm.score_and_deviance(predictor, target[row], theta)[1];
            weights[row] * self.model.glm.map_or(residual * residual, deviance)
        };
        Some(held_out.zip(sums).map(of_row).sum())
    }
}
