// Lists the pairs of a tile and a splat that reaches it, nearest splat first, as three kernels.
// A splat's rank is its place in depth order, and a task is a chunk of CHUNK ranks.
// APPEND_PAIRS lists them in one kernel, in no order.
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

#elif defined(APPEND_PAIRS)

#include "../shared/append_pairs.h"

// Unless each pair takes its own atomic, a group of splats takes one for all of its.
KERNEL void append_pairs(const Operands *op, Worker *worker) {
    for_each_task(chunk, worker, CEIL_DIV(op->state->splats, CHUNK)) {
        for (int first = chunk * CHUNK; first < (chunk + 1) * CHUNK; first += GROUP) {
            int before[GROUP + 1] = {0};
            for (int i = 0; i < GROUP && !CLAIMS_EACH_PAIR; i++)
                before[i + 1] = before[i] + pairs_of(op, first + i);
            const uint64_t place = before[GROUP] ? claim(op->claimed, before[GROUP]) : 0;
            for (int i = 0; i < GROUP; i++)
                append_splat(op, first + i, place + before[i]);
        }
    }
}

#else

#include "../shared/footprint.h"

enum { LOOK_AHEAD = 12 };

// Depth order is no order in memory, so each footprint is asked for well before it is needed.
INLINE Footprint footprint_at(const Operands *op, int rank) {
    prefetch_record(op->footprints + op->splat_ids[MIN(rank + LOOK_AHEAD, op->state->splats - 1)]);
    return load_footprint(op->footprints + op->splat_ids[rank]);
}

#if defined(COUNT_PAIRS)

KERNEL void count_pairs(const Operands *op, Worker *worker) {
    const int count = op->state->splats, width = op->step->width, height = op->step->height;
    for_each_task(chunk, worker, CEIL_DIV(count, CHUNK)) {
        int32_t total = 0;
        for (int rank = chunk * CHUNK, end = MIN(count, rank + CHUNK); rank < end; rank++) {
            op->pair_counts[rank] = 0;
            if (op->depth_keys[rank] != HIDDEN) {
                const Footprint f = footprint_at(op, rank);
                op->pair_counts[rank] = tiles_reached(&f, width, height);
            }
            total += op->pair_counts[rank];
        }
        op->chunk_pairs[chunk] = total;
    }
}

#elif defined(EMIT_PAIRS)

INLINE void emit_splat(const Operands *op, int rank, int32_t pair) {
    const int width = op->step->width, height = op->step->height, splat = op->splat_ids[rank];
    const Footprint f = footprint_at(op, rank);
    const Ellipse ellipse = ellipse_of(&f);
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
