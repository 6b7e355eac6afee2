// Finds and reads keys and values in the pool. A head's page is HEAD_PAGE elements of the type KV.
#pragma once

#include "common.h"

constexpr int GROUP_HEADS = QUERY_HEADS / KV_HEADS; // Query heads that share a key head.
constexpr int VALUES_OFFSET = KV_HEADS * HEAD_PAGE; // From a page of keys to that of their values.
constexpr bool QUANTISED_KV = sizeof(KV) == 1;
constexpr int KV_BLOCK = 32; // Codes that share a scale.

// A running maximum starts here and not at minus infinity, whose difference from itself is NaN.
constexpr float LOWEST_SCORE = -1e30f;

// One head's pages of keys in one token's sequence.
class KeyPages {
    const int32_t *pages;
    const KV *first;
    int64_t page_stride;

  public:
    METHOD KeyPages(const Operands &op, int token, int head)
        : pages(op.page_table + op.sequences[token] * op.table_pages),
          first(op.pool + op.layer * 2 * VALUES_OFFSET + head * HEAD_PAGE),
          page_stride(op.layers * 2 * VALUES_OFFSET) {}

    METHOD const KV *holding(uint32_t position) const {
        return first + pages[position / PAGE] * page_stride;
    }
};

// Below, `index` is `slot * HEAD_SIZE + element`.

INLINE half scale_at(const KV *page, uint32_t index) {
    return reinterpret_cast<const half *>(page + PAGE * HEAD_SIZE)[index / KV_BLOCK];
}

template <typename T> INLINE float element_at(const T *page, int index) {
    if constexpr (sizeof(T) == 1)
        return static_cast<int8_t>(page[index]) * to_float(scale_at(page, index));
    else
        return to_float(page[index]);
}

// Eight elements of a page of halves or codes, or zeros. Loading is apart from converting, so that
// several loads can be in flight.
struct Piece {
    uint4 stored = {};

    METHOD void load(const KV *page, uint32_t index) {
        if constexpr (QUANTISED_KV) {
            const uint2 codes = __ldcg(reinterpret_cast<const uint2 *>(page + index));
            stored = make_uint4(codes.x, codes.y, scale_at(page, index).bits, 0);
        } else {
            stored = __ldcg(reinterpret_cast<const uint4 *>(page + index));
        }
    }

    // Returns elements `2 * pair` and the next.
    METHOD half2 halves(int pair) const {
        if constexpr (!QUANTISED_KV)
            return pair == 0 ? stored.x : pair == 1 ? stored.y : pair == 2 ? stored.z : stored.w;
        const uint32_t codes = (pair < 2 ? stored.x : stored.y) ^ 0x80808080;
        const half2 centred = bytes_less(codes, pair % 2 * 2, pair % 2 * 2 + 1, 128);
        return half2_mul(centred, half2_spread(stored.z, 0));
    }
};

INLINE int first_visible(const Operands &op, int position) {
    return op.window ? max(position + 1 - int(op.window), 0) : 0;
}

// Returns what a query head's sink adds to the total of its weights, each 2 ^ (score - best).
INLINE float sink_weight(const Operands &op, int head, float best) {
#if SINKS
    return exp2f(LOG2_E * op.sinks[head] - best);
#else
    return -0.0f; // Adding this takes no instruction.
#endif
}
