// Lays out, for the host, the few numbers of each splat that refinement decides by.
#include "floats.wgsl"
#include "splat.wgsl"

fn survey() {
    if (!has_splat()) { return; }
    var total = 0.0;
    for (var row = 0u; row < PARAMETER_ROWS; row++) { total += abs(parameter(row)); }
    // A splat with a NaN or an infinity is reported as transparent, so that it is pruned.
    op.opacities[own_splat()] = only_if(is_smaller(total, 1e30), sigmoid(parameter(OPACITY)));
    op.scores[own_splat()] = op.statistics[statistic_at(SCORE)];
    op.extents[own_splat()] = op.statistics[statistic_at(EXTENT)];
#if HOST_DECAY
    op.logits[own_splat()] = parameter(OPACITY);
#endif
}
