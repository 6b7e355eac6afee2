// Multiplies and adds in registers, to time arithmetic. A workgroup adds up PRODUCTS products of
// ones for each of its `rounds`. A thread has enough separate sums to hide the latency.

const SUMS = 8u;
const AT_ONCE = 12u;

#if BYTES
alias Sum = i32;
const WIDTH = 4;
// The factor depends on the sum, or a compiler would multiply once. It is four ones all the same.
fn multiply_add(sum: i32) -> i32 {
    return sum + dot4I8Packed(0x01010101 | (u32(sum) & (op.one - 1)), 0x01010101 * op.one);
}
#else
alias Sum = f32;
const WIDTH = 1;
fn multiply_add(sum: f32) -> f32 { return fma(sum, f32(op.one), f32(op.one)); }
#endif

var<workgroup> total: atomic<u32>;

fn multiply_ones() {
    if (thread == 0) { atomicStore(&total, 0); }
    workgroupBarrier(); // The total is cleared before anyone adds to it.
    var sums: array<Sum, SUMS>;
    #unroll
    for (var i = 0u; i < SUMS; i++) { sums[i] = Sum((op.one - 1) * (thread + i)); }
    for (var left = op.rounds * (PRODUCTS / (AT_ONCE * SUMS * THREADS * WIDTH)); left > 0; left--) {
        #unroll
        for (var i = 0u; i < AT_ONCE * SUMS; i++) { sums[i % SUMS] = multiply_add(sums[i % SUMS]); }
    }
    var own = 0u;
    #unroll
    for (var i = 0u; i < SUMS; i++) { own += u32(sums[i]); }
    atomicAdd(&total, own);
    workgroupBarrier(); // All have added.
    if (thread == 0) { op.products[block.x] = atomicLoad(&total); }
}
