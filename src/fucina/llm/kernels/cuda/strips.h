// Reads packed matrices of COLUMNS columns; layout.py writes them, and describes their bytes.
//
// A strip is 16 rows by 128 columns, and one warp holds it. Lane `4 * pair + quarter` holds a slot:
// rows `2 * pair` and `2 * pair + 1`, at the 32 columns of that quarter. The format types here
// and in tables.h are that lane's registers, and give its weights four columns (a word of codes) at
// a time.
#pragma once

#include "common.h"

constexpr int TILE_ROWS = 16, PAIRS = 8, GROUP = 32, STRIP_COLUMNS = 128, WORDS = GROUP / 4;
constexpr int GROUPS = CEIL_DIV(COLUMNS, GROUP), STRIPS = CEIL_DIV(GROUPS, 4);
constexpr int PADDED_COLUMNS = STRIPS * STRIP_COLUMNS;

// Walks the planes of one strip, reading a slot's element of each. The last strip of a row may have
// fewer than four quarters; the slots that it lacks read as zeros.
class SlotReader {
    const uint8_t *plane;
    uint32_t slot, slots;
    bool present;

  public:
    METHOD SlotReader(const uint8_t *strip_bytes, int strip, int pair, int quarter) {
        const int quarters = GROUPS % 4 && strip == STRIPS - 1 ? GROUPS % 4 : 4;
        plane = strip_bytes;
        slot = pair * quarters + quarter;
        slots = PAIRS * quarters;
        present = GROUPS % 4 == 0 || quarter < quarters;
    }

    template <typename T> METHOD T next() {
        const T element = present ? load_streaming(reinterpret_cast<const T *>(plane) + slot) : T{};
        plane += slots * sizeof(T);
        return element;
    }

    template <int COUNT> METHOD void next_vectors(uint32_t (&words)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; i += 4) {
            const uint4 vector = next<uint4>();
            words[i] = vector.x, words[i + 1] = vector.y;
            words[i + 2] = vector.z, words[i + 3] = vector.w;
        }
    }
};

INLINE float half_of(half2 pair, int index) {
    return to_float(half{static_cast<uint16_t>(pair >> 16 * index)});
}

// Returns the code of `column`, from the word that holds it.
INLINE int code_at(uint32_t codes, int column) {
    return codes >> (column % 2 * 16 + column / 2 % 2 * 8) & 0xff;
}

// weight = step * (code - ZERO) + minimum, with a step for each SPAN columns. With TWO_LEVELS, step
// and minimum are the products of a slot's factor and a half that 256 columns share. A row has two
// bytes of factors; where those must hold four, the minimums' are the upper nibbles.
template <int BITS, int ZERO_CODE, bool MINIMUM, int SPAN, bool TWO_LEVELS> struct Quantised {
    static constexpr bool QUANTISED = true, HAS_MINIMUM = MINIMUM;
    static constexpr int ZERO = ZERO_CODE, SPANS = GROUP / SPAN;
    static constexpr int HALVES_BYTES = MINIMUM ? 8 : 4;
    static constexpr int SLOT_BYTES = 8 * BITS + (TWO_LEVELS ? 4 : HALVES_BYTES);
    static constexpr int BLOCK_BYTES = TWO_LEVELS ? PAIRS * HALVES_BYTES : 0;
    static constexpr int SLOTS_BYTES = GROUPS * PAIRS * SLOT_BYTES;
    static constexpr int TILE_BYTES = SLOTS_BYTES + STRIPS / 2 * BLOCK_BYTES;
    static constexpr int REGISTERS = 2 * BITS + HALVES_BYTES / 4 + TWO_LEVELS;

    static constexpr bool NIBBLE_FACTORS = MINIMUM && SPANS == 2;

    uint32_t words[BITS / 2 * 4];
    uint2 top_bits; // Of codes with an odd number.
    uint32_t factors;
    half2 scales, minimums;

    METHOD void load(const uint8_t *tile, uint32_t strip, uint32_t pair, uint32_t quarter) {
        SlotReader reader(tile + strip * (WARP * SLOT_BYTES), strip, pair, quarter);
        reader.next_vectors(words);
        if constexpr (BITS % 2)
            top_bits = reader.next<uint2>();
        if constexpr (TWO_LEVELS)
            factors = reader.next<uint32_t>();

        const uint8_t *block = tile + SLOTS_BYTES + strip / 2 * BLOCK_BYTES;
        if constexpr (MINIMUM) {
            const uint2 both = TWO_LEVELS
                                   ? load_streaming(reinterpret_cast<const uint2 *>(block) + pair)
                                   : reader.next<uint2>();
            scales = both.x, minimums = both.y;
        } else {
            scales = TWO_LEVELS ? load_streaming(reinterpret_cast<const half2 *>(block) + pair)
                                : reader.next<half2>();
        }
    }

    // Returns the codes of four columns from `4 * word` on, a byte each, in the order 0, 2, 1, 3.
    METHOD uint32_t codes(int row, int word) const {
        if constexpr (BITS == 8) {
            return words[WORDS * row + word];
        } else if constexpr (BITS < 4) {
            const uint32_t low = words[2 * row + word / 4] >> 2 * (word % 4) & 0x03030303;
            if constexpr (BITS == 3)
                return mask_and_set(move_bit(row ? top_bits.y : top_bits.x, word, 2), 0x04040404,
                                    low);
            return low;
        } else {
            const uint32_t low = words[4 * row + word / 2] >> 4 * (word % 2) & 0x0f0f0f0f;
            if constexpr (BITS == 5)
                return mask_and_set(move_bit(row ? top_bits.y : top_bits.x, word, 4), 0x10101010,
                                    low);
            if constexpr (BITS == 6)
                return mask_and_set(move_bit(words[8 + 2 * row + word / 4], word % 4 * 2, 4),
                                    0x30303030, low);
            return low;
        }
    }

    METHOD float step(int row, int span) const {
        return half_of(scales, row) * factor(step_factors(), 2 * row + span);
    }
    METHOD float minimum(int row, int span) const {
        const int index = 2 * row + minimum_byte(span);
        return MINIMUM ? half_of(minimums, row) * factor(minimum_factors(), index) : 0.0f;
    }

    METHOD float value(int row, int column) const {
        const int code = code_at(codes(row, column / 4), column), span = column / SPAN;
        return step(row, span) * (code - ZERO) + minimum(row, span);
    }

    // Returns columns `4 * word + 2 * part` and the next.
    METHOD half2 halves(int row, int word, int part) const {
        const half2 centred = centred_codes(row, word, part);
        const int span = 4 * word / SPAN;
        const half2 size = half2_spread(times_factors(scales, step_factors(), span), row);
        if constexpr (!MINIMUM)
            return half2_mul(centred, size);
        const half2 least = times_factors(minimums, minimum_factors(), minimum_byte(span));
        return half2_fma(centred, size, half2_spread(least, row));
    }

  private:
    METHOD half2 centred_codes(int row, int word, int part) const {
        if constexpr (BITS != 4)
            return bytes_less(codes(row, word), part, part + 2, ZERO);
        // As in `bytes_less`; and in the half 64 (0x5400) it is bit 4 that counts 1.
        const int shift = 4 * (word % 2);
        const half2 base = shift ? 0x54005400 : 0x64006400;
        const half2 raised =
            mask_and_set(words[4 * row + word / 2] >> 8 * part, 0xf000f << shift, base);
        return half2_sub(raised, base + (0x10001 * ZERO << shift));
    }

    METHOD uint32_t step_factors() const { return NIBBLE_FACTORS ? factors & 0x0f0f0f0f : factors; }
    METHOD uint32_t minimum_factors() const {
        return NIBBLE_FACTORS ? factors >> 4 & 0x0f0f0f0f : factors;
    }
    static METHOD int minimum_byte(int span) { return NIBBLE_FACTORS ? span : 1; }

    // Multiplies the two rows' halves by their factors number `index`.
    static METHOD half2 times_factors(half2 pair, uint32_t bytes, int index) {
        return TWO_LEVELS ? half2_mul(pair, bytes_less(bytes ^ 0x80808080, index, index + 2, 128))
                          : pair;
    }
    static METHOD float factor(uint32_t bytes, int index) {
        return TWO_LEVELS ? static_cast<int8_t>(bytes >> 8 * index) : 1.0f;
    }

    static METHOD uint32_t move_bit(uint32_t word, int from, int to) {
        return from < to ? word << (to - from) : word >> (from - to);
    }
};

enum FloatType { F32, F16, BF16 };

template <FloatType TYPE> struct Floating {
    static constexpr bool QUANTISED = false;
    static constexpr int ROW_WORDS = TYPE == F32 ? GROUP : GROUP / 2, REGISTERS = 2 * ROW_WORDS;
    static constexpr int SLOT_BYTES = 4 * REGISTERS, BLOCK_BYTES = 0;
    static constexpr int SLOTS_BYTES = GROUPS * PAIRS * SLOT_BYTES, TILE_BYTES = SLOTS_BYTES;

    uint32_t words[REGISTERS];

    METHOD void load(const uint8_t *tile, uint32_t strip, uint32_t pair, uint32_t quarter) {
        SlotReader(tile + strip * (WARP * SLOT_BYTES), strip, pair, quarter).next_vectors(words);
    }

    METHOD float value(int row, int column) const {
        const uint32_t word = words[ROW_WORDS * row + (TYPE == F32 ? column : column / 2)];
        if constexpr (TYPE == F16)
            return half_of(word, column % 2);
        return __uint_as_float(TYPE == F32 ? word : column % 2 ? word & 0xffff0000 : word << 16);
    }

    METHOD half2 halves(int row, int word, int part) const {
        const int column = 4 * word + 2 * part;
        if constexpr (TYPE == F16)
            return words[ROW_WORDS * row + column / 2];
        return to_half2(value(row, column), value(row, column + 1));
    }
};

// Asks for strips [first, end) of a tile to be brought to L2.
template <typename Format> INLINE void prefetch_strips(const uint8_t *tile, int first, int end) {
    constexpr int STRIP_BYTES = WARP * Format::SLOT_BYTES;
    const int start = first * STRIP_BYTES;
    prefetch_to_l2(tile + start, min(end * STRIP_BYTES, Format::SLOTS_BYTES) - start);
    if constexpr (Format::BLOCK_BYTES > 0)
        prefetch_to_l2(tile + Format::SLOTS_BYTES + first / 2 * Format::BLOCK_BYTES,
                       (CEIL_DIV(end, 2) - first / 2) * Format::BLOCK_BYTES);
}
