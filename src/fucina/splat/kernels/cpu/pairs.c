// Lists the pairs of a tile and a splat that reaches it, nearest splat first, as three kernels.
// A splat's rank is its place in depth order, and a task is a chunk of CHUNK ranks.
#include "lanes.h"

#if defined(SCAN_PAIRS)

#include "../shared/pair_total.h"

KERNEL void scan_pairs(const Operands *op, Worker *worker) {
    if (worker->thread > 0)
        return;
    int64_t total = 0;
    for (int chunk = 0; chunk < CEIL_DIV(op->state->splats, CHUNK); chunk++) {
        const int32_t here = op->chunk_pairs[chunk];
        op->chunk_pairs[chunk] = (int32_t)total;
        total += here;
    }
    publish_pairs(op->state, total, op->pair_capacity);
}

#else

#include "../shared/footprint.h"

enum { LOOK_AHEAD = 12 };

// Depth order is no order in memory, so each footprint is asked for well before it is needed.
INLINE const Footprint *footprint_at(const Operands *op, int rank) {
    const Footprint *later =
        op->footprints + op->splat_ids[MIN(rank + LOOK_AHEAD, op->state->splats - 1)];
    prefetch(&later->x);
    prefetch(&later->stretch);
    return op->footprints + op->splat_ids[rank];
}

#if defined(COUNT_PAIRS)

KERNEL void count_pairs(const Operands *op, Worker *worker) {
    const int count = op->state->splats, width = op->step->width, height = op->step->height;
    for_each_task(chunk, worker, CEIL_DIV(count, CHUNK)) {
        int32_t total = 0;
        for (int rank = chunk * CHUNK, end = MIN(count, rank + CHUNK); rank < end; rank++) {
            const bool hidden = op->depth_keys[rank] == HIDDEN;
            op->pair_counts[rank] =
                hidden ? 0 : tiles_reached(footprint_at(op, rank), width, height);
            total += op->pair_counts[rank];
        }
        op->chunk_pairs[chunk] = total;
    }
}

#elif defined(EMIT_PAIRS)

INLINE void emit_splat(const Operands *op, int rank, int32_t pair) {
    const int width = op->step->width, height = op->step->height, splat = op->splat_ids[rank];
    const Ellipse ellipse = ellipse_of(footprint_at(op, rank));
    const Span columns = tile_columns(&ellipse, width);
    for (int first = columns.first[0]; first < columns.end[0]; first += LANES) {
        const Span rows = tile_rows(&ellipse, count_from(first), height);
        for (int i = 0; i < MIN(LANES, columns.end[0] - first); i++) {
            for (int row = rows.first[i]; row < rows.end[i]; row++, pair++) {
                op->tile_keys[pair] = row * CEIL_DIV(width, TILE_WIDTH) + first + i;
                op->pair_splats[pair] = splat;
            }
        }
    }
}

KERNEL void emit_pairs(const Operands *op, Worker *worker) {
    const int count = op->state->overflow ? 0 : op->state->splats;
    for_each_task(chunk, worker, CEIL_DIV(count, CHUNK)) {
        int32_t pair = op->chunk_pairs[chunk];
        for (int rank = chunk * CHUNK, end = MIN(count, rank + CHUNK); rank < end; rank++) {
            if (op->pair_counts[rank])
                emit_splat(op, rank, pair);
            pair += op->pair_counts[rank];
        }
    }
}

#endif
#endif
