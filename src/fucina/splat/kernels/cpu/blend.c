// The rasteriser, forward and backward. A task is a tile.
//
// Tiles are narrow and tall. A strip of one is as wide as a vector, so a row of it is one vector
// and a set of its rows is one word. A splat visits only the rows that it reaches and that have not
// ended.
#include "lanes.h"

#include "../shared/blend.h"
#include "../shared/footprint.h"

typedef uint64_t RowSet;
_Static_assert(TILE_HEIGHT <= 64 && TILE_WIDTH % LANES == 0, "a strip's rows fit in a RowSet");

enum { BATCH = 32 };

typedef struct {
    int left, top, rows;
    RowSet open;          // The rows in which some pixel has not ended.
    real x;               // Of the pixels' centres.
    float y[TILE_HEIGHT]; // Loading one as a vector costs less than converting the row's number.
    real transmittance[TILE_HEIGHT];
} Strip;

typedef struct {
    int pair;
    const STORED_FOOTPRINT *footprint;
    RowSet rows;
} Visit;

INLINE RowSet rows_before(int end) { return ((RowSet)(end < 64) << end % 64) - 1; }

INLINE void open_strip(Strip *strip, const Step *step, int tile, int offset) {
    const int tiles_across = CEIL_DIV(step->width, TILE_WIDTH);
    strip->left = tile % tiles_across * TILE_WIDTH + offset;
    strip->top = tile / tiles_across * TILE_HEIGHT;
    strip->rows = MIN(TILE_HEIGHT, step->height - strip->top);
    strip->open = strip->left < step->width ? rows_before(strip->rows) : 0;
    strip->x = to_f32(lane_indices() + strip->left) + 0.5f;
    for (int row = 0; row < strip->rows; row++) {
        strip->y[row] = strip->top + row + 0.5f;
        strip->transmittance[row] = where(count_from(strip->left) < step->width, uniform(1));
    }
}

// Lists the visits of up to BATCH pairs, with a pair in each lane. No branch depends on a
// footprint, so the loads of these scattered records overlap.
INLINE int plan_visits(const Operands *op, const Strip *strip, int first, int end, Visit *visits) {
    int count = 0;
    for (int start = first; start < MIN(end, first + BATCH); start += LANES) {
        const STORED_FOOTPRINT *footprints[LANES];
        Ellipse ellipses = {0};
        for_each_lane(i) {
            prefetch_record(op->footprints + op->pair_splats[MIN(start + i + BATCH, end - 1)]);
            footprints[i] = op->footprints + op->pair_splats[MIN(start + i, end - 1)];
            const Footprint f = load_footprint(footprints[i]);
            ellipses.x[i] = f.x;
            ellipses.y[i] = f.y - strip->top;
            ellipses.slope[i] = f.slope;
            ellipses.half_width[i] = f.half_width;
            ellipses.crest[i] = f.crest;
            ellipses.stretch[i] = f.stretch;
        }
        const Span span = rows_reached(&ellipses, splat_i32(strip->left), LANES, strip->rows);
        for (int i = 0; i < MIN(LANES, end - start); i++) {
            const RowSet rows =
                rows_before(span.end[i]) & ~rows_before(span.first[i]) & strip->open;
            visits[count] = (Visit){start + i, footprints[i], rows};
            count += rows != 0;
        }
    }
    return count;
}

// Done once a batch: an ended row that is still visited adds nothing.
INLINE void close_ended_rows(Strip *strip, const Visit *visits, int count) {
    RowSet visited = 0, ended = 0;
    for (int i = 0; i < count; i++)
        visited |= visits[i].rows;
    for (; visited; visited &= visited - 1) {
        const int row = __builtin_ctzll(visited);
        ended |= (RowSet)!in_any_lane(strip->transmittance[row] > 0.0f) << row;
    }
    strip->open &= ~ended;
}

// A pass of its own: with blending in the same loop, the chain of dependent operations is longer
// than the processor can look ahead.
INLINE void list_alphas(const Strip *strip, const Visit *visits, int count, real *alphas) {
    for (int i = 0; i < count; i++) {
        const Footprint f = load_footprint(visits[i].footprint);
        const Column column = column_of(&f, strip->x);
        for (RowSet rows = visits[i].rows; rows; rows &= rows - 1)
            *alphas++ = alpha_at(&f, &column, strip->y[__builtin_ctzll(rows)] - column.line);
    }
}

INLINE int tile_count(const Step *step) {
    return CEIL_DIV(step->width, TILE_WIDTH) * CEIL_DIV(step->height, TILE_HEIGHT);
}

#if defined(BLEND_FORWARD)

static void blend_strip(const Operands *op, Strip *strip, int first, int end) {
    real rgba[TILE_HEIGHT][4] = {0};

    for (; first < end && strip->open; first += BATCH) {
        Visit visits[BATCH];
        real alphas[BATCH * TILE_HEIGHT], *alpha = alphas;
        const int count = plan_visits(op, strip, first, end, visits);
        list_alphas(strip, visits, count, alphas);
        for (int i = 0; i < count; i++) {
            const Footprint f = load_footprint(visits[i].footprint);
            for (RowSet rows = visits[i].rows; rows; rows &= rows - 1) {
                const int row = __builtin_ctzll(rows);
                add_colour(&f, hit_pixel(*alpha++, strip->transmittance + row).weight, rgba[row]);
            }
        }
        close_ended_rows(strip, visits, count);
    }
    for (int c = 0; c < 4; c++)
        for (int row = 0; row < strip->rows; row++)
            store(op->image + (c * op->rows + strip->top + row) * op->pitch + strip->left,
                  rgba[row][c]);
}

KERNEL void blend_forward(const Operands *op, Worker *worker) {
    for_each_task(tile, worker, tile_count(op->step)) {
        for (int offset = 0; offset < TILE_WIDTH; offset += LANES) {
            Strip strip;
            open_strip(&strip, op->step, tile, offset);
            blend_strip(op, &strip, op->tile_starts[tile], op->tile_starts[tile + 1]);
        }
    }
}

#elif defined(BLEND_BACKWARD)

INLINE void add_across_lanes(Sums *sums, const Running running[SUM_FIELDS]) {
    float *fields = (float *)sums;
    real totals[SUM_FIELDS];
    UNROLL for (int field = 0; field < SUM_FIELDS; field++) { totals[field] = running[field].sum; }
#if SIMD_AVX2
    const real low =
        _mm256_hadd_ps(_mm256_hadd_ps(totals[0], totals[1]), _mm256_hadd_ps(totals[2], totals[3]));
    const real high =
        _mm256_hadd_ps(_mm256_hadd_ps(totals[4], totals[5]), _mm256_hadd_ps(totals[6], totals[7]));
    store(fields, load(fields) + _mm256_permute2f128_ps(low, high, 0x21) +
                      _mm256_blend_ps(low, high, 0xf0));
    fields[8] += sum_lanes(totals[8]);
    fields[9] += sum_lanes(totals[9]);
#elif SIMD_NEON
    UNROLL for (int field = 0; field < 8; field += LANES) {
        const real *four = totals + field;
        const real halves[2] = {vpaddq_f32(four[0], four[1]), vpaddq_f32(four[2], four[3])};
        store(fields + field, load(fields + field) + vpaddq_f32(halves[0], halves[1]));
    }
    fields[8] += sum_lanes(totals[8]);
    fields[9] += sum_lanes(totals[9]);
#else
    UNROLL for (int field = 0; field < SUM_FIELDS; field++) {
        fields[field] += sum_lanes(totals[field]);
    }
#endif
}

INLINE void add_atomically(float *target, float term) {
    float old, sum;
    __atomic_load(target, &old, __ATOMIC_RELAXED);
    do
        sum = old + term;
    while (term != 0 && !__atomic_compare_exchange(target, &old, &sum, true, __ATOMIC_RELAXED,
                                                   __ATOMIC_RELAXED));
}

// Hands on some sums of a pair, and clears them.
INLINE void flush(const Operands *op, int pair, ColumnSums *sums, real dx) {
    Running totals[SUM_FIELDS] = {0};
    add_column(totals, sums, dx);
    *sums = (ColumnSums){0};
    float *fields = (float *)(op->sums + op->pair_splats[pair]);
    if (BACKWARD_SUMS == BY_TILE) {
        add_across_lanes(op->pair_sums + pair, totals);
    } else if (BACKWARD_SUMS == BY_SUBGROUP) {
        Sums reduced = {0};
        add_across_lanes(&reduced, totals);
        for (int field = 0; field < SUM_FIELDS; field++)
            add_atomically(fields + field, ((const float *)&reduced)[field]);
    } else {
        for (int field = 0; field < SUM_FIELDS; field++)
            for (unsigned lanes = lane_bits(totals[field].sum != 0.0f); lanes; lanes &= lanes - 1)
                add_atomically(fields + field, totals[field].sum[__builtin_ctz(lanes)]);
    }
}

INLINE void blend_strip(const Operands *op, Strip *strip, int first, int end, bool scores) {
    const float width = op->step->width, height = op->step->height;
    PixelGradient pixels[TILE_HEIGHT];

    for (int row = 0; row < strip->rows; row++) {
        const int64_t pixel = (strip->top + row) * op->pitch + strip->left;
        pixels[row] = load_gradient(op->image + pixel, op->image_gradient + pixel,
                                    op->rows * op->pitch, op->step, strip->x < width);
    }
    for (; first < end && strip->open; first += BATCH) {
        Visit visits[BATCH];
        real alphas[BATCH * TILE_HEIGHT], *alpha = alphas;
        const int count = plan_visits(op, strip, first, end, visits);
        list_alphas(strip, visits, count, alphas);
        for (int i = 0; i < count; i++) {
            const Footprint f = load_footprint(visits[i].footprint);
            const Column column = column_of(&f, strip->x);
            const Pull pull = pull_of(&f, column.dx, width, height);
            ColumnSums sums = {0};
            for (RowSet rows = visits[i].rows; rows; rows &= rows - 1) {
                const int row = __builtin_ctzll(rows);
                const real dl = strip->y[row] - column.line;
                const Hit hit = hit_pixel(*alpha++, strip->transmittance + row);
                const real by_power = hit_backward(&f, hit, pixels + row);
                add_pixel(&sums, dl, hit.weight, by_power, pixels[row].by_rgba);
                if (scores)
                    add_score(&sums, pull, dl, by_power, pixels[row].score_weight);
                if (BACKWARD_SUMS == BY_PIXEL)
                    flush(op, visits[i].pair, &sums, column.dx);
            }
            if (BACKWARD_SUMS != BY_PIXEL)
                flush(op, visits[i].pair, &sums, column.dx);
        }
        close_ended_rows(strip, visits, count);
    }
}

// Each thread adds up the pairs of its own range of splats, in the order of the pairs. So there is
// no atomic, and the sums are the same bits for any number of threads.
static void gather_sums(const Operands *op, const Worker *worker) {
    const int64_t splats = op->state->splats;
    const uint32_t first = splats * worker->thread / worker->threads;
    const uint32_t owned = splats * (worker->thread + 1) / worker->threads - first;
    const int pairs = op->state->pairs;
    for (int start = 0; start < pairs; start += 8 * BATCH) {
        int mine[8 * BATCH], count = 0;
        for (int pair = start; pair < MIN(pairs, start + 8 * BATCH); pair++) {
            mine[count] = pair;
            count += op->pair_splats[pair] - first < owned;
        }
        for (int i = 0; i < count; i++) {
            float *restrict total = (float *)(op->sums + op->pair_splats[mine[i]]);
            const float *restrict part = (const float *)(op->pair_sums + mine[i]);
            for (size_t field = 0; field < sizeof(Sums) / sizeof(float); field++)
                total[field] += part[field];
        }
    }
}

KERNEL void blend_backward(const Operands *op, Worker *worker) {
    const unsigned mode = flush_subnormals();
    for_each_task(tile, worker, tile_count(op->step)) {
        const int first = op->tile_starts[tile], end = op->tile_starts[tile + 1];
        if (BACKWARD_SUMS == BY_TILE)
            memset(op->pair_sums + first, 0, (end - first) * sizeof(Sums));
        for (int offset = 0; offset < TILE_WIDTH && first < end; offset += LANES) {
            Strip strip;
            open_strip(&strip, op->step, tile, offset);
            if (op->step->scores)
                blend_strip(op, &strip, first, end, true);
            else
                blend_strip(op, &strip, first, end, false);
        }
    }
    if (BACKWARD_SUMS == BY_TILE) {
        barrier(worker);
        gather_sums(op, worker);
    }
    restore_mode(mode);
}

#endif
