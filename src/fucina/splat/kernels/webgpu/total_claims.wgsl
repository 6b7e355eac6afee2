// Publishes how many places for pairs were claimed, and clears that count for the next step.
#include "pair_total.wgsl"

fn total_claims() {
    if (thread > 0) { return; }
    publish_pairs(op.claimed[0].x, op.claimed[0].y);
    op.claimed[0] = vec2u(0);
}
