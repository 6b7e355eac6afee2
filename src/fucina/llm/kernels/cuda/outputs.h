// What becomes of a product's sums, two neighbouring rows at a time.
//
// A product has one matrix; or, if GATED, a second as its gate; or, if QKV, three side by side,
// of which a block works on one. If PAGED, the second and third give keys and values for the pool.
#pragma once

#include "tables.h"

using Format0 = FORMAT0;
using Format1 = FORMAT1;
using Format2 = FORMAT2;

template <typename A, typename B> constexpr bool SAME = false;
template <typename A> constexpr bool SAME<A, A> = true;

enum Activation { identity, silu, gelu_tanh, sigmoid, clamped_swiglu };

// A block's matrix, and its tiles [first_tile, end_tile) of that.
struct Share {
    int matrix, rows, first_tile, end_tile;
    const uint8_t *weights;
    const float *bias;

    METHOD Share(const Operands &op, int block, int tiles) {
        const int blocks0 = CEIL_DIV(ROWS0, tiles * TILE_ROWS);
        const int blocks1 = CEIL_DIV(ROWS1, tiles * TILE_ROWS);
        matrix = QKV ? (block >= blocks0) + (block >= blocks0 + blocks1) : 0;
        rows = pick(ROWS0, ROWS1, ROWS2);
        first_tile = (block - pick(0, blocks0, blocks0 + blocks1)) * tiles;
        end_tile = min(first_tile + tiles, CEIL_DIV(rows, TILE_ROWS));
        weights = pick(op.weights0, op.weights1, op.weights2);
        bias = BIASED0 || BIASED1 || BIASED2 ? pick(op.bias0, op.bias1, op.bias2) : nullptr;
    }

    template <typename T> METHOD T pick(T first, T second, T third) const {
        return matrix == 0 ? first : matrix == 1 ? second : third;
    }
};

// Calls `Work<Format, GateFormat>::run` for the share's format. Equal formats share their code.
template <template <typename, typename> class Work>
INLINE void run_for_format(const Operands &op, const Share &share) {
    if constexpr (QKV && !SAME<Format1, Format0>) {
        if (share.matrix == 1)
            return Work<Format1, Format1>::run(op, share);
    }
    if constexpr (QKV && !SAME<Format2, Format0>) {
        if (share.matrix == 2)
            return Work<Format2, Format2>::run(op, share);
    }
#if GATED
    Work<Format0, Format1>::run(op, share);
#else
    Work<Format0, Format0>::run(op, share);
#endif
}

template <typename Format>
INLINE const uint8_t *tile_bytes(const uint8_t *weights, int expert, int tile) {
    return weights + (int64_t(expert) * CEIL_DIV(ROWS0, TILE_ROWS) + tile) * Format::TILE_BYTES;
}

// Returns the element of the pool at which a token's key for the first head starts.
INLINE int64_t pool_slot(const Operands &op, int token) {
    if constexpr (!PAGED)
        return 0;
    const int position = op.positions[token];
    const int64_t page = op.page_table[op.sequences[token] * op.table_pages + position / PAGE];
    return ((page * op.layers + op.layer) * 2 * KV_HEADS * PAGE + position % PAGE) * HEAD_SIZE;
}

// The next two are apart from `finish` so that their loads can be issued well before it.

struct Biases {
    float2 own = {}, gate = {};

    METHOD Biases(const Operands &op, const Share &share, int row, int expert) {
        const int start = ROUTED ? expert * ROWS0 : 0;
        const int first = start + min(row, share.rows - 1);
        const int second = start + min(row + 1, share.rows - 1);
        if (share.bias)
            own = make_float2(share.bias[first], share.bias[second]);
        if constexpr (GATED && BIASED1)
            gate = make_float2(op.bias1[first], op.bias1[second]);
    }
};

INLINE float2 load_turn(const Operands &op, const Share &share, int token, int row) {
    if (!TURNED || share.matrix == 2)
        return make_float2(1, 0);
    return *reinterpret_cast<const float2 *>(op.turns + token * HEAD_SIZE + row % HEAD_SIZE);
}

INLINE float activate(float x) {
    if constexpr (ACTIVATION == identity)
        return x;
    if constexpr (ACTIVATION == sigmoid)
        return __fdividef(1, 1 + __expf(-x));
    const float inner = ACTIVATION == silu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return __fdividef(x, 1 + __expf(-inner));
}

// The comparisons let a NaN through, which `fminf` would not.
INLINE float apply_gate(float gate, float up) {
    if constexpr (ACTIVATION != clamped_swiglu)
        return up * activate(gate);
    gate = gate > 7 ? 7 : gate, up = up > 7 ? 7 : up < -7 ? -7 : up;
    return (up + 1) * __fdividef(gate, 1 + __expf(-1.702f * gate));
}

// An infinity becomes a NaN, so that a cap does not hide it.
INLINE float soft_cap(float x, float cap) { return cap * tanhf(x / cap) + 0 * x; }

struct Destination {
    int out_row;
    float scale;
    int64_t pool_slot;
};

// Rows `row` and `row + 1` of a share, for one token.
struct Sums {
    float2 own, gate;
};

INLINE void finish(const Operands &op, const Share &share, const Destination &to, int row,
                   Sums sums, const Biases &biases, float2 turn) {
    if (row >= share.rows)
        return;
    float2 y = make_float2(sums.own.x + biases.own.x, sums.own.y + biases.own.y);
    if constexpr (GATED)
        y = make_float2(apply_gate(sums.gate.x + biases.gate.x, y.x),
                        apply_gate(sums.gate.y + biases.gate.y, y.y));
    else
        y = make_float2(activate(y.x), activate(y.y));
    if constexpr (TURNED)
        y = rotate(y, turn);

    if (PAGED && share.matrix > 0) {
        const int head = (share.matrix - 1) * KV_HEADS + row / HEAD_SIZE;
        return store_pair(op.pool + to.pool_slot + head * PAGE * HEAD_SIZE + row % HEAD_SIZE, y);
    }
    // Each element has one writer, so an atomic sum is repeatable. It spares a wait for memory.
    float *out =
        op.out + int64_t(to.out_row) * OUT_WIDTH + share.pick(0, ROWS0, ROWS0 + ROWS1) + row;
    y = make_float2(to.scale * y.x, to.scale * y.y);
    if constexpr (CAP > 0)
        y = make_float2(soft_cap(y.x, CAP), soft_cap(y.y, CAP));
    if constexpr (ROWS0 % 2 == 0) {
        ACCUMULATE ? add_to_pair(reinterpret_cast<float2 *>(out), y) : store_pair(out, y);
    } else {
        out[0] = y.x + (ACCUMULATE ? out[0] : 0);
        if (row + 1 < ROWS0)
            out[1] = y.y + (ACCUMULATE ? out[1] : 0);
    }
}
