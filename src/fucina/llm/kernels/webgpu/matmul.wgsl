// A tiled product for many tokens. Workgroup (x, y, z) has TOKENS rows of output of expert z, and
// two panels of 64 rows of weights: a matrix's and its gate's, or else two of the same matrix.
//
// A group of columns at a time, the panels are unpacked into workgroup memory, beside the inputs.
// Each thread then has four tokens, and one quad of each panel.
#include "products.wgsl"

const PANEL_QUADS = 16;
#if GATED
const TILES = 2;
#else
const TILES = 4;
#endif
const INPUT_STRIDE = 9; // One more than a token's quartets, so that tokens are in different banks.

var<workgroup> panels: array<vec4f, 32 * 2 * PANEL_QUADS>; // [column, panel, quad]
var<workgroup> inputs: array<vec4f, TOKENS * INPUT_STRIDE>;

// Returns the row of output of a member: of an expert's list, or else of all rows.
fn row_of(expert: u32, member: u32) -> u32 {
#if ROUTED
    return u32(op.members[expert * op.most_members + member]);
#else
    return member;
#endif
}

// Unpacks a quartet of columns, for a quad of the two panels.
fn stage_quartet(matrix: u32, tile: u32, group: u32, quad: u32, quartet: u32) {
    let columns = load_weights(matrix, slot_at(matrix, tile, group, quad % QUADS), quartet);
    #unroll
    for (var i = 0u; i < 4; i++) {
        panels[(4 * quartet + i) * 2 * PANEL_QUADS + quad] = columns[i];
    }
}

fn stage_weights(share: Share, expert: u32, group: u32) {
    let quad = thread % (2 * PANEL_QUADS);
    // A tile past the last is read as the last, and its sums are dropped.
    let last = tiles_of(share.matrix) - 1;
    let tile = expert_start(expert) + min(share.tile + quad / QUADS % TILES, last);
    let matrix = select(share.matrix, quad / PANEL_QUADS, GATED);
    for (var quartet = thread / (2 * PANEL_QUADS); quartet < 8; quartet += THREADS / 32) {
        if (matrix == 0) { stage_quartet(0, tile, group, quad, quartet); }
#if ROWS1
        if (matrix == 1) { stage_quartet(1, tile, group, quad, quartet); }
#endif
#if ROWS2
        if (matrix == 2) { stage_quartet(2, tile, group, quad, quartet); }
#endif
    }
}

fn panel_columns(quartet: u32, quad: u32) -> mat4x4f {
    let at = (4 * quartet + vec4u(0, 1, 2, 3)) * 2 * PANEL_QUADS + quad;
    return mat4x4f(panels[at.x], panels[at.y], panels[at.z], panels[at.w]);
}

fn matmul() {
    let expert = op.first_expert + block.z;
#if ROUTED
    let members = u32(op.loads[expert]);
#else
    let members = output_rows();
#endif
    let first_member = block.x * TOKENS;
    if (first_member >= members) { return; }
    let share = share_of(block.y, TILES);

    // Four threads stage a token's input. A token past the last is read as the last.
    let staged_row = row_of(expert, min(first_member + thread / 4, members - 1));
    let source = input_start(staged_row) + thread % 4;
    let staged = thread / 4 * INPUT_STRIDE + thread % 4;

    let quad = thread % PANEL_QUADS;
    let token = thread / PANEL_QUADS * 4;
    var firsts: mat4x4f; // The sums of each token, in the two panels.
    var seconds: mat4x4f;
    for (var group = 0u; group < GROUPS; group++) {
        inputs[staged] = op.x[source + 8 * group];
        inputs[staged + 4] = op.x[source + 8 * group + 4];
        stage_weights(share, expert, group);
        workgroupBarrier(); // The group is whole.
        for (var quartet = 0u; quartet < 8 && first_member + token < members; quartet++) {
            let first = panel_columns(quartet, quad);
            let second = panel_columns(quartet, PANEL_QUADS + quad);
            #unroll
            for (var i = 0u; i < 4; i++) {
                let x = inputs[(token + i) * INPUT_STRIDE + quartet];
                firsts[i] = multiply_add(firsts[i], first, x);
                seconds[i] = multiply_add(seconds[i], second, x);
            }
        }
        workgroupBarrier(); // No thread still reads it when the next comes in.
    }

    // The sums move up, so that no index into them depends on the loop.
    let end = min(first_member + token + 4, members);
    for (var member = first_member + token; member < end; member++) {
        let out_row = row_of(expert, member);
        finish(share, expert, quad, out_row, Sums(firsts[0], seconds[0]));
#if !GATED
        finish(share, expert, PANEL_QUADS + quad, out_row, Sums(seconds[0], vec4f()));
#endif
        firsts = mat4x4f(firsts[1], firsts[2], firsts[3], vec4f());
        seconds = mat4x4f(seconds[1], seconds[2], seconds[3], vec4f());
    }
}
