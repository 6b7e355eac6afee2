// WGSL lets a compiler regroup floating-point sums and assume that there is no NaN. Metal's does.

// Returns its argument, which the compiler must now round and take as it is: it cannot know that
// `block.z` is zero.
fn rounded(v: f32) -> f32 { return bitcast<f32>(bitcast<u32>(v) | block.z); }
fn rounded4(v: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(v) | vec4u(block.z)); }

// False for NaN.
fn is_smaller(v: f32, limit: f32) -> bool {
    return (bitcast<u32>(rounded(v)) & 0x7fffffff) < bitcast<u32>(limit);
}

fn only_if(condition: bool, v: f32) -> f32 { return select(0.0, v, condition); }
