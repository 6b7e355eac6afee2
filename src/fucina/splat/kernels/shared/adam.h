// Adam, applied to a few rows at a time, so that no gradient needs to be stored.
//
// A splat's moments are its PARAMETER_ROWS first moments, a second moment for each row before SH,
// and one second moment for all of its SH.
#pragma once

#include "splat.h"

// Updates a second moment, and returns what turns a first moment into a step at a rate of 1.
INLINE real adam_gain(const Step *step, real *second, real squared_gradient) {
    *second = mul_add(uniform(0.999f), *second, 0.001f * squared_gradient);
    return step->unbias_first * reciprocal(root(*second * step->unbias_second) + 1e-15f);
}

// Updates a first moment, and returns the parameter's new value.
INLINE real adam_move(real value, real *first, real gradient, real gain) {
    *first = mul_add(uniform(0.9f), *first, 0.1f * gradient);
    return mul_add(-gain, *first, value);
}

INLINE float shape_rate(const Step *step, int row) {
    return row < SCALES    ? step->mean_rate
           : row < QUATS   ? step->scale_rate
           : row < OPACITY ? step->quat_rate
                           : step->opacity_rate;
}

// Updates the rows before SH. Here and below all loads come first, to be in flight together.
INLINE void adam_shape(float *parameters, float *moments, const Step *step,
                       const real gradients[SH]) {
    real values[SH], firsts[SH], seconds[SH];
    UNROLL for (int row = 0; row < SH; row++) {
        values[row] = load_row(parameters, row);
        firsts[row] = load_row(moments, row);
        seconds[row] = load_row(moments, SECOND_MOMENTS + row);
    }
    UNROLL for (int row = 0; row < SH; row++) {
        const float rate = shape_rate(step, row);
        const real gain = rate * adam_gain(step, seconds + row, gradients[row] * gradients[row]);
        store_row(parameters, row, adam_move(values[row], firsts + row, gradients[row], gain));
        store_row(moments, row, firsts[row]);
        store_row(moments, SECOND_MOMENTS + row, seconds[row]);
    }
}

// Returns the gain of all SH rows, given the sum of their squared gradients.
INLINE real adam_sh_gain(float *moments, const Step *step, real sum_of_squares) {
    real second = load_row(moments, SECOND_MOMENTS + SH);
    const real gain = adam_gain(step, &second, sum_of_squares * (1.0f / (3 * HARMONICS)));
    store_row(moments, SECOND_MOMENTS + SH, second);
    return gain;
}

enum { SH_BATCH = 12 }; // Rows: four harmonics of three colours.

// Updates SH_BATCH rows from `first_row` on, whose old `values` the caller has loaded.
INLINE void adam_sh(float *parameters, float *moments, const Step *step, int first_row, real gain,
                    const real values[SH_BATCH], const real gradients[SH_BATCH]) {
    real firsts[SH_BATCH];
    UNROLL for (int i = 0; i < SH_BATCH; i++) { firsts[i] = load_row(moments, first_row + i); }
    UNROLL for (int i = 0; i < SH_BATCH; i++) {
        const int row = first_row + i;
        const float rate = row < SH + 3 ? step->colour_rate : step->harmonics_rate;
        store_row(parameters, row, adam_move(values[i], firsts + i, gradients[i], rate * gain));
        store_row(moments, row, firsts[i]);
    }
}
