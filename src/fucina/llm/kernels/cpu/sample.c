// Sampling without a sort. Top-k, top-p and min-p are each a threshold, found by selection, and the
// draw walks the surviving tokens in order of id. A task is a row.
#include "simd.h"

enum { NOT_FINITE = -1, SPAN = 64, SPANS = CEIL_DIV(VOCABULARY, SPAN), PADDED = SPANS * SPAN };

// Tokens still in the draw, in order of id, and space for selection to reorder a copy of `values`.
typedef struct {
    float *values, *spare;
    int32_t *tokens;
    int count;
} Candidates;

// Returns the largest value v such that those >= v number `goal`, or (by mass) add up to it.
static float threshold(const float *values, int count, double goal, bool by_mass, float *spare) {
    uint32_t random = 1;
    for (;; values = spare) {
        random = random * 1664525 + 1013904223;
        const float pivot = values[(uint64_t)random * count >> 32];
        double above = 0, equal = 0;
        for (int i = 0; i < count; i++) {
            const float amount = by_mass ? values[i] : 1;
            above += amount * (values[i] > pivot);
            equal += amount * (values[i] == pivot);
        }
        const bool higher = above >= goal;
        if (!higher && (goal -= above + equal) <= 0)
            return pivot;
        int kept = 0;
        for (int i = 0; i < count; i++) {
            const float value = spare[kept] = values[i];
            kept += higher ? value > pivot : value < pivot;
        }
        if ((count = kept) == 0) // Rounding left the goal just out of reach.
            return pivot;
    }
}

static void keep_from(Candidates *candidates, float floor) {
    int kept = 0;
    for (int i = 0; i < candidates->count; i++) {
        const float value = candidates->values[kept] = candidates->values[i];
        candidates->tokens[kept] = candidates->tokens[i];
        kept += value >= floor;
    }
    candidates->count = kept;
}

// Fills `scores` with the adjusted and masked logits. Returns false if a logit is not finite.
static bool score_tokens(const Operands *op, int64_t row, float *scores) {
    const Sampling *settings = op->settings + row;
    const float *logits = op->logits + row * VOCABULARY;
    vi32 finite = splat_i32(-1);
    for (int i = 0; i + LANES <= VOCABULARY; i += LANES) {
        finite &= abs_f32(load_f32(logits + i)) < INFINITY;
        store_f32(scores + i, load_f32(logits + i));
    }
    for (int i = VOCABULARY / LANES * LANES; i < PADDED; i++) {
        scores[i] = i < VOCABULARY ? logits[i] : -INFINITY;
        finite[0] &= -(i >= VOCABULARY || __builtin_isfinite(scores[i]));
    }
    for (int i = 0; i < settings->adjustment_count; i++) {
        const Adjustment change = op->adjustments[settings->first_adjustment + i];
        const float score = scores[change.token];
        scores[change.token] =
            (score > 0 ? score / change.penalty : score * change.penalty) + change.bias;
    }
    const uint32_t *mask = op->masks + row * CEIL_DIV(VOCABULARY, 32);
    for (int i = 0; settings->masked && i < VOCABULARY; i++)
        scores[i] = mask[i / 32] >> i % 32 & 1 ? scores[i] : -INFINITY;
    return lane_bits(~finite) == 0;
}

// Narrows the scores to the `top_k` best. The k-th best of the spans' peaks is a floor for them,
// which rules out nearly every span unread.
static void keep_best(Candidates *candidates, const float *peaks, int top_k) {
    const bool limited = top_k > 0 && top_k < VOCABULARY;
    const float floor = limited && top_k <= SPANS
                            ? threshold(peaks, SPANS, top_k, false, candidates->spare)
                            : -INFINITY;
    int kept = 0;
    for (int span = 0; span < SPANS; span++) {
        for (int i = span * SPAN; peaks[span] >= floor && i < (span + 1) * SPAN; i++) {
            const float score = candidates->values[kept] = candidates->values[i];
            candidates->tokens[kept] = i;
            kept += score >= floor && score > -INFINITY;
        }
    }
    candidates->count = kept;
    if (limited && top_k < kept)
        keep_from(candidates, threshold(candidates->values, kept, top_k, false, candidates->spare));
}

static double total_of(const Candidates *candidates) {
    double total = 0;
    for (int i = 0; i < candidates->count; i++)
        total += candidates->values[i];
    return total;
}

static int sample_row(const Operands *op, int64_t row, Candidates candidates) {
    const Sampling settings = op->settings[row];
    float *values = candidates.values, peaks[SPANS], peak = -INFINITY;
    if (!score_tokens(op, row, values))
        return NOT_FINITE;
    for (int span = 0; span < SPANS; span++) {
        vf32 largest = load_f32(values + span * SPAN);
        UNROLL for (int i = LANES; i < SPAN; i += LANES) {
            largest = max_f32(largest, load_f32(values + span * SPAN + i));
        }
        peaks[span] = max_lanes(largest);
        peak = MAX(peak, peaks[span]);
    }
    if (!__builtin_isfinite(peak))
        return NOT_FINITE;
    keep_best(&candidates, peaks, settings.temperature == 0 ? 1 : settings.top_k);
    if (settings.temperature == 0)
        return candidates.tokens[0];

    // From scores to weights, of which the largest is 1.
    for (int i = 0; i < candidates.count; i += LANES)
        store_f32(values + i, exp_f32((load_f32(values + i) - peak) / settings.temperature));
    float floor = MAX(settings.min_p, 0x1p-126f);
    if (settings.top_p < 1) {
        const double mass = settings.top_p * total_of(&candidates);
        const float last = threshold(values, candidates.count, mass, true, candidates.spare);
        floor = MAX(floor, last);
    }
    keep_from(&candidates, floor);

    double left = settings.uniform * total_of(&candidates);
    int drawn = 0;
    while (drawn < candidates.count - 1 && (left -= values[drawn]) >= 0)
        drawn++;
    return candidates.tokens[drawn];
}

KERNEL void sample(const Operands *op, Worker *worker) {
    float *own = op->workspace + (int64_t)worker->thread * 3 * PADDED;
    const Candidates space = {own, own + PADDED, (int32_t *)(own + 2 * PADDED), 0};
    for_each_task(row, worker, *op->count) { op->tokens[row] = sample_row(op, row, space); }
}
