//! What a mixed model's fit keeps of its random effects.

use std::sync::Arc;

use super::{Fit, FittedLevels};
use crate::base::vectors::{dot, length};

#[derive(Clone, Debug)]
pub(crate) struct RandomFit {
    /// For each random term, the upper triangle of its covariance matrix by row, or only the diagonal if its effects are
    /// independent.
    pub variances: Vec<f64>,
    /// Empty unless the fit keeps its covariance.
    pub gradients: VarianceGradients,
    /// Each term's factor. This and `effects` are kept with the fit's line.
    pub levels: Option<Arc<FittedLevels>>,
    /// By term, level and column: the effect's conditional mode, and then its conditional standard deviation.
    pub effects: Vec<f64>,
}

impl RandomFit {
    /// From its lists as they were kept, and its factors' codes as for [`FittedLevels::restored`]. `None` if they do not
    /// suit each other, or a fit of this `rank` whose random terms have these `widths` and so many `parameters`.
    pub fn restored(
        [variances, gradients, effects]: [&[f64]; 3],
        codes: &[Vec<&[u32]>],
        widths: &[usize],
        [rank, parameters]: [usize; 2],
    ) -> Option<Self> {
        let ((levels, places), mut ordered, mut first) = (FittedLevels::restored(codes)?, Vec::new(), 0);
        for (term, width) in widths.iter().enumerate() {
            let own = effects.get(ordered.len()..)?;
            for place in &places[first..first + levels.count(term)] {
                ordered.extend(own.get(2 * width * (place - first)..)?.get(..2 * width)?);
            }
            first += levels.count(term);
        }
        let lengths = [parameters, 1 + parameters * rank * rank, ordered.len()];
        ([variances.len(), gradients.len(), effects.len()] == lengths).then(|| Self {
            variances: variances.to_vec(),
            gradients: VarianceGradients { rank, values: gradients.to_vec() },
            levels: Some(levels.into()),
            effects: ordered,
        })
    }

    /// What a row's levels add to its fitted value. `codes` has those of one factor after another, and `widths` has each
    /// random term's width. `value` gives the row's value in a column, counted over all terms. An unseen level adds 0.
    pub fn effect(&self, mut codes: &[u32], widths: &[usize], value: impl Fn(usize) -> f64) -> f64 {
        let Some(levels) = &self.levels else { return f64::NAN };
        let (mut sum, mut start, mut first) = (0.0, 0, 0);
        for (term, &width) in widths.iter().enumerate() {
            let level = codes.split_off(..levels.keys[term].0).and_then(|codes| levels.find(term, codes));
            let mode = |column: usize| level.map_or(0.0, |level| self.effects[start + 2 * (level * width + column)]);
            sum += (0..width).map(|column| mode(column) * value(first + column)).sum::<f64>();
            (start, first) = (start + 2 * width * levels.count(term), first + width);
        }
        sum
    }
}

/// What Satterthwaite's degrees of freedom of any combination of the coefficients follow from.
///
/// They are 2 / Var(ln v) for the combination's estimated variance v. With ν degrees of freedom for σ², and the whitened
/// combination w of unit length, Var(ln v) = 2/ν + 2·Σ (wᵀSₖw)², with an Sₖ for each variance parameter.
#[derive(Clone, Debug, Default)]
pub(crate) struct VarianceGradients {
    pub rank: usize,
    /// ν, and then each Sₖ.
    pub values: Vec<f64>,
}

impl VarianceGradients {
    /// Those of a combination in the orthonormal basis.
    pub fn freedom(&self, whitened: &[f64]) -> f64 {
        let (Some((freedom, matrices)), rank @ 1..) = (self.values.split_first(), self.rank) else { return f64::NAN };
        let (whitened, unit) = (&whitened[..rank], length(&whitened[..rank]).recip());
        let form = |matrix: &[f64]| -> f64 {
            matrix
                .chunks_exact(rank)
                .zip(whitened)
                .map(|(row, weight)| (dot(row, whitened) * unit) * (weight * unit))
                .sum()
        };
        matrices.chunks_exact(rank * rank).fold(freedom.recip(), |sum, matrix| sum + form(matrix).powi(2)).recip()
    }

    /// Those of Wald's F for some whitened constraints of this `width`, of which `count` are independent (Fai and
    /// Cornelius 1996). Their principal components are independent t statistics, and F is given the mean of their squares.
    pub fn joint_freedom(&self, constraints: &mut [f64], width: usize, count: usize) -> f64 {
        // One-sided Jacobi rotations find them whatever the constraints' scales (Demmel and Veselić 1992).
        let rows = constraints.len() / width;
        for _ in 0..30 {
            let mut is_orthogonal = true;
            for (i, j) in (0..rows).flat_map(|j| (0..j).map(move |i| (i, j))) {
                let (earlier, later) = constraints.split_at_mut(j * width);
                let (first, second) = (&mut earlier[i * width..][..width], &mut later[..width]);
                let (product, squares) = (dot(first, second), [dot(first, first), dot(second, second)]);
                if product.abs() > 1e-14 * squares[0].sqrt() * squares[1].sqrt() {
                    let (sine, cosine) = (0.5 * (2.0 * product / (squares[0] - squares[1])).atan()).sin_cos();
                    for (a, b) in first.iter_mut().zip(second) {
                        (*a, *b) = (cosine * *a + sine * *b, cosine * *b - sine * *a);
                    }
                    is_orthogonal = false;
                }
            }
            if is_orthogonal {
                break;
            }
        }
        let mut components = Vec::from_iter(constraints.chunks_exact(width));
        components.sort_by(|a, b| length(b).total_cmp(&length(a)));
        let freedoms = Vec::from_iter(components.iter().take(count).map(|component| self.freedom(component)));
        match freedoms[..] {
            [first, ..] if freedoms.iter().all(|own| (own - first).abs() < 1e-8) => first,
            // The square of such a t has no mean. lmerTest takes 2 as well.
            _ if freedoms.iter().any(|own| *own <= 2.0) => 2.0,
            _ => 2.0 + freedoms.len() as f64 / freedoms.iter().map(|own| (own - 2.0).recip()).sum::<f64>(),
        }
    }
}

impl<'a> Fit<'a> {
    #[inline]
    pub(crate) fn random(&self) -> Option<&'a RandomFit> {
        self.fits.random.get(self.index)?.as_deref().filter(|_| self.status().has_estimates())
    }

    /// A mixed model's covariances of the random effects: for each random term, the upper triangle by row, with the
    /// intercept first. The residuals' variance is the square of [`Self::sigma`]. It is empty for any other fit.
    pub fn variances(&self) -> &'a [f64] {
        self.random().map_or(&[], |random| &random.variances)
    }

    /// A mixed model's predicted effects for one level of one of its random terms, with the intercept first, each with its
    /// conditional standard deviation. `None` unless the fit is [detailed](crate::Solver::fit_detailed) and has that level.
    pub fn random_effects(&self, term: usize, level: u32) -> Option<&'a [[f64; 2]]> {
        let (random, widths) = (self.random()?, self.fits.random_widths.get(..=term)?);
        let levels = random.levels.as_ref()?;
        let start: usize = (0..term).map(|earlier| widths[earlier] * levels.count(earlier)).sum();
        Some(&random.effects.as_chunks().0[start + levels.find(term, &[level])? * widths[term]..][..widths[term]])
    }
}
