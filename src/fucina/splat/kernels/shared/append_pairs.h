// Lists a splat's pairs at places that an atomic counter hands out, so in no fixed order.
// The counter runs on past the last place, and so tells how many are needed.
#pragma once

#include "footprint.h"

INLINE bool shows(const Operands *op, int splat) {
    return splat < op->state->splats && op->depth_keys[splat] != HIDDEN;
}

INLINE int pairs_of(const Operands *op, int splat) {
    if (!shows(op, splat))
        return 0;
    const Footprint f = load_footprint(op->footprints + splat);
    return tiles_reached(&f, op->step->width, op->step->height);
}

// With CLAIMS_EACH_PAIR, `place` is not used.
INLINE void append_splat(const Operands *op, int splat, uint64_t place) {
    if (!shows(op, splat))
        return;
    const int width = op->step->width, height = op->step->height;
    const Footprint f = load_footprint(op->footprints + splat);
    const Ellipse ellipse = ellipse_of(&f);
    const Span columns = tile_columns(&ellipse, width);
    for (int first = lane(columns.first, 0); first < lane(columns.end, 0); first += LANES) {
        const Span rows = tile_rows(&ellipse, count_from(first), height);
        for (int i = 0; i < MIN(LANES, lane(columns.end, 0) - first); i++) {
            for (int row = lane(rows.first, i); row < lane(rows.end, i); row++) {
                const uint64_t pair = CLAIMS_EACH_PAIR ? claim(op->claimed, 1) : place++;
                if (pair < (uint64_t)op->pairs) {
                    op->pair_splats[pair] = splat;
                    op->pair_tiles[pair] = row * CEIL_DIV(width, TILE_WIDTH) + first + i;
                }
            }
        }
    }
}
