// Exact arithmetic from 32-bit integers alone, so that every GPU gives the same bits.
//
// A value is a 60-bit integer d0·2^45 + d1·2^30 + d2·2^15 + d3 with digits in [-2^14, 2^14). The
// host scales each column so that its magnitudes stay below 2^59 / 1.001. Floats would not do:
// WGSL lets a compiler remove the error terms of compensated sums, and compilers do.
//
// A digit travels and is multiplied as the field u = d + BIAS. A compiler can see that those are
// short, and AMD's then multiplies at four times the rate. The products wrap around, but with
// d·d' = u·u' + BIAS·(BIAS/2 - u) + BIAS·(BIAS/2 - u') the sums come out right all the same.

// Four 15-bit fields, d3's lowest, the low word first.
alias Value = vec2<u32>;
alias TwoRows = vec4<u32>;

// A sum of products is ((high·2^30 + middle)·2^30 + low)·2^45.
struct Entry {
    high: i32,
    middle: i32,
    low: i32,
}

// Four sums, one in each lane. Order n collects the digit products di·dj with i + j = n, and
// weighs 2^(90 - 15n); `top` weighs 2^105. Orders 5 and 6 are below 2^-72 of full scale, and dropped.
struct Sums {
    top: vec4<i32>,
    order0: vec4<i32>,
    order1: vec4<i32>,
    order2: vec4<i32>,
    order3: vec4<i32>,
    order4: vec4<i32>,
}

const BIAS = 0x4000;
const DIGIT_MASK = 0x7fff;

// The fields of d0, d1, d2 and d3.
fn unpack(value: Value) -> vec4<i32> {
    let fields = vec4(value.y >> 13u, (value.y << 2u) | (value.x >> 30u), value.x >> 15u, value.x);
    return bitcast<vec4<i32>>(fields) & vec4(DIGIT_MASK);
}

// A 64-bit two's complement integer, the low word first.
fn from_integer(words: vec2<u32>) -> Value {
    let low = words.x + 0x20004000u;
    return vec2(low, words.y + 0x08001000u + u32(low < words.x));
}

fn add_row(sums: Sums, left0: vec4<i32>, left1: vec4<i32>, right0: vec4<i32>, right1: vec4<i32>) -> Sums {
    let a0 = vec4(left0.x, left1.x, left0.x, left1.x);
    let a1 = vec4(left0.y, left1.y, left0.y, left1.y);
    let a2 = vec4(left0.z, left1.z, left0.z, left1.z);
    let a3 = vec4(left0.w, left1.w, left0.w, left1.w);
    let b0 = vec4(right0.xx, right1.xx);
    let b1 = vec4(right0.yy, right1.yy);
    let b2 = vec4(right0.zz, right1.zz);
    let b3 = vec4(right0.ww, right1.ww);
    return Sums(
        sums.top,
        sums.order0 + a0 * b0,
        sums.order1 + a0 * b1 + a1 * b0,
        sums.order2 + a0 * b2 + a1 * b1 + a2 * b0,
        sums.order3 + a0 * b3 + a1 * b2 + a2 * b1 + a3 * b0,
        sums.order4 + a1 * b3 + a2 * b2 + a3 * b1,
    );
}

// What two rows of one column add to orders 0 to 3, to make products of fields those of digits.
fn correction(rows: TwoRows) -> vec4<i32> {
    let each = (BIAS - unpack(rows.xy) - unpack(rows.zw)) << vec4(14u);
    return vec4(each.x, each.x + each.y, each.x + each.y + each.z, each.x + each.y + each.z + each.w);
}

// One correction for each of a tile's four products.
fn spread(left0: i32, left1: i32, right0: i32, right1: i32) -> vec4<i32> {
    return vec4(left0, left1, left0, left1) + vec4(right0, right0, right1, right1);
}

// Adds two rows, and carries upwards. They put eight products of up to 2^28 into order 3, which
// fits an i32 only because four of them hold a d0, and the 1.001 keeps that short of 2^14.
fn add_two_rows(before: Sums, left0: TwoRows, left1: TwoRows, right0: TwoRows, right1: TwoRows) -> Sums {
    var sums = add_row(before, unpack(left0.xy), unpack(left1.xy), unpack(right0.xy), unpack(right1.xy));
    sums = add_row(sums, unpack(left0.zw), unpack(left1.zw), unpack(right0.zw), unpack(right1.zw));
    let a = correction(left0);
    let b = correction(left1);
    let c = correction(right0);
    let d = correction(right1);

    let digit = vec4(15u);
    let order4 = sums.order4 + spread(a.w - a.x, b.w - b.x, c.w - c.x, d.w - d.x);
    let order3 = sums.order3 + spread(a.w, b.w, c.w, d.w) + (order4 >> digit);
    let order2 = sums.order2 + spread(a.z, b.z, c.z, d.z) + (order3 >> digit);
    let order1 = sums.order1 + spread(a.y, b.y, c.y, d.y) + (order2 >> digit);
    let order0 = sums.order0 + spread(a.x, b.x, c.x, d.x) + (order1 >> digit);
    let mask = vec4(DIGIT_MASK);
    return Sums(sums.top + (order0 >> digit), order0 & mask, order1 & mask, order2 & mask, order3 & mask, order4 & mask);
}

// Integer sums lose nothing, however long they run.
fn after_block(sums: Sums) -> Sums {
    return sums;
}

fn entry(sums: Sums, lane: u32) -> Entry {
    let middle = (sums.order0 << vec4(15u)) + sums.order1;
    let low = (sums.order2 << vec4(15u)) + sums.order3;
    return Entry(sums.top[lane], middle[lane], low[lane]);
}

// The nearest multiple of 2^15, over 2^15. What it leaves is a digit.
fn carry(sum: i32) -> i32 {
    return (sum + BIAS) >> 15u;
}

// a·b / 2^60, rounded.
fn product(a: Value, b: Value) -> Value {
    let left = unpack(a) - BIAS;
    let right = unpack(b) - BIAS;
    let sums = add_row(Sums(), left, left, right, right);
    let d3 = sums.order2.x + carry(sums.order3.x + carry(sums.order4.x));
    let d2 = sums.order1.x + carry(d3);
    let d1 = sums.order0.x + carry(d2);
    let fields = bitcast<vec4<u32>>((vec4(carry(d1), d1, d2, d3) + BIAS) & vec4(DIGIT_MASK));
    return vec2(fields.w | (fields.z << 15u) | (fields.y << 30u), (fields.y >> 2u) | (fields.x << 13u));
}
