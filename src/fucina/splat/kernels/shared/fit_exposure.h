// Moves the gains of the step's photograph by RMSProp: its visits are too rare for momentum.
// An item is a colour.
#pragma once

#define ITEM_STRIDE 1

INLINE int item_count(const Operands *op) { return op->state->overflow ? 0 : 3; }

INLINE void run_item(const Operands *op, int c) {
    const Visit visit = op->visits[MIN(op->state->steps, op->planned - 1)];
    float gradient = 0;
    for (int y = 0; y < op->step->height; y++)
        gradient += op->row_sums[3 * y + c];
    Exposure *exposure = op->exposures + visit.view;
    const float mean_square = 0.9f * exposure->mean_squares[c] + 0.1f * gradient * gradient;
    exposure->mean_squares[c] = mean_square;
    exposure->log_gains[c] -= visit.rate * gradient / (sqrtf(mean_square * visit.unbias) + 1e-15f);
}
