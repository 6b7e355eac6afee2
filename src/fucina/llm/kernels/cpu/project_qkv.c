// A norm and the three matrices of attention, in the two phases of `product.c`. A task turns its
// panel's queries or keys, and writes keys and values straight into their pages.
#include "multiply.h"
#include "pages.h"

enum {
    QUERY_ROWS = HEADS * SIZE,
    KV_ROWS = KV_HEADS * SIZE,
    QUERY_PANELS = CEIL_DIV(QUERY_ROWS, PANEL),
    KV_PANELS = CEIL_DIV(KV_ROWS, PANEL),
    PANELS = QUERY_PANELS + 2 * KV_PANELS,
    QUERIES = VALUES + 1,
};
_Static_assert(SIZE % LANES == 0, "a vector must not straddle two heads");

typedef struct {
    int part, panel;
    Matrix matrix;
} Source;

INLINE Source source_of(const Operands *op, int panel) {
    if (panel < QUERY_PANELS)
        return (Source){QUERIES, panel, {op->query, op->query_bias, QUERY_ROWS, QUERY_LAYOUT}};
    panel -= QUERY_PANELS;
    if (panel < KV_PANELS)
        return (Source){KEYS, panel, {op->key, op->key_bias, KV_ROWS, KEY_LAYOUT}};
    return (Source){VALUES, panel - KV_PANELS, {op->value, op->value_bias, KV_ROWS, VALUE_LAYOUT}};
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

// Stores LANES elements of one token, from row `row` of their matrix on.
INLINE void store_part(const Operands *op, int part, int token, int row, vf32 y) {
    const int head = row / SIZE, element = row % SIZE;
    if (ROTARY && part != VALUES)
        y = turn(y, load_f32(op->turns + (int64_t)token * SIZE + element));
    if (part == QUERIES) {
        store_f32(op->queries + (int64_t)token * QUERY_ROWS + row, y);
        return;
    }
    KV stored[LANES];
    if (sizeof(KV) == sizeof(half))
        store_f16(stored, y);
    else
        store_f32((float *)stored, y);
    const int position = op->positions[token], slot = position % PAGE;
    KV *page = op->pool + head_page(op, pages_of(op, token)[position / PAGE], part, head);
    if (part == VALUES)
        memcpy(page + slot * SIZE + element, stored, sizeof stored);
    else
        for_each_lane(i) page[(element + i) * PAGE + slot] = stored[i];
}

KERNEL void project_qkv(const Operands *op, Worker *worker) {
    const int count = *op->count;
    if (count == 1) { // Memory would be idle during the first phase.
        const Source first = source_of(op, PANELS * worker->thread / worker->threads);
        prefetch_range(find_panel(first.matrix, first.panel), PREFETCH_BYTES);
    }
    for_each_task(row, worker, count) { prepare_input(op, row, op->x + row * COLUMNS); }
    barrier(worker);

    _Alignas(CACHE_LINE) PanelSums sums[TOKEN_BLOCK];
    for_each_task(task, worker, (int64_t)CEIL_DIV(count, TOKEN_BLOCK) * PANELS) {
        const int first = task / PANELS * TOKEN_BLOCK, tokens = MIN(TOKEN_BLOCK, count - first);
        const Source source = source_of(op, task % PANELS);
        apply_panel(source.matrix, 0, source.panel, inputs_from(op, first), tokens, sums);
        const int row = source.panel * PANEL, width = MIN(PANEL, source.matrix.rows - row);
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < width; i += LANES)
                store_part(op, source.part, first + t, row + i, load_f32(sums[t] + i));
    }
}
