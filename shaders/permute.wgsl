// Permutation tests in f32, with bounds that say which comparisons f32 cannot decide.
// `device/permute/mod.rs` gives the layout and the error bounds, and `cpu.rs` beside it is the CPU version.
//
// A test has unit residuals e, an orthonormal basis Q, and in its span the tested direction d.
// Under a shuffle P, its partial r² is (dᵀPe)² / (1 - |QᵀPe|² + (dᵀPe)²).
//
// A workgroup takes one plane of 16 tests under 64 shuffles. Each thread holds 4 tests x
// 4 shuffles x COLUMNS sums in registers, adds the rows in order, and makes `passes` such sweeps.
// The sums have names and no index, since Metal and FXC would leave an array in memory.
// dᵀPe is summed in blocks of BLOCK_ROWS, since its error decides how many comparisons the host must redo.
// The host gives that, MAX_PLANES, COLUMNS, from 1 to 6, and SHARED, which says that a plane's tests have one basis.

struct Parameters {
    // Copied to `results`, to show that they come from this launch.
    nonce: u32,
    rows: u32,
    passes: u32,
    shuffles: u32,
    // Whether d is stored separately; if not, it is the first column of Q.
    directed: u32,
    keeps_maxima: u32,
    // Error bounds of dᵀPe, and of the sum of the other squares.
    entry_error: f32,
    square_error: f32,
    max_undecided: u32,
    // Where the thresholds begin in `quads`, and where the maxima and the undecided list begin in `results`.
    thresholds_start: u32,
    maxima_start: u32,
    undecided_start: u32,
    // Four shuffles to an element, and row by row for each four.
    table: array<vec4<u32>>,
}

@group(0) @binding(0) var<storage, read> parameters: Parameters;
// One buffer, seen in two ways. It starts with an element for each plane: MAX_PLANES times its tile's number
// plus its own in the tile, and where its residuals, its tile's own columns and any shared basis begin.
@group(0) @binding(1) var<storage, read> quads: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> singles: array<f32>;
// The nonce; the number of undecided comparisons; for each test, the shuffles certainly at least as extreme plus 2^16
// times those certainly less so; the maxima; then each undecided test with its shuffle.
@group(0) @binding(3) var<storage, read_write> results: array<atomic<u32>>;

const COUNTS_START = 2u;

// WGSL lets a quotient be 2.5 units in the last place off, so that even x / x may fall short of 1.
const DIVISION_ERROR = 0x1p-20f;

// Four tests in the rows, and four shuffles in the columns.
alias Block = mat4x4<f32>;

fn four(at: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(quads[at]);
}

fn shuffled(residuals: u32, entry: u32) -> Block {
    let sources = residuals + 4u * parameters.table[entry];
    return Block(four(sources.x), four(sources.y), four(sources.z), four(sources.w));
}

fn times(e: Block, q: vec4<f32>) -> Block {
    return Block(q * e[0], q * e[1], q * e[2], q * e[3]);
}

fn squared(c: Block) -> Block {
    return Block(c[0] * c[0], c[1] * c[1], c[2] * c[2], c[3] * c[3]);
}

// The entry of Q that lies `index` entries after `start`, for four tests.
fn axis(start: u32, index: u32) -> vec4<f32> {
    if SHARED {
        return vec4(singles[start + index]);
    }
    return four(start + 4u * index);
}

fn quotient(above: vec4<f32>, below: vec4<f32>) -> vec4<f32> {
    return above / below;
}

// Lists one comparison if it is undecided, and updates its lane's maxima.
fn record(low: f32, high: f32, threshold: f32, test: u32, plane: u32, shuffle: u32) {
    if low < threshold && high >= threshold {
        let at = atomicAdd(&results[1], 1u);
        if at < parameters.max_undecided {
            atomicStore(&results[parameters.undecided_start + 2u * at], test);
            atomicStore(&results[parameters.undecided_start + 2u * at + 1u], shuffle);
        }
    }
    if parameters.keeps_maxima != 0u {
        // Floats that are not negative sort as their bits do.
        let at = parameters.maxima_start + 48u * (plane / MAX_PLANES * parameters.shuffles + shuffle) + test % 16u;
        if bitcast<u32>(low) > atomicLoad(&results[at]) {
            atomicMax(&results[at], bitcast<u32>(low));
        }
        // The upper bound names its plane in its last bits. Of it and the highest so far, the lower may be the second.
        let named = (bitcast<u32>(high) | (MAX_PLANES - 1u)) + 1u + plane % MAX_PLANES;
        if named > atomicLoad(&results[at + 32u]) {
            let highest = atomicMax(&results[at + 16u], named);
            atomicMax(&results[at + 32u], min(highest, named));
        }
    }
}

// What one shuffle adds to the counts of four tests, from `test` on.
fn compare(along: vec4<f32>, other_squares: vec4<f32>, test: u32, plane: u32, shuffle: u32) -> vec4<u32> {
    if shuffle >= parameters.shuffles {
        return vec4(0u);
    }
    let size = abs(along);
    let rest = 1.0 - other_squares;
    let lower = max(size - parameters.entry_error, vec4(0.0));
    let upper = size + parameters.entry_error;
    let low = quotient(lower * lower, max(rest + parameters.square_error, vec4(parameters.square_error))) * (1.0 - DIVISION_ERROR);
    let high = quotient(upper * upper, max(rest - parameters.square_error, upper * upper)) * (1.0 + DIVISION_ERROR);
    let threshold = four(parameters.thresholds_start + test / 4u);
    for (var lane = 0u; lane < 4u; lane++) {
        record(low[lane], high[lane], threshold[lane], test + lane, plane, shuffle);
    }
    return select(vec4(0u), vec4(1u), low >= threshold) + select(vec4(0u), vec4(0x10000u), high < threshold);
}

@compute @workgroup_size(4, 16)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
    let test = 16u * workgroup.y + 4u * thread.x;
    let shuffle = 64u * workgroup.x + 4u * thread.y;
    if shuffle >= parameters.shuffles {
        return;
    }
    let plane = quads[workgroup.y];
    let residuals = plane.y + thread.x;
    let lane_columns = plane.z + thread.x;
    let basis = select(lane_columns, plane.w, SHARED);
    let entries = shuffle / 4u * parameters.rows;

    let directed = SHARED && parameters.directed != 0u;
    var along = Block();
    if directed {
        for (var start = 0u; start < parameters.rows; start += BLOCK_ROWS) {
            var part = Block();
            for (var row = start; row < min(start + BLOCK_ROWS, parameters.rows); row++) {
                part += times(shuffled(residuals, entries + row), four(lane_columns + 4u * row));
            }
            along += part;
        }
    }
    var other_squares = Block() - squared(along);
    for (var sweep = 0u; sweep < parameters.passes; sweep++) {
        var c0 = Block();
        var c1 = Block();
        var c2 = Block();
        var c3 = Block();
        var c4 = Block();
        var c5 = Block();
        for (var start = 0u; start < parameters.rows; start += BLOCK_ROWS) {
            var part = Block();
            for (var row = start; row < min(start + BLOCK_ROWS, parameters.rows); row++) {
                let e = shuffled(residuals, entries + row);
                let at = (sweep * parameters.rows + row) * COLUMNS;
                part += times(e, axis(basis, at));
                if COLUMNS > 1u { c1 += times(e, axis(basis, at + 1u)); }
                if COLUMNS > 2u { c2 += times(e, axis(basis, at + 2u)); }
                if COLUMNS > 3u { c3 += times(e, axis(basis, at + 3u)); }
                if COLUMNS > 4u { c4 += times(e, axis(basis, at + 4u)); }
                if COLUMNS > 5u { c5 += times(e, axis(basis, at + 5u)); }
            }
            c0 += part;
        }
        if sweep == 0u && !directed {
            along = c0;
        } else {
            other_squares += squared(c0);
        }
        other_squares += squared(c1) + squared(c2) + squared(c3) + squared(c4) + squared(c5);
    }

    let counts = compare(along[0], other_squares[0], test, plane.x, shuffle)
        + compare(along[1], other_squares[1], test, plane.x, shuffle + 1u)
        + compare(along[2], other_squares[2], test, plane.x, shuffle + 2u)
        + compare(along[3], other_squares[3], test, plane.x, shuffle + 3u);
    atomicAdd(&results[COUNTS_START + test], counts.x);
    atomicAdd(&results[COUNTS_START + test + 1u], counts.y);
    atomicAdd(&results[COUNTS_START + test + 2u], counts.z);
    atomicAdd(&results[COUNTS_START + test + 3u], counts.w);
    if test == 0u && shuffle == 0u {
        atomicStore(&results[0], parameters.nonce);
    }
}
