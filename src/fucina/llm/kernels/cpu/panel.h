// Packed weights. A matrix is a list of panels of PANEL rows, interleaved so that a vector's lanes
// are different rows: a product then needs no sum across lanes, and reads memory in order.
//
// A float panel is [COLUMNS][PANEL]. A quantised one is a list of blocks, each of
//
//     half     scale[PANEL], minimum[PANEL]                    minimum only if has_minimum
//     int8     group_scale[groups][PANEL], group_minimum[..]   only if a block has several slices
//     uint32   words[slices][bits][PANEL]
//
// A scale that is a power of two is one byte. With two bits, a group's scale and minimum share one.
//
// A slice is 32 columns, and a quad four of them, one in each byte of a word. With eight bits, word
// q holds the signed codes of quad q. With fewer, the first words hold the low four (or two) bits
// of all eight quads in order, and the others their higher bits.
//
// On a grid, each byte of a slice's two words stands for eight columns: first their place in the
// grid, then seven of their signs and one bit of the group's scale. A quad takes one column from
// each eight, so that no byte has to move; the inputs are put in that order too.
#pragma once

#include "dot.h"
#include "tile.h"

enum { PANEL = 16, VECTORS = PANEL / LANES, SLICE = 32, QUADS = SLICE / 4 };

// Always a constant, so the compiler keeps only the code of the layout at hand.
typedef struct {
    int bits;         // 0 for floats
    int block, group; // Columns that share a scale, and a group scale.
    bool has_minimum, power_of_two;
    int peak;           // The largest magnitude of `levels`; 0 if codes stand for themselves.
    const char *levels; // 16 signed bytes
    bool on_grid;
    const char *grid; // [2][256]: four two-bit levels in a byte, for the quads 0, 2, 1, 3 and on.
    Element element;  // of floats
} Layout;

// A group's weights are `scale * (code - zero_code) + minimum`.
typedef struct {
    vf32 scale, minimum;
} Factors;

// Whether a group's products are too large to be summed in 16 bits.
INLINE bool is_wide(Layout layout) { return layout.bits == 8 || layout.peak > 16; }

// Whether `unpack_codes` gives signed bytes.
INLINE bool is_signed(Layout layout) {
    return SIGNED_PRODUCTS ? layout.bits == 8 || layout.peak : is_wide(layout) && !QUAD_PRODUCTS;
}

// Where sums are 16 bits wide, codes of five bits and more are always centred, to stay within them.
INLINE int zero_code(Layout layout) {
    if (is_signed(layout) || (layout.has_minimum && (QUAD_PRODUCTS || layout.bits <= 4)))
        return 0;
    return layout.peak ? layout.peak : 1 << (layout.bits - 1);
}

// The column of a slice that a byte of a quad stands for.
INLINE int column_of(Layout layout, int quad, int byte) {
    return layout.on_grid ? 8 * byte + quad / 2 + quad % 2 * 4 : 4 * quad + byte;
}

INLINE int groups_in_block(Layout layout) {
    return layout.block > SLICE && !layout.on_grid ? layout.block / layout.group : 0;
}

INLINE int scale_bytes(Layout layout) {
    return PANEL * (layout.power_of_two ? 1 : 2) * (1 + layout.has_minimum);
}

INLINE int header_bytes(Layout layout) {
    const int bytes_in_group = 1 + (layout.has_minimum && layout.bits > 2);
    return scale_bytes(layout) + PANEL * groups_in_block(layout) * bytes_in_group;
}

INLINE int slice_bytes(Layout layout) { return PANEL * 4 * layout.bits; }

INLINE int block_bytes(Layout layout) {
    return header_bytes(layout) + layout.block / SLICE * slice_bytes(layout);
}

INLINE int64_t panel_bytes(Layout layout) {
    return layout.bits ? (int64_t)(COLUMNS / layout.block) * block_bytes(layout)
                       : (int64_t)COLUMNS * PANEL * element_bytes(layout.element);
}

typedef struct {
    const uint8_t *header, *words;
    int first_group;
    vu32 magnitudes[VECTORS][2], signs[VECTORS]; // on a grid
} PackedSlice;

INLINE vu32 load_word(const uint8_t *words, int word, int v) {
    return (vu32)load_i32(words + (word * PANEL + v * LANES) * 4);
}

// Moves bit `from` of each byte to bit `to`. The caller masks what comes from other bytes.
INLINE vu32 move_bits(vu32 word, int from, int to) {
    return from <= to ? word << (to - from) : word >> (from - to);
}

// Replaces the top bit of each byte with the one that makes its parity even.
INLINE vu32 complete_signs(vu32 word) {
    const vu8 odd = load_table("\0\200\200\0\200\0\0\200\200\0\0\200\0\200\200\0");
    return word ^ (vu32)look_up(odd, (vu8)((word ^ word >> 4) & 0x0f0f0f0f));
}

INLINE void find_slice(Layout layout, const uint8_t *panel, unsigned index, PackedSlice *slice) {
    const unsigned slices = layout.block / SLICE, within = index % slices;
    slice->header = panel + (size_t)(index / slices) * block_bytes(layout);
    slice->words = slice->header + header_bytes(layout) + within * slice_bytes(layout);
    slice->first_group = within * (SLICE / layout.group);
    UNROLL for (int v = 0; v < VECTORS * layout.on_grid; v++) {
        const vu8 places = (vu8)load_word(slice->words, 0, v);
        slice->magnitudes[v][0] = (vu32)look_up_wide(layout.grid, places);
        slice->magnitudes[v][1] = (vu32)look_up_wide(layout.grid + 256, places);
        slice->signs[v] = complete_signs(load_word(slice->words, 1, v));
    }
}

// `bits` bits of each byte, from bit `from` on.
INLINE vu32 take_bits(vu32 word, int from, int bits) {
#if SIMD_NEON // It shifts bytes, so their top bits need no mask.
    const vu8 shifted = (vu8)word >> from;
    return (vu32)(from + bits == 8 ? shifted : shifted & (uint8_t)((1 << bits) - 1));
#else
    return word >> from & 0x01010101u * ((1 << bits) - 1);
#endif
}

INLINE vu32 stored_codes(Layout layout, const PackedSlice *slice, int quad, int v) {
    if (layout.on_grid) { // Two quads at once, each with its sign above its level.
        const vu32 levels = slice->magnitudes[v][quad / 4] >> (quad & 2) & 0x33333333;
        const vu32 both = levels | (move_bits(slice->signs[v], quad / 2, 2) & 0x44444444);
        return take_bits(both, quad % 2 * 4, 4);
    }
    const int low_bits = layout.bits < 4 ? 2 : 4, extra = layout.bits - low_bits;
    const vu32 word = load_word(slice->words, quad * low_bits / 8, v);
    const vu32 low = take_bits(word, quad * low_bits % 8, low_bits);
    if (extra == 0)
        return low;
    const vu32 high = load_word(slice->words, low_bits + quad * extra / 8, v);
#if SIMD_NEON
    if (low_bits == 4) { // One shift and one mask serve two quads.
        const vu32 nibbles = high >> quad * extra % 4 & 0x11111111u * ((1 << extra) - 1);
        return (vu32)join_nibbles((vu8)word, quad % 2, (vu8)nibbles, quad * extra % 8 >= 4);
    }
#endif
    const uint32_t mask = 0x01010101u * ((1 << extra) - 1) << low_bits;
    return low | (move_bits(high, quad * extra % 8, low_bits) & mask);
}

// The codes of one quad, a byte each, for the rows of vector `v`.
INLINE vi32 unpack_codes(Layout layout, const PackedSlice *slice, int quad, int v) {
    if (layout.bits == 8)
        return (vi32)(load_word(slice->words, quad, v) ^ 0x01010101u * zero_code(layout));
    const vu32 codes = stored_codes(layout, slice, quad, v);
    if (!layout.peak)
        return (vi32)codes;
    return (vi32)look_up(load_table(layout.levels) + (uint8_t)zero_code(layout), (vu8)codes);
}

// 2^(exponent - 128), of which the first two are subnormal.
INLINE vf32 power_of_two(vi32 exponent) {
    return select_f32(exponent < 2, (vf32)((exponent + 1) << 21),
                      (vf32)((vu32)(exponent - 1) << 23));
}

// (2 * n + 1) / 8, for the n whose bits top the four bytes of `word`.
INLINE vf32 grid_factor(vu32 word) {
    const vu32 n = (word >> 7 & 0x01010101) * 0x10204080 >> 28;
    return fma_f32(to_f32((vi32)n), splat_f32(0.25f), splat_f32(0.125f));
}

INLINE Factors unpack_factors(Layout layout, const PackedSlice *slice, int group, int v) {
    if (layout.power_of_two)
        return (Factors){.scale = power_of_two(load_u8(slice->header + v * LANES))};
    const half *halves = (const half *)slice->header + v * LANES;
    Factors factors = {.scale = load_f16(halves)};
    if (layout.has_minimum)
        factors.minimum = load_f16(halves + PANEL);
    const uint8_t *group_scales =
        slice->header + scale_bytes(layout) + (slice->first_group + group) * PANEL + v * LANES;
    if (layout.on_grid) {
        factors.scale *= grid_factor(load_word(slice->words, 1, v));
    } else if (layout.bits == 2) {
        factors.scale *= to_f32(load_u8(group_scales) & 15);
        factors.minimum *= to_f32(load_u8(group_scales) >> 4);
    } else if (groups_in_block(layout)) {
        factors.scale *= to_f32(load_i8(group_scales));
        if (layout.has_minimum)
            factors.minimum *= to_f32(load_i8(group_scales + groups_in_block(layout) * PANEL));
    }
    if (layout.has_minimum && zero_code(layout))
        factors.minimum += factors.scale * (float)zero_code(layout);
    return factors;
}
