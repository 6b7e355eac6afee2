// Stands in for the CUDA backend's kernel.h, which says what each of these does.
#pragma once

#include "builtins.h"

#define KERNEL EXPORT
#define INLINE static inline
#define METHOD inline
#define UNROLL
#define NO_UNROLL
#define INFINITY __builtin_inff()

// Follows the kernel's source, where `Operands` is known.
#define SIMULATOR_ENTRY                                                                            \
    extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];                   \
    static void call_kernel(void *kernel, const void *operands) {                                  \
        ((void (*)(Operands))kernel)(*(const Operands *)operands);                                 \
    }                                                                                              \
    EXPORT const Entry simulator_entry = {call_kernel, __bss_start, _end};

template <typename T> INLINE T *dynamic_shared() { return (T *)simulator_dynamic_shared; }

struct half {
    uint16_t bits;
};
typedef uint32_t half2;

INLINE float to_float(half value) { return bits_as<_Float16>(value); }
INLINE float half_at(half2 pair, int index) { return bits_as<_Float16>(pair >> 16 * index); }
INLINE half2 to_half2(float first, float second) {
    return bits_as<half2>(_Float16(first)) | bits_as<half2>(_Float16(second)) << 16;
}
INLINE half2 half2_fma(half2 a, half2 b, half2 c) {
    return to_half2(fmaf(half_at(a, 0), half_at(b, 0), half_at(c, 0)),
                    fmaf(half_at(a, 1), half_at(b, 1), half_at(c, 1)));
}
INLINE half2 half2_spread(half2 pair, int index) { return (pair >> 16 * index & 0xffff) * 0x10001; }
INLINE half2 half2_sub(half2 a, half2 b) { return half2_fma(b, to_half2(-1, -1), a); }
INLINE half2 half2_mul(half2 a, half2 b) { return half2_fma(a, b, 0); }

INLINE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
    return word & mask | bits;
}
INLINE int dot_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += uint8_t(unsigned_bytes >> shift) * int8_t(signed_bytes >> shift);
    return sum;
}
INLINE float fast_exp2(float x) { return exp2f(x); }
INLINE float fast_reciprocal(float x) { return 1 / x; }
INLINE float fast_sqrt(float x) { return sqrtf(x); }

template <typename T> INLINE T load_streaming(const T *address) { return *address; }
INLINE void prefetch_to_l2(const void *address, uint32_t bytes) {
    if ((uintptr_t(address) | bytes) % 16)
        simulator_fault("misaligned prefetch");
}
INLINE void add_to_pair(float2 *address, float2 terms) {
    *address = {address->x + terms.x, address->y + terms.y};
}
INLINE void copy_async(void *shared, const void *global, bool wanted = true) {
    simulator_copy_async(shared, global, wanted);
}
INLINE void commit_copies() { simulator_commit_copies(); }
template <int PENDING> INLINE void wait_for_copies() { simulator_wait_for_copies(PENDING); }

INLINE void load_matrices(half2 (&m)[4], const void *row) {
    const Offer *rows = exchange(~0u, uint4(*(const uint4 *)row));
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        m[i] = rows[8 * i + group].words[pair];
}

INLINE void load_matrices_transposed(half2 (&m)[4], const void *row) {
    const Offer *rows = exchange(~0u, uint4(*(const uint4 *)row));
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        const Offer *first = rows + 8 * i + 2 * pair;
        m[i] = ((const uint16_t *)first)[group] | ((const uint16_t *)(first + 1))[group] << 16;
    }
}

// Lane 4 * g + p holds a's rows g and g + 8 and b's column g, both at depths 2p, 2p + 1, 2p + 8 and
// 2p + 9; of c it holds rows g and g + 8 at columns 2p and 2p + 1.
__attribute__((no_sanitize("alignment", "bounds"), noinline)) static void
mma(float (&c)[4], const half2 (&a)[4], half2 b0, half2 b1) {
    const Offer *lanes = exchange(~0u, Offer{a[0], a[1], a[2], a[3], b0, b1});
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    for (int p = 0; p < 4; p++)
        for (int i = 0; i < 4; i++) {
            const _Float16 *row = (const _Float16 *)(lanes[4 * group + p].words + i / 2);
            const _Float16 *column =
                (const _Float16 *)(lanes[4 * (2 * pair + i % 2) + p].words + 4);
            c[i] += float(row[0]) * column[0] + float(row[1]) * column[1] +
                    float(row[4]) * column[2] + float(row[5]) * column[3];
        }
}

// A warpgroup's product is complete at once here, so a missing wait for it goes unnoticed.
template <int OCTETS>
INLINE void warpgroup_mma(float (&c)[OCTETS][4], const half2 (&a)[4], const void *rows,
                          int offset) {
    const int start = (const uint8_t *)rows - simulator_dynamic_shared + offset;
    if (start % 1024 >= 128 || start % 32)
        simulator_fault("misaligned operand of a warpgroup's product");
    const auto word_at = [](int byte) {
        return dynamic_shared<half2>()[(byte ^ byte / 8 & 0x70) / 4];
    };
    for (int i = 0; i < OCTETS; i++) {
        const int byte = start + (8 * i + threadIdx.x % 32 / 4) * 128 + threadIdx.x % 4 * 4;
        mma(c[i], a, word_at(byte), word_at(byte + 16));
    }
}
INLINE void begin_products() {}
INLINE void commit_products() {}
INLINE void wait_for_products() {}
template <typename T> INLINE void pin(T &) {}
INLINE void publish_to_products() {}
INLINE void sync_block_if(bool here) { here ? __syncthreads() : void(); }

INLINE void let_next_launch_start() {}
INLINE void wait_for_earlier_launches() { simulator_wait_for_launches(); }

#include "../../src/fucina/device/cuda/warp.h"
