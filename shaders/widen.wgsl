// Moves the columns that were sent to where the other shaders look for them, and turns f32 and
// small integers, which cross the bus as they are, into whole values.
//
// A column of workgroups takes one segment of `job.wgsl`. A narrow segment starts with a `ColumnFormat` for
// each column. Only integers are used on the way, so no GPU's rounding or flushing comes into it.

// One buffer, seen in two ways.
@group(0) @binding(1) var<storage, read> words: array<u32>;
@group(0) @binding(2) var<storage, read> sent: array<Value>;
@group(0) @binding(3) var<storage, read_write> columns: array<Value>;

// The host declares the same type in `device/gpu/narrow.rs`.
struct ColumnFormat {
    // Values from the segment's start to the column's.
    start: u32,
    // 8 or 16 for integers that are already shifted, 32 for f32, and 64 for whole values.
    bits: u32,
    // The column is scaled by 2 to this power.
    power: i32,
    // The f32 to subtract.
    shift: u32,
}

// Arithmetic on two words, the low one first, modulo 2^64.
fn subtract(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

// ±size·2^power, rounded, for a size below 2^24 and a power below 64.
fn scaled(size: u32, negative: bool, power: i32) -> vec2<u32> {
    var result = vec2(0u);
    if power >= 32 {
        result.y = size << u32(power - 32);
    } else if power >= 0 {
        result = vec2(size << u32(power), (size >> 1u) >> u32(31 - power));
    } else if power > -32 {
        result.x = ((size >> u32(-power - 1)) + 1u) >> 1u;
    }
    return select(result, subtract(vec2(0u), result), negative);
}

fn scaled_float(bits: u32, power: i32) -> vec2<u32> {
    let exponent = (bits >> 23u) & 0xffu;
    let size = (bits & 0x7fffffu) | (min(exponent, 1u) << 23u);
    return scaled(size, bits >= 0x80000000u, i32(max(exponent, 1u)) - 150 + power);
}

fn narrow_value(start: u32, column: u32, row: u32) -> Value {
    let at = 2u * start + 4u * column;
    let format = ColumnFormat(words[at], words[at + 1u], bitcast<i32>(words[at + 2u]), words[at + 3u]);
    if format.bits == 64u {
        return sent[start + format.start + row];
    }
    let word = words[2u * (start + format.start) + row * format.bits / 32u];
    if format.bits == 32u {
        // A value far from zero may wrap around, but its distance from the shift does not.
        return from_integer(subtract(scaled_float(word, format.power), scaled_float(format.shift, format.power)));
    }
    let integer = bitcast<i32>(word << (32u - format.bits - row * format.bits % 32u)) >> (32u - format.bits);
    return from_integer(scaled(u32(abs(integer)), integer < 0, format.power));
}

@compute @workgroup_size(1, WORKGROUP)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    let segment = job.segments[thread.x];
    let start = segment.start + (job.held_terms - job.sent_terms) * segment.stride;
    for (var at = thread.y; at < (job.sent_terms + segment.targets) * segment.stride; at += WORKGROUP * workgroups.y) {
        if segment.narrow == 0u {
            columns[start + at] = sent[segment.sent_start + at];
        } else if at % segment.stride < segment.rows {
            columns[start + at] = narrow_value(segment.sent_start, at / segment.stride, at % segment.stride);
        }
    }
}
