// Runs one of the kernels of shared/mapped.h. A task is a run of neighbouring items.
#if defined(PROJECT) // Its backward pass is no faster with wider vectors.
#define MAX_LANES 16
#endif

#include "lanes.h"

#include "../shared/mapped.h"

enum { ITEMS_PER_TASK = 512 };

KERNEL void KERNEL_NAME(const Operands *op, Worker *worker) {
    const int count = item_count(op);
    const unsigned mode = flush_subnormals();
    for_each_task(task, worker, CEIL_DIV(count, ITEMS_PER_TASK)) {
        const int end = MIN(count, (task + 1) * ITEMS_PER_TASK);
        for (int item = task * ITEMS_PER_TASK; item < end; item += ITEM_STRIDE)
            run_item(op, item);
    }
    restore_mode(mode);
}
