// What `matvec` and `matmul` share: which tiles a workgroup has, and what becomes of its sums.
//
// A product has one matrix; or, if GATED, a second as its gate; or, if QKV, three side by side, of
// which a workgroup works on one. If PAGED, the second and third give keys and values for the pool.
// A launch has `op.tiles` tiles of each from `op.first_tile` on, for `op.experts` experts from
// `op.first_expert` on: the whole, unless a matrix is too large to bind.
#include "tiles.wgsl"
#if PAGED
#include "heads.wgsl"
#endif

#view x: vec4f

// With experts, each token has USED rows of output, and as many of input unless GATED.
fn output_rows() -> u32 { return u32(op.count[0]) * USED; }

// Returns the vector of `op.x` at which the input of a row of output starts.
fn input_start(out_row: u32) -> u32 {
#if GATHERED
    return u32(op.rows[out_row]) * GROUPS * 8;
#else
    return select(out_row, out_row / USED, GATED) * GROUPS * 8;
#endif
}

fn rows_of(matrix: u32) -> u32 {
    return select(select(u32(ROWS0), ROWS1, matrix == 1), ROWS2, matrix == 2);
}

// Returns how many tiles of a matrix this launch has.
fn tiles_of(matrix: u32) -> u32 {
    let all = ceil_div(rows_of(matrix), TILE_ROWS);
    return min(all - min(all, op.first_tile), op.tiles);
}

// A workgroup's matrix, and the first of its tiles among those that the launch has.
struct Share {
    matrix: u32,
    tile: u32,
}

fn share_of(index: u32, tiles: u32) -> Share {
#if QKV
    let second = ceil_div(tiles_of(0), tiles);
    let third = second + ceil_div(tiles_of(1), tiles);
    if (index >= third) { return Share(2, (index - third) * tiles); }
    if (index >= second) { return Share(1, (index - second) * tiles); }
#endif
    return Share(0, index * tiles);
}

// Returns the first tile of an expert, among those that the launch has.
fn expert_start(expert: u32) -> u32 {
#if ROUTED
    return (expert - op.first_expert) * op.tiles;
#else
    return 0;
#endif
}

fn biases(matrix: u32, expert: u32, first_row: u32) -> vec4f {
#if BIASED0 || BIASED1 || BIASED2
    let at = expert * ROWS0 + min(first_row + vec4u(0, 1, 2, 3), vec4u(rows_of(matrix) - 1));
#endif
#if BIASED0
    if (matrix == 0) {
        return vec4f(op.bias0[at.x], op.bias0[at.y], op.bias0[at.z], op.bias0[at.w]);
    }
#endif
#if BIASED1
    if (matrix == 1) {
        return vec4f(op.bias1[at.x], op.bias1[at.y], op.bias1[at.z], op.bias1[at.w]);
    }
#endif
#if BIASED2
    if (matrix == 2) {
        return vec4f(op.bias2[at.x], op.bias2[at.y], op.bias2[at.z], op.bias2[at.w]);
    }
#endif
    return vec4f();
}

fn within(x: vec4f, bound: f32) -> vec4f { return -at_most(-at_most(x, bound), bound); }

// One of these is the ACTIVATION.
fn identity(x: vec4f) -> vec4f { return x; }

fn sigmoid(x: vec4f) -> vec4f { return sigmoid_of(x); }

fn silu(x: vec4f) -> vec4f { return x * sigmoid_of(x); }

fn gelu_tanh(x: vec4f) -> vec4f { return x * sigmoid_of(1.59576912 * (x + 0.044715 * x * x * x)); }

fn clamped_swiglu(x: vec4f) -> vec4f { return at_most(x, 7) * sigmoid_of(1.702 * at_most(x, 7)); }

// What is not finite stays so, for the sampler to report. A driver's own `tanh` may be coarse.
fn soft_cap(x: vec4f, cap: f32) -> vec4f {
    return select(x, cap * (2 * sigmoid_of(2 * x / cap) - 1), are_finite(x));
}

// The sums of a quad's rows, for one row of output.
struct Sums {
    own: vec4f,
    gate: vec4f,
}

// `quad` counts from the share's first tile.
fn finish(share: Share, expert: u32, quad: u32, out_row: u32, sums: Sums) {
    let row = (op.first_tile + share.tile) * TILE_ROWS + 4 * quad;
    let end = min(rows_of(share.matrix), (op.first_tile + op.tiles) * TILE_ROWS);
    if (row >= end) { return; }

    var y = sums.own + biases(share.matrix, expert, row);
#if GATED && CLAMPED
    y = within(y, 7) + 1;
#endif
#if GATED
    y *= ACTIVATION(sums.gate + biases(1, expert, row));
#else
    y = ACTIVATION(y);
#endif
    y *= op.scale;
#if CAPPED
    y = soft_cap(y, op.cap);
#endif
#if PAGED
    if (share.matrix < 2) { y = turn(y, out_row, row % HEAD_SIZE); }
    if (share.matrix > 0) {
        store_in_pool(y, out_row, (share.matrix - 1) * KV_HEADS + row / HEAD_SIZE, row % HEAD_SIZE);
        return;
    }
#endif

    let before = select(0u, ROWS0, share.matrix > 0) + select(0u, ROWS1, share.matrix > 1);
    let at = out_row * OUT_WIDTH + before + row;
#if ACCUMULATE
    let last = at + min(end - 1 - row, 3);
    y += vec4f(op.out[at], op.out[min(at + 1, last)], op.out[min(at + 2, last)], op.out[last]);
#endif
    #unroll
    for (var i = 0u; i < 4; i++) {
        if (row + i < end) { op.out[at + i] = y[i]; }
    }
}
