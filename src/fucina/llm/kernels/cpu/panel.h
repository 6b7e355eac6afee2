// Packed weights. A matrix is a list of panels of PANEL rows, interleaved so that a vector's lanes
// are different rows: a product then needs no sum across lanes, and reads memory in order.
//
// A float panel is [COLUMNS][PANEL]. A quantised one is a list of blocks, each of
//
//     half     scale[PANEL], minimum[PANEL]                    minimum only if has_minimum
//     int8     group_scale[groups][PANEL], group_minimum[..]   only if a block has several slices
//     uint32   words[slices][bits][PANEL]
//
// A slice is 32 columns, and a quad four of them, one in each byte of a word. With eight bits, word
// q holds the signed codes of quad q. With fewer, word q / 2 holds the low nibbles of quad q, and
// the words from 4 on hold the higher bits of all eight quads, in order.
#pragma once

#include "dot.h"
#include "tile.h"

enum { PANEL = 16, VECTORS = PANEL / LANES, SLICE = 32, QUADS = SLICE / 4 };

// Always a constant, so the compiler keeps only the code of the layout at hand.
typedef struct {
    int bits;         // 0 for floats
    int block, group; // Columns that share a scale, and a group scale.
    bool has_minimum;
    Element element; // of floats
} Layout;

// A group's weights are `scale * (code - zero_code) + minimum`.
typedef struct {
    vf32 scale, minimum;
} Factors;

// Codes of five bits and more are always centred, to keep a group's sum within 16 bits.
INLINE int zero_code(Layout layout) {
    const bool uncentred = layout.bits == 8 || (layout.bits == 4 && layout.has_minimum);
    return uncentred ? 0 : 1 << (layout.bits - 1);
}

INLINE int groups_in_block(Layout layout) {
    return layout.block > SLICE ? layout.block / layout.group : 0;
}

INLINE int header_bytes(Layout layout) {
    return PANEL * (2 + groups_in_block(layout)) * (1 + layout.has_minimum);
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
} PackedSlice;

INLINE PackedSlice find_slice(Layout layout, const uint8_t *panel, unsigned slice) {
    const unsigned slices = layout.block / SLICE, within = slice % slices;
    const uint8_t *block = panel + (size_t)(slice / slices) * block_bytes(layout);
    return (PackedSlice){block, block + header_bytes(layout) + within * slice_bytes(layout),
                         within * (SLICE / layout.group)};
}

// The codes of one quad, a byte each, for the rows of vector `v`.
INLINE vi32 unpack_codes(Layout layout, PackedSlice slice, int quad, int v) {
    const uint8_t *words = slice.words + v * LANES * 4;
    if (layout.bits == 8)
        return load_i32(words + quad * PANEL * 4);
    const vu32 low = (vu32)load_i32(words + quad / 2 * PANEL * 4) >> quad % 2 * 4 & 0x0f0f0f0f;
    const int extra = layout.bits - 4, bit = quad * extra;
    if (extra == 0)
        return (vi32)low;
    vu32 high = (vu32)load_i32(words + (4 + bit / 8) * PANEL * 4);
    high = bit % 8 <= 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
    return (vi32)(low | (high & 0x10101010u * ((1 << extra) - 1)));
}

INLINE Factors unpack_factors(Layout layout, PackedSlice slice, int group, int v) {
    const half *halves = (const half *)slice.header + v * LANES;
    Factors factors = {.scale = load_f16(halves)};
    if (layout.has_minimum)
        factors.minimum = load_f16(halves + PANEL);
    if (groups_in_block(layout)) {
        const uint8_t *group_scales = slice.header + PANEL * 2 * (1 + layout.has_minimum) +
                                      (slice.first_group + group) * PANEL + v * LANES;
        factors.scale *= to_f32(load_i8(group_scales));
        if (layout.has_minimum)
            factors.minimum *= to_f32(load_i8(group_scales + groups_in_block(layout) * PANEL));
    }
    if (layout.has_minimum && zero_code(layout))
        factors.minimum += factors.scale * (float)zero_code(layout);
    return factors;
}
