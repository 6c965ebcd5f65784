// What both forms of a scan's screen share: its buffers, and the test that lists each pair that could be a hit.
// `device/screen/mod.rs` derives the test, and `cpu.rs` beside it is the CPU version. `screen.wgsl` or
// `screen_matrix.wgsl` forms the products, in workgroups of 128 candidates x 128 targets.
//
// Columns come in strips: a quad of 4 candidates or a panel of 16 targets side by side, a word for each two rows of
// 16-bit integers, and then a word for each field. A panel is 4 fours. The host gives the fields' places and MARGIN.

struct Parameters {
    // Picks the quad and panel whose products each workgroup sums as its checksum, and is returned beside that.
    nonce: u32,
    // Pairs of rows, a multiple of 4.
    pairs: u32,
    quads: u32,
    panels: u32,
    // The error bound of a product, relative to its columns' lengths.
    error_bound: f32,
    // Where the list begins in `results`, and the blocks that it has room for.
    list_start: u32,
    capacity: u32,
    candidates: array<vec4<u32>>,
}

@group(0) @binding(0) var<storage, read> parameters: Parameters;
@group(0) @binding(1) var<storage, read> targets: array<vec4<u32>>;
// The number of blocks in which a pair passes. Then for each workgroup a checksum and the nonce. Then for each such
// block, in any order, its quad, and 2^16 times its four plus a bit for each pair.
@group(0) @binding(2) var<storage, read_write> results: array<atomic<u32>>;

// Four candidates in the rows, and four targets in the columns.
alias Block = mat4x4<f32>;

// Past the last strip, these two read that one again.
fn of_candidates(quad: u32, word: u32) -> vec4<u32> {
    return parameters.candidates[min(quad, parameters.quads - 1u) * (parameters.pairs + FIELDS) + word];
}

fn of_targets(four: u32, word: u32) -> vec4<u32> {
    return targets[(min(four / 4u, parameters.panels - 1u) * (parameters.pairs + FIELDS) + word) * 4u + four % 4u];
}

struct Fields {
    scale: vec4<f32>,
    error_bound: vec4<f32>,
    threshold: vec4<f32>,
    leverage: vec4<f32>,
    gap_bound: vec4<f32>,
    excess: vec4<f32>,
}

fn candidate_fields(quad: u32) -> Fields {
    return Fields(
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + SCALE)),
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + ERROR)),
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + THRESHOLD)),
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + LEVERAGE)),
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + GAP_BOUND)),
        bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + EXCESS)),
    );
}

fn target_fields(four: u32) -> Fields {
    return Fields(
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + SCALE)),
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + ERROR)),
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + THRESHOLD)),
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + LEVERAGE)),
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + GAP_BOUND)),
        bitcast<vec4<f32>>(of_targets(four, parameters.pairs + EXCESS)),
    );
}

// For four candidates, bit `j` where they pass with target `j` of `y`. All fields are finite, so no NaN can arise.
fn passes(sums: vec4<f32>, x: Fields, y: Fields, j: u32) -> vec4<u32> {
    let size = abs(sums) * x.scale * y.scale[j] + (x.error_bound + parameters.error_bound) + y.error_bound[j];
    let leverage = x.leverage + y.leverage[j];
    let p = select(vec4(0.0), y.gap_bound[j] + x.excess, y.gap_bound[j] > 0.0);
    let q = select(vec4(0.0), x.gap_bound + y.excess[j], x.gap_bound > vec4(0.0));
    // WGSL does not say what the root of zero is. A larger root only passes more pairs.
    let upper = (1.0 - leverage) * size + leverage * sqrt(max(p * q, vec4(1e-30)));
    let room = (1.0 - MARGIN) - leverage;
    let lower = max(x.threshold, vec4(y.threshold[j])) * max(room - p, vec4(0.0)) * max(room - q, vec4(0.0));
    return select(vec4(0u), vec4(1u << j), upper * upper >= lower);
}

// Lists a block if any of its pairs passes. Candidate i with target j is bit 4i + j.
fn test_block(sums: Block, quad: u32, four: u32) {
    if quad >= parameters.quads || four >= 4u * parameters.panels {
        return;
    }
    let x = candidate_fields(quad);
    let y = target_fields(four);
    let rows = passes(sums[0], x, y, 0u) | passes(sums[1], x, y, 1u) | passes(sums[2], x, y, 2u) | passes(sums[3], x, y, 3u);
    let bits = rows.x | (rows.y << 4u) | (rows.z << 8u) | (rows.w << 12u);
    if bits != 0u {
        let at = atomicAdd(&results[0], 1u);
        if at < parameters.capacity {
            atomicStore(&results[parameters.list_start + 2u * at], quad);
            atomicStore(&results[parameters.list_start + 2u * at + 1u], (four << 16u) | bits);
        }
    }
}

// The quad and panel of a workgroup's checksum, which the host can form in a 64th of the time.
fn checked_strips(workgroup: vec2<u32>) -> vec2<u32> {
    let tile = (parameters.nonce + workgroup.x + 37u * workgroup.y) % 256u;
    return vec2(32u * workgroup.x + tile / 8u, 8u * workgroup.y + tile % 8u);
}

// `sums` adds up the four blocks of those strips.
fn write_checksum(workgroup: vec2<u32>, sums: Block) {
    let at = 1u + 2u * (workgroup.y * ((parameters.quads + 31u) / 32u) + workgroup.x);
    atomicStore(&results[at], bitcast<u32>(dot(sums * vec4(1.0), vec4(1.0))));
    atomicStore(&results[at + 1u], parameters.nonce);
}
