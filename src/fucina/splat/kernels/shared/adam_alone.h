// Adam on the stored gradients of one tensor: the rows from `first_row` to `end_row`.
#pragma once

#include "adam.h"

#define ITEM_STRIDE LANES

INLINE int item_count(const Operands *op) { return op->state->overflow ? 0 : op->state->splats; }

INLINE void update_row(float *parameters, float *moments, const Step *step, int row,
                       real gradient) {
    const real value = load_row(parameters, row);
    real first = load_row(moments, row), second = load_row(moments, SECOND_MOMENTS + row);
    const real gain = shape_rate(step, row) * adam_gain(step, &second, gradient * gradient);
    store_row(parameters, row, adam_move(value, &first, gradient, gain));
    store_row(moments, row, first);
    store_row(moments, SECOND_MOMENTS + row, second);
}

INLINE void update_harmonics(float *parameters, float *moments, const Step *step,
                             const float *stored) {
    real gradients[3 * HARMONICS], sum_of_squares = uniform(0);
    UNROLL for (int i = 0; i < 3 * HARMONICS; i++) {
        gradients[i] = load_row(stored, SH + i);
        sum_of_squares += gradients[i] * gradients[i];
    }
    const real gain = adam_sh_gain(moments, step, sum_of_squares);
    UNROLL for (int row = SH; row < PARAMETER_ROWS; row += SH_BATCH) {
        real values[SH_BATCH];
        UNROLL for (int i = 0; i < SH_BATCH; i++) { values[i] = load_row(parameters, row + i); }
        adam_sh(parameters, moments, step, row, gain, values, gradients + row - SH);
    }
}

INLINE void run_item(const Operands *op, int first) {
    const Step step = *op->step;
    float *parameters = op->parameters + place_of(first, PARAMETER_ROWS);
    float *moments = op->moments + place_of(first, MOMENT_ROWS);
    const float *stored = op->gradients + place_of(first, PARAMETER_ROWS);
    for (int row = op->first_row; row < MIN(op->end_row, SH); row++)
        update_row(parameters, moments, &step, row, load_row(stored, row));
    if (op->end_row > SH)
        update_harmonics(parameters, moments, &step, stored);
}
