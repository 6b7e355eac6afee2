// One panel times up to TOKEN_BLOCK inputs.
//
// A group's integer sum is exact, and the float sums take the groups in order of column. So the
// result has the same bits on both paths here: weights unpacked in registers, straight from memory,
// and, for many tokens where registers are few or narrow, weights unpacked once into the cache.
#pragma once

#include "unpacked.h"

enum {
    CHUNK_SLICES = 16, // Unpacked at a time: with the sums, they stay in the first-level cache.
    FLOAT_CHUNK = 128, // Columns summed apart: one long chain would gather more rounding error.
    // What memory delivers to a core during one access's latency, at its longest.
    PREFETCH_BYTES = LANES == 16 ? 6144 : 2048,
};

typedef float PanelSums[PANEL];

INLINE void prefetch_range(const uint8_t *start, int bytes) {
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        fetch_ahead(start + offset);
}

#if QUAD_PRODUCTS

INLINE vi32 add_quad(Layout layout, vi32 dots, vi32 codes, const int8_t *inputs, int quad) {
    (void)layout;
    return add_products(dots, codes, inputs, quad);
}

INLINE vi32 group_total(Layout layout, vi32 dots) {
    (void)layout;
    return dots;
}

#else

INLINE vi32 add_quad(Layout layout, vi32 dots, vi32 codes, const int8_t *inputs, int quad) {
    const vi32 factors = splat_word(inputs + 4 * quad);
    dots = is_wide(layout) ? dots + dot_signed(codes, factors)
                           : (vi32)((vu16)dots + multiply_pairs(codes, factors));
    PIN(dots);
    return dots;
}

INLINE vi32 group_total(Layout layout, vi32 dots) {
    return is_wide(layout) ? dots : add_halves((vu16)dots);
}

#endif

// Adds one group of a slice to the sums of `tokens` (a constant) consecutive inputs. The weights
// come from `packed`, or from `unpacked` where that is NULL.
INLINE void add_group(Layout layout, int layout_index, const PackedSlice *packed,
                      const UnpackedSlice *unpacked, int group, const InputSlice *input, int tokens,
                      vf32 (*sums)[VECTORS]) {
    int quads = layout.group / 4;
    vi32 dots[TILE_TOKENS][VECTORS];
#if SIMD_NEON
    if (!packed) {
        multiply_unpacked(layout, unpacked, group, input, tokens, dots);
        quads = 0; // None is left for the loop below.
    }
#endif
    UNROLL for (int q = 0; q < quads; q++) {
        const int quad = group * quads + q;
        vi32 codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            codes[v] = packed ? unpack_codes(layout, packed, quad, v) : unpacked->codes[quad][v];
            PIN(codes[v]);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            const InputSlice *slice = input + t * ROW_SLICES;
            const int8_t *inputs = slice->codes[layout.on_grid];
            const vi32 start =
                zero_code(layout) ? splat_word(&slice->terms[layout_index][group]) : (vi32){0};
            UNROLL for (int v = 0; v < VECTORS; v++) {
                dots[t][v] = add_quad(layout, q == 0 ? start : dots[t][v], codes[v], inputs, quad);
            }
        }
    }
    Factors factors[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
        factors[v] =
            packed ? unpack_factors(layout, packed, group, v) : unpacked->factors[group][v];
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        const InputSlice *slice = input + t * ROW_SLICES;
        const float scale = slice->scale;
        const float input_sum =
            layout.group == SLICE ? slice->sum : slice->terms[layout_index][group].sum;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const vf32 dot = to_f32(group_total(layout, dots[t][v]));
            sums[t][v] = fma_f32(dot, factors[v].scale * scale, sums[t][v]);
            if (layout.has_minimum)
                sums[t][v] = fma_f32(factors[v].minimum, splat_f32(input_sum), sums[t][v]);
        }
    }
}

// Memory to fetch meanwhile: it starts at `start`, and moves on by `step` bytes with each slice.
typedef struct {
    const uint8_t *start;
    int step;
} Ahead;

INLINE int slice_stride(Layout layout) { return block_bytes(layout) * SLICE / layout.block; }

// Unpacks in registers, for `tokens` (a constant) inputs.
INLINE void multiply_direct(Layout layout, int layout_index, const uint8_t *panel,
                            const InputSlice *input, int tokens, Ahead ahead, PanelSums *sums) {
    vf32 running[TILE_TOKENS][VECTORS];
    UNROLL for (int i = 0; i < tokens * VECTORS; i++) {
        running[i / VECTORS][i % VECTORS] = splat_f32(0);
    }
    for (int s = 0; s < SLICES; s++) {
        UNROLL for (int offset = 0; offset < slice_stride(layout); offset += CACHE_LINE) {
            if (offset < ahead.step)
                fetch_ahead(ahead.start + s * ahead.step + offset);
        }
        PackedSlice packed;
        find_slice(layout, panel, s, &packed);
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            add_group(layout, layout_index, &packed, NULL, group, input + s, tokens, running);
        }
    }
    UNROLL for (int i = 0; i < tokens * VECTORS; i++) {
        store_f32(sums[i / VECTORS] + i % VECTORS * LANES, running[i / VECTORS][i % VECTORS]);
    }
}

#if SIMD_AVX512

INLINE void multiply_quantised(Layout layout, int layout_index, const uint8_t *panel,
                               const InputSlice *inputs, int count, PanelSums *sums) {
    // One tile reads from memory. Several share out the fetching of the next panel.
    const int tiles = count / TILE_TOKENS + __builtin_popcount(count % TILE_TOKENS);
    Ahead ahead = {panel + (tiles == 1 ? PREFETCH_BYTES : panel_bytes(layout)),
                   CEIL_DIV(slice_stride(layout), tiles)};
    int t = 0;
    UNROLL for (int halvings = 0; halvings < 4; halvings++) {
        const int tokens = TILE_TOKENS >> halvings;
        for (; t + tokens <= count; t += tokens, ahead.start += SLICES * ahead.step)
            multiply_direct(layout, layout_index, panel, inputs + t * ROW_SLICES, tokens, ahead,
                            sums + t);
    }
}

#else

INLINE void add_chunk(Layout layout, int layout_index, const UnpackedSlice *chunk, int slices,
                      const InputSlice *input, int tokens, PanelSums *sums) {
    for (int s = 0; s < slices; s++) {
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            add_group(layout, layout_index, NULL, chunk + s, group, input + s, tokens,
                      (vf32(*)[VECTORS])sums);
        }
        __asm__ volatile("" ::: "memory"); // The sums stay in memory: the registers are all taken.
    }
}

INLINE void multiply_quantised(Layout layout, int layout_index, const uint8_t *panel,
                               const InputSlice *inputs, int count, PanelSums *sums) {
    enum {
        CHUNKS = CEIL_DIV(SLICES, CHUNK_SLICES),
        EVEN_SLICES = CEIL_DIV(SLICES, MAX(CHUNKS, 1))
    };
    const int stride = slice_stride(layout);
    if (count == 1) {
        const Ahead ahead = {panel + PREFETCH_BYTES, stride};
        multiply_direct(layout, layout_index, panel, inputs, 1, ahead, sums);
        return;
    }
    const int lines_per_tile =
        CEIL_DIV(EVEN_SLICES * stride, CEIL_DIV(count, TILE_TOKENS) * CACHE_LINE);
    UnpackedSlice chunk[CHUNK_SLICES];
    memset(sums, 0, count * sizeof *sums);
    for (int first = 0; first < SLICES; first += EVEN_SLICES) {
        const int slices = MIN(EVEN_SLICES, SLICES - first);
        for (int s = 0; s < slices; s++)
            unpack_slice(layout, panel, first + s, chunk + s);
        const uint8_t *next_chunk = panel + (first + slices) * stride;
        for (int t = 0; t < count; t += TILE_TOKENS) {
            prefetch_range(next_chunk, lines_per_tile * CACHE_LINE);
            next_chunk += lines_per_tile * CACHE_LINE;
            const InputSlice *input = inputs + t * ROW_SLICES + first;
            if (t + TILE_TOKENS <= count)
                add_chunk(layout, layout_index, chunk, slices, input, TILE_TOKENS, sums + t);
#if SIMD_I8MM // Two tokens take as many multiplications as one.
            else if (t + 2 == count)
                add_chunk(layout, layout_index, chunk, slices, input, 2, sums + t);
            else if (t + 3 == count)
                add_chunk(layout, layout_index, chunk, slices, input, 3, sums + t);
#endif
            else
                for (int rest = 0; t + rest < count; rest++)
                    add_chunk(layout, layout_index, chunk, slices, input + rest * ROW_SLICES, 1,
                              sums + t + rest);
        }
    }
}

#endif

INLINE void multiply_as(Layout layout, int layout_index, const uint8_t *panel, Inputs inputs,
                        int count, PanelSums *sums) {
    if (layout.bits) {
        multiply_quantised(layout, layout_index, panel, inputs.slices, count, sums);
        return;
    }
    memset(sums, 0, count * sizeof *sums);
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
            .ahead = count == 1
                         ? PREFETCH_BYTES
                         : MAX(PREFETCH_BYTES, FLOAT_CHUNK * PANEL * element_bytes(layout.element)),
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
