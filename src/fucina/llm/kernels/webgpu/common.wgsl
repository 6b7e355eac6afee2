// What many kernels use. WGSL has no infinity, and a compiler may assume that there is no NaN.

const LOWEST = -0x1.fffffep127f;

fn ceil_div(value: u32, divisor: u32) -> u32 { return (value + divisor - 1) / divisor; }

fn sum_of(v: vec4f) -> f32 { return (v.x + v.y) + (v.z + v.w); }

// Returns the bits of floats that may not be finite. Without the zero, which it cannot know, a
// compiler could drop a test of them.
fn bits_of(v: vec4f) -> vec4u { return bitcast<vec4u>(v) | vec4u(op.blocks_z >> 16); }

// These sort as magnitudes do, with NaN above infinity: `max` of floats might drop a NaN.
fn magnitude_bits(v: vec4f) -> vec4u { return bits_of(v) & vec4u(0x7fffffff); }

fn are_finite(v: vec4f) -> vec4<bool> { return magnitude_bits(v) < vec4u(0x7f800000); }

fn are_nan(v: vec4f) -> vec4<bool> { return magnitude_bits(v) > vec4u(0x7f800000); }

// Returns the four halves in two words.
fn widen(words: vec2u) -> vec4f {
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

// Returns the nearest halves, or NaN past their range. WGSL's own packing may round towards zero,
// and may give anything past the range.
fn narrow(values: vec4f) -> vec2u {
    let bits = bits_of(values);
    let fits = magnitude_bits(values) < vec4u(0x477ff000); // 65,520 would round up.
    let rounded = bitcast<vec4f>(select(vec4u(), (bits + 0x1000) & vec4u(0xffffe000), fits));
    let nans = select(vec4u(0x7e00, 0x7e000000, 0x7e00, 0x7e000000), vec4u(), fits);
    return vec2u(pack2x16float(rounded.xy), pack2x16float(rounded.zw)) | nans.xz | nans.yw;
}

fn signed_bytes(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24));
}

// `min` alone might drop a NaN, and so hide it.
fn at_most(x: vec4f, bound: f32) -> vec4f { return select(min(x, vec4f(bound)), x, are_nan(x)); }

// The exponent is capped, so that it cannot overflow.
fn sigmoid_of(x: vec4f) -> vec4f { return 1 / (1 + exp(at_most(-x, 80))); }

// Returns an integer that sorts as the float does.
fn sort_key(value: f32) -> u32 {
    let bits = select(bitcast<u32>(value), 0, bitcast<u32>(value) == 0x80000000);
    return select(bits | 0x80000000, ~bits, bits >= 0x80000000);
}

fn from_sort_key(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffff, key >= 0x80000000));
}
