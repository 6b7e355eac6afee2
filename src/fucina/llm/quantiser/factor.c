// Reorders a symmetric matrix, and factors it as RᵀDR by Cholesky's method, DEPTH rows at a time.
// One thread takes those rows' own square; all share out the strips to its right, and then the
// squares below. The result has D on the diagonal, and the rest of the unit triangle R above it.
#include "tile.h"

static void gather_row(const Operands *op, int64_t row) {
    const int64_t size = op->columns, a = op->order[row];
    float *out = op->result + row * size;
    memset(out, 0, row * sizeof *out);
    out[row] = op->diagonal[a];
    for (int64_t column = row + 1; column < size; column++) {
        const int64_t b = op->order[column];
        out[column] = op->matrix[MIN(a, b) * size + MAX(a, b)];
    }
}

// Finishes one strip of `depth` rows, whose Cholesky factor goes to `strips`. It needs the strips
// of the rows' own square that lie to its left.
static void solve_strip(const Operands *op, int64_t first, int64_t depth, int64_t column) {
    const int64_t size = op->columns;
    float *strip = op->strips + column * depth;
    for (int64_t k = 0; k < depth && first + k < column + STRIP; k++) {
        const int64_t row = first + k;
        const float *above = op->strips + row / STRIP * STRIP * depth + row % STRIP;
        float *out = op->result + row * size + column;
        vf32 rest[STRIP / LANES];
        memcpy(rest, out, sizeof rest);
        for (int64_t p = 0; p < k; p++) {
            const vf32 factor = splat_f32(-above[p * STRIP]);
            UNROLL for (int v = 0; v < STRIP / LANES; v++) {
                rest[v] = fma_f32(factor, load_f32(strip + p * STRIP + v * LANES), rest[v]);
            }
        }
        memcpy(out, rest, sizeof rest);
        // Rounding must not take a pivot to zero.
        const float pivot = MAX(op->result[row * size + row], 1e-6f * op->diagonal[op->order[row]]);
        const float inverse = 1 / pivot, inverse_root = sqrtf(inverse);
        UNROLL for (int v = 0; v < STRIP / LANES; v++) {
            store_f32(strip + k * STRIP + v * LANES, rest[v] * inverse_root);
            store_f32(out + v * LANES, rest[v] * inverse);
        }
        if (row >= column) {
            memset(out, 0, (row - column) * sizeof *out);
            out[row - column] = pivot;
        }
    }
}

KERNEL void factor(const Operands *op, Worker *worker) {
    const int64_t size = op->columns;
    for_each_task(task, worker, size) { gather_row(op, balanced(task, size)); }
    for (int64_t first = 0; first < size; first += DEPTH) {
        const int64_t depth = MIN(DEPTH, size - first), end = first + depth;
        const int64_t strips = (size - end) / STRIP;
        barrier(worker);
        for (int64_t column = first; column < end && worker->thread == 0; column += STRIP)
            solve_strip(op, first, depth, column);
        barrier(worker);
        for_each_task(strip, worker, strips) { solve_strip(op, first, depth, end + strip * STRIP); }
        barrier(worker);
        for_each_task(task, worker, strips) {
            const int64_t row = end + balanced(task, strips) * STRIP;
            update_squares(op->result, size, row, op->strips, depth, -1);
        }
    }
}
