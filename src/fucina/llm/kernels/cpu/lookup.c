// Embeddings, read out of the same panels that a tied head multiplies by. A task is a token.
#include "panel.h"

INLINE void add_row(Layout layout, const uint8_t *table, int row, float scale, float *out) {
    const uint8_t *panel = table + row / PANEL * panel_bytes(layout);
    const int v = row % PANEL / LANES, lane = row % LANES;
    if (!layout.bits) {
        for (int column = 0; column < COLUMNS; column++) {
            const int offset = (column * PANEL + v * LANES) * element_bytes(layout.element);
            out[column] += scale * load_elements(layout.element, panel + offset)[lane];
        }
        return;
    }
    for (int s = 0; s < COLUMNS / SLICE; s++) {
        PackedSlice slice;
        find_slice(layout, panel, s, &slice);
        for (int quad = 0; quad < QUADS; quad++) {
            const Factors factors = unpack_factors(layout, &slice, 4 * quad / layout.group, v);
            const uint32_t codes = unpack_codes(layout, &slice, quad, v)[lane];
            for (int i = 0; i < 4; i++) {
                const uint8_t code = codes >> 8 * i;
                const int steps = is_signed(layout) ? (int8_t)code : code - zero_code(layout);
                out[s * SLICE + column_of(layout, quad, i)] +=
                    scale * (factors.scale[lane] * (float)steps + factors.minimum[lane]);
            }
        }
    }
}

KERNEL void lookup(const Operands *op, Worker *worker) {
    for_each_task(token, worker, *op->count) {
        float *out = op->out + token * COLUMNS;
        memset(out, 0, COLUMNS * sizeof *out);
        add_row(TABLE_LAYOUT, op->table, MAX(op->tokens[token], 0), SCALE, out);
        if (POSITIONS)
            add_row(POSITION_LAYOUT, op->position_table, op->positions[token], 1, out);
    }
}
