// Adam, applied to a few rows at a time, so that no gradient needs to be stored.
//
// A splat's moments are its PARAMETER_ROWS first moments, a second moment for each row before SH,
// and one second moment for all of its SH.
#include "splat.wgsl"

fn moment(row: u32) -> f32 { return op.moments[moment_at(row)]; }

// Updates a second moment, and returns what turns a first moment into a step at a rate of 1.
fn adam_gain(step: Step, row: u32, old_second: f32, squared_gradient: f32) -> f32 {
    let second = fma(0.999, old_second, 0.001 * squared_gradient);
    op.moments[moment_at(SECOND_MOMENTS + row)] = second;
    return step.unbias_first / (sqrt(second * step.unbias_second) + 1e-15);
}

// Updates a first moment and its parameter.
fn adam_move(step: Step, row: u32, value: f32, old_first: f32, gradient: f32, gain: f32) {
    let first = fma(0.9, old_first, 0.1 * gradient);
    op.moments[moment_at(row)] = first;
    op.parameters[parameter_at(row)] = fma(-rate_of(step, row) * gain, first, value);
}

fn rate_of(step: Step, row: u32) -> f32 {
    if (row < SCALES) { return step.mean_rate; }
    if (row < QUATS) { return step.scale_rate; }
    if (row < OPACITY) { return step.quat_rate; }
    if (row < SH) { return step.opacity_rate; }
    return select(step.harmonics_rate, step.colour_rate, row < SH + 3);
}

// Returns the gain of all SH rows, given the sum of their squared gradients.
fn adam_sh_gain(step: Step, sum_of_squares: f32) -> f32 {
    let mean_square = sum_of_squares * (1.0 / (3 * HARMONICS));
    return adam_gain(step, SH, moment(SECOND_MOMENTS + SH), mean_square);
}
