// Adam on stored gradients: the form of the step in which it is not fused.
#pragma once

#include "adam.h"

#define ITEM_STRIDE LANES

INLINE int item_count(const Operands *op) { return op->state->overflow ? 0 : op->state->splats; }

INLINE void run_item(const Operands *op, int first) {
    float *parameters = op->parameters + place_of(first, PARAMETER_ROWS);
    float *moments = op->moments + place_of(first, MOMENT_ROWS);
    const float *stored = op->gradients + place_of(first, PARAMETER_ROWS);
    real gradients[PARAMETER_ROWS], sum_of_squares = uniform(0);
    for (int row = 0; row < PARAMETER_ROWS; row++)
        gradients[row] = load_row(stored, row);
    for (int row = SH; row < PARAMETER_ROWS; row++)
        sum_of_squares += gradients[row] * gradients[row];

    adam_shape(parameters, moments, op->step, gradients);
    const real gain = adam_sh_gain(moments, op->step, sum_of_squares);
    UNROLL for (int row = SH; row < PARAMETER_ROWS; row += SH_BATCH) {
        real values[SH_BATCH];
        UNROLL for (int i = 0; i < SH_BATCH; i++) { values[i] = load_row(parameters, row + i); }
        adam_sh(parameters, moments, op->step, row, gain, values, gradients + row);
    }
}
