// Adds the outputs of a token's experts to its row, best expert first. A task is a token.
#include "simd.h"

KERNEL void combine(const Operands *op, Worker *worker) {
    for_each_task(token, worker, *op->count) {
        float *x = op->out + token * WIDTH;
        if (!ACCUMULATE)
            memset(x, 0, WIDTH * sizeof *x);
        for (int64_t choice = token * USED; choice < (token + 1) * USED; choice++) {
            const float *output = op->outputs + (int64_t)op->slot_of_choice[choice] * WIDTH;
            const float share = SCALE * op->shares[choice];
            for (int i = 0; i + LANES <= WIDTH; i += LANES)
                store_f32(x + i, load_f32(x + i) + share * load_f32(output + i));
            for (int i = WIDTH / LANES * LANES; i < WIDTH; i++)
                x[i] += share * output[i];
        }
    }
}
