// out = scale * factor * (residual + norm(x) * gate). Block (x, y) has run y of token x: the RUN
// elements that one norm spans, or with no norm just a share of them. Each thread keeps its own.
#include "common.h"

constexpr int ROUNDS = CEIL_DIV(RUN, THREADS);

INLINE int element_of(int round) { return round * THREADS + threadIdx.x; }
INLINE int column_of(int round) { return blockIdx.y * RUN + element_of(round); }
INLINE bool exists(int round) { return element_of(round) < RUN && column_of(round) < WIDTH; }

KERNEL void __launch_bounds__(THREADS) blend(const Operands op) {
    const int64_t token = blockIdx.x;
    if (token >= *op.count)
        return await_inputs();
    float weights[ROUNDS], x[ROUNDS], gates[ROUNDS], residuals[ROUNDS], squares = 0;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        weights[round] = NORMED && exists(round) ? op.norm_weight[element_of(round)] : 1;
    }
    const float scale = FACTORED ? op.scale * *op.factor : op.scale;
    await_inputs();

    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int64_t at = token * WIDTH + column_of(round);
        const int gate = GATE_WIDTH == 1 ? 0 : op.gate_first + column_of(round);
        x[round] = exists(round) ? op.x[at] : 0;
        gates[round] = GATE_WIDTH && exists(round) ? op.gate[token * GATE_WIDTH + gate] : 1;
        residuals[round] = RESIDUAL && exists(round) ? op.residual[at] : 0;
        squares += x[round] * x[round];
    }
    float inverse = 1;
    if constexpr (NORMED)
        inverse = rsqrtf(block_sum<THREADS>(squares) * (1.0f / RUN) + op.epsilon);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        if (exists(round))
            op.out[token * WIDTH + column_of(round)] =
                scale * (residuals[round] + x[round] * inverse * weights[round] * gates[round]);
    }
}
