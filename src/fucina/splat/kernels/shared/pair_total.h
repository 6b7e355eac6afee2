// Publishes how many pairs a step has, or that they do not fit.
#pragma once

// After an overflow there are no pairs until the host has made room, so later kernels do no work.
INLINE void publish_pairs(State *state, int64_t needed, int64_t capacity) {
    if (!state->overflow) {
        state->pairs_needed = needed;
        state->overflow = needed > capacity;
    }
    state->pairs = state->overflow ? 0 : (int32_t)needed;
}
