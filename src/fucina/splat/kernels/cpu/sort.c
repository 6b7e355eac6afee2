// One pass of a stable radix sort, as three kernels. A task is a chunk of CHUNK keys.
#include "kernel.h"

INLINE int digit_of(uint32_t key, int shift) { return key >> shift & (DIGITS - 1); }

#if defined(COUNT_DIGITS)

KERNEL void count_digits(const Operands *op, Worker *worker) {
    const int count = *op->count, shift = op->shift;
    for_each_task(chunk, worker, CEIL_DIV(count, CHUNK)) {
        int32_t counts[DIGITS] = {0};
        for (int i = chunk * CHUNK, end = MIN(count, i + CHUNK); i < end; i++)
            counts[digit_of(op->keys[i], shift)]++;
        for (int digit = 0; digit < DIGITS; digit++)
            op->digit_counts[digit * op->chunks + chunk] = counts[digit];
    }
}

#elif defined(SCAN_DIGITS)

KERNEL void scan_digits(const Operands *op, Worker *worker) {
    if (worker->thread > 0)
        return;
    for (int digit = 0; digit < DIGITS; digit++) {
        int32_t *counts = op->digit_counts + digit * op->chunks, total = 0;
        for (int chunk = 0; chunk < CEIL_DIV(*op->count, CHUNK); chunk++) {
            const int32_t here = counts[chunk];
            counts[chunk] = total;
            total += here;
        }
        op->digit_totals[digit] = total;
    }
}

#elif defined(SCATTER_DIGITS)

KERNEL void scatter_digits(const Operands *op, Worker *worker) {
    const int count = *op->count, shift = op->shift;
    for_each_task(chunk, worker, CEIL_DIV(count, CHUNK)) {
        int32_t next[DIGITS], lesser_digits = 0;
        for (int digit = 0; digit < DIGITS; digit++) {
            next[digit] = lesser_digits + op->digit_counts[digit * op->chunks + chunk];
            lesser_digits += op->digit_totals[digit];
        }
        for (int i = chunk * CHUNK, end = MIN(count, i + CHUNK); i < end; i++) {
            const int32_t place = next[digit_of(op->keys[i], shift)]++;
            op->sorted_keys[place] = op->keys[i];
            op->sorted_values[place] = op->values[i];
        }
    }
}

#endif
