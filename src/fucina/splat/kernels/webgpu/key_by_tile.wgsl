// Keys pairs by their tile, in the `order` that the sort by depth has found.

fn key_by_tile() {
    let i = i32(block.x * THREADS + thread);
    if (i >= op.state[0].pairs) { return; }
    let pair = op.order[i];
    op.keys[i] = u32(op.pair_tiles[pair]);
    op.values[i] = i32(op.pair_splats[pair]);
}
