//! Runs `shaders/curve.wgsl`, with a prelude that is generated from a curve's programs.

use bytemuck::cast_slice;

use super::{Gpu, launch::PendingLaunch};
use crate::{
    base::{error::Result, progress::Progress},
    numeric::expression::{Program, wgsl_number, wgsl_primitives},
};

/// The loss of a point that has none.
const NO_LOSS: f32 = 3e38;

/// Mesa's software drivers end a thread's loops after 65,535 turns in all.
const MAX_TURNS: usize = 60_000;

/// Beyond this, a thread's matrices are far from fitting its registers.
const MAX_WIDTH: usize = 10;

/// The losses of these starts and the picks among them fit the workgroup memory that every GPU has.
const MAX_STARTS: usize = 3072;

/// Longer programs take drivers seconds to compile.
const MAX_INSTRUCTIONS: usize = 2000;

/// A thread sums all of a fit's rows, in f32.
const MAX_ROWS: usize = 4096;

/// A dispatch that resumes a point has taken a step after so many passes.
const MIN_PASSES: usize = 4;

const STAGES: [&str; 3] = ["SCREEN", "DESCEND", "CHOOSE"];

/// A program on a row's columns, and the sums of products of its outputs: two outputs, and the sum's place among the
/// entries of JᵀJ by column, then Jᵀr, and then the loss.
pub(crate) type SummedProgram<'a> = (&'a Program, &'a [[usize; 3]]);

/// A search as the shader's header describes it.
pub(crate) struct CurvePlan<'a> {
    pub starts: &'a Program,
    pub screen: SummedProgram<'a>,
    pub slopes: SummedProgram<'a>,
    pub linear: usize,
    /// The leading parameters in which the loss is quadratic.
    pub projected: usize,
    pub bounds: [&'a [f64]; 2],
    /// For one nonlinear parameter after another, each start's number.
    pub uniforms: Vec<f64>,
    pub rivals: usize,
    pub kept: usize,
    pub radius: f64,
    pub first_damping: f64,
    pub tolerance: f64,
    pub same_loss: f64,
    pub max_passes: usize,
}

/// The shaders of one curve.
pub(crate) struct CurveKernel {
    /// By stage, each with its threads in a workgroup.
    sources: [(String, usize); 3],
    uniforms: Vec<f32>,
    width: usize,
    pub starts: usize,
    pub rivals: usize,
    pub kept: usize,
    max_passes: usize,
    /// The most loop turns in the solves of one pass.
    solve_turns: usize,
    /// The most rows that a fit may have.
    pub max_rows: usize,
}

/// The fits of one submission.
#[derive(Default)]
pub(crate) struct CurvePack {
    fits: Vec<u32>,
    values: Vec<f32>,
    count: usize,
    longest: usize,
}

impl CurvePack {
    /// Adds a fit. The last of its `columns` is multiplied by `scale`.
    pub fn push(&mut self, kernel: &CurveKernel, statistics: &[f64], columns: &[&[f64]], scale: f64) {
        let (first, rows) = (self.values.len(), columns[0].len());
        self.fits.extend([kernel.uniforms.len() + first, rows].map(|count| count as u32));
        self.fits.extend(statistics.iter().map(|&value| (value as f32).to_bits()));
        self.values.resize(first + rows * columns.len(), 0.0);
        for (at, column) in columns.iter().enumerate() {
            let factor = if at + 1 == columns.len() { scale } else { 1.0 };
            let rows = self.values[first..].chunks_exact_mut(columns.len());
            rows.zip(*column).for_each(|(row, value)| row[at] = (value * factor) as f32);
        }
        (self.count, self.longest) = (self.count + 1, self.longest.max(rows));
    }
}

impl CurveKernel {
    /// `None` if the shader cannot take this curve.
    pub fn new(plan: &CurvePlan<'_>) -> Option<Self> {
        let (width, [lower, upper]) = (plan.bounds[0].len(), plan.bounds);
        let starts = plan.uniforms.len().checked_div(width - plan.linear)?;
        let programs = [plan.starts, plan.screen.0, plan.slopes.0];
        let instructions: usize = programs.iter().map(|own| own.once.len() + own.each_row.len()).sum();
        (width <= MAX_WIDTH && starts <= MAX_STARTS && instructions <= MAX_INSTRUCTIONS).then_some(())?;

        // These count the turns as if no loop were unrolled.
        let bounds = (0..width).filter(|&at| lower[at].is_finite() || upper[at].is_finite()).count();
        let turns_of = |moving: usize| (bounds + 1) * (moving + 2).pow(3) + (moving + 2).pow(2) + 4 * width;
        let (solve_turns, threads) =
            (turns_of(plan.projected) + 2 * turns_of(width), if starts <= 32 { 32 } else { 64 });
        let for_start =
            (MAX_TURNS / starts.div_ceil(threads)).checked_sub(turns_of(plan.linear) + plan.kept * (width + 8))?;
        let for_pass = (MAX_TURNS / (MIN_PASSES + 1)).checked_sub(solve_turns)?;

        let columns = plan.slopes.0.inputs.len();
        let counts = [
            ("WIDTH", width),
            ("LINEAR", plan.linear),
            ("PROJECTED", plan.projected),
            ("BOUNDS", bounds),
            ("COLUMNS", columns),
            ("STATISTICS", plan.starts.parameters),
            ("STARTS", starts),
            ("RIVALS", plan.rivals),
            ("KEPT", plan.kept),
            ("MAX_PASSES", plan.max_passes),
        ];
        let numbers = [
            ("NO_LOSS", NO_LOSS.into()),
            ("RADIUS", plan.radius),
            ("FIRST_DAMPING", plan.first_damping),
            ("TOLERANCE", plan.tolerance),
            ("SAME_LOSS", plan.same_loss),
        ];
        let counts = counts.into_iter().chain(STAGES.into_iter().zip(0..));
        let mut body = String::from_iter(counts.map(|(name, count)| format!("const {name} = {count}u;\n")));
        body.extend(numbers.map(|(name, number)| format!("const {name} = {};\n", wgsl_number(number))));
        for (name, values) in [("lower", lower), ("upper", upper)] {
            let values = Vec::from_iter(values.iter().map(|&value| wgsl_number(value))).join(", ");
            body += &format!("fn {name}(j: u32) -> f32 {{\n    return array({values})[j];\n}}\n");
        }
        let row = Vec::from_iter((0..columns).map(|at| format!("values[at + {at}u]"))).join(", ");
        body += &format!("fn row_at(at: u32) -> array<f32, COLUMNS> {{\n    return array({row});\n}}\n");
        body.extend([
            plan.starts.wgsl("starts"),
            summed("screen", plan.screen, plan.linear),
            summed("slopes", plan.slopes, width),
        ]);
        body.extend([wgsl_primitives(), include_str!("../../../../shaders/curve.wgsl").to_owned()]);
        let source = |stage, threads| (format!("const STAGE = {stage};\nconst THREADS = {threads}u;\n{body}"), threads);
        Some(Self {
            sources: [source(STAGES[0], threads), source(STAGES[1], 64), source(STAGES[2], 64)],
            uniforms: plan.uniforms.iter().map(|&uniform| uniform as f32).collect(),
            max_rows: (for_start / (plan.linear + 3)).min(for_pass).min(MAX_ROWS),
            rivals: plan.rivals,
            kept: plan.kept,
            max_passes: plan.max_passes,
            width,
            starts,
            solve_turns,
        })
    }

    #[cfg(all(test, feature = "faults"))]
    pub fn sources(&self) -> impl Iterator<Item = String> + use<> {
        self.sources.clone().into_iter().map(|(source, _)| source)
    }

    /// Searches a pack of at most 65,535 fits. Returns for each the loss and then the parameters at which it ended, all
    /// NaN if that is no minimum. Also returns a number below the count of fits, which differs from launch to launch.
    pub fn run(&self, gpu: &Gpu, pack: &CurvePack, progress: &Progress) -> Result<(Vec<f32>, usize)> {
        let pipelines = self.sources.each_ref().map(|(source, _)| gpu.pipeline(source));
        if pack.count == 0 {
            return gpu.healthy().map(|()| (Vec::new(), 0));
        }
        // One more pass finds a fresh point's linear parameters.
        let passes = MAX_TURNS / (pack.longest + self.solve_turns) - 1;
        let (nonce, mut submission, words) = (gpu.next_nonce(), gpu.submission(), self.width + 2);
        let job = submission
            .stage_parts(&[cast_slice(&[nonce.0, pack.count as u32, passes as u32]), cast_slice(&pack.fits)])?;
        let values = submission.stage_parts(&[cast_slice(&self.uniforms), cast_slice(&pack.values)])?;
        let points = submission.scratch(4 * pack.count * self.kept * (self.width + 6))?;
        let results = submission.readback_buffer(4 * pack.count * words)?;

        let (across, resumes) = (pack.count.div_ceil(self.sources[1].1), (self.max_passes - 1).div_ceil(passes - 1));
        let descents =
            [self.rivals, self.kept].into_iter().flat_map(|ranks| std::iter::repeat_n((1, [across, ranks]), resumes));
        let stages = [(0, [pack.count, 1])].into_iter().chain(descents).chain([(2, [across, 1])]);
        let buffers = vec![&job, &values, &points, &results];
        let dispatches = Vec::from_iter(stages.map(|(stage, size)| (pipelines[stage].clone(), buffers.clone(), size)));
        let nonce_words = (0..pack.count * words).step_by(words);
        let launch = PendingLaunch { nonce, nonce_words, readback: submission.submit(&dispatches, false)? };
        let all: Vec<f32> = launch.read(progress, bytemuck::pod_collect_to_vec)?;
        let mut proposals = Vec::with_capacity(pack.count * (self.width + 1));
        for own in all.chunks_exact(words) {
            proposals.extend(own[1..].iter().map(|&value| if own[1] < NO_LOSS { value } else { f32::NAN }));
        }
        Ok((proposals, nonce.sample(pack.count)))
    }
}

/// A program's two functions, and `NAME_add`, which adds a row's products to the sums of `width` parameters.
fn summed(name: &str, (program, products): SummedProgram<'_>, width: usize) -> String {
    let statement = |&[a, b, place]: &[usize; 3]| {
        let sum = match place.checked_sub(width * width) {
            None => format!("gram[{}][{}]", place % width, place / width),
            Some(at) if at < width => format!("gradient[{at}]"),
            Some(_) => "loss".to_owned(),
        };
        format!("    (*sums).{sum} += row[{a}] * row[{b}];\n")
    };
    let (statements, outputs) = (String::from_iter(products.iter().map(statement)), program.outputs.len());
    program.wgsl(name)
        + &format!("fn {name}_add(sums: ptr<function, Sums>, row: array<f32, {outputs}>) {{\n{statements}}}\n")
}
