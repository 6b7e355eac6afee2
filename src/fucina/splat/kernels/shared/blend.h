// What one splat does to one pixel, forward and backward.
//
// Both passes run front to back, so the backward pass sees the very transmittances of the forward
// pass and needs nothing of it but the image. A pixel that has ended has a transmittance of zero.
#pragma once

#include "stored.h"

#define LEAST_POWER -7.99435344f // log2(1 / 255)
#define MOST_ALPHA 0.999f
#define LEAST_TRANSMITTANCE 1e-4f

// A footprint along some columns of pixels. `dx` is their distance from its centre, and `dl` below
// a pixel's distance from its line.
typedef struct {
    real dx, line, peak;
} Column;

INLINE Column column_of(const Footprint *f, real x) {
    Column column;
    column.dx = x - f->x;
    column.line = mul_add(uniform(f->slope), column.dx, uniform(f->y));
    column.peak = mul_add(f->falloff_x * column.dx, column.dx, uniform(f->level));
    return column;
}

// Not yet capped.
INLINE real alpha_at(const Footprint *f, const Column *column, real dl) {
    const real power = mul_add(f->falloff_line * dl, dl, column->peak);
    return where(power >= LEAST_POWER, power_of_two(power));
}

typedef struct {
    real weight; // Alpha times transmittance: the splat's share of the pixel.
    real after;  // The transmittance behind the splat.
    mask varies; // Whether the weight follows the splat's exponent.
} Hit;

INLINE Hit hit_pixel(real alpha, real *transmittance) {
    Hit hit;
    hit.weight = lesser(alpha, uniform(MOST_ALPHA)) * *transmittance;
    hit.after = *transmittance - hit.weight;
    const mask goes_on = hit.after > LEAST_TRANSMITTANCE;
    hit.weight = where(goes_on, hit.weight);
    hit.varies = goes_on & (alpha <= MOST_ALPHA);
    *transmittance = where(goes_on, hit.after);
    return hit;
}

INLINE void add_colour(const Footprint *f, real weight, real rgba[4]) {
    UNROLL for (int c = 0; c < 3; c++) {
        rgba[c] = mul_add(weight, uniform(f->colour[c]), rgba[c]);
    }
    rgba[3] += weight;
}

typedef struct {
    real by_rgba[4];
    real behind;       // by_rgba times all that the splats still to come add to the pixel
    real score_weight; // Makes up for a thinly covered pixel's small gradients.
} PixelGradient;

// `image` and `gradient` point at the pixel in the first of four planes. The gradient is by the
// colour over the step's background, and by alpha apart from that.
INLINE PixelGradient load_gradient(const float *image, const float *gradient, int64_t plane,
                                   const Step *step, mask inside) {
    PixelGradient pixel;
    real rgba[4];
    UNROLL for (int c = 0; c < 4; c++) {
        rgba[c] = where(inside, load(image + c * plane));
        pixel.by_rgba[c] = where(inside, load(gradient + c * plane));
    }
    UNROLL for (int c = 0; c < 3; c++) {
        pixel.by_rgba[3] -= step->background[c] * pixel.by_rgba[c];
    }
    pixel.behind = uniform(0);
    UNROLL for (int c = 0; c < 4; c++) { pixel.behind += pixel.by_rgba[c] * rgba[c]; }
    pixel.score_weight = reciprocal(greater(rgba[3], uniform(1e-5f)));
    return pixel;
}

// Returns the loss's derivative by the splat's natural exponent at this pixel.
INLINE real hit_backward(const Footprint *f, Hit hit, PixelGradient *pixel) {
    real shade = pixel->by_rgba[3];
    UNROLL for (int c = 0; c < 3; c++) {
        shade = mul_add(pixel->by_rgba[c], uniform(f->colour[c]), shade);
    }
    pixel->behind = mul_add(-hit.weight, shade, pixel->behind);
    return where(hit.varies, hit.weight * mul_add(-pixel->behind, reciprocal(hit.after), shade));
}

// A running sum. With KAHAN, what each addition rounds away is carried into the next.
#if KAHAN
typedef struct {
    real sum, excess;
} Running;

INLINE void add_product(Running *running, real a, real b) {
    const real term = mul_add(a, b, -running->excess), sum = running->sum + term;
    running->excess = (sum - running->sum) - term;
    running->sum = sum;
}
INLINE void add_term(Running *running, real term) { add_product(running, term, uniform(1)); }
#else
typedef struct {
    real sum;
} Running;

INLINE void add_product(Running *running, real a, real b) {
    running->sum = mul_add(a, b, running->sum);
}
INLINE void add_term(Running *running, real term) { running->sum += term; }
#endif

// Sums down a column of pixels. All the sums that involve `dx` follow from these.
typedef struct {
    Running plain, dl, dl_dl, colour[3], score;
} ColumnSums;

// The exponent's gradient by the splat's centre, with the image's sides as units, is
// (across + tilt * dl, down * dl).
typedef struct {
    real across, tilt, down;
} Pull;

INLINE Pull pull_of(const Footprint *f, real dx, float width, float height) {
    const float unit = -2 * 0.693147181f; // From a falloff to the inverse of its variance.
    Pull pull;
    pull.across = unit * width * f->falloff_x * dx;
    pull.tilt = uniform(-unit * width * f->falloff_line * f->slope);
    pull.down = uniform(unit * height * f->falloff_line);
    return pull;
}

INLINE void add_pixel(ColumnSums *sums, real dl, real weight, real by_power, const real by_rgb[3]) {
    const real moment = by_power * dl;
    add_term(&sums->plain, by_power);
    add_term(&sums->dl, moment);
    add_product(&sums->dl_dl, moment, dl);
    UNROLL for (int c = 0; c < 3; c++) { add_product(sums->colour + c, weight, by_rgb[c]); }
}

INLINE void add_score(ColumnSums *sums, Pull pull, real dl, real by_power, real score_weight) {
    const real x = mul_add(pull.tilt, dl, pull.across), y = pull.down * dl;
    add_product(&sums->score, magnitude(by_power) * score_weight, root(mul_add(x, x, y * y)));
}

enum { SUM_FIELDS = 10 };

// Adds a column to `totals`, which are in the order of the fields of `Sums`.
INLINE void add_column(Running totals[SUM_FIELDS], const ColumnSums *sums, real dx) {
    const real moment = sums->plain.sum * dx;
    add_term(totals + 0, sums->plain.sum);
    add_term(totals + 1, moment);
    add_term(totals + 2, sums->dl.sum);
    add_term(totals + 3, moment * dx);
    add_term(totals + 4, sums->dl.sum * dx);
    add_term(totals + 5, sums->dl_dl.sum);
    UNROLL for (int c = 0; c < 3; c++) { add_term(totals + 6 + c, sums->colour[c].sum); }
    add_term(totals + 9, sums->score.sum);
}
