// Finishes queries, keys and values where that takes a whole head at once: for a norm of each head,
// or for a quantised pool. Warp w of block (x, y) has head `y * WARPS + w` of token x, counting
// through the queries and then any keys and values; a lane has every 32nd pair of neighbours.
#include "common.h"

constexpr int WARPS = THREADS / WARP;
constexpr int PAIRS = HEAD_SIZE / 2, ROUNDS = CEIL_DIV(PAIRS, WARP);

INLINE int pair_of(int round) { return round * WARP + lane_index(); }

INLINE void load_head(float2 (&pairs)[ROUNDS], const float *head) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int pair = pair_of(round);
        pairs[round] = pair < PAIRS ? reinterpret_cast<const float2 *>(head)[pair] : float2{};
    }
}

INLINE void normalise(float2 (&pairs)[ROUNDS], const float2 (&weights)[ROUNDS], float epsilon) {
    float squares = 0;
    UNROLL for (float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
    const float factor = rsqrtf(warp_sum(squares) * (1.0f / HEAD_SIZE) + epsilon);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        pairs[round].x *= factor * weights[round].x, pairs[round].y *= factor * weights[round].y;
    }
}

template <typename T> INLINE void store_head(T *page, int slot, const float2 (&pairs)[ROUNDS]) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int index = slot * HEAD_SIZE + 2 * pair_of(round);
        const float2 pair = pairs[round];
        if constexpr (sizeof(T) == 1) { // Sixteen lanes hold a block of Q8_0.
            const uint32_t bits = max(magnitude_bits(pair.x), magnitude_bits(pair.y));
            const float peak = __uint_as_float(warp_max<16>(bits));
            const float inverse = peak > 1e-30f ? 127 / peak : 0;
            if (pair_of(round) >= PAIRS)
                continue;
            *reinterpret_cast<uint16_t *>(page + index) = __byte_perm(
                __float2int_rn(inverse * pair.x), __float2int_rn(inverse * pair.y), 0x40);
            if (lane_index() % 16 == 0)
                reinterpret_cast<half *>(page + PAGE * HEAD_SIZE)[index / 32] = to_half(peak / 127);
        } else if (pair_of(round) < PAIRS) {
            store_pair(page + index, pair);
        }
    }
}

KERNEL void __launch_bounds__(THREADS) store_heads(const Operands op) {
    const int64_t token = blockIdx.x, head = blockIdx.y * WARPS + warp_index();
    if (token >= *op.count || head >= HEADS)
        return await_inputs();
    const bool is_query = head < QUERY_HEADS, is_value = head >= QUERY_HEADS + KV_HEADS;
    const int position = op.positions[token];
    const int64_t page = op.page_table[op.sequences[token] * op.table_pages + position / PAGE];
    float2 pairs[ROUNDS], weights[ROUNDS], turns[ROUNDS];
    if constexpr (HEADS_NORMED)
        load_head(weights, is_query ? op.query_weight : op.key_weight);
    if (VALUES_NORMED && is_value) {
        UNROLL for (float2 &weight : weights) weight = make_float2(1, 1);
    }
    await_inputs();

    load_head(pairs, op.projected + (token * HEADS + head) * HEAD_SIZE);
    if constexpr (TURNED)
        load_head(turns, op.turns + token * HEAD_SIZE);
    if (is_value ? VALUES_NORMED : HEADS_NORMED)
        normalise(pairs, weights, op.epsilon);
    if (TURNED && !is_value) {
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            pairs[round] = rotate(pairs[round], turns[round]);
        }
    }
    if (is_query)
        return store_head(op.queries + (token * QUERY_HEADS + head) * HEAD_SIZE, 0, pairs);
    const int64_t head_page = (page * op.layers + op.layer) * 2 * KV_HEADS + head - QUERY_HEADS;
    store_head(op.pool + head_page * HEAD_PAGE, position % PAGE, pairs);
}
