// Exact arithmetic from 32-bit integers alone, so that every GPU gives the same bits.
//
// A value is a 60-bit integer d0·2^45 + d1·2^30 + d2·2^15 + d3 with digits in [-2^14, 2^14). The
// host scales each column so that its magnitudes stay below 2^59 / 1.001. Floats would not do:
// WGSL lets a compiler remove the error terms of compensated sums, and compilers do.

// The digits as 15-bit two's complement fields, d3 lowest, the low word first.
alias Value = vec2<u32>;
// d0, d1, d2, d3.
alias Operand = vec4<i32>;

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

const DIGIT_MASK = 0x7fff;

fn unpack(value: Value) -> Operand {
    // Each field goes to the top of a word, and an arithmetic shift brings it down with its sign.
    let fields = vec4(value.y << 4u, (value.y << 19u) | (value.x >> 13u), value.x << 2u, value.x << 17u);
    return bitcast<vec4<i32>>(fields) >> vec4(17u);
}

fn pack(digits: Operand) -> Value {
    let fields = bitcast<vec4<u32>>(digits & vec4(DIGIT_MASK));
    return vec2(fields.w | (fields.z << 15u) | (fields.y << 30u), (fields.y >> 2u) | (fields.x << 13u));
}

fn add_row(sums: Sums, left0: Operand, left1: Operand, right0: Operand, right1: Operand) -> Sums {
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

// Carries upwards. Two rows put eight products of up to 2^28 into order 3, which fits an i32 only
// because four of them hold a d0, and the 1.001 keeps that short of 2^14.
fn after_two_rows(sums: Sums) -> Sums {
    let digit = vec4(15u);
    let order3 = sums.order3 + (sums.order4 >> digit);
    let order2 = sums.order2 + (order3 >> digit);
    let order1 = sums.order1 + (order2 >> digit);
    let order0 = sums.order0 + (order1 >> digit);
    let mask = vec4(DIGIT_MASK);
    return Sums(
        sums.top + (order0 >> digit),
        order0 & mask, order1 & mask, order2 & mask, order3 & mask, sums.order4 & mask,
    );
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
    return (sum + 0x4000) >> 15u;
}

// a·b / 2^60, rounded.
fn product(a: Operand, b: Operand) -> Value {
    let sums = add_row(Sums(), a, a, b, b);
    let d3 = sums.order2.x + carry(sums.order3.x + carry(sums.order4.x));
    let d2 = sums.order1.x + carry(d3);
    let d1 = sums.order0.x + carry(d2);
    return pack(vec4(carry(d1), d1, d2, d3));
}
