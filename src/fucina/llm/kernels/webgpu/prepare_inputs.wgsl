// Gathers and normalises a product's input, and pads it with zeros. A workgroup has a row.
#include "reduce.wgsl"

fn prepare_inputs() {
    let row = block.x;
    if (row >= u32(op.count[0]) * ROWS_PER_TOKEN) { return; }
#if GATHERED
    let start = u32(op.rows[row]) * op.columns;
#else
    let start = row * op.columns;
#endif

    var mean = 0f;
#if CENTRED
    for (var i = thread; i < op.columns; i += THREADS) { mean += op.x[start + i]; }
    mean = workgroup_sum(vec4f(mean)).x / f32(op.columns);
#endif
#if NORMED
    var squares = 0f;
    for (var i = thread; i < op.columns; i += THREADS) {
        let centred = op.x[start + i] - mean;
        squares += centred * centred;
    }
    let factor = inverseSqrt(workgroup_sum(vec4f(squares)).x / f32(op.columns) + op.epsilon);
#endif

    for (var i = thread; i < op.padded_columns; i += THREADS) {
        var value = 0f;
        if (i < op.columns) {
            value = op.x[start + i] - mean;
#if NORMED
            value *= factor * op.norm_weight[i];
#endif
#if CENTRED
            value += op.norm_bias[i];
#endif
        }
        op.prepared[row * op.padded_columns + i] = value;
    }
}
