// A norm, one or two matrices, an activation and a residual, in two phases: the threads share out
// the inputs to prepare, and then the pairs of a token block and a panel. With EXPERTS, `route.c`
// has chosen the token blocks, and each names its own matrix.
#include "multiply.h"

enum { NO_ACTIVATION, SILU, GELU_TANH };
enum { PANELS = CEIL_DIV(ROWS, PANEL) };

// Both activations are x times a sigmoid.
INLINE vf32 activate(vf32 x) {
    const vf32 argument = ACTIVATION == SILU ? x : x * (1.5957691216f + 0.0713548163f * x * x);
    return x / (1.0f + exp_f32(-argument));
}

INLINE void finish_row(float *out, int width, const float *sums, const float *gates) {
    PanelSums partial = {0}; // Stands in for the matrix's last panel, if that is not full.
    float *target = width == PANEL ? out : partial;
    if (ACCUMULATE && width < PANEL)
        memcpy(partial, out, width * sizeof *out);
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
        vf32 y = load_f32(sums + i);
        if (ACTIVATION)
            y = GATED ? y * activate(load_f32(gates + i)) : activate(y);
        y *= SCALE;
        store_f32(target + i, ACCUMULATE ? load_f32(target + i) + y : y);
    }
    if (width < PANEL)
        memcpy(out, partial, width * sizeof *out);
}

INLINE TokenBlock token_block(const Operands *op, int index, int count) {
    const int first = index * TOKEN_BLOCK;
    return EXPERTS ? op->blocks[index]
                   : (TokenBlock){.first = first, .count = MIN(TOKEN_BLOCK, count - first)};
}

KERNEL void product(const Operands *op, Worker *worker) {
    const int count = *op->count;
    const int blocks = EXPERTS ? *op->block_count : CEIL_DIV(count, TOKEN_BLOCK);
    const Matrix matrix = {op->weights, BIASED ? op->bias : NULL, ROWS, WEIGHTS_LAYOUT};
    const Matrix gate = {op->gate_weights, GATE_BIASED ? op->gate_bias : NULL, ROWS, GATE_LAYOUT};

    if (count == 1) { // Memory would be idle during the first phase.
        const int first_panel = PANELS * worker->thread / worker->threads;
        prefetch_range(find_panel(matrix, first_panel), PREFETCH_BYTES);
        if (GATED)
            prefetch_range(find_panel(gate, first_panel), PREFETCH_BYTES);
    }
    for_each_task(row, worker, count) {
        prepare_input(op, row, op->x + (GATHER ? op->rows[row] : row) * COLUMNS);
    }
    barrier(worker);

    _Alignas(CACHE_LINE) PanelSums sums[TOKEN_BLOCK], gates[TOKEN_BLOCK];
    for_each_task(task, worker, (int64_t)blocks * PANELS) {
        const TokenBlock block = token_block(op, task / PANELS, count);
        const int panel = task % PANELS;
        const Inputs inputs = inputs_from(op, block.first);
        float *out = op->out + (int64_t)block.first * ROWS + panel * PANEL;
        apply_panel(matrix, block.expert, panel, inputs, block.count, sums);
        if (GATED)
            apply_panel(gate, block.expert, panel, inputs, block.count, gates);
        const int width = ROWS % PANEL && panel == PANELS - 1 ? ROWS % PANEL : PANEL;
        for (int t = 0; t < block.count; t++)
            finish_row(out + (int64_t)t * ROWS, width, sums[t], gates[t]);
    }
}
