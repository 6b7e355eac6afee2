// A token's row of the table, and its position's. A workgroup has a token; a thread, four columns.
//
// A launch has `op.tiles` tiles of the table from `op.first_tile` on, and skips other tokens.
#include "tiles.wgsl"

fn load_row(matrix: u32, row: u32, column: u32) -> vec4f {
    let slot = slot_at(matrix, row / TILE_ROWS, column / 32, row / 4 % QUADS);
    return transpose(load_weights(matrix, slot, column / 4 % 8))[row % 4];
}

fn lookup() {
    let token = block.x;
    if (token >= u32(op.count[0])) { return; }
    let row = u32(max(op.tokens[token], 0)) - op.first_tile * TILE_ROWS;
    if (row >= op.tiles * TILE_ROWS) { return; }

    for (var column = 4 * thread; column < COLUMNS; column += 4 * THREADS) {
        var values = op.scale * load_row(0, row, column);
#if ROWS1
        values += load_row(1, u32(op.positions[token]), column);
#endif
        #unroll
        for (var i = 0u; i < 4; i++) {
            if (column + i < COLUMNS) { op.out[token * COLUMNS + column + i] = values[i]; }
        }
    }
}
