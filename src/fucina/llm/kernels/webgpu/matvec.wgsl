// A product for few tokens, bound by memory. Workgroup (x, y) has output row x and tile y.
//
// Eight neighbouring threads, a slice, have the tile's quads; each slice takes every SLICES-th
// run of columns. A thread reads its input straight from memory, so nothing waits before the
// weights are asked for. An RMS norm's factor is found on the way, and applied to the sums.
#include "products.wgsl"

#if NORMED
#view norm_weight: vec4f
#endif

const SLICES = THREADS / QUADS;

// The quartets of columns in a run: enough for four loads of weights, or more, to be under way.
#if QUANTISED
const RUN = 8;
#else
const RUN = 2;
#endif
alias Inputs = array<vec4f, RUN>;

var<private> squares: f32;

fn load_inputs(start: u32, first: u32) -> Inputs {
    var inputs: Inputs;
    #unroll
    for (var i = 0u; i < RUN; i++) {
        let x = op.x[start + first + i];
#if NORMED
        squares = squares + x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        inputs[i] = x * op.norm_weight[first + i];
#else
        inputs[i] = x;
#endif
    }
    return inputs;
}

// `first` is the run's first quartet in its row.
fn run_product(matrix: u32, tile: u32, first: u32, inputs: Inputs) -> vec4f {
    let slot = slot_at(matrix, tile, first / 8, thread % QUADS);
    var sums = vec4f();
#if QUANTISED
    #unroll
    for (var span = 0u; span < 2; span++) {
        var products = vec4f();
        var x = vec4f();
        #unroll
        for (var i = 0u; i < 4; i++) {
            let quartet = 4 * span + i;
            products = multiply_add(products, load_quartet(matrix, slot, quartet), inputs[quartet]);
            x += inputs[quartet];
        }
        let steps = load_steps(matrix, slot, span);
        sums += steps.scale * products;
        if (format_of(matrix).has_minimum) { sums += steps.minimum * sum_of(x); }
    }
#else
    #unroll
    for (var i = 0u; i < RUN; i++) {
        sums = multiply_add(sums, load_quartet(matrix, slot, first % 8 + i), inputs[i]);
    }
#endif
    return sums;
}

fn slice_sums(matrix: u32, tile: u32, start: u32) -> Sums {
    var sums = Sums();
    for (var first = thread / QUADS * RUN; first < 8 * GROUPS; first += SLICES * RUN) {
        let inputs = load_inputs(start, first);
        sums.own += run_product(matrix, tile, first, inputs);
#if GATED
        sums.gate += run_product(1, tile, first, inputs);
#endif
    }
    return sums;
}

var<workgroup> owns: array<vec4f, THREADS>;
#if GATED
var<workgroup> gates: array<vec4f, THREADS>;
#endif
#if NORMED
var<workgroup> all_squares: array<f32, THREADS>;
#endif

fn publish(sums: Sums) {
    owns[thread] = sums.own;
#if GATED
    gates[thread] = sums.gate;
#endif
#if NORMED
    all_squares[thread] = squares;
#endif
}

fn add_published(sums: ptr<function, Sums>, other: u32) {
    (*sums).own += owns[other];
#if GATED
    (*sums).gate += gates[other];
#endif
#if NORMED
    squares += all_squares[other];
#endif
}

// Leaves the first slice with the sums of all. The first 64 threads gather for it.
fn join_slices(sums: ptr<function, Sums>) {
#if THREADS > 64
    if (thread < 64) {
        #unroll
        for (var i = 64u; i < THREADS; i += 64) { add_published(sums, thread + i); }
        publish(*sums);
    }
    workgroupBarrier(); // The gathered sums are whole.
#endif
    if (thread < QUADS) {
        #unroll
        for (var i = 8u; i < 64; i += 8) { add_published(sums, thread + i); }
    }
}

fn matvec() {
    let out_row = block.x;
    if (out_row >= output_rows()) { return; }
#if ROUTED
    let expert = u32(op.chosen[out_row]);
    if (expert - op.first_expert >= op.experts) { return; }
#else
    let expert = 0u;
#endif
    let share = share_of(block.y, 1);
    let tile = expert_start(expert) + share.tile;
    let start = input_start(out_row);

    var sums: Sums;
    if (share.matrix == 0) { sums = slice_sums(0, tile, start); }
#if QKV
    if (share.matrix == 1) { sums = slice_sums(1, tile, start); }
    if (share.matrix == 2) { sums = slice_sums(2, tile, start); }
#endif
    publish(sums);
    workgroupBarrier(); // Every slice's sums are in.
    join_slices(&sums);
    if (thread >= QUADS) { return; }
#if NORMED
    let factor = inverseSqrt(squares / COLUMNS + op.epsilon);
    sums = Sums(factor * sums.own, factor * sums.gate);
#endif
    finish(share, expert, thread, out_row, sums);
}
