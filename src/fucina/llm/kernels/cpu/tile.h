// The register tile of float32 products, shared by float weights and by attention.
#pragma once

#include "simd.h"

typedef enum { F32, F16, BF16 } Element;

enum { TILE_ROWS = 6, TILE_VECTORS = 4 };

// With AVX-512 a line is fetched only into the second-level cache, which keeps more in flight.
INLINE void fetch_ahead(const void *line) { __builtin_prefetch(line, 0, LANES == 16 ? 1 : 3); }

INLINE int element_bytes(Element element) { return element == F32 ? 4 : 2; }

INLINE vf32 load_elements(Element element, const uint8_t *source) {
    return element == F32   ? load_f32((const float *)source)
           : element == F16 ? load_f16(source)
                            : load_bf16(source);
}

// c[row][n] += sum over k < depth of a[row][k] * b[k][n]. Strides are in elements.
typedef struct {
    const float *a;
    const uint8_t *b;
    float *c;
    int64_t a_stride, b_stride, c_stride;
    Element element; // of b
    int depth;
    ptrdiff_t ahead; // Bytes from each part of b to the memory that is fetched meanwhile.
} Tile;

// Every sum starts at zero and runs in order of k, one fused multiply-add a term, so its bits do
// not depend on the tile's shape. `rows` and `vectors` (of n) must be constants.
INLINE void multiply_tile(Tile tile, int rows, int vectors) {
    const int vector_bytes = LANES * element_bytes(tile.element);
    vf32 sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int k = 0; k < tile.depth; k++) {
        const uint8_t *b = tile.b + k * tile.b_stride * element_bytes(tile.element);
        UNROLL for (int line = 0; line < vectors * vector_bytes; line += CACHE_LINE) {
            fetch_ahead(b + line + tile.ahead);
        }
        vf32 terms[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            terms[v] = load_elements(tile.element, b + v * vector_bytes);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            const vf32 factor = splat_f32(tile.a[r * tile.a_stride + k]);
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[r][v] = fma_f32(factor, terms[v], sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            float *c = tile.c + r * tile.c_stride + v * LANES;
            store_f32(c, load_f32(c) + sums[r][v]);
        }
    }
}

// Covers `width` columns, a constant multiple of LANES, with tiles of `rows` rows.
INLINE void multiply_strip(Tile tile, int rows, int width) {
    const int vectors = rows <= 2 || VECTOR_REGISTERS == 32 ? TILE_VECTORS : TILE_VECTORS / 2;
    for (int done = 0; done + vectors * LANES <= width; done += vectors * LANES) {
        multiply_tile(tile, rows, vectors);
        tile.b += vectors * LANES * element_bytes(tile.element);
        tile.c += vectors * LANES;
    }
    if (width / LANES % vectors)
        multiply_tile(tile, rows, width / LANES % vectors);
}

// Any number of rows.
INLINE void multiply_rows(Tile tile, int rows, int width) {
    while (rows > 0) {
        const int taken = rows >= TILE_ROWS ? TILE_ROWS : rows == 5 ? 3 : rows;
        switch (taken) {
        case 1:
            multiply_strip(tile, 1, width);
            break;
        case 2:
            multiply_strip(tile, 2, width);
            break;
        case 3:
            multiply_strip(tile, 3, width);
            break;
        case 4:
            multiply_strip(tile, 4, width);
            break;
        default:
            multiply_strip(tile, TILE_ROWS, width);
        }
        tile.a += taken * tile.a_stride;
        tile.c += taken * tile.c_stride;
        rows -= taken;
    }
}
