// Small kernels that show the pool, the vector primitives and the harness at work.
#include "simd.h"

#if PROBE == 0

// Each phase reads what other threads wrote in the one before.
KERNEL void rotate(const Operands *op, Worker *worker) {
    for (int round = 0; round < op->rounds; round++) {
        for_each_task(i, worker, op->n) { op->spare[(i + op->n / 2) % op->n] = op->values[i]; }
        barrier(worker);
        for_each_task(i, worker, op->n) { op->values[i] = op->spare[i] + 1; }
        barrier(worker);
    }
}

#elif PROBE == 1

KERNEL void convert(const Operands *op, Worker *worker) {
    for_each_task(task, worker, op->n / LANES) {
        const int64_t i = task * LANES;
        store_f32(op->widened + i, load_f16(op->halves + i));
        store_f16(op->narrowed + i, load_f32(op->floats + i));
        store_f32(op->exponentials + i, exp_f32(load_f32(op->floats + i)));
    }
}

#else

enum { NONE, OVERRUN, UNDERRUN, UNWRITTEN, NOT_A_NUMBER, WRITES_INPUT, READS_PAST, ONE_WRONG };

KERNEL void twice(const Operands *op, Worker *worker) {
    if (worker->thread)
        return;
    const int64_t last = op->n - 1;
    for (int64_t i = 0; i < op->n - (op->fault == UNWRITTEN); i++)
        op->y[i] = 2 * op->x[i];
    if (op->fault == OVERRUN)
        op->y[op->n] = 0;
    if (op->fault == UNDERRUN)
        op->y[-1] = 0;
    if (op->fault == NOT_A_NUMBER)
        op->y[last] = NAN;
    if (op->fault == WRITES_INPUT)
        ((float *)op->x)[last] = 0;
    if (op->fault == READS_PAST)
        op->y[last] += 0 * op->x[op->n];
    if (op->fault == ONE_WRONG)
        op->y[last] *= 1.001f;
}

#endif
