// What follows a product and cannot be part of it: a norm, a gate, a residual and a factor. A task
// is a token. Each run of RUN elements has a norm of its own.
#include "simd.h"

enum { WHOLE_VECTORS = RUN / LANES * LANES };

INLINE float inverse_rms(const float *x, float epsilon) {
    vf32 squares = {0};
    for (int i = 0; i < WHOLE_VECTORS; i += LANES)
        squares = fma_f32(load_f32(x + i), load_f32(x + i), squares);
    float sum = sum_lanes(squares);
    for (int i = WHOLE_VECTORS; i < RUN; i++)
        sum += x[i] * x[i];
    return 1 / sqrtf(sum / RUN + epsilon);
}

INLINE vf32 load_some(const float *source, int lanes) {
    vf32 v = {0};
    memcpy(&v, source, lanes * sizeof *source);
    return v;
}

// Writes `lanes` (a constant) elements, from element `i` of the run that starts at column `first`.
INLINE void blend_lanes(const Operands *op, int64_t token, int first, int i, int lanes,
                        float inverse) {
    const int64_t at = token * WIDTH + first + i;
    vf32 y = load_some(op->x + at, lanes);
    if (NORMED)
        y = y * inverse * load_some(op->norm_weight + i, lanes);
    if (GATE_WIDTH == 1)
        y *= op->gate[token];
    else if (GATE_WIDTH)
        y *= load_some(op->gate + token * GATE_WIDTH + op->gate_first + first + i, lanes);
    if (ADDED)
        y += load_some(op->residual + at, lanes);
    y *= FACTORED ? op->scale * *op->factor : op->scale;
    memcpy(op->out + at, &y, lanes * sizeof *op->out);
}

KERNEL void blend(const Operands *op, Worker *worker) {
    for_each_task(token, worker, *op->count) {
        for (int first = 0; first < WIDTH; first += RUN) {
            const float inverse =
                NORMED ? inverse_rms(op->x + token * WIDTH + first, op->epsilon) : 1;
            for (int i = 0; i < WHOLE_VECTORS; i += LANES)
                blend_lanes(op, token, first, i, LANES, inverse);
            if (RUN % LANES)
                blend_lanes(op, token, first, WHOLE_VECTORS, RUN % LANES, inverse);
        }
    }
}
