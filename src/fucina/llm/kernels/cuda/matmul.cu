// A product for many tokens, on tensor cores.
//
// Block (x, y, z) takes TOKENS tokens, two tiles for each warp, and the z-th part of the columns.
// A gated product's two tiles are one of each matrix. Weights go from memory straight to registers,
// where they are unpacked to halves; the input, from `to_halves`, passes through shared memory.
// Of a mixture of experts, x counts through the tokens of one expert after another.
#include "common.h"
#include "outputs.h"

constexpr int WARPS = THREADS / WARP, WARP_TILES = GATED ? 1 : 2, OCTETS = TOKENS / 8;
constexpr int PIECES = STRIP_COLUMNS / 8; // Of 16 bytes, in a token's part of a stage.

// At [tile][octet][2 * row + i], a lane has its pair's `row` for token 8 * octet + 2 * quarter + i.
using Accumulators = float[2][OCTETS][4];

struct BlockTokens {
    int count, expert;
    int out_rows[TOKENS];
    float factors[TOKENS];
    int64_t pool_slots[PAGED ? TOKENS : 1];

    METHOD int in_row(int index) const { return out_rows[index] / (ROUTED && GATED ? USED : 1); }

    METHOD void find(const Operands &op) {
        int first = blockIdx.x * TOKENS, total = *op.count, chosen = 0;
        if constexpr (ROUTED)
            find_expert(op, chosen, first, total);
        if (threadIdx.x == 0)
            count = min(total - first, TOKENS), expert = chosen;
        for (int index = threadIdx.x; index < TOKENS; index += THREADS) {
            const int token = first + index;
            if (token >= total) {
                out_rows[index] = 0;
                continue;
            }
            out_rows[index] = ROUTED ? op.members[chosen * op.most_members + token] : token;
            if constexpr (PAGED)
                pool_slots[index] = pool_slot(op, token);
        }
        __syncthreads(); // The block's tokens are whole.
    }

  private:
    // Every warp works out the same. A block past the last expert's is left with no tokens.
    static METHOD void find_expert(const Operands &op, int &chosen, int &first, int &total) {
        int block = blockIdx.x;
        first = total = 0;
        UNROLL for (int base = 0; base < EXPERTS; base += WARP) {
            const int load = base + lane_index() < EXPERTS ? op.loads[base + lane_index()] : 0;
            const int blocks = CEIL_DIV(load, TOKENS), end = warp_inclusive_sum(blocks);
            if (const uint32_t owner =
                    __ballot_sync(ALL_LANES, end - blocks <= block && block < end)) {
                const int lane = __ffs(owner) - 1;
                chosen = base + lane;
                first = (block - __shfl_sync(ALL_LANES, end - blocks, lane)) * TOKENS;
                total = __shfl_sync(ALL_LANES, load, lane);
            }
            block -= __shfl_sync(ALL_LANES, end, WARP - 1);
        }
    }
};

// A stage is [2][TOKENS] rows of eight pieces, swizzled so that eight tokens' differ in bank.
INLINE uint4 *staged_piece(uint32_t strip, uint32_t token, uint32_t piece) {
    const uint32_t row = (strip % STAGES * 2 + piece / 8) * TOKENS + token;
    return dynamic_shared<uint4>() + row * 8 + (piece ^ token) % 8;
}

// A thread's part in copying the input to shared memory: the same piece of a few tokens.
class InputCopier {
    static constexpr int STRIDE = THREADS / PIECES, ROUNDS = CEIL_DIV(TOKENS, STRIDE);
    const half *source;
    int rows[ROUNDS], count;

    static METHOD int index_of(int round) { return round * STRIDE + threadIdx.x / PIECES; }

  public:
    METHOD InputCopier(const Operands &op, const BlockTokens &tokens)
        : source(op.halves + threadIdx.x % PIECES * 8), count(tokens.count) {
        if constexpr (!ROUTED)
            source += int64_t(blockIdx.x * TOKENS + index_of(0)) * PADDED_COLUMNS;
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            rows[round] = ROUTED ? tokens.in_row(index_of(round) % TOKENS) : round * STRIDE;
        }
    }

    METHOD void copy(uint32_t strip, uint32_t end) const {
        uint4 *target = staged_piece(strip, index_of(0), threadIdx.x % PIECES);
        if (strip < end && (TOKENS >= STRIDE || index_of(0) < TOKENS)) {
            UNROLL for (int round = 0; round < ROUNDS; round++) {
                copy_async(target + round * STRIDE * 8,
                           source + strip * STRIP_COLUMNS + int64_t(rows[round]) * PADDED_COLUMNS,
                           index_of(round) < count);
            }
        }
        commit_copies();
    }
};

template <typename Format> INLINE void unpack(half2 (&fragment)[4], const Format &slot, int word) {
    UNROLL for (int i = 0; i < 4; i++) fragment[i] = slot.halves(i % 2, word, i / 2);
}

#if WARPGROUPS
// Has one barrier, which the block's first warpgroup reaches after its products and the second
// before them, so that one unpacks while the other multiplies. The products must end here too: once
// the loop goes round, the compiler reuses their registers. `load_next` may overwrite the slots.
template <typename First, typename Second, typename LoadNext>
INLINE void multiply_strips(Accumulators &sums, const First &first, const Second &second, int strip,
                            LoadNext load_next) {
    half2 weights[WORDS][2][4];
    UNROLL for (int word = 0; word < WORDS; word++) {
        unpack(weights[word][0], first, word);
        unpack(weights[word][1], second, word);
        UNROLL for (int i = 0; i < 8; i++) pin(weights[word][i / 4][i % 4]);
    }
    load_next();

    const bool follows = warp_index() >= 4;
    sync_block_if(follows);
    begin_products();
    UNROLL for (int i = 0; i < 2 * WORDS; i++) {
        const int word = i / 2, offset = word / 4 * TOKENS * 128 + word % 4 * 32;
        warpgroup_mma(sums[i % 2], weights[word][i % 2], staged_piece(strip, 0, 0), offset);
    }
    commit_products();
    sync_block_if(!follows);
    wait_for_products();
    UNROLL for (int i = 0; i < 8 * OCTETS; i++) pin(sums[i / 4 % 2][i / 8][i % 4]);
}
#else
// Ends with a barrier. `load_next` may overwrite the slots, so they are taken by value.
template <typename First, typename Second, typename LoadNext>
INLINE void multiply_strips(Accumulators &sums, const First first, const Second second, int strip,
                            LoadNext load_next) {
    load_next();
    UNROLL for (int word = 0; word < WORDS; word += 2) {
        half2 weights[2][2][4], x[4];
        UNROLL for (int i = 0; i < 2; i++) {
            unpack(weights[i][0], first, word + i);
            unpack(weights[i][1], second, word + i);
        }
        const uint4 *pieces = staged_piece(strip, lane_index() % 8, 2 * word + lane_index() / 8);
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            load_matrices(x, pieces + octet * 8 * 8);
            UNROLL for (int i = 0; i < 4; i++) {
                mma(sums[i % 2][octet], weights[i / 2][i % 2], x[i / 2 * 2], x[i / 2 * 2 + 1]);
            }
        }
    }
    __syncthreads(); // This stage is free, and the next is here.
}
#endif

// This thread's copies are for all to use after the next barrier.
INLINE void await_copies() {
    wait_for_copies<0>();
    if constexpr (WARPGROUPS)
        publish_to_products();
}

// Blocks that split the columns leave their sums in memory, and the last adds them up in order.
// Returns whether this block has the whole sums.
INLINE bool gather_splits(const Operands &op, Accumulators &sums) {
    if (gridDim.z == 1)
        return true;
    constexpr int VECTORS = 2 * OCTETS * THREADS;
    const int place = blockIdx.y * gridDim.x + blockIdx.x;
    float4 *parts = reinterpret_cast<float4 *>(op.partial_sums) +
                    int64_t(place) * gridDim.z * VECTORS + threadIdx.x;
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        float (&sum)[4] = sums[i % 2][i / 2];
        parts[blockIdx.z * VECTORS + i * THREADS] = make_float4(sum[0], sum[1], sum[2], sum[3]);
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    if (!is_last_to_arrive(op.arrivals + place, gridDim.z))
        return false;
    constexpr int AT_ONCE = MAX(8 / OCTETS, 1);
    for (int first = 0; first < gridDim.z; first += AT_ONCE) {
        UNROLL for (int split = first; split < first + AT_ONCE; split++) {
            UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
                const bool exists = AT_ONCE == 1 || split < gridDim.z;
                const float4 part =
                    exists ? __ldcg(parts + split * VECTORS + i * THREADS) : float4{};
                float (&sum)[4] = sums[i % 2][i / 2];
                sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
            }
        }
    }
    return true;
}

INLINE int first_tile_of_warp(const Share &share) {
    return share.first_tile + warp_index() * WARP_TILES;
}

INLINE void finish_tiles(const Operands &op, const Share &share, const BlockTokens &tokens,
                         const Accumulators &sums) {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
        const int row = (first_tile_of_warp(share) + tile) * TILE_ROWS + lane_index() / 4 * 2;
        const Biases biases(op, share, row, tokens.expert);
        const auto index_of = [](int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; };
        float2 turns[2 * OCTETS];
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            turns[i] = load_turn(op, share, tokens.out_rows[index_of(i)], row);
        }
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            const int index = index_of(i);
            if (index >= tokens.count)
                continue;
            const float factor = tokens.factors[index];
            const float *own = sums[tile][i / 2] + i % 2, *gate = sums[1][i / 2] + i % 2;
            finish(op, share,
                   {tokens.out_rows[index], op.scale, tokens.pool_slots[PAGED ? index : 0]}, row,
                   {{factor * own[0], factor * own[2]}, {factor * gate[0], factor * gate[2]}},
                   biases, turns[i]);
        }
    }
}

INLINE BlockTokens &block_tokens() {
    __shared__ BlockTokens tokens;
    return tokens;
}

// A warp's two tiles. One past the matrix's end repeats the last, and `finish` drops its sums.
template <typename First, typename Second> struct TilePair {
    const uint8_t *first, *second;

    METHOD TilePair(const Operands &op, const Share &share, int expert) {
        const int tile = first_tile_of_warp(share), last = share.end_tile - 1;
        first = tile_bytes<First>(share.weights, expert, min(tile, last));
        second = tile_bytes<Second>(GATED ? op.weights1 : share.weights, expert,
                                    min(tile + !GATED, last));
    }

    METHOD void load(First &first_slot, Second &second_slot, int strip) const {
        first_slot.load(first, strip, lane_index() / 4, lane_index() % 4);
        second_slot.load(second, strip, lane_index() / 4, lane_index() % 4);
    }
};

template <typename First, typename Second> struct Matmul {
    static METHOD void run(const Operands &op, const Share &share) {
        BlockTokens &tokens = block_tokens();
        if constexpr (ROUTED)
            await_inputs();
        tokens.find(op);
        if (tokens.count <= 0)
            return wait_for_earlier_launches();

        const int start = blockIdx.z * STRIPS / gridDim.z;
        const int end = (blockIdx.z + 1) * STRIPS / gridDim.z;
        const TilePair<First, Second> tiles(op, share, tokens.expert);
        First first;
        Second second;
        tiles.load(first, second, start);
        if constexpr (!ROUTED)
            await_inputs();
        const InputCopier input(op, tokens);
        input.copy(start, end);
        input.copy(start + 1, end);
        for (int index = threadIdx.x; index < tokens.count; index += THREADS)
            tokens.factors[index] = op.factors[tokens.in_row(index)];
        await_copies();
        __syncthreads(); // The first stages and the factors are here.

        Accumulators sums = {};
        NO_UNROLL for (int strip = start; strip < end; strip++) {
            await_copies();
            input.copy(strip + 2, end);
            multiply_strips(sums, first, second, strip, [&] {
                if (strip + 1 < end)
                    tiles.load(first, second, strip + 1);
            });
        }
        if (gather_splits(op, sums))
            finish_tiles(op, share, tokens, sums);
    }
};

KERNEL void __launch_bounds__(THREADS, RESIDENT_BLOCKS) matmul(const Operands op) {
    run_for_format<Matmul>(op, Share(op, blockIdx.y, WARPS * WARP_TILES));
}
