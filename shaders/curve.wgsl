// The search for the parameters of many curves, in f32. It follows `estimators/curve/{screen,marquardt}.rs`. Its results
// are only starts, from which the host takes Newton's steps in f64 and certifies the minimum.
//
// STAGE picks one of three kernels, which run in this order in one submission.
//   SCREEN   A workgroup for each fit tries all STARTS, and keeps the KEPT best that are not neighbours.
//   DESCEND  A thread for each fit and kept start takes `job.passes` Levenberg-Marquardt steps, and the next dispatch
//            resumes. The first RIVALS run to their end. The others then run only where those end at different minima.
//   CHOOSE   A thread for each fit returns its lowest point.
//
// The curve is linear in the first LINEAR of its WIDTH parameters. A row has COLUMNS values: the features, the target,
// and the root of a weight by which the host has scaled the target's length to 1. Rows are summed in their order.
//
// The host gives the constants, `lower`, `upper`, `row_at` and three programs. `starts` turns a fit's statistics and uniform
// numbers into the nonlinear parameters. `screen` gives a row's linear columns and its residual at `origin`, and `slopes`
// its Jacobian and residual. Each has a part `_once` for a set of parameters and a part `_row`. `_add` sums the products.
//
// Arrays have no alias here: naga would define the constructor of one with that length twice for DX12.

struct Fit {
    // Where its rows begin in `values`.
    first: u32,
    rows: u32,
    statistics: array<f32, STATISTICS>,
}

struct Job {
    nonce: u32,
    count: u32,
    passes: u32,
    fits: array<Fit>,
}

struct Point {
    nonce: u32,
    state: u32,
    // The index of the start that it came from.
    start: u32,
    passes: u32,
    loss: f32,
    damping: f32,
    parameters: array<f32, WIDTH>,
}

struct Proposal {
    nonce: u32,
    // NO_LOSS if f32 could not find the minimum.
    loss: f32,
    parameters: array<f32, WIDTH>,
}

// The lower triangle of JᵀJ, Jᵀr, and the sum of squares or the deviance.
struct Sums {
    gram: array<array<f32, WIDTH>, WIDTH>,
    gradient: array<f32, WIDTH>,
    loss: f32,
}

// Where a step ends, the fall in the loss that it predicts, and the least pivot of the scaled JᵀJ.
struct Step {
    end: array<f32, WIDTH>,
    fall: f32,
    pivot: f32,
}

@group(0) @binding(0) var<storage, read> job: Job;
// The uniform numbers of all starts, for one nonlinear parameter after another, and then each fit's rows.
@group(0) @binding(1) var<storage, read> values: array<f32>;
// By rank among a fit's kept starts, and then by fit.
@group(0) @binding(2) var<storage, read_write> points: array<Point>;
@group(0) @binding(3) var<storage, read_write> proposals: array<Proposal>;

// The states of a point.
const FRESH = 0u;
const DESCENDING = 1u;
const CONVERGED = 2u;
const STALLED = 3u;
const FAILED = 4u;

const NONLINEAR = WIDTH - LINEAR;
const ROUNDOFF = 6e-8;

// Added to the scaled diagonal of JᵀJ, whose sums are off by a few times ROUNDOFF.
const RIDGE = 1e-6;

// With a smaller pivot, the ridge and the rounding make up over a tenth of it, and a step cannot be trusted to be small.
const MIN_PIVOT = 2e-5;

var<workgroup> losses: array<f32, STARTS>;
var<workgroup> lowest: array<atomic<u32>, KEPT>;
var<workgroup> picked: array<atomic<u32>, KEPT>;

// The step of the first `moving` parameters that minimises the damped quadratic model within the bounds. It goes
// towards the minimum as far as the first bound, holds that parameter, and repeats.
fn solve(sums: ptr<function, Sums>, moving: u32, here: array<f32, WIDTH>, damping: array<f32, WIDTH>) -> Step {
    // DX12's compiler cannot write to an array in a struct at a varying index, so the `Step` is made last.
    var end = here;
    var fall = 0.0;
    var least_pivot = 1.0;
    var step: array<f32, WIDTH>;
    // The reciprocal length of each column that may move, and zero for one that is held.
    var scale: array<f32, WIDTH>;
    for (var j = 0u; j < moving; j++) {
        let slope = (*sums).gradient[j];
        let is_pressed = BOUNDS > 0u && ((here[j] <= lower(j) && slope <= 0.0) || (here[j] >= upper(j) && slope >= 0.0));
        let has_effect = (*sums).gram[j][j] > 1e-36;
        scale[j] = select(0.0, inverseSqrt((*sums).gram[j][j]), has_effect && !is_pressed);
        least_pivot = select(0.0, least_pivot, has_effect);
    }
    for (var round = 0u; round <= BOUNDS; round++) {
        // Cholesky's factor, with the reciprocals of its diagonal, and the forward substitution.
        var factor: array<array<f32, WIDTH>, WIDTH>;
        var wanted: array<f32, WIDTH>;
        for (var i = 0u; i < moving; i++) {
            var right = (*sums).gradient[i];
            for (var j = 0u; j < moving; j++) {
                right -= select(0.0, (*sums).gram[max(i, j)][min(i, j)] * step[j], BOUNDS > 0u && scale[j] == 0.0);
            }
            right *= scale[i];
            var pivot = 1.0 + RIDGE + damping[i] * scale[i] * scale[i];
            for (var j = 0u; j < moving; j++) {
                if j < i {
                    var entry = (*sums).gram[i][j] * scale[i] * scale[j];
                    for (var k = 0u; k < moving; k++) {
                        entry -= select(0.0, factor[i][k] * factor[j][k], k < j);
                    }
                    factor[i][j] = entry * factor[j][j];
                    pivot -= factor[i][j] * factor[i][j];
                    right -= factor[i][j] * wanted[j];
                }
            }
            least_pivot = min(least_pivot, pivot);
            factor[i][i] = inverseSqrt(max(pivot, RIDGE));
            wanted[i] = right * factor[i][i];
        }
        for (var back = 0u; back < moving; back++) {
            let i = moving - 1u - back;
            for (var j = 0u; j < moving; j++) {
                wanted[i] -= select(0.0, factor[j][i] * wanted[j], j > i);
            }
            wanted[i] *= factor[i][i];
        }

        var fraction = 1.0;
        var hit = WIDTH;
        for (var j = 0u; j < moving; j++) {
            wanted[j] = select(wanted[j] * scale[j], step[j], scale[j] == 0.0);
            let allowed = clamp(wanted[j], lower(j) - here[j], upper(j) - here[j]);
            let share = (allowed - step[j]) / (wanted[j] - step[j]);
            if BOUNDS > 0u && allowed != wanted[j] && share < fraction {
                fraction = share;
                hit = j;
            }
        }
        for (var j = 0u; j < moving; j++) {
            step[j] += fraction * (wanted[j] - step[j]);
            if j == hit {
                end[j] = select(upper(j), lower(j), wanted[j] < 0.0);
                scale[j] = 0.0;
            } else if scale[j] != 0.0 {
                end[j] = clamp(here[j] + step[j], lower(j), upper(j));
            }
        }
        if hit == WIDTH {
            break;
        }
    }
    for (var j = 0u; j < moving; j++) {
        var slope = 2.0 * (*sums).gradient[j];
        for (var i = 0u; i < moving; i++) {
            slope -= (*sums).gram[max(i, j)][min(i, j)] * step[i];
        }
        fall += slope * step[j];
    }
    return Step(end, fall, least_pivot);
}

fn origin(j: u32) -> f32 {
    return clamp(0.0, lower(j), upper(j));
}

// One of the starts, with its best linear parameters by least squares.
fn start_of(fit: u32, start: u32) -> array<f32, WIDTH> {
    var uniforms: array<f32, NONLINEAR>;
    for (var j = 0u; j < NONLINEAR; j++) {
        uniforms[j] = values[j * STARTS + start];
    }
    var drawn = starts_row(starts_once(job.fits[fit].statistics), uniforms);
    var parameters: array<f32, WIDTH>;
    for (var j = 0u; j < WIDTH; j++) {
        parameters[j] = select(drawn[max(j, LINEAR) - LINEAR], origin(j), j < LINEAR);
    }
    var sums: Sums;
    let once = screen_once(parameters);
    for (var row = 0u; LINEAR > 0u && row < job.fits[fit].rows; row++) {
        screen_add(&sums, screen_row(once, row_at(job.fits[fit].first + row * COLUMNS)));
    }
    return solve(&sums, LINEAR, parameters, array<f32, WIDTH>()).end;
}

// A second pass sums the residuals of a start, since in f32 the loss less its predicted fall would cancel.
fn screen_loss(fit: u32, start: u32) -> f32 {
    var parameters = start_of(fit, start);
    let once = screen_once(parameters);
    var loss = 0.0;
    for (var row = 0u; row < job.fits[fit].rows; row++) {
        var outputs = screen_row(once, row_at(job.fits[fit].first + row * COLUMNS));
        var residual = outputs[LINEAR];
        for (var j = 0u; j < LINEAR; j++) {
            residual -= (parameters[j] - origin(j)) * outputs[j];
        }
        loss += residual * residual;
    }
    return select(NO_LOSS, loss, is_finite(loss));
}

fn screen(fit: u32, thread: u32) {
    for (var rank = thread; rank < KEPT; rank += THREADS) {
        atomicStore(&lowest[rank], bitcast<u32>(NO_LOSS));
        atomicStore(&picked[rank], STARTS);
    }
    for (var start = thread; start < STARTS; start += THREADS) {
        losses[start] = screen_loss(fit, start);
    }
    workgroupBarrier();
    for (var rank = 0u; rank < KEPT; rank++) {
        // The bits of floats that are not negative have the order of those floats.
        for (var start = thread; start < STARTS; start += THREADS) {
            atomicMin(&lowest[rank], bitcast<u32>(losses[start]));
        }
        workgroupBarrier();
        for (var start = thread; start < STARTS; start += THREADS) {
            if losses[start] < NO_LOSS && bitcast<u32>(losses[start]) == atomicLoad(&lowest[rank]) {
                atomicMin(&picked[rank], start);
            }
        }
        workgroupBarrier();
        let best = atomicLoad(&picked[rank]);
        if thread == 0u {
            let state = select(FRESH, FAILED, best == STARTS);
            points[rank * job.count + fit] = Point(job.nonce, state, best, 0u, NO_LOSS, FIRST_DAMPING, array<f32, WIDTH>());
        }
        // A start that is kept rules out its neighbours. A parameter whose start is given does not count.
        for (var start = thread; start < STARTS && best < STARTS; start += THREADS) {
            var square = 0.0;
            for (var j = 0u; j < NONLINEAR; j++) {
                let distance = values[j * STARTS + start] - values[j * STARTS + best];
                square += distance * distance * (1.0 - job.fits[fit].statistics[STATISTICS - 2u * (NONLINEAR - j)]);
            }
            losses[start] = select(losses[start], NO_LOSS, square <= RADIUS * RADIUS);
        }
    }
}

// Rounding moves the residuals by a few times ROUNDOFF·‖y‖, and so the loss by about this much.
fn noise_of(loss: f32) -> f32 {
    return 4.0 * ROUNDOFF * (4.0 * ROUNDOFF + sqrt(abs(loss)) + 2.0 * loss);
}

// Whether the rivals of a fit have ended at different minima, or some have not reached one.
fn is_disputed(fit: u32) -> bool {
    var least = NO_LOSS;
    var most = 0.0;
    for (var rank = 0u; rank < RIVALS; rank++) {
        let at = rank * job.count + fit;
        least = min(least, points[at].loss);
        most = max(most, select(points[at].loss, NO_LOSS, points[at].passes >= MAX_PASSES));
    }
    return most == NO_LOSS || most > least * (1.0 + SAME_LOSS) + noise_of(least);
}

// Only the nonlinear parameters are damped (Kaufman 1975). Where a trial point is poor only because its linear
// parameters are, the next pass solves those exactly.
fn descend(fit: u32, point: ptr<function, Point>) {
    var sums: Sums;
    var trial = (*point).parameters;
    var scales: array<f32, WIDTH>;
    var loss = NO_LOSS;
    var predicted = 0.0;
    var growth = 4.0;
    var has_solved = false;
    for (var turn = 0u; turn < job.passes && (*point).passes < MAX_PASSES; turn++) {
        (*point).passes++;
        var tried: Sums;
        let once = slopes_once(trial);
        for (var row = 0u; row < job.fits[fit].rows; row++) {
            slopes_add(&tried, slopes_row(once, row_at(job.fits[fit].first + row * COLUMNS)));
        }
        var size = tried.loss;
        for (var j = 0u; j < WIDTH; j++) {
            size += tried.gram[j][j];
        }
        let is_first = loss == NO_LOSS;
        let fall = loss - tried.loss;
        let projection = solve(&tried, PROJECTED, trial, array<f32, WIDTH>());
        let gain = max(projection.fall, 0.0);
        if !has_solved && is_finite(size) && gain > select(abs(fall), 0.5 * tried.loss, is_first) {
            trial = projection.end;
            has_solved = true;
            continue;
        } else if !has_solved && is_first && !is_finite(size) {
            // Least squares may have given a Poisson mean below zero.
            for (var j = PROJECTED; j < LINEAR; j++) {
                trial[j] = clamp(abs(trial[j]), lower(j), upper(j));
            }
            has_solved = true;
            continue;
        }
        has_solved = false;

        let is_accepted = is_finite(size) && fall > 0.0;
        if is_accepted {
            // Nielsen's (1999) rule, from the ratio of the actual fall to the predicted one.
            let excess = 2.0 * (fall + gain) / predicted - 1.0;
            (*point).damping *= select(max(1.0 - excess * excess * excess, 0.1), 1.0, is_first);
            (*point).parameters = trial;
            (*point).loss = tried.loss;
            loss = tried.loss;
            sums = tried;
            growth = 4.0;
        } else if is_first {
            (*point).state = FAILED;
            return;
        } else {
            (*point).damping = max((*point).damping * growth, RIDGE);
            growth *= 2.0;
        }

        let enough = TOLERANCE * loss + noise_of(loss);
        let is_stuck = !is_accepted && predicted < noise_of(loss);
        let undamped = solve(&sums, WIDTH, (*point).parameters, array<f32, WIDTH>());
        if is_stuck || abs(undamped.fall) <= enough {
            (*point).state = STALLED;
            if undamped.pivot > MIN_PIVOT && abs(undamped.fall) <= 8.0 * enough {
                (*point).state = CONVERGED;
                (*point).parameters = undamped.end;
                (*point).loss = max(loss - undamped.fall, 0.0);
            }
            return;
        }
        // A column that fades keeps some of its scale, so that its parameter does not run off at once (Moré 1978).
        var damping: array<f32, WIDTH>;
        for (var j = PROJECTED; j < WIDTH; j++) {
            scales[j] = select(scales[j], max(0.25 * scales[j], sums.gram[j][j]), is_accepted);
            damping[j] = (*point).damping * scales[j];
        }
        let step = solve(&sums, WIDTH, (*point).parameters, damping);
        trial = step.end;
        predicted = step.fall;
    }
    (*point).state = select(DESCENDING, STALLED, (*point).passes >= MAX_PASSES);
    // The next dispatch begins by summing this point again.
    (*point).passes -= u32((*point).state == DESCENDING);
}

// The lowest point counts only if f32 has found a minimum there. One that has stalled loses a tie.
fn choose(fit: u32) {
    var best = fit;
    var least = NO_LOSS;
    for (var rank = 0u; rank < KEPT; rank++) {
        let at = rank * job.count + fit;
        let loss = points[at].loss;
        let ranked = select(loss * (1.0 + SAME_LOSS) + noise_of(loss), loss, points[at].state == CONVERGED);
        if loss < NO_LOSS && ranked < least {
            best = at;
            least = ranked;
        }
    }
    let point = points[best];
    proposals[fit] = Proposal(point.nonce, select(NO_LOSS, point.loss, point.state == CONVERGED), point.parameters);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if STAGE == SCREEN {
        screen(group.x, thread);
        return;
    }
    let fit = group.x * THREADS + thread;
    let at = group.y * job.count + fit;
    if fit >= job.count {
        return;
    } else if STAGE == CHOOSE {
        choose(fit);
    } else if points[at].state <= DESCENDING && (group.y < RIVALS || is_disputed(fit)) {
        var point = points[at];
        if point.state == FRESH {
            point.parameters = start_of(fit, point.start);
        }
        descend(fit, &point);
        points[at] = point;
    }
}
