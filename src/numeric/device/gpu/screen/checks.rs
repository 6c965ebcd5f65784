//! What the host compares a screen's results with: sums of products, planted pairs, and its own screen of a few strips.

use std::ops::Range;

use super::ScreenForm;
use crate::{
    base::{error::Result, progress::Progress, vectors::vectorised},
    numeric::device::screen::{MARGIN, PANEL, Pack, Passed, PassedBlock, QUAD, cpu, field},
};

/// The sum of a strip's columns as a shader sees them, which f32 holds exactly, and a bound on the sum of their lengths.
pub(super) struct StripTotal(Vec<[f32; 2]>, f64);

impl StripTotal {
    pub fn new<const WIDTH: usize>(pack: &Pack<WIDTH>, strip: usize, form: ScreenForm) -> Self {
        let (pairs, fields) = pack.strip(strip);
        let mut sums = vec![[0.0; 2]; pairs.len()];
        vectorised(
            #[inline(always)]
            || {
                for (sum, words) in sums.iter_mut().zip(pairs) {
                    let (mut lanes, mut count) = ([0.0; 2 * PANEL], 2 * WIDTH);
                    for (lane, &whole) in lanes.iter_mut().zip(bytemuck::cast_slice(words)) {
                        *lane = form.value(whole);
                    }
                    while count > 2 {
                        count /= 2;
                        (0..count).for_each(|lane| lanes[lane] += lanes[lane + count]);
                    }
                    *sum = [lanes[0], lanes[1]];
                }
            },
        );
        let length = |(&scale, &error): (&f32, &f32)| if scale > 0.0 { f64::from((1.0 + error) / scale) } else { 0.0 };
        Self(sums, fields[field::SCALE].iter().zip(&fields[field::ERROR]).map(length).sum())
    }

    /// Whether `sum` can be that of all products of the two strips, each with this relative error.
    pub fn multiplies_to(&self, other: &Self, sum: f32, error: f32) -> bool {
        let (left, right) = (self.0.as_flattened().as_chunks::<8>().0, other.0.as_flattened().as_chunks::<8>().0);
        let sums = vectorised(
            #[inline(always)]
            || {
                let mut sums = [0.0; 8];
                for (left, right) in left.iter().zip(right) {
                    (0..8).for_each(|lane| sums[lane] += f64::from(left[lane]) * f64::from(right[lane]));
                }
                sums
            },
        );
        (f64::from(sum) - sums.iter().sum::<f64>()).abs() <= f64::from(error) * self.1 * other.1
    }
}

/// A strip of candidates that lie just above and just below the threshold with one target. They are copies of it, whose
/// scales say that they are far longer than they are.
pub(super) struct PlantedStrip {
    pub pack: Pack<QUAD>,
    pub total: StripTotal,
    target: Option<usize>,
}

impl PlantedStrip {
    /// Takes the first of `choices` that does not pass with nearly every partner.
    pub fn new(targets: &Pack<PANEL>, mut choices: impl Iterator<Item = usize>, form: ScreenForm) -> Self {
        use field::{ERROR, GAP_BOUND, LEVERAGE, SCALE, THRESHOLD};
        let of = |target: usize, field: usize| targets.strip(target / PANEL).1[field][target % PANEL];
        let target = choices.find(|&at| of(at, LEVERAGE) + of(at, GAP_BOUND) < 0.9 && of(at, THRESHOLD) > 0.0);
        let (mut pack, error_bound) = (Pack::new(2 * targets.pairs, QUAD), form.error_bound(2 * targets.pairs));
        let mut square = 0.0;
        if let Some((target, strip)) = target.zip(pack.strips_mut().pop()) {
            let (pairs, fields) = strip.0.split_at_mut(targets.pairs);
            for (copies, words) in pairs.iter_mut().zip(targets.strip(target / PANEL).0) {
                let word = words[target % PANEL];
                *copies = [word; QUAD];
                square += f64::from(word as i16).powi(2) + f64::from(word as i32 >> 16).powi(2);
            }
            // The inequality of `device/screen/mod.rs`, solved for |xᵀy| with a candidate that lacks no row.
            let (room, threshold) = (1.0 - MARGIN - of(target, LEVERAGE), of(target, THRESHOLD));
            let least = (threshold * (room - of(target, GAP_BOUND)) * room).sqrt() / (1.0 - of(target, LEVERAGE));
            let (scale, margin) = (least / (square as f32 * of(target, SCALE)), 2.0 * error_bound + 1e-3);
            // The first two meet the target's threshold, and the others their own, which is four times that.
            let fields: &mut [[f32; QUAD]] = bytemuck::cast_slice_mut(fields);
            fields[THRESHOLD] = [0.0, 0.0, 4.0 * threshold, 4.0 * threshold];
            fields[SCALE] = [1.0 + margin, 1.0 - margin, 2.0 + 2.0 * margin, 2.0 - 2.0 * margin].map(|own| own * scale);
            // This cancels the error bounds that the test must add.
            fields[ERROR] = [-error_bound - of(target, ERROR); QUAD];
        }
        let total = StripTotal(StripTotal::new(&pack, 0, form).0, QUAD as f64 * square.sqrt());
        Self { pack, total, target }
    }

    /// Whether the two above the threshold are among the strip's passing blocks, and the two below it are not.
    pub fn is_judged_right(&self, blocks: &[PassedBlock]) -> bool {
        self.target.is_none_or(|target| {
            let block = blocks.iter().find(|block| block.four as usize == target / 4);
            block.is_some_and(|block| block.bits >> (target % 4) & 0x1111 == 0x0101)
        })
    }
}

/// The spot check recomputes some strips on the CPU, with a looser and with a stricter test. The GPU must pass no pair
/// that the first rejects, and every pair that the second passes, which can matter only where it differs from the first.
pub(super) fn agrees_with_cpu(
    passed: &Passed,
    (candidates, quads): (&Pack<QUAD>, Range<usize>),
    targets: &Pack<PANEL>,
    error_bound: f32,
    progress: &Progress,
) -> Result<bool> {
    // The panels in which `first` passes a pair that `second` does not.
    let surplus = |first: &Passed, second: &Passed| {
        let blocks = quads.clone().flat_map(|quad| first.by_quad[quad].iter().map(move |block| (quad, block)));
        let more = blocks.filter(|(quad, block)| block.bits & !second.bits(*quad, block.four) != 0);
        let mut panels: Vec<usize> = more.map(|(_, block)| block.four as usize * 4 / PANEL).collect();
        panels.sort_unstable();
        panels.dedup();
        panels
    };
    let recompute = |panels: &[usize], error| cpu::screen(candidates, quads.clone(), targets, panels, error, progress);
    let loose = recompute(&Vec::from_iter(0..targets.strips()), 3.0 * error_bound)?;
    let strict = recompute(&surplus(&loose, passed), -error_bound / 4.0)?;
    Ok(surplus(passed, &loose).is_empty() && surplus(&strict, passed).is_empty())
}
