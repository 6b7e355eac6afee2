// Adds weighted outer products of inputs to the matrix of their span. The threads share out strips
// of the inputs to pack, and then rows of squares; each square has one owner and one order of sums.
#include "tile.h"

static void pack_strip(const Operands *op, int64_t first, int64_t depth, int64_t column) {
    float *strip = op->strips + column * depth;
    for (int64_t k = 0; k < depth; k++) {
        const float *input = op->inputs + (first + k) * op->columns + column;
        UNROLL for (int j = 0; j < STRIP; j += LANES) {
            store_f32(strip + k * STRIP + j, load_f32(input + j) * op->factors[first + k]);
        }
    }
}

KERNEL void gram(const Operands *op, Worker *worker) {
    const int64_t size = op->columns, strips = size / STRIP;
    for (int64_t span = 0; span < op->span_count; span++) {
        const Span rows = op->spans[span];
        float *matrix = op->matrices + rows.matrix * size * size;
        for (int64_t done = 0; done < rows.count; done += DEPTH) {
            const int64_t depth = MIN(DEPTH, rows.count - done);
            for_each_task(strip, worker, strips) {
                pack_strip(op, rows.first + done, depth, strip * STRIP);
            }
            barrier(worker);
            for_each_task(task, worker, strips) {
                update_squares(matrix, size, balanced(task, strips) * STRIP, op->strips, depth, 1);
            }
            barrier(worker);
        }
    }
}
