// Turns each splat's sums over pixels into gradients, and clears the sums for the next step.
//
// With FUSED_ADAM the gradients update the parameters at once; else they are stored. With TRAINS it
// also keeps the statistics that refinement reads, and shakes nearly transparent splats.
#pragma once

#include "adam.h"
#include "harmonics.h"
#include "projection.h"
#include "stored.h"

#define ITEM_STRIDE LANES

INLINE int item_count(const Operands *op) { return op->state->overflow ? 0 : op->state->splats; }

typedef struct { // `Sums`, by lane. Where a colour was clamped at zero, its sum is dropped.
    real plain, dx, dl, dx_dx, dx_dl, dl_dl, score;
    Vec3 colour;
} LaneSums;

INLINE LaneSums take_sums(const Operands *op, int first) {
    const Sums nothing = {0};
    LaneSums lanes = {0};
    Vec3 shown = lanes.colour;
    for_each_lane(i) {
        const Sums sums = load_record(op->sums + first + i);
        const STORED_FOOTPRINT *footprint = op->footprints + first + i;
        lane(lanes.plain, i) = sums.plain;
        lane(lanes.dx, i) = sums.dx;
        lane(lanes.dl, i) = sums.dl;
        lane(lanes.dx_dx, i) = sums.dx_dx;
        lane(lanes.dx_dl, i) = sums.dx_dl;
        lane(lanes.dl_dl, i) = sums.dl_dl;
        lane(lanes.score, i) = sums.score;
        lane(lanes.colour.x, i) = sums.colour[0];
        lane(lanes.colour.y, i) = sums.colour[1];
        lane(lanes.colour.z, i) = sums.colour[2];
        lane(shown.x, i) = stored_colour(footprint, 0);
        lane(shown.y, i) = stored_colour(footprint, 1);
        lane(shown.z, i) = stored_colour(footprint, 2);
    }
    for_each_lane(i) store_record(op->sums + first + i, nothing);
    lanes.colour =
        vec3(where(shown.x > 0.0f, lanes.colour.x), where(shown.y > 0.0f, lanes.colour.y),
             where(shown.z > 0.0f, lanes.colour.z));
    return lanes;
}

// Deals with the SH rows, and returns what the view direction adds to the mean's gradient.
INLINE Vec3 colour_backward(const Operands *op, const Step *step, int first, Sightline line,
                            Vec3 by_colour) {
    const int64_t place = place_of(first, PARAMETER_ROWS);
    const real by_channel[3] = {by_colour.x, by_colour.y, by_colour.z};
    real basis[HARMONICS], by_basis[HARMONICS];
    harmonics(line.direction, basis);
#if FUSED_ADAM
    // In any direction, the squares of the harmonics add up to HARMONICS * SH_0^2.
    float *moments = op->moments + place_of(first, MOMENT_ROWS);
    ask_for_next_group(op->moments, first, MOMENT_ROWS);
    const real gain =
        adam_sh_gain(moments, step, HARMONICS * SH_0 * SH_0 * dot(by_colour, by_colour));
#endif
    UNROLL for (int row = SH; row < PARAMETER_ROWS; row += SH_BATCH) {
        real values[SH_BATCH], gradients[SH_BATCH];
        UNROLL for (int i = 0; i < SH_BATCH; i++) {
            values[i] = load_row(op->parameters + place, row + i);
            gradients[i] = basis[(row - SH + i) / 3] * by_channel[i % 3];
        }
        UNROLL for (int i = 0; i < SH_BATCH; i += 3) {
            by_basis[(row - SH + i) / 3] =
                dot(by_colour, vec3(values[i], values[i + 1], values[i + 2]));
        }
#if FUSED_ADAM
        adam_sh(op->parameters + place, moments, step, row, gain, values, gradients);
#else
        UNROLL for (int i = 0; i < SH_BATCH; i++) {
            store_row(op->gradients + place, row + i, gradients[i]);
        }
#endif
    }
    return times(line.inverse_distance, harmonics_backward(line.direction, by_basis));
}

#if ANTIALIAS
// The exponent also has half the logarithms of both undilated variances, less those of the dilated.
INLINE void filter_backward(const Projection *p, Vec3 off_line, real by_exponent, Vec3 *by_spread_x,
                            Vec3 *by_spread_y) {
    const Undilated bare = undilated(p);
    const Vec3 gained = times(by_exponent * reciprocal(bare.variance_line), bare.off_line);
    const Vec3 lost = times(-by_exponent * reciprocal(p->variance_line), off_line);
    const real along = by_exponent * (reciprocal(bare.variance_x) - reciprocal(p->variance_x));
    *by_spread_y = plus(*by_spread_y, plus(gained, lost));
    *by_spread_x = plus_times(plus_times(*by_spread_x, along, p->spread_x), -bare.slope, gained);
    *by_spread_x = plus_times(*by_spread_x, -p->slope, lost);
}
#endif

// Fills in the gradients of the rows before SH. `by_name` is the loss's derivative by that name.
INLINE void shape_backward(const Gaussian *g, const Projection *p, const Step *step,
                           const LaneSums *sums, real gradients[SH]) {
    // The exponent is log_opacity - dx^2 / (2 variance_x) - dl^2 / (2 variance_line).
    const real per_x = reciprocal(p->variance_x), per_line = reciprocal(p->variance_line);
    const real by_y = sums->dl * per_line, by_x = sums->dx * per_x - p->slope * by_y;
    const real twice_by_variance_x = sums->dx_dx * per_x * per_x;
    const real twice_by_variance_line = sums->dl_dl * per_line * per_line;
    const real by_covariance = sums->dx_dl * per_line * per_x;

    const Vec3 off_line = plus_times(p->spread_y, -p->slope, p->spread_x);
    Vec3 by_spread_y =
        plus_times(times(twice_by_variance_line, off_line), by_covariance, p->spread_x);
    Vec3 by_spread_x =
        plus_times(plus_times(times(twice_by_variance_x, p->spread_x), by_covariance, off_line),
                   -p->slope, by_spread_y);
#if ANTIALIAS
    filter_backward(p, off_line, sums->plain, &by_spread_x, &by_spread_y);
#endif
    gradients[SCALES] = by_spread_x.x * p->spread_x.x + by_spread_y.x * p->spread_y.x;
    gradients[SCALES + 1] = by_spread_x.y * p->spread_x.y + by_spread_y.y * p->spread_y.y;
    gradients[SCALES + 2] = by_spread_x.z * p->spread_x.z + by_spread_y.z * p->spread_y.z;
    gradients[OPACITY] = sums->plain * (1.0f - g->opacity);

    // A small turn about an axis changes the loss by that axis's share of the torque, so the
    // quaternion's gradient is the torque times the quaternion.
    const Vec3 by_to_x = mix_axes(g, by_spread_x), by_to_y = mix_axes(g, by_spread_y);
    const Vec3 torque = times(g->turn, plus(cross(by_to_x, p->to_x), cross(by_to_y, p->to_y)));
    const Vec3 by_xyz = plus_times(cross(torque, g->quat_xyz), g->quat_w, torque);
    gradients[QUATS] = -dot(torque, g->quat_xyz);
    gradients[QUATS + 1] = by_xyz.x;
    gradients[QUATS + 2] = by_xyz.y;
    gradients[QUATS + 3] = by_xyz.z;

    const Vec3 forward = uniform3(step->rotation[2]);
    const real by_u =
        step->fx * (by_x - where(p->u == p->held_u, dot(by_to_x, forward) * p->inverse_depth));
    const real by_v =
        step->fy * (by_y - where(p->v == p->held_v, dot(by_to_y, forward) * p->inverse_depth));
    const real by_nearness =
        by_u * p->u + by_v * p->v + dot(by_to_x, p->to_x) + dot(by_to_y, p->to_y);
    Vec3 by_mean = times(by_u, uniform3(step->rotation[0]));
    by_mean = plus_times(by_mean, by_v, uniform3(step->rotation[1]));
    by_mean = times(p->inverse_depth, plus_times(by_mean, -by_nearness, forward));
    gradients[MEANS] = by_mean.x;
    gradients[MEANS + 1] = by_mean.y;
    gradients[MEANS + 2] = by_mean.z;
}

#if TRAINS
// Three numbers of mean 0 and variance 1, which depend on the seed and the splat alone.
INLINE Vec3 jitter(uint32_t seed, int first) {
    Vec3 v = {0};
    for_each_lane(i) {
        uint32_t bits = (seed + first + i) * 0x9e3779b1u;
        bits = (bits ^ bits >> 15) * 0x85ebca6bu;
        bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
        lane(v.x, i) = (int)(bits >> 22);
        lane(v.y, i) = (int)(bits >> 12 & 1023);
        lane(v.z, i) = (int)(bits >> 2 & 1023);
    }
    return times(uniform(3.4641f / 1024), vec3(v.x - 511.5f, v.y - 511.5f, v.z - 511.5f));
}

INLINE void keep_statistics(float *statistics, const Projection *p, const Step *step,
                            const LaneSums *sums) {
    const real extent = 2.0f * greater(p->half_width * reciprocal(uniform(step->width)),
                                       p->half_height * reciprocal(uniform(step->height)));
    const real old_score = load_row(statistics, SCORE), old_extent = load_row(statistics, EXTENT);
    store_row(statistics, SCORE, greater(old_score, sums->score));
    store_row(statistics, EXTENT, greater(old_extent, where(sums->plain != 0.0f, extent)));
}
#endif

INLINE void run_item(const Operands *op, int first) {
    const Step copy = *op->step; // Else each store would make its fields be reloaded.
    const Step *step = &copy;
    const int64_t place = place_of(first, PARAMETER_ROWS);
    const Gaussian g = load_gaussian(op->parameters + place);
    const LaneSums sums = take_sums(op, first);
    ask_for_next_group(op->parameters, first, PARAMETER_ROWS);
    const Projection p = project_gaussian(&g, step);

    real gradients[SH];
    shape_backward(&g, &p, step, &sums, gradients);
#if TRAINS
    keep_statistics(op->statistics + place_of(first, STATISTICS_ROWS), &p, step, &sums);
#endif
    const Vec3 by_direction = colour_backward(op, step, first, sightline(&g, step), sums.colour);
    gradients[MEANS] += by_direction.x;
    gradients[MEANS + 1] += by_direction.y;
    gradients[MEANS + 2] += by_direction.z;
    UNROLL for (int row = 0; row < SH; row++) { gradients[row] = where(p.visible, gradients[row]); }

#if TRAINS
    const real faintness = exponential(NOISE_SHARPNESS * logarithm(1.0000001f - g.opacity));
    const real shake = where(p.visible, step->noise * faintness);
    store_rows(op->parameters + place, MEANS, plus_times(g.mean, shake, jitter(step->seed, first)));
#endif
#if FUSED_ADAM
    adam_shape(op->parameters + place, op->moments + place_of(first, MOMENT_ROWS), step, gradients);
#else
    UNROLL for (int row = 0; row < SH; row++) {
        store_row(op->gradients + place, row, gradients[row]);
    }
#endif
}
