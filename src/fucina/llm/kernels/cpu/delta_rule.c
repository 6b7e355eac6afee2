// The gated delta rule, in two phases. First a task convolves some heads of one token. Then a task
// walks one sequence's tokens in order, with one strip of a head's state: the columns of a state do
// not meet, and a strip stays in the first-level cache. A token takes the same steps wherever its
// chunk starts, so chunking does not change the bits.
//
// A sequence's state is its last inputs, [TAIL][CHANNELS], then
// [VALUE_HEADS][STRIPS][KEY_SIZE][STRIP].
#include "simd.h"

enum {
    TAIL = TAPS - 1,
    KEY_CHANNELS = KEY_HEADS * KEY_SIZE,
    STRIP_VECTORS = VALUE_SIZE % (4 * LANES) == 0 ? 4 : 1,
    STRIP = STRIP_VECTORS * LANES,
    STRIPS = VALUE_SIZE / STRIP,
};
_Static_assert(KEY_SIZE % LANES == 0 && VALUE_SIZE % LANES == 0, "heads are whole vectors");

// The tokens of one sequence.
typedef struct {
    int first, end;
} Run;

INLINE float *state_of(const Operands *op, int token) {
    return op->states + op->sequences[token] * op->state_width + op->first;
}

// The input `back` positions before a token: in this step, in the tail, or NULL before position 0.
INLINE const float *earlier_input(const Operands *op, int token, int back) {
    int within = 0;
    while (within < back && within < token &&
           op->sequences[token - within - 1] == op->sequences[token])
        within++;
    if (within == back)
        return op->x + (int64_t)(token - back) * CHANNELS;
    return back > op->positions[token] ? NULL
                                       : state_of(op, token) + (TAIL + within - back) * CHANNELS;
}

// Fills `size` channels of a token's row of `convolved`. Returns the sum of their squares.
INLINE float convolve(const Operands *op, const float *const *inputs, int first, int size,
                      float *row) {
    vf32 squares = {0};
    for (int c = first; c < first + size; c += LANES) {
        vf32 sum = {0};
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            if (inputs[tap])
                sum = fma_f32(load_f32(inputs[tap] + c), load_f32(op->filters + tap * CHANNELS + c),
                              sum);
        }
        const vf32 y = sum / (1.0f + exp_f32(-sum));
        squares = fma_f32(y, y, squares);
        store_f32(row + c, y);
    }
    return sum_lanes(squares);
}

// One query head and one key head, each scaled to length 1, and the values that go with them.
static void prepare_heads(const Operands *op, int token, int head) {
    enum { VALUE_SHARE = VALUE_HEADS / KEY_HEADS * VALUE_SIZE };
    const float *inputs[TAPS];
    for (int tap = 0; tap < TAPS; tap++)
        inputs[tap] = earlier_input(op, token, TAIL - tap);
    float *row = op->convolved + (int64_t)token * CHANNELS;
    for (int first = head * KEY_SIZE; first < 2 * KEY_CHANNELS; first += KEY_CHANNELS) {
        const float inverse = 1 / sqrtf(convolve(op, inputs, first, KEY_SIZE, row) + 1e-6f);
        for (int c = first; c < first + KEY_SIZE; c += LANES)
            store_f32(row + c, load_f32(row + c) * inverse);
    }
    convolve(op, inputs, 2 * KEY_CHANNELS + head * VALUE_SHARE, VALUE_SHARE, row);
}

// Oldest first, since a short chunk keeps some of the old tail.
static void keep_tail(const Operands *op, Run run) {
    for (int i = 0; i < TAIL; i++) {
        const float *input = earlier_input(op, run.end - 1, TAIL - 1 - i);
        if (input) // Else it is before position 0, and is never read.
            memcpy(state_of(op, run.first) + i * CHANNELS, input, CHANNELS * sizeof *input);
    }
}

static void advance_strip(const Operands *op, int64_t token, int head, int column, float *strip) {
    const float *row = op->convolved + token * CHANNELS;
    const float *query = row + head % KEY_HEADS * KEY_SIZE, *key = query + KEY_CHANNELS;
    const float step = op->steps[token * VALUE_HEADS + head] + op->step_biases[head];
    const float decay = expf(op->rates[head] * (step > 20 ? step : log1pf(expf(step))));
    const float share = 1 / (1 + expf(-op->strengths[token * VALUE_HEADS + head]));

    vf32 recalled[STRIP_VECTORS] = {0}, corrections[STRIP_VECTORS], out[STRIP_VECTORS] = {0};
    for (int k = 0; k < KEY_SIZE; k++) {
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            recalled[v] =
                fma_f32(load_f32(strip + k * STRIP + v * LANES), splat_f32(key[k]), recalled[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        const vf32 value = load_f32(row + 2 * KEY_CHANNELS + column + v * LANES);
        corrections[v] = share * (value - decay * recalled[v]);
    }
    for (int k = 0; k < KEY_SIZE; k++) {
        const vf32 key_element = splat_f32(key[k]), query_element = splat_f32(query[k]);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            float *cell = strip + k * STRIP + v * LANES;
            const vf32 updated = fma_f32(key_element, corrections[v], decay * load_f32(cell));
            store_f32(cell, updated);
            out[v] = fma_f32(updated, query_element, out[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        store_f32(op->out + token * VALUE_HEADS * VALUE_SIZE + column + v * LANES,
                  out[v] * (1 / sqrtf(KEY_SIZE)));
    }
}

KERNEL void delta_rule(const Operands *op, Worker *worker) {
    const int count = *op->count;
    for_each_task(task, worker, (int64_t)count * KEY_HEADS) {
        prepare_heads(op, task / KEY_HEADS, task % KEY_HEADS);
    }
    int starts[count + 1], runs = 0;
    for (int token = 0; token < count; token++)
        if (token == 0 || op->sequences[token] != op->sequences[token - 1])
            starts[runs++] = token;
    starts[runs] = count;
    barrier(worker);

    // Runs vary fastest, so that each thread's share has its part of a long one.
    for_each_task(task, worker, (int64_t)runs * (VALUE_HEADS * STRIPS + 1)) {
        const Run run = {starts[task % runs], starts[task % runs + 1]};
        const int index = task / runs;
        if (index == VALUE_HEADS * STRIPS) {
            keep_tail(op, run);
            continue;
        }
        float *strip = state_of(op, run.first) + TAIL * CHANNELS + index * KEY_SIZE * STRIP;
        if (op->positions[run.first] == 0)
            memset(strip, 0, KEY_SIZE * STRIP * sizeof *strip);
        for (int token = run.first; token < run.end; token++)
            advance_strip(op, token, index / STRIPS, index * STRIP, strip);
    }
}
