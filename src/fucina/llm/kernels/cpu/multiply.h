// One panel times up to TOKEN_BLOCK inputs.
//
// A group's integer sum is exact, and the float sums take the groups in order of column. So the
// result has the same bits on both paths here: one token straight from memory, where bandwidth is
// the limit, and many tokens from weights unpacked once into the cache, where arithmetic is.
#pragma once

#include "inputs.h"

enum {
    TILE_TOKENS = 8 / VECTORS,
    CHUNK_SLICES = 16,     // Unpacked at a time: with the sums, they stay in the first-level cache.
    FLOAT_CHUNK = 128,     // Columns summed apart: one long chain would gather more rounding error.
    PREFETCH_BYTES = 2048, // About what memory delivers to a core during one access's latency.
};

typedef float PanelSums[PANEL];

typedef struct {
    vi32 codes[QUADS][VECTORS];
    Factors factors[2][VECTORS];
} UnpackedSlice;

INLINE void prefetch_range(const uint8_t *start, int bytes) {
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(start + offset);
}

INLINE void unpack_slice(Layout layout, PackedSlice packed, UnpackedSlice *slice) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            slice->codes[quad][v] = unpack_codes(layout, packed, quad, v);
        }
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            slice->factors[group][v] = unpack_factors(layout, packed, group, v);
        }
    }
}

// Adds one group of a slice to the sums of `tokens` (a constant) consecutive inputs. The weights
// come from `unpacked`, or from `packed` where that is NULL.
INLINE void add_group(Layout layout, int layout_index, PackedSlice packed,
                      const UnpackedSlice *unpacked, int group, const InputSlice *input, int tokens,
                      PanelSums *sums) {
    const int quads = layout.group / 4;
    vi32 dots[TILE_TOKENS][VECTORS];
    UNROLL for (int q = 0; q < quads; q++) {
        const int quad = group * quads + q;
        vi32 codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            codes[v] = unpacked ? unpacked->codes[quad][v] : unpack_codes(layout, packed, quad, v);
            PIN(codes[v]);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            const InputSlice *slice = input + t * SLICES;
            const vi32 inputs = splat_word(slice->codes + 4 * quad);
            const vi32 start =
                zero_code(layout) ? splat_word(slice->starts[layout_index][group]) : (vi32){0};
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vi32 before = q == 0 ? start : dots[t][v];
                dots[t][v] = layout.bits == 8
                                 ? before + dot_signed(codes[v], inputs)
                                 : (vi32)((vu16)before + multiply_pairs(codes[v], inputs));
                PIN(dots[t][v]);
            }
        }
    }
    Factors factors[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
        factors[v] =
            unpacked ? unpacked->factors[group][v] : unpack_factors(layout, packed, group, v);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        const float scale = input[t * SLICES].scale, input_sum = input[t * SLICES].sum;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const vi32 dot = layout.bits == 8 ? dots[t][v] : add_halves((vu16)dots[t][v]);
            vf32 sum = load_f32(sums[t] + v * LANES);
            sum = fma_f32(to_f32(dot), factors[v].scale * scale, sum);
            if (layout.has_minimum)
                sum = fma_f32(factors[v].minimum, splat_f32(input_sum), sum);
            store_f32(sums[t] + v * LANES, sum);
        }
    }
}

INLINE void multiply_one(Layout layout, int layout_index, const uint8_t *panel,
                         const InputSlice *input, float *sums) {
    const int stride = block_bytes(layout) * SLICE / layout.block;
    PanelSums running = {0};
    for (int s = 0; s < SLICES; s++) {
        UNROLL for (int offset = 0; offset < stride; offset += CACHE_LINE) {
            __builtin_prefetch(panel + s * stride + PREFETCH_BYTES + offset);
        }
        const PackedSlice packed = find_slice(layout, panel, s);
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            add_group(layout, layout_index, packed, NULL, group, input + s, 1, &running);
        }
    }
    memcpy(sums, running, sizeof running);
}

INLINE void add_chunk(Layout layout, int layout_index, const UnpackedSlice *chunk, int slices,
                      const InputSlice *input, int tokens, PanelSums *sums) {
    for (int s = 0; s < slices; s++) {
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            add_group(layout, layout_index, (PackedSlice){0}, chunk + s, group, input + s, tokens,
                      sums);
        }
        __asm__ volatile("" ::: "memory"); // The sums stay in memory: the registers are all taken.
    }
}

INLINE void multiply_many(Layout layout, int layout_index, const uint8_t *panel,
                          const InputSlice *inputs, int count, PanelSums *sums) {
    enum {
        CHUNKS = CEIL_DIV(SLICES, CHUNK_SLICES),
        EVEN_SLICES = CEIL_DIV(SLICES, MAX(CHUNKS, 1))
    };
    const int stride = block_bytes(layout) * SLICE / layout.block;
    const int lines_per_tile =
        CEIL_DIV(EVEN_SLICES * stride, CEIL_DIV(count, TILE_TOKENS) * CACHE_LINE);
    UnpackedSlice chunk[CHUNK_SLICES];
    for (int first = 0; first < SLICES; first += EVEN_SLICES) {
        const int slices = MIN(EVEN_SLICES, SLICES - first);
        for (int s = 0; s < slices; s++)
            unpack_slice(layout, find_slice(layout, panel, first + s), chunk + s);
        const uint8_t *next_chunk = panel + (first + slices) * stride;
        for (int t = 0; t < count; t += TILE_TOKENS) {
            prefetch_range(next_chunk, lines_per_tile * CACHE_LINE);
            next_chunk += lines_per_tile * CACHE_LINE;
            const InputSlice *input = inputs + t * SLICES + first;
            if (t + TILE_TOKENS <= count)
                add_chunk(layout, layout_index, chunk, slices, input, TILE_TOKENS, sums + t);
            else
                for (int rest = 0; t + rest < count; rest++)
                    add_chunk(layout, layout_index, chunk, slices, input + rest * SLICES, 1,
                              sums + t + rest);
        }
    }
}

INLINE void multiply_as(Layout layout, int layout_index, const uint8_t *panel, Inputs inputs,
                        int count, PanelSums *sums) {
    if (layout.bits && count == 1) {
        multiply_one(layout, layout_index, panel, inputs.slices, sums[0]);
        return;
    }
    memset(sums, 0, count * sizeof *sums);
    if (layout.bits) {
        multiply_many(layout, layout_index, panel, inputs.slices, count, sums);
        return;
    }
    for (int first = 0; first < COLUMNS; first += FLOAT_CHUNK) {
        const Tile tile = {
            .a = inputs.values + first,
            .a_stride = COLUMNS,
            .b = panel + first * PANEL * element_bytes(layout.element),
            .b_stride = PANEL,
            .element = layout.element,
            .c = sums[0],
            .c_stride = PANEL,
            .depth = MIN(FLOAT_CHUNK, COLUMNS - first),
            .ahead =
                count == 1 ? PREFETCH_BYTES : FLOAT_CHUNK * PANEL * element_bytes(layout.element),
        };
        multiply_rows(tile, count, PANEL);
    }
}

// A matrix, with the number of its layout.
typedef struct {
    const uint8_t *weights;
    const float *bias; // or NULL
    int rows, layout_index;
} Matrix;

INLINE const uint8_t *find_panel(Matrix matrix, int64_t panel) {
#if LAYOUTS > 2
    if (matrix.layout_index == 2)
        return matrix.weights + panel * panel_bytes(LAYOUT_2);
#endif
#if LAYOUTS > 1
    if (matrix.layout_index == 1)
        return matrix.weights + panel * panel_bytes(LAYOUT_1);
#endif
    return matrix.weights + panel * panel_bytes(LAYOUT_0);
}

static __attribute__((noinline)) void multiply(int layout_index, const uint8_t *panel,
                                               Inputs inputs, int count, PanelSums *sums) {
    if (layout_index == 0)
        multiply_as(LAYOUT_0, 0, panel, inputs, count, sums);
#if LAYOUTS > 1
    if (layout_index == 1)
        multiply_as(LAYOUT_1, 1, panel, inputs, count, sums);
#endif
#if LAYOUTS > 2
    if (layout_index == 2)
        multiply_as(LAYOUT_2, 2, panel, inputs, count, sums);
#endif
}

// sums[t] = the rows of `panel` (of matrix `expert`) times input t, plus their bias.
INLINE void apply_panel(Matrix matrix, int expert, int panel, Inputs inputs, int count,
                        PanelSums *sums) {
    const int64_t index = (int64_t)expert * CEIL_DIV(matrix.rows, PANEL) + panel;
    multiply(matrix.layout_index, find_panel(matrix, index), inputs, count, sums);
    if (!matrix.bias)
        return;
    PanelSums bias = {0};
    memcpy(bias, matrix.bias + panel * PANEL,
           MIN(PANEL, matrix.rows - panel * PANEL) * sizeof *bias);
    for (int t = 0; t < count; t++)
        for (int i = 0; i < PANEL; i += LANES)
            store_f32(sums[t] + i, load_f32(sums[t] + i) + load_f32(bias + i));
}
