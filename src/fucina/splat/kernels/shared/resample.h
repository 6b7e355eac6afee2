// Builds the refined set of splats, parameters and moments together.
//
// New splat i comes from old splat `parents[i]`. Two neighbours with one parent are its children:
// they lie either side of it and are shorter by as much as keeps their joint spread its spread.
#pragma once

#include "splat.h"

#define ITEM_STRIDE LANES

INLINE int item_count(const Operands *op) { return op->state->splats; }

// Leaves splats whose `side` is 0 as they are.
INLINE void split(float *place, real side) {
    const Gaussian g = load_gaussian(place);
    const mask is_child = side != 0.0f;
    real longest = uniform(1e-30f), squares[3];
    UNROLL for (int axis = 0; axis < 3; axis++) {
        squares[axis] = dot(g.axes[axis], g.axes[axis]);
        longest = greater(longest, squares[axis]);
    }
    Vec3 mean = g.mean;
    UNROLL for (int axis = 0; axis < 3; axis++) {
        const real cut = (1 - 0.70710678f) * squares[axis] * reciprocal(longest);
        mean = plus_times(mean, side * root(cut * (2.0f - cut)), g.axes[axis]);
        store_row(place, SCALES + axis,
                  load_row(place, SCALES + axis) + where(is_child, logarithm(1.0f - cut)));
    }
    store_rows(place, MEANS,
               vec3(choose(is_child, mean.x, g.mean.x), choose(is_child, mean.y, g.mean.y),
                    choose(is_child, mean.z, g.mean.z)));
}

INLINE void fade(float *place, real side, float decay) {
    const real clear = sigmoid(-load_row(place, OPACITY)) + 1e-30f; // 1 - opacity
    const real faded =
        choose(side != 0.0f, exponential(0.70710678f * logarithm(clear)), clear) + decay;
    store_row(place, OPACITY, logarithm(greater(1.0f - faded, uniform(1e-6f)) * reciprocal(faded)));
}

INLINE void run_item(const Operands *op, int first) {
    const int count = op->state->splats;
    real side = uniform(0);
    for (int i = 0; i < LANES; i++) {
        const int splat = MIN(first + i, count - 1), parent = op->parents[splat];
        const bool is_elder = splat + 1 < count && op->parents[splat + 1] == parent;
        const bool is_younger = splat > 0 && op->parents[splat - 1] == parent;
        lane(side, i) = is_younger - is_elder;
        const float *RESTRICT old = op->old_parameters + place_of(parent, PARAMETER_ROWS);
        float *RESTRICT fresh = op->parameters + place_of(first + i, PARAMETER_ROWS);
        for (int row = 0; row < PARAMETER_ROWS; row++)
            fresh[row * GROUP] = old[row * GROUP];
        old = op->old_moments + place_of(parent, MOMENT_ROWS);
        fresh = op->moments + place_of(first + i, MOMENT_ROWS);
        for (int row = 0; row < MOMENT_ROWS; row++)
            fresh[row * GROUP] = is_elder || is_younger ? 0 : old[row * GROUP];
    }
    float *place = op->parameters + place_of(first, PARAMETER_ROWS);
    split(place, side);
#if HOST_DECAY
    store_row(place, OPACITY, load(op->logits + first));
#else
    fade(place, side, *op->opacity_decay);
#endif
    for (int row = 0; row < STATISTICS_ROWS; row++)
        store_row(op->statistics + place_of(first, STATISTICS_ROWS), row, uniform(0));
}
