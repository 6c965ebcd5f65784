//! Absorbed effects and instruments: least squares on columns from which the effects have been taken.
//!
//! A part's usable rows are copied ([`sample`]), and each column loses its projection on the effects' dummies
//! ([`absorb`]). One or two plain fits on the ladder follow ([`stages`]), which [`answer`] turns into those of the
//! whole model. An intercept is an effect with one level. All of it runs on the CPU, while the rows are near.

mod absorb;
mod answer;
mod essential;
mod kept;
mod laplacian;
mod levels;
mod rank;
mod reduced;
mod sample;
mod stages;

use std::sync::{Arc, Mutex, PoisonError};

use absorb::Absorber;
use answer::Answer;
pub(crate) use kept::Absorbed;
pub(crate) use sample::Sample;
use stages::{Regressor, Stages};

use crate::{
    base::{
        error::{Result, refuse},
        parallel::spread,
    },
    numeric::{
        batch::{Batch, Part},
        device::cpu::each_part,
        fits::{Declaration, Fits, OutputBlock, Route, Status},
        inference::sandwich::Scheme,
        spec::{Depth, Errors, Spec},
    },
};

/// From so many rows on, a part's columns are shared out over the threads.
const LONG: usize = 1 << 14;

pub(crate) fn declaration() -> Declaration {
    let figures = &["r_squared", "adj_r_squared", "aic", "bic", "within_r_squared", "first_stage_f"];
    Declaration { figures, ..Declaration::default() }
}

/// Refuses what does not go with effects or instruments.
pub(crate) fn accept(spec: &Spec) -> Result<()> {
    if !spec.is_within() {
        refuse!("absorbed effects and instruments are for least squares, with no penalty, family or other loss");
    } else if matches!(spec.errors, Errors::Hc2 | Errors::Hc3) {
        refuse!(
            "HC2 and HC3 errors do not combine with absorbed effects or instruments: they need each row's leverage"
        );
    }
    Ok(())
}

/// Fills `fits`. As the `reference`, it absorbs to the last digit that it can and solves by QR.
pub(crate) fn fit(batch: &Batch<'_>, fits: &mut Fits, reference: bool) {
    let (spec, targets) = (fits.spec, fits.targets());
    let keeps = batch.effects.is_some() && spec.depth >= Depth::Line;
    let all = Mutex::new(vec![None; if keeps { fits.groups() * targets } else { 0 }]);
    each_part(batch, &mut fits.outputs(batch.blocks()), |_, gram, part, output| {
        let (mut sample, route) = (Sample::read(batch, part), if reference { Route::Reference } else { Route::Cpu });
        let columns = std::mem::take(&mut sample.columns);
        let (rows, scheme) = (sample.counts.rows, sample.scheme(batch, spec.errors));
        let mut regressor = Regressor { sample: &sample, gram, progress: &batch.progress, reference };
        match solve(batch, part, &spec, (&mut regressor, columns), scheme.as_ref(), output) {
            Err(status) => output.refuse(part, status, rows, route, scheme.as_ref()),
            Ok(kept) if keeps => {
                let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
                part.targets.iter().zip(kept).for_each(|(target, own)| all[part.group * targets + target] = Some(own));
            }
            Ok(_) => {}
        }
    });
    fits.absorbed = all.into_inner().unwrap_or_else(PoisonError::into_inner);
}

/// Writes the part's fits, and returns their effects if those are to be kept.
fn solve(
    batch: &Batch<'_>,
    part: Part<'_>,
    spec: &Spec,
    (regressor, mut columns): (&mut Regressor<'_>, Vec<absorb::Column>),
    scheme: Option<&Scheme>,
    output: &mut OutputBlock<'_>,
) -> Result<Vec<Absorbed>, Status> {
    let (sample, terms) = (regressor.sample, batch.terms.width());
    let instrumented = batch.instruments.as_ref().map_or(&[][..], |own| &own.terms);
    let (instruments, spent) = (columns.len() - terms - part.targets.len(), rank::rank(sample.effects.iter()));
    if sample.counts.negative_weight {
        return Err(Status::NegativeWeight);
    } else if sample.counts.rows < (spent + terms + instruments.saturating_sub(instrumented.len())).max(1) {
        return Err(Status::TooFewRows);
    }

    let searches = essential::Search::all(sample, &batch.progress, regressor.reference, scheme, &columns[..terms]);
    let absorber = Absorber::new(sample, &batch.progress, regressor.reference);
    let first_target = terms + instruments;
    let absorb = |(index, column): (usize, &mut absorb::Column)| absorber.absorb(column, index >= first_target);
    match sample.counts.rows {
        LONG.. => spread(columns.iter_mut().enumerate()).singly().map(absorb).into_iter().collect::<Result<(), _>>()?,
        _ => columns.iter_mut().enumerate().try_for_each(absorb)?,
    }
    let (terms, instruments, targets) = (&columns[..terms], &columns[terms..first_target], &columns[first_target..]);

    let mut stages = Stages::new(regressor, terms, instrumented, instruments, spent)?;
    let solved = stages.solve(regressor, targets)?;
    let mut answer = Answer::new(sample, &stages, batch.intercept, spent, scheme, searches, &batch.progress);
    let (mut shared, mut kept) = (None, Vec::new());
    for ((linear, column), &target) in solved.iter().zip(targets).zip(part.targets) {
        let slopes = stages.slopes(linear);
        if batch.effects.is_some() && spec.depth >= Depth::Line {
            if shared.is_none() {
                shared = Some(Arc::new(kept::Levels::new(regressor, &absorber, terms, &slopes)?));
            }
            kept.extend(shared.clone().map(|levels| Absorbed::new(levels, terms, &slopes, column)));
        }
        answer.write(linear, &slopes, column, output.slot(part.group, target))?;
    }
    Ok(kept)
}
