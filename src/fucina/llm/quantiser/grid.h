// The values that one group of weights can take, and how to fit them to the weights.
// Each lane is another row of the matrix, so no result depends on the number of lanes.
#pragma once

#include "simd.h"

#define LARGEST_HALF 65504.0f

// A weight is `scale * level + offset`, for a level from LOWEST to HIGHEST.
typedef struct {
    vf32 scale, offset;
} Grid;

#if TABLE
static const float LEVELS[16] = {TABLE_LEVELS};
static const float MIDPOINTS[16] = {TABLE_MIDPOINTS}; // Each lies below the level of its index.
#endif

INLINE vf32 clamp(vf32 v, float low, float high) {
    return min_f32(max_f32(v, splat_f32(low)), splat_f32(high));
}

// The sum has no bits left for a fraction.
INLINE vf32 round_within(vf32 v, float low, float high) {
    return (clamp(v, low, high) + 0x1.8p23f) - 0x1.8p23f;
}

// Zero where the divisor has vanished.
INLINE vf32 ratio(vf32 a, vf32 b) { return select_f32(abs_f32(b) > 1e-30f, a / b, splat_f32(0)); }

INLINE vf32 as_half(vf32 v) {
    half halves[LANES];
    store_f16(halves, clamp(v, -LARGEST_HALF, LARGEST_HALF));
    return load_f16(halves);
}

INLINE vf32 look_up(const float table[16], vi32 index) {
#if LANES == 8 && !defined(__clang__)
    return __builtin_shuffle(load_f32(table), load_f32(table + 8), index);
#elif LANES == 16 && !defined(__clang__)
    return __builtin_shuffle(load_f32(table), index);
#elif SIMD_NEON
    const vi32 bytes = index * 0x04040404 + 0x03020100;
    return (vf32)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
#else
    vf32 values;
    for_each_lane(i) values[i] = table[index[i]];
    return values;
#endif
}

// Lanes of `a` and `b` in turn, from their lower halves or from their upper ones.
INLINE vf32 interleave(vf32 a, vf32 b, bool upper) {
    const vi32 lanes = lane_indices(), index = (lanes >> 1) + upper * LANES / 2;
#ifdef __clang__
    vf32 mixed;
    for_each_lane(i) mixed[i] = (i % 2 ? b : a)[index[i]];
    return mixed;
#else
    return __builtin_shuffle(a, b, index + (lanes & 1) * LANES);
#endif
}

INLINE vi32 nearest_code(vf32 v) {
#if TABLE
    vi32 code = (v > MIDPOINTS[8]) & 8;
    UNROLL for (int step = 4; step > 0; step /= 2) {
        code |= (v > look_up(MIDPOINTS, code | step)) & step;
    }
    return code;
#else
    return round_to_i32(clamp(v, LOWEST, HIGHEST)) + ZERO;
#endif
}

INLINE vf32 nearest_level(vf32 v) {
#if TABLE
    return look_up(LEVELS, nearest_code(v));
#else
    return round_within(v, LOWEST, HIGHEST);
#endif
}

// The least and the greatest weight; without offsets, zero and the weight farthest from it.
typedef struct {
    vf32 low, high;
} Range;

INLINE Range range_of(const vf32 *values) {
    vf32 low = values[0], high = values[0];
    for (int k = 1; k < GROUP; k++) {
        low = min_f32(low, values[k]);
        high = max_f32(high, values[k]);
    }
    if (!OFFSET)
        return (Range){splat_f32(0), select_f32(high > -low, high, low)};
    return (Range){NESTED ? min_f32(low, splat_f32(0)) : low, high};
}

// The grid that puts the ends of a range at two given levels, which may lie past the format's.
INLINE Grid stretch(Range range, const float ends[2]) {
    const vf32 scale = (range.high - range.low) / (ends[1] - ends[0]);
    return (Grid){scale, range.low - scale * ends[0]};
}

// Rounds to each trial grid, refits that grid to the levels by least squares, and keeps the best.
static Grid fit_grid(const vf32 *values, const vf32 *weights, const float *trials, int count) {
    const Range range = range_of(values);
    vf32 total = {0}, mean = {0}, centred[GROUP];
    for (int k = 0; OFFSET && k < GROUP; k++) {
        total += weights[k];
        mean = fma_f32(weights[k], values[k], mean);
    }
    mean = ratio(mean, total);
    for (int k = 0; k < GROUP; k++)
        centred[k] = weights[k] * (values[k] - mean);

    Grid best = stretch(range, trials);
    vf32 best_gain = {0};
    for (int trial = 0; trial < count; trial++) {
        const Grid grid = stretch(range, trials + 2 * trial);
        const vf32 inverse = ratio(splat_f32(1), grid.scale), shift = -grid.offset * inverse;
        vf32 levels = {0}, squares = {0}, products = {0};
        for (int k = 0; k < GROUP; k++) {
            const vf32 level = nearest_level(fma_f32(values[k], inverse, shift));
            const vf32 weighted = weights[k] * level;
            levels += weighted;
            squares = fma_f32(weighted, level, squares);
            products = fma_f32(centred[k], level, products);
        }
        const vf32 centre = OFFSET ? ratio(levels, total) : splat_f32(0);
        Grid refit = {ratio(products, squares - centre * levels)};
        refit.offset = mean - refit.scale * centre;
        const vf32 gain = refit.scale * products; // What the fit takes off the squared error.
        // A fit far from its trial comes of cancellation, where one weight outweighs the rest.
        const vi32 better = (gain > best_gain) & (abs_f32(refit.scale * inverse - 1) < 0.5f) &
                            (refit.offset <= (NESTED ? 0 : INFINITY));
        best_gain = select_f32(better, gain, best_gain);
        best.scale = select_f32(better, refit.scale, best.scale);
        best.offset = select_f32(better, refit.offset, best.offset);
    }
    return best;
}

// Widens a block's grid to hold that of one more of its groups.
INLINE Grid widen(Grid block, Grid group) {
    const vi32 larger = abs_f32(group.scale) > abs_f32(block.scale);
    return (Grid){select_f32(larger, group.scale, block.scale),
                  min_f32(block.offset, group.offset)};
}

// Where groups nest in a block, theirs are whole multiples of the block's scale and offset. These
// are rounded away from zero among the subnormal halves, whose steps are coarse.
INLINE Grid block_units(Grid widest, float headroom) {
    const float factor = headroom / (OFFSET ? HIGHEST_FACTOR : LOWEST_FACTOR);
    const vf32 scale = widest.scale * factor, half_step = splat_f32(0x1p-25f);
    return (Grid){as_half(scale + select_f32(scale < 0, -half_step, half_step)),
                  as_half(widest.offset * factor - half_step)};
}

// What a file stores for a grid: factors of the block's units, or else the halves themselves.
INLINE Grid to_stored(Grid grid, Grid inverse_units) {
    if (!NESTED)
        return (Grid){as_half(grid.scale), as_half(grid.offset)};
    return (Grid){round_within(grid.scale * inverse_units.scale, LOWEST_FACTOR, HIGHEST_FACTOR),
                  round_within(grid.offset * inverse_units.offset, 0, HIGHEST_FACTOR)};
}
