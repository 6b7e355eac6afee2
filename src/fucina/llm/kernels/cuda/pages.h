// Finds keys and values in the pool.
#pragma once

#include "common.h"

constexpr int GROUP_HEADS = QUERY_HEADS / KV_HEADS; // Query heads that share a key head.
constexpr int VALUES_OFFSET = KV_HEADS * PAGE * HEAD_SIZE; // From a key to its value.

// A running maximum starts here and not at minus infinity, whose difference from itself is NaN.
constexpr float LOWEST_SCORE = -1e30f;

// One head's keys in one token's sequence.
class Keys {
    const int32_t *pages;
    const KV *first;
    int64_t page_stride;

  public:
    METHOD Keys(const Operands &op, int token, int head)
        : pages(op.page_table + op.sequences[token] * op.table_pages),
          first(op.pool + op.layer * 2 * VALUES_OFFSET + head * PAGE * HEAD_SIZE),
          page_stride(op.layers * 2 * VALUES_OFFSET) {}

    METHOD const KV *at(uint32_t position) const {
        return first + pages[position / PAGE] * page_stride + position % PAGE * HEAD_SIZE;
    }
};

INLINE int first_visible(const Operands &op, int position) {
    return op.window ? max(position + 1 - int(op.window), 0) : 0;
}
