// Which pixels and tiles a footprint reaches: exactly those of its ellipse, not of a box around it.
//
// Two kernels must count the same tiles, so no product here feeds a sum except through `mul_add`:
// that leaves a compiler no rounding to choose.
#pragma once

#include "stored.h"

typedef struct {
    real x, y, slope, half_width, crest, stretch;
} Ellipse;

typedef struct {
    whole first, end;
} Span;

INLINE Ellipse ellipse_of(const Footprint *f) {
    const Ellipse ellipse = {uniform(f->x),          uniform(f->y),     uniform(f->slope),
                             uniform(f->half_width), uniform(f->crest), uniform(f->stretch)};
    return ellipse;
}

INLINE real within(real v, real low, real high) { return lesser(greater(v, low), high); }

// The pixels, of `count`, whose centres lie in (low, high].
INLINE Span pixels_between(real low, real high, int count) {
    const Span span = {truncated(within(low + 0.5f, uniform(0), uniform(count))),
                       truncated(within(high + 0.5f, uniform(0), uniform(count)))};
    return span;
}

INLINE Span tiles_of(Span pixels, int tile_size) {
    Span tiles = {pixels.first / tile_size, CEIL_DIV(pixels.end, tile_size)};
    tiles.end = tiles.first + whole_where(pixels.first < pixels.end, tiles.end - tiles.first);
    return tiles;
}

// The ellipse's lower edge (side 1) or upper edge (side -1), `dx` from its centre.
INLINE real edge_at(const Ellipse *e, real dx, float side) {
    const real squared = greater((e->half_width - dx) * (e->half_width + dx), uniform(0));
    return mul_add(side * e->stretch, root(squared), mul_add(e->slope, dx, e->y));
}

// The rows of pixels reached within `columns` columns from `left` on.
INLINE Span rows_reached(const Ellipse *e, whole left, int columns, int height) {
    const real low = (to_real(left) + 0.5f) - e->x, high = low + (float)(columns - 1);
    return pixels_between(edge_at(e, within(-e->crest, low, high), -1),
                          edge_at(e, within(e->crest, low, high), 1), height);
}

INLINE Span tile_columns(const Ellipse *e, int width) {
    return tiles_of(pixels_between(e->x - e->half_width, e->x + e->half_width, width), TILE_WIDTH);
}

INLINE Span tile_rows(const Ellipse *e, whole column, int height) {
    return tiles_of(rows_reached(e, column * TILE_WIDTH, TILE_WIDTH, height), TILE_HEIGHT);
}

// Each lane takes a column of tiles.
INLINE int tiles_reached(const Footprint *f, int width, int height) {
    const Ellipse ellipse = ellipse_of(f);
    const Span columns = tile_columns(&ellipse, width);
    int count = 0;
    for (int first = lane(columns.first, 0); first < lane(columns.end, 0); first += LANES) {
        const Span rows = tile_rows(&ellipse, count_from(first), height);
        count += add_up(whole_where(count_from(first) < columns.end, rows.end - rows.first));
    }
    return count;
}
