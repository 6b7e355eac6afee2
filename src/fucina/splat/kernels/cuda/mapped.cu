// Runs one of the kernels of shared/mapped.h. A thread has one item.
#include "lanes.h"

#include "../shared/mapped.h"

KERNEL void __launch_bounds__(THREADS) KERNEL_NAME(const Operands op) {
    const int item = blockIdx.x * THREADS + threadIdx.x;
    if (item < item_count(&op))
        run_item(&op, item);
}
