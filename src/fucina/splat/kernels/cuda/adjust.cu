// Runs either direction of shared/adjust.h. A block has a row of the image.
#include "lanes.h"

#include "../shared/adjust.h"

KERNEL void __launch_bounds__(THREADS) KERNEL_NAME(const Operands op) {
    const int y = blockIdx.x;
    if (y >= op.step->height)
        return;
    const Gains gains = gains_of_step(&op);
    float sums[3] = {};
    for (int x = threadIdx.x; x < op.step->width; x += THREADS)
        adjust_pixels(&op, &gains, x, y, sums);
#if defined(ADJUST_BACKWARD) && EXPOSED
    UNROLL for (int c = 0; c < 3; c++) {
        const float sum = block_sum(sums[c]);
        if (threadIdx.x == 0)
            op.row_sums[3 * y + c] = sum;
    }
#endif
}
