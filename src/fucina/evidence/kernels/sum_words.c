// Adds up a buffer, to time the reading of memory. A task is a row, read as several streams at
// once: a core keeps more loads in flight that way than it does on one.
#include "simd.h"

enum { STREAMS = 4, STREAM_WORDS = ROW / STREAMS };

KERNEL void sum_words(const Operands *op, Worker *worker) {
    for_each_task(row, worker, op->rows) {
        vu32 sums = {0};
        for (int i = 0; i < STREAM_WORDS; i += LANES) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                sums += (vu32)load_i32(op->words + row * ROW + stream * STREAM_WORDS + i);
            }
        }
        op->sums[row] = 0;
        for_each_lane(lane) op->sums[row] += sums[lane];
    }
}
