// Prepares the input of `matmul`: a block normalises one row, and rounds it to halves after scaling
// it by a power of two that brings it into their range.
//
// Each 128 columns are stored as the tensor cores will take them, to match the slots of a strip:
// the 16 bytes number i hold columns 2i and 2i + 1 of each quarter.
#include "common.h"
#include "inputs.h"

KERNEL void __launch_bounds__(THREADS) to_halves(const Operands op) {
    const int64_t row = blockIdx.x;
    if (row >= *op.count * ROWS_PER_TOKEN)
        return await_inputs();
    const Norm<GROUP> norm(op);
    const float *x = op.x + (GATHERED ? op.rows[row] : row) * COLUMNS;
    await_inputs();

    Octet<GROUP> inputs[ROW_ROUNDS];
    UNROLL for (int round = 0; round < ROW_ROUNDS; round++) {
        inputs[round].load(x, octet_of_round(round));
    }
    if constexpr (NORMED)
        norm.apply(inputs);
    uint32_t peak_bits = 0;
    UNROLL for (const Octet<GROUP> &input : inputs) peak_bits = max(peak_bits, input.peak_bits());

    // The peak lands in [2^14, 2^15). Exponents are biased by 127.
    const int exponent = max(int(block_max<THREADS>(peak_bits) >> 23) - 14, 1);
    const float scale = __int_as_float((254 - exponent) << 23);
    if (threadIdx.x == 0)
        op.factors[row] = __int_as_float(exponent << 23);
    uint4 *out = reinterpret_cast<uint4 *>(op.halves + row * PADDED_COLUMNS);
    UNROLL for (int round = 0; round < ROW_ROUNDS; round++) {
        const float *v = inputs[round].values;
        if (octet_of_round(round) < ROW_OCTETS)
            out[octet_of_round(round)] = make_uint4(
                to_half2(scale * v[0], scale * v[1]), to_half2(scale * v[2], scale * v[3]),
                to_half2(scale * v[4], scale * v[5]), to_half2(scale * v[6], scale * v[7]));
    }
}
