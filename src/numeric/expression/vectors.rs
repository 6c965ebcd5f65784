//! The back end for f64: it interprets a program on a tile of vectors at a time. The lanes may hold rows or fits, and
//! no lane's result depends on its neighbours.

use std::{cell::Cell, f64::consts::TAU};

use pulp::{Simd, WithSimd};

use super::{Instruction, Primitive, Program};
use crate::base::{
    elementary::REACH,
    lanes::{Lane, Mask, Vector},
    vectors::{Vectors, compiled_for},
};

/// The vectors in a register: enough to outweigh decoding an instruction, and few enough for the L1 cache.
pub(crate) const TILE: usize = 32;

/// The values of a program's registers.
pub(crate) struct Registers<'a, S: Simd> {
    program: &'a Program,
    /// One vector for each register that is the same in every row.
    uniform: Vec<Cell<Vector<S>>>,
    /// A tile for each register after the inputs, and then one for each output that is the same in every row.
    tiles: Vec<Cell<Vector<S>>>,
}

#[derive(Clone, Copy)]
enum Operand<'a, S: Simd> {
    Uniform(Vector<S>),
    Rows(&'a [Cell<Vector<S>>]),
}

impl<'a, S: Simd> Registers<'a, S> {
    pub fn new(simd: S, program: &'a Program) -> Self {
        let zero = Vector::from_fn(simd, |_| 0.0);
        let uniform = vec![Cell::new(zero); program.inputs.start];
        uniform[program.parameters..].iter().zip(&program.numbers).for_each(|(out, &value)| out.set(zero.splat(value)));
        let tiles = program.registers - program.inputs.end + program.outputs.len();
        Self { program, uniform, tiles: vec![Cell::new(zero); tiles * TILE] }
    }

    /// Computes all that depends on the parameters alone.
    #[inline(always)]
    pub fn set_parameters(&self, simd: S, parameters: &[Vector<S>]) {
        for (register, &value) in self.uniform[..self.program.parameters].iter().zip(parameters) {
            register.set(value);
        }
        self.execute(simd, &self.program.once, &[], 0, 1);
        for (output, &register) in self.program.outputs.iter().enumerate() {
            if let Some(value) = self.uniform.get(register).map(Cell::get) {
                for out in self.tile(self.program.registers + output, TILE) {
                    out.set(value);
                }
            }
        }
    }

    /// Evaluates `length` vectors, at most a [`TILE`]. Input j starts at `inputs[j * stride]`.
    #[inline(always)]
    pub fn run(&self, simd: S, inputs: &[Cell<Vector<S>>], stride: usize, length: usize) {
        self.execute(simd, &self.program.each_row, inputs, stride, length);
    }

    /// An output's values after [`Self::run`] with the same arguments.
    #[inline(always)]
    pub fn output<'b>(
        &'b self,
        output: usize,
        inputs: &'b [Cell<Vector<S>>],
        stride: usize,
        length: usize,
    ) -> &'b [Cell<Vector<S>>] {
        match self.operand(self.program.outputs[output], inputs, stride, length) {
            Operand::Rows(values) => values,
            Operand::Uniform(_) => self.tile(self.program.registers + output, length),
        }
    }

    #[inline(always)]
    fn tile(&self, register: usize, length: usize) -> &[Cell<Vector<S>>] {
        &self.tiles[(register - self.program.inputs.end) * TILE..][..length]
    }

    #[inline(always)]
    fn operand<'b>(
        &'b self,
        register: usize,
        inputs: &'b [Cell<Vector<S>>],
        stride: usize,
        length: usize,
    ) -> Operand<'b, S> {
        match self.uniform.get(register) {
            Some(value) => Operand::Uniform(value.get()),
            None if register >= self.program.inputs.end => Operand::Rows(self.tile(register, length)),
            None => Operand::Rows(&inputs[(register - self.uniform.len()) * stride..][..length]),
        }
    }

    /// It is compiled once for each instruction set, and not into each caller.
    #[inline(never)]
    fn execute(&self, simd: S, instructions: &[Instruction], inputs: &[Cell<Vector<S>>], stride: usize, length: usize) {
        compiled_for(
            simd,
            #[inline(always)]
            || {
                for &Instruction { primitive, result, operands: [a, b, c] } in instructions {
                    let out = if result < self.uniform.len() {
                        &self.uniform[result..=result]
                    } else {
                        self.tile(result, length)
                    };
                    let a = self.operand(a, inputs, stride, length);
                    let b = self.operand(b, inputs, stride, length);
                    apply(primitive, out, [a, b, self.operand(c, inputs, stride, length)]);
                }
            },
        );
    }
}

impl<S: Simd> Operand<'_, S> {
    #[inline(always)]
    fn at(self, row: usize) -> Vector<S> {
        match self {
            Self::Uniform(value) => value,
            Self::Rows(values) => values[row].get(),
        }
    }
}

#[inline(always)]
fn apply<S: Simd>(primitive: Primitive, out: &[Cell<Vector<S>>], [first, second, third]: [Operand<'_, S>; 3]) {
    // Closures would not be compiled for the instruction set, unless each were marked for inlining.
    macro_rules! each {
        (|$($name:ident = $operand:ident),*| $value:expr) => {
            for (row, out) in out.iter().enumerate() {
                $(let $name = $operand.at(row);)*
                out.set($value);
            }
        };
    }
    // The cheap operations get a loop for each kind of operand.
    macro_rules! cheap {
        (|$a:ident, $b:ident| $value:expr) => {
            match (first, second) {
                (Operand::Rows(left), Operand::Rows(right)) => {
                    for ((out, left), right) in out.iter().zip(left).zip(right) {
                        let ($a, $b) = (left.get(), right.get());
                        out.set($value);
                    }
                }
                (Operand::Rows(left), Operand::Uniform($b)) => {
                    for (out, left) in out.iter().zip(left) {
                        let $a = left.get();
                        out.set($value);
                    }
                }
                (Operand::Uniform($a), Operand::Rows(right)) => {
                    for (out, right) in out.iter().zip(right) {
                        let $b = right.get();
                        out.set($value);
                    }
                }
                (Operand::Uniform($a), Operand::Uniform($b)) => out[0].set($value),
            }
        };
    }
    match primitive {
        Primitive::Add => cheap!(|a, b| a + b),
        Primitive::Subtract => cheap!(|a, b| a - b),
        Primitive::Multiply => cheap!(|a, b| a * b),
        Primitive::Times => cheap!(|a, b| (a * b).only(!(a.is_zero() | b.is_zero()))),
        Primitive::Divide => cheap!(|a, b| a / b),
        Primitive::Negate => cheap!(|a, _same| -a),
        Primitive::Abs => cheap!(|a, _same| a.abs()),
        Primitive::Power => each!(|a = first, b = second| power(a, b)),
        Primitive::Below => each!(|a = first, b = second| truth(a.below(b), b.at_most(a), a)),
        Primitive::Equal => {
            each!(|a = first, b = second| truth(a.at_most(b) & b.at_most(a), a.below(b) | b.below(a), a))
        }
        Primitive::Select => {
            each!(|a = first, b = second, c = third| Vector::select(a.at_most(a), Vector::select(a.is_zero(), c, b), a));
        }
        Primitive::Finite => each!(|a = first| a.splat(1.0).only((a * 0.0).is_zero())),
        Primitive::Sqrt => each!(|a = first| a.sqrt()),
        Primitive::Exp => each!(|a = first| exp(a)),
        Primitive::Log => each!(|a = first| log(a)),
        Primitive::Log1p => each!(|a = first| except(a.ln_1p(), !is_normal(a + 1.0), [a, a], |a, _| a.ln_1p())),
        Primitive::Sin => each!(|a = first| except(a, a.splat(0.0).is_zero(), [a, a], |a, _| a.sin())),
        Primitive::Cos => each!(|a = first| except(a, a.splat(0.0).is_zero(), [a, a], |a, _| a.cos())),
        Primitive::Atan => each!(|a = first| except(a, a.splat(0.0).is_zero(), [a, a], |a, _| a.atan())),
        Primitive::Tanh => each!(|a = first| {
            let excess = (a + a).exp_and_m1().1;
            Vector::select(a.at_most(a), excess / (excess + 2.0), a)
        }),
        Primitive::Pnorm => each!(|a = first| {
            let tail = exp(a * a * -0.5) * a.abs().mills() * TAU.sqrt().recip();
            Vector::select(a.below(a.splat(0.0)), tail, -tail + 1.0)
        }),
        Primitive::Plogis => each!(|a = first| {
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
    Vector::select(rare, Vector::from_fn(a.simd(), |lane| scalar(a.get(lane), b.get(lane))), usual)
}

#[inline(always)]
fn is_normal<S: Simd>(a: Vector<S>) -> Mask<S> {
    a.splat(1e-300).below(a) & a.below(a.splat(1e300))
}

/// Below e⁻³⁰⁰ it is zero, so that no product of two is subnormal, which is slow.
#[inline(always)]
fn exp<S: Simd>(a: Vector<S>) -> Vector<S> {
    except(a.exp().only(a.splat(-REACH).below(a)), !a.at_most(a.splat(REACH)), [a, a], |a, _| a.exp())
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
                let (registers, tile) = (Registers::new(simd, program), vec![Cell::new(zero); inputs.len() * TILE]);
                registers.set_parameters(simd, &Vec::from_iter(parameters.iter().map(|&value| zero.splat(value))));
                for start in (0..rows).step_by(TILE * S::F64_LANES) {
                    let end = rows.min(start + TILE * S::F64_LANES);
                    let length = (end - start).div_ceil(S::F64_LANES);
                    for (input, tile) in inputs.iter().zip(tile.chunks_exact(TILE)) {
                        for (values, out) in input[start..end].chunks(S::F64_LANES).zip(tile) {
                            out.set(Vector::from_fn(simd, |lane| values[lane.min(values.len() - 1)]));
                        }
                    }
                    registers.run(simd, &tile, TILE, length);
                    for (output, out) in out.chunks_exact_mut(rows).enumerate() {
                        let vectors = registers.output(output, &tile, TILE, length);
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
