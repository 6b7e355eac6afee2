// What every CPU kernel is written against. A kernel is
//
//     KERNEL void name(const Operands *op, Worker *worker)
//
// and every thread of the pool calls it. The threads share out tasks with `for_each_task`, and end
// each phase with `barrier`. The pool puts a barrier between kernels.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define KERNEL __declspec(dllexport)
#else
#define KERNEL __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { CACHE_LINE = 64 };

typedef uint16_t half; // The bits of a float16; simd.h converts them.

// How many tasks of one thread's share have been taken. Two lines wide, as lines move in pairs.
typedef struct {
    _Alignas(2 * CACHE_LINE) atomic_int_fast64_t taken;
} Cursor;

typedef struct Worker {
    _Alignas(2 * CACHE_LINE) int thread;
    int threads;
    int shares_emptied;
    Cursor *cursors; // [threads], for the current phase
    void (*barrier)(struct Worker *);
} Worker;

// Waits for all threads, makes their writes visible, and starts a new phase.
INLINE void barrier(Worker *worker) { worker->barrier(worker); }

// Returns a task in [0, count) that no other thread has, or -1. A thread walks its own contiguous
// share in order, which keeps its reads sequential, and then helps a few neighbours with theirs.
static inline int64_t claim_task(Worker *worker, int64_t count) {
    const int threads = worker->threads;
    for (; worker->shares_emptied < MIN(threads, 4); worker->shares_emptied++) {
        const int owner = (worker->thread + worker->shares_emptied) % threads;
        const int64_t first = count * owner / threads, end = count * (owner + 1) / threads;
        const int64_t task = first + atomic_fetch_add_explicit(&worker->cursors[owner].taken, 1,
                                                               memory_order_relaxed);
        if (task < end)
            return task;
    }
    return -1;
}

// At most one such loop in a phase, with the same count on every thread.
#define for_each_task(task, worker, count)                                                         \
    for (int64_t task; (task = claim_task(worker, count)) >= 0;)
