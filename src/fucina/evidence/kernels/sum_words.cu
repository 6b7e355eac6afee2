// Adds up a buffer, to time the reading of memory. A block takes a row, 16 bytes to a thread.

KERNEL void __launch_bounds__(THREADS) sum_words(const Operands op) {
    __shared__ uint32_t total;
    if (threadIdx.x == 0)
        total = 0;
    __syncthreads(); // The total is cleared before anyone adds to it.

    const uint4 *row = reinterpret_cast<const uint4 *>(op.words + int64_t(blockIdx.x) * ROW);
    uint32_t sum = 0;
    UNROLL for (int i = 0; i < ROW / 4; i += THREADS) {
        const uint4 words = row[i + threadIdx.x];
        sum += words.x + words.y + words.z + words.w;
    }
    atomicAdd(&total, sum);
    __syncthreads(); // All have added.
    if (threadIdx.x == 0)
        op.sums[blockIdx.x] = total;
}
