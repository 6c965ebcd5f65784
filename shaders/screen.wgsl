// The products of a scan's screen in f32, on any GPU. `pairs.wgsl` gives the layout, and tests them.
//
// A workgroup stages 8 rows of its 128 candidates and 128 targets at a time as f32. Each thread holds one quad x one
// panel in registers, and adds the rows in order. The sums have names and no index, since Metal and FXC would leave an
// array in memory.

// By row: 32 quads of candidates, then 32 fours of targets, with the 8 panels side by side.
var<workgroup> staged: array<vec4<f32>, 512>;

fn times(x: vec4<f32>, y: vec4<f32>) -> Block {
    return Block(x * y.x, x * y.y, x * y.z, x * y.w);
}

// Four pairs of rows from `first` on are 256 words of four columns, one for each thread.
fn fetch(workgroup: vec2<u32>, thread: u32, first: u32) -> vec4<u32> {
    if thread < 128u {
        return of_candidates(32u * workgroup.x + thread / 4u, first + thread % 4u);
    }
    return of_targets(4u * (8u * workgroup.y + thread / 16u - 8u) + thread % 4u, first + thread / 4u % 4u);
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

    let quad = 32u * workgroup.x + thread / 8u;
    let panel = 8u * workgroup.y + thread % 8u;
    if all(vec2(quad, panel) == checked_strips(workgroup.xy)) {
        write_checksum(workgroup.xy, c0 + c1 + c2 + c3);
    }
    test_block(c0, quad, 4u * panel);
    test_block(c1, quad, 4u * panel + 1u);
    test_block(c2, quad, 4u * panel + 2u);
    test_block(c3, quad, 4u * panel + 3u);
}
