// The recurrence of the gated delta rule, one token after another.
//
// Each element of a value has its own row of the state, which no other's depends on. A thread keeps
// one in its registers. Workgroup (x, y) has THREADS of them, for the chunk that starts at token x.
#include "recurrence.wgsl"

#view convolved_elements: f32 = convolved

// A series stands in where `1 + small` would round too much.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1 - small * (0.5 - small * (1.0 / 3 - small * 0.25)));
    return max(x, 0) + select(log(1 + small), series, small < 0.03);
}

fn run_row(start: u32, end: u32, column: u32) {
    let head = column / VALUE_SIZE;
    let row = state_start(start) + head * KEY_QUARTETS * VALUE_SIZE + column % VALUE_SIZE;
    var state: array<vec4f, KEY_QUARTETS>;
    if (op.positions[start] > 0) {
        #unroll
        for (var i = 0u; i < KEY_QUARTETS; i++) { state[i] = op.states[row + i * VALUE_SIZE]; }
    }
    for (var token = start; token < end; token++) {
        let query = token * CHANNEL_QUARTETS + head % KEY_HEADS * KEY_QUARTETS;
        let key = query + KEY_HEADS * KEY_QUARTETS;
        let rise = softplus(op.steps[token * VALUE_HEADS + head] + op.step_biases[head]);
        let decay = exp(op.rates[head] * rise);
        let strength = sigmoid_of(vec4f(op.strengths[token * VALUE_HEADS + head])).x;

        var recalled = vec4f();
        #unroll
        for (var i = 0u; i < KEY_QUARTETS; i++) { recalled += state[i] * op.convolved[key + i]; }
        let value = op.convolved_elements[token * CHANNELS + 4 * VALUES_START + column];
        let correction = strength * (value - decay * sum_of(recalled));
        var out = vec4f();
        #unroll
        for (var i = 0u; i < KEY_QUARTETS; i++) {
            state[i] = decay * state[i] + correction * op.convolved[key + i];
            out += state[i] * op.convolved[query + i];
        }
        op.out[token * VALUE_HEADS * VALUE_SIZE + column] = sum_of(out);
    }
    #unroll
    for (var i = 0u; i < KEY_QUARTETS; i++) { op.states[row + i * VALUE_SIZE] = state[i]; }
}

fn delta_rule() {
    let count = u32(op.count[0]);
    let start = block.x;
    if (start >= count || (start > 0 && op.sequences[start - 1] == op.sequences[start])) { return; }
    var end = start + 1;
    while (end < count && op.sequences[end] == op.sequences[start]) { end++; }

    let column = block.y * THREADS + thread;
    if (column < VALUE_HEADS * VALUE_SIZE) { run_row(start, end, column); }

    // The chunk's last inputs are kept. Only the launch before reads the older ones.
    for (var token = end - min(end - start, EARLIER); token < end; token++) {
        let kept = kept_input(token, u32(op.positions[token]));
        for (var i = column; i < CHANNEL_QUARTETS; i += blocks.y * THREADS) {
            op.states[kept + i] = op.x[token * CHANNEL_QUARTETS + i];
        }
    }
}
