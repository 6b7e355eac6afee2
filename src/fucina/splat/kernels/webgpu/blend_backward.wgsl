// The rasteriser's backward pass. It meets the very transmittances of the forward pass, and needs
// nothing of that but the image.
#include "sums.wgsl"
#include "tile.wgsl"

var<private> by_rgba: array<vec4f, 2>;
var<private> behind: vec2f;       // by_rgba times all that the splats still to come add
var<private> score_weight: vec2f; // Makes up for a thinly covered pixel's small gradients.

// The stored gradient is by the colour over the step's background, and by alpha apart from that.
fn load_gradients() {
    let background = op.step[0].background;
    #unroll
    for (var p = 0; p < 2; p++) {
        var rgba: vec4f;
        var by: vec4f;
        #unroll
        for (var c = 0u; c < 4; c++) {
            let place = c * op.rows * op.pitch + pixels[p];
            rgba[c] = only_if(inside[p], op.image[place]);
            by[c] = only_if(inside[p], op.image_gradient[place]);
        }
        by.a -= dot(vec3f(background[0], background[1], background[2]), by.rgb);
        by_rgba[p] = by;
        behind[p] = dot(by, rgba);
        score_weight[p] = 1 / max(rgba.a, 1e-5);
    }
}

// Returns, for each pixel, the splat's weight and the loss's derivative by its natural exponent.
fn hit_backward(f: Footprint) -> vec4f {
    let hit = hit_pixels(f);
    var shade = vec2f(by_rgba[0].a, by_rgba[1].a);
    #unroll
    for (var c = 0; c < 3; c++) {
        shade = fma(vec2f(by_rgba[0][c], by_rgba[1][c]), vec2f(f.colour[c]), shade);
    }
    behind = fma(-hit.weight, shade, behind);
    let by_power = select(vec2f(0), hit.weight * fma(-behind, 1 / hit.after, shade), hit.varies);
    return vec4f(hit.weight.x, by_power.x, hit.weight.y, by_power.y);
}

#if BACKWARD_SUMS == BY_TILE

// No sum crosses threads. They first work by pixel, and leave two numbers for each pixel and splat
// in workgroup memory. Then they work by splat: SHARERS threads each add up some columns of one.
const RUN = u32(BACKWARD_RUN);
const SHARERS = THREADS / RUN;
const SHARED_COLUMNS = TILE_WIDTH / SHARERS;
const HITS_STRIDE = THREADS + 1; // Against bank conflicts.

var<workgroup> hits: array<vec4f, RUN * HITS_STRIDE>;
var<workgroup> gradients: array<array<vec4f, THREADS>, 2>;

fn sum_by_splat(f: Footprint, scores: bool) -> Totals {
    var totals = Totals();
    #unroll
    for (var c = 0u; c < SHARED_COLUMNS; c++) {
        let x = thread / RUN * SHARED_COLUMNS + c;
        let column = column_of(f, f32(corner.x + x) + 0.5);
        let pull = pull_of(f, column.dx);
        let top_dl = f32(corner.y) + 0.5 - column.line;
        var sums = ColumnSums();
        #unroll
        for (var y = 0u; y < ROW_GAP; y++) {
            let owner = y * TILE_WIDTH + x;
            let hit = hits[thread % RUN * HITS_STRIDE + owner];
            let dl = top_dl + vec2f(vec2u(y, y + ROW_GAP));
            var sizes = vec2f(0);
            if (scores) { sizes = vec2f(pull_size(pull, dl.x), pull_size(pull, dl.y)); }
            sums = plus_pixel(sums, dl.x, hit.xy, gradients[0][owner], sizes.x);
            sums = plus_pixel(sums, dl.y, hit.zw, gradients[1][owner], sizes.y);
        }
        totals = plus_column(totals, sums, column.dx);
    }
    return totals;
}

// Turns the sums round once more, so that neighbouring threads add to neighbouring fields.
fn flush(first: u32, totals: Totals) {
    workgroupBarrier(); // The hits have been read.
    #unroll
    for (var i = 0u; i < 3; i++) { hits[3 * thread + i] = totals[i].sum; }
    workgroupBarrier(); // Every thread's totals are in.
    #unroll
    for (var start = 0u; start < RUN * SUM_FIELDS; start += THREADS) {
        let index = (start + thread) / SUM_FIELDS;
        let field = (start + thread) % SUM_FIELDS;
        var sum = 0.0;
        #unroll
        for (var s = 0u; s < SHARERS; s++) {
            sum += hits[3 * (s * RUN + index) + field / 4][field % 4];
        }
        add_to_splat(batch_splats[first + index], field, sum);
    }
}
const_assert RUN * SUM_FIELDS % THREADS == 0;

fn blend_run(first: u32) {
    // Stores wait until every footprint is read: a compiler may not move loads past them.
    var own: array<vec4f, RUN>;
    #unroll
    for (var i = 0u; i < RUN; i++) { own[i] = hit_backward(from_quads(batch[first + i])); }
    #unroll
    for (var i = 0u; i < RUN; i++) { hits[i * HITS_STRIDE + thread] = own[i]; }
    workgroupBarrier(); // Threads read each other's hits.
    let f = from_quads(batch[first + thread % RUN]);
    var totals: Totals;
    if (op.step[0].scores != 0) {
        totals = sum_by_splat(f, true);
    } else {
        totals = sum_by_splat(f, false);
    }
    flush(first, totals);
}

#else

const RUN = 1u;

// Each thread sums its own pixels. With BY_SUBGROUP, a subgroup adds those up before any atomic.
fn blend_run(first: u32) {
    let f = from_quads(batch[first]);
    let hit = hit_backward(f);
    let column = column_of(f, centre_x);
    let dl = centre_y - column.line;
    var sizes = vec2f(0);
    if (op.step[0].scores != 0) {
        let pull = pull_of(f, column.dx);
        sizes = vec2f(pull_size(pull, dl.x), pull_size(pull, dl.y));
    }
    var sums = ColumnSums();
    sums = plus_pixel(sums, dl.x, hit.xy, vec4f(by_rgba[0].rgb, score_weight.x), sizes.x);
    sums = plus_pixel(sums, dl.y, hit.zw, vec4f(by_rgba[1].rgb, score_weight.y), sizes.y);
    let totals = plus_column(Totals(), sums, column.dx);
    #unroll
    for (var field = 0u; field < SUM_FIELDS; field++) {
        var sum = totals[field / 4].sum[field % 4];
#if BACKWARD_SUMS == BY_SUBGROUP
        sum = only_if(lane == 0, subgroupAdd(sum));
#endif
        add_to_splat(batch_splats[first], field, sum);
    }
}

#endif

fn blend_backward() {
    find_tile();
    if (first_pair == end_pair) { return; }
    load_gradients();
#if BACKWARD_SUMS == BY_TILE
    gradients[0][thread] = vec4f(by_rgba[0].rgb, score_weight.x);
    gradients[1][thread] = vec4f(by_rgba[1].rgb, score_weight.y);
#endif
    walk();
}
