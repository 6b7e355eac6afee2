// Which pixels and tiles a footprint reaches: exactly those of its ellipse, not of a box around it.
//
// Two kernels must count the same tiles, so no product here feeds a sum except through `fused`:
// that leaves a compiler no rounding to choose.
#pragma once

#if defined(FP_FAST_FMAF) || ON_GPU
#define fused fmaf
#else
#define fused(a, b, c) ((a) * (b) + (c))
#endif

typedef struct {
    int first, end;
} Span;

INLINE float within(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

// The pixels, of `count`, whose centres lie in (low, high].
INLINE Span pixels_between(float low, float high, int count) {
    const Span span = {(int)within(low + 0.5f, 0, count), (int)within(high + 0.5f, 0, count)};
    return span;
}

INLINE Span tiles_of(Span pixels, int tile_size) {
    const int first = (unsigned)pixels.first / tile_size;
    const int end = CEIL_DIV((unsigned)pixels.end, tile_size);
    const Span span = {first, pixels.first < pixels.end ? end : first};
    return span;
}

// The ellipse's lower edge (side 1) or upper edge (side -1), `dx` from its centre.
INLINE float edge_at(const Footprint *f, float dx, float side) {
    const float squared = (f->half_width - dx) * (f->half_width + dx);
    return fused(side * f->stretch, scalar_root(squared > 0 ? squared : 0),
                 fused(f->slope, dx, f->y));
}

// The rows of pixels reached within `columns` columns from `left` on.
INLINE Span rows_reached(const Footprint *f, int left, int columns, int height) {
    const float low = (left + 0.5f) - f->x, high = low + (columns - 1);
    return pixels_between(edge_at(f, within(-f->crest, low, high), -1),
                          edge_at(f, within(f->crest, low, high), 1), height);
}

INLINE Span tile_columns(const Footprint *f, int width) {
    return tiles_of(pixels_between(f->x - f->half_width, f->x + f->half_width, width), TILE_WIDTH);
}

INLINE Span tile_rows(const Footprint *f, int column, int height) {
    return tiles_of(rows_reached(f, column * TILE_WIDTH, TILE_WIDTH, height), TILE_HEIGHT);
}

INLINE int tiles_reached(const Footprint *f, int width, int height) {
    const Span columns = tile_columns(f, width);
    int count = 0;
    for (int column = columns.first; column < columns.end; column++) {
        const Span rows = tile_rows(f, column, height);
        count += rows.end - rows.first;
    }
    return count;
}
