// A sequence's recurrent state, in quartets: [VALUE_HEADS, KEY_SIZE / 4, VALUE_SIZE] of them, and
// then its last inputs, [EARLIER, CHANNELS / 4]. Those are a ring, with position p in row
// p % EARLIER.
#include "common.wgsl"

#view states: vec4f
#view x: vec4f
#view convolved: vec4f

const EARLIER = TAPS - 1;
const CHANNEL_QUARTETS = CHANNELS / 4;
const KEY_QUARTETS = KEY_SIZE / 4;
const VALUES_START = 2 * KEY_HEADS * KEY_QUARTETS;

fn state_start(token: u32) -> u32 {
    return u32(op.sequences[token]) * (op.elements / 4) + op.first / 4;
}

fn kept_input(token: u32, position: u32) -> u32 {
    let ring = state_start(token) + VALUE_HEADS * KEY_QUARTETS * VALUE_SIZE;
    return ring + position % max(EARLIER, 1) * CHANNEL_QUARTETS;
}
