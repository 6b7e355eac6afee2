// Embeds tokens: a block for each, and a thread for each group of 32 columns.
#include "common.h"
#include "tables.h"

template <typename Format>
INLINE void add_group(float (&sums)[GROUP], const uint8_t *table, int row, int group, float scale) {
    Format slot;
    slot.load(table + int64_t(row / TILE_ROWS) * Format::TILE_BYTES, group / 4, row % TILE_ROWS / 2,
              group % 4);
    UNROLL for (int i = 0; i < GROUP; i++) {
        sums[i] += scale * (row % 2 ? slot.value(1, i) : slot.value(0, i));
    }
}

KERNEL void __launch_bounds__(THREADS) lookup(const Operands op) {
    await_inputs();
    const int64_t token = blockIdx.x;
    if (token >= *op.count)
        return;
    const int id = max(op.tokens[token], 0); // A failed draw may be fed on before the host sees it.
    for (int group = threadIdx.x; group < GROUPS; group += THREADS) {
        float sums[GROUP] = {};
        add_group<FORMAT>(sums, op.table, id, group, op.scale);
        if constexpr (POSITIONED)
            add_group<POSITION_FORMAT>(sums, op.position_table, op.positions[token], group, 1);

        float *out = op.out + token * COLUMNS + group * GROUP;
        UNROLL for (int i = 0; i < GROUP; i += 4) {
            if (COLUMNS % GROUP == 0) {
                *reinterpret_cast<float4 *>(out + i) = {sums[i], sums[i + 1], sums[i + 2],
                                                        sums[i + 3]};
            } else {
                UNROLL for (int j = i; j < i + 4 && group * GROUP + j < COLUMNS; j++) out[j] =
                    sums[j];
            }
        }
    }
}
