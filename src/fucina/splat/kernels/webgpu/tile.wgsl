// A tile's walk over its splats, and what one splat does to a thread's pixels.
//
// A workgroup of 32 has one tile of 8 x 8 pixels, so on most GPUs it is one subgroup, whose
// barriers are cheap. A thread has two pixels of one column, four rows apart: each vec2f here is
// that pair. Both passes run front to back. A pixel that has ended has a transmittance of zero.
#include "floats.wgsl"
#include "footprint.wgsl"
#include "workgroup.wgsl"

const_assert THREADS == 32 && TILE_WIDTH == 8 && TILE_HEIGHT == 8;
const ROW_GAP = TILE_HEIGHT / 2;
const LEAST_POWER = -7.99435344; // log2(1 / 255)
const MOST_ALPHA = 0.999;
const LEAST_TRANSMITTANCE = 1e-4;

var<private> corner: vec2u;
var<private> first_pair: i32;
var<private> end_pair: i32;
var<private> centre_x: f32;
var<private> centre_y: vec2f;
var<private> inside: vec2<bool>;
var<private> pixels: vec2u; // Their places in a plane.
var<private> transmittance: vec2f;

var<workgroup> batch: array<Quads, THREADS>;
var<workgroup> batch_splats: array<i32, THREADS>;

fn find_tile() {
    let size = vec2u(vec2i(op.step[0].width, op.step[0].height));
    let tile = u32(op.tile_order[block.x]);
    let across = (size.x + TILE_WIDTH - 1) / TILE_WIDTH;
    corner = vec2u(tile % across * TILE_WIDTH, tile / across * TILE_HEIGHT);
    first_pair = op.tile_starts[tile];
    end_pair = op.tile_starts[tile + 1];
    let x = corner.x + thread % TILE_WIDTH;
    let y = corner.y + thread / TILE_WIDTH + vec2u(0, ROW_GAP);
    centre_x = f32(x) + 0.5;
    centre_y = vec2f(y) + 0.5;
    inside = vec2(x < size.x) & (y < size.yy);
    pixels = select(vec2u(0), y * op.pitch + x, inside);
    transmittance = vec2f(inside);
}

fn splat_at(first: i32) -> i32 {
    if (first + i32(thread) >= end_pair) { return -1; }
    return op.pair_splats[first + i32(thread)];
}

fn fetch(splat: i32) -> Quads {
    var footprint = Footprint();
    footprint.level = -1000; // It shows nowhere.
    if (splat >= 0) { footprint = load_footprint(u32(splat)); }
    return to_quads(footprint);
}

// Calls the including file's `blend_run(first)` on each run of its RUN pairs in `batch`, until the
// tile ends. While one batch is blended, the footprints of the next and the ids of the one after
// are on their way.
fn walk() {
    var splat = splat_at(first_pair);
    var later_splat = splat_at(first_pair + THREADS);
    var footprint = fetch(splat);
    for (var first = first_pair; first < end_pair; first += THREADS) {
        batch[thread] = footprint; // The last batch was read before the last vote.
        batch_splats[thread] = splat;
        workgroupBarrier(); // The batch is whole.
        splat = later_splat;
        footprint = fetch(splat);
        later_splat = splat_at(first + 2 * THREADS);
        for (var i = 0u; i < u32(min(THREADS, end_pair - first)); i += RUN) {
            blend_run(i);
            if (!in_any_thread(transmittance.x + transmittance.y > 0)) { return; }
        }
    }
}

// A footprint along a column of pixels, which is `dx` from its centre.
struct Column {
    dx: f32,
    line: f32,
    peak: f32,
}

fn column_of(f: Footprint, x: f32) -> Column {
    let dx = x - f.x;
    return Column(dx, fma(f.slope, dx, f.y), fma(f.falloff_x * dx, dx, f.level));
}

struct Hit {
    weight: vec2f,      // Alpha times transmittance: the splat's share of the pixel.
    after: vec2f,       // The transmittance behind the splat.
    varies: vec2<bool>, // Whether the weight follows the splat's exponent.
}

fn hit_pixels(f: Footprint) -> Hit {
    let column = column_of(f, centre_x);
    let dl = centre_y - column.line;
    let power = fma(f.falloff_line * dl, dl, vec2f(column.peak));
    let alpha = select(vec2f(0), exp2(power), power >= vec2f(LEAST_POWER));
    let weight = min(alpha, vec2f(MOST_ALPHA)) * transmittance;
    let after = transmittance - weight;
    let goes_on = after > vec2f(LEAST_TRANSMITTANCE);
    transmittance = select(vec2f(0), after, goes_on);
    return Hit(select(vec2f(0), weight, goes_on), after, goes_on & (alpha <= vec2f(MOST_ALPHA)));
}
