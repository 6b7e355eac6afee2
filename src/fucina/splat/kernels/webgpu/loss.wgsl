// The loss and its gradient in one pass: L1 and SSIM of each colour over the step's background, and
// L1 of alpha. A workgroup has one channel of a square of PATCH pixels.
//
// The gradient at a pixel needs the SSIM of every window that holds it, so a workgroup works out
// the windows within RADIUS of its patch, from the pixels within twice that. There are four blurs:
// down, across, across, down. In each, a thread has a run of outputs, loads each input once for all
// of them, and holds them in registers until the one tile of workgroup memory is free.
//
// SSIM_FORWARD stops after two blurs, of the patch's own windows alone, and leaves their slopes in
// memory. SSIM_BACKWARD goes on from there.
#include "floats.wgsl"
#include "targets.wgsl"
#include "workgroup.wgsl"
#view errors: vec2f

const RADIUS = 5;
#if SSIM_FORWARD
const REACH = 0;
#else
const REACH = RADIUS;
#endif
const WINDOWS = PATCH + 2 * REACH;
const PIXELS = WINDOWS + 2 * RADIUS;
const STRIDE = PIXELS + 1; // Odd, so that threads on different rows use different banks.
const RUN = 8;
const_assert PATCH % 2 == 0 && PIXELS * ((WINDOWS + RUN - 1) / RUN) <= THREADS;

// A cell holds four maps at one place. At first it holds the render and the target at two rows.
var<workgroup> cells: array<vec4f, WINDOWS * STRIDE>;
var<private> channel: u32;
var<private> corner: vec2i;

fn find_patch() {
    let across = (op.pitch + PATCH - 1) / PATCH;
    channel = block.x % 4;
    corner = PATCH * vec2i(vec2u(block.x / 4 % across, block.x / 4 / across));
}

fn within(place: vec2i, size: vec2i) -> bool { return all(vec2u(place) < vec2u(size)); }
fn image_size() -> vec2i { return vec2i(op.step[0].width, op.step[0].height); }
fn in_image(place: vec2i) -> bool { return within(place, image_size()); }
fn pixel_at(place: vec2i) -> u32 { return u32(place.y) * op.pitch + u32(place.x); }

// Returns the column and the row of an index into a square.
fn unflatten(index: u32, side: u32) -> vec2i { return vec2i(vec2u(index % side, index / side)); }

// Returns the render and the target. Outside the image they are zero, and where they are
// transparent they are exactly the background.
fn pictures_at(place: vec2i) -> vec2f {
    let inside = in_image(place);
    let pixel = select(0, pixel_at(place), inside);
    let plane = op.rows * op.pitch;
    let background = op.step[0].background[channel];
    let clear = 1 - op.image[3 * plane + pixel];
    let render = fma(clear, background, op.image[channel * plane + pixel]);
    let excess = target_channel(channel, pixel) - background;
    let photograph = fma(target_channel(3, pixel), excess, background);
    return select(vec2f(0), vec2f(render, photograph), inside);
}

// Returns whether the render and the target differ anywhere.
fn load_pictures() -> bool {
    const CELLS = PIXELS * PIXELS / 2;
    var differs = false;
    #unroll
    for (var first = 0u; first < CELLS; first += THREADS) {
        let cell = unflatten(min(first + thread, CELLS - 1), PIXELS);
        let place = corner + cell * vec2i(1, 2) - (REACH + RADIUS);
        let both = vec4f(pictures_at(place), pictures_at(place + vec2i(0, 1)));
        differs |= any(both.xz != both.yw);
        if (first + thread < CELLS) { cells[cell.y * STRIDE + cell.x] = both; }
    }
    return in_any_thread(differs);
}

// A thread's outputs in one blur. A line's last run overlaps the one before, to end with the line.
struct Run {
    exists: bool,
    first: vec2i,
    direction: vec2i,
    overlap: i32,
}

alias Outputs = array<vec4f, RUN>;

fn run_of(lines: u32, length: i32, down: bool) -> Run {
    let share = unflatten(thread, lines) * vec2i(1, RUN);
    let first = vec2i(share.x, min(share.y, length - RUN));
    let direction = select(vec2i(1, 0), vec2i(0, 1), down);
    return Run(share.y < length, select(first.yx, first, down), direction, share.y - first.y);
}

fn cell_at(place: vec2i) -> i32 { return place.y * STRIDE + place.x; }

// SSIM depends on the local means of four maps of the render x and the target y.
fn maps_of(both: vec2f) -> vec4f { return vec4f(both, dot(both, both), both.x * both.y); }

fn blur(run: Run, of_pictures: bool) -> Outputs {
    // A Gaussian of sigma 1.5 that sums to 1.
    const TAPS = array(0.266011725, 0.213005538, 0.10936069, 0.036000772, 0.007598758, 0.00102838);
    var sums = Outputs();
    if (!run.exists) { return sums; }
    #unroll
    for (var i = 0; i < RUN + 2 * RADIUS; i++) {
        var maps: vec4f;
        if (of_pictures) {
            let rows = cells[cell_at(vec2i(run.first.x, run.first.y >> 1)) + i / 2 * STRIDE];
            maps = maps_of(select(rows.xy, rows.zw, i % 2 == 1));
        } else {
            maps = cells[cell_at(run.first) + i * cell_at(run.direction)];
        }
        #unroll
        for (var out = 0; out < RUN; out++) {
            let distance = abs(i - out - RADIUS);
            if (distance <= RADIUS) { sums[out] += TAPS[min(distance, RADIUS)] * maps; }
        }
    }
    return sums;
}

// Replaces the cells by every thread's run.
fn publish(run: Run, outputs: Outputs) {
    workgroupBarrier(); // The cells have been read.
    #unroll
    for (var i = 0; i < RUN; i++) {
        if (run.exists && i >= run.overlap) {
            cells[cell_at(run.first) + i * cell_at(run.direction)] = outputs[i];
        }
    }
    workgroupBarrier(); // They are whole again.
}

// Returns SSIM's derivatives by the means of x, of the squares and of the product; then SSIM.
fn similarity(means: vec4f) -> vec4f {
    const C1 = 0.01 * 0.01;
    const C2 = 0.03 * 0.03;
    let own = maps_of(means.xy);
    // Where the pictures are flat, these must cancel before anything is added.
    let variances = rounded(means.z - rounded(own.z));
    let covariance = rounded(means.w - rounded(own.w));
    let light = 2 * own.w + C1;
    let structure = 2 * covariance + C2;
    let per_light = 1 / (own.z + C1);
    let per_contrast = 1 / (variances + C2);
    let scale = per_light * per_contrast;
    let ssim = light * structure * scale;
    let by_x = means.y * (structure - light) * scale + means.x * ssim * (per_contrast - per_light);
    return vec4f(2 * by_x, -ssim * per_contrast, 2 * light * scale, ssim);
}

// Turns the pictures into the slopes of SSIM. Returns the sum of 1 - SSIM over the patch.
fn compare_windows() -> f32 {
    let down = run_of(PIXELS, WINDOWS, true);
    publish(down, blur(down, true));
    let across = run_of(WINDOWS, WINDOWS, false);
    var outputs = blur(across, false);
    var dissimilarity = 0.0;
    if (across.exists) {
        #unroll
        for (var i = 0; i < RUN; i++) {
            let place = across.first + vec2i(i, 0) - REACH;
            let inside = in_image(corner + place);
            let slopes = similarity(outputs[i]);
            outputs[i] = vec4f(select(vec3f(0), slopes.xyz, inside), 0);
            let counts = inside && within(place, vec2i(PATCH)) && i >= across.overlap;
            dissimilarity += only_if(counts, 1 - slopes.w);
        }
    }
    publish(across, outputs);
    return add_up(dissimilarity);
}

// Where a slope waits between SSIM_FORWARD and SSIM_BACKWARD.
fn slope_place(map: u32, place: vec2i) -> u32 {
    return (3 * channel + map) * op.rows * op.pitch + pixel_at(place);
}

#if SSIM_FORWARD

fn ssim_forward() {
    find_patch();
    var dissimilarity = 0.0;
    if (channel < 3 && in_image(corner)) {
        // The slopes of windows in which the pictures are equal cancel, so they may be zero.
        let differs = load_pictures();
        if (differs) { dissimilarity = compare_windows(); }
        for (var index = thread; index < PATCH * PATCH; index += THREADS) {
            let place = unflatten(index, PATCH);
            let slopes = select(vec4f(0), cells[cell_at(place)], differs);
            if (in_image(corner + place)) {
                #unroll
                for (var map = 0u; map < 3; map++) {
                    op.slopes[slope_place(map, corner + place)] = slopes[map];
                }
            }
        }
    }
    if (thread == 0) { op.errors[block.x] = vec2f(0, dissimilarity); }
}

#else

#if SSIM_BACKWARD
// Returns whether any slope is not zero.
fn load_slopes() -> bool {
    var matters = false;
    for (var index = thread; index < WINDOWS * WINDOWS; index += THREADS) {
        let cell = unflatten(index, WINDOWS);
        let place = corner + cell - REACH;
        var slopes = vec4f(0);
        if (in_image(place)) {
            #unroll
            for (var map = 0u; map < 3; map++) { slopes[map] = op.slopes[slope_place(map, place)]; }
        }
        matters |= any(slopes != vec4f(0));
        cells[cell_at(cell)] = slopes;
    }
    return in_any_thread(matters);
}
#endif

// Gathers, at each pixel, the slopes of every window that holds it.
fn blur_slopes(run: Run) {
    var outputs = blur(run, false);
    #unroll
    for (var i = 0; i < RUN; i++) { outputs[i].w = 0; } // So the fourth map is never blurred.
    publish(run, outputs);
}

// Returns a pixel's gradient, and its absolute error.
fn compare_colour(place: vec2i) -> vec2f {
    let both = pictures_at(corner + place);
    let by_ssim = dot(cells[cell_at(place)].xyz, vec3f(1, 2 * both.x, both.y));
    let excess = rounded(both.x) - rounded(both.y);
    let gradient = sign(excess) * op.step[0].l1_weight - op.step[0].ssim_weight * by_ssim;
    return vec2f(gradient, abs(excess));
}

fn compare_alpha(pixel: u32) -> vec2f {
    let excess = op.image[3 * op.rows * op.pitch + pixel] - target_channel(3, pixel);
    return vec2f(sign(excess) * op.step[0].alpha_weight, abs(excess));
}

// Returns the patch's sums of absolute errors and of 1 - SSIM.
fn compare_patch() -> vec2f {
    var differs = false; // Equal pictures are the loss's minimum.
    var dissimilarity = 0.0;
    if (channel < 3) {
#if SSIM_BACKWARD
        differs = load_slopes();
        if (thread == 0) { dissimilarity = op.errors[block.x].y; }
#else
        differs = load_pictures();
        if (differs) { dissimilarity = compare_windows(); }
#endif
    }
    if (differs) {
        blur_slopes(run_of(WINDOWS, PATCH, false));
        blur_slopes(run_of(PATCH, PATCH, true));
    }
    var error = 0.0;
    for (var index = thread; index < PATCH * PATCH; index += THREADS) {
        let place = unflatten(index, PATCH);
        if (!in_image(corner + place)) { continue; }
        let pixel = pixel_at(corner + place);
        var result = vec2f(0);
        if (channel == 3) {
            result = compare_alpha(pixel);
        } else if (differs) {
            result = compare_colour(place);
        }
        op.image_gradient[channel * op.rows * op.pitch + pixel] = result.x;
        error += result.y;
    }
    return vec2f(add_up(error), dissimilarity);
}

fn KERNEL_NAME() {
    find_patch();
    var errors = vec2f(0);
    if (in_image(corner)) { errors = compare_patch(); }
    if (thread == 0) { op.errors[block.x] = errors; }
}

#endif
