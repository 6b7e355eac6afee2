// Chooses tokens, a block for each row of logits.
//
// Every filter comes down to a threshold on the score. Probabilities are added as integers, so no
// order of summation can change a draw. Filters usually keep few tokens: those are then gathered in
// a shortlist, and the row is read twice at most. Otherwise thresholds are found by bisection.
#include "common.h"

constexpr int NOT_FINITE = -1, WARPS = THREADS / WARP;
constexpr int SHORTLIST_RANK = THREADS / 4; // The shortlist has at least so many, or top-k.

struct Row {
    const float *scores;
    Sampling settings;
    float best;

    // Calls `visit(token, score)` for this thread's tokens, in ascending order.
    template <typename Visit> METHOD void for_each(Visit visit) const {
        constexpr int WIDTH = VOCABULARY % 4 == 0 ? 4 : 1;
        struct __align__(4 * WIDTH) Vector {
            float scores[WIDTH];
        };
        _Pragma("unroll 8") for (int i = threadIdx.x; i < VOCABULARY / WIDTH; i += THREADS) {
            const Vector vector = reinterpret_cast<const Vector *>(scores)[i];
            UNROLL for (int j = 0; j < WIDTH; j++) visit(i * WIDTH + j, vector.scores[j]);
        }
    }

    METHOD float relative_probability(float score) const {
        return score == best ? 1 : __expf((score - best) * fast_reciprocal(settings.temperature));
    }
    METHOD uint64_t mass(float score) const { return relative_probability(score) * 0x1p40f; }
    METHOD uint64_t kept_mass(float score, float threshold) const {
        return score >= threshold && relative_probability(score) >= settings.min_p ? mass(score)
                                                                                   : 0;
    }
    METHOD uint64_t mass_from(float threshold) const {
        uint64_t sum = 0;
        for_each([&](int, float score) { sum += score >= threshold ? mass(score) : 0; });
        return block_sum<THREADS>(sum);
    }

    METHOD bool has_top_k() const { return 0 < settings.top_k && settings.top_k < VOCABULARY; }
    METHOD uint64_t nucleus_mass(uint64_t total) const {
        return uint64_t(fmax(double(settings.top_p) * total, 1.0));
    }
    // The drawn token is the first at which the running mass passes this.
    METHOD uint64_t drawn_mass(uint64_t total) const { return double(settings.uniform) * total; }
};

// Returns the highest threshold that `reaches`, to BITS bits. All lower ones must reach too.
template <int BITS = 32, typename Reaches> INLINE float highest_threshold(Reaches reaches) {
    const auto threshold_of = [](uint32_t key) {
        return from_sort_key(max(key, sort_key(-INFINITY)));
    };
    uint32_t key = 0;
    NO_UNROLL for (int bit = 31; bit >= 32 - BITS; bit--) {
        if (reaches(threshold_of(key | 1u << bit)))
            key |= 1u << bit;
    }
    return threshold_of(key);
}

// Writes a row's scores after its adjustments and mask. Returns whether this thread's were finite.
INLINE bool adjust(const Operands &op, const Row &row, const uint32_t *mask, float *adjusted) {
    const Sampling &settings = row.settings;
    const auto allowed = [&](int token) {
        return !settings.masked || mask[token / 32] >> token % 32 & 1;
    };
    bool finite = true;
    row.for_each([&](int token, float logit) {
        finite &= fabsf(logit) < INFINITY;
        adjusted[token] = allowed(token) ? logit : -INFINITY;
    });
    __syncthreads(); // An adjusted token may be any thread's.
    for (int i = threadIdx.x; i < settings.adjustment_count; i += THREADS) {
        const Adjustment change = op.adjustments[settings.first_adjustment + i];
        const float logit = row.scores[change.token];
        if (allowed(change.token))
            adjusted[change.token] =
                (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.bias;
    }
    __syncthreads(); // The scores are whole.
    return finite;
}

// Draws among the tokens that score `threshold` or more. Each warp sums a range of tokens, and the
// block then looks for the token in the one range that holds it.
INLINE void draw_from_row(const Row &row, float threshold, int32_t *token_out) {
    __shared__ uint64_t of_warps[WARPS];
    int first = 0;
    uint64_t target = 0;
    for (int length = VOCABULARY, level = 0; length > 1; level++) {
        const int part = CEIL_DIV(length, WARPS), start = first + warp_index() * part;
        const int end = min(min(start + part, first + length), VOCABULARY);
        uint64_t sum = 0;
        _Pragma("unroll 8") for (int token = start + lane_index(); token < end; token += WARP) {
            sum += row.kept_mass(row.scores[token], threshold);
        }
        sum = warp_sum(sum);
        __syncthreads(); // The last level's sums have been read.
        if (lane_index() == 0)
            of_warps[warp_index()] = sum;
        __syncthreads(); // This level's are whole.
        const uint64_t own = lane_index() < WARPS ? of_warps[lane_index()] : 0;
        const uint64_t running = warp_inclusive_sum(own);
        if (level == 0)
            target = row.drawn_mass(__shfl_sync(ALL_LANES, running, WARP - 1));
        const int holder = __ffs(__ballot_sync(ALL_LANES, running > target)) - 1;
        target -= __shfl_sync(ALL_LANES, running - own, holder);
        length = min(part, length - holder * part), first += holder * part;
    }
    if (threadIdx.x == 0)
        *token_out = first;
}

INLINE float threshold_by_bisection(const Row &row) {
    float threshold = -INFINITY;
    if (row.has_top_k())
        threshold = highest_threshold([&](float candidate) {
            int count = 0;
            row.for_each([&](int, float score) { count += score >= candidate; });
            return block_sum<THREADS>(count) >= row.settings.top_k;
        });
    if (row.settings.top_p < 1) {
        const uint64_t wanted = row.nucleus_mass(row.mass_from(threshold));
        threshold = fmaxf(threshold, highest_threshold([&](float candidate) {
                              return row.mass_from(candidate) >= wanted;
                          }));
    }
    return threshold;
}

// The best tokens, in any order. Thread i then looks after entry i.
struct Shortlist {
    int length, tokens[THREADS];
    float scores[THREADS];
    uint64_t masses[THREADS];

    // If `rank` threads each have a token above a bound, the `rank` best tokens are above it too.
    METHOD void gather(const Row &row, float best_of_thread, int rank) {
        if (threadIdx.x == 0)
            length = 0;
        const float bound = highest_threshold<20>([&](float candidate) {
            return __syncthreads_count(best_of_thread >= candidate) >= rank;
        });
        if (best_of_thread >= bound)
            row.for_each([&](int token, float score) {
                if (score >= bound && score > -INFINITY) {
                    if (const int entry = atomicAdd(&length, 1); entry < THREADS)
                        tokens[entry] = token, scores[entry] = score,
                        masses[entry] = row.mass(score);
                }
            });
        __syncthreads(); // The list is whole.
    }

    // Returns false, with nothing drawn, if the filters may keep tokens that are not listed.
    METHOD bool draw(const Row &row, int32_t *token_out) {
        if (length > THREADS)
            return false;
        const int entry = threadIdx.x, others = entry < length ? length : 0;
        const float score = others ? scores[entry] : -INFINITY;
        int better = 0;
        uint64_t better_mass = 0;
        for (int other = 0; other < others; other++)
            if (scores[other] > score)
                better++, better_mass += masses[other];

        bool kept = others && (!row.has_top_k() || better < row.settings.top_k);
        if (row.settings.top_p < 1) {
            const uint64_t listed = block_sum<THREADS>(kept ? masses[entry] : uint64_t(0));
            const uint64_t wanted =
                row.nucleus_mass(row.has_top_k() ? listed : row.mass_from(-INFINITY));
            if (listed < wanted)
                return false;
            kept &= better_mass < wanted;
        }
        const uint64_t mass = kept ? row.kept_mass(score, -INFINITY) : 0;
        const uint64_t target = row.drawn_mass(block_sum<THREADS>(mass));
        masses[entry] = mass; // The sum's barriers have ended the reads above.
        __syncthreads();      // The kept masses are whole.
        uint64_t earlier = 0;
        for (int other = 0; mass && other < others; other++)
            earlier += tokens[other] < tokens[entry] ? masses[other] : 0;
        if (earlier <= target && target < earlier + mass)
            *token_out = tokens[entry];
        return true;
    }
};

INLINE void sample_row(const Operands &op, int64_t index) {
    Row row = {op.logits + index * VOCABULARY, op.settings[index]};
    bool finite = true;
    const bool adjusted = row.settings.masked || row.settings.adjustment_count;
    if (adjusted) {
        float *scores = op.adjusted + int64_t(blockIdx.x) * VOCABULARY;
        finite = adjust(op, row, op.masks + index * CEIL_DIV(VOCABULARY, 32), scores);
        row.scores = scores;
    }
    float best = -INFINITY;
    int best_token = VOCABULARY;
    row.for_each([&](int token, float score) {
        finite &= (adjusted ? score : fabsf(score)) < INFINITY;
        if (score > best)
            best = score, best_token = token;
    });
    row.best = block_max<THREADS>(best);

    int32_t *token_out = op.tokens + index;
    const bool failed = __syncthreads_or(!finite) || row.best == -INFINITY;
    if (failed || row.settings.temperature == 0) {
        const int first = block_reduce<THREADS>(best == row.best ? best_token : VOCABULARY, Min());
        if (threadIdx.x == 0)
            *token_out = failed ? NOT_FINITE : first;
        return;
    }
    if (row.has_top_k() ? row.settings.top_k <= SHORTLIST_RANK : row.settings.top_p < 1) {
        __shared__ Shortlist shortlist;
        shortlist.gather(row, best, row.has_top_k() ? row.settings.top_k : SHORTLIST_RANK);
        if (shortlist.draw(row, token_out))
            return;
    }
    draw_from_row(row, threshold_by_bisection(row), token_out);
}

KERNEL void __launch_bounds__(THREADS) sample(const Operands op) {
    await_inputs();
    for (int index = blockIdx.x; index < *op.count; index += gridDim.x) {
        sample_row(op, index);
        __syncthreads(); // The next row reuses the adjusted scores and the shortlist.
    }
}
