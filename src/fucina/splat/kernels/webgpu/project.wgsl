// Gives each splat its footprint on the screen and its depth key.
#include "footprint.wgsl"
#include "harmonics.wgsl"
#include "projection.wgsl"

const LOG2_E = 1.442695041;

// A colour that is NaN comes out black.
fn colour_towards(direction: vec3f) -> vec3f {
    let basis = harmonics(direction);
    var sum = vec3f(0.5);
    #unroll
    for (var k = 0u; k < HARMONICS; k++) { sum += basis[k] * parameters3(SH + 3 * k); }
    const INFINITY = 0x7f800000;
    return select(vec3f(0), sum, bitcast<vec3u>(rounded4(vec4f(sum, 0)).rgb) <= vec3u(INFINITY));
}

fn project() {
    if (!has_splat()) { return; }
    let step = op.step[0];
    let g = load_gaussian();
    let p = project_gaussian(g, step);
    var f: Footprint;
    if (p.visible) { f.colour = colour_towards(sightline(g, step).xyz); }
    f.x = p.centre.x;
    f.y = p.centre.y;
    f.slope = p.shape.slope;
    f.level = LOG2_E * p.log_opacity;
    f.falloff_x = -0.5 * LOG2_E / p.shape.variance_x;
    f.falloff_line = -0.5 * LOG2_E / p.shape.variance_line;
    f.half_width = p.half_size.x;
    f.stretch = sqrt(p.shape.variance_line / p.shape.variance_x);
    f.crest = f.half_width * f.slope * inverseSqrt(f.slope * f.slope + f.stretch * f.stretch);
    let splat = own_splat();
    op.footprints[splat] = to_stored(f);
    // Positive floats sort as their bits do.
    op.depth_keys[splat] = select(HIDDEN, bitcast<u32>(p.depth), p.visible);
    op.splat_ids[splat] = i32(splat);
}
