// A workgroup replaces each of `size` counts by the sum of those before it, and returns the sum of
// all. The counts are `op.counts`, which the including file declares as a view.
#include "workgroup.wgsl"

fn scan_counts(offset: u32, size: u32) -> u32 {
    const RUN = 8u;
    var carried = 0u;
    for (var start = 0u; start < size; start += THREADS * RUN) {
        let first = start + thread * RUN;
        var run: array<u32, RUN>;
        var own = 0u;
        #unroll
        for (var i = 0u; i < RUN; i++) {
            run[i] = select(0, op.counts[offset + min(first + i, size - 1)], first + i < size);
            own += run[i];
        }
        let sums = scan(own);
        var before = carried + sums.before;
        #unroll
        for (var i = 0u; i < RUN; i++) {
            if (first + i < size) { op.counts[offset + first + i] = before; }
            before += run[i];
        }
        carried += sums.total;
    }
    return carried;
}
