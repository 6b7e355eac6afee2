// Repeats a pattern, with its free bits scrambled by a hash (SplitMix64) of the seed and the index.
#include "common.h"

KERNEL void __launch_bounds__(THREADS) randomise(const Operands op) {
    await_inputs();
    for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < op.words; i += gridDim.x * THREADS) {
        uint64_t bits = (i + (uint64_t(op.seed) << 40) + 1) * 0x9e3779b97f4a7c15ull;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
        const uint32_t place = i % op.period;
        op.out[i] = op.pattern[place] ^ (op.free[place] & uint32_t(bits >> 32));
    }
}
