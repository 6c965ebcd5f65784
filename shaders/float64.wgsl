// Arithmetic in f64, for the GPUs on which that is faster than `integer.wgsl`. Values are scaled
// as they are there, and the host allows for the rounding of the sums.
enable wgpu_f64;

alias Value = f64;
alias Operand = f64;
alias Entry = f64;

// Four sums, one in each lane. One running sum would lose three digits on a dummy column.
struct Sums {
    block: vec4<f64>,
    total: vec4<f64>,
}

fn unpack(value: Value) -> Operand {
    return value;
}

fn add_row(sums: Sums, left0: Operand, left1: Operand, right0: Operand, right1: Operand) -> Sums {
    let products = vec4(left0, left1, left0, left1) * vec4(right0, right0, right1, right1);
    return Sums(sums.block + products, sums.total);
}

fn after_two_rows(sums: Sums) -> Sums {
    return sums;
}

fn after_block(sums: Sums) -> Sums {
    return Sums(vec4<f64>(), sums.total + sums.block);
}

fn entry(sums: Sums, lane: u32) -> Entry {
    return sums.total[lane];
}

// a·b / 2^60.
fn product(a: Operand, b: Operand) -> Value {
    return a * b * f64(0x1p-60f);
}
