// Turns each splat's sums over pixels into gradients, and clears the sums for the next step.
//
// With FUSED_ADAM the gradients update the parameters at once; else they are stored. With TRAINS it
// also keeps the statistics that refinement reads, and shakes nearly transparent splats.
// Loads come before the stores near them, to be in flight together.
#include "footprint.wgsl"
#include "harmonics.wgsl"
#include "projection.wgsl"
#if FUSED_ADAM
#include "moments.wgsl"
#endif
#view sums: array<vec4f, 3>

struct Sums {
    plain: f32,
    dx: f32,
    dl: f32,
    dx_dx: f32,
    dx_dl: f32,
    dl_dl: f32,
    colour: vec3f, // Where a colour was clamped at zero, its sum is dropped.
    score: f32,
}

alias ShapeRows = array<f32, SH>;

fn take_sums() -> Sums {
    let q = op.sums[own_splat()];
    let shows = load_footprint(own_splat()).colour > vec3f(0);
    op.sums[own_splat()] = Quads();
    let colour = select(vec3f(0), vec3f(q[1].zw, q[2].x), shows);
    return Sums(q[0].x, q[0].y, q[0].z, q[0].w, q[1].x, q[1].y, colour, q[2].y);
}

// Deals with the SH rows, and returns what the view direction adds to the mean's gradient.
fn colour_backward(step: Step, sight: vec4f, by_colour: vec3f) -> vec3f {
    const AT_ONCE = 12u; // Rows: four harmonics of three colours.
    let basis = harmonics(sight.xyz);
    var by_basis = Harmonics();
#if FUSED_ADAM
    // In any direction, the squares of the harmonics add up to HARMONICS * SH_0^2.
    let gain = adam_sh_gain(step, HARMONICS * SH_0 * SH_0 * dot(by_colour, by_colour));
#endif
    #unroll
    for (var start = 0u; start < 3 * HARMONICS; start += AT_ONCE) {
        var values: array<f32, AT_ONCE>;
        var firsts: array<f32, AT_ONCE>;
        #unroll
        for (var i = 0u; i < AT_ONCE; i++) {
            values[i] = parameter(SH + start + i);
#if FUSED_ADAM
            firsts[i] = moment(SH + start + i);
#endif
        }
        #unroll
        for (var i = 0u; i < AT_ONCE; i++) {
            let gradient = basis[(start + i) / 3] * by_colour[i % 3];
            by_basis[(start + i) / 3] += by_colour[i % 3] * values[i];
#if FUSED_ADAM
            adam_move(step, SH + start + i, values[i], firsts[i], gradient, gain);
#else
            op.gradients[parameter_at(SH + start + i)] = gradient;
#endif
        }
    }
    return sight.w * harmonics_backward(sight.xyz, by_basis);
}

// Returns the derivatives by the two spreads. `by_name` is the loss's derivative by that name.
// The exponent is log_opacity - dx^2 / (2 variance_x) - dl^2 / (2 variance_line).
fn spreads_backward(p: Projection, sums: Sums) -> mat2x3f {
    let s = p.shape;
    let per_x = 1 / s.variance_x;
    let per_line = 1 / s.variance_line;
    let by_covariance = sums.dx_dl * per_line * per_x;
    var by_y = sums.dl_dl * per_line * per_line * s.off_line + by_covariance * p.spread_x;
    var by_x = sums.dx_dx * per_x * per_x * p.spread_x + by_covariance * s.off_line;
    by_x -= s.slope * by_y;
    if (ANTIALIAS) {
        // It also has half the logarithms of both undilated variances, less those of the dilated.
        let bare = shape_of(p, 0);
        let gained = sums.plain / bare.variance_line * bare.off_line;
        let lost = -sums.plain * per_line * s.off_line;
        let along = sums.plain * (1 / bare.variance_x - per_x);
        by_y += gained + lost;
        by_x += along * p.spread_x - bare.slope * gained - s.slope * lost;
    }
    return mat2x3f(by_x, by_y);
}

fn shape_backward(g: Gaussian, p: Projection, step: Step, sums: Sums) -> ShapeRows {
    let by_spread = spreads_backward(p, sums);
    let by_scales = by_spread[0] * p.spread_x + by_spread[1] * p.spread_y;

    // A small turn about an axis changes the loss by that axis's share of the torque, so the
    // quaternion's gradient is the torque times the quaternion.
    let by_to = g.axes * by_spread;
    let torque = g.turn * (cross(by_to[0], p.to_x) + cross(by_to[1], p.to_y));
    let by_xyz = cross(torque, g.quat_xyz) + g.quat_w * torque;

    let forward = vector(step.rotation[2]);
    let by_y = sums.dl / p.shape.variance_line;
    let by_centre = vec2f(sums.dx / p.shape.variance_x - p.shape.slope * by_y, by_y);
    let through_jacobian = select(forward * by_to * p.inverse_depth, vec2f(0), p.held);
    let by_uv = vec2f(step.fx, step.fy) * (by_centre - through_jacobian);
    let by_nearness = dot(by_uv, p.uv) + dot(by_to[0], p.to_x) + dot(by_to[1], p.to_y);
    let sideways = by_uv.x * vector(step.rotation[0]) + by_uv.y * vector(step.rotation[1]);
    let by_mean = p.inverse_depth * (sideways - by_nearness * forward);

    var rows: ShapeRows;
    #unroll
    for (var i = 0; i < 3; i++) {
        rows[MEANS + i] = by_mean[i];
        rows[SCALES + i] = by_scales[i];
        rows[QUATS + 1 + i] = by_xyz[i];
    }
    rows[QUATS] = -dot(torque, g.quat_xyz);
    rows[OPACITY] = sums.plain * (1 - g.opacity);
    return rows;
}

#if TRAINS
// Three numbers of mean 0 and variance 1, which depend on the seed and the splat alone.
fn jitter(seed: u32) -> vec3f {
    var bits = (seed + own_splat()) * 0x9e3779b1;
    bits = (bits ^ (bits >> 15)) * 0x85ebca6b;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35;
    return 3.4641 / 1024 * (vec3f((vec3u(bits) >> vec3u(22, 12, 2)) % 1024) - 511.5);
}

fn keep_statistics(p: Projection, step: Step, sums: Sums) {
    let shares = 2 * p.half_size / image_size(step);
    let score = max(op.statistics[statistic_at(SCORE)], sums.score);
    let extent = only_if(sums.plain != 0, max(shares.x, shares.y));
    op.statistics[statistic_at(EXTENT)] = max(op.statistics[statistic_at(EXTENT)], extent);
    op.statistics[statistic_at(SCORE)] = score;
}

fn shake(g: Gaussian, p: Projection, step: Step) {
    let faintness = exp(NOISE_SHARPNESS * log(max(1.0000001 - g.opacity, 1e-7)));
    let mean = g.mean + only_if(p.visible, step.noise * faintness) * jitter(step.seed);
    #unroll
    for (var i = 0u; i < 3; i++) { op.parameters[parameter_at(MEANS + i)] = mean[i]; }
}
#endif

fn apply(step: Step, gradients: ShapeRows) {
#if FUSED_ADAM
    var old: array<vec3f, SH>;
    #unroll
    for (var row = 0u; row < SH; row++) {
        old[row] = vec3f(parameter(row), moment(row), moment(SECOND_MOMENTS + row));
    }
    #unroll
    for (var row = 0u; row < SH; row++) {
        let gain = adam_gain(step, row, old[row].z, gradients[row] * gradients[row]);
        adam_move(step, row, old[row].x, old[row].y, gradients[row], gain);
    }
#else
    #unroll
    for (var row = 0u; row < SH; row++) { op.gradients[parameter_at(row)] = gradients[row]; }
#endif
}

fn project_backward() {
    if (op.state[0].overflow != 0 || !has_splat()) { return; }
    let step = op.step[0];
    let g = load_gaussian();
    let sums = take_sums();
    let p = project_gaussian(g, step);
    var gradients = shape_backward(g, p, step, sums);
#if TRAINS
    keep_statistics(p, step, sums);
    shake(g, p, step);
#endif
    let by_direction = colour_backward(step, sightline(g, step), sums.colour);
    #unroll
    for (var i = 0; i < 3; i++) { gradients[MEANS + i] += by_direction[i]; }
    #unroll
    for (var row = 0; row < SH; row++) { gradients[row] = only_if(p.visible, gradients[row]); }
    apply(step, gradients);
}
