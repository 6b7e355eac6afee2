// Publishes how many pairs a step has, or that they do not fit. The count is two words.

// After an overflow there are no pairs until the host has made room, so later kernels do no work.
fn publish_pairs(low: u32, high: u32) {
    if (op.state[0].overflow == 0) {
        op.state[0].pairs_needed = array(low, high);
        op.state[0].overflow = i32(high > 0 || low > op.pair_capacity);
    }
    op.state[0].pairs = select(0, i32(low), op.state[0].overflow == 0);
}
