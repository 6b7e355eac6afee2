// Lays out, for the host, the few numbers of each splat that refinement decides by.
#pragma once

#include "splat.h"

#define ITEM_STRIDE LANES

INLINE int item_count(const Operands *op) { return op->state->splats; }

INLINE void run_item(const Operands *op, int first) {
    const float *place = op->parameters + place_of(first, PARAMETER_ROWS);
    const float *statistics = op->statistics + place_of(first, STATISTICS_ROWS);
    real total = uniform(0);
    for (int row = 0; row < PARAMETER_ROWS; row++)
        total += magnitude(load_row(place, row));
    // A splat with a NaN or an infinity is reported as transparent, so that it is pruned.
    store(op->opacities + first, where(total < 1e30f, sigmoid(load_row(place, OPACITY))));
    store(op->scores + first, load_row(statistics, SCORE));
    store(op->extents + first, load_row(statistics, EXTENT));
#if HOST_DECAY
    store(op->logits + first, load_row(place, OPACITY));
#endif
}
