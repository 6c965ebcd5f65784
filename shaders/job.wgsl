// What one submission works on. The host's twins of these types are in `src/gpu/job.rs`.

// Some rows of one group. Each of its columns is `rows` values long, and they follow one another.
struct Segment {
    // Tiles are numbered across the job, in the order of the segments.
    first_tile: u32,
    rows: u32,
    targets: u32,
    term_start: u32,
    target_start: u32,
    // Where the unweighted terms lie in a resident design.
    design_start: u32,
}

struct Job {
    segment_count: u32,
    tile_count: u32,
    // At least 1.
    terms: u32,
    // Tiles of XᵀX over whole pairs of terms in each segment; 0 if only XᵀY is wanted.
    triangle_tiles: u32,
    segments: array<Segment>,
}

@group(0) @binding(0) var<storage, read> job: Job;
