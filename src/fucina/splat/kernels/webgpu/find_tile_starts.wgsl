// Finds where each tile's pairs begin among the sorted ones. The next tile's start is its end.

fn find_tile_starts() {
    let tile = block.x * THREADS + thread;
    if (tile > op.tiles) { return; }
    var low = 0;
    var high = op.state[0].pairs;
    while (low < high) {
        let middle = low + ((high - low) >> 1);
        let before = op.tile_keys[middle] < tile;
        low = select(low, middle + 1, before);
        high = select(middle, high, before);
    }
    op.tile_starts[tile] = low;
}
