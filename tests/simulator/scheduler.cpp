// Runs a grid one block at a time, with a fiber for each thread.
//
// A warp runs until all of its lanes wait at a barrier, and only then the next one starts; warps
// and lanes go in ascending and descending order by turns. So a missing barrier shows as a
// wrong result. Shared memory starts as poison, and an asynchronous copy lands only when awaited.
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "scheduler.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;
uint8_t *simulator_dynamic_shared;

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_COPIES = 256, POISON = 0xff;
constexpr int STACK_BYTES = (64 << 10) + 64, SHARED_BYTES = 256 << 10, GUARD_BYTES = 4096;

enum State { RUNNABLE, IN_EXCHANGE, AT_BARRIER, EXITED };

struct Copy {
    void *target;
    const void *source; // Null for zeros.
    int group;
};

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
    uint32_t mask;
    Offer offer;
    int groups_committed, copies_begun, copies_done;
    Copy copies[MOST_COPIES];
};

Fiber fibers[MOST_THREADS];
Offer offers[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
alignas(128) uint8_t dynamic_shared[SHARED_BYTES];
jmp_buf scheduler;
char fault[512];
int votes, counted_votes;
bool ends_at_wait, any_waited;

struct {
    const Entry *entry;
    void *kernel;
    const void *operands;
} launch;

Fiber &current() { return fibers[threadIdx.x]; }

void pause(State state) {
    current().state = state;
    if (!_setjmp(current().resume))
        _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        launch.entry->call(launch.kernel, launch.operands);
        pause(EXITED);
    }
}

// Only a fiber's first start goes through ucontext, which makes system calls.
__attribute__((noinline)) void resume(int thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler))
        return;
    if (current().started)
        _longjmp(current().resume, 1);
    current().started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

// Releases the lanes whose partners have all arrived. Returns whether there were any.
bool complete_exchanges(int first, int lanes) {
    Fiber *warp = fibers + first;
    uint32_t waiting = 0, absent = lanes < WARP ? ~0u << lanes : 0, released = 0;
    for (int lane = 0; lane < lanes; lane++) {
        waiting |= uint32_t(warp[lane].state == IN_EXCHANGE) << lane;
        absent |= uint32_t(warp[lane].state == EXITED) << lane;
    }
    while (waiting) {
        const uint32_t mask = warp[__builtin_ctz(waiting)].mask;
        uint32_t arrived = 0;
        for (int lane = 0; lane < lanes; lane++)
            arrived |= uint32_t(waiting >> lane & 1 && warp[lane].mask == mask) << lane;
        waiting &= ~arrived;
        if (!(mask & ~arrived & ~absent))
            released |= arrived;
    }
    for (int lane = 0; lane < WARP; lane++) {
        offers[first + lane] = released >> lane & 1 ? warp[lane].offer : Offer{};
        if (released >> lane & 1)
            warp[lane].state = RUNNABLE;
    }
    return released;
}

void run_warp(int first, bool backwards) {
    const int lanes = blockDim.x - first < WARP ? blockDim.x - first : WARP;
    do {
        for (int step = 0; step < lanes && !*fault; step++) {
            const int thread = first + (backwards ? lanes - 1 - step : step);
            if (fibers[thread].state == RUNNABLE)
                resume(thread);
        }
    } while (!*fault && complete_exchanges(first, lanes));
}

void run_block(bool backwards) {
    const int threads = blockDim.x, warps = (threads + WARP - 1) / WARP;
    for (int thread = 0; thread < threads; thread++) {
        Fiber &fiber = fibers[thread];
        fiber.state = RUNNABLE;
        fiber.groups_committed = fiber.copies_begun = fiber.copies_done = 0;
    }
    for (bool alive = true; alive && !*fault; backwards = !backwards) {
        votes = 0;
        for (int step = 0; step < warps; step++)
            run_warp(WARP * (backwards ? warps - 1 - step : step), backwards);
        counted_votes = votes;
        alive = false;
        for (int thread = 0; thread < threads && !*fault; thread++) {
            if (fibers[thread].state == IN_EXCHANGE)
                snprintf(fault, sizeof fault, "thread %d waits for lanes that never come", thread);
            if (fibers[thread].state == AT_BARRIER) {
                fibers[thread].state = RUNNABLE;
                alive = true;
            }
        }
    }
}

struct SourceLocation {
    const char *file;
    uint32_t line;
};

} // namespace

const Offer *simulator_exchange(uint32_t mask, const Offer *mine) {
    if (!(mask >> threadIdx.x % WARP & 1))
        simulator_fault("a lane is missing from its own mask");
    current().mask = mask;
    current().offer = *mine;
    pause(IN_EXCHANGE);
    return offers + threadIdx.x / WARP * WARP;
}

int simulator_barrier(bool vote) {
    votes += vote;
    pause(AT_BARRIER);
    return counted_votes;
}

void simulator_copy_async(void *shared, const void *global, bool wanted) {
    Fiber &fiber = current();
    if (((uintptr_t)shared | (uintptr_t)global) % 16)
        simulator_fault("misaligned asynchronous copy");
    if (fiber.copies_begun - fiber.copies_done == MOST_COPIES)
        simulator_fault("too many asynchronous copies in flight");
    memset(shared, POISON, 16);
    fiber.copies[fiber.copies_begun++ % MOST_COPIES] = {shared, wanted ? global : nullptr,
                                                        fiber.groups_committed};
}

void simulator_commit_copies() { current().groups_committed++; }

void simulator_wait_for_copies(int pending) {
    for (Fiber &fiber = current(); fiber.copies_done < fiber.copies_begun; fiber.copies_done++) {
        const Copy &copy = fiber.copies[fiber.copies_done % MOST_COPIES];
        if (copy.group >= fiber.groups_committed - pending)
            break;
        copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
    }
}

void simulator_wait_for_launches() {
    any_waited = true;
    if (ends_at_wait) {
        current().started = false;
        pause(EXITED);
    }
}

void simulator_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    _longjmp(scheduler, 1);
}

// Kernels are compiled with -fsanitize=alignment,bounds, whose checks call these.
EXPORT void __ubsan_handle_type_mismatch_v1(const SourceLocation *at) {
    simulator_fault("misaligned access at %s:%u", at->file, at->line);
}
EXPORT void __ubsan_handle_out_of_bounds(const SourceLocation *at) {
    simulator_fault("index out of bounds at %s:%u", at->file, at->line);
}

// `sizes` holds three of the grid, the threads, dynamic shared bytes, and the device's limit on
// shared bytes. Returns what went wrong, or an empty string.
EXPORT const char *simulate(const Entry *entry, void *kernel, const void *operands,
                            const unsigned *sizes) {
    launch = {entry, kernel, operands};
    gridDim = {sizes[0], sizes[1], sizes[2]};
    blockDim = {sizes[3], 1, 1};
    simulator_dynamic_shared = dynamic_shared;
    const unsigned dynamic_bytes = sizes[4], static_bytes = entry->shared_end - entry->shared_start;
    if (static_bytes + dynamic_bytes > sizes[5])
        return "too much shared memory";

    *fault = 0;
    const int64_t blocks = int64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (int64_t block = 0; block < blocks && !*fault; block++) {
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                    unsigned(block / gridDim.x / gridDim.y)};
        memset(entry->shared_start, POISON, static_bytes);
        memset(dynamic_shared, POISON, dynamic_bytes + GUARD_BYTES);
        run_block(block % 2);
        const uint8_t *guard = dynamic_shared + dynamic_bytes;
        if (!*fault && (*guard != POISON || memcmp(guard, guard + 1, GUARD_BYTES - 1)))
            snprintf(fault, sizeof fault, "a write past the end of dynamic shared memory");
    }
    if (*fault) // Fibers that were left inside the kernel must start afresh.
        for (Fiber &fiber : fibers)
            fiber.started = false;
    return fault;
}

// Runs only what a launch may do while the one before it still runs: each thread ends at its wait.
// The operands that it must not touch so early point to memory that cannot be read.
EXPORT const char *simulate_start(const Entry *entry, void *kernel, const void *operands,
                                  const unsigned *sizes) {
    struct sigaction trap = {}, before[2];
    trap.sa_handler = [](int) {
        simulator_fault("an access before the wait for earlier launches");
    };
    trap.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &trap, before), sigaction(SIGBUS, &trap, before + 1);
    ends_at_wait = true, any_waited = false;
    const char *result = simulate(entry, kernel, operands, sizes);
    ends_at_wait = false;
    sigaction(SIGSEGV, before, nullptr), sigaction(SIGBUS, before + 1, nullptr);
    return *result || any_waited ? result : "no thread waits for earlier launches";
}
