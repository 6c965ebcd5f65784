//! Newton's steps in f64, for the fits of one block.

use pulp::Simd;

use super::{
    Curve, Family, Glm,
    optimum::Optimum,
    pass::{Pass, Purpose, Sums, Total},
    reference,
    settle::Closing,
    theta,
};
use crate::{
    base::{
        error::Result,
        lanes::{Lane, MOST_LANES, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::{Batch, Part, Reader},
        estimators::{
            penalty::{Quadratic, Shrunk},
            steps::{Newton, Place, Staged, Walk},
        },
        fits::{Route, Sheet},
        inference::robust::Scheme,
        reference::Rows,
        spec::Spec,
    },
};

/// Up to this many rows and coefficients, a fit's solves and sums over lanes would cost as much as its rows.
const ACROSS_ROWS: usize = 128;
const ACROSS_WIDTH: usize = 16;

/// A lone group with up to this many values is read once for all its targets.
const SHARED_VALUES: usize = 1 << 17;

/// A fit that takes more steps than the first is more often separated than steep, so that is settled before it
/// gets the second.
const PATIENCE: [usize; 2] = [14, 150];

/// A Newton step of this size leaves an error of about its square. Steps that creep must get there themselves.
const ARRIVAL: f64 = 5e-6;
const CREEPING_ARRIVAL: f64 = 2e-11;

/// A larger step is the last one too if the way that the steps shrink foretells an error below this.
const FORETOLD: f64 = 2e-10;

/// After a step of this size, a fit this wide saves more by keeping its factor than it loses in digits.
const STEADY: f64 = 4e-3;
const STEADY_WIDTH: usize = 6;

/// What all threads share.
pub(crate) struct Job<'a> {
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    pub glm: Glm,
    /// The relative rounding of each coefficient's column, and of each target.
    pub(super) epsilons: [Vec<f64>; 2],
}

impl<'a> Job<'a> {
    pub fn new(batch: &'a Batch<'a>, spec: &'a Spec, glm: Glm) -> Self {
        let level = batch.intercept.then_some(crate::numeric::batch::TEXT_EPSILON);
        let epsilons = [level.into_iter().chain(batch.terms.epsilons()).collect(), batch.targets.epsilons()];
        Self { batch, spec, glm, epsilons }
    }
}

/// Coefficients from which a fit may start, the steps that they took, and the route that they make it.
#[derive(Clone)]
pub(crate) struct Start {
    pub coefficients: Vec<f64>,
    pub steps: f64,
    pub route: Route,
}

type Starts<'a> = &'a dyn Fn(Place) -> Option<Start>;

/// One thread's state. It allocates only while it grows.
pub(crate) struct Climber<'a, S: Simd> {
    pub(super) job: &'a Job<'a>,
    pub(super) zero: Vector<S>,
    pub(super) rows: Staged<'a, S>,
    pub(super) sums: Sums<Vector<S>>,
    pub(super) newton: Newton<S>,
    /// Its point is the centred coefficients, and then ln θ.
    pub(super) walk: Walk<S>,
    /// The objective's gradient and the next step, in the same order.
    gradient: Vec<Vector<S>>,
    pub(super) step: Vec<Vector<S>>,
    pub(super) spare: Vec<Vector<S>>,
    /// The farthest that each column lies from its centre.
    pub(super) reaches: Vec<Vector<S>>,
    /// The lanes that have a finite θ.
    has_theta: Mask<S>,
    /// Those whose likelihood rises as θ falls from infinity.
    is_overdispersed: Mask<S>,
    /// Under a penalty, each lane's l1 and l2 for each coefficient, and its last step.
    pub(super) strengths: [Vec<(f64, f64)>; MOST_LANES],
    pub(super) shrunk: [Option<Shrunk<'a, f64>>; MOST_LANES],
    pub(super) optimum: Optimum,
}

impl<'a, S: Simd> Climber<'a, S> {
    pub fn new(simd: S, job: &'a Job<'a>) -> Self {
        let (zero, width) = (Vector::from_fn(simd, |_| 0.0), job.batch.coefficients());
        let [gradient, step, spare, reaches] = [width + 1, width + 1, width, width].map(|length| vec![zero; length]);
        Self {
            job,
            zero,
            rows: Staged::new(simd, job.batch),
            sums: Sums::new(zero, width),
            newton: Newton::new(zero, width),
            walk: Walk::new(zero, width + 1),
            gradient,
            step,
            spare,
            reaches,
            has_theta: !zero.is_zero(),
            is_overdispersed: !zero.is_zero(),
            strengths: Default::default(),
            shrunk: Default::default(),
            optimum: Optimum::default(),
        }
    }

    /// Writes all the sheet's fits, unless the batch is cancelled.
    pub fn fill(&mut self, reader: &mut Reader<'_>, sheet: &mut Sheet<'_>, starts: Starts<'_>) -> Result<()> {
        let (Job { batch, spec, .. }, block) = (self.job, sheet.block.clone());
        let (length, width) = (|place: &Place| batch.rows_of(place.group).len(), batch.coefficients());
        let is_shared =
            block.groups.len() > 1 || block.rows(batch).len() * (width + block.targets.len()) <= SHARED_VALUES;
        if is_shared {
            reader.select(block.targets.clone());
            reader.load(block.rows(batch));
        }
        let mut places: Vec<Place> = Place::all(&block).collect();
        places.sort_by_key(length);
        let takes_lanes = is_shared && width <= ACROSS_WIDTH && !spec.is_robust();
        let (short, long) =
            places.split_at(places.partition_point(|place| takes_lanes && length(place) <= ACROSS_ROWS));
        let turns =
            short.chunks(S::F64_LANES).map(|places| (places, false)).chain(long.chunks(1).map(|place| (place, true)));
        let patience = PATIENCE[usize::from(self.job.glm.creeps())];
        for (places, is_along) in turns {
            batch.progress.proceed()?;
            if !is_shared {
                reader.select(places[0].target..places[0].target + 1);
            }
            self.rows.load(reader, places, is_along, None);
            let written = self.attempt(places, starts, patience, false, sheet);
            for (&place, _) in places.iter().zip(written).filter(|(_, written)| !written) {
                self.retry(reader, place, sheet)?;
            }
        }
        Ok(())
    }

    /// The rest of the ladder for one fit.
    #[cold]
    fn retry(&mut self, reader: &mut Reader<'_>, place: Place, sheet: &mut Sheet<'_>) -> Result<()> {
        let Job { batch, spec, glm, .. } = self.job;
        let part = Part { group: place.group, targets: &[place.target], gaps: false };
        let (rows, scheme) = (Rows::new(batch, part)?, Scheme::new(spec.errors, batch, part));
        let Some(design) = reference::examine(glm, &rows, scheme.as_ref(), sheet)? else { return Ok(()) };
        self.rows.load(reader, &[place], true, Some(&design.kept));
        if self.attempt(&[place], &|_| None, PATIENCE[1], true, sheet)[0] { Ok(()) } else { design.answer(sheet) }
    }

    /// Fits the staged rows, and tells which lanes it wrote. `is_examined` says that the reference has decided
    /// their rank, and found that they have a maximum.
    #[inline(never)]
    fn attempt(
        &mut self,
        places: &[Place],
        starts: Starts<'_>,
        patience: usize,
        is_examined: bool,
        sheet: &mut Sheet<'_>,
    ) -> [bool; MOST_LANES] {
        let ([mut written, mut open, mut started], mut routes) = ([[false; MOST_LANES]; 3], [Route::Cpu; MOST_LANES]);
        for (lane, &place) in places.iter().enumerate() {
            written[lane] = self.refuse(lane, place, sheet);
            open[lane] = !written[lane] && self.is_in_range(lane);
            let start = starts(place).filter(|_| open[lane]);
            (started[lane], routes[lane]) = (start.is_some(), start.as_ref().map_or(Route::Cpu, |start| start.route));
            self.walk.steps.set(lane, start.as_ref().map_or(0.0, |start| start.steps));
            self.start(lane, start.as_ref().map(|start| &start.coefficients[..]));
        }
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                if !self.lanes(open).any() {
                    return;
                }
                self.prepare();
                self.walk.arrived = !self.zero.is_zero();
                self.climb(self.lanes(open), !self.lanes(started), patience);
                if self.job.glm.family == Family::NegativeBinomial {
                    self.find_theta(patience);
                }
                let null_deviance = self.null_deviance();
                // What the first turn cannot vouch for goes on in a basis that is orthonormal where it stopped.
                let mut first: Option<Vec<_>> = None;
                while self.walk.arrived.any() {
                    let purpose = Purpose::Closing { is_expected: self.job.glm.penalty.is_none() };
                    let ((gain, size), pass) = (self.survey(purpose), self.pass(purpose, &[]));
                    let closing =
                        Closing { gain, size, null_deviance, is_examined, pass, first_gram: first.as_deref() };
                    for (lane, &place) in places.iter().enumerate() {
                        open[lane] &= self.walk.arrived.get(lane);
                        written[lane] |= open[lane] && self.settle(lane, place, &closing, routes[lane], sheet);
                        open[lane] &= !written[lane];
                    }
                    if first.is_some() || !self.lanes(open).any() {
                        return;
                    }
                    first = Some(self.whiten());
                    self.walk.arrived = !self.zero.is_zero();
                    self.climb(self.lanes(open), !self.zero.is_zero(), 3);
                }
            },
        );
        written
    }

    /// A truth value for each fit, in its lanes.
    #[inline(always)]
    fn lanes(&self, flags: [bool; MOST_LANES]) -> Mask<S> {
        let spread = usize::from(!self.rows.is_along);
        !Vector::from_fn(self.zero.simd(), |lane| f64::from(flags[lane * spread])).is_zero()
    }

    /// Puts one fit at these coefficients, or else about at the mean of its targets.
    fn start(&mut self, lane: usize, coefficients: Option<&[f64]>) {
        let (Staged { census, centres, kept, .. }, mut level) = (&self.rows, 0.0);
        for (index, point) in self.walk.point.iter_mut().enumerate().take(kept.len()) {
            let own = coefficients.map(|all| all[index]).filter(|own| own.is_finite()).unwrap_or(0.0);
            level += own * if index == 0 { 1.0 } else { centres[index].get(lane) };
            point.set(lane, own * kept[index].get(lane));
        }
        if coefficients.is_none() {
            level = self.null_start(lane);
        }
        if self.job.batch.intercept && census.rows.get(lane) > 0.0 {
            self.walk.point[0].set(lane, level);
        }
    }

    pub(super) fn null_start(&self, lane: usize) -> f64 {
        let census = &self.rows.census;
        let [successes, failures, weight, offsets, rows] =
            [&census.successes, &census.failures, &census.weights.sum, &census.offsets.sum, &census.rows]
                .map(|sum| sum.get(lane));
        self.job.glm.curve().start(successes, failures, weight) - offsets / rows
    }

    #[inline(always)]
    fn prepare(&mut self) {
        if self.rows.is_along {
            for point in &mut self.walk.point {
                *point = point.splat(point.get(0));
            }
        }
        for (index, reach) in self.reaches.iter_mut().enumerate() {
            let (extent, centre) = (self.rows.census.columns[index], self.rows.centres[index]);
            *reach = (extent.high - centre).max(centre - extent.low) * self.rows.kept[index];
        }
        self.has_theta = !self.zero.is_zero();
        self.walk.point[self.reaches.len()] = self.zero;
        if let Some(penalty) = self.job.glm.penalty {
            if penalty.standardize {
                self.sum(Purpose::Spread);
            }
            self.find_strengths(&penalty);
        }
    }

    #[inline(always)]
    pub(super) fn alpha(&self) -> Vector<S> {
        if !self.has_theta.any() {
            return self.zero;
        }
        (-self.walk.point[self.reaches.len()]).exp().only(self.has_theta)
    }

    /// A pass at `point`, without θ's own sums.
    #[inline(always)]
    pub(super) fn pass<'p>(&self, purpose: Purpose<'p, S>, point: &'p [Vector<S>]) -> Pass<'p, S> {
        let curve = match self.job.glm.curve() {
            Curve::NegativeBinomial if !self.has_theta.any() => Curve::Poisson,
            curve => curve,
        };
        let is_binary = !self.rows.census.fractions.low.at_most(self.rows.census.fractions.high).any();
        Pass { curve, purpose, point, alpha: self.alpha(), finds_theta: false, is_binary }
    }

    #[inline(always)]
    fn sum(&mut self, purpose: Purpose<'_, S>) {
        let point = &self.walk.point[..self.reaches.len()];
        let pass = Pass { finds_theta: self.has_theta.any(), ..self.pass(purpose, point) };
        self.rows.sum(&mut self.sums.0, &|tile, scratch, sums| pass.add(tile, scratch, sums));
    }

    /// Walks until each of the lanes arrives or gives up. Those that are `opening` have no start of their own.
    #[inline(never)]
    fn climb(&mut self, lanes: Mask<S>, opening: Mask<S>, patience: usize) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (Job { batch, spec, glm, .. }, census) = (self.job, &self.rows.census);
                let (mean, opens) = (census.successes / census.weights.sum, (opening & lanes).any());
                let is_level = opens && !(lanes & !opening).any() && batch.intercept && batch.offset.is_none();
                // Only there does the closing pass take a last step, and need the point to no more than 10 digits.
                let is_plain = glm.closes_exactly() && glm.penalty.is_none() && !spec.is_robust();
                let may_keep = is_plain && self.rows.is_along && self.reaches.len() >= STEADY_WIDTH;
                let mut keeps = false;
                self.walk.begin(lanes);
                for turn in 0..patience {
                    if !self.walk.going.any() || batch.progress.proceed().is_err() {
                        break;
                    }
                    let last = self.walk.last_size;
                    keeps = may_keep && !keeps && turn > 0 && last.get(0) <= STEADY;
                    let purpose = match turn {
                        0 if opens && !glm.curve().is_binomial() => Purpose::Opening(opening, mean),
                        0 if is_level && !glm.firth => Purpose::Level(self.walk.point[0]),
                        _ if keeps => Purpose::Gradient,
                        _ => Purpose::Step,
                    };
                    let (mut gain, mut size) = self.survey(purpose);
                    match purpose {
                        // A guess says nothing of how far the optimum is.
                        Purpose::Opening(..) => size += mean.splat(0.25).only(opening),
                        Purpose::Level(_) if is_plain && glm.curve() == Curve::Logit => {
                            self.stretch(&mut gain, &mut size)
                        }
                        _ => {}
                    }
                    let mut is_last = size.at_most(size.splat(if glm.creeps() { CREEPING_ARRIVAL } else { ARRIVAL }));
                    if is_plain {
                        // A Newton step shrinks the error by the square of what the one before did.
                        let foretold = size * size / last * if keeps { size.splat(2.0) } else { size / last };
                        let is_foretold = (foretold * glm.curve().steepness()).at_most(size.splat(FORETOLD));
                        is_last =
                            if keeps { is_foretold } else { is_last | (is_foretold & last.below(size.splat(1.0))) };
                    }
                    self.walk.advance(&self.gradient, &self.step, gain, size, is_last);
                    self.stop_at_poisson();
                }
            },
        );
    }

    /// A logit's first step is least squares, and falls short. For a normal linear predictor it does so by the
    /// factor 1 - R² that leads to Fisher's discriminant, and by less for one that reaches less far, as a dummy does.
    #[inline(always)]
    fn stretch(&mut self, gain: &mut Vector<S>, size: &mut Vector<S>) {
        let (census, one) = (&self.rows.census, self.zero.splat(1.0));
        let (mean, rest) = (census.successes / census.weights.sum, census.failures / census.weights.sum);
        let variance = *gain / (census.successes * rest);
        let share = ((*size * *size / variance + 1.0) * (1.0 / 6.0)).min(one);
        let is_mild = self.zero.below(variance) & variance.below(one.splat(2.0));
        let factor = (one - (share * variance * mean * rest).only(is_mild)).recip();
        for step in &mut self.step {
            *step = *step * factor;
        }
        let shift = ((mean - rest) * variance * factor * 0.5).only(is_mild);
        self.step[0] += shift;
        (*gain, *size) = (*gain * factor, *size * factor + shift.abs());
    }

    /// Finds the gradient and the step at the walk's point. Returns the slope along that step, and its size.
    #[inline(never)]
    fn survey(&mut self, purpose: Purpose<'_, S>) -> (Vector<S>, Vector<S>) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                let (glm, width) = (self.job.glm, self.reaches.len());
                let is_closing = matches!(purpose, Purpose::Closing { .. });
                self.sum(purpose);
                self.gradient[..width].copy_from_slice(self.sums.gradient());
                if (glm.penalty.is_none() && !matches!(purpose, Purpose::Gradient)) || (is_closing && !glm.shrinks()) {
                    self.factor();
                }
                if glm.firth {
                    self.add_firth(is_closing);
                }
                let mut gain = match glm.penalty {
                    Some(_) => self.shrink(),
                    None => self.newton.solve(&self.gradient[..width], &mut self.step[..width]),
                };
                (self.gradient[width], self.step[width]) = (self.zero, self.zero);
                if self.has_theta.any() {
                    gain += self.add_theta();
                }
                self.rows.in_centred_columns(&self.step[..width], &mut self.spare);
                let mut size = self.step[width].abs();
                for (change, &reach) in self.spare.iter().zip(&self.reaches) {
                    size = change.abs().mul_add(reach, size);
                }
                (gain, size)
            },
        )
    }

    #[inline(never)]
    fn factor(&mut self) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || self.newton.factor(self.sums.gram(), &self.rows.kept, self.rows.is_along),
        );
    }

    /// Turns the gradient into Firth's, and but for the closing pass the factor too.
    #[inline(always)]
    fn add_firth(&mut self, is_closing: bool) {
        let width = self.reaches.len();
        let plain = is_closing.then(|| self.sums.0.clone());
        let pass = self.pass(Purpose::Firth(&self.newton.root), &self.walk.point[..width]);
        self.rows.sum(&mut self.sums.0, &|tile, scratch, sums| pass.add(tile, scratch, sums));
        self.gradient[..width].copy_from_slice(self.sums.gradient());
        match plain {
            Some(plain) => self.sums.0 = plain,
            None => self.factor(),
        }
    }

    /// Finds each lane's penalised step, and takes the penalty's slope out of the gradient.
    #[inline(never)]
    fn shrink(&mut self) -> Vector<S> {
        let (Job { batch, glm, .. }, width, mut gain) = (self.job, self.reaches.len(), self.zero);
        for lane in 0..if self.rows.is_along { 1 } else { S::F64_LANES } {
            let own = |vectors: &[Vector<S>]| Vec::from_iter(vectors.iter().map(|vector| vector.get(lane)));
            let (gram, gradient, point) =
                (own(self.sums.gram()), own(self.sums.gradient()), own(&self.walk.point[..width]));
            let strengths = &self.strengths[lane];
            let loss =
                Quadratic { gram: &gram, gradient: &gradient, point: &point, strengths, intercept: batch.intercept };
            let is_sound =
                gram.iter().chain(&gradient).chain(strengths.iter().map(|(l1, _)| l1)).all(|sum| sum.is_finite());
            let is_wanted = is_sound && (self.walk.going.get(lane) || self.walk.arrived.get(lane));
            self.shrunk[lane] =
                glm.penalty.filter(|_| is_wanted).and_then(|penalty| penalty.step(&loss, &batch.progress).ok());
            let step = |index: usize| self.shrunk[lane].as_ref().map_or(f64::NAN, |shrunk| shrunk.step[index]);
            let mut own_gain = 0.0;
            let lanes = if self.rows.is_along { 0..S::F64_LANES } else { lane..lane + 1 };
            for (index, (l1, l2)) in strengths.iter().enumerate() {
                let below: f64 = (index + 1..width).map(|other| gram[index * width + other] * step(other)).sum();
                own_gain += step(index) * ((gram[index * (width + 1)] + l2) * step(index) + 2.0 * below);
                let slope = gradient[index] - l2 * point[index] - l1.copysign(point[index]);
                for lane in lanes.clone() {
                    self.step[index].set(lane, step(index));
                    self.gradient[index].set(lane, if point[index] == 0.0 { 0.0 } else { slope });
                }
            }
            lanes.for_each(|lane| gain.set(lane, own_gain));
        }
        gain
    }

    /// Adds ln θ's part to the step, with the coefficients' answer to it, and returns what that gains.
    #[inline(always)]
    fn add_theta(&mut self) -> Vector<S> {
        let (width, own_slope) = (self.reaches.len(), self.sums.total(Total::ThetaSlope));
        let (mut slope, mut bend) = (own_slope, self.sums.total(Total::ThetaBend));
        for (cross, &step) in self.sums.cross().iter().zip(&self.step) {
            slope = cross.mul_add(step, slope);
        }
        self.spare.fill(self.zero);
        if self.job.glm.penalty.is_none() {
            bend = bend - self.newton.solve(self.sums.cross(), &mut self.spare);
        }
        let change = (slope / bend.max(slope.abs() * (1.0 / theta::STRIDE))).only(self.has_theta);
        for (step, &answer) in self.step.iter_mut().zip(&self.spare) {
            *step += (answer * change).only(self.has_theta);
        }
        (self.gradient[width], self.step[width]) = (own_slope.only(self.has_theta), change);
        (slope * change).only(self.has_theta)
    }

    /// From Poisson's fit, climbs on to the negative binomial's.
    #[inline(always)]
    fn find_theta(&mut self, patience: usize) {
        let (width, fitted, poisson) = (self.reaches.len(), self.walk.arrived, self.walk.point.clone());
        self.sum(Purpose::Overdispersion);
        let start =
            |lane| theta::start(|total| self.sums.total(total).get(lane), self.rows.census.weights.sum.get(lane));
        self.walk.point[width] = Vector::from_fn(self.zero.simd(), start);
        (self.has_theta, self.is_overdispersed) = (fitted, self.zero.below(self.sums.total(Total::Excess)));
        self.climb(fitted, !self.zero.is_zero(), 2 * patience);
        let is_poisson = fitted & !self.has_theta;
        for (point, poisson) in self.walk.point.iter_mut().zip(poisson) {
            *point = Vector::select(is_poisson, poisson, *point);
        }
        // A maximum beside the one at infinity is the reference's to compare with it.
        self.walk.arrived = is_poisson | (self.walk.arrived & self.is_overdispersed);
    }

    /// Stops the lanes whose θ has come so near to infinity that it must rise all the way.
    #[inline(always)]
    fn stop_at_poisson(&mut self) {
        if self.has_theta.any() {
            let share = self.alpha() * self.rows.census.targets.high.max(self.zero.splat(1.0));
            let is_rising = self.zero.below(self.gradient[self.reaches.len()]) & !self.is_overdispersed;
            let stops = self.walk.going & is_rising & share.below(share.splat(theta::NEARLY_POISSON));
            (self.has_theta, self.walk.going) = (self.has_theta & !stops, self.walk.going & !stops);
        }
    }

    /// After a closing pass, makes the design orthonormal under its weights. Returns the Gram matrix that it had.
    #[inline(always)]
    fn whiten(&mut self) -> Vec<Vector<S>> {
        // A penalty is on the coefficients as they are.
        if self.job.glm.penalty.is_none() {
            self.rows.transform(&self.newton.root);
            self.newton.whiten(&mut self.walk.point);
        }
        self.sums.gram().to_vec()
    }
}
