//! The fits of a table, or of a part of one, that is in memory.

mod cautions;
mod statuses;
mod tables;

use std::sync::{Arc, OnceLock};

use statuses::{set_level_statuses, tested_terms};

use crate::{
    base::{
        error::{Error, Result, refuse},
        message::{message, opt},
        text::quote,
    },
    data::design::{Design, Plan, Values},
    model::{
        options::{Moderation, Settings},
        scan::Scan,
    },
    numeric::{
        batch::Batch,
        device::Device,
        drivers::{
            Check, Solver,
            permutations::{self, PValues},
        },
        estimators::voom::find_bad_count,
        fits::{Fits, Prior},
        spec::{Depth, Shuffling},
    },
    results::{
        saved::Restored,
        summary::Summary,
        tables::{Collinear, SolvedDesign},
    },
};

pub(crate) struct Fitted {
    pub design: Design,
    settings: Arc<Settings>,
    /// The device that made the fits, or `None` if they were loaded from a saved model and have no rows.
    device: Option<Device>,
    /// For each of the design's batches. Windows and scans have none: they are fitted as a table is made.
    fits: Vec<Fits>,
    /// The fits made again with their covariances, if a later table needed those.
    refitted: OnceLock<Vec<Fits>>,
    scan: Option<Scan>,
    collinear: Collinear,
    p_values: Vec<PValues>,
    /// The prior, if the errors are moderated.
    pub prior: Option<Prior>,
    /// Without its fits, unless they [are made](Self::is_made).
    pub summary: Summary,
}

impl Fitted {
    pub fn new(solver: &Solver, plan: Plan, values: Values, settings: &Arc<Settings>) -> Result<Self> {
        let design = Design::new(plan, values, settings.progress.clone())?;
        let (mut fits, mut p_values, mut notes) = (Vec::new(), Vec::new(), Summary::default());
        let tested = tested_terms(&design, settings)?;
        if settings.spec.is_voom() && design.plan.formula.offset.is_some() {
            refuse!("{} does not combine with an offset: it finds the library sizes itself", opt("voom"));
        }
        let scan = design.plan.formula.each.as_ref().map(|_| Scan::new(solver, &design, settings)).transpose()?;
        scan.iter().filter_map(Scan::summary).for_each(|summary| notes.absorb(summary.clone()));
        let batches = if settings.windowing.is_some() || scan.is_some() { Vec::new() } else { design.batches() };
        if settings.windowing.is_some() {
            solver.executor.require_device()?;
        }
        for (index, batch) in batches.iter().enumerate() {
            let count = batch.group_count() * design.targets();
            settings.progress.begin("fitting", Some(count));
            let own = solver.fit_with(batch, &settings.spec).map_err(|why| match why {
                Error::Input(_) if settings.spec.is_voom() => name_bad_count(&design, index, batch).unwrap_or(why),
                why => why,
            })?;
            notes.cautions.absorb(cautions::of_batch(batch, &own, settings)?);
            notes.warning = notes.warning.or(own.warning.clone());
            if settings.check {
                settings.progress.begin("checking", Some(count));
                let check = Check::new(batch, &own)?;
                let worst_at = (if count > 0 { design.group_of(index, check.worst_at.0) } else { 0 }, check.worst_at.1);
                notes.note(&design, Check { worst_at, ..check });
            }
            if let Some(Shuffling { shuffles, seed }) = settings.spec.resampling {
                let places = |problem| {
                    let terms = design.coefficients(design.layout_of(index, problem));
                    terms.enumerate().filter(|&(_, term)| tested[term]).map(|(place, _)| place).collect()
                };
                let request = permutations::PermutationRequest { batch, fits: &own, tested: &places, shuffles, seed };
                p_values.push(request.run(solver)?);
                notes.warning = notes.warning.or(p_values[index].warning.clone());
            }
            fits.push(own);
        }
        drop(batches);
        // A scan that is kept never reads its rows again.
        if scan.as_ref().and_then(Scan::summary).is_none() {
            design.values.record_checksums();
        }
        set_level_statuses(&design, &mut fits, &mut p_values);
        design.values.warnings.iter().for_each(|warning| notes.warn(warning.clone()));
        let mut fitted = Self::of(Restored { design, fits, p_values, dependent: Default::default() }, settings);
        fitted.prior = match settings.moderation {
            Moderation::Own => Some(Prior::of(fitted.variances().collect())),
            _ => fitted.prior,
        };
        fitted.prior.inspect(|&prior| fitted.fits.iter_mut().for_each(|fits| fits.moderate(prior)));
        Ok(Self { device: Some(solver.device()), scan, summary: notes.and(fitted.summary), ..fitted })
    }

    /// Wraps the fits of a saved model.
    pub fn of(Restored { design, fits, p_values, dependent }: Restored, settings: &Arc<Settings>) -> Self {
        let collinear = dependent.into();
        let summary = Summary::of(&design, SolvedDesign { design: &design, fits: &fits, collinear: &collinear }.all());
        let (prior, settings, refitted) = (settings.moderation.given(), Arc::clone(settings), OnceLock::new());
        Self { design, settings, device: None, fits, refitted, scan: None, collinear, p_values, prior, summary }
    }

    /// Whether its fits exist before any table is asked for.
    pub fn is_made(&self) -> bool {
        self.settings.windowing.is_none() && self.scan.as_ref().is_none_or(|scan| scan.summary().is_some())
    }

    /// Each fit's own sigma and residual degrees of freedom.
    pub fn variances(&self) -> impl Iterator<Item = (f64, f64)> {
        self.solved().all().filter_map(|entry| Some((entry.fit.sigma(), entry.fit.df_resid()? as f64)))
    }

    /// The fits as they were first made.
    pub fn solved(&self) -> SolvedDesign<'_> {
        SolvedDesign { design: &self.design, fits: &self.fits, collinear: &self.collinear }
    }

    /// The fits with at least the detail that `depth` asks for. They are fitted again if they lack it.
    pub fn solved_to(&self, depth: Depth) -> Result<SolvedDesign<'_>> {
        if depth <= self.settings.spec.depth {
            return Ok(self.solved());
        }
        let fits = match self.refitted.get() {
            Some(fits) => fits,
            None => self.fit_again(depth).map(|fits| self.refitted.get_or_init(|| fits))?,
        };
        Ok(SolvedDesign { fits, ..self.solved() })
    }

    fn fit_again(&self, depth: Depth) -> Result<Vec<Fits>> {
        let mut spec = self.settings.spec;
        spec.depth = depth;
        let (design, batches) = (&self.design, self.rows().map(|()| self.design.batches())?);
        let size = |batch: &Batch<'_>| {
            let [line, covariance] = spec.depth.lengths(batch.coefficients(), batch.coefficients(), spec.is_robust());
            8 * (line + covariance) * batch.group_count() * design.targets()
        };
        self.settings
            .reading
            .limit()
            .require(batches.iter().map(size).sum(), || "the covariances of all fits at once".to_owned())?;
        // A GPU that served the first fits may be gone, as after a fork.
        let solver = Solver::new(self.device.map_or(Device::Cpu, Device::without_gpu));
        design.progress.begin("fitting", Some(self.solved().len()));
        let mut fits = batches.iter().map(|batch| solver.fit_with(batch, &spec)).collect::<Result<Vec<_>>>()?;
        set_level_statuses(design, &mut fits, &mut []);
        Ok(fits)
    }

    pub fn is_saved(&self) -> bool {
        self.device.is_none()
    }

    /// Refuses to go on unless the rows that were fitted are at hand, and unchanged.
    pub fn rows(&self) -> Result<()> {
        if self.is_saved() {
            refuse!(
                "a saved model holds none of the rows that it was fitted to, and this needs them; predict for some data instead"
            );
        }
        self.design.values.verify(None)
    }
}

/// The refusal of targets that are not counts, with the names that the user knows.
fn name_bad_count(design: &Design, index: usize, batch: &Batch<'_>) -> Option<Error> {
    let (problem, bad) = find_bad_count(batch)?;
    let group = design.values.groups.describe(design.group_of(index, problem)).ok()?;
    let cause = bad.describe(|target| quote(&design.plan.formula.targets[target].label).to_string(), &group);
    Some(message!("{} needs counts, but {cause}", opt("voom")).into())
}
