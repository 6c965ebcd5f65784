// XᵀX and XᵀY of many segments of rows. `job.wgsl` gives the layout, and `integer.wgsl` or
// `float64.wgsl` the arithmetic.
//
// Terms are on the left of a product, and a segment's columns on the right, both taken in pairs.
// Each thread makes one 2x2 tile of products, reading its four columns straight from storage. Tiles
// are numbered by the pair on the right, then the pair on the left: first the triangle over whole
// pairs of held terms, then for each later pair its products with every pair on the left. A column
// past the end repeats the last one, and the host ignores those products.
//
// Rows are added in order, two at a time, in blocks of BLOCK_ROWS. No load sits behind a test. No
// thread reads another's result, so there are no barriers and nothing depends on a subgroup's size.

// The same buffer as `columns`, unless no terms are held there.
@group(0) @binding(1) var<storage, read> terms: array<TwoRows>;
@group(0) @binding(2) var<storage, read> columns: array<TwoRows>;
// Four for each tile, by column on the right and then by term, so that the host reads a column as a vector.
@group(0) @binding(3) var<storage, read_write> entries: array<Entry>;

const BLOCK_ROWS = 64u;

// The segment that holds `tile`.
fn find_segment(tile: u32) -> Segment {
    var low = 0u;
    var high = job.segment_count;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        let reached = job.segments[middle].first_tile <= tile;
        low = select(low, middle, reached);
        high = select(middle, high, reached);
    }
    return job.segments[low];
}

// Tiles in the triangle over so many pairs.
fn triangle(pairs: u32) -> u32 {
    return pairs * (pairs + 1u) / 2u;
}

// The left and right pair of a segment's tile.
fn find_pairs(tile: u32) -> vec2<u32> {
    let whole_pairs = job.held_terms / 2u;
    if tile >= triangle(whole_pairs) {
        let left_pairs = (job.terms + 1u) / 2u;
        let rest = tile - triangle(whole_pairs);
        return vec2(rest % left_pairs, whole_pairs + rest / left_pairs);
    }
    // The root is at least 3/(8·right + 4) away from any number that ends in a half. Even in the
    // widest design, that is more than WGSL lets it be off.
    let right = u32(sqrt(f32(2u * tile + 1u)) - 0.5);
    return vec2(tile - triangle(right), right);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(global_invocation_id) thread: vec3<u32>) {
    let tile = thread.x;
    if tile >= job.tile_count {
        return;
    }
    let segment = find_segment(tile);
    let pairs = find_pairs(tile - segment.first_tile);
    let left_columns = min(2u * pairs.x + vec2(0u, 1u), vec2(job.terms - 1u));
    let right_columns = min(2u * pairs.y + vec2(0u, 1u), vec2(job.held_terms + segment.targets - 1u));
    let left_start = select(segment.start, segment.design_start, job.held_terms == 0u);
    let left = (left_start + left_columns * segment.stride) / 2u;
    let right = (segment.start + right_columns * segment.stride) / 2u;

    var sums = Sums();
    for (var block = 0u; block < segment.rows; block += BLOCK_ROWS) {
        let end = min(block + BLOCK_ROWS, segment.rows) / 2u;
        for (var at = block / 2u; at < end; at++) {
            sums = add_two_rows(sums, terms[left.x + at], terms[left.y + at], columns[right.x + at], columns[right.y + at]);
        }
        sums = after_block(sums);
    }
    let first = 4u * tile - 2u * pairs.x;
    let second = first + 2u * select((job.terms + 1u) / 2u, pairs.y + 1u, pairs.y < job.held_terms / 2u);
    entries[first] = entry(sums, 0u);
    entries[first + 1u] = entry(sums, 1u);
    entries[second] = entry(sums, 2u);
    entries[second + 1u] = entry(sums, 3u);
}
