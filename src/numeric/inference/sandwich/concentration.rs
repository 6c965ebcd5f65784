//! Tells when a robust error rests on a handful of rows or clusters, so that its tests reject too often (MacKinnon, Nielsen
//! and Webb 2023).
//!
//! A unit's leverage is the sum of its rows'. If some combination of the terms is nonzero in only j like units, as a rare
//! variant is, each has 1/j more leverage than its share of the rows would give it.

use super::Scheme;

/// The extra leverage that each of five like units has.
pub(crate) const HIGH_LEVERAGE: f64 = 0.19;

/// With no more clusters than this, every error rests on a handful.
const FEW_CLUSTERS: usize = 10;

/// Whether a unit with so many `own_rows` has more leverage than chance explains, in a fit with so many `rows` and `units`.
///
/// With k normal terms, n times the leverage is about χ² with d = k·`own_rows` degrees of freedom. That exceeds
/// d + 2√(d·x) + 2x with a probability under e⁻ˣ (Laurent and Massart 2000), which for x = 3 + ln `units` is rare in any unit.
#[inline]
pub(crate) fn is_influential(leverage: f64, own_rows: usize, [rows, units, rank]: [usize; 3]) -> bool {
    leverage >= HIGH_LEVERAGE && {
        let (expected, x) = ((rank * own_rows) as f64, 3.0 + (units as f64).ln());
        leverage * rows as f64 - expected >= (2.0 * ((expected * x).sqrt() + x)).max(HIGH_LEVERAGE * rows as f64)
    }
}

/// The leverages of a fit's units, as its rows arrive.
pub(super) struct UnitLeverages {
    /// For each way of clustering, each cluster's.
    pub of_clusters: Vec<Vec<f64>>,
    /// That of a row, if it is high.
    highest: f64,
}

impl UnitLeverages {
    pub fn new(scheme: &Scheme) -> Self {
        Self { of_clusters: scheme.ways().iter().map(|way| vec![0.0; way.count]).collect(), highest: 0.0 }
    }

    #[inline(always)]
    pub fn add_rows(&mut self, leverages: &[f64]) {
        if leverages.iter().fold(false, |any, leverage| any | (*leverage >= HIGH_LEVERAGE)) {
            self.highest = leverages.iter().copied().fold(self.highest, f64::max);
        }
    }

    pub fn are_concentrated(&self, scheme: &Scheme, rows: usize, rank: usize) -> bool {
        let mut ways = scheme.ways().iter().zip(&self.of_clusters);
        is_influential(self.highest, 1, [rows, rows, rank])
            || ways.any(|(way, leverages)| {
                let is_high = |(cluster, &leverage): (u32, &f64)| {
                    let own_rows = || way.of_row.iter().filter(|&&own| own == cluster).count();
                    leverage >= HIGH_LEVERAGE && is_influential(leverage, own_rows(), [rows, way.count, rank])
                };
                way.count <= FEW_CLUSTERS || (0..).zip(leverages).any(is_high)
            })
    }
}
