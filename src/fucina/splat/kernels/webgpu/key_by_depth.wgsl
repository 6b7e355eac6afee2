// Keys pairs, which have been sorted by splat, by their depth. A pair's value is its place.

fn key_by_depth() {
    let i = i32(block.x * THREADS + thread);
    if (i >= op.state[0].pairs) { return; }
    op.keys[i] = op.depth_keys[op.pair_splats[i]];
    op.values[i] = i;
}
