// A sum over a workgroup, whose size is a power of two. Its order is fixed.

var<workgroup> terms: array<vec4f, THREADS>;

// Every thread must call it, and every thread gets the sum.
fn workgroup_sum(term: vec4f) -> vec4f {
    workgroupBarrier(); // The last sum has been read.
    terms[thread] = term;
    for (var width = u32(THREADS) / 2; width > 0; width /= 2) {
        workgroupBarrier(); // The level below is whole.
        if (thread < width) { terms[thread] += terms[thread + width]; }
    }
    workgroupBarrier(); // The sum is whole.
    return terms[0];
}
