// The recurrence of the gated delta rule, one token after another, with the state in registers.
//
// Each element of a value has its own row of the state, which no other's depends on. Block (x, y,
// z) takes ROWS of them in head y, for the chunks whose first token is z modulo the grid's depth.
// Eight lanes share a row: a lane has four neighbours in each 32 elements of the key.
#include "recurrence.h"

constexpr int LANES = 8, ROWS = THREADS / LANES, QUADS = CEIL_DIV(KEY_SIZE, 4 * LANES);
constexpr int PADDED_SIZE = 4 * LANES * QUADS;

// What the block needs of up to TOKENS tokens. Heads are padded with zeros.
struct __align__(16) Stage {
    float queries[TOKENS][PADDED_SIZE], keys[TOKENS][PADDED_SIZE], values[TOKENS][ROWS];
    float2 gates[TOKENS]; // Decay and strength.

    METHOD void load(const Operands &op, int64_t first, int tokens) {
        const float *convolved = op.convolved + first * CHANNELS;
        const float *query = convolved + blockIdx.y % KEY_HEADS * KEY_SIZE;
        _Pragma("unroll 8") for (int i = threadIdx.x; i < tokens * PADDED_SIZE; i += THREADS) {
            const int token = i / PADDED_SIZE, element = i % PADDED_SIZE;
            const float *at = query + token * CHANNELS + element;
            queries[token][element] = element < KEY_SIZE ? __ldcg(at) : 0;
            keys[token][element] = element < KEY_SIZE ? __ldcg(at + KEY_HEADS * KEY_SIZE) : 0;
        }
        const float *value = convolved + VALUES_START + blockIdx.y * VALUE_SIZE;
        for (int i = threadIdx.x; i < tokens * ROWS; i += THREADS) {
            const int token = i / ROWS, row = blockIdx.x * ROWS + i % ROWS;
            values[token][i % ROWS] = row < VALUE_SIZE ? __ldcg(value + token * CHANNELS + row) : 0;
        }
        const float2 *all_gates = reinterpret_cast<const float2 *>(op.gates);
        if (threadIdx.x < tokens)
            gates[threadIdx.x] = all_gates[(first + threadIdx.x) * VALUE_HEADS + blockIdx.y];
    }
};

// A lane's part of a row of the state.
class Row {
    float state[4 * QUADS] = {};

    static METHOD int element_of(int i) {
        return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4;
    }

    static METHOD void read(float (&part)[4 * QUADS], const float *whole, int size) {
        UNROLL for (int i = 0; i < 4 * QUADS; i += 4) {
            float4 quad = {};
            if (size == PADDED_SIZE || element_of(i) < size)
                quad = *reinterpret_cast<const float4 *>(whole + element_of(i));
            part[i] = quad.x, part[i + 1] = quad.y, part[i + 2] = quad.z, part[i + 3] = quad.w;
        }
    }

    // Four sums side by side, since the next token waits for this one.
    METHOD float dot(const float (&part)[4 * QUADS]) const {
        float sums[4] = {};
        UNROLL for (int i = 0; i < 4 * QUADS; i++) sums[i % 4] =
            fmaf(part[i], state[i], sums[i % 4]);
        return warp_sum<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

  public:
    METHOD void load(const float *row) { read(state, row, KEY_SIZE); }

    METHOD void store(float *row) const {
        UNROLL for (int i = 0; i < 4 * QUADS; i += 4) {
            if (element_of(i) < KEY_SIZE)
                *reinterpret_cast<float4 *>(row + element_of(i)) =
                    make_float4(state[i], state[i + 1], state[i + 2], state[i + 3]);
        }
    }

    // Takes a token in, and returns its output. Every rounding is spelt out, so that a token gives
    // the same bits wherever it stands in an unrolled loop.
    METHOD float advance(const Stage &stage, int token) {
        float key[4 * QUADS], query[4 * QUADS];
        read(key, stage.keys[token], PADDED_SIZE), read(query, stage.queries[token], PADDED_SIZE);
        const float decay = stage.gates[token].x, value = stage.values[token][threadIdx.x / LANES];
        const float correction = stage.gates[token].y * fmaf(-decay, dot(key), value);
        UNROLL for (int i = 0; i < 4 * QUADS; i++) {
            state[i] = fmaf(key[i], correction, decay * state[i]);
        }
        return dot(query);
    }
};

// Keeps the last inputs of the chunk [start, end). Only the launch before reads the older ones.
INLINE void keep_inputs(const Operands &op, float *state, int start, int end) {
    const int block = blockIdx.y * gridDim.x + blockIdx.x, stride = gridDim.x * gridDim.y * THREADS;
    for (int token = max(start, end - EARLIER); token < end; token++) {
        float *kept = input_at(state, op.positions[token]);
        for (int channel = block * THREADS + threadIdx.x; channel < CHANNELS; channel += stride)
            kept[channel] = op.x[int64_t(token) * CHANNELS + channel];
    }
}

// Returns how many of the TOKENS tokens from `first` on are the sequence's. Every warp agrees.
INLINE int tokens_from(const Operands &op, int first, int sequence) {
    const int token = first + lane_index();
    const bool ours = lane_index() < TOKENS && token < *op.count && op.sequences[token] == sequence;
    return __popc(__ballot_sync(ALL_LANES, ours));
}

INLINE void run_chunk(const Operands &op, int start) {
    __shared__ Stage stage;
    const int sequence = op.sequences[start], index = blockIdx.x * ROWS + threadIdx.x / LANES;
    const int column = blockIdx.y * VALUE_SIZE + index;
    float *state = state_of(op.states, op, sequence);
    Row row;
    if (index < VALUE_SIZE && op.positions[start] > 0)
        row.load(state + column * KEY_SIZE);

    int first = start;
    while (const int tokens = tokens_from(op, first, sequence)) {
        stage.load(op, first, tokens);
        __syncthreads(); // The stage is whole.
        _Pragma("unroll 2") for (int token = 0; token < tokens; token++) {
            const float out = row.advance(stage, token);
            if (index < VALUE_SIZE && threadIdx.x % LANES == 0)
                op.out[int64_t(first + token) * VALUE_HEADS * VALUE_SIZE + column] = out;
        }
        __syncthreads(); // No warp still reads it when the next tokens, or chunk, come in.
        first += tokens;
    }
    if (index < VALUE_SIZE)
        row.store(state + column * KEY_SIZE);
    keep_inputs(op, state, start, first);
}

KERNEL void __launch_bounds__(THREADS, 4) delta_rule(const Operands op) {
    const int count = *op.count;
    await_inputs();
    for (int token = blockIdx.z; token < count; token += gridDim.z) {
        if (token == 0 || op.sequences[token] != op.sequences[token - 1])
            run_chunk(op, token);
    }
}
