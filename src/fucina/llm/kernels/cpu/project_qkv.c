// A norm and the three matrices of attention, in the two phases of `product.c`. A task is a band of
// rows for a block of tokens. It turns its queries or keys, and writes keys and values straight
// into their pages. A band is one panel, or a whole head where a norm or a scale needs all of it.
#include "multiply.h"
#include "pages.h"

enum {
    BAND = HEAD_NORMS || QUANTISED_KV ? SIZE : PANEL,
    QUERY_ROWS = HEADS * SIZE,
    KV_ROWS = KV_HEADS * SIZE,
    QUERY_BANDS = CEIL_DIV(QUERY_ROWS, BAND),
    KV_BANDS = STORED ? CEIL_DIV(KV_ROWS, BAND) : 0,
    BANDS = QUERY_BANDS + 2 * KV_BANDS,
    QUERIES = VALUES + 1,
};
_Static_assert(SIZE % LANES == 0 && BAND % PANEL == 0, "no vector or panel straddles two bands");

typedef struct {
    int part, row;
    Matrix matrix;
} Band;

INLINE Band find_band(const Operands *op, int band) {
    if (band < QUERY_BANDS)
        return (Band){QUERIES, band * BAND, {op->query, op->query_bias, QUERY_ROWS, QUERY_LAYOUT}};
    band -= QUERY_BANDS;
    if (band < KV_BANDS)
        return (Band){KEYS, band * BAND, {op->key, op->key_bias, KV_ROWS, KEY_LAYOUT}};
    band -= KV_BANDS;
    return (Band){VALUES, band * BAND, {op->value, op->value_bias, KV_ROWS, VALUE_LAYOUT}};
}

INLINE void normalise_head(vf32 *head, const float *weight) {
    vf32 squares = {0};
    for (int v = 0; v < SIZE / LANES; v++)
        squares = fma_f32(head[v], head[v], squares);
    const float factor = 1 / sqrtf(sum_lanes(squares) / SIZE + HEAD_EPSILON);
    for (int v = 0; v < SIZE / LANES; v++)
        head[v] *= weight ? factor * load_f32(weight + v * LANES) : splat_f32(factor);
}

// `turns` holds a cosine and a sine for each pair of lanes.
INLINE vf32 turn(vf32 x, vf32 turns) {
    vf32 cosines, sines, partners;
    for_each_lane(i) {
        cosines[i] = turns[i & ~1];
        sines[i] = turns[i | 1];
        partners[i] = x[i ^ 1];
    }
    const vf32 signs = to_f32((lane_indices() & 1) * 2 - 1);
    return fma_f32(partners * signs, sines, x * cosines);
}

// Copies `count` items to slot `slot` of a page's array, from item `first` of the slot's `width`.
INLINE void put(void *array, int part, int slot, int first, int width, const void *items, int count,
                int item_bytes) {
    if (part == VALUES) {
        memcpy((char *)array + (slot * width + first) * item_bytes, items, count * item_bytes);
        return;
    }
    UNROLL for (int i = 0; i < count; i++) {
        memcpy((char *)array + ((first + i) * PAGE + slot) * item_bytes,
               (const char *)items + i * item_bytes, item_bytes);
    }
}

// Stores one token's keys or values, from row `row` of their matrix on: a block, or else a vector.
INLINE void store_in_page(const Operands *op, int part, int token, int row, const vf32 *y) {
    const int position = op->positions[token], slot = position % PAGE, element = row % SIZE;
    KV *page = op->pool + head_page(op, pages_of(op, token)[position / PAGE], part, row / SIZE);
    if (QUANTISED_KV) {
        InputSlice rounded;
        round_slice(&rounded, y);
        const half scale = float_to_half(rounded.scale);
        put(page, part, slot, element, SIZE, rounded.codes[0], KV_BLOCK, 1);
        put(page + PAGE * SIZE, part, slot, element / KV_BLOCK, BLOCKS, &scale, 1, sizeof scale);
    } else if (sizeof(KV) == sizeof(half)) {
        half halves[LANES];
        store_f16(halves, *y);
        put(page, part, slot, element, SIZE, halves, LANES, sizeof(half));
    } else {
        put(page, part, slot, element, SIZE, y, LANES, sizeof(float));
    }
}

INLINE void finish_band(const Operands *op, Band band, int token, vf32 *y) {
    const int vectors = MIN(BAND, band.matrix.rows - band.row) / LANES;
    if (HEAD_NORMS && band.part != VALUES)
        normalise_head(y, band.part == QUERIES ? op->query_norm : op->key_norm);
    if (NORMED_VALUES && band.part == VALUES)
        normalise_head(y, NULL);
    for (int v = 0; ROTARY && band.part != VALUES && v < vectors; v++)
        y[v] = turn(y[v], load_f32(op->turns + token * SIZE + (band.row + v * LANES) % SIZE));
    if (band.part == QUERIES)
        for (int v = 0; v < vectors; v++)
            store_f32(op->queries + (int64_t)token * QUERY_ROWS + band.row + v * LANES, y[v]);
    else
        for (int v = 0; v < vectors; v += QUANTISED_KV ? KV_BLOCK / LANES : 1)
            store_in_page(op, band.part, token, band.row + v * LANES, y + v);
}

KERNEL void project_qkv(const Operands *op, Worker *worker) {
    const int count = *op->count;
    if (count == 1) { // Memory would be idle during the first phase.
        const Band first = find_band(op, BANDS * worker->thread / worker->threads);
        prefetch_range(find_panel(first.matrix, first.row / PANEL), PREFETCH_BYTES);
    }
    for_each_task(row, worker, count) { prepare_input(op, row, op->x + row * COLUMNS); }
    barrier(worker);

    _Alignas(CACHE_LINE) PanelSums sums[BAND / PANEL][TOKEN_BLOCK];
    for_each_task(task, worker, (int64_t)CEIL_DIV(count, TOKEN_BLOCK) * BANDS) {
        const int first = task / BANDS * TOKEN_BLOCK, tokens = MIN(TOKEN_BLOCK, count - first);
        const Band band = find_band(op, task % BANDS);
        const Inputs inputs = inputs_from(op, first);
        for (int panel = 0; panel < BAND / PANEL; panel++)
            apply_panel(band.matrix, 0, band.row / PANEL + panel, inputs, tokens, sums[panel]);
        for (int t = 0; t < tokens; t++) {
            vf32 y[BAND / LANES];
            for (int v = 0; v < BAND / LANES; v++)
                y[v] = load_f32(sums[v / VECTORS][t] + v % VECTORS * LANES);
            finish_band(op, band, first + t, y);
        }
    }
}
