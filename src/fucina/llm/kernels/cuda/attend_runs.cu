// Flash attention over the pages, for prompts.
//
// Block (x, y) is key head x and a run of tokens; the last runs, which see most, go first. Its rows
// are the run's tokens times the query heads that share the key head, and a warp owns ROW_TILES
// tiles of 16. Keys and values pass through shared memory, a page a step, in two stages.
//
// The registers hold the sums of 256 elements. Of a larger head, block z mixes part z of the
// values.
#include "pages.h"

constexpr int WARP_ROWS = 16 * ROW_TILES, ROWS = THREADS / WARP * WARP_ROWS;
constexpr int DEPTHS = CEIL_DIV(HEAD_SIZE, 16), PIECES = 2 * DEPTHS; // A piece is 16 bytes.
constexpr int PITCH = PIECES + 1; // Odd, so that eight rows differ in bank.
constexpr int VALUE_DEPTHS = CEIL_DIV(VALUE_SIZE, 16), VALUE_PITCH = 2 * VALUE_DEPTHS + 1;

INLINE int first_value() { return VALUE_SIZE < HEAD_SIZE ? blockIdx.z * VALUE_SIZE : 0; }

// Shared memory has ROWS queries, and then for each stage a page of keys and a page of values.
INLINE uint4 *staged_queries() { return dynamic_shared<uint4>(); }
INLINE uint4 *staged_keys(int stage) {
    return staged_queries() + (ROWS + 2 * PAGE * stage) * PITCH -
           PAGE * stage * (PITCH - VALUE_PITCH);
}
INLINE uint4 *staged_values(int stage) { return staged_keys(stage) + PAGE * PITCH; }

struct Run {
    int first_token, rows;
    int first_position, last_position;

    METHOD int position(int row) const {
        return min(first_position + row / GROUP_HEADS, last_position);
    }
    static METHOD int head_of(int row) { return blockIdx.x * GROUP_HEADS + row % GROUP_HEADS; }
    METHOD int64_t offset(int row) const {
        const int head = head_of(row);
        return (int64_t(first_token + row / GROUP_HEADS) * QUERY_HEADS + head) * HEAD_SIZE;
    }
};

INLINE void stage_queries(const Operands &op, const Run &run) {
    _Pragma("unroll 8") for (int i = threadIdx.x; i < ROWS * PIECES; i += THREADS) {
        const int row = i / PIECES, piece = i % PIECES;
        float4 a = {}, b = {};
        if (row < run.rows && 8 * piece < HEAD_SIZE) {
            const float4 *query = reinterpret_cast<const float4 *>(op.queries + run.offset(row));
            a = query[2 * piece], b = query[2 * piece + 1];
        }
        staged_queries()[row * PITCH + piece] = make_uint4(to_half2(a.x, a.y), to_half2(a.z, a.w),
                                                           to_half2(b.x, b.y), to_half2(b.z, b.w));
    }
}

// Stages SIZE elements of each position of a page. Positions outside [first, last] may hold
// anything, and become zeros.
template <int SIZE>
INLINE void copy_page(uint4 *target, const KV *page, int first_element, int first, int last) {
    constexpr int PIECES = 2 * CEIL_DIV(SIZE, 16), PITCH = PIECES + 1;
    constexpr int ROUNDS = CEIL_DIV(PAGE * PIECES, THREADS);
    Piece codes[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int i = round * THREADS + threadIdx.x, slot = i / PIECES, piece = i % PIECES;
        if (PAGE * PIECES % THREADS && slot >= PAGE)
            break;
        const bool inside = SIZE % 16 == 0 || 8 * piece < SIZE;
        const bool wanted = inside && first <= slot && slot <= last;
        const int index = slot * HEAD_SIZE + first_element + (inside ? 8 * piece : 0);
        if constexpr (!QUANTISED_KV)
            copy_async(target + slot * PITCH + piece, page + index, wanted);
        else if (wanted)
            codes[round].load(page, index);
    }
    UNROLL for (int round = 0; round < ROUNDS * QUANTISED_KV; round++) {
        const Piece &from = codes[round];
        if (const int i = round * THREADS + threadIdx.x; i < PAGE * PIECES)
            target[i / PIECES * PITCH + i % PIECES] =
                make_uint4(from.halves(0), from.halves(1), from.halves(2), from.halves(3));
    }
}

INLINE void copy_step(const KeyPages &keys, int step, int first, int last) {
    const int start = step * PAGE;
    const KV *page = keys.holding(start);
    copy_page<HEAD_SIZE>(staged_keys(step % 2), page, 0, first - start, last - start);
    copy_page<VALUE_SIZE>(staged_values(step % 2), page + VALUES_OFFSET, first_value(),
                          first - start, last - start);
    commit_copies();
}

// A warp's rows. Of each tile, a lane has rows `lane / 4` and `lane / 4 + 8`: its sides 0 and 1.
class Attention {
    float mixed[ROW_TILES][2 * VALUE_DEPTHS][4] = {};
    float best[ROW_TILES][2], total[ROW_TILES][2] = {}; // The total of this lane's positions.
    using Scores = float[ROW_TILES][PAGE / 8][4];

    static METHOD int row_of(int tile, int side) {
        return warp_index() * WARP_ROWS + 16 * tile + 8 * side + lane_index() / 4;
    }

    static METHOD void score(Scores &scores, const uint4 *keys) {
        const int lane = lane_index();
        const uint4 *query =
            staged_queries() + (warp_index() * WARP_ROWS + lane % 16) * PITCH + lane / 16;
        const uint4 *key = keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2;
        UNROLL for (int depth = 0; depth < DEPTHS; depth++) {
            half2 q[ROW_TILES][4], k[4];
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                load_matrices(q[tile], query + 16 * tile * PITCH + 2 * depth);
            }
            UNROLL for (int octet = 0; octet < PAGE / 8; octet += 2) {
                load_matrices(k, key + 8 * octet * PITCH + 2 * depth);
                UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                    mma(scores[tile][octet], q[tile], k[0], k[1]);
                    mma(scores[tile][octet + 1], q[tile], k[2], k[3]);
                }
            }
        }
    }

    static METHOD void mask(Scores &scores, const Operands &op, const Run &run, int start) {
        UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
            const int tile = i / 2, side = i % 2;
            const int last = run.position(row_of(tile, side)), first = first_visible(op, last);
            UNROLL for (int j = 0; j < PAGE / 4; j++) {
                const int position = start + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
                if (position < first || position > last)
                    scores[tile][j / 2][2 * side + j % 2] = -INFINITY;
            }
        }
    }

    // Turns scores into weights, and scales what is already mixed to the new maximum.
    METHOD void weigh(Scores &scores, float scale) {
        UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
            const int tile = i / 2, side = i % 2;
            float highest = -INFINITY;
            UNROLL for (const float (&four)[4] : scores[tile]) {
                highest = fmaxf(highest, fmaxf(four[2 * side], four[2 * side + 1]));
            }
            const float raised = fmaxf(best[tile][side], scale * warp_max<4>(highest));
            const float kept = fast_exp2(best[tile][side] - raised);
            float sum = 0;
            UNROLL for (int j = 0; j < PAGE / 4; j++) {
                float &score = scores[tile][j / 2][2 * side + j % 2];
                score = fast_exp2(fmaf(scale, score, -raised)), sum += score;
            }
            best[tile][side] = raised, total[tile][side] = kept * total[tile][side] + sum;
            UNROLL for (float (&four)[4] : mixed[tile]) four[2 * side] *= kept,
                four[2 * side + 1] *= kept;
        }
    }

    METHOD void mix(const Scores &weights, const uint4 *values) {
        const uint4 *value = values + lane_index() % 16 * VALUE_PITCH + lane_index() / 16;
        UNROLL for (int octet = 0; octet < PAGE / 8; octet += 2) {
            half2 w[ROW_TILES][4], v[4];
            UNROLL for (int i = 0; i < 4 * ROW_TILES; i++) {
                const float *pair = weights[i / 4][octet + i / 2 % 2] + i % 2 * 2;
                w[i / 4][i % 4] = to_half2(pair[0], pair[1]);
            }
            UNROLL for (int depth = 0; depth < VALUE_DEPTHS; depth++) {
                load_matrices_transposed(v, value + 8 * octet * VALUE_PITCH + 2 * depth);
                UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                    mma(mixed[tile][2 * depth], w[tile], v[0], v[1]);
                    mma(mixed[tile][2 * depth + 1], w[tile], v[2], v[3]);
                }
            }
        }
    }

  public:
    METHOD Attention() { UNROLL for (float (&sides)[2] : best) sides[0] = sides[1] = LOWEST_SCORE; }

    METHOD void add(const Operands &op, const Run &run, int step) {
        const int start = step * PAGE;
        Scores scores = {};
        score(scores, staged_keys(step % 2));
        if (start + PAGE - 1 > run.first_position || start < first_visible(op, run.last_position))
            mask(scores, op, run, start);
        weigh(scores, op.scale * LOG2_E);
        mix(scores, staged_values(step % 2));
    }

    METHOD void finish(const Operands &op, const Run &run) const {
        UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
            const int tile = i / 2, side = i % 2, row = row_of(tile, side);
            const float sink = sink_weight(op, run.head_of(row), best[tile][side]);
            const float inverse = 1 / (warp_sum<4>(total[tile][side]) + sink);
            if (row >= run.rows)
                continue;
            float2 *out = reinterpret_cast<float2 *>(op.out + run.offset(row) + first_value()) +
                          lane_index() % 4;
            UNROLL for (int piece = 0; piece < VALUE_SIZE / 8; piece++) {
                const float *pair = mixed[tile][piece] + 2 * side;
                out[4 * piece] = make_float2(inverse * pair[0], inverse * pair[1]);
            }
        }
    }
};

KERNEL void __launch_bounds__(THREADS) attend_runs(const Operands op) {
    await_inputs();
    const int index = *op.runs - 1 - int(blockIdx.y);
    if (index < 0)
        return;
    const int token = op.starts[index], tokens = op.starts[index + 1] - token;
    const int position = op.positions[token];
    const Run run = {token, tokens * GROUP_HEADS, position, position + tokens - 1};
    const int first = first_visible(op, position), last = run.last_position;
    const KeyPages keys(op, token, blockIdx.x);
    copy_step(keys, first / PAGE, first, last);
    stage_queries(op, run);

    Attention attention;
    NO_UNROLL for (int step = first / PAGE; step <= last / PAGE; step++) {
        wait_for_copies<0>();
        __syncthreads(); // This step is here, and the other stage is free.
        if (step < last / PAGE)
            copy_step(keys, step + 1, first, last);
        if (warp_index() * WARP_ROWS < run.rows)
            attention.add(op, run, step);
    }
    attention.finish(op, run);
}
