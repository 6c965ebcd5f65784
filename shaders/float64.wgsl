// Arithmetic in f64, for the GPUs on which that is faster than `integer.wgsl`. Values are scaled
// as they are there, and the host allows for the rounding of the sums.
enable wgpu_f64;

alias Value = f64;
alias TwoRows = vec2<f64>;
alias Entry = f64;

// Four sums, one in each lane. One running sum would lose three digits on a dummy column.
struct Sums {
    block: vec4<f64>,
    total: vec4<f64>,
}

// A 64-bit two's complement integer, the low word first.
fn from_integer(words: vec2<u32>) -> Value {
    return f64(bitcast<i32>(words.y)) * f64(0x1p32f) + f64(words.x);
}

fn add_two_rows(sums: Sums, left0: TwoRows, left1: TwoRows, right0: TwoRows, right1: TwoRows) -> Sums {
    let first = vec4(left0.x, left1.x, left0.x, left1.x) * vec4(right0.xx, right1.xx);
    let second = vec4(left0.y, left1.y, left0.y, left1.y) * vec4(right0.yy, right1.yy);
    return Sums(sums.block + first + second, sums.total);
}

fn after_block(sums: Sums) -> Sums {
    return Sums(vec4<f64>(), sums.total + sums.block);
}

fn entry(sums: Sums, lane: u32) -> Entry {
    return sums.total[lane];
}

// a·b / 2^60.
fn product(a: Value, b: Value) -> Value {
    return a * b * f64(0x1p-60f);
}
