// Gives unordered pairs the keys of their next sort. They have been sorted by splat into
// `pair_splats` and `pair_tiles`; the sort by depth carries each pair's place in those.
#pragma once

#define ITEM_STRIDE 1

INLINE int item_count(const Operands *op) { return op->state->pairs; }

INLINE void run_item(const Operands *op, int i) {
#if defined(KEY_BY_DEPTH)
    op->keys[i] = op->depth_keys[op->pair_splats[i]];
    op->values[i] = i;
#else
    op->keys[i] = op->pair_tiles[op->order[i]];
    op->values[i] = op->pair_splats[op->order[i]];
#endif
}
