// What every CUDA kernel is written against. A kernel is
//
//     KERNEL void __launch_bounds__(THREADS) name(const Operands op)
//
// It includes no header of the toolkit: NVRTC has vector types, mathematics, shuffles and atomics
// built in. All inline PTX is in this file, so that the tests' simulator can stand in for it.
#pragma once

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define KERNEL extern "C" __global__
#define INLINE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)

// The `shared_bytes` of the launch's grid.
template <typename T> INLINE T *dynamic_shared() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared_bytes[];
    return reinterpret_cast<T *>(dynamic_shared_bytes);
}

// Float16. A `half2` is a word with two of them, the first in its low bits.

struct half {
    uint16_t bits;
};
typedef uint32_t half2;

INLINE float to_float(half value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}

INLINE half2 to_half2(float first, float second) {
    half2 result;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
    return result;
}

// Returns the first or the second half of a pair, twice. As an operand, that is free.
INLINE half2 half2_spread(half2 pair, int index) {
    half2 both[2];
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
        : "=r"(both[0]), "=r"(both[1])
        : "r"(pair));
    return both[index];
}

INLINE half2 half2_sub(half2 a, half2 b) {
    half2 result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE half2 half2_mul(half2 a, half2 b) {
    half2 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE half2 half2_fma(half2 a, half2 b, half2 c) {
    half2 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Returns `(word & mask) | bits` in one instruction, which the compiler makes two of.
INLINE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

// Adds the products of four unsigned and four signed bytes to `sum`.
INLINE int dot_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Reads data that no launch changes and that is read once, so it does not displace L1's lines.
// The load is issued where it is written, however much later its value is used.
INLINE uint4 load_streaming(const uint4 *address) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

INLINE uint2 load_streaming(const uint2 *address) {
    uint2 v;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(address));
    return v;
}

INLINE uint32_t load_streaming(const uint32_t *address) {
    uint32_t v;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(address));
    return v;
}

INLINE uint16_t load_streaming(const uint16_t *address) {
    uint16_t v;
    asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];" : "=h"(v) : "l"(address));
    return v;
}

// A hint that only Hopper's copy engine takes. Address and size are multiples of 16.
INLINE void prefetch_to_l2(const void *address, uint32_t bytes) {
#ifdef HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Adds to two neighbours in global memory, without waiting for their old values.
INLINE void add_to_pair(float2 *address, float2 terms) {
#ifdef HOPPER
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(terms.x), "f"(terms.y)
                 : "memory");
#else
    atomicAdd(&address->x, terms.x);
    atomicAdd(&address->y, terms.y);
#endif
}

// Asynchronous copies of 16 bytes to shared memory. One that is not `wanted` writes zeros.

INLINE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

INLINE void copy_async(void *shared, const void *global, bool wanted = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(wanted ? 16 : 0)
                 : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the newest PENDING groups that this thread committed have arrived.
template <int PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Tensor cores. Fragments are laid out as PTX's `mma` and `ldmatrix` define them.

// Loads four 8x8 matrices of halves. Lane `8 * m + r` names the 16 bytes of row r of matrix m.
INLINE void load_matrices(half2 (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void load_matrices_transposed(half2 (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// c[16x8] += a[16x16] * b[16x8]
INLINE void mma(float (&c)[4], const half2 (&a)[4], half2 b0, half2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Warpgroups, which compute capability 9.0 alone has: four warps multiply together, and do not wait
// for the result. Products go between `begin_products` and `commit_products`. Their registers,
// those of `a` too, must stay as they are until `wait_for_products`; no compiler sees to that.

// c[16xN] += a[16x16] * b[16xN] for each warp, with the fragments of N / 8 `mma`; N is 64 or 128.
// Column n of b is in a row of 128 bytes in shared memory, whose 16 bytes number i are at place
// i ^ n % 8. The rows start at a multiple of 1,024 bytes, and `offset` from `rows` is that start
// plus 32 bytes for each 16 halves to skip.
template <int OCTETS>
INLINE void warpgroup_mma(float (&c)[OCTETS][4], const half2 (&a)[4], const void *rows,
                          int offset) {
    constexpr uint64_t SWIZZLE = 1ull << 62, OCTET_STRIDE = 1024ull / 16 << 32;
    const uint64_t b = SWIZZLE | OCTET_STRIDE | (shared_address(rows) / 16 + offset / 16);
#define FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 1), FOUR(i + 2), FOUR(i + 3)
    if constexpr (OCTETS == 8)
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
            "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
            "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
            : SIXTEEN(0), SIXTEEN(4)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    else
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
            "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
            "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
            "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
            "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
            : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#undef SIXTEEN
#undef FOUR
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving a register's uses across the fences and waits above.
INLINE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(half2 &value) { asm volatile("" : "+r"(value)::"memory"); }

// Lets products see what this thread has put in shared memory. A barrier must follow.
INLINE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A block's barrier that warps may reach at different places in the code.
INLINE void sync_block_if(bool here) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p barrier.sync 0; }" ::"r"(int(here))
                 : "memory");
}

// With Hopper's features on, a kernel that has the constant STARTS_EARLY may start once every block
// of the launch before it has called `let_next_launch_start`. Until `wait_for_earlier_launches`,
// which each of its threads must call, it may only read what no launch writes.

INLINE void let_next_launch_start() {
#ifdef HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_launches() {
#ifdef HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#include "warp.h"
