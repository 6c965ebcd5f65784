//! The back end for f64: it interprets a program on a tile of vectors at a time. The lanes may hold rows or fits, and
//! no lane's result depends on its neighbours.

use std::{cell::Cell, f64::consts::TAU};

use pulp::{Simd, WithSimd};

use super::{Instruction, Primitive, Program};
use crate::base::{
    elementary::{MAX_ANGLE, REACH},
    lanes::{Lane, Mask, Vector},
    vectors::{Vectors, compiled_for},
};

/// The vectors in a register: enough to outweigh decoding an instruction, and few enough for the L1 cache.
pub(crate) const TILE: usize = 32;

/// The values of one register or input on some rows. It is aligned, so that no vector spans two cache lines.
#[derive(Clone)]
#[repr(align(64))]
pub(crate) struct VectorTile<S: Simd>(pub [Cell<Vector<S>>; TILE]);

impl<S: Simd> VectorTile<S> {
    pub fn many(value: Vector<S>, count: usize) -> Vec<Self> {
        vec![Self(std::array::from_fn(|_| Cell::new(value))); count]
    }
}

/// The values of a program's registers.
pub(crate) struct Registers<'a, S: Simd> {
    program: &'a Program,
    /// One vector for each register that is the same in every row.
    uniform: Vec<Cell<Vector<S>>>,
    /// A tile for each register after the inputs, and then one for each output that is the same in every row.
    tiles: Vec<VectorTile<S>>,
    /// Where each output is, among the inputs and then the tiles.
    outputs: Vec<usize>,
}

impl<'a, S: Simd> Registers<'a, S> {
    pub fn new(zero: Vector<S>, program: &'a Program) -> Self {
        let uniform = vec![Cell::new(zero); program.inputs.start];
        uniform[program.parameters..].iter().zip(&program.numbers).for_each(|(out, &value)| out.set(zero.splat(value)));
        let mut end = program.registers;
        let place = |&register: &usize| {
            end += usize::from(register < uniform.len());
            (if register < uniform.len() { end - 1 } else { register }) - uniform.len()
        };
        let outputs = program.outputs.iter().map(place).collect();
        Self { program, uniform, tiles: VectorTile::many(zero, end - program.inputs.end), outputs }
    }

    /// Computes all that depends on the parameters alone.
    #[inline(always)]
    pub fn set_parameters(&self, simd: S, parameters: &[Vector<S>]) {
        for (register, &value) in self.uniform[..self.program.parameters].iter().zip(parameters) {
            register.set(value);
        }
        self.execute(simd, &self.program.once, &[], 1);
        for (output, &register) in self.program.outputs.iter().enumerate() {
            if let Some(value) = self.uniform.get(register) {
                for out in self.output(output, &[]) {
                    out.set(value.get());
                }
            }
        }
    }

    /// Evaluates the first `length` vectors of a tile of each input.
    #[inline(always)]
    pub fn run(&self, simd: S, inputs: &[VectorTile<S>], length: usize) {
        self.execute(simd, &self.program.each_row, inputs, length);
    }

    /// An output's values after [`Self::run`] on the same inputs.
    #[inline(always)]
    pub fn output<'b>(&'b self, output: usize, inputs: &'b [VectorTile<S>]) -> &'b [Cell<Vector<S>>; TILE] {
        self.tile(self.outputs[output], inputs)
    }

    #[inline(always)]
    fn tile<'b>(&'b self, place: usize, inputs: &'b [VectorTile<S>]) -> &'b [Cell<Vector<S>>; TILE] {
        let count = self.program.inputs.end - self.program.inputs.start;
        if place < count { &inputs[place].0 } else { &self.tiles[place - count].0 }
    }

    /// One vector if the register is the same in every row.
    #[inline(always)]
    fn values<'b>(&'b self, register: usize, inputs: &'b [VectorTile<S>], length: usize) -> &'b [Cell<Vector<S>>] {
        match self.uniform.get(register) {
            Some(value) => std::slice::from_ref(value),
            None => &self.tile(register - self.uniform.len(), inputs)[..length],
        }
    }

    /// It is compiled once for each instruction set, and not into each caller.
    #[inline(never)]
    fn execute(&self, simd: S, instructions: &[Instruction], inputs: &[VectorTile<S>], length: usize) {
        compiled_for(
            simd,
            #[inline(always)]
            || {
                for &Instruction { primitive, result, operands: [a, b, c] } in instructions {
                    let (first, second) = (self.values(a, inputs, length), self.values(b, inputs, length));
                    let third = if primitive == Primitive::Select { self.values(c, inputs, length) } else { second };
                    apply(primitive, self.values(result, inputs, length), [first, second, third]);
                }
            },
        );
    }
}

#[inline(always)]
fn apply<S: Simd>(primitive: Primitive, out: &[Cell<Vector<S>>], [first, second, third]: [&[Cell<Vector<S>>]; 3]) {
    // Closures would not be compiled for the instruction set, unless each were marked for inlining.
    macro_rules! each {
        (|$a:ident| $value:expr) => {
            for (out, operand) in out.iter().zip(first) {
                let $a = operand.get();
                out.set($value);
            }
        };
        (|$($name:ident = $operand:ident),*| $value:expr) => {
            for (row, out) in out.iter().enumerate() {
                $(let $name = $operand[row.min($operand.len() - 1)].get();)*
                out.set($value);
            }
        };
    }
    // The cheap operations get a loop for each kind of operand.
    macro_rules! cheap {
        (|$a:ident, $b:ident| $value:expr) => {
            if let [right] = second {
                let $b = right.get();
                each!(|$a| $value)
            } else if let [left] = first {
                let $a = left.get();
                for (out, right) in out.iter().zip(second) {
                    let $b = right.get();
                    out.set($value);
                }
            } else {
                for ((out, left), right) in out.iter().zip(first).zip(second) {
                    let ($a, $b) = (left.get(), right.get());
                    out.set($value);
                }
            }
        };
    }
    match primitive {
        Primitive::Add => cheap!(|a, b| a + b),
        Primitive::Subtract => cheap!(|a, b| a - b),
        Primitive::Multiply => cheap!(|a, b| a * b),
        Primitive::Times => cheap!(|a, b| (a * b).only(!(a.is_zero() | b.is_zero()))),
        Primitive::Divide => cheap!(|a, b| a / b),
        Primitive::Negate => each!(|a| -a),
        Primitive::Abs => each!(|a| a.abs()),
        Primitive::Power => each!(|a = first, b = second| power(a, b)),
        Primitive::Below => each!(|a = first, b = second| truth(a.below(b), b.at_most(a), a)),
        Primitive::Equal => {
            each!(|a = first, b = second| truth(a.at_most(b) & b.at_most(a), a.below(b) | b.below(a), a))
        }
        Primitive::Select => {
            each!(|a = first, b = second, c = third| Vector::select(a.at_most(a), Vector::select(a.is_zero(), c, b), a));
        }
        Primitive::Finite => each!(|a| a.splat(1.0).only((a * 0.0).is_zero())),
        Primitive::Sqrt => each!(|a| a.sqrt()),
        Primitive::Exp => each!(|a| exp(a)),
        Primitive::Log => each!(|a| log(a)),
        Primitive::Log1p => each!(|a| except(a.ln_1p(), !is_normal(a + 1.0), [a, a], |a, _| a.ln_1p())),
        Primitive::Sin => each!(|a| except(a.sine(0.0), !a.abs().below(a.splat(MAX_ANGLE)), [a, a], |a, _| a.sin())),
        Primitive::Cos => each!(|a| except(a.sine(0.5), !a.abs().below(a.splat(MAX_ANGLE)), [a, a], |a, _| a.cos())),
        Primitive::Atan => each!(|a| except(a, a.splat(0.0).is_zero(), [a, a], |a, _| a.atan())),
        Primitive::Tanh => each!(|a| {
            let excess = (a + a).exp_and_m1().1;
            Vector::select(a.at_most(a), excess / (excess + 2.0), a)
        }),
        Primitive::Pnorm => each!(|a| {
            let tail = exp(a * a * -0.5) * a.abs().mills() * TAU.sqrt().recip();
            Vector::select(a.below(a.splat(0.0)), tail, -tail + 1.0)
        }),
        Primitive::Plogis => each!(|a| {
            let is_tiny = a.below(a.splat(-REACH));
            Vector::select(a.splat(-REACH).at_most(a), ((-a).exp() + 1.0).recip(), a.only(!is_tiny))
        }),
    }
}

/// 1 or 0, and NaN where neither holds.
#[inline(always)]
fn truth<S: Simd>(yes: Mask<S>, no: Mask<S>, like: Vector<S>) -> Vector<S> {
    Vector::select(yes, like.splat(1.0), like.splat(f64::NAN).only(!no))
}

/// `usual`, but for the `rare` lanes, which get the `scalar` function of the arguments.
#[inline(always)]
fn except<S: Simd>(usual: Vector<S>, rare: Mask<S>, [a, b]: [Vector<S>; 2], scalar: fn(f64, f64) -> f64) -> Vector<S> {
    if !rare.any() {
        return usual;
    }
    Vector::select(rare, lane_by_lane([a, b], scalar), usual)
}

#[cold]
#[inline(never)]
fn lane_by_lane<S: Simd>([mut a, b]: [Vector<S>; 2], scalar: fn(f64, f64) -> f64) -> Vector<S> {
    (0..S::F64_LANES).for_each(|lane| a.set(lane, scalar(a.get(lane), b.get(lane))));
    a
}

#[inline(always)]
fn is_normal<S: Simd>(a: Vector<S>) -> Mask<S> {
    a.splat(1e-300).below(a) & a.below(a.splat(1e300))
}

/// Below e⁻³⁰⁰ it is zero, so that no product of two is subnormal, which is slow.
#[inline(always)]
fn exp<S: Simd>(a: Vector<S>) -> Vector<S> {
    let usual = a.exp().only(a.splat(-REACH).below(a));
    let is_usual = a.at_most(a.splat(REACH));
    if !(!is_usual).any() {
        return usual;
    }
    let quarter = a * 0.25;
    Vector::select(is_usual, usual, Vector::select(a.at_most(a), quarter.exp().squared().squared(), a))
}

#[inline(always)]
fn log<S: Simd>(a: Vector<S>) -> Vector<S> {
    let unusual = Vector::select(a.is_zero(), a.splat(f64::NEG_INFINITY), a.splat(f64::NAN));
    let usual = Vector::select(is_normal(a), a.ln_over(a.splat(1.0)), unusual);
    except(usual, a.splat(0.0).below(a) & !is_normal(a), [a, a], |a, _| a.ln())
}

#[inline(always)]
fn power<S: Simd>(base: Vector<S>, exponent: Vector<S>) -> Vector<S> {
    let logarithm = exponent * log(base);
    // The error of the logarithm's product grows with its size, so a large one is left to the scalar function.
    let is_rare = !logarithm.abs().below(base.splat(16.0));
    except(
        logarithm.exp(),
        is_rare,
        [base, exponent],
        |a, b| if a.is_nan() || b.is_nan() { f64::NAN } else { a.powf(b) },
    )
}

impl Program {
    /// Writes each output on so many `rows` of the inputs, one output after another.
    pub fn evaluate(&self, parameters: &[f64], inputs: &[&[f64]], rows: usize, out: &mut Vec<f64>) {
        struct Rows<'a>(&'a Program, &'a [f64], &'a [&'a [f64]], usize, &'a mut [f64]);
        impl WithSimd for Rows<'_> {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: Simd>(self, simd: S) {
                let (Self(program, parameters, inputs, rows, out), zero) = (self, Vector::from_fn(simd, |_| 0.0));
                let (registers, tile) = (Registers::new(zero, program), VectorTile::many(zero, inputs.len()));
                registers.set_parameters(simd, &Vec::from_iter(parameters.iter().map(|&value| zero.splat(value))));
                for start in (0..rows).step_by(TILE * S::F64_LANES) {
                    let end = rows.min(start + TILE * S::F64_LANES);
                    let length = (end - start).div_ceil(S::F64_LANES);
                    for (input, tile) in inputs.iter().zip(&tile) {
                        for (values, out) in input[start..end].chunks(S::F64_LANES).zip(&tile.0) {
                            out.set(Vector::from_fn(simd, |lane| values[lane.min(values.len() - 1)]));
                        }
                    }
                    registers.run(simd, &tile, length);
                    for (output, out) in out.chunks_exact_mut(rows).enumerate() {
                        let vectors = registers.output(output, &tile);
                        for (out, vector) in out[start..end].chunks_mut(S::F64_LANES).zip(vectors) {
                            out.iter_mut().enumerate().for_each(|(lane, out)| *out = vector.get().get(lane));
                        }
                    }
                }
            }
        }
        out.resize(self.outputs.len() * rows, 0.0);
        Vectors::default().dispatch(Rows(self, parameters, inputs, rows, out));
    }
}
