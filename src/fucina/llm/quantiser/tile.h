// The register tile that the quantiser's products share.
#pragma once

#include "simd.h"

enum {
    STRIP = 32,
    TILE_ROWS = LANES == 16 ? 8 : 4,
    TILE_VECTORS = VECTOR_REGISTERS / 2 / TILE_ROWS
};

// `out[i][j] += sign * sum over k < depth of left[i][k] * right[k][j]`, for j < STRIP.
typedef struct {
    const float *left;
    int64_t left_row, left_step; // The strides of i and of k.
    const float *right;          // [depth][STRIP]
    float *out;
    int64_t out_row;
    int64_t depth;
    float sign;
} Update;

// `rows` is a multiple of TILE_ROWS. Each sum runs in order of k, whoever computes it.
INLINE void update_strip(Update update, int rows) {
    for (int i = 0; i < rows; i += TILE_ROWS) {
        for (int j = 0; j < STRIP; j += TILE_VECTORS * LANES) {
            const float *left = update.left + i * update.left_row, *right = update.right + j;
            vf32 sums[TILE_ROWS][TILE_VECTORS] = {0};
            for (int64_t k = 0; k < update.depth; k++, left += update.left_step, right += STRIP) {
                UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                    const vf32 factor = splat_f32(left[r * update.left_row]);
                    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                        sums[r][v] = fma_f32(factor, load_f32(right + v * LANES), sums[r][v]);
                    }
                }
            }
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    float *out = update.out + (i + r) * update.out_row + j + v * LANES;
                    store_f32(out, load_f32(out) + update.sign * sums[r][v]);
                }
            }
        }
    }
}

// `matrix += sign * XᵀX` for one row of STRIP × STRIP squares, from the diagonal on.
// `strips` holds X as [size / STRIP][depth][STRIP].
INLINE void update_squares(float *matrix, int64_t size, int64_t row, const float *strips,
                           int64_t depth, float sign) {
    for (int64_t column = row; column < size; column += STRIP) {
        const Update update = {
            .left = strips + row * depth,
            .left_row = 1,
            .left_step = STRIP,
            .right = strips + column * depth,
            .out = matrix + row * size + column,
            .out_row = size,
            .depth = depth,
            .sign = sign,
        };
        update_strip(update, STRIP);
    }
}

// Long and short rows of a triangle in turn, so that each thread's share is as much work.
INLINE int64_t balanced(int64_t task, int64_t count) {
    return task % 2 ? count - 1 - task / 2 : task / 2;
}
