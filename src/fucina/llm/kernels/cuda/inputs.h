// Reads and normalises the input row of a product, with a whole block of THREADS threads.
#pragma once

#include "strips.h"

// A thread holds the row in octets of four pairs of columns, PAIR_STRIDE columns apart.
template <int PAIR_STRIDE> struct Octet {
    float values[8];

    static METHOD int column(int octet, int i) {
        constexpr int INTERLEAVED = PAIR_STRIDE / 2; // Octets in 4 * PAIR_STRIDE columns.
        const int first = octet / INTERLEAVED * 4 * PAIR_STRIDE + octet % INTERLEAVED * 2;
        return first + i / 2 * PAIR_STRIDE + i % 2;
    }

    // Columns past the row's end read as zeros.
    METHOD void load(const float *row, int octet) {
        constexpr int WIDTH = PAIR_STRIDE == 2 && COLUMNS % 4 == 0 ? 4 : COLUMNS % 2 == 0 ? 2 : 1;
        struct __align__(4 * WIDTH) Vector {
            float values[WIDTH];
        };
        UNROLL for (int i = 0; i < 8; i += WIDTH) {
            Vector vector = {};
            if (column(octet, i) < COLUMNS)
                vector = *reinterpret_cast<const Vector *>(row + column(octet, i));
            UNROLL for (int j = 0; j < WIDTH; j++) values[i + j] = vector.values[j];
        }
    }

    METHOD uint32_t peak_bits() const {
        uint32_t peak = 0;
        UNROLL for (float value : values) peak = max(peak, magnitude_bits(value));
        return peak;
    }
};

constexpr int ROW_OCTETS = PADDED_COLUMNS / 8, ROW_ROUNDS = CEIL_DIV(ROW_OCTETS, THREADS);

INLINE int octet_of_round(int round) { return round * THREADS + threadIdx.x; }

// A thread's part of the norm's weights, which it can read before its inputs are ready.
template <int PAIR_STRIDE> class Norm {
    using Part = Octet<PAIR_STRIDE>;
    Part weights[NORMED ? ROW_ROUNDS : 1], biases[CENTRED ? ROW_ROUNDS : 1];
    float epsilon;

  public:
    METHOD explicit Norm(const Operands &op) : epsilon(op.epsilon) {
        UNROLL for (int round = 0; round < ROW_ROUNDS; round++) {
            if constexpr (NORMED)
                weights[round].load(op.norm_weight, octet_of_round(round));
            if constexpr (CENTRED)
                biases[round].load(op.norm_bias, octet_of_round(round));
        }
    }

    METHOD void apply(Part (&row)[ROW_ROUNDS]) const {
        if constexpr (CENTRED)
            centre(row);
        float squares = 0;
        UNROLL for (const Part &part : row) {
            UNROLL for (float value : part.values) squares += value * value;
        }
        const float factor = rsqrtf(block_sum<THREADS>(squares) * (1.0f / COLUMNS) + epsilon);
        UNROLL for (int round = 0; round < ROW_ROUNDS; round++) {
            UNROLL for (int i = 0; i < 8; i++) {
                row[round].values[i] *= factor * weights[NORMED ? round : 0].values[i];
                if constexpr (CENTRED)
                    row[round].values[i] += biases[round].values[i];
            }
        }
    }

  private:
    static METHOD void centre(Part (&row)[ROW_ROUNDS]) {
        float sum = 0;
        UNROLL for (const Part &part : row) { UNROLL for (float value : part.values) sum += value; }
        const float mean = block_sum<THREADS>(sum) * (1.0f / COLUMNS);
        UNROLL for (int round = 0; round < ROW_ROUNDS; round++) {
            UNROLL for (int i = 0; i < 8; i++) {
                if (Part::column(octet_of_round(round), i) < COLUMNS)
                    row[round].values[i] -= mean;
            }
        }
    }
};
