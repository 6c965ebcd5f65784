//! The usable rows of a block's fits, copied side by side.

use super::CurveModel;
use crate::numeric::{
    batch::{Block, Reader},
    fits::Status,
    moments::Counts,
    spec::{CurveLoss, MAX_PARAMETERS, Start},
};

/// A value for each of a model's parameters, in its order.
pub(crate) type Parameters = [f64; MAX_PARAMETERS];

#[derive(Default)]
pub(crate) struct CurveRows {
    pub fits: Vec<FitRows>,
    /// For each fit the model's [columns](CurveModel::columns), one after another.
    values: Vec<f64>,
    columns: usize,
    features: Vec<f64>,
    starts: Vec<f64>,
    usable: Vec<bool>,
}

pub(crate) struct FitRows {
    pub group: usize,
    pub target: usize,
    pub counts: Counts,
    /// Why it can have no fit, if so.
    pub refusal: Option<Status>,
    /// NaN for a parameter that has no start.
    pub given: Parameters,
    /// The weighted mean of the target, and its weighted sums of squares about that and about zero.
    pub mean: f64,
    pub total_squares: f64,
    pub raw_squares: f64,
    first: usize,
}

impl CurveRows {
    pub fn read(&mut self, model: &CurveModel, block: &Block, reader: &mut Reader<'_>) {
        let (batch, all) = (reader.batch, block.rows(reader.batch));
        reader.select(block.targets.clone());
        reader.load(all.clone());
        let terms = Vec::from_iter((0..batch.terms.width()).map(|term| &reader.term(term, all.start)[..all.len()]));
        model.features.evaluate(&[], &terms, all.len(), &mut self.features);
        if let Some(columns) = batch.start_columns.as_ref().filter(|_| !all.is_empty()) {
            self.starts.resize(columns.width() * all.len(), 0.0);
            columns.0.read(0..columns.width(), all.clone(), &mut self.starts);
        }
        self.columns = model.columns();
        self.fits.clear();
        self.values.clear();
        for (group, target) in block.groups.clone().flat_map(|group| block.targets.clone().map(move |at| (group, at))) {
            let (rows, first) = (batch.rows_of(group), self.values.len());
            let within =
                |column: usize| column * all.len() + rows.start - all.start..column * all.len() + rows.end - all.start;
            reader.usable(target, rows.clone(), &mut self.usable);
            let count = self.usable.iter().filter(|&&usable| usable).count();
            let features = (0..self.columns - 2).map(|feature| &self.features[within(feature)]);
            for column in features.chain([reader.target(target, rows.start)]).chain(reader.weights(rows.start)) {
                match count == rows.len() {
                    true => self.values.extend_from_slice(&column[..count]),
                    false => self.values.extend(column.iter().zip(&self.usable).filter(|row| *row.1).map(|row| row.0)),
                }
            }
            self.values.resize(first + self.columns * count, 1.0);
            let (targets, weights) = self.values[first + (self.columns - 2) * count..].split_at_mut(count);
            let mut counts = Counts { rows: count, weight: count as f64, ..Counts::default() };
            if batch.weights.is_some() {
                (counts.weight, counts.log_weight) = (weights.iter().sum(), weights.iter().map(|w| w.ln()).sum());
                counts.negative_weight = weights.iter().any(|&weight| weight < 0.0);
            }
            let (mean, total_squares) = mean_and_squares(targets, weights, counts.weight);
            if batch.weights.is_some() {
                weights.iter_mut().for_each(|weight| *weight = weight.sqrt());
            }
            let is_invalid = model.loss == CurveLoss::Poisson && targets.iter().any(|&count| count < 0.0);
            let refusal = Status::of_counts(counts, model.width()).or(is_invalid.then_some(Status::InvalidTarget));
            let mut given = [f64::NAN; MAX_PARAMETERS];
            for (at, start) in model.given.iter().enumerate() {
                let value = match *start {
                    Start::Search => None,
                    Start::Number(value) => Some(value),
                    Start::Column(column) => self
                        .starts
                        .get(within(column))
                        .and_then(|values| values.iter().copied().find(|v| v.is_finite())),
                };
                given[at] = value.map_or(f64::NAN, |value| model.clamp(at, value));
            }
            let raw_squares = total_squares + counts.weight * mean * mean;
            self.fits.push(FitRows { group, target, counts, refusal, given, mean, total_squares, raw_squares, first });
        }
    }

    /// A fit's features, then its target, and then the roots of its weights.
    pub fn columns(&self, fit: usize) -> std::slice::ChunksExact<'_, f64> {
        let FitRows { first, counts: Counts { rows, .. }, .. } = self.fits[fit];
        self.values[first..][..self.columns * rows].chunks_exact(rows.max(1))
    }
}

/// The sums are taken about the first target, so that a constant one has no spread at all.
fn mean_and_squares(targets: &[f64], weights: &[f64], weight: f64) -> (f64, f64) {
    let (shift, rows) = (targets.first().copied().unwrap_or(0.0), || targets.iter().zip(weights));
    let offset = rows().map(|(target, weight)| weight * (target - shift)).sum::<f64>() / weight;
    (shift + offset, rows().map(|(target, weight)| weight * (target - shift - offset).powi(2)).sum())
}
