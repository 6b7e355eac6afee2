// Reads packed matrices, which `layout.py` describes. A vector's four elements are a quad's rows.
//
// A kernel has up to three matrices. WGSL has no generics, so each function takes the matrix's
// number. That must be a literal where the call starts: the driver then folds the branches away.
#include "common.wgsl"

#view weights0: vec4u
#view words0: u32 = weights0
#if ROWS1
#view weights1: vec4u
#view words1: u32 = weights1
#endif
#if ROWS2
#view weights2: vec4u
#view words2: u32 = weights2
#endif

const TILE_ROWS = 32;
const QUADS = 8;
const GROUPS = (COLUMNS + 31) / 32;

struct Format {
    bits: u32, // 16 and 32 are floats.
    truncated: bool, // Whether 16 bits are the upper half of a float32.
    zero: u32,
    has_minimum: bool,
    two_spans: bool, // Whether each 16 columns have factors of their own.
    block_groups: u32,
    factor_words: u32, // Of a slot.
    scale_words: u32, // Of a quad in a block. One word holds exponents.
    levels: vec4u, // What the 16 codes stand for, in bytes less 128; or zeros.
}

fn floating(bits: u32, truncated: bool) -> Format {
    return Format(bits, truncated, 0, false, false, 1, 0, 0, vec4u());
}

fn format_of(matrix: u32) -> Format {
#if ROWS1
    if (matrix == 1) { return FORMAT1; }
#endif
#if ROWS2
    if (matrix == 2) { return FORMAT2; }
#endif
    return FORMAT0;
}

fn load_vector(matrix: u32, index: u32) -> vec4u {
#if ROWS1
    if (matrix == 1) { return op.weights1[index]; }
#endif
#if ROWS2
    if (matrix == 2) { return op.weights2[index]; }
#endif
    return op.weights0[index];
}

fn load_word(matrix: u32, index: u32) -> u32 {
#if ROWS1
    if (matrix == 1) { return op.words1[index]; }
#endif
#if ROWS2
    if (matrix == 2) { return op.words2[index]; }
#endif
    return op.words0[index];
}

// Where the parts of a slot start.
struct Slot {
    vectors: u32,
    factors: u32, // In words, as are the scales.
    scales: u32,
}

// `tile` counts from the start of what the launch has of the matrix.
fn slot_at(matrix: u32, tile: u32, group: u32, quad: u32) -> Slot {
    let format = format_of(matrix);
    let factors = GROUPS * QUADS * 4 * format.bits;
    let scales = factors + GROUPS * QUADS * format.factor_words;
    let start = tile * (scales + GROUPS / format.block_groups * QUADS * format.scale_words);
    return Slot(
        start / 4 + group * format.bits * QUADS + quad,
        start + factors + (group * QUADS + quad) * format.factor_words,
        start + scales + (group / format.block_groups * QUADS + quad) * format.scale_words,
    );
}

fn load_plane(matrix: u32, slot: Slot, plane: u32) -> vec4u {
    return load_vector(matrix, slot.vectors + plane * QUADS);
}

// A weight is `scale * code + minimum`.
struct Steps {
    scale: vec4f,
    minimum: vec4f,
}

fn load_halves(matrix: u32, index: u32) -> vec4f {
    return widen(vec2u(load_word(matrix, index), load_word(matrix, index + 1)));
}

fn bytes_of(word: u32) -> vec4u { return (vec4u(word) >> vec4u(0, 8, 16, 24)) & vec4u(255); }

// Returns the steps of a slot's first or second 16 columns.
fn load_steps(matrix: u32, slot: Slot, span: u32) -> Steps {
    var steps = Steps(vec4f(1), vec4f());
#if QUANTISED
    let format = format_of(matrix);
    if (format.scale_words == 1) {
        steps.scale = 0.5 * bitcast<vec4f>(bytes_of(load_word(matrix, slot.scales)) << vec4u(23));
    } else if (format.scale_words > 1) {
        steps.scale = load_halves(matrix, slot.scales);
    }
    if (format.has_minimum) { steps.minimum = load_halves(matrix, slot.scales + 2); }
    if (format.factor_words == 0) { return steps; }

    let factors = load_word(matrix, slot.factors + select(0, span, format.two_spans));
    if (format.two_spans && format.has_minimum) {
        steps.scale *= signed_bytes(factors & 0x0f0f0f0f);
        steps.minimum *= signed_bytes((factors >> 4) & 0x0f0f0f0f);
        return steps;
    }
    steps.scale *= signed_bytes(factors);
    if (format.has_minimum) { steps.minimum *= signed_bytes(load_word(matrix, slot.factors + 1)); }
#endif
    return steps;
}

#if QUANTISED
// Returns `bits` bits of each word from bit `first` on, less `zero`.
fn field(words: vec4u, first: u32, bits: u32, zero: u32) -> vec4f {
    let mask = (1u << bits) - 1;
#if SPLICED
    // In the fraction of a power of two, the bits count as they are: that spares a shift and a
    // conversion. The power comes from the host, since one instruction cannot take two literals.
    let power = bitcast<u32>(op.two_to_23) - ((first % 16) << 23);
    let moved = (words >> vec4u(first / 16 * 16)) & vec4u(mask << (first % 16));
    return bitcast<vec4f>(moved | vec4u(power)) - (bitcast<f32>(power) + f32(zero));
#else
    return vec4f((words >> vec4u(first)) & vec4u(mask)) - f32(zero);
#endif
}

fn level_of(levels: vec4u, codes: vec4u) -> vec4f {
    let odd = (codes & vec4u(4)) != vec4u();
    let lower = select(vec4u(levels.x), vec4u(levels.y), odd);
    let upper = select(vec4u(levels.z), vec4u(levels.w), odd);
    let words = select(lower, upper, (codes & vec4u(8)) != vec4u());
    return field(words >> (8 * (codes & vec4u(3))), 0, 8, 128);
}

fn code_of(format: Format, words: vec4u, first: u32) -> vec4f {
#if LEVELLED
    if (format.levels.x != 0) { return level_of(format.levels, words >> vec4u(first)); }
#endif
    return field(words, first, format.bits, format.zero);
}

// Four columns' codes: each byte of a row's word has one, from bit `first` on.
struct Codes {
    words: vec4u,
    first: u32,
}

fn load_codes(matrix: u32, slot: Slot, quartet: u32) -> Codes {
    let bits = format_of(matrix).bits;
    let high_bits = select(bits % 2, 2, bits == 6);
    let low_bits = bits - high_bits;
    let low = Codes(load_plane(matrix, slot, quartet * low_bits / 8), quartet * low_bits % 8);
    if (high_bits == 0) { return low; }

    let high = load_plane(matrix, slot, low_bits + quartet * high_bits / 8);
    let shift = quartet * high_bits % 8;
    let least = min(shift, low_bits);
    let raised = (high << vec4u(low_bits - least)) >> vec4u(shift - least);
    let mask = vec4u(0x01010101 * ((1u << low_bits) - 1));
    return Codes(((low.words >> vec4u(low.first)) & mask) | (raised & ~mask), 0);
}
#endif

#if FLOATING
fn load_floats(matrix: u32, slot: Slot, quartet: u32) -> mat4x4f {
    let format = format_of(matrix);
    var columns: mat4x4f;
    if (format.bits == 32) {
        #unroll
        for (var i = 0u; i < 4; i++) {
            columns[i] = bitcast<vec4f>(load_plane(matrix, slot, 4 * quartet + i));
        }
        return columns;
    }
    #unroll
    for (var i = 0u; i < 4; i += 2) {
        let pairs = load_plane(matrix, slot, 2 * quartet + i / 2);
        if (format.truncated) {
            columns[i] = bitcast<vec4f>(pairs << vec4u(16));
            columns[i + 1] = bitcast<vec4f>(pairs & vec4u(0xffff0000));
        } else {
            let upper = widen(pairs.xy);
            let lower = widen(pairs.zw);
            columns[i] = vec4f(upper.xz, lower.xz);
            columns[i + 1] = vec4f(upper.yw, lower.yw);
        }
    }
    return columns;
}
#endif

// Returns four of a slot's 32 columns, before their steps.
fn load_quartet(matrix: u32, slot: Slot, quartet: u32) -> mat4x4f {
#if !QUANTISED
    return load_floats(matrix, slot, quartet);
#else
    let format = format_of(matrix);
#if FLOATING
    if (format.bits >= 16) { return load_floats(matrix, slot, quartet); }
#endif
    let codes = load_codes(matrix, slot, quartet);
    return mat4x4f(
        code_of(format, codes.words, codes.first),
        code_of(format, codes.words, codes.first + 8),
        code_of(format, codes.words, codes.first + 16),
        code_of(format, codes.words, codes.first + 24),
    );
#endif
}

// Returns the weights in four of a slot's 32 columns.
fn load_weights(matrix: u32, slot: Slot, quartet: u32) -> mat4x4f {
    let steps = load_steps(matrix, slot, quartet / 4);
    let codes = load_quartet(matrix, slot, quartet);
    return mat4x4f(
        steps.scale * codes[0] + steps.minimum,
        steps.scale * codes[1] + steps.minimum,
        steps.scale * codes[2] + steps.minimum,
        steps.scale * codes[3] + steps.minimum,
    );
}

// Returns `sums + columns * x`, in an order that makes every term one multiply-add.
fn multiply_add(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
    return sums + columns[0] * x.x + columns[1] * x.y + columns[2] * x.z + columns[3] * x.w;
}
