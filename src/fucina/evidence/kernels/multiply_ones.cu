// Multiplies and adds in registers, to time arithmetic. A block adds up PRODUCTS products of ones
// for each of its `rounds`. A thread has enough separate sums to hide an instruction's latency.

enum { SUMS = 8, WARPS = THREADS / 32 };

#if HALVES && WARPGROUPS
INLINE uint32_t multiply(int one, int rounds) {
    enum { OCTETS = 8, AT_ONCE = 6, EACH = AT_ONCE * WARPS * 16 * 16 * 8 * OCTETS };
    const half2 ones = to_half2(one, one);
    for (int i = threadIdx.x; i < SHARED_BYTES / 4; i += THREADS)
        dynamic_shared<half2>()[i] = ones;
    publish_to_products();
    __syncthreads(); // The operand in shared memory is whole.
    half2 a[4] = {ones, ones, ones, ones};
    float sums[OCTETS][4] = {};
    for (int pass = 0; pass < rounds * (PRODUCTS / EACH); pass++) {
        UNROLL for (int i = 0; i < 4; i++) pin(a[i]);
        UNROLL for (int i = 0; i < 4 * OCTETS; i++) pin(sums[i / 4][i % 4]);
        begin_products();
        UNROLL for (int i = 0; i < AT_ONCE; i++) warpgroup_mma(sums, a, dynamic_shared<half2>(), 0);
        commit_products();
        wait_for_products();
        UNROLL for (int i = 0; i < 4 * OCTETS; i++) pin(sums[i / 4][i % 4]);
    }
    uint32_t total = 0;
    UNROLL for (int i = 0; i < 4 * OCTETS; i++) total += uint32_t(sums[i / 4][i % 4]);
    return total;
}
#elif HALVES
INLINE uint32_t multiply(int one, int rounds) {
    const half2 ones = to_half2(one, one), a[4] = {ones, ones, ones, ones};
    float sums[SUMS][4];
    UNROLL for (int i = 0; i < 4 * SUMS; i++) sums[i / 4][i % 4] = (one - 1) * i;
    for (int pass = 0; pass < rounds * (PRODUCTS / (SUMS * WARPS * 16 * 16 * 8)); pass++) {
        UNROLL for (int i = 0; i < SUMS; i++) mma(sums[i], a, ones, ones);
    }
    uint32_t total = 0;
    UNROLL for (int i = 0; i < 4 * SUMS; i++) total += uint32_t(sums[i / 4][i % 4]);
    return total;
}
#else
INLINE int multiply_add(int one, int sum) {
    return dot_bytes(0x01010101 * one, 0x01010101 * one, sum);
}

INLINE float multiply_add(int one, float sum) { return fmaf(one, one, sum); }

INLINE uint32_t multiply(int one, int rounds) {
    enum { AT_ONCE = 12, EACH = AT_ONCE * SUMS * THREADS * (BYTES ? 4 : 1) };
    SUM sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = (one - 1) * i;
    for (int pass = 0; pass < rounds * (PRODUCTS / EACH); pass++) {
        UNROLL for (int i = 0; i < AT_ONCE * SUMS; i++) {
            sums[i % SUMS] = multiply_add(one, sums[i % SUMS]);
        }
    }
    uint32_t total = 0;
    UNROLL for (int i = 0; i < SUMS; i++) total += uint32_t(sums[i]);
    return total;
}
#endif

KERNEL void __launch_bounds__(THREADS) multiply_ones(const Operands op) {
    __shared__ uint32_t total;
    if (threadIdx.x == 0)
        total = 0;
    __syncthreads(); // The total is cleared before anyone adds to it.
    atomicAdd(&total, multiply(op.one, op.rounds));
    __syncthreads(); // All have added.
    if (threadIdx.x == 0)
        op.products[blockIdx.x] = total;
}
