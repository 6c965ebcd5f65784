// The Hessian and gradient of one IRLS (Newton) step of a GLM, in f32. These steps only give a warm start: the host
// takes the last ones in f64. The host also scales the columns, and has the same formulas for its spot check.
//
// A workgroup takes one chunk of at most QUADS x 4 rows. `design` holds four rows of a column in each element:
// all the columns, then the target, the weight and the offset, and then the next four rows. First the threads find
// each row's weight and score. Then each sums a 4x4 tile of the Gram matrix, and the tile's part of the gradient,
// over a slice of the rows in order. With few tiles there are several slices, which are then added in order.
// The host gives QUADS, the number of each formula, and SCALED_ERFC.

struct Parameters {
    // Returned with each chunk, to show that its sums come from this launch.
    nonce: u32,
    width: u32,
    formula: u32,
    // Where the coefficients begin among the `singles`.
    coefficients: u32,
    // For each workgroup: where its chunk begins in `design`, its quads of rows, and its first coefficient.
    chunks: array<vec4<u32>>,
}

// One buffer, seen in two ways.
@group(0) @binding(0) var<storage, read> parameters: Parameters;
@group(0) @binding(1) var<storage, read> singles: array<f32>;
@group(0) @binding(2) var<storage, read> design: array<vec4<f32>>;
// For each chunk the nonce, and then five elements for each tile: its four columns, and its gradient. The tile of
// the columns from 4·i and 4·j, with i <= j, is number j·(j + 1) / 2 + i.
@group(0) @binding(3) var<storage, read_write> sums: array<vec4<u32>>;

const THREADS = 64u;

// The linear predictor is clamped to this size, so that exponentials stay within the range of f32.
const MAX_ETA = 30.0;

// A 4x4 tile of the Hessian, and the gradient of the coefficients that are its rows.
struct Tile {
    gram: mat4x4<f32>,
    gradient: vec4<f32>,
}

// For four rows, the first derivative of the log-likelihood in the linear predictor, and minus the second.
struct Derivatives {
    score: vec4<f32>,
    curvature: vec4<f32>,
}

var<workgroup> row_derivatives: array<Derivatives, QUADS>;
var<workgroup> slices: array<Tile, THREADS>;

// Mixes the derivatives of a success and of a failure in the proportion y. Both scores are given as magnitudes.
fn binomial(y: vec4<f32>, success: Derivatives, failure: Derivatives) -> Derivatives {
    return Derivatives(y * success.score - (1.0 - y) * failure.score, y * success.curvature + (1.0 - y) * failure.curvature);
}

// Mills' ratio: the normal distribution's upper tail over its density.
fn mills(size: vec4<f32>) -> vec4<f32> {
    let x = size * sqrt(0.5);
    let mapped = (x - 3.75) / (x + 3.75);
    var sum = vec4(0.0);
    for (var power = ERFC_TERMS; power > 0u; power--) {
        sum = sum * mapped + SCALED_ERFC[power - 1u];
    }
    return sum / (1.0 + 2.0 * x) * sqrt(0.5);
}

fn derivatives(unbounded: vec4<f32>, y: vec4<f32>) -> Derivatives {
    let eta = clamp(unbounded, vec4(-MAX_ETA), vec4(MAX_ETA));
    let is_negative = eta < vec4(0.0);
    switch parameters.formula {
        case LOGIT: {
            let odds = exp(-abs(eta));
            let likely = 1.0 / (1.0 + odds);
            let mean = select(likely, odds * likely, is_negative);
            let rest = select(odds * likely, likely, is_negative);
            return Derivatives(y * rest - (1.0 - y) * mean, mean * rest);
        }
        case PROBIT: {
            let density = 0.39894228 * exp(max(-0.5 * eta * eta, vec4(-MAX_ETA)));
            let ratio = mills(abs(eta));
            let weak = density / (1.0 - density * ratio);
            let up = select(weak, 1.0 / ratio, is_negative);
            let down = select(1.0 / ratio, weak, is_negative);
            return binomial(y, Derivatives(up, up * (up + eta)), Derivatives(down, down * (down - eta)));
        }
        case CLOGLOG: {
            let hazard = exp(eta);
            let bounded = min(hazard, vec4(MAX_ETA));
            // Below a quarter, the series keeps digits that the difference would lose.
            let small = min(hazard, vec4(0.25));
            let series = 1.0 - small * (0.5 - small * (1.0 / 12.0 - small * small / 720.0));
            let up = select(bounded / (exp(max(bounded, vec4(0.25))) - 1.0), series, hazard < vec4(0.25));
            return binomial(y, Derivatives(up, up * max(up + bounded - 1.0, vec4(0.0))), Derivatives(hazard, hazard));
        }
        case GAMMA: {
            let ratio = y * exp(-eta);
            return Derivatives(ratio - 1.0, ratio);
        }
        // The negative binomial starts from Poisson's fit.
        default: {
            let mean = exp(eta);
            return Derivatives(y - mean, mean);
        }
    }
}

// Four rows of the four columns from `first` on. An index past the last column reads the last column.
fn block(quad: u32, first: u32) -> mat4x4<f32> {
    let at = quad + min(first + vec4(0u, 1u, 2u, 3u), vec4(parameters.width - 1u));
    return mat4x4(design[at.x], design[at.y], design[at.z], design[at.w]);
}

fn sum_tile(chunk: vec4<u32>, tile: u32, first_quad: u32, step: u32) -> Tile {
    // A root in f32 may be a little off either way.
    var j = u32((sqrt(f32(8u * tile + 1u)) - 1.0) * 0.5 + 0.5);
    j -= u32(j * (j + 1u) / 2u > tile);
    let i = tile - j * (j + 1u) / 2u;
    var sum = Tile();
    for (var quad = first_quad; quad < chunk.y; quad += step) {
        let at = chunk.x + quad * (parameters.width + 3u);
        let left = transpose(block(at, 4u * i));
        let right = block(at, 4u * j);
        let row = row_derivatives[quad];
        let w = row.curvature;
        sum.gram += left * mat4x4(w * right[0], w * right[1], w * right[2], w * right[3]);
        sum.gradient += left * row.score;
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
    let chunk = parameters.chunks[workgroup.x];
    let width = parameters.width;
    for (var quad = thread; quad < chunk.y; quad += THREADS) {
        let at = chunk.x + quad * (width + 3u);
        var eta = design[at + width + 2u];
        for (var column = 0u; column < width; column++) {
            eta += singles[parameters.coefficients + chunk.z + column] * design[at + column];
        }
        let row = derivatives(eta, design[at + width]);
        let weight = design[at + width + 1u];
        row_derivatives[quad] = Derivatives(weight * row.score, weight * row.curvature);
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
        sums[out] = vec4(parameters.nonce);
    }
}
