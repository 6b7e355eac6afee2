// What `attend` and `merge_attention` share.
//
// A team is up to four query heads with the same keys and values; a vector has an element for each.
// Workgroup (x, y) of either kernel has team y of token x.
#include "common.wgsl"

#if SPLITS > 1
#view partials: vec4f
#endif

const SHARERS = QUERY_HEADS / KV_HEADS;
const TEAMS_OF_A_HEAD = (SHARERS + 3) / 4;

fn kv_head() -> u32 { return block.y / TEAMS_OF_A_HEAD; }

// A team of fewer than four repeats its last head.
fn team_heads() -> vec4u {
    let members = block.y % TEAMS_OF_A_HEAD * 4 + vec4u(0, 1, 2, 3);
    return kv_head() * SHARERS + min(members, vec4u(SHARERS - 1));
}

// The first and last positions that the token sees.
struct Reach {
    first: u32,
    last: u32,
}

fn token_reach() -> Reach {
    let last = u32(op.positions[block.x]);
    return Reach(last - min(last, op.window - 1), last);
}

// A softmax over some positions: their greatest score, and their weights' sum against that.
struct Softmax {
    top: vec4f,
    total: vec4f,
}

// Returns what a weight against `old_top` is worth against a greater one. It stays a number even if
// the old top is `LOWEST`.
fn worth(old_top: vec4f, top: vec4f) -> vec4f { return exp(max(old_top, top - 100) - top); }

// A split's part of `op.partials`: the weighted sum of each element, and then its `Softmax`.
fn partial_start(split: u32) -> u32 {
    return ((block.x * blocks.y + block.y) * SPLITS + split) * (HEAD_SIZE + 2);
}

// Writes an element of the team's heads, from its weighted sum over all positions.
fn finish(element: u32, sum: vec4f, softmax: Softmax) {
    let heads = team_heads();
#if SINKS
    let sinks = vec4f(op.sinks[heads.x], op.sinks[heads.y], op.sinks[heads.z], op.sinks[heads.w]);
    let top = max(softmax.top, sinks);
    let kept = worth(softmax.top, top);
    let mixed = kept * sum / (kept * softmax.total + worth(sinks, top));
#else
    let mixed = sum / softmax.total;
#endif
    let at = (block.x * QUERY_HEADS + heads) * HEAD_SIZE + element;
    #unroll
    for (var i = 0u; i < 4; i++) { op.out[at[i]] = mixed[i]; }
}
