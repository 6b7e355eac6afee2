// Norms, gates and sums of rows. Workgroup (x, y) has run y of token x.
#include "reduce.wgsl"

fn blend() {
    let token = block.x;
    if (token >= u32(op.count[0])) { return; }
    let start = token * op.width;
    let first = block.y * op.run;
    let end = min(first + op.run, op.width);

#if NORMED
    var squares = 0f;
    for (var i = first + thread; i < end; i += THREADS) {
        squares += op.x[start + i] * op.x[start + i];
    }
    let norm = inverseSqrt(workgroup_sum(vec4f(squares)).x / f32(op.run) + op.epsilon);
#endif
    for (var i = first + thread; i < end; i += THREADS) {
        var value = op.x[start + i];
#if NORMED
        value *= norm * op.norm_weight[i - first];
#endif
#if GATED
        value *= op.gate[token * op.gate_width + select(op.gate_first + i, 0, op.gate_width == 1)];
#endif
#if RESIDUAL
        value += op.residual[start + i];
#endif
#if FACTORED
        value *= op.factor[0];
#endif
        op.out[start + i] = op.scale * value;
    }
}
