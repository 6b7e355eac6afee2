// Multiplies and adds in registers, to time arithmetic. A task adds up PRODUCTS products of ones
// for each of its `rounds`, in enough separate sums to hide an instruction's latency. It uses the
// processor's widest instructions, whether or not any other kernel does.
#include "simd.h"

#if SIMD_NEON
enum { SUMS = 24 }; // Some cores have four pipes, of four cycles each.
#else
enum { SUMS = 12 };
#endif

// What one multiply-add gives each lane.
#if SIMD_I8MM
enum { LANE_PRODUCTS = BYTES ? 8 : 1 };
#else
enum { LANE_PRODUCTS = BYTES ? 4 : 1 };
#endif

#if defined(__AVX512BW__) && !defined(SIMD_PORTABLE)
#include <immintrin.h>
#define WIDTH 16
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif defined(__AVX2__) && defined(__FMA__) && !defined(SIMD_PORTABLE)
#include <immintrin.h>
#define WIDTH 8
#define X86(name) _mm256_##name
typedef __m256i Register;
#else
#define WIDTH LANES
#endif

#if BYTES
typedef int32_t Vector __attribute__((vector_size(4 * WIDTH)));
#define FILLED(one) ((Vector){0} + 0x01010101 * (int)(one))
#else
typedef float Vector __attribute__((vector_size(4 * WIDTH)));
#define FILLED(one) ((Vector){0} + (float)(one))
#endif

INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#ifdef X86
    __asm__ volatile("" : "+x"(b)); // Else one product would serve for all.
#if !BYTES
    return X86(fmadd_ps)(a, b, sum);
#elif WIDTH == 16 && defined(__AVX512VNNI__)
    return (Vector)_mm512_dpbusd_epi32((Register)sum, (Register)a, (Register)b);
#elif WIDTH == 8 && defined(__AVXVNNI__)
    return (Vector)_mm256_dpbusd_avx_epi32((Register)sum, (Register)a, (Register)b);
#else
    const Register pairs = X86(maddubs_epi16)((Register)a, (Register)b);
    return sum + (Vector)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#endif
#elif SIMD_NEON && BYTES
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
#if SIMD_I8MM
    return vmmlaq_s32(sum, x, y);
#elif SIMD_DOTPROD
    return vdotq_s32(sum, x, y);
#else
    __asm__ volatile("" : "+w"(y));
    return vpadalq_s16(sum, vmlal_high_s8(vmull_s8(vget_low_s8(x), vget_low_s8(y)), x, y));
#endif
#elif BYTES
    UNROLL for (int bit = 0; bit < 32; bit += 8) sum +=
        (a >> bit & 255) * ((b >> bit & 255) | sum >> 31);
    return sum;
#else
    return fma_f32(a, b, sum);
#endif
}

KERNEL void multiply_ones(const Operands *op, Worker *worker) {
    const int64_t passes = op->rounds * (PRODUCTS / (SUMS * WIDTH * LANE_PRODUCTS));
    for_each_task(task, worker, op->tasks) {
        const Vector ones = FILLED(op->one);
        Vector sums[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = FILLED(op->one - 1) * (Vector){i + 1};
        for (int64_t pass = 0; pass < passes; pass++) {
            UNROLL for (int i = 0; i < SUMS; i++) sums[i] = multiply_add(ones, ones, sums[i]);
        }
        UNROLL for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
        op->products[task] = 0;
        for (int lane = 0; lane < WIDTH; lane++)
            op->products[task] += (uint32_t)sums[0][lane];
    }
}
