// The products of a scan's screen on a GPU's matrix units: f16 values, with sums in f32. `pairs.wgsl` gives the layout,
// and tests them.
//
// The host gives the matrices' SIDE, 8 or 16, their types Left, Right and Sums, and THREADS, which make at least four
// subgroups. Each of the first four holds 4 x 4 matrices of sums, so together they cover a square of SPAN candidates x
// SPAN targets. A workgroup takes one or four such squares in turn, and stages 16 rows of a square at a time. The sums
// have names and no index, since Metal would leave an array in memory.

enable f16;
enable wgpu_cooperative_matrix;
// A matrix operation needs only its own subgroup, but naga asks for the whole workgroup.
diagnostic(off, derivative_uniformity);

const SPAN = 8u * SIDE;

// Values from one staged column to the next. The 8 spare ones spread a matrix over the memory's banks.
const STRIDE = 24u;

// By column: the square's candidates, then its targets.
var<workgroup> staged: array<f16, 2u * SPAN * STRIDE>;

// One row of each subgroup's matrices, on its way to the test. By target, with 2 x SIDE candidates each.
var<workgroup> sums: array<f32, 2u * SIDE * SPAN>;

// Rounds to the 11 bits of f16, halves away from zero. WGSL's own conversion may go either way, and the host's checksum
// must round alike.
fn to_half(whole: vec4<i32>) -> vec4<f16> {
    return vec4<f16>(bitcast<vec4<f32>>((bitcast<vec4<u32>>(vec4<f32>(whole)) + 0x1000u) & vec4(0xffffe000u)));
}

// Stages the words of four columns, as their rows `2 * (pair - first)` and the next. Rows past the last are zeros.
fn stage(fetched: vec4<u32>, column: u32, first: u32, pair: u32) {
    let words = bitcast<vec4<i32>>(select(vec4(0u), fetched, pair < parameters.pairs));
    let even = to_half((words << vec4(16u)) >> vec4(16u));
    let odd = to_half(words >> vec4(16u));
    let at = column * STRIDE + 2u * (pair - first);
    staged[at] = even.x;
    staged[at + 1u] = odd.x;
    staged[at + STRIDE] = even.y;
    staged[at + STRIDE + 1u] = odd.y;
    staged[at + 2u * STRIDE] = even.z;
    staged[at + 2u * STRIDE + 1u] = odd.z;
    staged[at + 3u * STRIDE] = even.w;
    staged[at + 3u * STRIDE + 1u] = odd.w;
}

fn four_sums(at: u32) -> vec4<f32> {
    return vec4(sums[at], sums[at + 1u], sums[at + 2u], sums[at + 3u]);
}

// The block of a quad and a four, numbered as they lie in `sums`.
fn block(quad: u32, four: u32) -> Block {
    let at = 8u * SIDE * four + 4u * quad;
    return Block(four_sums(at), four_sums(at + 2u * SIDE), four_sums(at + 4u * SIDE), four_sums(at + 6u * SIDE));
}

// Tests the blocks in `sums`. `corner` is their square's first quad and four, and `row` counts the matrices.
fn test_row(workgroup: vec2<u32>, corner: vec2<u32>, row: u32, thread: u32) {
    for (var at = thread; at < SIDE * SIDE; at += THREADS) {
        let held = vec2(at % (SIDE / 2u), at / (SIDE / 2u));
        let quad = corner.x + held.x / (SIDE / 4u) * SIDE + row * (SIDE / 4u) + held.x % (SIDE / 4u);
        let four = corner.y + held.y;
        let own = block(held.x, held.y);
        if all(vec2(quad, four) == checked_strips(workgroup) * vec2(1u, 4u)) {
            write_checksum(workgroup, own + block(held.x, held.y + 1u) + block(held.x, held.y + 2u) + block(held.x, held.y + 3u));
        }
        test_block(own, quad, four);
    }
}

fn screen_square(workgroup: vec2<u32>, corner: vec2<u32>, thread: u32, subgroup: u32) {
    // Metal does not say that a new matrix is zero, so one is loaded.
    for (var at = thread; at < SIDE * SIDE; at += THREADS) {
        sums[at] = 0.0;
    }
    workgroupBarrier();
    let zero = coopLoad<Sums>(&sums[0], SIDE);
    var c00 = zero; var c01 = zero; var c02 = zero; var c03 = zero;
    var c10 = zero; var c11 = zero; var c12 = zero; var c13 = zero;
    var c20 = zero; var c21 = zero; var c22 = zero; var c23 = zero;
    var c30 = zero; var c31 = zero; var c32 = zero; var c33 = zero;

    let next = SIDE * STRIDE;
    for (var first = 0u; first < parameters.pairs; first += 8u) {
        for (var at = thread; at < 2u * SPAN; at += THREADS) {
            let pair = first + at % 8u;
            stage(of_candidates(corner.x + at / 8u, pair), 4u * (at / 8u), first, pair);
            stage(of_targets(corner.y + at / 8u, pair), SPAN + 4u * (at / 8u), first, pair);
        }
        workgroupBarrier();
        for (var row = 0u; row < 16u && subgroup < 4u; row += SIDE) {
            let left = subgroup / 2u * 4u * next + row;
            let right = (8u + subgroup % 2u * 4u) * next + row;
            let y0 = coopLoad<Right>(&staged[right], STRIDE);
            let y1 = coopLoad<Right>(&staged[right + next], STRIDE);
            let y2 = coopLoad<Right>(&staged[right + 2u * next], STRIDE);
            let y3 = coopLoad<Right>(&staged[right + 3u * next], STRIDE);
            let x0 = coopLoadT<Left>(&staged[left], STRIDE);
            c00 = coopMultiplyAdd(x0, y0, c00); c01 = coopMultiplyAdd(x0, y1, c01);
            c02 = coopMultiplyAdd(x0, y2, c02); c03 = coopMultiplyAdd(x0, y3, c03);
            let x1 = coopLoadT<Left>(&staged[left + next], STRIDE);
            c10 = coopMultiplyAdd(x1, y0, c10); c11 = coopMultiplyAdd(x1, y1, c11);
            c12 = coopMultiplyAdd(x1, y2, c12); c13 = coopMultiplyAdd(x1, y3, c13);
            let x2 = coopLoadT<Left>(&staged[left + 2u * next], STRIDE);
            c20 = coopMultiplyAdd(x2, y0, c20); c21 = coopMultiplyAdd(x2, y1, c21);
            c22 = coopMultiplyAdd(x2, y2, c22); c23 = coopMultiplyAdd(x2, y3, c23);
            let x3 = coopLoadT<Left>(&staged[left + 3u * next], STRIDE);
            c30 = coopMultiplyAdd(x3, y0, c30); c31 = coopMultiplyAdd(x3, y1, c31);
            c32 = coopMultiplyAdd(x3, y2, c32); c33 = coopMultiplyAdd(x3, y3, c33);
        }
        workgroupBarrier();
    }

    // Each turn tests the first row of matrices, and moves the others up.
    for (var row = 0u; row < 4u; row++) {
        if subgroup < 4u {
            let at = subgroup % 2u * 8u * SIDE * SIDE + subgroup / 2u * SIDE;
            coopStore(c00, &sums[at], 2u * SIDE);
            coopStore(c01, &sums[at + 2u * SIDE * SIDE], 2u * SIDE);
            coopStore(c02, &sums[at + 4u * SIDE * SIDE], 2u * SIDE);
            coopStore(c03, &sums[at + 6u * SIDE * SIDE], 2u * SIDE);
        }
        c00 = c10; c01 = c11; c02 = c12; c03 = c13;
        c10 = c20; c11 = c21; c12 = c22; c13 = c23;
        c20 = c30; c21 = c31; c22 = c32; c23 = c33;
        workgroupBarrier();
        test_row(workgroup, corner, row, thread);
        workgroupBarrier();
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    for (var quad = 0u; quad < 32u; quad += SPAN / 4u) {
        for (var four = 0u; four < 32u; four += SPAN / 4u) {
            screen_square(workgroup.xy, 32u * workgroup.xy + vec2(quad, four), thread, subgroup);
        }
    }
}
