// XᵀX and XᵀY of many segments of rows. `job.wgsl` gives the layout, and `integer.wgsl` or
// `float64.wgsl` the arithmetic.
//
// A segment's columns are its terms, then its targets, taken in pairs. Each thread makes one 2x2
// tile of products, reading its four columns straight from storage. Tiles are numbered by the pair
// on the right, then the pair on the left: first the triangle over whole pairs of terms, then for
// each later pair its products with every pair that holds a term. A column past the end repeats
// the last one, and the host ignores those products.
//
// Rows are added in order, two at a time, in blocks of BLOCK_ROWS. No thread reads another's
// result, so there are no barriers and nothing depends on the size of a subgroup.

@group(0) @binding(1) var<storage, read> terms: array<Value>;
@group(0) @binding(2) var<storage, read> targets: array<Value>;
// Four for each tile: left 0 and left 1 with right 0, then both with right 1.
@group(0) @binding(3) var<storage, read_write> entries: array<Entry>;

const BLOCK_ROWS = 64u;

// The segment that holds `tile`.
fn find_segment(tile: u32) -> Segment {
    var low = 0u;
    var high = job.segment_count;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if job.segments[middle].first_tile <= tile {
            low = middle;
        } else {
            high = middle;
        }
    }
    return job.segments[low];
}

// The left and right pair of a segment's tile.
fn find_pairs(tile: u32) -> vec2<u32> {
    if tile >= job.triangle_tiles {
        let pairs = (job.terms + 1u) / 2u;
        let rest = tile - job.triangle_tiles;
        return vec2(rest % pairs, job.terms / 2u + rest / pairs);
    }
    // The square root is only a guess, corrected in integers.
    var right = u32(sqrt(f32(2u * tile))) + 1u;
    while right * (right + 1u) / 2u > tile {
        right -= 1u;
    }
    return vec2(tile - right * (right + 1u) / 2u, right);
}

// A row's value in a column, and zero past the segment's last row.
fn load(segment: Segment, column: u32, row: u32) -> Operand {
    if row >= segment.rows {
        return Operand();
    }
    if column < job.terms {
        return unpack(terms[segment.term_start + column * segment.rows + row]);
    }
    return unpack(targets[segment.target_start + (column - job.terms) * segment.rows + row]);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    let tile = thread.x;
    if tile >= job.tile_count {
        return;
    }
    let segment = find_segment(tile);
    let pairs = find_pairs(tile - segment.first_tile);
    let left = min(2u * pairs.x + vec2(0u, 1u), vec2(job.terms - 1u));
    let right = min(2u * pairs.y + vec2(0u, 1u), vec2(job.terms + segment.targets - 1u));

    var sums = Sums();
    for (var block = 0u; block < segment.rows; block += BLOCK_ROWS) {
        let end = min(block + BLOCK_ROWS, segment.rows);
        for (var row = block; row < end; row += 2u) {
            sums = add_row(
                sums,
                load(segment, left.x, row), load(segment, left.y, row),
                load(segment, right.x, row), load(segment, right.y, row),
            );
            sums = add_row(
                sums,
                load(segment, left.x, row + 1u), load(segment, left.y, row + 1u),
                load(segment, right.x, row + 1u), load(segment, right.y, row + 1u),
            );
            sums = after_two_rows(sums);
        }
        sums = after_block(sums);
    }
    entries[4u * tile] = entry(sums, 0u);
    entries[4u * tile + 1u] = entry(sums, 1u);
    entries[4u * tile + 2u] = entry(sums, 2u);
    entries[4u * tile + 3u] = entry(sums, 3u);
}
