// A splat as one camera sees it.
//
// Its 2D Gaussian is kept as two independent ones: along x, and along y about the line
// y = slope * x. Unlike an inverse covariance, this form subtracts no large, nearly equal numbers
// for a long, thin splat, and its exponent is never positive.
#pragma once

#include "splat.h"

#define NEAR_PLANE 0.01f
#define DILATION 0.3f     // Added to the covariance's diagonal.
#define GUARD_BAND 0.15f  // Of the image, on each side; the Jacobian is taken within it.
#define LOG_255 5.541264f // Alpha under 1/255 is skipped.

typedef struct {
    mask visible;
    real depth, inverse_depth;
    real u, v;                 // The centre on the plane z = 1,
    real held_u, held_v;       // and the same, held within the guard band.
    real x, y;                 // The centre in pixels.
    Vec3 to_x, to_y;           // The Jacobian's rows, in world coordinates.
    Vec3 spread_x, spread_y;   // How far each axis of the splat reaches on the screen.
    real variance_x;           // The dilation is in both variances.
    real slope, variance_line; // The variance of y - slope * x.
    real log_opacity;
    real half_width, half_height; // Of the region where alpha counts.
} Projection;

#if ANTIALIAS
typedef struct { // The 2D Gaussian in the same form, before the dilation.
    real variance_x, slope, variance_line;
    Vec3 off_line;
} Undilated;

INLINE Undilated undilated(const Projection *p) {
    Undilated bare;
    bare.variance_x = dot(p->spread_x, p->spread_x) + 1e-15f;
    bare.slope = dot(p->spread_x, p->spread_y) * reciprocal(bare.variance_x);
    bare.off_line = plus_times(p->spread_y, -bare.slope, p->spread_x);
    bare.variance_line = dot(bare.off_line, bare.off_line) + 1e-15f;
    return bare;
}

// Mip-Splatting's 2D filter: the dilation spreads a splat's light, and adds none.
INLINE real shown_opacity(const Gaussian *g, const Projection *p) {
    const Undilated bare = undilated(p);
    return g->opacity * root(bare.variance_x * reciprocal(p->variance_x) *
                             (bare.variance_line * reciprocal(p->variance_line)));
}
#else
INLINE real shown_opacity(const Gaussian *g, const Projection *p) { return g->opacity; }
#endif

INLINE Projection project_gaussian(const Gaussian *g, const Step *step) {
    const Vec3 right = uniform3(step->rotation[0]), down = uniform3(step->rotation[1]);
    const Vec3 forward = uniform3(step->rotation[2]);
    const float width = step->width, height = step->height;
    Projection p;
    p.depth = dot(forward, g->mean) + step->translation[2];
    p.inverse_depth = reciprocal(greater(p.depth, uniform(NEAR_PLANE)));
    p.u = (dot(right, g->mean) + step->translation[0]) * p.inverse_depth;
    p.v = (dot(down, g->mean) + step->translation[1]) * p.inverse_depth;
    p.x = p.u * step->fx + step->cx;
    p.y = p.v * step->fy + step->cy;
    const real per_fx = reciprocal(uniform(step->fx)), per_fy = reciprocal(uniform(step->fy));
    p.held_u = lesser(greater(p.u, (-GUARD_BAND * width - step->cx) * per_fx),
                      ((1 + GUARD_BAND) * width - step->cx) * per_fx);
    p.held_v = lesser(greater(p.v, (-GUARD_BAND * height - step->cy) * per_fy),
                      ((1 + GUARD_BAND) * height - step->cy) * per_fy);
    p.to_x = times(step->fx * p.inverse_depth, plus_times(right, -p.held_u, forward));
    p.to_y = times(step->fy * p.inverse_depth, plus_times(down, -p.held_v, forward));

    p.spread_x = along_axes(g, p.to_x);
    p.spread_y = along_axes(g, p.to_y);
    p.variance_x = dot(p.spread_x, p.spread_x) + DILATION;
    p.slope = dot(p.spread_x, p.spread_y) * reciprocal(p.variance_x);
    const Vec3 off_line = plus_times(p.spread_y, -p.slope, p.spread_x);
    p.variance_line = dot(off_line, off_line) + DILATION * (1.0f + p.slope * p.slope);

    const real opacity = shown_opacity(g, &p);
    p.log_opacity = logarithm(opacity + 1e-30f);
    // The slack keeps the region a little larger than any rounding makes it in the rasteriser.
    const real sigmas_squared = 2.0f * greater(p.log_opacity + (LOG_255 + 1e-3f), uniform(0));
    p.half_width = root(sigmas_squared * p.variance_x);
    p.half_height = root(sigmas_squared * (dot(p.spread_y, p.spread_y) + DILATION));
    // Every test is false for NaN.
    p.visible = (p.depth > NEAR_PLANE) & (opacity >= 1.0f / 255) &
                (p.variance_x + p.variance_line < 1e18f) &
                (magnitude(p.x - 0.5f * width) < 0.5f * width + p.half_width) &
                (magnitude(p.y - 0.5f * height) < 0.5f * height + p.half_height);
    return p;
}

typedef struct {
    Vec3 direction; // From the camera to the splat.
    real inverse_distance;
} Sightline;

INLINE Sightline sightline(const Gaussian *g, const Step *step) {
    const Vec3 offset = plus_times(g->mean, uniform(-1), uniform3(step->eye));
    Sightline line;
    line.inverse_distance = reciprocal(root(dot(offset, offset) + 1e-30f));
    line.direction = times(line.inverse_distance, offset);
    return line;
}
