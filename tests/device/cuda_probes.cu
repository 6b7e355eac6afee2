// Uses each wrapper of kernel.h in a way whose result NumPy can predict. PROBE picks the kernel.

#if PROBE == 0
// Each block of 128 threads writes five rows of results.
KERNEL void collectives(const Operands op) {
    __shared__ int mirrored[128];
    const int thread = threadIdx.x, value = op.values[blockIdx.x * 128 + thread];
    int *out = op.out + blockIdx.x * 5 * 128 + thread;
    mirrored[127 - thread] = value;
    __syncthreads();
    out[0] = mirrored[thread];
    out[128] = block_sum(value) + block_max(value);
    out[256] = warp_inclusive_sum(value);
    out[384] = __popc(__match_any_sync(ALL_LANES, value % 3)) + __syncthreads_count(value % 2);
    out[512] = dot_bytes(0xff010203, 0x80ff7f01, __popc(__ballot_sync(ALL_LANES, value % 2)));
    atomicAdd(op.total, value);
}

#elif PROBE == 1
// out[0] = a * transpose(b) and out[1] = a * b for matrices of 16x16, by one warp.
KERNEL void tile_products(const Operands op) {
    half *tiles = dynamic_shared<half>();
    const int lane = lane_index();
    copy_async(tiles + 8 * lane, op.a + 8 * lane);
    copy_async(tiles + 256 + 8 * lane, op.b + 8 * lane, lane < 30); // The last row is zeros.
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();

    const half *row = tiles + lane % 16 * 16 + lane / 16 * 8;
    half2 a[4], b[4], transposed[4];
    load_matrices(a, row);
    load_matrices(b, row + 256);
    load_matrices_transposed(transposed, row + 256);
    float sums[4][4] = {};
    mma(sums[0], a, b[0], b[2]);
    mma(sums[1], a, b[1], b[3]);
    mma(sums[2], a, transposed[0], transposed[1]);
    mma(sums[3], a, transposed[2], transposed[3]);
    for (int tile = 0; tile < 4; tile++)
        for (int i = 0; i < 4; i++)
            op.out[tile / 2 * 256 + (lane / 4 + i / 2 * 8) * 16 + tile % 2 * 8 + lane % 4 * 2 +
                   i % 2] = sums[tile][i];
}

#elif PROBE == 2
KERNEL void double_and_add(const Operands op) {
    let_next_launch_start();
    wait_for_earlier_launches();
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < op.n; i += gridDim.x * blockDim.x)
        op.values[i] = 2 * op.values[i] + op.term;
}

#else
// Faults that the simulator has to bring to light.
KERNEL void faulty(const Operands op) {
    __shared__ int slots[64];
    const int thread = threadIdx.x;
    slots[thread] = thread;
    if (op.fault == 0)
        op.out[thread] = reinterpret_cast<const int4 *>(op.out + 1)->x;
    if (op.fault == 1)
        op.out[thread] = slots[thread + op.fault];
    if (op.fault == 2)
        thread == 0 ? __syncthreads() : __syncwarp();
    if (op.fault == 3)
        dynamic_shared<int>()[thread] = 0;
    if (op.fault == 4)
        op.out[thread] = slots[63 - thread];
}
#endif
