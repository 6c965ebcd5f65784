// Multiplies a resident design by the roots of new weights, so that only those cross the bus.
//
// A column of workgroups takes one segment of `job.wgsl`, whose last target holds the roots. It
// writes the weighted terms ahead of the targets, where `widen.wgsl` has left room for them.

@group(0) @binding(1) var<storage, read> design: array<Value>;
@group(0) @binding(2) var<storage, read_write> columns: array<Value>;

@compute @workgroup_size(1, WORKGROUP)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) workgroups: vec3<u32>) {
    let segment = job.segments[thread.x];
    let roots = segment.start + (job.terms + segment.targets - 1u) * segment.stride;
    for (var at = thread.y; at < job.terms * segment.stride; at += WORKGROUP * workgroups.y) {
        columns[segment.start + at] = product(design[segment.design_start + at], columns[roots + at % segment.stride]);
    }
}
