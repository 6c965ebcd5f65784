//! One fit as a function of a row's terms.

use nalgebra::{Cholesky, DMatrix};

use crate::numeric::{
    moments::{Column, Moments},
    solve::scores::Terms,
};

/// How far a row may stray from a dependence, beside the spread of the terms in it.
const SLACK: f64 = 1e-7;

/// The same in roundings of the input: twice what makes a term collinear.
const ROUNDINGS: f64 = 8.0;

/// A fit's values on rows near its data, free of the cancellation between the intercept and a
/// large term such as a timestamp.
#[derive(Clone)]
pub(crate) struct Line {
    /// Zero for a term that has no estimate.
    slopes: Vec<f64>,
    /// Of the terms, then of the target: with an intercept, the fit passes through their means.
    centres: Vec<Column>,
    /// If some terms have no estimate.
    dependences: Option<Box<Dependences>>,
}

/// What made terms collinear. The fit says nothing about a row where that does not hold.
#[derive(Clone)]
struct Dependences {
    terms: Vec<Extent>,
    /// In each column, a combination of the centred terms that is zero in all of the fit's rows. `None` if
    /// the other terms are too nearly collinear themselves to tell.
    combinations: Option<DMatrix<f64>>,
}

/// How a term varies in the fit's rows.
#[derive(Clone, Copy)]
struct Extent {
    /// The root of its mean square about the centre.
    spread: f64,
    epsilon: f64,
}

impl Line {
    /// `column` is the fit's target among the moments' columns, which need XᵀX only if a term has no
    /// estimate. `epsilon` gives each term's relative rounding.
    pub fn new(estimates: &[f64], moments: &Moments, column: usize, epsilon: impl Fn(usize) -> f64) -> Self {
        let (intercept, own) = (estimates.len() > moments.terms, &estimates[estimates.len() - moments.terms..]);
        let dependences =
            own.iter().any(|slope| slope.is_nan()).then(|| Dependences::new(own, moments, intercept, epsilon).into());
        let slopes = own.iter().map(|&slope| if slope.is_nan() { 0.0 } else { slope }).collect();
        let centre = |column: usize| if intercept { moments.columns[column] } else { Column::default() };
        Self { slopes, centres: (0..moments.terms).chain([column]).map(centre).collect(), dependences }
    }

    /// Writes how far the fit lies above the target's centre, on the rows whose terms are given.
    #[inline]
    pub fn rise<'v>(&self, values: impl Fn(usize) -> &'v [f64], out: &mut [f64]) {
        out.fill(0.0);
        Terms { centres: &self.centres, values }.add(1.0, &self.slopes, out);
    }

    /// The fitted value and the residual of a row with this rise; NaN where they are not finite.
    #[inline]
    pub fn apply(&self, rise: f64, target: f64) -> [f64; 2] {
        let Column { shift, offset, .. } = self.centres[self.slopes.len()];
        [shift + (offset + rise), (target - shift - offset) - rise]
            .map(|value| if value.is_finite() { value } else { f64::NAN })
    }

    /// Whether a row keeps every dependence that made a term collinear; `None` if that cannot be told.
    #[inline]
    pub fn can_estimate(&self, term: impl Fn(usize) -> f64) -> Option<bool> {
        let Some(dependences) = &self.dependences else { return Some(true) };
        let keeps = |combination: &[f64]| {
            let (mut gap, mut allowed) = (0.0, 0.0);
            for (index, (share, extent)) in
                combination.iter().zip(&dependences.terms).enumerate().filter(|(_, (share, _))| **share != 0.0)
            {
                let (value, Extent { spread, epsilon }) = (term(index), *extent);
                let centred = value - self.centres[index].shift - self.centres[index].offset;
                gap += share * centred;
                allowed +=
                    share.abs() * (SLACK * (centred.abs() + spread) + ROUNDINGS * epsilon * (value.abs() + spread));
            }
            f64::abs(gap) <= allowed
        };
        Some(dependences.combinations.as_ref()?.as_slice().chunks_exact(dependences.terms.len()).all(keeps))
    }
}

impl Dependences {
    /// Fits each term that has no slope on the others.
    fn new(slopes: &[f64], moments: &Moments, intercept: bool, epsilon: impl Fn(usize) -> f64) -> Self {
        let (columns, weight) = (&moments.columns, moments.counts.weight);
        let product = |i: usize, j: usize| {
            let centred = if i == j { columns[i].square } else { moments.product(i.min(j), i.max(j)) };
            if intercept { centred } else { centred + weight * columns[i].mean() * columns[j].mean() }
        };
        let extent =
            |term: usize| Extent { spread: (product(term, term).max(0.0) / weight).sqrt(), epsilon: epsilon(term) };
        let (dropped, kept): (Vec<usize>, Vec<usize>) = (0..slopes.len()).partition(|&term| slopes[term].is_nan());
        let mut shares = DMatrix::zeros(kept.len(), dropped.len());
        let mut solved = dropped.iter().all(|&term| product(term, term) == 0.0);
        if !solved
            && let Some(factor) =
                Cholesky::new(DMatrix::from_fn(kept.len(), kept.len(), |i, j| product(kept[i], kept[j])))
        {
            shares = factor.solve(&DMatrix::from_fn(kept.len(), dropped.len(), |i, j| product(kept[i], dropped[j])));
            // Beyond this, the rounding of the Gram matrix outweighs the slack.
            let is_clear = |at: usize| factor.l_dirty()[(at, at)].powi(2) > 1e-14 * product(kept[at], kept[at]);
            solved = (0..kept.len()).all(is_clear) && dropped.iter().all(|&term| product(term, term).is_finite());
        }
        let share = |term: usize, j: usize| {
            kept.binary_search(&term).map_or(f64::from(term == dropped[j]), |i| -shares[(i, j)])
        };
        Self {
            terms: (0..slopes.len()).map(extent).collect(),
            combinations: solved.then(|| DMatrix::from_fn(slopes.len(), dropped.len(), share)),
        }
    }
}
