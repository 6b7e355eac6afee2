// The loss and its gradient in one pass. A task is one channel of a square of PATCH pixels.
//
// The gradient at a pixel needs the SSIM of every window that holds it, so a patch works out the
// windows within RADIUS of it, from the pixels within MARGIN.
//
// SSIM_FORWARD works out the patch's own windows alone, and leaves their slopes in memory.
// SSIM_BACKWARD goes on from there.
#if defined(LOSS) // In the other two, sixteen lanes would straddle the image's left edge.
#define MAX_LANES 16
#endif

#include "lanes.h"

#include "../shared/loss.h"

enum {
    APRON = CEIL_DIV(MARGIN, 8) * 8, // Whole vectors. Column APRON is the patch's first.
    HALF_APRON = 8,
    OVERHANG = (APRON - HALF_APRON) % LANES, // Of a vector of windows, past the patch's edge.
    STRIDE = PATCH + 2 * APRON,
    PIXEL_ROWS = PATCH + 2 * MARGIN,
    WINDOW_ROWS = PATCH + 2 * REACH,
};

typedef struct {
    int left, top;
    _Alignas(CACHE_LINE) float maps[MEAN_MAPS][PIXEL_ROWS][STRIDE];
    float slopes[SLOPE_MAPS][WINDOW_ROWS][STRIDE];
} Patch;

INLINE real blur(const float *first, int stride) {
    real sum = tap_weight(RADIUS) * load(first + RADIUS * stride);
    UNROLL for (int tap = 0; tap < RADIUS; tap++) {
        const real both = load(first + tap * stride) + load(first + (TAPS - 1 - tap) * stride);
        sum = mul_add(uniform(tap_weight(tap)), both, sum);
    }
    return sum;
}

INLINE mask in_image(const Step *step, int x, int y) {
    const int width = y >= 0 && y < step->height ? step->width : 0;
    return (count_from(x) >= 0) & (count_from(x) < width);
}

// Of a vector of windows that meets the patch, the lanes that lie in it.
INLINE mask own_lanes(int column) {
    const whole columns = count_from(column);
    return OVERHANG ? (columns >= APRON) & (columns < APRON + PATCH) : splat_i32(-1);
}

// Returns whether the render and the target differ anywhere.
static bool load_patch(const Operands *op, const Channel *channel, Patch *patch) {
    mask differs = {0};
    for (int row = 0; row < PIXEL_ROWS; row++) {
        for (int column = 0; column < STRIDE; column += LANES) {
            const int x = patch->left - APRON + column, y = patch->top - MARGIN + row;
            const mask inside = in_image(op->step, x, y);
            const int64_t pixel = lane(inside, 0) ? y * op->pitch + x : 0;
            real maps[MEAN_MAPS];
            fill_maps(where(inside, rendered_at(channel, pixel)),
                      where(inside, target_at(channel, pixel)), maps);
            differs |= maps[MEAN_X] != maps[MEAN_Y];
            UNROLL for (int map = 0; map < MEAN_MAPS; map++) {
                store(&patch->maps[map][row][column], maps[map]);
            }
        }
    }
    return in_any_lane(differs);
}

// Returns the sum of 1 - SSIM over the patch's own pixels.
static float compare_windows(const Step *step, Patch *patch) {
    Total dissimilarity = {0};
    for (int row = 0; row < WINDOW_ROWS; row++) {
        _Alignas(CACHE_LINE) float columns[MEAN_MAPS][STRIDE];
        for (int map = 0; map < MEAN_MAPS; map++)
            for (int column = 0; column < STRIDE; column += LANES)
                store(&columns[map][column], blur(&patch->maps[map][row][column], STRIDE));
        for (int column = HALF_APRON; column < STRIDE - HALF_APRON; column += LANES) {
            real means[MEAN_MAPS], slopes[SLOPE_MAPS];
            UNROLL for (int map = 0; map < MEAN_MAPS; map++) {
                means[map] = blur(&columns[map][column - RADIUS], 1);
            }
            const real ssim = similarity(means, slopes);
            const mask inside =
                in_image(step, patch->left - APRON + column, patch->top - REACH + row);
            UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
                store(&patch->slopes[map][row][column], where(inside, slopes[map]));
            }
            if (row >= REACH && row < REACH + PATCH && column >= APRON - OVERHANG &&
                column < APRON + PATCH)
                add_to(&dissimilarity, where(inside & own_lanes(column), 1.0f - ssim));
        }
    }
    return total_of(dissimilarity);
}

INLINE void place_patch(const Operands *op, int task, Patch *patch) {
    const int across = CEIL_DIV(op->pitch, PATCH);
    patch->left = task / 4 % across * PATCH;
    patch->top = task / 4 / across * PATCH;
}

INLINE int task_count(const Operands *op) {
    return 4 * CEIL_DIV(op->pitch, PATCH) * CEIL_DIV(op->rows, PATCH);
}

#if defined(SSIM_FORWARD)

// The slopes of windows in which the pictures are equal cancel, so they may be zero.
static void store_slopes(const Operands *op, int c, const Patch *patch, bool differs) {
    const size_t bytes = MIN(PATCH, op->step->width - patch->left) * sizeof(float);
    for (int map = 0; map < SLOPE_MAPS; map++) {
        for (int row = 0; row < MIN(PATCH, op->step->height - patch->top); row++) {
            float *target = op->slopes + slope_place(op, c, map, patch->left, patch->top + row);
            differs ? memcpy(target, &patch->slopes[map][row][APRON], bytes)
                    : memset(target, 0, bytes);
        }
    }
}

KERNEL void ssim_forward(const Operands *op, Worker *worker) {
    const unsigned mode = flush_subnormals();
    for_each_task(task, worker, task_count(op)) {
        const Channel channel = channel_of(op, task % 4);
        Patch patch;
        place_patch(op, task, &patch);
        float *errors = op->errors + 2 * task;
        errors[0] = errors[1] = 0;
        if (task % 4 == 3 || patch.left >= op->step->width || patch.top >= op->step->height)
            continue;
        const bool differs = load_patch(op, &channel, &patch);
        if (differs)
            errors[1] = compare_windows(op->step, &patch);
        store_slopes(op, task % 4, &patch, differs);
    }
    restore_mode(mode);
}

#else

#if defined(SSIM_BACKWARD)
// Fills in what `write_gradient` reads. Returns whether any slope is not zero.
static bool prepare_patch(const Operands *op, int task, const Channel *channel, Patch *patch) {
    mask matters = {0};
    for (int row = 0; row < WINDOW_ROWS; row++) {
        for (int column = HALF_APRON; column < STRIDE - HALF_APRON; column += LANES) {
            const int x = patch->left - APRON + column, y = patch->top - REACH + row;
            const mask inside = in_image(op->step, x, y);
            UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
                const int64_t place = lane(inside, 0) ? slope_place(op, task % 4, map, x, y) : 0;
                const real slopes = where(inside, load(op->slopes + place));
                matters |= slopes != 0.0f;
                store(&patch->slopes[map][row][column], slopes);
            }
        }
    }
    if (!in_any_lane(matters))
        return false;
    for (int row = 0; row < MIN(PATCH, op->step->height - patch->top); row++) {
        for (int column = 0; column < MIN(PATCH, op->step->width - patch->left); column += LANES) {
            const mask inside = in_image(op->step, patch->left + column, patch->top + row);
            const int64_t pixel = (patch->top + row) * op->pitch + patch->left + column;
            store(&patch->maps[MEAN_X][MARGIN + row][APRON + column],
                  where(inside, rendered_at(channel, pixel)));
            store(&patch->maps[MEAN_Y][MARGIN + row][APRON + column],
                  where(inside, target_at(channel, pixel)));
        }
    }
    return true;
}
#else
// The same from the pictures, with the task's sum of 1 - SSIM. Returns whether they differ.
static bool prepare_patch(const Operands *op, int task, const Channel *channel, Patch *patch) {
    const bool differs = load_patch(op, channel, patch);
    if (differs)
        op->errors[2 * task + 1] = compare_windows(op->step, patch);
    return differs;
}
#endif

// Returns the sum of absolute errors.
static float write_gradient(const Operands *op, const Patch *patch, float *gradient) {
    const int columns = MIN(PATCH, op->step->width - patch->left);
    Total error = {0};
    for (int row = 0; row < MIN(PATCH, op->step->height - patch->top); row++) {
        _Alignas(CACHE_LINE) float blurred[SLOPE_MAPS][STRIDE];
        for (int map = 0; map < SLOPE_MAPS; map++)
            for (int column = HALF_APRON; column < STRIDE - HALF_APRON; column += LANES)
                store(&blurred[map][column], blur(&patch->slopes[map][row][column], STRIDE));
        for (int column = 0; column < columns; column += LANES) {
            real slopes[SLOPE_MAPS];
            UNROLL for (int map = 0; map < SLOPE_MAPS; map++) {
                slopes[map] = blur(&blurred[map][APRON + column - RADIUS], 1);
            }
            const real x = load(&patch->maps[MEAN_X][MARGIN + row][APRON + column]);
            const real y = load(&patch->maps[MEAN_Y][MARGIN + row][APRON + column]);
            add_to(&error, magnitude(x - y));
            store(gradient + row * op->pitch + column, colour_gradient(op->step, x, y, slopes));
        }
    }
    return total_of(error);
}

static void clear_gradient(const Operands *op, const Patch *patch, float *gradient) {
    for (int row = 0; row < MIN(PATCH, op->step->height - patch->top); row++)
        memset(gradient + row * op->pitch, 0,
               MIN(PATCH, op->step->width - patch->left) * sizeof(float));
}

static float compare_alpha(const Operands *op, const Channel *channel, const Patch *patch,
                           float *gradient) {
    Total error = {0};
    for (int row = 0; row < MIN(PATCH, op->step->height - patch->top); row++) {
        for (int column = 0; column < MIN(PATCH, op->step->width - patch->left); column += LANES) {
            const int64_t pixel = (patch->top + row) * op->pitch + patch->left + column;
            const real excess =
                where(count_from(patch->left + column) < op->step->width,
                      load(channel->render_alpha + pixel) - target_alpha_at(channel, pixel));
            add_to(&error, magnitude(excess));
            store(gradient + row * op->pitch + column, signed_like(excess, op->step->alpha_weight));
        }
    }
    return total_of(error);
}

KERNEL void KERNEL_NAME(const Operands *op, Worker *worker) {
    const unsigned mode = flush_subnormals();
    for_each_task(task, worker, task_count(op)) {
        const int c = task % 4;
        const Channel channel = channel_of(op, c);
        Patch patch;
        place_patch(op, task, &patch);
        float *errors = op->errors + 2 * task;
#if defined(LOSS)
        errors[0] = errors[1] = 0;
#endif
        if (patch.left >= op->step->width || patch.top >= op->step->height)
            continue;
        float *gradient = op->image_gradient + (c * op->rows + patch.top) * op->pitch + patch.left;
        if (c == 3) {
            errors[0] = compare_alpha(op, &channel, &patch, gradient);
        } else if (prepare_patch(op, task, &channel, &patch)) {
            errors[0] = write_gradient(op, &patch, gradient);
        } else {
            clear_gradient(op, &patch, gradient); // Equal pictures are the loss's minimum.
        }
    }
    restore_mode(mode);
}

#endif
