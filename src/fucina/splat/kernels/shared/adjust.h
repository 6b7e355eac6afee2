// Brings a render nearer to its photograph before the loss, and takes the gradient back again.
//
// With EXPOSED, each colour is multiplied by the photograph's own gain. With MASKED, an ignored
// pixel is replaced by the photograph's, so that it adds no error, and its gradient is zero.
#pragma once

typedef struct {
    real of_colour[3];
} Gains;

INLINE Gains gains_of_step(const Operands *op) {
    Gains gains;
    UNROLL for (int c = 0; c < 3; c++) {
#if EXPOSED
        const int view = op->visits[MIN(op->state->steps, op->planned - 1)].view;
        gains.of_colour[c] = exponential(uniform(op->exposures[view].log_gains[c]));
#else
        gains.of_colour[c] = uniform(1);
#endif
    }
    return gains;
}

// `v` where the photograph counts, and `otherwise` where it is ignored.
INLINE real if_kept(const Operands *op, int64_t pixel, real v, real otherwise) {
#if MASKED
    const uint8_t *kept = op->masks + op->step->target * op->rows * op->pitch;
    return choose(load_bytes(kept + pixel) > 0.0f, v, otherwise);
#else
    return v;
#endif
}

#if defined(ADJUST)

INLINE void adjust_pixels(const Operands *op, const Gains *gains, int x, int y, real sums[3]) {
    const int64_t plane = op->rows * op->pitch, pixel = y * op->pitch + x;
    const uint8_t *target = op->targets + op->step->target * 4 * plane + pixel;
    const real alpha = load_bytes(target + 3 * plane) * (1.0f / 255);
    UNROLL for (int c = 0; c < 3; c++) {
        const real ours = gains->of_colour[c] * load(op->image + c * plane + pixel);
        const real theirs = alpha * load_bytes(target + c * plane) * (1.0f / 255);
        store(op->adjusted + c * plane + pixel, if_kept(op, pixel, ours, theirs));
    }
    store(op->adjusted + 3 * plane + pixel,
          if_kept(op, pixel, load(op->image + 3 * plane + pixel), alpha));
}

#else

// Adds to `sums` the derivatives by the logarithms of the gains. The gradient is by the colours
// over the background and by alpha apart from them, and the background takes no gain.
INLINE void adjust_pixels(const Operands *op, const Gains *gains, int x, int y, real sums[3]) {
    const int64_t plane = op->rows * op->pitch, pixel = y * op->pitch + x;
    float *gradient = op->image_gradient + pixel;
    real by_alpha = if_kept(op, pixel, load(gradient + 3 * plane), uniform(0));
    UNROLL for (int c = 0; c < 3; c++) {
        const real by_adjusted = if_kept(op, pixel, load(gradient + c * plane), uniform(0));
        const real by_colour = gains->of_colour[c] * by_adjusted;
        store(gradient + c * plane, by_colour);
        by_alpha += op->step->background[c] * (by_colour - by_adjusted);
        sums[c] +=
            where(count_from(x) < op->step->width, by_colour * load(op->image + c * plane + pixel));
    }
    store(gradient + 3 * plane, by_alpha);
}

#endif
