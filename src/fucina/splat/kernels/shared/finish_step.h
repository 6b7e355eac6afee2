// Counts a step that did not overflow, and makes the next one of the plan current.
#pragma once

#define ITEM_STRIDE 1

INLINE int item_count(const Operands *op) { return !op->state->overflow; }

INLINE void run_item(const Operands *op, int item) {
    const int done = ++op->state->steps;
    if (done < op->planned)
        op->step[item] = op->plan[done];
}
