// A product for one token at a time, bound by how fast memory delivers the weights.
//
// Block (x, y) takes op.tiles tiles for token y; with F32 weights, for TOKENS tokens. It stages the
// normalised input in shared memory by itself, as bytes for quantised weights. Its warps take a
// tile's strips in turn, and each keeps a ring of strips in flight, filled before the input exists.
//
// Of a mixture of experts, the GATED product has a y for each expert that a token uses. The other
// sums over those experts, as if their matrices stood side by side: its input has PARTS parts.
#include "common.h"
#include "inputs.h"
#include "outputs.h"
#include "routes.h"

constexpr int WARPS = THREADS / WARP;
constexpr int PARTS = ROUTED && !GATED ? USED : 1, ALL_STRIPS = PARTS * STRIPS;
constexpr int RING_REGISTERS = 64; // Half of a thread's.
// With the rings, this covers the gap between two launches. More only slows the launch before.
constexpr int PREFETCH_BYTES = 64 * THREADS;
constexpr int STAGED_GROUPS = TOKENS * ALL_STRIPS * 4;

// The sizes of these two keep the four quarters of a strip in different banks.
struct __align__(16) ByteGroup {
    uint32_t words[WORDS];
    float scale, sum;
    int code_sums[2]; // Of the first and the last 16.
};
struct __align__(16) FloatGroup {
    float values[GROUP + 4];
};

INLINE ByteGroup *byte_groups() { return dynamic_shared<ByteGroup>(); }
INLINE FloatGroup *float_groups() {
    return reinterpret_cast<FloatGroup *>(byte_groups() + STAGES_BYTES * STAGED_GROUPS);
}

// Four neighbouring lanes round one group. All lanes of a warp take part, `wanted` or not.
INLINE void stage_bytes(const Octet<2> &input, int octet, bool wanted) {
    constexpr float ROUNDER = 0x1.8p23f; // A sum with this has the integer in its low bits.
    const float peak = __uint_as_float(warp_max<4>(input.peak_bits()));
    const float inverse = peak > 1e-30f ? __fdividef(127, peak) : 0, scale = peak * (1.0f / 127);
    uint32_t codes[8], words[2];
    UNROLL for (int i = 0; i < 8; i++) {
        codes[i] = __float_as_uint(fmaf(input.values[i], inverse, ROUNDER));
    }
    int sum = 0;
    UNROLL for (int i = 0; i < 2; i++) {
        words[i] = __byte_perm(__byte_perm(codes[4 * i], codes[4 * i + 2], 0x40),
                               __byte_perm(codes[4 * i + 1], codes[4 * i + 3], 0x40), 0x5410);
        sum = dot_bytes(0x01010101, words[i], sum);
    }
    sum = warp_sum<2>(sum);
    const int other_sum = __shfl_xor_sync(ALL_LANES, sum, 2);
    if (!wanted)
        return;
    ByteGroup &group = byte_groups()[octet / 4];
    reinterpret_cast<uint2 *>(group.words)[octet % 4] = make_uint2(words[0], words[1]);
    if (octet % 4 == 0) {
        group.scale = scale, group.sum = scale * (sum + other_sum);
        group.code_sums[0] = sum, group.code_sums[1] = other_sum;
    }
}

INLINE void stage_floats(const Octet<2> &input, int octet) {
    UNROLL for (int i = 0; i < 8; i++) {
        float_groups()[octet / 4].values[octet % 4 * 8 + i] = input.values[i];
    }
}

// Stages the block's token `index`, whose PARTS rows start at `x`.
INLINE void stage(const float *x, int index, const Norm<2> &norm) {
    constexpr int OCTETS = PARTS * ROW_OCTETS;
    constexpr int ROUNDS = NORMED ? ROW_ROUNDS : MIN(CEIL_DIV(OCTETS, THREADS), 8);
    for (int first = 0; first < OCTETS; first += ROUNDS * THREADS) {
        Octet<2> inputs[ROUNDS] = {};
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            const int octet = first + octet_of_round(round);
            if (octet < OCTETS)
                inputs[round].load(x + octet / ROW_OCTETS * COLUMNS, octet % ROW_OCTETS);
        }
#if NORMED
        norm.apply(inputs);
#endif
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            const int octet = first + octet_of_round(round);
            if constexpr (STAGES_BYTES)
                stage_bytes(inputs[round], index * OCTETS + octet, octet < OCTETS);
            if (STAGES_FLOATS && octet < OCTETS)
                stage_floats(inputs[round], index * OCTETS + octet);
        }
    }
}

// Returns the product of one row of a slot with staged group `group`.
template <typename Format> INLINE float dot(const Format &slot, int row, int group) {
    float sum = 0;
    if constexpr (Format::QUANTISED) {
        constexpr int SPAN_WORDS = WORDS / Format::SPANS;
        const ByteGroup x = byte_groups()[group];
        UNROLL for (int span = 0; span < Format::SPANS; span++) {
            int codes = -Format::ZERO *
                        (Format::SPANS == 2 ? x.code_sums[span] : x.code_sums[0] + x.code_sums[1]);
            UNROLL for (int word = span * SPAN_WORDS; word < (span + 1) * SPAN_WORDS; word++) {
                codes = dot_bytes(slot.codes(row, word), x.words[word], codes);
            }
            sum = span ? fmaf(slot.step(row, span), codes, sum) : slot.step(row, span) * codes;
        }
        if constexpr (!Format::HAS_MINIMUM)
            return x.scale * sum;
        else if constexpr (Format::SPANS == 1)
            return x.scale * sum + slot.minimum(row, 0) * x.sum;
        else
            return x.scale * (sum + slot.minimum(row, 0) * x.code_sums[0] +
                              slot.minimum(row, 1) * x.code_sums[1]);
    } else {
        const FloatGroup &x = float_groups()[group];
        UNROLL for (int column = 0; column < GROUP; column++) {
            sum += slot.value(row, column) * x.values[column];
        }
        return sum;
    }
}

template <typename Format> INLINE void add_dots(float2 &sums, const Format &slot, int group) {
    sums.x += dot(slot, 0, group), sums.y += dot(slot, 1, group);
}

// The strips that a warp has in flight. It takes STEPS strips of each tile, in LAPS of the ring.
template <typename Format, typename GateFormat> class Ring {
    static constexpr int STEPS = CEIL_DIV(ALL_STRIPS, WARPS);
    static constexpr int STEP_REGISTERS = Format::REGISTERS + GATED * GateFormat::REGISTERS;
    static constexpr int LAPS = CEIL_DIV(STEPS, MAX(RING_REGISTERS / STEP_REGISTERS, 1));
    static constexpr int DEPTH = CEIL_DIV(STEPS, LAPS);

    const Operands &op;
    const Share &share;
    const int *experts; // [PARTS], in shared memory.
    Format own[DEPTH];
    GateFormat gate[DEPTH];

    static METHOD int strip_of(int step) { return step * WARPS + warp_index(); }
    static METHOD bool exists(int step) {
        return ALL_STRIPS == LAPS * DEPTH * WARPS || strip_of(step) < ALL_STRIPS;
    }

    METHOD void load(int place, int tile, int step) {
        if (tile >= share.end_tile || !exists(step))
            return;
        const int part = PARTS > 1 ? strip_of(step) / STRIPS : 0;
        const int strip = strip_of(step) - part * STRIPS, expert = ROUTED ? experts[part] : 0;
        const int pair = lane_index() / 4, quarter = lane_index() % 4;
        own[place].load(tile_bytes<Format>(share.weights, expert, tile), strip, pair, quarter);
        if constexpr (GATED)
            gate[place].load(tile_bytes<GateFormat>(op.weights1, expert, tile), strip, pair,
                             quarter);
    }

    // Keeps memory busy while the block waits for its input. Warp w asks for the block's tile w.
    METHOD void prefetch() const {
        constexpr int STRIP_BYTES = WARP * (Format::SLOT_BYTES + GATED * GateFormat::SLOT_BYTES);
        const int tile = share.first_tile + warp_index(), expert = ROUTED ? experts[0] : 0;
        const int first = warp_index() ? 0 : DEPTH * WARPS;
        const int end =
            min(STRIPS, DEPTH * WARPS + PREFETCH_BYTES / STRIP_BYTES - warp_index() * STRIPS);
        if (PARTS > 1 || lane_index() || tile >= share.end_tile || first >= end)
            return;
        prefetch_strips<Format>(tile_bytes<Format>(share.weights, expert, tile), first, end);
        if constexpr (GATED)
            prefetch_strips<GateFormat>(tile_bytes<GateFormat>(op.weights1, expert, tile), first,
                                        end);
    }

  public:
    METHOD Ring(const Operands &op, const Share &share, const int *experts)
        : op(op), share(share), experts(experts) {
        UNROLL for (int place = 0; place < DEPTH; place++) load(place, share.first_tile, place);
        prefetch();
    }

    // Adds up this lane's slots of a tile, and leaves the first strips of the next in flight.
    METHOD void multiply(int tile, Sums (&sums)[TOKENS]) {
        NO_UNROLL for (int lap = 0; lap < LAPS; lap++) {
            UNROLL for (int place = 0; place < DEPTH; place++) {
                const int step = lap * DEPTH + place;
                UNROLL for (int index = 0; index < TOKENS && exists(step); index++) {
                    const int group = (index * ALL_STRIPS + strip_of(step)) * 4 + lane_index() % 4;
                    add_dots(sums[index].own, own[place], group);
                    if constexpr (GATED)
                        add_dots(sums[index].gate, gate[place], group);
                }
                const bool last = lap == LAPS - 1;
                load(place, tile + last, last ? place : step + DEPTH);
            }
        }
    }
};

// Thread `PAIRS * index + pair` gets the whole sums of that pair of rows for token `index`.
INLINE Sums sum_over_block(const Sums (&sums)[TOKENS], int tile) {
    // Two sets, so that one barrier a tile is enough.
    __shared__ float4 of_warps[2][WARPS][TOKENS * PAIRS];
    UNROLL for (int index = 0; index < TOKENS; index++) {
        const Sums &mine = sums[index];
        const float4 whole =
            make_float4(warp_sum<4>(mine.own.x), warp_sum<4>(mine.own.y),
                        GATED ? warp_sum<4>(mine.gate.x) : 0, GATED ? warp_sum<4>(mine.gate.y) : 0);
        if (lane_index() % 4 == 0)
            of_warps[tile % 2][warp_index()][index * PAIRS + lane_index() / 4] = whole;
    }
    __syncthreads(); // Every warp's sums are in.
    Sums total = {};
    if (threadIdx.x < TOKENS * PAIRS) {
        UNROLL for (int warp = 0; warp < WARPS; warp++) {
            const float4 part = of_warps[tile % 2][warp][threadIdx.x];
            total.own.x += part.x, total.own.y += part.y;
            total.gate.x += part.z, total.gate.y += part.w;
        }
    }
    return total;
}

// The sum over a token's experts takes each one's bias by its share, as their inputs already are.
INLINE Biases biases_for(const Operands &op, const Share &share, int row, const Routes &routes,
                         int rank) {
    Biases biases(op, share, row, ROUTED ? routes.experts[rank] : 0);
    if constexpr (ROUTED && !GATED && BIASED0) {
        biases.own = {};
        for (int part = 0; part < PARTS && threadIdx.x < PAIRS; part++) {
            const float2 bias = Biases(op, share, row, routes.experts[part]).own;
            const float weight = routes.share(op, part);
            biases.own.x += weight * bias.x, biases.own.y += weight * bias.y;
        }
    }
    return biases;
}

template <typename Format, typename GateFormat> struct Matvec {
    static METHOD void run(const Operands &op, const Share &share) {
        constexpr int FAN_OUT = ROUTED && GATED ? USED : 1;
        const int first_token = blockIdx.y / FAN_OUT * TOKENS, rank = blockIdx.y % FAN_OUT;
        const int tokens = min(*op.count - first_token, TOKENS);
        const Norm<2> norm(op);

        // The router is the launch before the gated product, which lets the other start only after
        // its own wait. So that one may read the scores early.
        __shared__ Routes routes;
        if constexpr (ROUTED && GATED)
            await_inputs();
        if constexpr (ROUTED)
            routes.choose(op.scores + first_token * EXPERTS);
        if (!ALONE && tokens <= 0) // A lone token's weights need not wait for the count to be read.
            return wait_for_earlier_launches();
        Ring<Format, GateFormat> ring(op, share, routes.experts + rank);

        const int index = threadIdx.x / PAIRS, token = first_token + index;
        const bool finishes = index < tokens;
        const Destination to = {token * FAN_OUT + rank,
                                ROUTED && GATED ? routes.share(op, rank) : op.scale,
                                finishes ? pool_slot(op, token) : 0};
        if constexpr (!(ROUTED && GATED))
            await_inputs();
        for (int staged = 0; staged < tokens; staged++) {
            const int64_t x_row = GATHERED ? op.rows[first_token + staged] : first_token + staged;
            stage(op.x + x_row * PARTS * COLUMNS, staged, norm);
        }
        __syncthreads(); // The input is staged.

        for (int tile = share.first_tile; tile < share.end_tile; tile++) {
            const int row = tile * TILE_ROWS + threadIdx.x % PAIRS * 2;
            const Biases biases = biases_for(op, share, row, routes, rank);
            const float2 turn = finishes ? load_turn(op, share, token, row) : float2{};
            Sums sums[TOKENS] = {};
            ring.multiply(tile, sums);
            const Sums total = sum_over_block(sums, tile);
            if (finishes)
                finish(op, share, to, row, total, biases, turn);
        }
    }
};

KERNEL void __launch_bounds__(THREADS, RESIDENT_BLOCKS) matvec(const Operands op) {
    run_for_format<Matvec>(op, Share(op, blockIdx.x, op.tiles));
}
