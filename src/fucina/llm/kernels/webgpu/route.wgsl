// Chooses a token's experts and their shares. A workgroup has a token, and a thread some experts.
//
// An expert's rank is the number of those that beat it. Sort keys order any bits, NaN too, so every
// rank is taken exactly once.
#include "common.wgsl"

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> ranked: array<u32, USED>;

fn score_at(rank: u32) -> f32 { return from_sort_key(keys[ranked[rank]]); }

fn route() {
    let token = block.x;
    if (token >= u32(op.count[0])) { return; }
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        keys[expert] = sort_key(op.scores[token * EXPERTS + expert]);
    }
    workgroupBarrier(); // The keys are whole.
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            rank += u32(keys[other] > key || (keys[other] == key && other < expert));
        }
        if (rank < USED) { ranked[rank] = expert; }
    }
    workgroupBarrier(); // The ranks are whole.

    for (var rank = thread; rank < USED; rank += THREADS) {
        var total = 0f;
        for (var other = 0u; other < USED; other++) { total += exp(score_at(other) - score_at(0)); }
        var share = exp(score_at(rank) - score_at(0)) / total;
#if SCALED
        share *= op.expert_scales[ranked[rank]];
#endif
        op.chosen[token * USED + rank] = i32(ranked[rank]);
        op.shares[token * USED + rank] = share;
    }
}
