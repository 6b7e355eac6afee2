// A persistent pool of threads that runs lists of kernels. All waiting, between kernels and between
// lists, is one barrier: it spins, then yields, then sleeps, so an idle pool costs nothing.
#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE

#include "kernel.h"
#include "system.h"

#include <string.h>

enum { SPINS_PER_YIELD = 256 };
static const double SECONDS_BEFORE_SLEEP = 1e-3; // Outlasts the host's work between two steps.

typedef struct {
    void (*kernel)(const void *operands, Worker *);
    const void *operands;
} Command;

typedef struct Pool Pool;

typedef struct {
    Worker worker; // First, so that a Worker is also its Member.
    Pool *pool;
    Thread handle;
} Member;

struct Pool {
    _Alignas(2 * CACHE_LINE) atomic_int awaited;
    _Alignas(2 * CACHE_LINE) atomic_uint phase;
    atomic_int sleepers;
    _Alignas(2 * CACHE_LINE) Monitor monitor;
    const Command *commands; // NULL tells the threads to leave.
    int count, threads;
    Member *members;
    Cursor *cursors; // [2][threads]: one set is in use while the other is cleared
};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); // Most cores take no time over `yield`.
#endif
}

static void await_next_phase(Pool *pool, unsigned phase) {
    for (double deadline = 0;; yield_thread()) {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++, relax())
            if (atomic_load_explicit(&pool->phase, memory_order_acquire) != phase)
                return;
        if (deadline == 0)
            deadline = now() + SECONDS_BEFORE_SLEEP;
        else if (now() > deadline)
            break;
    }
    // Both sides write before they read, in one total order: either the last thread sees this
    // sleeper, or this sleeper sees the new phase.
    lock(&pool->monitor);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->phase) == phase)
        sleep_in(&pool->monitor);
    atomic_fetch_sub(&pool->sleepers, 1);
    unlock(&pool->monitor);
}

static void pool_barrier(Worker *worker) {
    Pool *pool = ((Member *)worker)->pool;
    const unsigned phase = atomic_load_explicit(&pool->phase, memory_order_relaxed);
    worker->cursors = pool->cursors + (phase + 1) % 2 * worker->threads;
    worker->shares_emptied = 0;
    atomic_store_explicit(&worker->cursors[worker->thread].taken, 0, memory_order_relaxed);

    if (atomic_fetch_sub_explicit(&pool->awaited, 1, memory_order_acq_rel) > 1) {
        await_next_phase(pool, phase);
        return;
    }
    atomic_store_explicit(&pool->awaited, pool->threads, memory_order_relaxed);
    // C would allow a plain store, but under QEMU on x86 the next load can overtake that.
    atomic_fetch_add(&pool->phase, 1);
    if (atomic_load(&pool->sleepers)) {
        lock(&pool->monitor);
        wake_all(&pool->monitor);
        unlock(&pool->monitor);
    }
}

static void run_commands(Worker *worker, const Command *commands, int count, double *seconds) {
    for (int i = 0; i < count; i++) {
        const double start = seconds ? now() : 0;
        commands[i].kernel(commands[i].operands, worker);
        pool_barrier(worker);
        if (seconds)
            seconds[i] = now() - start;
    }
}

static void serve(void *argument) {
    Member *member = argument;
    for (;;) {
        pool_barrier(&member->worker);
        if (!member->pool->commands)
            return;
        run_commands(&member->worker, member->pool->commands, member->pool->count, NULL);
    }
}

// Runs `count` commands, and stores the time of each in `seconds` unless that is NULL.
KERNEL void pool_run(Pool *pool, const Command *commands, int count, double *seconds) {
    if (count == 0)
        return;
    pool->commands = commands;
    pool->count = count;
    pool_barrier(&pool->members[0].worker);
    run_commands(&pool->members[0].worker, commands, count, seconds);
}

KERNEL void pool_destroy(Pool *pool) {
    pool->commands = NULL;
    pool_barrier(&pool->members[0].worker);
    for (int i = 1; i < pool->threads; i++)
        join_thread(pool->members[i].handle);
    close_monitor(&pool->monitor);
    release(pool);
}

// Returns NULL if the system has too little memory or too few threads.
KERNEL Pool *pool_create(int threads) {
    const size_t bytes = sizeof(Pool) + threads * (sizeof(Member) + 2 * sizeof(Cursor));
    Pool *pool = allocate(_Alignof(Pool), bytes);
    if (!pool)
        return NULL;
    memset(pool, 0, bytes);
    pool->members = (Member *)(pool + 1);
    pool->cursors = (Cursor *)(pool->members + threads);
    atomic_init(&pool->awaited, threads);
    open_monitor(&pool->monitor);

    int started = 0;
    for (; started < threads; started++) {
        Member *member = &pool->members[started];
        member->worker = (Worker){.thread = started, .threads = threads, .barrier = pool_barrier};
        member->pool = pool;
        if (started > 0 && !start_thread(&member->handle, member))
            break;
    }
    pool->threads = started;
    if (started == threads)
        return pool;
    atomic_fetch_sub(&pool->awaited, threads - started);
    pool_destroy(pool);
    return NULL;
}
