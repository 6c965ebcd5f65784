//! voom's weights: the precision of each log count, from the trend of the genes' variances with their mean counts.

use std::ops::Range;

use super::{counts::GroupCounts, lowess::Lowess, tmm};
use crate::{
    base::{
        error::Result,
        parallel::spread,
        progress::Progress,
        vectors::{add_multiple, dot},
    },
    numeric::{
        batch::{Batch, Columns, Part, Slices},
        inference::leverage::add_leverages,
        reference::{Qr, ScaledRows},
    },
};

/// The share of the genes from which each point of the trend is fitted.
const SPAN: f64 = 0.5;

/// The values that one thread takes at a time.
const TASK_VALUES: usize = 1 << 13;

/// What the weighted fit of one group reads.
pub(super) struct WeightedLogCounts {
    /// For each target, its place among the genes that are kept.
    places: Vec<Option<usize>>,
    /// The usable rows, counted from the group's first.
    rows: Vec<usize>,
    /// The log₂ counts per million in those rows, and their weights, for one gene after another.
    pub log_counts: Vec<f64>,
    pub weights: Vec<f64>,
}

impl WeightedLogCounts {
    pub fn new(mut group: GroupCounts, progress: &Progress) -> Result<Self> {
        let samples = group.sample.rows();
        let rows = match &group.sample.has_row {
            Some(has_row) => (0..has_row.len()).filter(|&row| has_row[row]).collect(),
            None => (0..samples).collect(),
        };
        if samples == 0 || group.sample.has_negative_weight() {
            // The weighted fit gives such a group its status.
            let (places, [log_counts, weights]) = (vec![Some(0); group.targets], [(); 2].map(|()| vec![1.0; samples]));
            return Ok(Self { places, rows, log_counts, weights });
        }
        // As in edgeR, these leverages are unweighted and always have an intercept.
        let mut leverages = vec![0.0; samples];
        add_leverages(&mut leverages, &orthonormal_basis(&group, true, &[], progress)?);
        let mut kept = group.keep_expressed(leverages.into_iter().fold(0.0, f64::max));
        if kept.len() < 2 || group.totals.contains(&0.0) {
            kept.clear();
        }
        let mut places = vec![None; group.targets];
        kept.iter().enumerate().for_each(|(place, &gene)| places[gene] = Some(place));
        let (log_counts, weights) = if kept.is_empty() { Default::default() } else { weigh(group, progress)? };
        Ok(Self { places, rows, log_counts, weights })
    }

    pub fn samples(&self) -> usize {
        self.rows.len()
    }

    /// The targets that have too few counts.
    pub fn left_out(&self) -> Vec<usize> {
        (0..self.places.len()).filter(|&target| self.places[target].is_none()).collect()
    }

    /// Writes some targets' values in some of the group's rows, or NaN where there are none.
    pub fn read(&self, pick: fn(&Self) -> &[f64], targets: Range<usize>, rows: Range<usize>, out: &mut [f64]) {
        out.fill(f64::NAN);
        let [first, end] = [rows.start, rows.end].map(|limit| self.rows.partition_point(|&row| row < limit));
        for (place, out) in self.places[targets].iter().zip(out.chunks_exact_mut(rows.len())) {
            let values = place.map_or(&[][..], |place| &pick(self)[place * self.samples()..][first..end]);
            values.iter().zip(&self.rows[first..]).for_each(|(&value, row)| out[row - rows.start] = value);
        }
    }
}

/// The log₂ counts per million of at least two genes, and their weights.
fn weigh(group: GroupCounts, progress: &Progress) -> Result<(Vec<f64>, Vec<f64>)> {
    let basis = orthonormal_basis(&group, group.intercept, &group.sample.weights, progress)?;
    let roots = Vec::from_iter(group.sample.prior_weights().into_iter().map(f64::sqrt));
    let (samples, sizes) = (roots.len(), tmm::library_sizes(&group.counts, &group.totals));
    let log_sizes = Vec::from_iter(sizes.iter().map(|size| ((size + 1.0) / 1e6).log2()));
    let (df, genes_in_task) = (samples - basis.len() / samples, TASK_VALUES.div_ceil(samples));

    // The first fit leaves each value's fitted log count in the place of its weight.
    let (mut weights, mut log_counts) = (vec![0.0; group.counts.len()], group.counts);
    let genes = log_counts.chunks_exact_mut(samples).zip(weights.chunks_exact_mut(samples));
    let points = spread(genes).at_least(genes_in_task).map_with(
        || vec![0.0; samples],
        |residuals, (values, fitted)| {
            values.iter_mut().for_each(|value| *value = (*value + 0.5).log2());
            let mean = values.iter().sum::<f64>() / samples as f64;
            add_multiple(values, -1.0, &log_sizes);
            (0..samples).for_each(|at| residuals[at] = values[at] * roots[at]);
            for column in basis.chunks_exact(samples) {
                let coordinate = dot(column, residuals);
                add_multiple(residuals, -coordinate, column);
            }
            (0..samples).for_each(|at| fitted[at] = values[at] - residuals[at] / roots[at] + log_sizes[at]);
            // The trend is of the root of the standard deviation, whose distribution is nearly symmetric.
            [mean, (dot(residuals, residuals) / df as f64).sqrt().sqrt()]
        },
    );
    progress.proceed()?;
    let trend = (df > 0).then(|| Lowess::new(points, SPAN));
    spread(weights.chunks_mut(TASK_VALUES)).for_each(|values| {
        values.iter_mut().for_each(|value| *value = trend.as_ref().map_or(1.0, |trend| trend.at(*value).powi(-4)));
    });
    // A trend of zero, as of libraries that are all the same, gives no weights.
    if !weights.iter().all(|weight| weight.is_normal()) {
        weights.fill(1.0);
    }
    Ok((log_counts, weights))
}

/// An orthonormal basis of the design under these weights, which may be empty: one column after another.
fn orthonormal_basis(group: &GroupCounts, intercept: bool, weights: &[f64], progress: &Progress) -> Result<Vec<f64>> {
    let terms = Slices::new(group.sample.terms.iter().map(Vec::as_slice).collect()).rounded_to(group.epsilons.clone());
    let weights = (!weights.is_empty()).then(|| weights.into());
    let batch = Batch { intercept, weights, ..Batch::new(Columns::new(terms), &group.totals)?.watched(progress) };
    let rows = ScaledRows::new(&batch, Part::ONLY)?;
    let (design, samples) = (Qr::new(&rows)?, group.totals.len());
    let (mut basis, mut sample) = (vec![0.0; design.kept.len() * samples], 0);
    for chunk in rows.chunks() {
        for (row, weight) in chunk.weights.iter().enumerate() {
            let values = design.in_basis(&Vec::from_iter(rows.row(&chunk, row, &design.kept))) * weight.sqrt();
            values.iter().enumerate().for_each(|(column, &value)| basis[column * samples + sample] = value);
            sample += 1;
        }
    }
    Ok(basis)
}
