// All of the gated delta rule that can be done for every token at once: the convolution, the norms
// of queries and keys, and each head's decay and strength. It only reads the state.
//
// Warp w of block (x, y) has head `y * WARPS + w` of token x, counting through the queries, keys
// and values; a lane has every 32nd channel.
#include "recurrence.h"

constexpr int WARPS = THREADS / WARP, ROUNDS = CEIL_DIV(MAX(KEY_SIZE, VALUE_SIZE), WARP);

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Returns a token's input of `distance` positions ago, or null if its sequence had not begun.
INLINE const float *earlier_input(const Operands &op, int token, int distance) {
    const int sequence = op.sequences[token], position = op.positions[token] - distance;
    if (position < 0)
        return nullptr;
    if (token >= distance && op.sequences[token - distance] == sequence)
        return op.x + int64_t(token - distance) * CHANNELS;
    return input_at(state_of(op.states, op, sequence), position);
}

KERNEL void __launch_bounds__(THREADS) convolve(const Operands op) {
    const int token = blockIdx.x, head = blockIdx.y * WARPS + warp_index();
    const int value_head = head - 2 * KEY_HEADS;
    if (token >= *op.count || value_head >= VALUE_HEADS)
        return await_inputs();
    const int size = value_head < 0 ? KEY_SIZE : VALUE_SIZE;
    const int start = value_head < 0 ? head * KEY_SIZE : VALUES_START + value_head * VALUE_SIZE;
    const float *inputs[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) inputs[tap] =
        earlier_input(op, token, EARLIER - tap);
    await_inputs();

    float sums[ROUNDS] = {}, squares = 0;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int element = round * WARP + lane_index(), channel = start + element;
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            if (inputs[tap] && element < size)
                sums[round] += op.filters[tap * CHANNELS + channel] * inputs[tap][channel];
        }
    }
    UNROLL for (float &sum : sums) sum *= sigmoid(sum), squares += sum * sum;
    float factor = value_head < 0 ? rsqrtf(warp_sum(squares) + 1e-6f) : 1;
    if (head < KEY_HEADS)
        factor *= rsqrtf(KEY_SIZE);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        if (const int element = round * WARP + lane_index(); element < size)
            op.convolved[int64_t(token) * CHANNELS + start + element] = factor * sums[round];
    }

    if (value_head >= 0 && lane_index() == 0) {
        const int at = token * VALUE_HEADS + value_head;
        const float step = softplus(op.steps[at] + op.step_biases[value_head]);
        store_pair(op.gates + 2 * at,
                   make_float2(expf(op.rates[value_head] * step), sigmoid(op.strengths[at])));
    }
}
