// The sums of one Newton step of a family, in f32. They only bring a fit near its optimum: the host takes the last
// steps in f64. `estimators/family/rough.rs` scales the columns, and `curves.rs` beside it has the formulas' twins.
//
// A workgroup takes one chunk of at most QUADS x 4 rows. `design` holds four rows of a column in each element:
// all the columns, then the target, the weight and the offset, and then the next four rows. First the threads find
// each row's weight and score. Then each sums a 4x4 tile of the Gram matrix, and the tile's part of the gradient,
// over a slice of the rows in order. With few tiles there are several slices, which are then added in order.
// The host gives QUADS, the number of each curve, and SCALED_ERFC.

struct Launch {
    width: u32,
    curve: u32,
    // Comes back with each chunk, to show that its sums are this submission's.
    nonce: u32,
    // Where the coefficients begin among the `singles`.
    coefficients: u32,
    // For each workgroup: where its chunk begins in `design`, its quads of rows, and its first coefficient.
    chunks: array<vec4<u32>>,
}

// One buffer, seen in two ways.
@group(0) @binding(0) var<storage, read> launch: Launch;
@group(0) @binding(1) var<storage, read> singles: array<f32>;
@group(0) @binding(2) var<storage, read> design: array<vec4<f32>>;
// For each chunk the nonce, and then five elements for each tile: its four columns, and its gradient. The tile of
// the columns from 4·i and 4·j, with i <= j, is number j·(j + 1) / 2 + i.
@group(0) @binding(3) var<storage, read_write> sums: array<vec4<u32>>;

const THREADS = 64u;

// Further out, exponentials would leave the range of f32.
const REACH = 30.0;

// The columns are the Gram matrix's, and `gradient` is of its rows.
struct Tile {
    gram: mat4x4<f32>,
    gradient: vec4<f32>,
}

// Of four rows.
struct Local {
    score: vec4<f32>,
    curvature: vec4<f32>,
}

var<workgroup> locals: array<Local, QUADS>;
var<workgroup> slices: array<Tile, THREADS>;

// From the size of the score, and the curvature, of a success and of a failure.
fn binomial(y: vec4<f32>, success: Local, failure: Local) -> Local {
    return Local(y * success.score - (1.0 - y) * failure.score, y * success.curvature + (1.0 - y) * failure.curvature);
}

// The normal distribution's upper tail over its density.
fn mills(size: vec4<f32>) -> vec4<f32> {
    let x = size * sqrt(0.5);
    let bent = (x - 3.75) / (x + 3.75);
    var sum = vec4(0.0);
    for (var power = ERFC_TERMS; power > 0u; power--) {
        sum = sum * bent + SCALED_ERFC[power - 1u];
    }
    return sum / (1.0 + 2.0 * x) * sqrt(0.5);
}

fn local(unbounded: vec4<f32>, y: vec4<f32>) -> Local {
    let eta = clamp(unbounded, vec4(-REACH), vec4(REACH));
    let is_negative = eta < vec4(0.0);
    switch launch.curve {
        case LOGIT: {
            let odds = exp(-abs(eta));
            let likely = 1.0 / (1.0 + odds);
            let mean = select(likely, odds * likely, is_negative);
            let rest = select(odds * likely, likely, is_negative);
            return Local(y * rest - (1.0 - y) * mean, mean * rest);
        }
        case PROBIT: {
            let density = 0.39894228 * exp(max(-0.5 * eta * eta, vec4(-REACH)));
            let ratio = mills(abs(eta));
            let weak = density / (1.0 - density * ratio);
            let up = select(weak, 1.0 / ratio, is_negative);
            let down = select(1.0 / ratio, weak, is_negative);
            return binomial(y, Local(up, up * (up + eta)), Local(down, down * (down - eta)));
        }
        case CLOGLOG: {
            let hazard = exp(eta);
            let bounded = min(hazard, vec4(REACH));
            // Below a quarter, the series keeps digits that the difference would lose.
            let small = min(hazard, vec4(0.25));
            let series = 1.0 - small * (0.5 - small * (1.0 / 12.0 - small * small / 720.0));
            let up = select(bounded / (exp(max(bounded, vec4(0.25))) - 1.0), series, hazard < vec4(0.25));
            return binomial(y, Local(up, up * max(up + bounded - 1.0, vec4(0.0))), Local(hazard, hazard));
        }
        case GAMMA: {
            let ratio = y * exp(-eta);
            return Local(ratio - 1.0, ratio);
        }
        // The negative binomial starts from Poisson's fit.
        default: {
            let mean = exp(eta);
            return Local(y - mean, mean);
        }
    }
}

// Four rows of the columns from `first` on. Past the last column, that stands in.
fn block(quad: u32, first: u32) -> mat4x4<f32> {
    let at = quad + min(first + vec4(0u, 1u, 2u, 3u), vec4(launch.width - 1u));
    return mat4x4(design[at.x], design[at.y], design[at.z], design[at.w]);
}

fn sum_tile(chunk: vec4<u32>, tile: u32, first_quad: u32, step: u32) -> Tile {
    // A root in f32 may be a little off either way.
    var j = u32((sqrt(f32(8u * tile + 1u)) - 1.0) * 0.5 + 0.5);
    j -= u32(j * (j + 1u) / 2u > tile);
    let i = tile - j * (j + 1u) / 2u;
    var sum = Tile();
    for (var quad = first_quad; quad < chunk.y; quad += step) {
        let at = chunk.x + quad * (launch.width + 3u);
        let left = transpose(block(at, 4u * i));
        let right = block(at, 4u * j);
        let own = locals[quad];
        let w = own.curvature;
        sum.gram += left * mat4x4(w * right[0], w * right[1], w * right[2], w * right[3]);
        sum.gradient += left * own.score;
    }
    return sum;
}

fn store(at: u32, tile: Tile) {
    sums[at] = bitcast<vec4<u32>>(tile.gram[0]);
    sums[at + 1u] = bitcast<vec4<u32>>(tile.gram[1]);
    sums[at + 2u] = bitcast<vec4<u32>>(tile.gram[2]);
    sums[at + 3u] = bitcast<vec4<u32>>(tile.gram[3]);
    sums[at + 4u] = bitcast<vec4<u32>>(tile.gradient);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let chunk = launch.chunks[workgroup.x];
    let width = launch.width;
    for (var quad = thread; quad < chunk.y; quad += THREADS) {
        let at = chunk.x + quad * (width + 3u);
        var eta = design[at + width + 2u];
        for (var column = 0u; column < width; column++) {
            eta += singles[launch.coefficients + chunk.z + column] * design[at + column];
        }
        let own = local(eta, design[at + width]);
        let weight = design[at + width + 1u];
        locals[quad] = Local(weight * own.score, weight * own.curvature);
    }
    workgroupBarrier();

    let side = (width + 3u) / 4u;
    let tiles = side * (side + 1u) / 2u;
    let out = workgroup.x * (1u + 5u * tiles);
    let count = max(THREADS / tiles, 1u);
    for (var task = thread; task < tiles * count; task += THREADS) {
        let sum = sum_tile(chunk, task % tiles, task / tiles, count);
        if count == 1u {
            store(out + 1u + 5u * task, sum);
        } else {
            slices[task] = sum;
        }
    }
    workgroupBarrier();

    if count > 1u && thread < tiles {
        var sum = slices[thread];
        for (var slice = 1u; slice < count; slice++) {
            let other = slices[slice * tiles + thread];
            sum = Tile(sum.gram + other.gram, sum.gradient + other.gradient);
        }
        store(out + 1u + 5u * thread, sum);
    }
    if thread == 0u {
        sums[out] = vec4(launch.nonce);
    }
}
