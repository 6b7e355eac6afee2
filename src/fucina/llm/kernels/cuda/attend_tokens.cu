// Attention for tokens that are being decoded, bound by how fast memory delivers the pages.
//
// Block (x, y, z) is split x of the positions, up to eight query heads y that share a key head, and
// token z. A short sequence uses fewer splits than the grid has. Warps take steps of 16 positions
// in turn, straight from memory to the tensor cores' fragments: a sum's terms may come in any
// order, so a lane simply takes 16 neighbouring bytes. Below, lane = 4 * octant + quarter.
//
// The registers hold 256 elements of keys and values. A larger head comes in PARTS, one at a time,
// and its queries wait in shared memory.
#include "pages.h"

constexpr int WARPS = THREADS / WARP, STEP = 16;
constexpr int HEADS = MIN(GROUP_HEADS, 8), BLOCKS_PER_GROUP = CEIL_DIV(GROUP_HEADS, HEADS);
constexpr int PART_SIZE = MIN(HEAD_SIZE, 256), PARTS = CEIL_DIV(HEAD_SIZE, PART_SIZE);
constexpr int KEY_VECTORS = CEIL_DIV(PART_SIZE, 32), VALUE_VECTORS = CEIL_DIV(PART_SIZE, 64);

// One head's attention over some of the positions, not yet divided by `total`.
struct __align__(16) Partial {
    float mixed[HEAD_SIZE], best, total;
};

// Four elements of a head's attention, as it is merged from partial ones.
struct Merged {
    float4 mixed = {};
    float best = LOWEST_SCORE, total = 0;

    METHOD void add(const Partial &part, int element) {
        const float4 other = *reinterpret_cast<const float4 *>(part.mixed + element);
        const float raised = fmaxf(best, part.best);
        const float kept = fast_exp2(best - raised), weight = fast_exp2(part.best - raised);
        mixed = make_float4(kept * mixed.x + weight * other.x, kept * mixed.y + weight * other.y,
                            kept * mixed.z + weight * other.z, kept * mixed.w + weight * other.w);
        best = raised, total = kept * total + weight * part.total;
    }

    METHOD void save(Partial &part, int element) const {
        *reinterpret_cast<float4 *>(part.mixed + element) = mixed;
        if (element == 0)
            part.best = best, part.total = total;
    }

    METHOD void finish(const Operands &op, int head, float *out) const {
        const float inverse = 1 / (total + sink_weight(op, head, best));
        *reinterpret_cast<float4 *>(out) =
            make_float4(inverse * mixed.x, inverse * mixed.y, inverse * mixed.z, inverse * mixed.w);
    }
};

INLINE int octant() { return lane_index() / 4; }
INLINE int quarter() { return lane_index() % 4; }

// A lane's share of 16 positions, in one part of their keys, their values or both. Those that are
// not visible may hold anything, and read as zeros.
struct Step {
    Piece keys[2][KEY_VECTORS];     // Positions octant and octant + 8; elements 32i + 8 * quarter.
    Piece values[4][VALUE_VECTORS]; // Positions `position_of`; elements 64i + 8 * octant.
    int first, last;                // The visible positions, counted from the step's first.

    enum Wanted { KEYS, VALUES, BOTH };

    static METHOD int position_of(int i) { return i / 2 * 8 + 2 * quarter() + i % 2; }
    METHOD bool visible(int position) const { return first <= position && position <= last; }

    METHOD Step(const KV *page, uint32_t start, int first_position, int last_position,
                Wanted wanted = BOTH, int part = 0)
        : first(first_position - start), last(last_position - start) {
        const auto load = [&](Piece &piece, const KV *from, int position, int element) {
            element += part * PART_SIZE;
            if (visible(position) &&
                (HEAD_SIZE % (PARTS > 1 ? PART_SIZE : 64) == 0 || element < HEAD_SIZE))
                piece.load(from, (start % PAGE + position) * HEAD_SIZE + element);
        };
        UNROLL for (int i = 0; i < 2 && wanted != VALUES; i++) {
            UNROLL for (int vector = 0; vector < KEY_VECTORS; vector++) {
                load(keys[i][vector], page, 8 * i + octant(), 32 * vector + 8 * quarter());
            }
        }
        UNROLL for (int i = 0; i < 4 && wanted != KEYS; i++) {
            UNROLL for (int vector = 0; vector < VALUE_VECTORS; vector++) {
                load(values[i][vector], page + VALUES_OFFSET, position_of(i),
                     64 * vector + 8 * octant());
            }
        }
    }
};

// Gives a lane's eight elements of query head `octant`, to meet the keys' vector of that number.
INLINE void load_query(half2 (&query)[4], const float *queries, int heads, int vector) {
    UNROLL for (int i = 0; i < 2; i++) {
        const int element = 32 * vector + 8 * quarter() + 4 * i;
        float4 q = {};
        if (octant() < heads && element < HEAD_SIZE)
            q = *reinterpret_cast<const float4 *>(queries + octant() * HEAD_SIZE + element);
        query[2 * i] = to_half2(q.x, q.y), query[2 * i + 1] = to_half2(q.z, q.w);
    }
}

struct __align__(16) StagedQuery {
    half2 halves[4];
};

// A warp's running attention. Scores are [head][position], but `mixed` is [element][head], so that
// the weights leave the first product as the second wants them, and no half of a tile is wasted.
class Attention {
    half2 query[KEY_VECTORS][4];
    float mixed[PARTS * VALUE_VECTORS][4][4] = {};
    float best = LOWEST_SCORE, total = 0; // Of head `octant`; the total of this lane's positions.

    struct Weights {
        half2 first, last;
        float kept;
    };

  public:
    METHOD void load_queries(const float *queries, int heads) {
        UNROLL for (int vector = 0; vector < KEY_VECTORS; vector++) {
            load_query(query[vector], queries, heads, vector);
        }
    }

    METHOD void add(const Step &step, float scale) {
        float products[2][4] = {};
        UNROLL for (int vector = 0; vector < KEY_VECTORS; vector++) {
            score(products, query[vector], step, vector);
        }
        mix(step, 0, weigh(step, products, scale));
    }

    // `load(wanted, part)` gives a `Step`.
    template <typename Load>
    METHOD void add_parts(Load load, const StagedQuery (*queries)[WARP], float scale) {
        float products[2][4] = {};
        NO_UNROLL for (int part = 0; part < PARTS; part++) {
            const Step step = load(Step::KEYS, part);
            UNROLL for (int vector = 0; vector < KEY_VECTORS; vector++) {
                const StagedQuery staged = queries[part * KEY_VECTORS + vector][lane_index()];
                score(products, staged.halves, step, vector);
            }
        }
        const Step first = load(Step::VALUES, 0);
        const Weights weights = weigh(first, products, scale);
        mix(first, 0, weights);
        UNROLL for (int part = 1; part < PARTS; part++)
            mix(load(Step::VALUES, part), part, weights);
    }

    METHOD void save(Partial *heads) const {
        const float whole = warp_sum<4>(total);
        if (quarter() == 0 && octant() < HEADS)
            heads[octant()].best = best, heads[octant()].total = whole;
        UNROLL for (int i = 0; i < 8 * PARTS * VALUE_VECTORS; i++) {
            const int vector = i / 8, word = i / 2 % 4, head = 2 * quarter() + i % 2;
            const int element = 64 * vector + 8 * octant() + 2 * word;
            const float *sums = mixed[vector][word] + i % 2;
            if (head < HEADS && element < HEAD_SIZE)
                *reinterpret_cast<float2 *>(heads[head].mixed + element) = {sums[0], sums[2]};
        }
    }

  private:
    static METHOD void score(float (&products)[2][4], const half2 *q, const Step &step,
                             int vector) {
        UNROLL for (int i = 0; i < 2; i++) {
            const Piece &key = step.keys[i][vector];
            mma(products[i], {q[0], 0, q[1], 0}, key.halves(0), key.halves(1));
            mma(products[i], {q[2], 0, q[3], 0}, key.halves(2), key.halves(3));
        }
    }

    METHOD Weights weigh(const Step &step, const float (&products)[2][4], float scale) {
        float scores[4], raised = best;
        UNROLL for (int i = 0; i < 4; i++) {
            scores[i] =
                step.visible(Step::position_of(i)) ? scale * products[i / 2][i % 2] : -INFINITY;
            raised = fmaxf(raised, scores[i]);
        }
        raised = warp_max<4>(raised);
        const float kept = fast_exp2(best - raised);
        best = raised, total *= kept;
        UNROLL for (float &score : scores) score = fast_exp2(score - best), total += score;
        return {to_half2(scores[0], scores[1]), to_half2(scores[2], scores[3]), kept};
    }

    METHOD void mix(const Step &step, int part, const Weights &weights) {
        const float kept_of[2] = {__shfl_sync(ALL_LANES, weights.kept, 8 * quarter()),
                                  __shfl_sync(ALL_LANES, weights.kept, 8 * quarter() + 4)};
        UNROLL for (int vector = 0; vector < VALUE_VECTORS; vector++) {
            UNROLL for (int word = 0; word < 4; word++) {
                float (&sums)[4] = mixed[part * VALUE_VECTORS + vector][word];
                half2 transposed[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    sums[i] *= kept_of[i % 2];
                    transposed[i] = __byte_perm(step.values[i / 2 * 2][vector].halves(word),
                                                step.values[i / 2 * 2 + 1][vector].halves(word),
                                                i % 2 ? 0x7632 : 0x5410);
                }
                mma(sums, transposed, weights.first, weights.last);
            }
        }
    }
};

// Merges the warps' attention, and then, in the last block to finish, that of the splits.
INLINE void merge(const Operands &op, const Attention &attention, int splits, int first_head,
                  int heads, float *out) {
    Partial *of_warps = dynamic_shared<Partial>();
    attention.save(of_warps + warp_index() * HEADS);
    __syncthreads(); // Every warp's attention is in.
    const int place = blockIdx.z * gridDim.y + blockIdx.y;
    Partial *of_splits = reinterpret_cast<Partial *>(op.partials) + place * gridDim.x * HEADS;
    for (int i = 4 * threadIdx.x; i < heads * HEAD_SIZE; i += 4 * THREADS) {
        const int head = i / HEAD_SIZE, element = i % HEAD_SIZE;
        Merged merged;
        UNROLL for (int warp = 0; warp < WARPS; warp++) {
            merged.add(of_warps[warp * HEADS + head], element);
        }
        splits == 1 ? merged.finish(op, first_head + head, out + i)
                    : merged.save(of_splits[blockIdx.x * HEADS + head], element);
    }
    if (splits == 1 || !is_last_to_arrive(op.arrivals + place, splits))
        return;
    for (int i = 4 * threadIdx.x; i < heads * HEAD_SIZE; i += 4 * THREADS) {
        Merged merged;
        _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
            merged.add(of_splits[split * HEADS + i / HEAD_SIZE], i % HEAD_SIZE);
        }
        merged.finish(op, first_head + i / HEAD_SIZE, out + i);
    }
}

KERNEL void __launch_bounds__(THREADS) attend_tokens(const Operands op) {
    const int token = blockIdx.z;
    if (token >= *op.count)
        return await_inputs();
    const int last = op.positions[token], first = first_visible(op, last);
    const int steps = last / STEP + 1 - first / STEP;
    const int splits = min(CEIL_DIV(steps, WARPS), int(gridDim.x));
    if (blockIdx.x >= splits)
        return; // The first split waits, which keeps the launches in order.
    const int start = first / STEP + blockIdx.x * steps / splits + warp_index();
    const int end = first / STEP + (blockIdx.x + 1) * steps / splits;

    const int kv_head = blockIdx.y / BLOCKS_PER_GROUP,
              skipped = blockIdx.y % BLOCKS_PER_GROUP * HEADS;
    const int heads = min(GROUP_HEADS - skipped, HEADS);
    const int64_t offset =
        (int64_t(token) * QUERY_HEADS + kv_head * GROUP_HEADS + skipped) * HEAD_SIZE;
    const KeyPages pages(op, token, kv_head);
    const KV *page = start < end ? pages.holding(start * STEP) : nullptr;
    await_inputs();

    Attention attention;
    if constexpr (PARTS == 1) {
        for (int step = start; step < end; step += WARPS) {
            const Step loaded(page, step * STEP, first, last);
            if (step == start) // After the keys, so that both are in flight together.
                attention.load_queries(op.queries + offset, heads);
            if (step + WARPS < end)
                page = pages.holding((step + WARPS) * STEP);
            attention.add(loaded, op.scale * LOG2_E);
        }
    } else {
        __shared__ StagedQuery queries[PARTS * KEY_VECTORS][WARP];
        for (int vector = warp_index(); vector < PARTS * KEY_VECTORS; vector += WARPS)
            load_query(queries[vector][lane_index()].halves, op.queries + offset, heads, vector);
        __syncthreads(); // Each warp reads the vectors that all have staged.
        for (int step = start; step < end; step += WARPS) {
            const auto load = [=](Step::Wanted wanted, int part) {
                return Step(page, step * STEP, first, last, wanted, part);
            };
            if (step + WARPS < end)
                page = pages.holding((step + WARPS) * STEP);
            attention.add_parts(load, queries, op.scale * LOG2_E);
        }
    }
    merge(op, attention, splits, kv_head * GROUP_HEADS + skipped, heads, op.out + offset);
}
