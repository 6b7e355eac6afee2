// The loss at one pixel: L1 and SSIM of each colour over the step's background, and L1 of alpha.
// Outside the image both pictures are zero.
#pragma once

enum { RADIUS = 5, TAPS = 2 * RADIUS + 1 };

// How far outside its patch a task looks at windows, and at pixels.
#if defined(SSIM_FORWARD)
enum { REACH = 0, MARGIN = RADIUS };
#else
enum { REACH = RADIUS, MARGIN = 2 * RADIUS };
#endif

// A Gaussian of sigma 1.5 that sums to 1.
INLINE float tap_weight(int tap) {
    const float weights[RADIUS + 1] = {0.266011725f, 0.213005538f, 0.109360690f,
                                       0.036000772f, 0.007598758f, 0.001028380f};
    return weights[tap < RADIUS ? RADIUS - tap : tap - RADIUS];
}

typedef struct {
    const float *render, *render_alpha;
    const uint8_t *target, *target_alpha; // Not premultiplied.
    float background;
} Channel;

INLINE Channel channel_of(const Operands *op, int channel) {
    const int64_t plane = op->rows * op->pitch;
    const uint8_t *target = op->targets + op->step->target * 4 * plane;
    const Channel planes = {op->image + channel * plane, op->image + 3 * plane,
                            target + channel * plane, target + 3 * plane,
                            op->step->background[MIN(channel, 2)]};
    return planes;
}

// Where both pictures are transparent, both are exactly the background.
INLINE real rendered_at(const Channel *c, int64_t pixel) {
    return mul_add(1.0f - load(c->render_alpha + pixel), uniform(c->background),
                   load(c->render + pixel));
}
INLINE real target_alpha_at(const Channel *c, int64_t pixel) {
    return load_bytes(c->target_alpha + pixel) * (1.0f / 255);
}
INLINE real target_at(const Channel *c, int64_t pixel) {
    const real colour = load_bytes(c->target + pixel) * (1.0f / 255);
    return mul_add(target_alpha_at(c, pixel), colour - c->background, uniform(c->background));
}

INLINE real signed_like(real v, float size) {
    return where(v > 0.0f, uniform(size)) - where(v < 0.0f, uniform(size));
}

// SSIM depends on the local means of these four maps of the render x and the target y.
enum { MEAN_X, MEAN_Y, MEAN_SQUARES, MEAN_PRODUCT, MEAN_MAPS };
// Its derivatives by the three of them that depend on x.
enum { BY_MEAN_X, BY_SQUARES, BY_PRODUCT, SLOPE_MAPS };

// Where a slope waits between SSIM_FORWARD and SSIM_BACKWARD.
INLINE int64_t slope_place(const Operands *op, int channel, int map, int x, int y) {
    return ((channel * SLOPE_MAPS + map) * op->rows + y) * op->pitch + x;
}

INLINE void fill_maps(real x, real y, real maps[MEAN_MAPS]) {
    maps[MEAN_X] = x;
    maps[MEAN_Y] = y;
    maps[MEAN_SQUARES] = mul_add(x, x, y * y);
    maps[MEAN_PRODUCT] = x * y;
}

INLINE real similarity(const real means[MEAN_MAPS], real slopes[SLOPE_MAPS]) {
    const float c1 = 0.01f * 0.01f, c2 = 0.03f * 0.03f;
    const real x = means[MEAN_X], y = means[MEAN_Y];
    const real product = x * y, squares = mul_add(x, x, y * y);
    const real light = 2.0f * product + c1, structure = 2.0f * (means[MEAN_PRODUCT] - product) + c2;
    const real per_light = reciprocal(squares + c1);
    const real per_contrast = reciprocal(means[MEAN_SQUARES] - squares + c2);
    const real scale = per_light * per_contrast, ssim = light * structure * scale;
    slopes[BY_MEAN_X] =
        2.0f * (y * (structure - light) * scale + x * ssim * (per_contrast - per_light));
    slopes[BY_SQUARES] = -ssim * per_contrast;
    slopes[BY_PRODUCT] = 2.0f * light * scale;
    return ssim;
}

// `slopes` are blurred: they gather from every window that the pixel is in.
INLINE real colour_gradient(const Step *step, real x, real y, const real slopes[SLOPE_MAPS]) {
    const real by_ssim =
        mul_add(2.0f * x, slopes[BY_SQUARES], mul_add(y, slopes[BY_PRODUCT], slopes[BY_MEAN_X]));
    return signed_like(x - y, step->l1_weight) - step->ssim_weight * by_ssim;
}
