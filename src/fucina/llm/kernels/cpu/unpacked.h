// Weights that are unpacked once into the cache, to meet many tokens, and Arm's products with them.
#pragma once

#include "inputs.h"

// A tile's integer sums take eight registers, or half of NEON's 32.
#if SIMD_NEON
enum { TILE_TOKENS = 16 / VECTORS };
#else
enum { TILE_TOKENS = 8 / VECTORS };
#endif

typedef struct {
    vi32 codes[QUADS][VECTORS];
    Factors factors[2][VECTORS];
} UnpackedSlice;

// With NEON, codes are centred, so that sums start at zero. With i8mm, one instruction multiplies
// two tokens by two rows over eight columns: so a vector's even quad and the next become both
// quads of its first two rows, and both of its last two.
INLINE void arrange_codes(Layout layout, UnpackedSlice *slice, int quad, int v) {
#if SIMD_NEON
    const vi32 codes = (vi32)((vu8)slice->codes[quad][v] - (uint8_t)zero_code(layout));
    slice->codes[quad][v] = codes;
#endif
#if SIMD_I8MM
    if (quad % 2) {
        slice->codes[quad][v] = vzip2q_s32(slice->codes[quad - 1][v], codes);
        slice->codes[quad - 1][v] = vzip1q_s32(slice->codes[quad - 1][v], codes);
    }
#endif
}

INLINE void unpack_slice(Layout layout, const uint8_t *panel, int index, UnpackedSlice *slice) {
    PackedSlice packed;
    find_slice(layout, panel, index, &packed);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            slice->codes[quad][v] = unpack_codes(layout, &packed, quad, v);
            arrange_codes(layout, slice, quad, v);
        }
        UNROLL for (int group = 0; group < SLICE / layout.group; group++) {
            slice->factors[group][v] = unpack_factors(layout, &packed, group, v);
        }
    }
}

#if SIMD_NEON

// Keeps the work before it ahead of the work after it. Left alone, compilers start so many loads
// early that the sums spill.
#define FINISH(vector) __asm__ volatile("" : "+w"(vector))

// The codes of four quads, from `quad` on, of one of a tile's tokens.
INLINE vi32 load_quads(Layout layout, const InputSlice *input, int token, int quad) {
    return load_i32(input[token * ROW_SLICES].codes[layout.on_grid] + 4 * quad);
}

#if SIMD_I8MM

// The lower or the upper half of `a`, and then the same half of `b`.
INLINE vi32 join_halves(vi32 a, vi32 b, bool upper) {
    const int64x2_t x = (int64x2_t)a, y = (int64x2_t)b;
    return (vi32)(upper ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}

// One group's integer sums for `tokens` (a constant) inputs. An odd token is its own partner.
INLINE void multiply_unpacked(Layout layout, const UnpackedSlice *unpacked, int group,
                              const InputSlice *input, int tokens, vi32 (*dots)[VECTORS]) {
    const int first = group * layout.group / 4;
    vi32 squares[TILE_TOKENS / 2][2][VECTORS] = {0}, quads[TILE_TOKENS];
    UNROLL for (int quad = 0; quad < layout.group / 4; quad++) {
        const int rows = quad % 2; // Which two of a vector's four.
        vi32 codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) { codes[v] = unpacked->codes[first + quad][v]; }
        UNROLL for (int t = 0; t < tokens * (quad % 4 == 0); t++) {
            quads[t] = load_quads(layout, input, t, first + quad);
        }
        UNROLL for (int t = 0; t < tokens; t += 2) {
            const vi32 pair = join_halves(quads[t], quads[MIN(t + 1, tokens - 1)], quad % 4 / 2);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                vi32 *square = &squares[t / 2][rows][v];
                *square = vmmlaq_s32(*square, (int8x16_t)pair, (int8x16_t)codes[v]);
                FINISH(*square);
            }
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            dots[t][v] = join_halves(squares[t / 2][0][v], squares[t / 2][1][v], t % 2);
        }
    }
}

#else

// One group's integer sums for `tokens` (a constant) inputs.
INLINE void multiply_unpacked(Layout layout, const UnpackedSlice *unpacked, int group,
                              const InputSlice *input, int tokens, vi32 (*dots)[VECTORS]) {
    const int first = group * layout.group / 4;
    vi32 quads[TILE_TOKENS];
    UNROLL for (int quad = 0; quad < layout.group / 4; quad++) {
        vi32 codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) { codes[v] = unpacked->codes[first + quad][v]; }
        UNROLL for (int t = 0; t < tokens * (quad % 4 == 0); t++) {
            quads[t] = load_quads(layout, input, t, first + quad);
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int v = 0; v < VECTORS; v++) {
                vi32 sums = quad ? dots[t][v] : (vi32){0};
                sums = add_products_of_lane(sums, codes[v], quads[t], quad % 4);
                FINISH(sums);
                dots[t][v] = sums;
            }
        }
    }
}

#endif
#endif
