// A task is a token. Angles are doubles: at position 100,000 a float's last place is 0.008.
#include <math.h>

KERNEL void turns(const Operands *op, Worker *worker) {
    for_each_task(token, worker, *op->count) {
        float *out = op->out + token * op->size;
        for (int pair = 0; pair < op->pairs; pair++) {
            const double angle = op->positions[token] * op->frequencies[pair];
            out[2 * pair] = (float)(op->magnitude * cos(angle));
            out[2 * pair + 1] = (float)(op->magnitude * sin(angle));
        }
        for (int i = 2 * op->pairs; i < op->size; i++)
            out[i] = i % 2 == 0;
    }
}
