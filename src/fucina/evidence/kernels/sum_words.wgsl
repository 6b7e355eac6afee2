// Adds up a buffer, to time the reading of memory. A workgroup takes a row, 16 bytes to a thread.
#view words: vec4u

const AT_ONCE = 8u;

var<workgroup> total: atomic<u32>;

fn sum_words() {
    if (thread == 0) { atomicStore(&total, 0); }
    workgroupBarrier(); // The total is cleared before anyone adds to it.
    var sum = vec4u(0);
    for (var first = thread; first < ROW / 4; first += AT_ONCE * THREADS) {
        #unroll
        for (var i = 0u; i < AT_ONCE; i++) {
            sum += op.words[block.x * (ROW / 4) + first + i * THREADS];
        }
    }
    atomicAdd(&total, sum.x + sum.y + sum.z + sum.w);
    workgroupBarrier(); // All have added.
    if (thread == 0) { op.sums[block.x] = atomicLoad(&total); }
}
