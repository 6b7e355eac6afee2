// A norm, one or two matrices, an activation and a residual, in two phases: the threads share out
// the inputs to prepare, and then the pairs of a token block and a panel. With EXPERTS, `route.c`
// has chosen the token blocks, and each names its own matrix.
#include "multiply.h"

enum { NO_ACTIVATION, SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU };
enum { PANELS = CEIL_DIV(ROWS, PANEL) };

// Each activation is a sigmoid, or x times one.
INLINE vf32 activate(vf32 x) {
    const vf32 argument = ACTIVATION == GELU_TANH ? x * (1.5957691216f + 0.0713548163f * x * x)
                          : ACTIVATION == CLAMPED_SWIGLU ? 1.702f * x
                                                         : x;
    return (ACTIVATION == SIGMOID ? splat_f32(1) : x) / (1.0f + exp_f32(-argument));
}

// A NaN passes the clamps, since it is their second argument.
INLINE vf32 apply_gate(vf32 gate, vf32 up) {
    if (ACTIVATION != CLAMPED_SWIGLU)
        return up * activate(gate);
    const vf32 limit = splat_f32(7);
    return (max_f32(-limit, min_f32(limit, up)) + 1.0f) * activate(min_f32(limit, gate));
}

INLINE vf32 soft_cap(vf32 y, float cap) {
    const vf32 growth = exp_f32(y * (2 / cap));
    return cap * ((growth - 1.0f) / (growth + 1.0f));
}

INLINE void finish_row(float *out, int width, const float *sums, const float *gates) {
    PanelSums partial = {0}; // Stands in for the matrix's last panel, if that is not full.
    float *target = width == PANEL ? out : partial;
    if (ACCUMULATE && width < PANEL)
        memcpy(partial, out, width * sizeof *out);
    UNROLL for (int i = 0; i < PANEL; i += LANES) {
        vf32 y = load_f32(sums + i);
        if (ACTIVATION)
            y = GATED ? apply_gate(load_f32(gates + i), y) : activate(y);
        y = CAP > 0 ? soft_cap(y * SCALE, CAP) : y * SCALE;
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

INLINE Matrix with_bias_of(Matrix matrix, int expert) {
    if (EXPERTS && matrix.bias)
        matrix.bias += expert * ROWS;
    return matrix;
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
        apply_panel(with_bias_of(matrix, block.expert), block.expert, panel, inputs, block.count,
                    sums);
        if (GATED)
            apply_panel(with_bias_of(gate, block.expert), block.expert, panel, inputs, block.count,
                        gates);
        const int width = ROWS % PANEL && panel == PANELS - 1 ? ROWS % PANEL : PANEL;
        for (int t = 0; t < block.count; t++)
            finish_row(out + (int64_t)t * ROWS, width, sums[t], gates[t]);
    }
}
