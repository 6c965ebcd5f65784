// The primitives of an expression graph that WGSL lacks, or leaves undefined for some arguments. A generated program
// calls these. The host gives `scaled_erfc`, a polynomial.

// A comparison with NaN may give anything under fast math, so these look at the bits.
fn is_finite(a: f32) -> bool {
    return (bitcast<u32>(a) & 0x7fffffffu) < 0x7f800000u;
}

fn is_nan(a: f32) -> bool {
    return (bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u;
}

// A constant expression may not be infinite or NaN, but a function's result may.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn times(a: f32, b: f32) -> f32 {
    return select(a * b, 0.0, a == 0.0 || b == 0.0);
}

fn truth(holds: bool, a: f32, b: f32) -> f32 {
    return select(f32(holds), from_bits(0x7fc00000u), is_nan(a) || is_nan(b));
}

fn if_else(condition: f32, yes: f32, no: f32) -> f32 {
    return select(select(no, yes, condition != 0.0), condition, is_nan(condition));
}

fn logarithm(a: f32) -> f32 {
    return select(from_bits(select(0x7fc00000u, 0xff800000u, a == 0.0)), log(a), a > 0.0);
}

// Near zero it is 2·atanh(z) for z = a / (2 + a), since a GPU's `log` has only an absolute accuracy there.
fn log1p(a: f32) -> f32 {
    let z = a / (2.0 + a);
    let square = z * z;
    let series = 2.0 * z * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square * (1.0 / 7.0 + square / 9.0))));
    return select(logarithm(1.0 + a), series, abs(z) < 0.2);
}

fn power(base: f32, exponent: f32) -> f32 {
    let is_whole = fract(exponent) == 0.0;
    let size = exp(times(exponent, logarithm(select(base, abs(base), is_whole))));
    return select(size, -size, base < 0.0 && fract(0.5 * exponent) == 0.5);
}

// Metal's `tanh` overflows for large arguments.
fn bounded_tanh(a: f32) -> f32 {
    return select(tanh(a), sign(a), abs(a) > 15.0);
}

fn pnorm(a: f32) -> f32 {
    let x = min(abs(a) * sqrt(0.5), 30.0);
    let tail = exp(-0.5 * a * a) * scaled_erfc((x - 3.75) / (x + 3.75)) / (1.0 + 2.0 * x) * 0.28209479;
    return select(1.0 - tail, tail, a < 0.0);
}

fn plogis(a: f32) -> f32 {
    let odds = exp(-abs(a));
    return select(1.0, odds, a < 0.0) / (1.0 + odds);
}
