//! The back end for GPUs: a program as WGSL functions in f32. They name only registers, and so hold none of a user's text.

use super::{Instruction, Primitive, Program};
use crate::base::elementary::SCALED_ERFC;

/// Numbers keep at least this size, so that a guard against dividing by zero stays one.
const LEAST_NUMBER: f64 = 1e-30;

/// The nearest literal that f32 can hold.
pub(crate) fn wgsl_number(value: f64) -> String {
    match value {
        _ if value.is_nan() => "from_bits(0x7fc00000u)".to_owned(),
        0.0 => "0f".to_owned(),
        _ => format!("{:e}f", value.abs().clamp(LEAST_NUMBER, 3e38).copysign(value) as f32),
    }
}

/// The functions that programs call.
pub(crate) fn wgsl_primitives() -> String {
    // The later terms are below the rounding of f32.
    let terms = SCALED_ERFC[..19].iter().rev().map(|&term| format!("    sum = sum * x + {};\n", wgsl_number(term)));
    let (terms, rest) = (String::from_iter(terms), include_str!("../../../shaders/primitives.wgsl"));
    format!("fn scaled_erfc(x: f32) -> f32 {{\n    var sum = 0f;\n{terms}    return sum;\n}}\n{rest}")
}

impl Program {
    /// Two functions. `NAME_once` takes the parameters, and returns all that is the same in every row. `NAME_row` takes
    /// that and a row's inputs, and returns the outputs. The program needs a parameter and an input.
    pub fn wgsl(&self, name: &str) -> String {
        let register = |index: usize| match index {
            _ if index < self.inputs.start => format!("once[{index}]"),
            _ if index < self.inputs.end => format!("inputs[{}]", index - self.inputs.start),
            _ => format!("r{index}"),
        };
        let statement = |&Instruction { primitive, result, operands }: &Instruction| {
            format!("    {} = {};\n", register(result), call(primitive, operands.map(register)))
        };
        let given = (0..self.parameters).map(|at| format!("parameters[{at}]"));
        let given = given.chain(self.numbers.iter().map(|&number| wgsl_number(number))).enumerate();
        let given = String::from_iter(given.map(|(at, value)| format!("    once[{at}] = {value};\n")));
        let locals = String::from_iter((self.inputs.end..self.registers).map(|at| format!("    var r{at}: f32;\n")));
        let [for_once, for_row] = [&self.once, &self.each_row].map(|all| String::from_iter(all.iter().map(statement)));
        let results = Vec::from_iter(self.outputs.iter().copied().map(register)).join(", ");
        let [parameters, once, inputs, outputs] =
            [self.parameters, self.inputs.start, self.inputs.len(), self.outputs.len()]
                .map(|length| format!("array<f32, {length}>"));
        format!(
            "fn {name}_once(parameters: {parameters}) -> {once} {{\n    var once: {once};\n{given}{for_once}    return once;\n}}\n\
             fn {name}_row(once: {once}, inputs: {inputs}) -> {outputs} {{\n{locals}{for_row}    return {outputs}({results});\n}}\n"
        )
    }
}

fn call(primitive: Primitive, [a, b, c]: [String; 3]) -> String {
    use Primitive::*;
    let function = match primitive {
        Add => return format!("{a} + {b}"),
        Subtract => return format!("{a} - {b}"),
        Multiply => return format!("{a} * {b}"),
        Divide => return format!("{a} / {b}"),
        Below => return format!("truth({a} < {b}, {a}, {b})"),
        Equal => return format!("truth({a} == {b}, {a}, {b})"),
        Finite => return format!("f32(is_finite({a}))"),
        Times => "times",
        Power => "power",
        Select => "if_else",
        Negate => "-",
        Abs => "abs",
        Sqrt => "sqrt",
        Exp => "exp",
        Log => "logarithm",
        Log1p => "log1p",
        Sin => "sin",
        Cos => "cos",
        Atan => "atan",
        Tanh => "bounded_tanh",
        Pnorm => "pnorm",
        Plogis => "plogis",
    };
    format!("{function}({})", [a, b, c][..primitive.operands()].join(", "))
}
