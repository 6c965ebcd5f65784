// Permutation tests in f32, with bounds that say which comparisons f32 cannot decide.
// `src/permutation/pack.rs` gives the layout and the bounds, and `cpu.rs` beside it is the twin.
//
// A test has unit residuals e and an orthonormal basis Q whose first column is the tested term.
// Under a shuffle P, with c = QᵀPe, its partial r² is c₀² / (1 - Σ cₘ² over the other columns).
//
// A workgroup takes one plane of 16 tests under 64 shuffles. Each thread holds 4 tests x
// 4 shuffles x COLUMNS sums in registers, adds the rows in order, and makes `passes` such sweeps.

struct Job {
    rows: u32,
    passes: u32,
    shuffles: u32,
    planes: u32,
    // How far an entry of c, and a sum of squares of them, may be off.
    entry_doubt: f32,
    square_doubt: f32,
    // Comes back in `tally`, to show that the results are this submission's.
    nonce: u32,
    most_doubtful: u32,
    // Where each part of `inputs`, `numbers` and `tally` begins.
    bases_start: u32,
    thresholds_start: u32,
    table_start: u32,
    maxima_start: u32,
    doubtful_start: u32,
}

@group(0) @binding(0) var<uniform> job: Job;
// Residuals by plane and row, bases by tile, pass, row and column, then thresholds by plane.
@group(0) @binding(1) var<storage, read> inputs: array<vec4<f32>>;
// For each plane its tile and whether to keep maxima, then the shuffles by row, four to an element.
@group(0) @binding(2) var<storage, read> numbers: array<vec4<u32>>;
// The nonce; the number of doubtful comparisons; for each test, shuffles surely at least as
// extreme plus 2^16 times those surely less so; maxima; then doubtful tests with their shuffles.
@group(0) @binding(3) var<storage, read_write> tally: array<atomic<u32>>;

const COUNTS_START = 2u;

// The c of four tests under one shuffle.
struct Projection {
    first: vec4<f32>,
    other_squares: vec4<f32>,
}

fn judge(projection: Projection, plane: u32, quad: u32, shuffle: u32) -> vec4<u32> {
    if shuffle >= job.shuffles {
        return vec4(0u);
    }
    let size = abs(projection.first);
    let rest = 1.0 - projection.other_squares;
    let least = max(size - job.entry_doubt, vec4(0.0));
    let most = size + job.entry_doubt;
    let low = least * least / max(rest + job.square_doubt, vec4(job.square_doubt));
    let high = most * most / max(rest - job.square_doubt, most * most);
    let threshold = inputs[job.thresholds_start + 4u * plane + quad];

    let owner = numbers[plane];
    for (var lane = 0u; lane < 4u; lane++) {
        if low[lane] < threshold[lane] && high[lane] >= threshold[lane] {
            let at = atomicAdd(&tally[1], 1u);
            if at < job.most_doubtful {
                atomicStore(&tally[job.doubtful_start + 2u * at], 16u * plane + 4u * quad + lane);
                atomicStore(&tally[job.doubtful_start + 2u * at + 1u], shuffle);
            }
        }
        if owner.y != 0u {
            // Floats that are not negative sort as their bits do.
            let at = job.maxima_start + 32u * (owner.x * job.shuffles + shuffle) + 4u * quad + lane;
            let bounds = bitcast<vec2<u32>>(vec2(low[lane], high[lane]));
            if bounds.x > atomicLoad(&tally[at]) {
                atomicMax(&tally[at], bounds.x);
            }
            if bounds.y > atomicLoad(&tally[at + 16u]) {
                atomicMax(&tally[at + 16u], bounds.y);
            }
        }
    }
    return select(vec4(0u), vec4(1u), low >= threshold) + select(vec4(0u), vec4(0x10000u), high < threshold);
}

@compute @workgroup_size(4, 16)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
    let plane = workgroup.y;
    let quad = thread.x;
    let shuffle_quad = 16u * workgroup.x + thread.y;
    let shuffle_quads = (job.shuffles + 3u) / 4u;
    if shuffle_quad >= shuffle_quads {
        return;
    }
    let residuals = 4u * plane * job.rows + quad;
    var basis = job.bases_start + 4u * numbers[plane].x * job.passes * job.rows * COLUMNS + quad;

    var projections: array<Projection, 4>;
    for (var sweep = 0u; sweep < job.passes; sweep++) {
        // Each matrix has a column for each shuffle.
        var sums: array<mat4x4<f32>, COLUMNS>;
        for (var column = 0u; column < COLUMNS; column++) {
            sums[column] = mat4x4<f32>();
        }
        for (var row = 0u; row < job.rows; row++) {
            let sources = residuals + 4u * numbers[job.table_start + row * shuffle_quads + shuffle_quad];
            let e = mat4x4(inputs[sources.x], inputs[sources.y], inputs[sources.z], inputs[sources.w]);
            for (var column = 0u; column < COLUMNS; column++) {
                let q = inputs[basis + 4u * column];
                sums[column] += mat4x4(q * e[0], q * e[1], q * e[2], q * e[3]);
            }
            basis += 4u * COLUMNS;
        }
        for (var column = 0u; column < COLUMNS; column++) {
            for (var shuffle = 0u; shuffle < 4u; shuffle++) {
                let sum = sums[column][shuffle];
                if sweep == 0u && column == 0u {
                    projections[shuffle].first = sum;
                } else {
                    projections[shuffle].other_squares += sum * sum;
                }
            }
        }
    }

    var counts = vec4(0u);
    for (var shuffle = 0u; shuffle < 4u; shuffle++) {
        counts += judge(projections[shuffle], plane, quad, 4u * shuffle_quad + shuffle);
    }
    for (var lane = 0u; lane < 4u; lane++) {
        atomicAdd(&tally[COUNTS_START + 16u * plane + 4u * quad + lane], counts[lane]);
    }
    if plane == 0u && quad == 0u && shuffle_quad == 0u {
        atomicStore(&tally[0], job.nonce);
    }
}
