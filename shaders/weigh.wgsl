// Multiplies a resident design by the roots of new weights, so that only those cross the bus.
//
// One workgroup takes one segment of `job.wgsl`, whose last target column holds the roots. It
// writes the weighted terms where `gram.wgsl` will look for them.

@group(0) @binding(1) var<storage, read> design: array<Value>;
@group(0) @binding(2) var<storage, read> targets: array<Value>;
@group(0) @binding(3) var<storage, read_write> weighted: array<Value>;

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let segment = job.segments[workgroup.x];
    let roots = segment.target_start + (segment.targets - 1u) * segment.rows;
    for (var at = thread; at < job.terms * segment.rows; at += WORKGROUP) {
        let root = unpack(targets[roots + at % segment.rows]);
        weighted[segment.term_start + at] = product(unpack(design[segment.design_start + at]), root);
    }
}
