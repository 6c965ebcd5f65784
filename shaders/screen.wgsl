// The screen of a scan: the product of each candidate with each target, and a bit for whether the pair could be a hit.
// `device/screen/mod.rs` derives the test, and `cpu.rs` beside it is the CPU version.
//
// Columns come in strips: 4 candidates or 16 targets side by side, a word for each two rows of
// 16-bit integers, and then a word for each field. The host gives the fields' places and MARGIN.
//
// A workgroup takes 128 candidates x 128 targets, and stages 8 rows of them at a time as f32. Each
// thread holds one strip x one strip in registers, and adds the rows in order. The sums have names
// and no index, since Metal and FXC would leave an array in memory.

struct Parameters {
    // Picks the thread of each workgroup that returns a checksum, and is returned beside it.
    nonce: u32,
    // Pairs of rows, a multiple of 4.
    pairs: u32,
    // Strips of candidates and of targets.
    quads: u32,
    panels: u32,
    // The relative error bound of the sums in f32.
    error_bound: f32,
    candidates: array<vec4<u32>>,
}

@group(0) @binding(0) var<storage, read> parameters: Parameters;
@group(0) @binding(1) var<storage, read> targets: array<vec4<u32>>;
// By quad and panel, 16 bits for each candidate. Then for each workgroup a checksum and the nonce. The checksum is the
// sum of one thread's products, which the host can form in a 64th of the time.
@group(0) @binding(2) var<storage, read_write> passed: array<vec2<u32>>;

// By row: 32 quads of candidates, then 32 of targets, with the 8 panels side by side.
var<workgroup> staged: array<vec4<f32>, 512>;

// Four candidates in the rows, and four targets in the columns.
alias Block = mat4x4<f32>;

fn times(x: vec4<f32>, y: vec4<f32>) -> Block {
    return Block(x * y.x, x * y.y, x * y.z, x * y.w);
}

fn of_candidates(quad: u32, word: u32) -> vec4<u32> {
    return parameters.candidates[quad * (parameters.pairs + FIELDS) + word];
}

fn of_targets(panel: u32, part: u32, word: u32) -> vec4<u32> {
    return targets[(panel * (parameters.pairs + FIELDS) + word) * 4u + part];
}

struct Fields {
    scale: vec4<f32>,
    error_bound: vec4<f32>,
    threshold: vec4<f32>,
    leverage: vec4<f32>,
    gap_bound: vec4<f32>,
    excess: vec4<f32>,
}

fn candidate_field(quad: u32, field: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(of_candidates(quad, parameters.pairs + field));
}

fn target_field(panel: u32, part: u32, field: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(of_targets(panel, part, parameters.pairs + field));
}

// For four candidates, 1 where they pass with target `j` of `y`.
fn passes(sums: vec4<f32>, x: Fields, y: Fields, j: u32) -> vec4<u32> {
    let size = abs(sums) * x.scale * y.scale[j] + (x.error_bound + parameters.error_bound) + y.error_bound[j];
    let leverage = x.leverage + y.leverage[j];
    let p = select(vec4(0.0), y.gap_bound[j] + x.excess, y.gap_bound[j] > 0.0);
    let q = select(vec4(0.0), x.gap_bound + y.excess[j], x.gap_bound > vec4(0.0));
    let upper = (1.0 - leverage) * size + leverage * sqrt(p * q);
    let room = (1.0 - MARGIN) - leverage;
    let lower = max(x.threshold, vec4(y.threshold[j])) * max(room - p, vec4(0.0)) * max(room - q, vec4(0.0));
    // Written so that a root of zero that comes out as NaN loses no pair.
    return select(vec4(1u), vec4(0u), upper * upper < lower);
}

fn passing_bits(sums: Block, x: Fields, panel: u32, part: u32) -> vec4<u32> {
    let y = Fields(
        target_field(panel, part, SCALE),
        target_field(panel, part, ERROR),
        target_field(panel, part, THRESHOLD),
        target_field(panel, part, LEVERAGE),
        target_field(panel, part, GAP_BOUND),
        target_field(panel, part, EXCESS),
    );
    let low = passes(sums[0], x, y, 0u) + 2u * passes(sums[1], x, y, 1u);
    let high = passes(sums[2], x, y, 2u) + 2u * passes(sums[3], x, y, 3u);
    return (low + 4u * high) << vec4(4u * part);
}

// Four pairs of rows from `first` on are 256 words of four columns, one for each thread. Past the
// last strip it takes that one again.
fn fetch(workgroup: vec2<u32>, thread: u32, first: u32) -> vec4<u32> {
    if thread < 128u {
        return of_candidates(min(32u * workgroup.x + thread / 4u, parameters.quads - 1u), first + thread % 4u);
    }
    return of_targets(min(8u * workgroup.y + thread / 16u - 8u, parameters.panels - 1u), thread % 4u, first + thread / 4u % 4u);
}

// Where the even row of those words is staged.
fn place(thread: u32) -> u32 {
    if thread < 128u {
        return 128u * (thread % 4u) + thread / 4u;
    }
    return 128u * (thread / 4u % 4u) + 32u + 8u * (thread % 4u) + thread / 16u - 8u;
}

@compute @workgroup_size(256)
fn main(
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let slot = place(thread);
    var words = bitcast<vec4<i32>>(fetch(workgroup.xy, thread, 0u));
    var c0 = Block();
    var c1 = Block();
    var c2 = Block();
    var c3 = Block();
    for (var first = 0u; first < parameters.pairs; first += 4u) {
        staged[slot] = vec4<f32>((words << vec4(16u)) >> vec4(16u));
        staged[slot + 64u] = vec4<f32>(words >> vec4(16u));
        workgroupBarrier();
        // The next rows arrive during the arithmetic. After the last, these are fields, and go unused.
        words = bitcast<vec4<i32>>(fetch(workgroup.xy, thread, first + 4u));
        for (var row = 0u; row < 512u; row += 64u) {
            let x = staged[row + thread / 8u];
            let y = row + 32u + thread % 8u;
            c0 += times(x, staged[y]);
            c1 += times(x, staged[y + 8u]);
            c2 += times(x, staged[y + 16u]);
            c3 += times(x, staged[y + 24u]);
        }
        workgroupBarrier();
    }

    if thread == (parameters.nonce + workgroup.x + 37u * workgroup.y) % 256u {
        let sum = dot((c0 + c1 + c2 + c3) * vec4(1.0), vec4(1.0));
        let at = parameters.quads * parameters.panels + workgroup.y * ((parameters.quads + 31u) / 32u) + workgroup.x;
        passed[at] = vec2(bitcast<u32>(sum), parameters.nonce);
    }
    let quad = 32u * workgroup.x + thread / 8u;
    let panel = 8u * workgroup.y + thread % 8u;
    if quad < parameters.quads && panel < parameters.panels {
        let x = Fields(
            candidate_field(quad, SCALE),
            candidate_field(quad, ERROR),
            candidate_field(quad, THRESHOLD),
            candidate_field(quad, LEVERAGE),
            candidate_field(quad, GAP_BOUND),
            candidate_field(quad, EXCESS),
        );
        let bits = passing_bits(c0, x, panel, 0u) | passing_bits(c1, x, panel, 1u)
            | passing_bits(c2, x, panel, 2u) | passing_bits(c3, x, panel, 3u);
        passed[quad * parameters.panels + panel] = bits.xz | (bits.yw << vec2(16u));
    }
}
