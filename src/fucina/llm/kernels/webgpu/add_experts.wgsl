// Mixes the outputs of a token's experts. Workgroup (x, y) has token x, and a thread a column.

fn add_experts() {
    let token = block.x;
    let column = block.y * THREADS + thread;
    if (token >= u32(op.count[0]) || column >= op.width) { return; }
    var sum = 0f;
    #unroll
    for (var rank = 0u; rank < USED; rank++) {
        let assignment = token * USED + rank;
        sum += op.shares[assignment] * op.outputs[assignment * op.width + column];
    }
#if ACCUMULATE
    op.out[token * op.width + column] += op.scale * sum;
#else
    op.out[token * op.width + column] = op.scale * sum;
#endif
}
