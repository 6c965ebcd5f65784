//! One pass over a fit's rows at some coefficients. It sums the gradient, the Hessian, the deviance and the like.

use crate::{
    base::{
        lanes::{Lane, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::{
        estimators::irls::{Prefetch, RowLoss, RowTile, TILE, TileScratch, add_products},
        inference::leverage::add_leverages,
    },
};
use pulp::Simd;

use super::{FamilyLink, family::RowDerivatives, likelihood::saturated, theta};

/// The sums that are single numbers.
#[derive(Clone, Copy)]
pub(super) enum Total {
    /// Half the deviance.
    Loss,
    /// The same where all rows have the targets' mean.
    NullLoss,
    Pearson,
    Saturated,
    /// Of the rows' expected information.
    Information,
    /// The log-likelihood's first derivative in ln θ, and minus its second.
    ThetaScore,
    ThetaCurvature,
    /// Of (y - μ)² - y, μ² and (y / μ - 1)², from which θ starts.
    Excess,
    MeanSquare,
    Relative,
    /// Σ qᵢ⁴ over the linear predictors' variances qᵢ that exceed 2. A row with |η| > 8 has next to no information, so
    /// its qᵢ is first divided by (η/8)², though not to below 2.
    HighVariances,
}

pub(super) const TOTALS: usize = Total::HighVariances as usize + 1;

/// The totals, the gradient, the gradient's derivative in ln θ, and the lower triangle of the Hessian, square and by
/// column.
pub(super) struct PassSums<T> {
    pub values: Vec<T>,
    pub width: usize,
}

impl<T: Copy> PassSums<T> {
    #[inline(always)]
    pub fn new(zero: T, width: usize) -> Self {
        Self { values: vec![zero; TOTALS + width * (2 + width)], width }
    }

    #[inline(always)]
    pub fn total(&self, total: Total) -> T {
        self.values[total as usize]
    }

    #[inline(always)]
    pub fn gradient(&self) -> &[T] {
        &self.values[TOTALS..][..self.width]
    }

    #[inline(always)]
    pub fn cross(&self) -> &[T] {
        &self.values[TOTALS + self.width..][..self.width]
    }

    #[inline(always)]
    pub fn gram(&self) -> &[T] {
        &self.values[TOTALS + 2 * self.width..]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Purpose<'a, S: Simd> {
    /// The gradient and the Hessian.
    Step,
    /// Only the gradient, for a step that reuses the last Hessian.
    Gradient,
    /// A step's sums where every row of a binomial has the same linear predictor, which is given.
    Constant(Vector<S>),
    /// A step's sums, but in these lanes the likelihood is expanded about a guess from each row's own target and the
    /// mean of all. From there, a log link's first step is close whatever the counts' range.
    FromGuess(Mask<S>, Vector<S>),
    /// Firth's gradient, given the information's inverse root, and the curvature with its leverages held fixed.
    /// In these lanes it is damped.
    Firth(&'a [Vector<S>], Mask<S>),
    /// One of Firth's steps. In these lanes each weight is raised so that its row's working response lies within |η| +
    /// 2 of η.
    Damped(Mask<S>),
    /// The closing pass, which sums all that is reported. Its Gram matrix is the Fisher information if `is_expected`,
    /// or else the Hessian.
    Closing { is_expected: bool, null_means: Option<[Vector<S>; 2]> },
    /// The sums of the columns and their products under the rows' own weights.
    Moments,
    /// The totals from which θ starts.
    Overdispersion,
    /// Only the loss.
    Loss,
}

#[derive(Clone, Copy)]
pub(super) struct Pass<'a, S: Simd> {
    pub family_link: FamilyLink,
    pub purpose: Purpose<'a, S>,
    /// The coefficients of the first columns.
    pub point: &'a [Vector<S>],
    /// 1 / θ, and whether its own sums are wanted.
    pub alpha: Vector<S>,
    pub finds_theta: bool,
    /// Whether every target is 0 or 1.
    pub is_binary: bool,
}

/// What a pass makes of each row of a tile. Scores and weights include the rows' own weights.
pub(super) struct WorkingRows<'a, S: Simd> {
    pub eta: &'a mut [Vector<S>],
    pub scores: &'a mut [Vector<S>],
    pub weights: &'a mut [Vector<S>],
    pub means: [&'a mut [Vector<S>]; 2],
    pub spare: &'a mut [[Vector<S>; TILE]],
}

impl<'a, S: Simd> WorkingRows<'a, S> {
    #[inline(always)]
    pub fn new(scratch: &'a mut TileScratch<S>, length: usize) -> Self {
        let [eta, scores, weights, mean, rest, spare @ ..] = scratch;
        let means = [&mut mean[..length], &mut rest[..length]];
        Self { eta: &mut eta[..length], scores: &mut scores[..length], weights: &mut weights[..length], means, spare }
    }
}

impl<S: Simd> RowLoss<S> for Pass<'_, S> {
    /// Adds a tile to the values of some [`PassSums`].
    #[inline(never)]
    fn add(&self, tile: &RowTile<S>, scratch: &mut TileScratch<S>, sums: &mut [Vector<S>], next: Prefetch<'_, '_>) {
        compiled_for(
            self.alpha.simd(),
            #[inline(always)]
            || {
                let (totals, rest) = sums.split_at_mut(TOTALS);
                let (gradient, rest) = rest.split_at_mut(self.point.len());
                let (cross, gram) = rest.split_at_mut(self.point.len());
                let work = &mut WorkingRows::new(scratch, tile.length);
                match self.purpose {
                    Purpose::Moments => {
                        return add_products(tile, [tile.weights(); 2], gradient, gram, work.spare, next);
                    }

                    Purpose::Constant(eta) => {
                        let [success, failure] = [self.at_constant(eta, 1.0), self.at_constant(eta, 0.0)];
                        for (at, (target, &prior)) in tile.targets().iter().zip(tile.weights()).enumerate() {
                            work.scores[at] = prior * target.mul_add(success.score - failure.score, failure.score);
                            work.weights[at] = prior * success.information;
                        }
                    }
                    _ => self.evaluate(tile, work),
                }
                match self.purpose {
                    Purpose::Loss => return totals[Total::Loss as usize] += self.loss(tile, work),
                    Purpose::Overdispersion => return theta::add_overdispersion(tile, work, totals),
                    Purpose::Gradient => return tile.add_gradient(work.scores, gradient),
                    Purpose::Firth(inverse_root, damped) => {
                        totals[Total::HighVariances as usize] +=
                            add_leverage(tile, self.point, inverse_root, damped, work);
                    }
                    Purpose::Closing { .. } => {
                        totals[Total::Loss as usize] += self.loss(tile, work);
                        self.add_figures(tile, work, totals);
                    }
                    _ => {}
                }
                if self.finds_theta {
                    theta::add_derivatives(tile, self.alpha, work, totals, cross);
                }
                if let Purpose::Closing { null_means: Some(means), .. } = self.purpose {
                    work.means.iter_mut().zip(means).for_each(|(row_means, value)| row_means.fill(value));
                    totals[Total::NullLoss as usize] += self.loss(tile, work);
                }
                add_products(tile, [work.weights, work.scores], gradient, gram, work.spare, next);
            },
        );
    }
}

impl<S: Simd> Pass<'_, S> {
    #[inline(always)]
    fn at_constant(&self, eta: Vector<S>, target: f64) -> RowDerivatives<Vector<S>> {
        self.family_link.derivatives([eta, self.family_link.exponential(eta)], eta.splat(target), self.alpha)
    }

    /// Fills `work`. Unless only a step is wanted, its `eta` then holds the expected information.
    #[inline(never)]
    pub fn evaluate(&self, tile: &RowTile<S>, work: &mut WorkingRows<'_, S>) {
        compiled_for(
            self.alpha.simd(),
            #[inline(always)]
            || {
                tile.combine(tile.offsets(), self.point, work.eta);
                if let Purpose::FromGuess(lanes, mean) = self.purpose {
                    // A small count is a poor guess at its own mean, so it is shrunk towards the mean of all.
                    let credibility =
                        if self.family_link == FamilyLink::Gamma { mean.splat(1.0) } else { mean / (mean + 2.0) };
                    let (floor, one) = (mean * (mean.splat(1.0) - credibility), mean.splat(1.0));
                    for ((eta, target), shift) in work.eta.iter_mut().zip(tile.targets()).zip(&mut work.spare[0]) {
                        *shift = (target.mul_add(credibility, floor).ln_over(one) - *eta).only(lanes);
                        *eta += *shift;
                    }
                }
                // Each arm is a loop without branches.
                match self.family_link {
                    FamilyLink::Logit => self.each_row(FamilyLink::Logit, tile, work),
                    FamilyLink::Probit => self.each_row(FamilyLink::Probit, tile, work),
                    FamilyLink::Cloglog => self.each_row(FamilyLink::Cloglog, tile, work),
                    FamilyLink::Poisson => self.each_row(FamilyLink::Poisson, tile, work),
                    FamilyLink::Gamma => self.each_row(FamilyLink::Gamma, tile, work),
                    FamilyLink::NegativeBinomial => self.each_row(FamilyLink::NegativeBinomial, tile, work),
                }
                match self.purpose {
                    Purpose::Closing { is_expected: true, .. } => work.weights.copy_from_slice(work.eta),
                    Purpose::FromGuess(..) => {
                        for ((score, weight), &shift) in work.scores.iter_mut().zip(&*work.weights).zip(&work.spare[0])
                        {
                            *score = weight.mul_add(shift, *score);
                        }
                    }
                    _ => {}
                }
            },
        );
    }

    #[inline(always)]
    fn each_row(&self, family_link: FamilyLink, tile: &RowTile<S>, work: &mut WorkingRows<'_, S>) {
        let (WorkingRows { eta, scores, weights, means: [mean, rest], .. }, length, alpha) =
            (work, tile.length, self.alpha);
        let (targets, priors) = (&tile.targets()[..length], &tile.weights()[..length]);
        let (eta, scores, weights) = (&mut eta[..length], &mut scores[..length], &mut weights[..length]);
        let (mean, rest) = (&mut mean[..length], &mut rest[..length]);
        for at in 0..length {
            scores[at] = family_link.exponential(eta[at]);
        }
        if matches!(self.purpose, Purpose::Step | Purpose::Gradient) && family_link != FamilyLink::NegativeBinomial {
            for at in 0..length {
                let (local, prior) = (family_link.derivatives([eta[at], scores[at]], targets[at], alpha), priors[at]);
                (scores[at], weights[at]) = (prior * local.score, prior * local.curvature);
            }
            return;
        }
        for at in 0..length {
            let (local, prior) = (family_link.derivatives([eta[at], scores[at]], targets[at], alpha), priors[at]);
            (scores[at], weights[at]) = (prior * local.score, prior * local.curvature);
            (eta[at], [mean[at], rest[at]]) = (prior * local.information, local.means);
        }
    }

    #[inline(always)]
    fn loss(&self, tile: &RowTile<S>, work: &WorkingRows<'_, S>) -> Vector<S> {
        let mut sum = self.alpha.splat(0.0);
        for (((&target, weight), &mean), &rest) in
            tile.targets().iter().zip(tile.weights()).zip(&*work.means[0]).zip(&*work.means[1])
        {
            sum = weight.mul_add(self.family_link.half_deviance(target, [mean, rest], self.alpha, self.is_binary), sum);
        }
        sum
    }

    #[inline(always)]
    fn add_figures(&self, tile: &RowTile<S>, work: &mut WorkingRows<'_, S>, totals: &mut [Vector<S>]) {
        let [mut pearson, mut information, mut likelihood] = [self.alpha.splat(0.0); 3];
        for (&score, &weight) in work.scores.iter().zip(&*work.eta) {
            pearson += (score * score / weight).only(!weight.is_zero());
            information += weight;
        }
        if !(self.family_link.is_binomial() && self.is_binary) {
            self.find_saturated(tile, &mut work.spare[0]);
            for (weight, &value) in tile.weights().iter().zip(&work.spare[0]) {
                likelihood = weight.mul_add(value, likelihood);
            }
        }
        totals[Total::Pearson as usize] += pearson;
        totals[Total::Information as usize] += information;
        totals[Total::Saturated as usize] += likelihood;
    }

    /// This looks values up one by one, and gains nothing from vectors.
    #[inline(never)]
    fn find_saturated(&self, tile: &RowTile<S>, out: &mut [Vector<S>]) {
        let trials = tile.trials().unwrap_or(tile.weights());
        for (((out, target), trials), weight) in out.iter_mut().zip(tile.targets()).zip(trials).zip(tile.weights()) {
            for lane in 0..S::F64_LANES {
                out.set(
                    lane,
                    saturated(
                        self.family_link,
                        target.get(lane),
                        [trials.get(lane), weight.get(lane)],
                        self.alpha.get(lane),
                    ),
                );
            }
        }
    }
}

/// Firth's penalty adds half a row's leverage to its successes, and half to its failures. Returns the tile's part of
/// [`Total::HighVariances`].
#[inline(always)]
fn add_leverage<S: Simd>(
    tile: &RowTile<S>,
    point: &[Vector<S>],
    inverse_root: &[Vector<S>],
    damped: Mask<S>,
    work: &mut WorkingRows<'_, S>,
) -> Vector<S> {
    let [column, squares, ..] = work.spare else { unreachable!("four columns are spare") };
    let (mut total, one, two) = (inverse_root[0].splat(0.0), inverse_root[0].splat(1.0), inverse_root[0].splat(2.0));
    let mut highest = total;
    squares.fill(total);
    for (index, factors) in inverse_root.chunks_exact(tile.width).enumerate() {
        tile.combine(None, &factors[..=index], column);
        add_leverages(&mut squares[..tile.length], &column[..tile.length]);
    }
    for (at, &square) in squares[..tile.length].iter().enumerate() {
        let (leverage, mean, rest) = (square * work.weights[at], work.means[0][at], work.means[1][at]);
        work.scores[at] += leverage * (rest - mean) * 0.5;
        work.weights[at] += leverage * mean * rest;
        highest = highest.max(square);
    }
    if (two.below(highest) | damped).any() {
        tile.combine(tile.offsets(), point, column);
        for (at, (&square, eta)) in squares[..tile.length].iter().zip(&*column).enumerate() {
            let variance = (square / (eta.abs() * 0.125).max(one).squared()).max(two);
            total += variance.squared().squared().only(two.below(square));
            work.weights[at] = work.weights[at].max((work.scores[at].abs() / (eta.abs() + two)).only(damped));
        }
    }
    total
}
