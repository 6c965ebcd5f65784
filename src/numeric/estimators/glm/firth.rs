//! Firth's (1993) penalised likelihood, ℓ(β) + ½·ln det I(β), and the search for the highest of its maxima.
//!
//! **When one start is enough.** At a stationary point b, let qᵢ = xᵢᵀI(b)⁻¹xᵢ be the variance of row i's linear
//! predictor. Since ln det is concave, it lies below its tangent, so but for a constant the objective is at most
//! ℓ(β) + ½·Σ qᵢwᵢ(β), where wᵢ is the row's information. That bound touches the objective at b. In row i's linear
//! predictor its second derivative is -wᵢ + ½·qᵢwᵢ(1 - 6pᵢ(1 - pᵢ)). So if no qᵢ exceeds 2, the bound is concave, and b is
//! the global maximum.
//!
//! **Otherwise** the steps start again from points along the profile of each poorly determined coefficient.

use pulp::{Simd, WithSimd};

use super::{
    Glm, GlmJob, GlmSolver,
    pass::{Purpose, Total},
    steps::Goal,
};
use crate::{
    base::{
        lanes::{Lane, MAX_LANES, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::{Batch, Reader},
        estimators::irls::FitIndex,
        spec::PLAIN,
    },
};

/// Each round starts from a multiple of the best coefficients so far, moved either way by so many standard errors.
const NEAR_ROUND: [f64; 2] = [1.0, 4.0];
const FAR_ROUND: [f64; 2] = [3.0, 16.0];

/// The far round finds the maxima of nearly separated fits. It is skipped where there are so many rows for each
/// coefficient, and no linear predictor's standard error can exceed this. In 3,000 simulated fits of 100 rows, it found a
/// higher maximum only where one exceeded 10.9.
const MIN_ROWS_PER_COEFFICIENT: f64 = 20.0;
const MAX_PREDICTOR_ERROR: f64 = 10.0;

/// A coefficient is moved if its standard error changes some linear predictor by this much, but no more than so many are.
const MIN_EFFECT: f64 = 0.7;
const MAX_MOVED: usize = 8;

/// A start is brought nearer while its variance inflation is so high that the leverages are mostly rounding, or its
/// objective so far below the best that the way back would take many steps.
const MAX_INFLATION: f64 = 1e12;
const MAX_DROP: f64 = 300.0;
const MAX_HALVINGS: usize = 12;

/// Steps that come within so many standard errors of the best maximum are taken to lead there.
const RETURNED: f64 = 0.5;

/// Two maxima are distinct if a coefficient differs by so many standard errors, and tied if their objectives are this near.
const DISTINCT: f64 = 0.05;
const TIED: f64 = 1e-7;

/// The highest point that one fit has reached.
#[derive(Clone)]
pub(super) struct LocalMaximum {
    /// Of the centred columns while the search runs, and of the input's once it has ended.
    pub coefficients: Vec<f64>,
    /// Whether another maximum is as high.
    pub is_tied: bool,
    objective: f64,
    /// The information's lower triangle, and the upper triangular root of its inverse, both square and by column.
    information: Vec<f64>,
    inverse_root: Vec<f64>,
    steps: f64,
}

impl LocalMaximum {
    fn covariance(&self, i: usize, j: usize) -> f64 {
        self.inverse_root.chunks_exact(self.coefficients.len()).map(|column| column[i] * column[j]).sum()
    }

    /// The sum of the variance inflation factors.
    fn inflation(&self) -> f64 {
        let width = self.coefficients.len();
        (0..width).map(|j| self.information[j * (width + 1)] * self.covariance(j, j)).sum()
    }

    /// The square of a point's distance, in standard errors.
    fn squared_distance(&self, point: impl Fn(usize) -> f64) -> f64 {
        let (width, gap) = (self.coefficients.len(), |j: usize| point(j) - self.coefficients[j]);
        let of_column = |(j, column): (usize, &[f64])| {
            gap(j) * (column[j] * gap(j) + 2.0 * (j + 1..width).map(|i| column[i] * gap(i)).sum::<f64>())
        };
        self.information.chunks_exact(width).enumerate().map(of_column).sum()
    }

    /// Keeps the higher of the two. Of tied ones it keeps that with the greater coefficient, where they first differ.
    fn keep_higher(&mut self, other: Self) {
        let difference = |j: usize| other.coefficients[j] - self.coefficients[j];
        let is_distinct = |&j: &usize| difference(j).abs() > DISTINCT * self.covariance(j, j).sqrt();
        let (rise, margin) = (other.objective - self.objective, TIED + 1e-13 * other.objective.abs());
        if rise > margin {
            *self = other;
        } else if rise >= -margin
            && let Some(first) = (0..self.coefficients.len()).find(is_distinct)
        {
            if difference(first) > 0.0 {
                *self = other;
            }
            self.is_tied = true;
        }
    }

    /// How far each coefficient's standard error can move a linear predictor. `reach` gives the farthest that a column lies
    /// from its centre.
    fn effects(&self, reach: impl Fn(usize) -> f64) -> Vec<f64> {
        (0..self.coefficients.len()).map(|j| self.covariance(j, j).sqrt() * reach(j)).collect()
    }

    /// For each start of a round, its difference from this point.
    fn jumps(&self, [multiple, distance]: [f64; 2], effects: &[f64]) -> Vec<Vec<f64>> {
        let width = self.coefficients.len();
        // The last factor keeps rounding from choosing among equal effects.
        let effect = |j: usize| (j, effects[j] * (1.0 + 1e-6 * j as f64));
        let mut moved = Vec::from_iter((0..width).map(effect).filter(|effect| effect.1 >= MIN_EFFECT));
        moved.sort_by(|a, b| b.1.total_cmp(&a.1));
        let jump = |j: usize, sign: f64| {
            let factor = sign * distance / self.covariance(j, j).sqrt();
            (0..width).map(|i| (multiple - 1.0) * self.coefficients[i] + factor * self.covariance(i, j)).collect()
        };
        moved.iter().take(MAX_MOVED).flat_map(|&(j, _)| [jump(j, 1.0), jump(j, -1.0)]).collect()
    }
}

/// One lane's next start, and the greatest objective that it has reached.
struct Jump<'a> {
    lane: usize,
    origin: &'a [f64],
    jump: &'a [f64],
    objective: f64,
}

impl<S: Simd> GlmSolver<'_, S> {
    /// After the first steps of these lanes, moves each that may not be at the global maximum to the highest that the
    /// further starts find, and records that in `maxima`.
    #[inline(never)]
    pub(super) fn find_global_maximum(&mut self, lanes: Mask<S>, max_steps: usize) {
        let is_open = |lane: usize| lanes.get(lane) && self.high_variances.get(lane) != 0.0;
        self.maxima = Default::default();
        let open = Vec::from_iter((0..if self.rows.is_along { 1 } else { S::F64_LANES }).filter(|&lane| is_open(lane)));
        if open.is_empty() {
            return;
        }
        let first = self.maxima_here(&open);
        let (open, mut best): (Vec<_>, Vec<_>) =
            open.into_iter().zip(first).filter(|maximum| maximum.1.objective.is_finite()).unzip();
        for round in [NEAR_ROUND, FAR_ROUND] {
            let origins = Vec::from_iter(best.iter().map(|maximum| maximum.coefficients.clone()));
            let of_lane = |(maximum, &lane): (&LocalMaximum, &usize)| {
                let effects = maximum.effects(|j| self.reaches[j].get(lane));
                let is_long = self.rows.statistics.rows.get(lane) >= MIN_ROWS_PER_COEFFICIENT * effects.len() as f64;
                let is_skipped = round == FAR_ROUND && is_long && effects.iter().sum::<f64>() <= MAX_PREDICTOR_ERROR;
                if is_skipped { Vec::new() } else { maximum.jumps(round, &effects) }
            };
            let jumps = Vec::from_iter(best.iter().zip(&open).map(of_lane));
            for turn in 0..jumps.iter().map(Vec::len).max().unwrap_or(0) {
                if self.job.batch.progress.proceed().is_err() {
                    break;
                }
                let taking = Vec::from_iter((0..open.len()).filter(|&at| turn < jumps[at].len()));
                let lanes = Vec::from_iter(taking.iter().map(|&at| open[at]));
                let start = |&at: &usize| Jump {
                    lane: open[at],
                    origin: &origins[at],
                    jump: &jumps[at][turn],
                    objective: best[at].objective,
                };
                self.jump(taking.iter().map(start).collect());
                let simd = self.zero.simd();
                let has_returned = |point: &[Vector<S>], at: usize| {
                    best[at].squared_distance(|j| point[j].get(open[at])) < RETURNED * RETURNED
                };
                let is_along = self.rows.is_along;
                let returned = |point: &[Vector<S>]| {
                    let of_lane = |lane: usize| {
                        taking.iter().any(|&at| (is_along || open[at] == lane) && has_returned(point, at))
                    };
                    !Vector::from_fn(simd, |lane| f64::from(of_lane(lane))).is_zero()
                };
                self.iterate(self.mask_of(&lanes), self.mask_of(&[]), max_steps, Goal::ObjectiveValue(&returned));
                if taking.iter().all(|&at| has_returned(&self.control.point, at)) {
                    continue;
                }
                taking.iter().zip(self.maxima_here(&lanes)).for_each(|(&at, found)| best[at].keep_higher(found));
            }
        }
        for (&lane, mut maximum) in open.iter().zip(best) {
            self.place(lane, maximum.coefficients.iter().copied(), maximum.steps);
            let centres = self.rows.centres.iter().map(|centre| centre.get(lane));
            maximum.coefficients[0] -=
                maximum.coefficients.iter().zip(centres).map(|(coefficient, centre)| coefficient * centre).sum::<f64>();
            self.maxima[lane] = Some(maximum);
        }
        self.iterate(self.mask_of(&open), self.mask_of(&[]), max_steps, Goal::Estimates);
    }

    /// Puts each lane at its start. The jump is halved while the information there is nearly singular, or the objective
    /// hopelessly low.
    fn jump(&mut self, mut starts: Vec<Jump<'_>>) {
        for halvings in 0..MAX_HALVINGS {
            for &Jump { lane, origin, jump, .. } in &starts {
                self.place(
                    lane,
                    origin.iter().zip(jump).map(|(start, jump)| start + jump / f64::from(1 << halvings)),
                    0.0,
                );
            }
            let mut there = self.maxima_here(&Vec::from_iter(starts.iter().map(|start| start.lane))).into_iter();
            let is_usable = |maximum: LocalMaximum, start: &Jump<'_>| {
                maximum.inflation() < MAX_INFLATION && start.objective - maximum.objective < MAX_DROP
            };
            starts.retain(|start| !there.next().is_some_and(|maximum| is_usable(maximum, start)));
            if starts.is_empty() {
                break;
            }
        }
    }

    /// Evaluates the objective and the information at each of these lanes' current points.
    fn maxima_here(&mut self, lanes: &[usize]) -> Vec<LocalMaximum> {
        self.factor_information();
        let information = self.sums.gram().to_vec();
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.sum(Purpose::Loss),
        );
        let width = self.reaches.len();
        let of_lane = |&lane: &usize| {
            let [coefficients, information, inverse_root] =
                [&self.control.point[..width], &information[..], &self.hessian.inverse_root[..]]
                    .map(|vectors| Vec::from_iter(vectors.iter().map(|vector| vector.get(lane))));
            let kept = (0..width).filter(|&j| self.rows.kept[j].get(lane) != 0.0);
            let penalty: f64 = kept.map(|j| -inverse_root[j * (width + 1)].ln()).sum();
            let objective = penalty - self.sums.total(Total::Loss).get(lane);
            let objective = if objective.is_finite() { objective } else { f64::NAN };
            LocalMaximum {
                coefficients,
                is_tied: false,
                objective,
                information,
                inverse_root,
                steps: self.control.steps.get(lane),
            }
        };
        lanes.iter().map(of_lane).collect()
    }

    #[inline(never)]
    fn factor_information(&mut self) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.sum(Purpose::Step),
        );
        self.factor();
    }

    /// Sets one fit's centred coefficients, and the count of its steps.
    fn place(&mut self, lane: usize, coefficients: impl Iterator<Item = f64>, steps: f64) {
        let lanes = if self.rows.is_along { 0..S::F64_LANES } else { lane..lane + 1 };
        let set = |out: &mut Vector<S>, value: f64| lanes.clone().for_each(|lane| out.set(lane, value));
        self.control.point.iter_mut().zip(coefficients).for_each(|(out, value)| set(out, value));
        set(&mut self.control.steps, steps);
    }

    fn mask_of(&self, lanes: &[usize]) -> Mask<S> {
        self.lanes(std::array::from_fn::<_, MAX_LANES, _>(|lane| lanes.contains(&lane)))
    }
}

/// The same search for the reference, so that every route ends at the same maximum. It finds nothing where the fit has
/// only one.
pub(super) struct FirthSearch<'a> {
    pub batch: &'a Batch<'a>,
    pub glm: Glm,
    pub place: FitIndex,
    pub kept: &'a [usize],
}

impl WithSimd for FirthSearch<'_> {
    type Output = Option<LocalMaximum>;

    fn with_simd<S: Simd>(self, simd: S) -> Option<LocalMaximum> {
        let Self { batch, glm, place, kept } = self;
        let job = GlmJob {
            strengths: &[],
            batch,
            spec: &PLAIN,
            glm,
            min_rows: 1,
            column_epsilons: Vec::new(),
            target_epsilons: Vec::new(),
        };
        let mut solver = GlmSolver::new(simd, &job);
        solver.rows.load(&mut Reader::new(batch, place.target..place.target + 1), &[place], true, Some(kept));
        if solver.is_in_range(0) {
            solver.start(0, None);
            solver.maximise(solver.mask_of(&[0]), solver.mask_of(&[0]), super::solver::MAX_STEPS[1]);
        }
        solver.maxima[0].take()
    }
}
