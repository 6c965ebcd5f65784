// What one submission works on. The host declares the same types in `device/gpu/job.rs`.

// Some rows of one group. Its columns follow one another: the held terms, then the targets.
struct Segment {
    // Tiles are numbered across the job, in the order of the segments.
    first_tile: u32,
    // Always even: an odd number gets a row of zeros.
    rows: u32,
    // Values from one column to the next; even too.
    stride: u32,
    targets: u32,
    // Where its columns lie, where its terms lie in a resident design, and where it was sent to.
    start: u32,
    design_start: u32,
    sent_start: u32,
    // Whether it was sent in the short form that `widen.wgsl` reads.
    narrow: u32,
}

struct GramHeader {
    segment_count: u32,
    tile_count: u32,
    // At least 1.
    terms: u32,
    // All of the terms, or none if only XᵀY of a resident design is wanted.
    held_terms: u32,
    // All of the terms, or none if they are resident.
    sent_terms: u32,
    segments: array<Segment>,
}

@group(0) @binding(0) var<storage, read> job: GramHeader;
