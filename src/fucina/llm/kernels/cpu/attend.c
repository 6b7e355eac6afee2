// Attention over pages. A row is one query head of one token; the rows that share a key head and a
// sequence are taken together, so that they share its loads.
//
// Positions are cut into fixed segments. A row's softmax over each segment is computed alone, and
// the segments are merged in order. So the bits are the same whether one thread walks all segments
// for a run of tokens (prompts), or the segments of a few tokens go to different threads
// (decoding).
#include "pages.h"
#include "tile.h"

enum {
    GROUP = HEADS / KV_HEADS,
    SEGMENT_PAGES = SEGMENT / PAGE,
    RUN_TOKENS = CEIL_DIV(48, GROUP),
};

// A softmax over some positions, not yet divided by its total. Its total is 0 if it has none.
typedef struct {
    float mixed[SIZE];
    float peak, total;
} Partial;

// Tokens of one sequence, and one key head.
typedef struct {
    int token, tokens, head;
} Run;

INLINE int first_visible(int position) { return WINDOW ? MAX(0, position + 1 - WINDOW) : 0; }

INLINE int64_t row_offset(Run run, int row) {
    return ((int64_t)(run.token + row / GROUP) * HEADS + run.head * GROUP + row % GROUP) * SIZE;
}

// Turns the scores of positions [from, to) into weights, and zeroes those outside [first, last].
INLINE void weigh(float *scores, int from, int to, int first, int last, Partial *partial) {
    vf32 peaks = splat_f32(-INFINITY), totals = {0};
    for (int p = from; p < to; p += LANES) {
        vf32 score = load_f32(scores + p) * SCALE;
        if (p < first || p + LANES - 1 > last) {
            const vi32 positions = lane_indices() + p;
            score =
                select_f32((positions >= first) & (positions <= last), score, splat_f32(-INFINITY));
        }
        store_f32(scores + p, score);
        peaks = max_f32(peaks, score);
    }
    const bool any = first < to && last >= from;
    partial->peak = any ? max_lanes(peaks) : 0;
    for (int p = from; p < to; p += LANES) {
        const vf32 weight = exp_f32(load_f32(scores + p) - partial->peak);
        store_f32(scores + p, weight);
        totals += weight;
    }
    partial->total = sum_lanes(totals);
}

// Points `tile` at a page, from which `ahead` is fetched. A quantised page is widened into
// `floats`.
INLINE Tile with_page(Tile tile, int part, const uint8_t *page, const uint8_t *ahead,
                      float *floats) {
    tile.element = sizeof(KV) == sizeof(half) ? F16 : F32;
    tile.b = QUANTISED_KV ? (const uint8_t *)floats : page;
    tile.b_stride = part == KEYS ? PAGE : SIZE;
    tile.ahead = QUANTISED_KV ? 0 : ahead - page;
    if (!QUANTISED_KV)
        return tile;
    const half *scales = (const half *)(page + PAGE * SIZE);
    for (int i = 0; i < PAGE * BLOCKS; i += CACHE_LINE / sizeof(half))
        __builtin_prefetch(ahead + PAGE * SIZE + i * sizeof(half));
    // A run of codes is one element of every position's key, or one block of a position's value.
    _Static_assert(PAGE == KV_BLOCK, "runs of keys and of values are alike");
    for (unsigned run = 0; run < PAGE * BLOCKS; run++) {
        __builtin_prefetch(ahead + run * KV_BLOCK);
        UNROLL for (int i = 0; i < KV_BLOCK; i += LANES) {
            const vf32 scale = part == KEYS ? load_f16(scales + run / KV_BLOCK * PAGE + i)
                                            : splat_f32(half_to_float(scales[run]));
            const int at = run * KV_BLOCK + i;
            store_f32(floats + at, scale * to_f32(load_i8(page + at)));
        }
    }
    return tile;
}

// Attends from `rows` (at most TILE_ROWS) rows of a run, `row` and on, over one segment.
static void attend_tile(const Operands *op, Run run, int row, int rows, int segment,
                        Partial *partials) {
    const int start = segment * SEGMENT, position = op->positions[run.token] - start;
    const int from = MAX(0, first_visible(start + position + row / GROUP) - start) / PAGE * PAGE;
    const int end = MIN(SEGMENT, position + (row + rows - 1) / GROUP + 1);
    const int pages = end > from ? CEIL_DIV(end - from, PAGE) : 0;

    // A page's values are fetched while its keys are in use, and then the next segment's keys.
    const int32_t *table = pages_of(op, run.token) + (start + from) / PAGE;
    const uint8_t *keys[SEGMENT_PAGES], *values[SEGMENT_PAGES], *next_keys[SEGMENT_PAGES];
    for (int i = 0; i < pages; i++) {
        const int next = from + i * PAGE + SEGMENT <= position ? i + SEGMENT_PAGES : i;
        keys[i] = (const uint8_t *)(op->pool + head_page(op, table[i], KEYS, run.head));
        values[i] = (const uint8_t *)(op->pool + head_page(op, table[i], VALUES, run.head));
        next_keys[i] = (const uint8_t *)(op->pool + head_page(op, table[next], KEYS, run.head));
    }

    _Alignas(CACHE_LINE) float queries[TILE_ROWS][SIZE], scores[TILE_ROWS][SEGMENT];
    _Alignas(CACHE_LINE) float mixed[TILE_ROWS][SIZE], floats[QUANTISED_KV ? PAGE * SIZE : 1];
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < SIZE; i += LANES) {
            store_f32(queries[r] + i, load_f32(op->queries + row_offset(run, row + r) + i));
            store_f32(mixed[r] + i, splat_f32(0));
        }
        for (int p = from; p < from + pages * PAGE; p += LANES)
            store_f32(scores[r] + p, splat_f32(0));
    }
    for (int i = 0; i < pages; i++) {
        const Tile tile = {
            .a = queries[0],
            .a_stride = SIZE,
            .c = scores[0] + from + i * PAGE,
            .c_stride = SEGMENT,
            .depth = SIZE,
        };
        multiply_rows(with_page(tile, KEYS, keys[i], values[i], floats), rows, PAGE);
    }
    for (int r = 0; r < rows; r++) {
        const int own = position + (row + r) / GROUP;
        weigh(scores[r], from, from + pages * PAGE, first_visible(start + own) - start, own,
              &partials[r]);
    }
    for (int i = 0; i < pages; i++) {
        const Tile tile = {
            .a = scores[0] + from + i * PAGE,
            .a_stride = SEGMENT,
            .c = mixed[0],
            .c_stride = SIZE,
            .depth = MIN(PAGE, end - from - i * PAGE), // Later slots are unwritten.
        };
        multiply_rows(with_page(tile, VALUES, values[i], next_keys[i], floats), rows, SIZE);
    }
    for (int r = 0; r < rows; r++)
        memcpy(partials[r].mixed, mixed[r], sizeof mixed[r]);
}

INLINE void merge(Partial *whole, const Partial *part) {
    if (part->total == 0)
        return;
    if (whole->total == 0) {
        *whole = *part;
        return;
    }
    const float peak = MAX(whole->peak, part->peak);
    const vf32 factors = exp_f32((vf32){whole->peak - peak, part->peak - peak});
    for (int i = 0; i < SIZE; i += LANES)
        store_f32(whole->mixed + i,
                  load_f32(whole->mixed + i) * factors[0] + load_f32(part->mixed + i) * factors[1]);
    whole->total = whole->total * factors[0] + part->total * factors[1];
    whole->peak = peak;
}

// Writes the row at `offset`. A sink only adds to the total.
INLINE void finish(const Operands *op, int64_t offset, const Partial *whole) {
    const float sunk = SINKS ? expf(op->sinks[offset / SIZE % HEADS] - whole->peak) : 0;
    const float inverse = 1 / (whole->total + sunk);
    float *out = op->out + offset;
    for (int i = 0; i < SIZE; i += LANES)
        store_f32(out + i, load_f32(whole->mixed + i) * inverse);
}

static void attend_run(const Operands *op, Run run) {
    const int rows = run.tokens * GROUP, position = op->positions[run.token];
    Partial wholes[RUN_TOKENS * GROUP], parts[TILE_ROWS];
    for (int row = 0; row < rows; row++)
        wholes[row].total = 0;
    const int last_segment = (position + run.tokens - 1) / SEGMENT;
    for (int segment = first_visible(position) / SEGMENT; segment <= last_segment; segment++) {
        for (int row = 0; row < rows; row += TILE_ROWS) {
            const int taken = MIN(TILE_ROWS, rows - row);
            attend_tile(op, run, row, taken, segment, parts);
            for (int r = 0; r < taken; r++)
                merge(&wholes[row + r], &parts[r]);
        }
    }
    for (int row = 0; row < rows; row++)
        finish(op, row_offset(run, row), &wholes[row]);
}

static void attend_by_runs(const Operands *op, Worker *worker, int count) {
    const int for_balance = count * KV_HEADS / (4 * worker->threads);
    const int span = MAX(1, MIN(RUN_TOKENS, for_balance)), spans = CEIL_DIV(count, span);
    for_each_task(task, worker, (int64_t)spans * KV_HEADS) {
        Run run = {.token = task % spans * span, .head = task / spans};
        for (const int end = MIN(run.token + span, count); run.token < end;
             run.token += run.tokens) {
            for (run.tokens = 1; run.token + run.tokens < end; run.tokens++)
                if (op->sequences[run.token + run.tokens] != op->sequences[run.token])
                    break;
            attend_run(op, run);
        }
    }
}

// The workspace is [token][head][segment], for `segments` segments from each token's first.
static void attend_by_segments(const Operands *op, Worker *worker, int count, int segments) {
    Partial *partials = (Partial *)op->partials, parts[TILE_ROWS];
    for_each_task(task, worker, (int64_t)count * KV_HEADS * segments) {
        const int index = task % segments, token_head = task / segments;
        const Run run = {token_head / KV_HEADS, 1, token_head % KV_HEADS};
        const int segment = first_visible(op->positions[run.token]) / SEGMENT + index;
        for (int row = 0; row < GROUP; row += TILE_ROWS) {
            const int taken = MIN(TILE_ROWS, GROUP - row);
            attend_tile(op, run, row, taken, segment, parts);
            for (int r = 0; r < taken; r++)
                partials[((int64_t)token_head * GROUP + row + r) * segments + index] = parts[r];
        }
    }
    barrier(worker);
    for_each_task(row, worker, (int64_t)count * HEADS) {
        Partial whole = {.total = 0};
        for (int index = 0; index < segments; index++)
            merge(&whole, &partials[row * segments + index]);
        finish(op, row * SIZE, &whole);
    }
}

KERNEL void attend(const Operands *op, Worker *worker) {
    const int count = *op->count;
    int segments = 0;
    for (int token = 0; token < count && count <= op->split_tokens; token++) {
        const int position = op->positions[token];
        segments = MAX(segments, position / SEGMENT - first_visible(position) / SEGMENT + 1);
    }
    if (segments > 1)
        attend_by_segments(op, worker, count, segments);
    else
        attend_by_runs(op, worker, count);
}
