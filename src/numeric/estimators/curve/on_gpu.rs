//! Fits blocks on the CPU, or with their search on a GPU. Each thread packs its own blocks, waits for the GPU's
//! proposals, checks a few, and finishes them all.

use pulp::{Simd, WithSimd};

use super::{
    CurveFitter, CurveModel, CurveRows, blocks,
    draws::{feature_statistics, statistics},
    lanes::CurveLanes,
    marquardt::FIRST_DAMPING,
    screen::Effort,
    search::{CurveSearch, RANKING, SAME_LOSS},
};
use crate::{
    base::{
        error::Result,
        lanes::{Lane, Vector},
        parallel::spread,
    },
    numeric::{
        batch::{Batch, Reader},
        device::{
            BlockWork, Opened,
            gpu::{CurveKernel, CurvePack, CurvePlan},
        },
        expression::Registers,
        fits::{Fits, OutputBlock},
        spec::{CurveLoss, Spec, Start},
    },
};

/// The most fits in a submission, and the most passes over a row. A slow GPU takes about 0.1 s for those.
const MAX_FITS: usize = 8192;
const MAX_ROW_PASSES: usize = 1 << 27;

/// The most rows in a submission, of which each thread holds a copy.
const MAX_ROWS: usize = 1 << 17;

/// With sizes between this and its reciprocal, the squares of the Jacobian stay within the range of f32.
const MAX_SIZE: f64 = 1e12;

/// A column must vary by this fraction of its size, so that f32 keeps four digits of its variation.
const MIN_VARIATION: f64 = 1e-3;

/// The fits of each submission that the CPU searches too.
const CHECKED_FITS: usize = 4;

/// The relative error of one of a GPU's operations. WGSL allows its sine 2⁻¹¹, and its arctangent 4,096 units in the last
/// place.
const GPU_ROUNDOFF: f64 = 1.0 / 1024.0;

/// The time of one instruction on one row, on a slow core.
const INSTRUCTION_SECONDS: f64 = 0.4e-9;

pub(super) struct CurveWork<'a> {
    pub fitter: CurveFitter<'a>,
    pub spec: Spec,
    /// `None` if a GPU has no part in this curve.
    pub kernel: Option<&'a CurveKernel>,
}

impl CurveModel {
    /// The number of nonlinear parameters that the curve gives no start.
    fn open(&self) -> usize {
        self.given[self.linear..].iter().filter(|start| **start == Start::Search).count()
    }

    /// The shaders that search for this curve in fits of about so many rows, if there is a search and f32 can hold the
    /// curve's numbers.
    pub fn kernel(&self, rows: usize) -> Option<CurveKernel> {
        let mut numbers = self.screen.program.numbers.iter().chain(&self.lower).chain(&self.upper);
        (self.open() > 0 && numbers.all(|&number| number == 0.0 || number.is_infinite() || is_in_range(number)))
            .then_some(())?;
        let Effort { starts, rivals, reserves } = self.effort_for(self.open(), rows);
        CurveKernel::new(&CurvePlan {
            starts: &self.starts.program,
            screen: (&self.screen.program, &self.screen.products),
            slopes: (&self.gauss_newton.program, &self.gauss_newton.products),
            linear: self.linear,
            projected: if self.loss == CurveLoss::Squares { self.linear } else { 0 },
            bounds: [&self.lower, &self.upper],
            uniforms: self.uniforms(starts),
            rivals,
            kept: rivals + reserves,
            radius: Self::radius(starts, self.open()),
            first_damping: FIRST_DAMPING,
            tolerance: RANKING.tolerance,
            same_loss: SAME_LOSS,
            max_passes: RANKING.max_passes,
        })
    }

    /// The factor on a fit's weights that gives its weighted target the length 1.
    fn weight_scale(&self, rows: &CurveRows, fit: usize) -> f64 {
        let fit = &rows.fits[fit];
        if self.loss == CurveLoss::Squares { fit.raw_squares } else { fit.mean * fit.counts.weight }.recip()
    }
}

fn is_in_range(value: f64) -> bool {
    (MAX_SIZE.recip()..=MAX_SIZE).contains(&value.abs())
}

impl BlockWork for CurveWork<'_> {
    fn row_cost(&self) -> (f64, f64) {
        let CurveFitter { model, batch, .. } = self.fitter;
        let kernel = self.kernel.filter(|kernel| batch.rows() <= kernel.max_rows * batch.group_count());
        let [screen, slopes] =
            [&model.screen, &model.gauss_newton].map(|own| own.program.each_row.len() + own.products.len());
        // A descent takes about eight passes.
        let instructions = kernel.map_or(0, |kernel| kernel.starts * screen + 8 * kernel.rivals * slopes);
        let targets = batch.targets.width() as f64;
        (targets * instructions as f64 * INSTRUCTION_SECONDS, targets * model.columns() as f64)
    }

    fn fill(&mut self, gpu: Option<&Opened>, outputs: &mut [OutputBlock<'_>]) -> Result<()> {
        let CurveFitter { model, batch, .. } = self.fitter;
        let device = gpu.zip(self.kernel);
        if let Some((gpu, kernel)) = device {
            // This compiles the shaders, before any thread waits for them.
            kernel.run(gpu, &CurvePack::default(), &batch.progress)?;
        }
        let (passes, mut rest) =
            (self.kernel.map_or(1, |kernel| 2 * kernel.starts + kernel.kept * RANKING.max_passes), outputs);
        let most_blocks = if device.is_some() { rest.len().div_ceil(2 * rayon::current_num_threads()) } else { 1 };
        let submissions = std::iter::from_fn(|| {
            let (mut fits, mut rows) = (0, 0);
            let has_room = |OutputBlock { block, .. }: &&OutputBlock<'_>| {
                (fits, rows) = (fits + block.fits(), rows + block.rows(batch).len() * block.targets.len());
                fits <= MAX_FITS && rows <= MAX_ROWS.min(MAX_ROW_PASSES / passes)
            };
            let count = rest.iter().take(most_blocks).take_while(has_room).count();
            rest.split_off_mut(..count.max(1))
        });
        let scratch = || (Reader::new(batch, 0..0), Vec::<CurveRows>::new());
        let fill = |(reader, all): &mut (Reader<'_>, Vec<CurveRows>), outputs: &mut [OutputBlock<'_>]| {
            all.resize_with(outputs.len(), Default::default);
            all.iter_mut().zip(&*outputs).for_each(|(rows, output)| rows.read(model, &output.block, reader));
            let proposals = device.map(|(gpu, kernel)| self.propose(gpu, kernel, all)).transpose()?.unwrap_or_default();
            for (at, (rows, output)) in all.iter().zip(outputs).enumerate() {
                batch.progress.advance(output.block.fits())?;
                self.fitter.fit_block(rows, proposals.get(at).map_or(&[], Vec::as_slice), output);
            }
            Ok(())
        };
        spread(submissions).try_map_with(scratch, fill).map(drop)
    }

    fn try_on(&self, gpu: Option<&Opened>, first_rows: &Batch<'_>) -> Result<()> {
        let fitter = CurveFitter::new(self.fitter.model, first_rows, self.spec.errors, false);
        CurveWork { fitter, ..*self }.fill(gpu, &mut Fits::new(first_rows, &self.spec).outputs(blocks(first_rows)))
    }
}

impl CurveWork<'_> {
    /// The proposals for each of the blocks whose rows these are, or none at all if the CPU has found a lower minimum.
    fn propose(&self, gpu: &Opened, kernel: &CurveKernel, all: &[CurveRows]) -> Result<Vec<Vec<f64>>> {
        let (CurveFitter { model, batch, epsilons, vectors, .. }, width) = (&self.fitter, self.fitter.model.width());
        let (pack, sent) = pack(model, kernel, all);
        let (results, sample) = kernel.run(gpu, &pack, &batch.progress)?;
        let mut proposals = Vec::from_iter(all.iter().map(|rows| vec![f64::NAN; rows.fits.len() * width]));
        for (&(block, fit), result) in sent.iter().zip(results.chunks_exact(width + 1)) {
            for (at, (out, &value)) in proposals[block][fit * width..].iter_mut().zip(&result[1..]).enumerate() {
                let bound = [model.lower[at], model.upper[at]].into_iter().find(|&bound| bound as f32 == value);
                *out = bound.unwrap_or(value.into());
            }
        }

        let is_proposed = |&at: &usize| !results[at * (width + 1)].is_nan();
        for at in (sample..sent.len()).chain(0..sample).filter(is_proposed).take(CHECKED_FITS) {
            let ((block, fit), progress) = (sent[at], &batch.progress);
            let (rows, proposals) = (&all[block], &proposals[block][..]);
            let search = CurveSearch { model, rows, is_long: rows.is_long(fit), epsilons, proposals, progress };
            let [loss, rounding, searched] = vectors.dispatch(SpotCheck { search, fit });
            progress.proceed()?;
            // The lengths of two vectors of residuals differ by at most that of their difference. The twentieth allows
            // for the last step, whose fall the GPU only predicts.
            let scale = model.weight_scale(rows, fit);
            let (claimed, allowed) =
                (f64::from(results[at * (width + 1)]) / scale, GPU_ROUNDOFF * (rounding + scale.recip()).sqrt());
            if (claimed.sqrt() - loss.sqrt()).abs() > allowed + 0.05 * loss.sqrt() {
                return Err(gpu.fail("the loss of a curve that it found differs from the CPU's"));
            } else if loss > searched * 1.01 + 1e-10 / scale {
                return Ok(Vec::new());
            }
        }
        Ok(proposals)
    }
}

/// Packs the fits that need a search and that f32 can hold, and lists the block and the index of each.
fn pack(model: &CurveModel, kernel: &CurveKernel, all: &[CurveRows]) -> (CurvePack, Vec<(usize, usize)>) {
    let (mut pack, mut sent, features) = (CurvePack::default(), Vec::new(), model.columns() - 2);
    let (mut numbers, mut sorted, mut columns) = (Vec::new(), Vec::new(), Vec::new());
    let (mut design, mut shared, mut holds_features) = (None, 0, true);
    for (block, rows) in all.iter().enumerate() {
        for (index, fit) in rows.fits.iter().enumerate() {
            let given = &fit.given[model.linear..model.width()];
            let holds_target = is_in_range((fit.raw_squares / fit.counts.weight).sqrt())
                && fit.total_squares >= MIN_VARIATION.powi(2) * fit.raw_squares;
            // A fit that the CPU would search from other starts stays there, so that the device changes no answer.
            let open = given.iter().filter(|start| start.is_nan()).count();
            let is_alike = open == model.open() && model.effort_for(open, fit.counts.rows).starts == kernel.starts;
            if !(fit.refusal.is_none() && is_alike && holds_target && fit.counts.rows <= kernel.max_rows) {
                continue;
            }
            columns.clear();
            columns.extend(rows.columns(index));
            // Neighbouring fits mostly have the same features.
            if design.replace((block, fit.design)) != design {
                numbers.clear();
                columns[..features].iter().for_each(|values| feature_statistics(values, &mut sorted, &mut numbers));
                (shared, holds_features) =
                    (numbers.len(), columns[..features].iter().all(|values| holds_feature(values)));
            }
            if holds_features {
                numbers.truncate(shared);
                let extreme = if model.starts.locations == 0 { 0 } else { rows.extreme(index) };
                statistics(rows, index, extreme, given, &mut numbers);
                pack.push(kernel, &numbers, &columns, model.weight_scale(rows, index).sqrt());
                sent.push((block, index));
            }
        }
    }
    (pack, sent)
}

/// Whether f32 can tell a feature's values apart, as it cannot a timestamp's.
fn holds_feature(values: &[f64]) -> bool {
    let finite = values.iter().filter(|value| value.is_finite());
    let (low, high) =
        finite.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &value| (low.min(value), high.max(value)));
    let size = high.max(-low);
    size == 0.0 || (is_in_range(size) && (high == low || high - low >= MIN_VARIATION * size))
}

/// Gives the loss at one fit's proposal, the squared length of its residuals' rounding errors over u², and the lowest loss
/// that the CPU's search finds.
struct SpotCheck<'a> {
    search: CurveSearch<'a>,
    fit: usize,
}

impl WithSimd for SpotCheck<'_> {
    type Output = [f64; 3];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let (Self { search, fit }, zero) = (self, Vector::from_fn(simd, |_| 0.0));
        let CurveSearch { model, rows, is_long, proposals, progress, .. } = search;
        let (mut lanes, places) = (CurveLanes::new(simd, model, rows, is_long, progress), model.closing.places);
        let proposal =
            Vec::from_iter(proposals[fit * places.width..][..places.width].iter().map(|&value| zero.splat(value)));
        let mut sums = vec![zero; places.count];
        lanes.load(None, fit);
        lanes.sum(&model.closing, &Registers::new(zero, &model.closing.program), &proposal, &mut sums);
        let searched = search.search(&mut lanes, &[fit], |fit| rows.fits[fit].given)[0].loss;
        [sums[places.loss].get(0), sums[places.roundings + places.width].get(0), searched]
    }
}
