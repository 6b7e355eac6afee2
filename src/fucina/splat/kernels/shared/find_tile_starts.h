// Finds where each tile's pairs begin among the sorted ones. The next tile's start is its end.
#pragma once

#define ITEM_STRIDE 1

INLINE int item_count(const Operands *op) { return op->tiles + 1; }

INLINE void run_item(const Operands *op, int tile) {
    int low = 0, high = op->state->pairs;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        const bool before = op->tile_keys[middle] < (uint32_t)tile;
        low = before ? middle + 1 : low;
        high = before ? high : middle;
    }
    op->tile_starts[tile] = low;
}
