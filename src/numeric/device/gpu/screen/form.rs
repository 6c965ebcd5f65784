//! The two forms of a screen's shader, and the race between them.

use std::time::{Duration, Instant};

use super::{Gpu, ScreenKernel};
use crate::{
    base::{
        error::Result,
        progress::Progress,
        vectors::{dot, scattered},
    },
    numeric::device::screen::{MARGIN, PANEL, Pack, Profile, QUAD, field},
};

/// The rows and targets of the race, and its most candidates.
const ROWS: usize = 512;
const TARGETS: usize = 2048;
const MAX_CANDIDATES: usize = 8192;

/// In a run this long, the latency of a submission is negligible.
const MIN_DURATION: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScreenForm {
    /// f32 in each thread's registers, which every GPU has.
    Plain,
    /// Cooperative matrices of f16, `side` by `side`, in workgroups of so many threads.
    Matrix { side: u32, threads: u32 },
}

impl ScreenForm {
    pub const FEATURES: wgpu::Features = wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(wgpu::Features::SHADER_F16)
        .union(wgpu::Features::SUBGROUP);

    /// The workgroup memory that the matrix form needs.
    pub const WORKGROUP_BYTES: u32 = 28 << 10;

    /// The matrix form with the largest matrices that an adapter has.
    pub fn matrix(adapter: &wgpu::Adapter) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let (shapes, threads) = (adapter.cooperative_matrix_properties(), 4 * adapter.get_info().subgroup_max_size);
        let has_side = |&side: &u32| {
            let mut mixed = shapes.iter().filter(|shape| (shape.ab_type, shape.cr_type) == (F16, F32));
            mixed.any(|shape| [shape.m_size, shape.n_size, shape.k_size] == [side; 3])
        };
        let is_able = adapter.features().contains(Self::FEATURES)
            && adapter.limits().max_compute_workgroup_storage_size >= Self::WORKGROUP_BYTES
            && threads <= wgpu::Limits::downlevel_defaults().max_compute_invocations_per_workgroup;
        [16, 8].into_iter().find(has_side).filter(|_| is_able).map(|side| Self::Matrix { side, threads })
    }

    pub fn source(self) -> String {
        use field::{COUNT, ERROR, EXCESS, GAP_BOUND, LEVERAGE, SCALE, THRESHOLD};
        let main = match self {
            Self::Plain => include_str!("../../../../../shaders/screen.wgsl").to_owned(),
            Self::Matrix { side, threads } => format!(
                "{}\nconst SIDE = {side}u;\nconst THREADS = {threads}u;\nalias Left = coop_mat{side}x{side}<f16, A>;\n\
                 alias Right = coop_mat{side}x{side}<f16, B>;\nalias Sums = coop_mat{side}x{side}<f32, C>;",
                include_str!("../../../../../shaders/screen_matrix.wgsl")
            ),
        };
        format!(
            "{main}\nconst SCALE = {SCALE}u;\nconst ERROR = {ERROR}u;\nconst THRESHOLD = {THRESHOLD}u;\n\
             const LEVERAGE = {LEVERAGE}u;\nconst GAP_BOUND = {GAP_BOUND}u;\nconst EXCESS = {EXCESS}u;\n\
             const FIELDS = {COUNT}u;\nconst MARGIN = {MARGIN}f;\n{}",
            include_str!("../../../../../shaders/pairs.wgsl")
        )
    }

    /// What the shader multiplies in place of a 16-bit integer.
    #[inline(always)]
    pub(super) fn value(self, whole: i16) -> f32 {
        let (half, kept) = if self == Self::Plain { (0, !0) } else { (0x1000, 0xffff_e000) };
        f32::from_bits((f32::from(whole).to_bits() + half) & kept)
    }

    /// |computed xᵀy − xᵀy| ≤ n·ε·‖x‖·‖y‖ for such values in n rows (Higham, 2002, section 3.1), with ε a whole unit in
    /// the last place because a GPU may round towards zero. The 32 covers the sums of the checksum. A matrix unit adds
    /// at least four products at once, and may round their sum once more.
    pub(super) fn summation_error(self, rows: usize) -> f32 {
        (rows + 32) as f32 * f32::EPSILON * if self == Self::Plain { 1.0 } else { 1.25 }
    }

    /// The same bound for the integers themselves. f16 moves each by at most u = 2⁻¹¹ of its size, and so xᵀy by at
    /// most (2u + u²)·‖x‖·‖y‖.
    pub(super) fn error_bound(self, rows: usize) -> f32 {
        let growth = if self == Self::Plain { 1.0 } else { (1.0 + 1.0 / 2048_f32).powi(2) };
        growth - 1.0 + growth * self.summation_error(rows)
    }
}

impl Gpu {
    /// The forms that this GPU offers.
    pub fn screen_forms(&self) -> impl Iterator<Item = ScreenForm> {
        [ScreenForm::Plain].into_iter().chain(self.matrix_form)
    }

    /// The form that screens faster on this GPU, and its products a second. A matrix form that does not compile, or that
    /// fails a check, loses: wgpu calls the feature experimental, and the plain form may still be sound.
    pub fn faster_screen(&self) -> Result<(ScreenForm, f64)> {
        if let Some(&winner) = self.faster_screen.get() {
            return Ok(winner);
        }
        let (targets, plain) = (waves::<PANEL>(TARGETS), ScreenForm::Plain);
        let speed = |form| -> Result<_> {
            let kernel = ScreenKernel::new(self, form, &targets)?;
            let time = |candidates: &Pack<QUAD>| -> Result<_> {
                let start = Instant::now();
                Ok(kernel.checked(self, candidates, &targets, 1, &Progress::default())?.map(|_| start.elapsed()))
            };
            // The first run compiles the shader. The planted strip fills each run's last workgroup.
            let (mut candidates, mut elapsed) = (32, time(&waves(QUAD))?.map(|_| Duration::ZERO));
            while candidates < MAX_CANDIDATES && elapsed.is_ok_and(|elapsed| elapsed < MIN_DURATION) {
                candidates *= 4;
                elapsed = time(&waves(candidates - QUAD))?;
            }
            Ok(elapsed.map(|elapsed| (ROWS * TARGETS * candidates) as f64 / elapsed.as_secs_f64()))
        };
        let mut winner = (plain, speed(plain)?.map_err(|why| self.fail(why))?);
        if let Some(form) = self.matrix_form.filter(|form| self.compiles(&form.source())) {
            // f16 lets more pairs pass, so it has to win clearly.
            winner = speed(form)?.ok().filter(|&speed| speed > 1.25 * winner.1).map_or(winner, |speed| (form, speed));
        }
        Ok(*self.faster_screen.get_or_init(|| winner))
    }
}

/// Columns that are one irregular wave at different lags, so that few pairs pass.
fn waves<const WIDTH: usize>(columns: usize) -> Pack<WIDTH> {
    let wave: Vec<f64> = (0..columns + ROWS).map(|at| scattered(at * at) - 0.5).collect();
    let mut pack = Pack::new(ROWS, columns);
    let mut strips = pack.strips_mut();
    for (column, values) in wave.windows(ROWS).take(columns).enumerate() {
        let profile = Profile { threshold: 0.5, leverage: 0.0, gaps: 0.0, excess: 0.0 };
        strips[column / WIDTH].put(column % WIDTH, values, dot(values, values), profile);
    }
    pack
}
