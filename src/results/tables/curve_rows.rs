//! Fitted values of a curve. Its Jacobian takes the place of the design in bands and diagnostics.

use std::ops::Range;

use super::{
    Entry, RowScorer,
    score::{RowStatus, Score, ScoreBlock},
};

impl RowScorer<'_> {
    /// Scores `rows`, which are loaded, with a fit's best curve.
    pub(super) fn score_curve(&mut self, entry: &Entry<'_>, rows: Range<usize>, out: &mut ScoreBlock<'_>) {
        let (target, length, first) = (entry.target as usize, self.rows.len(), rows.start - self.rows.start);
        let inputs = Vec::from_iter(self.terms.chunks_exact(length).map(|input| &input[first..][..rows.len()]));
        let (parameters, more) = (entry.fit.best_curve(), out.more.len() / out.scores.len());
        if let Some((program, parameters)) = self.curve.as_ref().zip(parameters) {
            program.evaluate(parameters, &inputs, rows.len(), &mut self.column);
        }
        let has_inputs = Vec::from_iter((0..rows.len()).map(|at| inputs.iter().all(|input| input[at].is_finite())));
        for (index, row) in rows.clone().enumerate() {
            let (cell, place) = (target * length + first + index, (row - out.first_row) * out.targets + target);
            out.scores[place] = match parameters.map(|_| self.column[index]) {
                _ if !has_inputs[index] => RowStatus::MissingTerm.into(),
                None => RowStatus::NoFit.into(),
                Some(fitted) if !fitted.is_finite() => RowStatus::NotEstimable.into(),
                Some(fitted) => {
                    let (value, weight) = (self.targets[cell], self.weights.get(cell).copied().unwrap_or(1.0));
                    let is_left_out = !value.is_finite() || (self.source.only_usable && weight.is_nan());
                    let residual = if is_left_out { f64::NAN } else { value - fitted };
                    if more > 0 {
                        self.centred.clear();
                        self.centred.extend(self.column[index..].iter().step_by(rows.len()).skip(1));
                        let out = &mut out.more[place * more..][..more];
                        self.write_diagnostics(&entry.fit, [fitted, value, residual, weight], out);
                    }
                    Score { fitted, residual, status: RowStatus::Ok }
                }
            };
        }
    }
}
