// The loss and its gradient in one pass. A block has one channel of a square of PATCH pixels.
//
// The gradient at a pixel needs the SSIM of every window that holds it, so a block works out the
// windows within RADIUS of its patch, from the pixels within twice that. There are four blurs:
// down, across, across, down. In each, a thread has a run of outputs along the blur, so that it
// loads an input once for all of them, and holds them in registers until one tile of shared memory
// is free.
//
// SSIM_FORWARD stops after two blurs, of the patch's own windows alone, and leaves their slopes in
// memory. SSIM_BACKWARD goes on from there.
#include "lanes.h"

#include "../shared/loss.h"

static_assert(PATCH == WARP && THREADS == 256, "the runs below share out the work");
constexpr int WINDOWS = PATCH + 2 * REACH, PIXELS = WINDOWS + 2 * RADIUS;
constexpr int STRIDE = PIXELS + 1; // Odd, so that lanes on different rows use different banks.
constexpr int OWN = PATCH * PATCH / THREADS;

union Shared {
    float pictures[2][PIXELS][STRIDE];
    float maps[MEAN_MAPS][WINDOWS][STRIDE];
};

// `fetch(i, values)` gives the inputs at place i of RUN + 2 * RADIUS.
template <int RUN, int MAPS, typename Fetch>
INLINE void blur_run(float (&sums)[RUN][MAPS], Fetch fetch) {
    UNROLL for (int i = 0; i < RUN + 2 * RADIUS; i++) {
        float values[MAPS];
        fetch(i, values);
        UNROLL for (int out = 0; out < RUN; out++) {
            UNROLL for (int map = 0; map < MAPS; map++) {
                if (out == i)
                    sums[out][map] = tap_weight(0) * values[map];
                else if (out < i && i - out < TAPS)
                    sums[out][map] = fmaf(tap_weight(i - out), values[map], sums[out][map]);
            }
        }
    }
}

template <int RUN, int MAPS>
INLINE void blur_across(const Shared &shared, int row, int first, float (&sums)[RUN][MAPS]) {
    blur_run(sums, [&](int i, float *values) {
        UNROLL for (int map = 0; map < MAPS; map++) {
            values[map] = shared.maps[map][row][first + i];
        }
    });
}

// Replaces the shared tile by every thread's run, which goes `down` a column or else along a row.
template <int RUN, int MAPS>
INLINE void publish(Shared &shared, bool has_run, int row, int column, bool down,
                    const float (&values)[RUN][MAPS]) {
    __syncthreads(); // The tile has been read.
    if (has_run) {
        UNROLL for (int i = 0; i < RUN; i++) {
            UNROLL for (int map = 0; map < MAPS; map++) {
                if (!down || row + i < WINDOWS)
                    shared.maps[map][row + i * down][column + i * !down] = values[i][map];
            }
        }
    }
    __syncthreads(); // It is whole again.
}

INLINE bool in_image(const Step *step, int x, int y) {
    return (unsigned)x < step->width && (unsigned)y < step->height;
}

// Returns whether the render and the target differ anywhere.
INLINE bool load_pictures(const Operands &op, const Channel &channel, int left, int top,
                          Shared &shared) {
    constexpr int ROUNDS = CEIL_DIV(PIXELS * PIXELS, THREADS);
    float render[ROUNDS], target[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int place = min(round * THREADS + (int)threadIdx.x, PIXELS * PIXELS - 1);
        const int x = left - MARGIN + place % PIXELS, y = top - MARGIN + place / PIXELS;
        const bool inside = in_image(op.step, x, y);
        const int pixel = inside ? y * (int)op.pitch + x : 0;
        render[round] = where(inside, rendered_at(&channel, pixel));
        target[round] = where(inside, target_at(&channel, pixel));
    }
    bool differs = false;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        const int place = round * THREADS + threadIdx.x;
        differs |= render[round] != target[round];
        if (place < PIXELS * PIXELS) {
            shared.pictures[0][place / PIXELS][place % PIXELS] = render[round];
            shared.pictures[1][place / PIXELS][place % PIXELS] = target[round];
        }
    }
    return __syncthreads_or(differs);
}

INLINE void blur_pictures_down(Shared &shared) {
    constexpr int RUN = CEIL_DIV(WINDOWS, THREADS / PIXELS);
    const int column = threadIdx.x % PIXELS, first = threadIdx.x / PIXELS * RUN;
    float sums[RUN][MEAN_MAPS];
    if (first < WINDOWS) {
        blur_run(sums, [&](int i, float *maps) {
            const int row = min(first + i, PIXELS - 1);
            fill_maps(shared.pictures[0][row][column], shared.pictures[1][row][column], maps);
        });
    }
    publish(shared, first < WINDOWS, first, column, true, sums);
}

// Leaves the slopes of SSIM. Returns the sum of 1 - SSIM over the thread's pixels of the patch.
INLINE float compare_windows(const Step *step, int left, int top, Shared &shared) {
    constexpr int RUN = WINDOWS / (THREADS / WINDOWS);
    const int row = threadIdx.x % WINDOWS, first = threadIdx.x / WINDOWS * RUN;
    float means[RUN][MEAN_MAPS], slopes[RUN][SLOPE_MAPS], dissimilarity = 0;
    if (first < WINDOWS) {
        blur_across(shared, row, first, means);
        UNROLL for (int i = 0; i < RUN; i++) {
            const int x = first + i - REACH, y = row - REACH;
            const bool inside = in_image(step, left + x, top + y);
            const float ssim = similarity(means[i], slopes[i]);
            UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
                slopes[i][map] = where(inside, slopes[i][map]);
            }
            dissimilarity += where(inside && (unsigned)x < PATCH && (unsigned)y < PATCH, 1 - ssim);
        }
    }
    publish(shared, first < WINDOWS, row, first, false, slopes);
    return dissimilarity;
}

#if defined(SSIM_FORWARD)

KERNEL void __launch_bounds__(THREADS) ssim_forward(const Operands op) {
    __shared__ Shared shared;
    const int c = blockIdx.x % 4, patch = blockIdx.x / 4, across = CEIL_DIV((int)op.pitch, PATCH);
    const int left = patch % across * PATCH, top = patch / across * PATCH;
    float dissimilarity = 0;
    if (c < 3 && in_image(op.step, left, top)) {
        // The slopes of windows in which the pictures are equal cancel, so they may be zero.
        const bool differs = load_pictures(op, channel_of(&op, c), left, top, shared);
        if (differs) {
            blur_pictures_down(shared);
            dissimilarity = block_sum(compare_windows(op.step, left, top, shared));
        }
        for (int row = warp_index(); row < PATCH; row += THREADS / WARP) {
            UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
                if (in_image(op.step, left + lane_index(), top + row))
                    op.slopes[slope_place(&op, c, map, left + lane_index(), top + row)] =
                        differs ? shared.maps[map][row][lane_index()] : 0;
            }
        }
    }
    if (threadIdx.x == 0)
        reinterpret_cast<float2 *>(op.errors)[blockIdx.x] = make_float2(0, dissimilarity);
}

#else

#if defined(SSIM_BACKWARD)
// Returns whether any slope is not zero.
INLINE bool load_slopes(const Operands &op, int c, int left, int top, Shared &shared) {
    bool matters = false;
    UNROLL for (int first = 0; first < WINDOWS * WINDOWS; first += THREADS) {
        const int place = min(first + (int)threadIdx.x, WINDOWS * WINDOWS - 1);
        const int x = left - RADIUS + place % WINDOWS, y = top - RADIUS + place / WINDOWS;
        UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
            const float slope =
                in_image(op.step, x, y) ? op.slopes[slope_place(&op, c, map, x, y)] : 0;
            matters |= slope != 0;
            if (first + threadIdx.x < WINDOWS * WINDOWS)
                shared.maps[map][place / WINDOWS][place % WINDOWS] = slope;
        }
    }
    return __syncthreads_or(matters);
}
#endif

INLINE void blur_slopes_across(Shared &shared) {
    constexpr int RUN = 8;
    const int row = threadIdx.x % WINDOWS, first = threadIdx.x / WINDOWS * RUN;
    float sums[RUN][SLOPE_MAPS];
    if (first < PATCH)
        blur_across(shared, row, first, sums);
    publish(shared, first < PATCH, row, first, false, sums);
}

// A thread ends with OWN pixels of one column. Both of these give their gradients, and return their
// sums of absolute errors and of 1 - SSIM.
INLINE float2 compare_colour(const Operands &op, const Channel &channel, int left, int top,
                             float gradients[OWN]) {
    __shared__ Shared shared;
#if defined(SSIM_BACKWARD)
    if (!load_slopes(op, blockIdx.x % 4, left, top, shared))
#else
    if (!load_pictures(op, channel, left, top, shared))
#endif
        return make_float2(0, 0); // Equal pictures are the loss's minimum.
    const int column = lane_index(), first = warp_index() * OWN;
    float x[OWN], y[OWN], slopes[OWN][SLOPE_MAPS], error = 0;
#if defined(SSIM_BACKWARD)
    UNROLL for (int i = 0; i < OWN; i++) {
        const bool inside = in_image(op.step, left + column, top + first + i);
        const int pixel = inside ? (top + first + i) * (int)op.pitch + left + column : 0;
        x[i] = where(inside, rendered_at(&channel, pixel));
        y[i] = where(inside, target_at(&channel, pixel));
    }
    const float dissimilarity = threadIdx.x == 0 ? op.errors[2 * blockIdx.x + 1] : 0;
#else
    UNROLL for (int i = 0; i < OWN; i++) {
        x[i] = shared.pictures[0][MARGIN + first + i][MARGIN + column];
        y[i] = shared.pictures[1][MARGIN + first + i][MARGIN + column];
    }
    blur_pictures_down(shared);
    const float dissimilarity = compare_windows(op.step, left, top, shared);
#endif
    blur_slopes_across(shared);
    blur_run(slopes, [&](int i, float *values) {
        UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
            values[map] = shared.maps[map][first + i][column];
        }
    });
    UNROLL for (int i = 0; i < OWN; i++) {
        error += fabsf(x[i] - y[i]);
        gradients[i] = colour_gradient(op.step, x[i], y[i], slopes[i]);
    }
    return make_float2(error, dissimilarity);
}

INLINE float2 compare_alpha(const Operands &op, const Channel &channel, int x, int first_y,
                            float gradients[OWN]) {
    float error = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
        if (in_image(op.step, x, first_y + i)) {
            const int64_t pixel = (first_y + i) * op.pitch + x;
            const float excess = channel.render_alpha[pixel] - target_alpha_at(&channel, pixel);
            error += fabsf(excess);
            gradients[i] = signed_like(excess, op.step->alpha_weight);
        }
    }
    return make_float2(error, 0);
}

KERNEL void __launch_bounds__(THREADS, 3) KERNEL_NAME(const Operands op) {
    const int c = blockIdx.x % 4, patch = blockIdx.x / 4, across = CEIL_DIV((int)op.pitch, PATCH);
    const int left = patch % across * PATCH, top = patch / across * PATCH;
    const int x = left + lane_index(), first_y = top + warp_index() * OWN;
    float gradients[OWN] = {};
    float2 errors = make_float2(0, 0);
    if (in_image(op.step, left, top)) {
        const Channel channel = channel_of(&op, c);
        errors = c < 3 ? compare_colour(op, channel, left, top, gradients)
                       : compare_alpha(op, channel, x, first_y, gradients);
        UNROLL for (int i = 0; i < OWN; i++) {
            if (in_image(op.step, x, first_y + i))
                op.image_gradient[(c * op.rows + first_y + i) * op.pitch + x] = gradients[i];
        }
        errors = make_float2(block_sum(errors.x), block_sum(errors.y));
    }
    if (threadIdx.x == 0)
        reinterpret_cast<float2 *>(op.errors)[blockIdx.x] = errors;
}

#endif
