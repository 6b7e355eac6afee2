// A sequence's recurrent state: a matrix [VALUE_SIZE][KEY_SIZE] for each value head, and then its
// last inputs, [EARLIER][CHANNELS]. Those are a ring, with position p in row p % EARLIER.
#pragma once

#include "common.h"

constexpr int EARLIER = TAPS - 1, VALUES_START = 2 * KEY_HEADS * KEY_SIZE;

template <typename T> INLINE T *state_of(T *states, const Operands &op, int sequence) {
    return states + sequence * op.elements + op.first;
}

template <typename T> INLINE T *input_at(T *state, int position) {
    return state + VALUE_HEADS * VALUE_SIZE * KEY_SIZE + position % MAX(EARLIER, 1) * CHANNELS;
}
