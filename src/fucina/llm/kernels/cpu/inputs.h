// A product's input: normalised, then kept as floats, or rounded to eight bits for quantised
// weights. A row is prepared alone and always in the same way, whatever step it is part of.
//
// The kernel's weights have LAYOUTS different layouts, LAYOUT_0 to at most LAYOUT_2.
#pragma once

#include "panel.h"

enum { NO_NORM, RMS_NORM, LAYER_NORM };
enum { SLICES = COLUMNS / SLICE };

typedef struct {
    int8_t codes[SLICE];
    float scale;
    float sum; // of the rounded values
    // Where a group's two 16-bit sums start, for each layout: -zero_code times the codes that each
    // will meet. The sums may wrap on their way, but end within range.
    int16_t starts[LAYOUTS][2][2];
} InputSlice;
_Static_assert(SLICES * sizeof(InputSlice) == INPUT_BYTES, "the host sizes the workspace");

typedef struct {
    const float *values;      // [rows][COLUMNS], for float weights
    const InputSlice *slices; // [rows][SLICES], for quantised weights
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

INLINE void set_starts(int16_t starts[2][2], Layout layout, const int sums[2][2]) {
    for (int pair = 0; pair < 2 && layout.bits; pair++) {
        const int first = sums[0][pair] + (layout.group == SLICE ? sums[1][pair] : 0);
        starts[0][pair] = (int16_t)(-zero_code(layout) * first);
        starts[1][pair] = (int16_t)(-zero_code(layout) * sums[1][pair]);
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
    store_bytes(slice->codes, codes);

    int sums[2][2] = {0}; // [half of the slice][pair of a quad]
    for_each_lane(i) {
        sums[0][i / 2 % 2] += halves[0][i];
        sums[1][i / 2 % 2] += halves[1][i];
    }
    slice->sum = slice->scale * (float)(sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    set_starts(slice->starts[0], LAYOUT_0, sums);
#if LAYOUTS > 1
    set_starts(slice->starts[1], LAYOUT_1, sums);
#endif
#if LAYOUTS > 2
    set_starts(slice->starts[2], LAYOUT_2, sums);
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
            round_slice((InputSlice *)op->slices + row * SLICES + first / SLICE, values);
    }
    for (int i = SLICES * SLICE; i < COLUMNS; i++) { // Only float weights have such columns.
        const float value = NORM ? (x[i] - mean) * factor * op->norm_weight[i] : x[i];
        op->values[row * COLUMNS + i] = NORM == LAYER_NORM ? value + op->norm_bias[i] : value;
    }
}

INLINE Inputs inputs_from(const Operands *op, int64_t row) {
    return (Inputs){FLOAT_INPUT ? op->values + row * COLUMNS : NULL,
                    ROUNDED_INPUT ? (const InputSlice *)op->slices + row * SLICES : NULL};
}
