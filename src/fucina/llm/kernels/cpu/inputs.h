// A product's input: normalised, then kept as floats, or rounded to eight bits for quantised
// weights. A row is prepared alone and always in the same way, whatever step it is part of.
//
// The kernel's weights have LAYOUTS different layouts, LAYOUT_0 to at most LAYOUT_2.
#pragma once

#include "panel.h"

enum { NO_NORM, RMS_NORM, LAYER_NORM };
enum { SLICES = COLUMNS / SLICE };

// What a group of inputs adds to its products with one layout's weights.
typedef union {
    // Where its sum starts: -zero_code times the inputs' codes. Two 16-bit sums each have their own
    // start; they may wrap on their way, but end within range.
    int32_t start;
    int16_t pair_starts[2];
    float sum; // of the rounded values, for a minimum that has less than a slice
} GroupTerm;

typedef struct {
    int8_t codes[1 + ON_GRID][SLICE]; // In the order of the columns, and then in that of a grid.
    float scale;
    float sum; // of the rounded values
    GroupTerm terms[LAYOUTS][2];
} InputSlice;

// An odd number of slices keeps the rows of a tile out of each other's sets in the cache.
enum { ROW_SLICES = SLICES | 1 };
_Static_assert(ROW_SLICES * sizeof(InputSlice) == INPUT_BYTES, "the host sizes the workspace");

typedef struct {
    const float *values;      // [rows][COLUMNS], for float weights
    const InputSlice *slices; // [rows][ROW_SLICES], for quantised weights
} Inputs;

// The sum of (x - centre) or of its square.
INLINE float sum_row(const float *x, float centre, bool squared) {
    enum { CHAINS = 4, STRIDE = CHAINS * LANES };
    vf32 sums[CHAINS] = {0};
    for (int i = 0; i + STRIDE <= COLUMNS; i += STRIDE) {
        UNROLL for (int chain = 0; chain < CHAINS; chain++) {
            const vf32 term = load_f32(x + i + chain * LANES) - centre;
            sums[chain] = squared ? fma_f32(term, term, sums[chain]) : sums[chain] + term;
        }
    }
    float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (int i = COLUMNS / STRIDE * STRIDE; i < COLUMNS; i++)
        sum += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    return sum;
}

// `sums` are those of the codes, by [half of the slice][pair of a quad].
INLINE void set_terms(GroupTerm terms[2], Layout layout, const int sums[2][2], float scale) {
    for (int group = 0; layout.bits && group < SLICE / layout.group; group++) {
        const int first = sums[group][0] + (layout.group == SLICE ? sums[1][0] : 0);
        const int second = sums[group][1] + (layout.group == SLICE ? sums[1][1] : 0);
        if (layout.has_minimum && layout.group < SLICE) {
            terms[group].sum = scale * (float)(first + second);
        } else if (QUAD_PRODUCTS) {
            terms[group].start = -zero_code(layout) * (first + second);
        } else {
            terms[group].pair_starts[0] = (int16_t)(-zero_code(layout) * first);
            terms[group].pair_starts[1] = (int16_t)(-zero_code(layout) * second);
        }
    }
}

INLINE void round_slice(InputSlice *slice, const vf32 values[SLICE / LANES]) {
    vf32 largest = {0}, poison = {0};
    UNROLL for (int v = 0; v < SLICE / LANES; v++) {
        largest = max_f32(largest, abs_f32(values[v]));
        poison = fma_f32(values[v], splat_f32(0), poison);
    }
    // Rounding would hide a NaN or an infinity, so the scale carries it on.
    const float peak = max_lanes(largest);
    slice->scale = peak * (1.0f / 127) + sum_lanes(poison);
    const float inverse = peak > 1e-30f ? 127 / peak : 0;

    vi32 codes[SLICE / LANES], halves[2] = {0};
    UNROLL for (int v = 0; v < SLICE / LANES; v++) {
        codes[v] = round_to_i32(values[v] * inverse);
        halves[v * LANES / 16] += codes[v];
    }
    store_bytes(slice->codes[0], codes);
    UNROLL for (int i = 0; i < SLICE * ON_GRID; i++) {
        slice->codes[ON_GRID][i] =
            slice->codes[0][column_of((Layout){.on_grid = true}, i / 4, i % 4)];
    }

    int sums[2][2] = {0};
#if QUAD_PRODUCTS // They need no sums by pair.
    sums[0][0] = add_lanes(halves[0]);
    sums[1][0] = add_lanes(halves[1]);
#else
    for_each_lane(i) {
        sums[0][i / 2 % 2] += halves[0][i];
        sums[1][i / 2 % 2] += halves[1][i];
    }
#endif
    slice->sum = slice->scale * (float)(sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    set_terms(slice->terms[0], LAYOUT_0, sums, slice->scale);
#if LAYOUTS > 1
    set_terms(slice->terms[1], LAYOUT_1, sums, slice->scale);
#endif
#if LAYOUTS > 2
    set_terms(slice->terms[2], LAYOUT_2, sums, slice->scale);
#endif
}

// Prepares row `row` of the workspaces `op->values` and `op->slices` from `x`.
static void prepare_input(const Operands *op, int64_t row, const float *x) {
    const float mean = NORM == LAYER_NORM ? sum_row(x, 0, false) / COLUMNS : 0;
    const float factor = NORM ? 1 / sqrtf(sum_row(x, mean, true) / COLUMNS + EPSILON) : 1;
    for (int first = 0; first + SLICE <= COLUMNS; first += SLICE) {
        vf32 values[SLICE / LANES];
        UNROLL for (int v = 0; v < SLICE / LANES; v++) {
            const int i = first + v * LANES;
            values[v] = load_f32(x + i);
            if (NORM)
                values[v] = (values[v] - mean) * factor * load_f32(op->norm_weight + i);
            if (NORM == LAYER_NORM)
                values[v] += load_f32(op->norm_bias + i);
            if (FLOAT_INPUT)
                store_f32(op->values + row * COLUMNS + i, values[v]);
        }
        if (ROUNDED_INPUT)
            round_slice((InputSlice *)op->slices + row * ROW_SLICES + first / SLICE, values);
    }
    for (int i = SLICES * SLICE; i < COLUMNS; i++) { // Only float weights have such columns.
        const float value = NORM ? (x[i] - mean) * factor * op->norm_weight[i] : x[i];
        op->values[row * COLUMNS + i] = NORM == LAYER_NORM ? value + op->norm_bias[i] : value;
    }
}

INLINE Inputs inputs_from(const Operands *op, int64_t row) {
    return (Inputs){FLOAT_INPUT ? op->values + row * COLUMNS : NULL,
                    ROUNDED_INPUT ? (const InputSlice *)op->slices + row * ROW_SLICES : NULL};
}
