//! Fits with fixed effects or instruments. All of it runs on the CPU.
//!
//! Each estimator ends in one weighted least-squares fit between columns from which the effects have been absorbed
//! ([`regression`], or [`two_stages`] with instruments), and [`results`] turns that into the fit of the whole model.
//! One whose weights depend on its estimates gets there by [`irls`]. An intercept is an effect with one level.

mod essential;
mod fitted_effects;
pub(crate) mod irls;
mod regression;
mod results;
mod sandwich;
mod two_stages;

use std::sync::{Arc, Mutex, PoisonError};

use irls::{EffectsModel, Reweighted};
use regression::{Regressor, ScaledPenalty};
use results::ResultWriter;
use two_stages::TwoStages;

use crate::numeric::{
    batch::{Batch, Columns, Part, Sample},
    device::cpu::each_part,
    fits::{Absorbed, Fits, OutputBlock, Route, Status},
    inference::sandwich::Scheme,
    moments::Accumulator,
    projection::{AbsorbedColumn, Effect, Projection, RowWeights, Uninformative, effects_of, rank},
    spec::{Depth, Penalty, Spec},
};

/// The figures of a linear model with effects or instruments.
pub(crate) const FIGURES: &[&str] = &["r_squared", "adj_r_squared", "aic", "bic", "within_r_squared", "first_stage_f"];

/// How an estimator differs from least squares, where there are fixed effects.
#[derive(Clone, Copy, Default)]
pub(crate) struct WithEffects<'a> {
    /// On the terms, and never on the effects.
    pub penalty: Option<Penalty>,
    pub reweighted: Option<&'a dyn Reweighted>,
}

impl WithEffects<'_> {
    /// A penalty's strength grows with the sum of all rows' weights, so under one the singletons stay.
    pub fn uninformative(self) -> Uninformative {
        Uninformative { singletons: self.penalty.is_none(), bounds: self.reweighted.map_or(&[], Reweighted::bounds) }
    }

    /// Fills `fits`. The reference absorbs to the last digit that it can, and solves by QR.
    pub fn fit(self, batch: &Batch<'_>, fits: &mut Fits, is_reference: bool) {
        let (spec, targets) = (fits.spec, fits.targets());
        let job = Job {
            batch,
            spec: &spec,
            estimator: self,
            is_reference,
            keeps_effects: batch.effects.is_some() && spec.depth >= Depth::Line,
        };
        let kept = Mutex::new(vec![None; if job.keeps_effects { fits.groups() * targets } else { 0 }]);
        each_part(batch, &mut fits.outputs(batch.blocks()), |_, accumulator, part, output| {
            // Targets that have their own weights share nothing.
            for shared in part.targets.chunks(if self.reweighted.is_some() { 1 } else { part.targets.len() }) {
                for (target, effects) in
                    shared.iter().zip(job.fit_part(Part { targets: shared, ..part }, accumulator, output))
                {
                    kept.lock().unwrap_or_else(PoisonError::into_inner)[part.group * targets + target] = Some(effects);
                }
            }
        });
        fits.absorbed = kept.into_inner().unwrap_or_else(PoisonError::into_inner);
    }
}

#[derive(Clone, Copy)]
struct Job<'a> {
    batch: &'a Batch<'a>,
    spec: &'a Spec,
    estimator: WithEffects<'a>,
    is_reference: bool,
    keeps_effects: bool,
}

impl Job<'_> {
    /// Writes the part's fits, and returns their effects if those are to be kept.
    fn fit_part(self, part: Part<'_>, accumulator: &mut Accumulator, output: &mut OutputBlock<'_>) -> Vec<Absorbed> {
        let mut sample = Sample::read(self.batch, part);
        let has_negative_weight = sample.has_negative_weight();
        let mut effects = effects_of(self.batch, &mut sample, self.estimator.uninformative());
        effects.extend(self.batch.intercept.then(|| Effect::constant(sample.rows())));
        let (rows, scheme) = (sample.rows(), self.scheme(&sample));
        let fitted = match has_negative_weight {
            true => Err(Status::NegativeWeight),
            false => self.fit_sample(part, (sample, &effects), scheme.as_ref(), accumulator, output),
        };
        fitted.unwrap_or_else(|status| {
            output.write_status(
                part,
                status,
                rows,
                if self.is_reference { Route::Reference } else { Route::Cpu },
                scheme.as_ref(),
            );
            Vec::new()
        })
    }

    /// The kind of robust error, with the sample's clusters.
    fn scheme(self, sample: &Sample) -> Option<Scheme> {
        let mut batch = Batch::new(Columns::none(), &sample.targets[0]).ok()?;
        batch.clusters = Some(Vec::from_iter(sample.clusters.iter().map(Vec::as_slice)).into());
        Scheme::new(self.spec.errors, &batch, Part::ONLY)
    }

    fn fit_sample(
        self,
        part: Part<'_>,
        (mut sample, effects): (Sample, &[Effect]),
        scheme: Option<&Scheme>,
        accumulator: &mut Accumulator,
        output: &mut OutputBlock<'_>,
    ) -> Result<Vec<Absorbed>, Status> {
        let (Self { batch, is_reference, .. }, rows, absorbed) = (self, sample.rows(), rank(effects.iter()));
        let instrumented = batch.instruments.as_ref().map_or(&[][..], |instruments| &instruments.terms);
        let coefficients = absorbed + sample.terms.len() + sample.instruments.len().saturating_sub(instrumented.len());
        if rows < self.spec.min_rows(coefficients) {
            return Err(Status::TooFewRows);
        }
        let penalty = self.estimator.penalty.map(|penalty| ScaledPenalty::new(penalty, &sample, batch));
        let mut model = EffectsModel {
            batch,
            part,
            sample: &sample,
            effects,
            absorbed,
            penalty: penalty.as_ref(),
            accumulator,
            is_reference,
        };
        let mut working =
            self.estimator.reweighted.map(|estimator| estimator.iterate(&mut model, scheme.is_some())).transpose()?;
        let log_weight = if working.is_some() { 0.0 } else { sample.weights.iter().map(|weight| weight.ln()).sum() };
        if let Some(working) = &mut working {
            std::mem::swap(&mut sample.weights, &mut working.weights);
            std::mem::swap(&mut sample.targets[0], &mut working.response);
        }

        let projection = Projection::new(effects, RowWeights::new(sample.weights, rows), &batch.progress, is_reference);
        let searches = essential::Search::all(&projection, scheme, &sample.terms);
        let epsilons = |columns: Option<&Columns<'_>>| columns.map(Columns::epsilons).unwrap_or_default();
        let instruments = batch.instruments.as_ref().map(|instruments| &instruments.columns);
        let terms = AbsorbedColumn::of_terms(sample.terms, epsilons(Some(&batch.terms)));
        let instruments = AbsorbedColumn::of_terms(sample.instruments, epsilons(instruments));
        let target = |(values, &target)| AbsorbedColumn::of_target(values, batch.targets.0.epsilon(target));
        let mut columns = [terms, instruments, sample.targets.into_iter().zip(part.targets).map(target).collect()];
        projection.absorb_all(columns.iter_mut().flatten())?;
        let [terms, instruments, targets] = &columns;

        let mut regressor = Regressor { projection: &projection, penalty: penalty.as_ref(), accumulator };
        let mut stages = TwoStages::new(&mut regressor, terms, instrumented, instruments, absorbed)?;
        let regressions = stages.solve(&mut regressor, targets)?;
        working
            .iter()
            .try_for_each(|working| working.verify(&projection, &stages.actual, &regressions[0], &targets[0]))?;

        let model = results::WholeModel {
            intercept: batch.intercept,
            is_penalised: penalty.is_some(),
            absorbed,
            log_weight,
            working: working.as_ref(),
        };
        let mut writer = ResultWriter::new(&projection, &stages, model, scheme, searches);
        let (mut levels, mut kept) = (None, Vec::new());
        for ((regression, column), &target) in regressions.iter().zip(targets).zip(part.targets) {
            let slopes = stages.slopes(regression);
            if self.keeps_effects && levels.is_none() {
                levels = Some(Arc::new(fitted_effects::levels(&mut regressor, terms, &slopes)?));
            }
            kept.extend(levels.clone().map(|levels| fitted_effects::values(levels, terms, &slopes, column)));
            writer.write(regression, &slopes, column, output.slot(part.group, target))?;
        }
        Ok(kept)
    }
}
