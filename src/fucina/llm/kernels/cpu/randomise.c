// A task is one period of the pattern. A word's random bits are a hash of its index and the seed.

static uint32_t hash(uint64_t key) {
    key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
    key = (key ^ key >> 32) * 0xd6e8feb86659fd93;
    return (uint32_t)(key >> 32);
}

KERNEL void randomise(const Operands *op, Worker *worker) {
    for_each_task(task, worker, CEIL_DIV(op->words, op->period)) {
        const int64_t first = task * op->period;
        for (int64_t i = 0; i < MIN(op->period, op->words - first); i++)
            op->out[first + i] =
                op->pattern[i] ^ (op->free[i] & hash(((uint64_t)op->seed << 40) + first + i));
    }
}
