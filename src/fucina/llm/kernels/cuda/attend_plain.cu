// Attention in float32 throughout, for float32 pages and for head sizes that no other kernel takes.
//
// Block (x, y) is token x and query head y. Its warps take positions in turn, a lane every 32nd
// element, and their results are merged at the end.
#include "pages.h"

constexpr int WARPS = THREADS / WARP, ROUNDS = CEIL_DIV(HEAD_SIZE, WARP);

template <typename T>
INLINE void load_elements(float (&elements)[ROUNDS], const T *page, int slot) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int element = round * WARP + lane_index();
        elements[round] = element < HEAD_SIZE ? element_at(page, slot * HEAD_SIZE + element) : 0;
    }
}

KERNEL void __launch_bounds__(THREADS) attend_plain(const Operands op) {
    await_inputs();
    const int token = blockIdx.x, head = blockIdx.y;
    if (token >= *op.count)
        return;
    const int64_t offset = (int64_t(token) * QUERY_HEADS + head) * HEAD_SIZE;
    const KeyPages keys(op, token, head / GROUP_HEADS);
    const int last = op.positions[token];

    float query[ROUNDS], mixed[ROUNDS] = {}, best = LOWEST_SCORE, total = 0;
    load_elements(query, op.queries + offset, 0);
    for (int position = first_visible(op, last) + warp_index(); position <= last;
         position += WARPS) {
        float key[ROUNDS], value[ROUNDS], score = 0;
        load_elements(key, keys.holding(position), position % PAGE);
        load_elements(value, keys.holding(position) + VALUES_OFFSET, position % PAGE);
        UNROLL for (int round = 0; round < ROUNDS; round++) score += query[round] * key[round];
        score = op.scale * warp_sum(score);
        const float raised = fmaxf(best, score);
        const float kept = expf(best - raised), weight = expf(score - raised);
        best = raised, total = total * kept + weight;
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            mixed[round] = mixed[round] * kept + weight * value[round];
        }
    }

    __shared__ float of_warps[WARPS][ROUNDS * WARP];
    const float highest = block_max(best), kept = expf(best - highest);
    total = block_sum(lane_index() == 0 ? kept * total : 0.0f);
    total += sink_weight(op, head, LOG2_E * highest);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        of_warps[warp_index()][round * WARP + lane_index()] = kept * mixed[round];
    }
    __syncthreads(); // Every warp's sums are in.
    for (int element = threadIdx.x; element < HEAD_SIZE; element += THREADS) {
        float sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) sum += of_warps[warp][element];
        op.out[offset + element] = sum / total;
    }
}
