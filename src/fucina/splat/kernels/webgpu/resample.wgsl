// Builds the refined set of splats, parameters and moments together.
//
// New splat i comes from old splat `parents[i]`. Two neighbours with one parent are its children:
// they lie either side of it and are shorter by as much as keeps their joint spread its spread.
#include "floats.wgsl"
#include "splat.wgsl"

const HALF_ROOT = 0.70710678;

fn split(side: f32) {
    let g = load_gaussian();
    var squares: vec3f;
    #unroll
    for (var axis = 0; axis < 3; axis++) { squares[axis] = dot(g.axes[axis], g.axes[axis]); }
    let cut = (1 - HALF_ROOT) * squares / max(max(squares.x, squares.y), max(squares.z, 1e-30));
    let mean = g.mean + g.axes * (side * sqrt(cut * (2 - cut)));
    let scales = parameters3(SCALES) + log(1 - cut);
    #unroll
    for (var axis = 0u; axis < 3; axis++) {
        op.parameters[parameter_at(MEANS + axis)] = mean[axis];
        op.parameters[parameter_at(SCALES + axis)] = scales[axis];
    }
}

fn faded_logit(is_child: bool) -> f32 {
#if HOST_DECAY
    return op.logits[own_splat()];
#else
    let clear = sigmoid(-parameter(OPACITY)) + 1e-30; // 1 - opacity
    let faded = select(clear, pow(clear, HALF_ROOT), is_child) + op.opacity_decay[0];
    return log(max(1 - faded, 1e-6) / faded);
#endif
}

fn resample() {
    if (!has_splat()) { return; }
    let splat = i32(own_splat());
    let parent = op.parents[splat];
    let is_elder = splat + 1 < op.state[0].splats && op.parents[splat + 1] == parent;
    let is_younger = splat > 0 && op.parents[splat - 1] == parent;
    let is_child = is_elder || is_younger;
    for (var row = 0u; row < PARAMETER_ROWS; row++) {
        let old = op.old_parameters[place_of(u32(parent), PARAMETER_ROWS, row)];
        op.parameters[parameter_at(row)] = old;
    }
    for (var row = 0u; row < MOMENT_ROWS; row++) {
        let old = op.old_moments[place_of(u32(parent), MOMENT_ROWS, row)];
        op.moments[moment_at(row)] = only_if(!is_child, old);
    }
    if (is_child) { split(f32(is_younger) - f32(is_elder)); }
    op.parameters[parameter_at(OPACITY)] = faded_logit(is_child);
    for (var row = 0u; row < STATISTICS_ROWS; row++) { op.statistics[statistic_at(row)] = 0; }
}
