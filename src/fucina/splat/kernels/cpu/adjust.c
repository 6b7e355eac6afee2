// Runs either direction of shared/adjust.h. A task is a row of the image.
#include "lanes.h"

#include "../shared/adjust.h"

KERNEL void KERNEL_NAME(const Operands *op, Worker *worker) {
    const Gains gains = gains_of_step(op);
    for_each_task(y, worker, op->step->height) {
        real sums[3] = {uniform(0), uniform(0), uniform(0)};
        for (int x = 0; x < op->step->width; x += LANES)
            adjust_pixels(op, &gains, x, y, sums);
#if defined(ADJUST_BACKWARD) && EXPOSED
        for (int c = 0; c < 3; c++)
            op->row_sums[3 * y + c] = sum_lanes(sums[c]);
#endif
    }
}
