// What the scheduler offers to simulated kernels.
#pragma once

#include <stdint.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct uint3 {
    unsigned x, y, z;
};

// What one lane hands to the others in a warp-wide operation.
struct Offer {
    uint32_t words[6];
};

// What the scheduler needs of a compiled kernel. Its only zero-initialised variables are those
// declared __shared__, so its .bss section is its static shared memory.
struct Entry {
    void (*call)(void *kernel, const void *operands);
    char *shared_start, *shared_end;
};

EXPORT uint3 threadIdx, blockIdx, blockDim, gridDim;
EXPORT uint8_t *simulator_dynamic_shared;

// Waits for the lanes in `mask`, and returns all their offers. Lanes that have exited offer zeros.
EXPORT const Offer *simulator_exchange(uint32_t mask, const Offer *mine);
// Waits for the block, and returns how many threads voted yes.
EXPORT int simulator_barrier(bool vote);
EXPORT void simulator_copy_async(void *shared, const void *global, bool wanted);
EXPORT void simulator_commit_copies();
EXPORT void simulator_wait_for_copies(int pending);
EXPORT void simulator_wait_for_launches();
EXPORT void simulator_fault(const char *format, ...);
