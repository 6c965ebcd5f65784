//! Fits the groups and targets of one block: by IRLS in f64, then again once the reference has decided the rank and
//! that a maximum exists, and last by the reference.

use pulp::Simd;

use super::{
    Family, Glm,
    accuracy::Closing,
    firth::LocalMaximum,
    optimum::Optimum,
    pass::{PassSums, Purpose},
    reference,
    steps::Goal,
};
use crate::{
    base::{
        error::Result,
        lanes::{Lane, MAX_LANES, Mask, Vector},
        vectors::compiled_for,
    },
    numeric::{
        batch::{Batch, Reader, TEXT_EPSILON},
        estimators::{
            irls::{FitIndex, HessianFactor, Lbfgs, StagedRows, StepControl},
            penalty::PenalisedStep,
        },
        fits::OutputBlock,
        inference::sandwich::Scheme,
        reference::ScaledRows,
        spec::{Penalty, Spec},
    },
};

/// Up to this many rows and coefficients, a fit's solves and sums over lanes would cost as much as its rows.
const ACROSS_ROWS: usize = 128;
const ACROSS_WIDTH: usize = 16;

/// A lone group with up to this many values is read once for all its targets.
const SHARED_VALUES: usize = 1 << 17;

/// The most steps before and after the check for separation. A fit that needs more than the first is more often
/// separated than steep.
pub(super) const MAX_STEPS: [usize; 2] = [14, 150];

/// What all threads share.
pub(crate) struct GlmJob<'a> {
    pub batch: &'a Batch<'a>,
    pub spec: &'a Spec,
    pub glm: Glm,
    /// By fit, what multiplies the penalty. Empty if nothing does.
    pub strengths: &'a [f64],
    pub min_rows: usize,
    /// The relative rounding of each coefficient's column, and of each target.
    pub(super) column_epsilons: Vec<f64>,
    pub(super) target_epsilons: Vec<f64>,
}

impl<'a> GlmJob<'a> {
    pub fn new(batch: &'a Batch<'a>, spec: &'a Spec, glm: Glm) -> Self {
        let intercept = batch.intercept.then_some(TEXT_EPSILON);
        let column_epsilons = intercept.into_iter().chain(batch.terms.epsilons()).collect();
        Self {
            batch,
            spec,
            glm,
            strengths: &[],
            min_rows: spec.min_rows(batch.coefficients()),
            column_epsilons,
            target_epsilons: batch.targets.epsilons(),
        }
    }

    /// The model of one fit, with its own strength of penalty.
    pub(super) fn glm_of(&self, FitIndex { group, target }: FitIndex) -> Glm {
        let strength = self.strengths.get(group * self.target_epsilons.len() + target).copied().unwrap_or(1.0);
        Glm { penalty: self.glm.penalty.map(|penalty| penalty.times(strength)), ..self.glm }
    }
}

/// One thread's state. It allocates only while it grows.
pub(crate) struct GlmSolver<'a, S: Simd> {
    pub(super) job: &'a GlmJob<'a>,
    pub(super) zero: Vector<S>,
    pub(super) rows: StagedRows<'a, S>,
    pub(super) sums: PassSums<Vector<S>>,
    pub(super) hessian: HessianFactor<S>,
    /// For Firth's steps.
    pub(super) lbfgs: Lbfgs<S>,
    /// `Total::HighVariances` at Firth's last step, and the best maximum of each lane that needed several starts.
    pub(super) high_variances: Vector<S>,
    pub(super) maxima: [Option<LocalMaximum>; MAX_LANES],
    /// Its point is the centred coefficients, and then ln θ.
    pub(super) control: StepControl<S>,
    pub(super) spare: Vec<Vector<S>>,
    /// The farthest that each column lies from its centre.
    pub(super) reaches: Vec<Vector<S>>,
    /// The lanes that have a finite θ.
    pub(super) has_theta: Mask<S>,
    /// Those whose likelihood rises as θ falls from infinity.
    pub(super) is_overdispersed: Mask<S>,
    /// Under a penalty, each lane's own, its l1 and l2 for each coefficient, and its last step.
    pub(super) penalties: [Penalty; MAX_LANES],
    pub(super) strengths: [Vec<(f64, f64)>; MAX_LANES],
    pub(super) penalised: [Option<PenalisedStep<'a, f64>>; MAX_LANES],
    pub(super) optimum: Optimum,
}

impl<'a, S: Simd> GlmSolver<'a, S> {
    pub fn new(simd: S, job: &'a GlmJob<'a>) -> Self {
        let (zero, width) = (Vector::from_fn(simd, |_| 0.0), job.batch.coefficients());
        let [spare, reaches] = [(); 2].map(|()| vec![zero; width]);
        Self {
            job,
            zero,
            rows: StagedRows::new(simd, job.batch),
            sums: PassSums::new(zero, width),
            hessian: HessianFactor::new(zero, width),
            lbfgs: Lbfgs::new(zero, if job.glm.firth { width } else { 0 }),
            high_variances: zero,
            maxima: Default::default(),
            control: StepControl::new(zero, width + 1),
            spare,
            reaches,
            has_theta: !zero.is_zero(),
            is_overdispersed: !zero.is_zero(),
            penalties: Default::default(),
            strengths: Default::default(),
            penalised: Default::default(),
            optimum: Optimum::default(),
        }
    }

    /// Writes all the output block's fits, unless the batch is cancelled.
    pub fn fill(&mut self, reader: &mut Reader<'a>, output: &mut OutputBlock<'_>) -> Result<()> {
        let (GlmJob { batch, spec, .. }, block) = (self.job, output.block.clone());
        let (length, width) = (|place: &FitIndex| batch.rows_of(place.group).len(), batch.coefficients());
        let is_shared =
            block.groups.len() > 1 || block.rows(batch).len() * (width + block.targets.len()) <= SHARED_VALUES;
        if is_shared {
            reader.select(block.targets.clone());
            reader.load(block.rows(batch));
            self.rows.expect(reader);
        }
        let mut places: Vec<FitIndex> = FitIndex::all(&block).collect();
        places.sort_by_key(length);
        let takes_lanes = is_shared && width <= ACROSS_WIDTH && !spec.is_robust();
        let (short, long) =
            places.split_at(places.partition_point(|place| takes_lanes && length(place) <= ACROSS_ROWS));
        let turns =
            short.chunks(S::F64_LANES).map(|places| (places, false)).chain(long.chunks(1).map(|place| (place, true)));
        let max_steps = MAX_STEPS[usize::from(self.job.glm.converges_linearly())];
        for (places, is_along) in turns {
            batch.progress.proceed()?;
            if !is_shared {
                reader.select(places[0].target..places[0].target + 1);
            }
            self.rows.load(reader, places, is_along, None);
            let written = self.try_fit(places, batch.start, max_steps, false, output);
            let maxima = self.job.glm.firth.then(|| std::mem::take(&mut self.maxima));
            for (lane, &place) in places.iter().enumerate().filter(|&(lane, _)| !written[lane]) {
                self.fall_back(reader, place, maxima.as_ref().and_then(|all| all[lane].clone()), output)?;
            }
        }
        Ok(())
    }

    /// The fallback for one fit that the first try did not write. Firth's `highest` maximum may already be known.
    #[cold]
    fn fall_back(
        &mut self,
        reader: &mut Reader<'_>,
        place: FitIndex,
        highest: Option<LocalMaximum>,
        output: &mut OutputBlock<'_>,
    ) -> Result<()> {
        let (GlmJob { batch, spec, .. }, glm) = (self.job, &self.job.glm_of(place));
        let part = place.part();
        let (rows, scheme) = (ScaledRows::new(batch, part)?, Scheme::new(spec.errors, batch, part));
        let Some(design) = reference::check_existence(glm, &rows, scheme.as_ref(), output)? else { return Ok(()) };
        if highest.is_some() && design.kept.len() == batch.coefficients() {
            return design.fit(highest, output);
        }
        self.rows.load(reader, &[place], true, Some(&design.kept));
        let is_written = self.try_fit(&[place], None, MAX_STEPS[1], true, output)[0];
        if is_written { Ok(()) } else { design.fit(self.maxima[0].take(), output) }
    }

    /// Fits the staged rows, and tells which lanes it wrote. `is_known_to_exist` says that the reference has decided
    /// their rank, and found that they have a maximum. Any `starts` are by target.
    #[inline(never)]
    fn try_fit(
        &mut self,
        places: &[FitIndex],
        starts: Option<&[f64]>,
        max_steps: usize,
        is_known_to_exist: bool,
        output: &mut OutputBlock<'_>,
    ) -> [bool; MAX_LANES] {
        let ([mut written, mut pending], width) = ([[false; MAX_LANES]; 2], self.reaches.len());
        for (lane, &place) in places.iter().enumerate() {
            written[lane] = self.write_early_status(lane, place, output);
            pending[lane] = !written[lane] && self.is_in_range(lane);
            self.control.steps.set(lane, 0.0);
            self.penalties[lane] = self.job.glm_of(place).penalty.unwrap_or_default();
            self.start(lane, starts.filter(|_| pending[lane]).map(|all| &all[place.target * width..][..width]));
        }
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                if !self.lanes(pending).any() {
                    return;
                }
                self.maximise(self.lanes(pending), self.lanes([starts.is_none(); MAX_LANES]), max_steps);
                let mut null_deviance = self.zero;
                // A fit that fails the checks gets a second turn in a basis that is orthonormal under its weights,
                // where the Hessian is well conditioned (CholeskyQR2).
                let mut first: Option<Vec<_>> = None;
                while self.control.converged.any() {
                    let purpose =
                        Purpose::Closing { is_expected: self.job.glm.penalty.is_none(), null_means: self.null_means() };
                    let ((decrement, size), pass) = (self.find_step(purpose), self.pass(purpose, &[]));
                    if first.is_none() {
                        null_deviance = self.null_deviance();
                    }
                    let closing = Closing {
                        decrement,
                        size,
                        null_deviance,
                        is_known_to_exist,
                        pass,
                        first_gram: first.as_deref(),
                    };
                    for (lane, &place) in places.iter().enumerate() {
                        pending[lane] &= self.control.converged.get(lane);
                        written[lane] |= pending[lane] && self.write_if_accurate(lane, place, &closing, output);
                        pending[lane] &= !written[lane];
                    }
                    if first.is_some() || !self.lanes(pending).any() {
                        return;
                    }
                    first = Some(self.whiten());
                    self.control.converged = !self.zero.is_zero();
                    self.iterate(
                        self.lanes(pending),
                        !self.zero.is_zero(),
                        if self.job.glm.firth { max_steps } else { 3 },
                        Goal::Estimates,
                    );
                }
            },
        );
        written
    }

    /// Takes these lanes from their starting points to a maximum. The `unstarted` ones were given no starting values.
    #[inline(never)]
    pub(super) fn maximise(&mut self, lanes: Mask<S>, unstarted: Mask<S>, max_steps: usize) {
        compiled_for(
            self.zero.simd(),
            #[inline(always)]
            || {
                self.prepare();
                self.control.converged = !self.zero.is_zero();
                self.iterate(lanes, unstarted, max_steps, Goal::Estimates);
                if self.job.glm.family == Family::NegativeBinomial {
                    self.find_theta(max_steps);
                } else if self.job.glm.firth {
                    self.find_global_maximum(lanes, max_steps);
                }
            },
        );
    }

    /// A truth value for each fit, in its lanes.
    #[inline(always)]
    pub(super) fn lanes(&self, flags: [bool; MAX_LANES]) -> Mask<S> {
        let stride = usize::from(!self.rows.is_along);
        !Vector::from_fn(self.zero.simd(), |lane| f64::from(flags[lane * stride])).is_zero()
    }

    /// Sets one fit's point to these coefficients, or else to about the null model's.
    pub(super) fn start(&mut self, lane: usize, coefficients: Option<&[f64]>) {
        let (StagedRows { statistics, centres, kept, .. }, mut value_at_centre) = (&self.rows, 0.0);
        for (index, point) in self.control.point.iter_mut().enumerate().take(kept.len()) {
            let coefficient =
                coefficients.map(|all| all[index]).filter(|coefficient| coefficient.is_finite()).unwrap_or(0.0);
            value_at_centre += coefficient * if index == 0 { 1.0 } else { centres[index].get(lane) };
            point.set(lane, coefficient * kept[index].get(lane));
        }
        if coefficients.is_none() {
            value_at_centre = self.null_start(lane);
        }
        if self.job.batch.intercept && statistics.rows.get(lane) > 0.0 {
            self.control.point[0].set(lane, value_at_centre);
        }
    }

    #[inline(always)]
    fn prepare(&mut self) {
        if self.rows.is_along {
            for point in &mut self.control.point {
                *point = point.splat(point.get(0));
            }
        }
        for (index, reach) in self.reaches.iter_mut().enumerate() {
            let (extent, centre) = (self.rows.statistics.columns[index], self.rows.centres[index]);
            *reach = (extent.high - centre).max(centre - extent.low) * self.rows.kept[index];
        }
        self.has_theta = !self.zero.is_zero();
        self.control.point[self.reaches.len()] = self.zero;
        if let Some(penalty) = self.job.glm.penalty {
            if penalty.standardize {
                self.sum(Purpose::Moments);
            }
            self.find_strengths();
        }
    }
}
