// The slots of formats whose codes name entries of a table. They offer what `Quantised` does, with
// the entries, plus 128, as their codes. A nibble selects a byte in `__byte_perm`, so four entries
// are found at once.
#pragma once

#include "strips.h"

// What such a slot has besides its codes, and how that gives a row's step:
enum Steps {
    HALF_STEPS,     // a half;
    FACTORED_STEPS, // a signed byte, times a half that 256 columns share;
    POWER_STEPS,    // a byte e, for 2^(e - 128).
};

// Four bits choose among 16 levels. A word has the nibbles of eight columns.
template <uint64_t FIRST_LEVELS, uint64_t LAST_LEVELS, Steps STEPS> struct Levelled {
    static constexpr bool QUANTISED = true, HAS_MINIMUM = false;
    static constexpr int ZERO = 128, SPANS = 1;
    static constexpr int SLOT_BYTES = 32 + (STEPS == HALF_STEPS ? 4 : 2);
    static constexpr int BLOCK_BYTES = STEPS == FACTORED_STEPS ? PAIRS * 4 : 0;
    static constexpr int SLOTS_BYTES = GROUPS * PAIRS * SLOT_BYTES;
    static constexpr int TILE_BYTES = SLOTS_BYTES + STRIPS / 2 * BLOCK_BYTES;
    static constexpr int REGISTERS = 9 + (STEPS == FACTORED_STEPS);

    uint32_t words[8];
    uint16_t bytes;
    half2 scales;

    METHOD void load(const uint8_t *tile, uint32_t strip, uint32_t pair, uint32_t quarter) {
        SlotReader reader(tile + strip * (WARP * SLOT_BYTES), strip, pair, quarter);
        reader.next_vectors(words);
        if constexpr (STEPS == HALF_STEPS)
            scales = reader.next<half2>();
        else
            bytes = reader.next<uint16_t>();
        const uint8_t *block = tile + SLOTS_BYTES + strip / 2 * BLOCK_BYTES;
        if constexpr (STEPS == FACTORED_STEPS)
            scales = load_streaming(reinterpret_cast<const half2 *>(block) + pair);
    }

    METHOD uint32_t codes(int row, int word) const {
        const uint32_t nibbles = words[4 * row + word / 2], shift = 16 * (word % 2);
        const uint32_t among_eight = (nibbles & 0x77777777) >> shift;
        const uint32_t which_eight = mask_and_set(nibbles >> 1, 0x44444444, 0x32103210) >> shift;
        return __byte_perm(__byte_perm(uint32_t(FIRST_LEVELS), FIRST_LEVELS >> 32, among_eight),
                           __byte_perm(uint32_t(LAST_LEVELS), LAST_LEVELS >> 32, among_eight),
                           which_eight);
    }

    METHOD float step(int row, int) const {
        if constexpr (STEPS == POWER_STEPS) {
            const uint32_t exponent = bytes >> 8 * row & 0xff; // Under 2, the float is subnormal.
            return __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
        }
        const float factor = STEPS == HALF_STEPS ? 1 : static_cast<int8_t>(bytes >> 8 * row);
        return half_of(scales, row) * factor;
    }

    METHOD float value(int row, int column) const {
        return step(row, 0) * (code_at(codes(row, column / 4), column) - ZERO);
    }

    METHOD half2 halves(int row, int word, int part) const {
        const half2 steps = STEPS == HALF_STEPS ? scales : to_half2(step(0, 0), step(1, 0));
        return half2_mul(bytes_less(codes(row, word), part, part + 2, ZERO),
                         half2_spread(steps, row));
    }
};

#ifdef GRID_POINTS
// Each point has eight nibbles, which choose among three magnitudes.
static __device__ const uint32_t GRID[256] = {GRID_POINTS};

// A byte names the magnitudes of eight columns. A row has a word of four such bytes, and a word of
// signs: bit 4 * i + octet is for nibble i of that octet. The signs of each nibble 7 make an even
// number of minuses, and in their place is a factor f, for a step of (2f + 1) / 8 times a half that
// 256 columns share.
template <uint32_t POSITIVE_LEVELS, uint32_t NEGATIVE_LEVELS> struct OnGrid {
    static constexpr bool QUANTISED = true, HAS_MINIMUM = false;
    static constexpr int ZERO = 128, SPANS = 1, SLOT_BYTES = 16, BLOCK_BYTES = PAIRS * 4;
    static constexpr int SLOTS_BYTES = GROUPS * PAIRS * SLOT_BYTES;
    static constexpr int TILE_BYTES = SLOTS_BYTES + STRIPS / 2 * BLOCK_BYTES;
    static constexpr int REGISTERS = 5;

    uint32_t words[4];
    half2 scales;

    METHOD void load(const uint8_t *tile, uint32_t strip, uint32_t pair, uint32_t quarter) {
        SlotReader(tile + strip * (WARP * SLOT_BYTES), strip, pair, quarter).next_vectors(words);
        const uint8_t *block = tile + SLOTS_BYTES + strip / 2 * BLOCK_BYTES;
        scales = load_streaming(reinterpret_cast<const half2 *>(block) + pair);
    }

    METHOD uint32_t codes(int row, int word) const {
        const int octet = word / 2;
        const uint32_t point = __ldg(GRID + (words[2 * row] >> 8 * octet & 0xff));
        const uint32_t nibbles = mask_and_set(signs(row) >> octet << 2, 0x44444444, point);
        return __byte_perm(POSITIVE_LEVELS, NEGATIVE_LEVELS, nibbles >> 16 * (word % 2));
    }

    METHOD float step(int row, int) const { return eight_steps(row) * 0.125f; }

    METHOD float value(int row, int column) const {
        return step(row, 0) * (code_at(codes(row, column / 4), column) - ZERO);
    }

    // A step may be too small for a half, so the levels take the eighth. This is `bytes_less` with
    // the half 128 (0x5800), whose lowest bit counts 1/8.
    METHOD half2 halves(int row, int word, int part) const {
        const half2 raised = __byte_perm(0x58585858, codes(row, word), 0x0604 + 0x0101 * part);
        return half2_mul(half2_sub(raised, 0x10001 * (0x5800 + ZERO)),
                         half2_spread(to_half2(eight_steps(0), eight_steps(1)), row));
    }

  private:
    METHOD uint32_t signs(int row) const {
        const uint32_t stored = words[2 * row + 1] & 0x0fffffff;
        uint32_t parities = stored ^ stored << 16;
        parities ^= parities << 8;
        return mask_and_set(parities ^ parities << 4, 0xf0000000, stored);
    }

    METHOD float eight_steps(int row) const {
        return half_of(scales, row) * (words[2 * row + 1] >> 27 | 1);
    }
};
#endif
