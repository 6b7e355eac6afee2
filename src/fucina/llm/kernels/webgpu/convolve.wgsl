// The part of the gated delta rule that no token's state depends on: the convolution, and the norms
// of queries and keys.
//
// Workgroup (x, y) has head y of token x, counting through the queries, keys and values. A thread
// has four of its channels.
#include "recurrence.wgsl"
#include "reduce.wgsl"

#view filters: vec4f

fn earlier_input(token: u32, ago: u32, quartet: u32) -> vec4f {
    let position = u32(op.positions[token]);
    if (position < ago) { return vec4f(); }
    if (token >= ago && op.sequences[token - ago] == op.sequences[token]) {
        return op.x[(token - ago) * CHANNEL_QUARTETS + quartet];
    }
    return op.states[kept_input(token, position - ago) + quartet];
}

fn convolve() {
    let token = block.x;
    let head = block.y;
    if (token >= u32(op.count[0])) { return; }
    let is_value = head >= 2 * KEY_HEADS;
    let value_start = VALUES_START + (head - 2 * KEY_HEADS) * (VALUE_SIZE / 4);
    let quartet = select(head * KEY_QUARTETS, value_start, is_value) + thread;
    let within = thread < select(u32(KEY_QUARTETS), VALUE_SIZE / 4, is_value);

    var sums = vec4f();
    for (var tap = 0u; tap < TAPS && within; tap++) {
        let input = earlier_input(token, EARLIER - tap, quartet);
        sums += op.filters[tap * CHANNEL_QUARTETS + quartet] * input;
    }
    sums *= sigmoid_of(sums);
    let norm = inverseSqrt(sum_of(workgroup_sum(sums * sums)) + 1e-6);
    if (!is_value) { sums *= norm * select(1, inverseSqrt(f32(KEY_SIZE)), head < KEY_HEADS); }
    if (within) { op.convolved[token * CHANNEL_QUARTETS + quartet] = sums; }
}
