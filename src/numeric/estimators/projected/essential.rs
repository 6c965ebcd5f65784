//! Finds the slopes that the model with a dummy for each level could not estimate without one row or cluster.
//!
//! Absorbing spreads such a term over other units, so its leverage stays below 1. The exact test is to leave the unit
//! out, absorb again, and see what vanishes. That is dear, so only these suspects are tried:
//!
//! - a unit outside which a term is constant, such as the one treated unit of a difference in differences;
//! - a row without a residual, since one with a leverage of 1 has none;
//! - a cluster that holds a large share of some combination of the absorbed terms. An essential one holds at least
//!   1 - λ, where λ is the largest eigenvalue below 1 of the effects' hat matrix within it. That is 0 for effects that are
//!   nested in the clusters, and in a balanced panel it is the cluster's share of the weight.

use nalgebra::DMatrix;

use super::{
    regression::{Regression, combine},
    two_stages::TwoStages,
};
use crate::{
    base::vectors::sift,
    numeric::{
        fits::Status,
        inference::sandwich::{
            Feed, Scheme, Scores,
            essential::{Essential, NEAR_ONE, Units, null_space, tolerance},
        },
        linalg::tolerances::RANK_MARGIN,
        projection::{AbsorbedColumn, Projection, RowWeights},
    },
};

/// Where effects cross the clusters, a suspect holds this much of what an essential cluster of a balanced panel would.
const SHARE_OF_BALANCED: f64 = 0.25;

/// A row without a residual is a suspect from this leverage on. Others are there by chance, or bear on no slope.
const LEAST_LEVERAGE: f64 = 1e-5;

/// The unit outside which the values are constant, if there is one. Ordinary columns show in a few rows that there is not.
fn only_unit(values: &[f64], units: Units<'_>) -> Option<usize> {
    let only = |usual: f64| {
        let mut others = (0..values.len()).filter(|&row| values[row] != usual).map(|row| units.of(row));
        others.next().filter(|&first| others.all(|unit| unit == first))
    };
    let elsewhere = (0..values.len()).find(|&row| units.of(row) != units.of(0))?;
    only(values[0]).or_else(|| only(values[elsewhere]))
}

/// The search in one part, for one way of dividing its rows into units.
pub(super) struct Search<'a> {
    projection: &'a Projection<'a>,
    units: Units<'a>,
    /// The units outside which some term is constant.
    evident: Vec<usize>,
    /// The share that makes a cluster without weight a suspect, and how much less a cluster with all weight needs.
    least_share: f64,
    discount: f64,
    /// From a pass over the rows: the suspect rows, or each cluster's leverage plus its discount.
    rows: Vec<usize>,
    shares: Vec<f64>,
    leverages: Vec<f64>,
}

impl<'a> Search<'a> {
    /// One for each way. The `terms` must not be absorbed yet.
    pub fn all(projection: &'a Projection<'a>, scheme: Option<&'a Scheme>, terms: &[Vec<f64>]) -> Vec<Self> {
        let new = |units: Units<'a>| {
            let crosses = matches!(units, Units::Clusters(own) if !projection.effects.iter().all(|effect| effect.is_nested_in(own)));
            let (least_share, discount) = if crosses { (SHARE_OF_BALANCED, SHARE_OF_BALANCED) } else { (0.5, 0.0) };
            let evident = terms.iter().filter_map(|term| only_unit(term, units)).collect();
            let (rows, shares, leverages) = Default::default();
            Self { projection, units, evident, least_share, discount, rows, shares, leverages }
        };
        scheme.into_iter().flat_map(Scheme::units).map(new).collect()
    }

    /// Sees the rows from `first` on, in which a residual up to `negligible` may be zero.
    #[inline(always)]
    pub fn see(&mut self, first: usize, scores: &Scores, negligible: f64) {
        let length = scores.residuals.len();
        if first == 0 {
            self.rows.clear();
            self.shares.clear();
        }
        let is_negligible = |residual: &f64| residual.abs() <= negligible;
        let are_rows = matches!(self.units, Units::Rows);
        if are_rows && !scores.residuals.iter().fold(false, |any, residual| any | is_negligible(residual)) {
            return;
        }
        let of_weight = self.discount / self.projection.weights.total;
        self.leverages.clear();
        self.leverages.resize(length, of_weight);
        self.leverages
            .iter_mut()
            .zip(self.projection.weights.values.iter().skip(first))
            .for_each(|(own, weight)| *own *= weight);
        for column in scores.basis.chunks_exact(length) {
            self.leverages.iter_mut().zip(column).for_each(|(leverage, value)| *leverage += value * value);
        }
        if are_rows {
            let is_suspect =
                |&row: &usize| is_negligible(&scores.residuals[row]) && self.leverages[row] >= LEAST_LEVERAGE;
            self.rows.extend((0..length).filter(is_suspect).map(|row| first + row));
        } else {
            self.units.add(&mut self.shares, first, &self.leverages);
        }
    }

    /// The suspects, in order, once all rows have been seen.
    fn suspects(&self, rank: usize, feed: &mut Feed<'_>) -> Option<Vec<usize>> {
        let heavy = Vec::from_iter((0..self.shares.len()).filter(|&unit| self.shares[unit] >= self.least_share));
        let mut suspects = [&self.evident[..], &self.rows].concat();
        if !heavy.is_empty() {
            for (&unit, block) in heavy.iter().zip(self.units.blocks(&heavy, rank, feed)?) {
                let discount = self.shares[unit] - block.gram.trace();
                let limit = if self.discount > 0.0 { self.least_share - discount } else { 1.0 - NEAR_ONE.sqrt() };
                suspects.extend(block.below(limit).is_none().then_some(unit));
            }
        }
        suspects.sort_unstable();
        suspects.dedup();
        Some(suspects)
    }

    /// Adds the directions to which a unit is essential. The basis begins with `first` constant columns.
    pub fn finish(
        &self,
        (stages, regression, first): (&TwoStages<'_>, &Regression, usize),
        feed: &mut Feed<'_>,
        found: &mut Essential,
    ) -> Result<(), Status> {
        let rank = first + regression.basis.len();
        let suspects = self.suspects(rank, feed).ok_or(Status::NotConverged)?;
        if suspects.is_empty() {
            return Ok(());
        }
        let entry = |term: usize, axis: usize| axis.checked_sub(first).map_or(0.0, |axis| regression.basis[axis][term]);
        let (basis, design) = (DMatrix::from_fn(stages.order.len(), rank, entry), stages.design());
        // With instruments, neither the terms nor what is explained of them may lose rank.
        let are_same = design.iter().zip(&stages.actual).all(|(explained, actual)| std::ptr::eq(*explained, *actual));
        for terms in [&design, &stages.actual].into_iter().take(if are_same { 1 } else { 2 }) {
            // What one unit is essential to vanishes without any set that holds it, so halves are tried in turn.
            let mut open = vec![(&suspects[..], DMatrix::identity(rank, rank))];
            while let Some((units, directions)) = open.pop() {
                let directions = &directions * self.vanishing(units, (terms, &basis, first), &directions)?;
                match units.len() {
                    _ if directions.is_empty() => {}
                    1 => found.add(&directions),
                    count => open.extend(units.chunks(count.div_ceil(2)).map(|half| (half, directions.clone()))),
                }
            }
        }
        Ok(())
    }

    /// The combinations of some directions of which the effects leave nothing, without some units.
    fn vanishing(
        &self,
        units: &[usize],
        (terms, basis, first): (&[&AbsorbedColumn], &DMatrix<f64>, usize),
        directions: &DMatrix<f64>,
    ) -> Result<DMatrix<f64>, Status> {
        let Projection { effects, weights: all, progress, is_reference, .. } = self.projection;
        let stays = Vec::from_iter((0..all.rows).map(|row| units.binary_search(&self.units.of(row)).is_err()));
        let (mut weights, factors) = (all.values.clone(), basis * directions);
        sift(&mut weights, &stays);
        // An intercept is one of the directions, and is not absorbed.
        let effects = Vec::from_iter(effects.iter().skip(first).map(|effect| effect.on_rows(&stays)));
        let weights = RowWeights::new(weights, stays.iter().filter(|stays| **stays).count());
        let projection = Projection::new(&effects, weights, progress, *is_reference);
        if projection.weights.rows == 0 {
            return Ok(DMatrix::identity(directions.ncols(), directions.ncols()));
        }
        let tolerance = tolerance(&factors, |term| terms[term].rounding);
        let mut left = Vec::with_capacity(projection.weights.rows * directions.ncols());
        for (direction, factors) in directions.column_iter().zip(factors.column_iter()) {
            let level = if first == 1 { direction[0] / all.total.sqrt() } else { 0.0 };
            let mut values = combine(vec![level; all.rows], 1.0, terms, factors.as_slice());
            sift(&mut values, &stays);
            let length = projection.weights.length(&values);
            let mut column = AbsorbedColumn::new(values, tolerance / RANK_MARGIN / length);
            if length > tolerance {
                projection.absorb(&mut column)?;
            }
            let unit = column.unit * projection.weights.root_unit;
            left.extend(
                column.values.iter().enumerate().map(|(row, own)| own * unit * projection.weights.at(row).sqrt()),
            );
        }
        Ok(null_space(&DMatrix::from_vec(projection.weights.rows, directions.ncols(), left), tolerance))
    }
}
