// Gives each splat its footprint on the screen and its depth key.
#pragma once

#include "harmonics.h"
#include "projection.h"
#include "stored.h"

#define ITEM_STRIDE LANES
#define LOG2_E 1.442695041f

INLINE int item_count(const Operands *op) { return op->state->splats; }

INLINE Vec3 colour_towards(const float *place, Vec3 direction) {
    real basis[HARMONICS];
    harmonics(direction, basis);
    Vec3 sum = vec3(uniform(0.5f), uniform(0.5f), uniform(0.5f));
    UNROLL for (int k = 0; k < HARMONICS; k++) {
        sum = plus_times(sum, basis[k], load_rows(place, SH + 3 * k));
    }
    return vec3(greater(sum.x, uniform(0)), greater(sum.y, uniform(0)), greater(sum.z, uniform(0)));
}

INLINE void run_item(const Operands *op, int first) {
    const float *place = op->parameters + place_of(first, PARAMETER_ROWS);
    const Gaussian g = load_gaussian(place);
    ask_for_next_group(op->parameters, first, PARAMETER_ROWS);
    const Projection p = project_gaussian(&g, op->step);
    Vec3 colour = {0};
    if (in_any_lane(p.visible))
        colour = colour_towards(place, sightline(&g, op->step).direction);

    const real per_variance_x = reciprocal(p.variance_x);
    const real level = LOG2_E * p.log_opacity;
    const real falloff_x = -0.5f * LOG2_E * per_variance_x;
    const real falloff_line = -0.5f * LOG2_E * reciprocal(p.variance_line);
    const real stretch = root(p.variance_line * per_variance_x);
    const real crest =
        p.half_width * p.slope * reciprocal(root(p.slope * p.slope + stretch * stretch));
    const int count = op->state->splats;
    for_each_lane(i) {
        if (first + i >= count)
            break;
        const Footprint footprint = {lane(p.x, i),
                                     lane(p.y, i),
                                     lane(p.slope, i),
                                     lane(level, i),
                                     lane(falloff_x, i),
                                     lane(falloff_line, i),
                                     {lane(colour.x, i), lane(colour.y, i), lane(colour.z, i)},
                                     lane(p.half_width, i),
                                     lane(crest, i),
                                     lane(stretch, i)};
        store_footprint(op->footprints + first + i, footprint);
        // Positive floats sort as their bits do.
        op->depth_keys[first + i] = lane(p.visible, i) ? float_bits(lane(p.depth, i)) : HIDDEN;
        op->splat_ids[first + i] = first + i;
    }
}
