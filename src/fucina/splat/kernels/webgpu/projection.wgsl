// A splat as one camera sees it: two independent Gaussians, along x and along y about the line
// y = slope * x. shared/projection.h says why.
#include "floats.wgsl"
#include "splat.wgsl"

const NEAR_PLANE = 0.01;
const DILATION = 0.3;     // Added to the covariance's diagonal.
const GUARD_BAND = 0.15;  // Of the image, on each side; the Jacobian is taken within it.
const LOG_255 = 5.541264; // Alpha under 1/255 is skipped.

struct Projection {
    visible: bool,
    depth: f32,
    inverse_depth: f32,
    uv: vec2f,          // The centre on the plane z = 1,
    held: vec2<bool>,   // and whether the guard band held it back for the Jacobian.
    centre: vec2f,      // In pixels.
    to_x: vec3f,        // The Jacobian's rows, in world coordinates.
    to_y: vec3f,
    spread_x: vec3f,    // How far each axis of the splat reaches on the screen.
    spread_y: vec3f,
    shape: Shape,
    log_opacity: f32,
    half_size: vec2f,   // Of the region where alpha counts.
}

struct Shape {
    variance_x: f32,
    slope: f32,
    variance_line: f32, // The variance of y - slope * x.
    off_line: vec3f,
}

fn vector(v: array<f32, 3>) -> vec3f { return vec3f(v[0], v[1], v[2]); }
fn image_size(step: Step) -> vec2f { return vec2f(vec2i(step.width, step.height)); }

fn shape_of(p: Projection, dilation: f32) -> Shape {
    let variance_x = dot(p.spread_x, p.spread_x) + max(dilation, 1e-15);
    let slope = dot(p.spread_x, p.spread_y) / variance_x;
    let off_line = p.spread_y - slope * p.spread_x;
    let variance_line = dot(off_line, off_line) + max(dilation * (1 + slope * slope), 1e-15);
    return Shape(variance_x, slope, variance_line, off_line);
}

// Mip-Splatting's 2D filter: the dilation spreads a splat's light, and adds none.
fn shown_opacity(g: Gaussian, p: Projection) -> f32 {
    if (!ANTIALIAS) { return g.opacity; }
    let bare = shape_of(p, 0);
    let across = bare.variance_x / p.shape.variance_x;
    return g.opacity * sqrt(across * (bare.variance_line / p.shape.variance_line));
}

fn project_gaussian(g: Gaussian, step: Step) -> Projection {
    let rows = step.rotation;
    let axes = mat3x3f(vector(rows[0]), vector(rows[1]), vector(rows[2]));
    let local = g.mean * axes + vector(step.translation);
    let size = image_size(step);
    let focal = vec2f(step.fx, step.fy);
    let principal = vec2f(step.cx, step.cy);
    var p: Projection;
    p.depth = local.z;
    p.inverse_depth = 1 / max(p.depth, NEAR_PLANE);
    p.uv = local.xy * p.inverse_depth;
    p.centre = p.uv * focal + principal;
    let low = (-GUARD_BAND * size - principal) / focal;
    let high = ((1 + GUARD_BAND) * size - principal) / focal;
    let held_uv = clamp(p.uv, low, high);
    p.held = (p.uv < low) | (p.uv > high);
    p.to_x = focal.x * p.inverse_depth * (axes[0] - held_uv.x * axes[2]);
    p.to_y = focal.y * p.inverse_depth * (axes[1] - held_uv.y * axes[2]);
    p.spread_x = p.to_x * g.axes;
    p.spread_y = p.to_y * g.axes;
    p.shape = shape_of(p, DILATION);

    let opacity = shown_opacity(g, p);
    p.log_opacity = log(opacity + 1e-30);
    // The slack keeps the region a little larger than any rounding makes it in the rasteriser.
    let sigmas_squared = 2 * max(p.log_opacity + (LOG_255 + 1e-3), 0);
    let variances = vec2f(p.shape.variance_x, dot(p.spread_y, p.spread_y) + DILATION);
    p.half_size = sqrt(sigmas_squared * variances);
    let all_in_one = p.shape.variance_x + p.shape.variance_line + dot(local, vec3f(1)) + g.logit;
    p.visible = is_smaller(all_in_one, 1e18) & (p.depth > NEAR_PLANE) & (opacity >= 1.0 / 255)
        & all(abs(p.centre - 0.5 * size) < 0.5 * size + p.half_size);
    return p;
}

// Returns the direction from the camera to the splat, and the inverse of their distance.
fn sightline(g: Gaussian, step: Step) -> vec4f {
    let offset = g.mean - vector(step.eye);
    return vec4f(offset, 1) * inverseSqrt(dot(offset, offset) + 1e-30);
}
