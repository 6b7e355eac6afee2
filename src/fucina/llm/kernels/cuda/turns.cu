// The cosine and sine of each rotary angle: a block for each token. STILL more pairs do not turn.
#include "common.h"

KERNEL void __launch_bounds__(THREADS) turns(const Operands op) {
    constexpr double FULL_TURN = 6.283185307179586;
    await_inputs();
    const int token = blockIdx.x;
    if (token >= *op.count)
        return;
    for (int pair = threadIdx.x; pair < op.pairs; pair += THREADS) {
        // Far into the context, a float could not hold the angle until whole turns are taken off.
        const double angle = op.positions[token] * op.frequencies[pair];
        float *out = op.out + 2 * (token * (op.pairs + STILL) + pair);
        sincosf(angle - FULL_TURN * rint(angle * (1 / FULL_TURN)), out + 1, out);
        if constexpr (MAGNITUDE != 1)
            out[0] *= MAGNITUDE, out[1] *= MAGNITUDE;
    }
    for (int pair = threadIdx.x; STILL > 0 && pair < STILL; pair += THREADS) {
        float *out = op.out + 2 * (token * (op.pairs + STILL) + op.pairs + pair);
        out[0] = 1, out[1] = 0;
    }
}
