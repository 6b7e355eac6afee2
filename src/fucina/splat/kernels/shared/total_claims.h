// Publishes how many places for pairs were claimed, and clears that count for the next step.
#pragma once

#include "pair_total.h"

#define ITEM_STRIDE 1

INLINE int item_count(const Operands *op) { return 1; }

INLINE void run_item(const Operands *op, int item) {
    publish_pairs(op->state, op->claimed[item], op->pair_capacity);
    op->claimed[item] = 0;
}
