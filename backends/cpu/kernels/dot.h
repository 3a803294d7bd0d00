/* Exact sums of products of bytes, four to each 32-bit lane. */
#pragma once
#include "vector.h"

/* x86 multiplies unsigned bytes by signed ones, and Arm signed by signed. So the codes on one side of a
 * product come with BIAS added, which flipping the bits of BIASED does to four of them. */
#ifdef __ARM_FEATURE_DOTPROD
#define BIAS 0
#else
#define BIAS 128
#endif
#define BIASED (BIAS * 0x01010101u)

/* Plain AVX2 has only vpmaddubsw, which adds two products in 16 bits and saturates. */
#if LANES == 8 && !defined(AVX_VNNI)
#define SATURATING_DOT
#endif

INLINE ints four_bytes(const void *from) {
    int32_t word;
    memcpy(&word, from, 4);
    return word - (ints){0};
}

/* sum + the biased bytes of u times the signed bytes of s. `small`: one side has no more than 5 bits. */
INLINE ints dot(ints sum, ints u, ints s, int small) {
    (void)small;
#if LANES == 16
    /* As assembly, because GCC copies the sum to another register around each use of the intrinsic. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
    return sum;
#elif defined(SATURATING_DOT)
    if (!small) { /* whole bytes could saturate, so they go in halves */
        const __m256i high = _mm256_maddubs_epi16((__m256i)(u >> 4 & 0x0f0f0f0f), (__m256i)s);
        sum += (ints)_mm256_madd_epi16(high, _mm256_set1_epi16(16));
        u &= 0x0f0f0f0f;
    }
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)u, (__m256i)s);
    /* As assembly, because GCC would reorder an unrolled loop's additions, and run out of registers. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    return sum;
#elif LANES == 8
#ifdef EMULATED_VPDPBUSD /* for tests on a CPU without it */
    return EMULATED_VPDPBUSD(sum, u, s);
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s));
    return sum;
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
    return (ints)vdotq_s32((int32x4_t)sum, (int8x16_t)u, (int8x16_t)s);
#else
    /* A product fits in 16 bits, where every vector unit multiplies. */
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t ushorts __attribute__((vector_size(4 * LANES)));
    const shorts even = (shorts)((ushorts)u & 255) * ((shorts)((ushorts)s << 8) >> 8);
    const shorts odd = (shorts)((ushorts)u >> 8) * ((shorts)s >> 8);
    const ints first = (ints)(small ? even + odd : even), second = small ? (ints){0} : (ints)odd;
    return sum + ((ints)((uints)first << 16) >> 16) + (first >> 16) + ((ints)((uints)second << 16) >> 16) +
           (second >> 16);
#endif
}

/* `dot` for a run of up to SHORT_RUN steps in which one side has 4 bits. It starts from 0, and `widened`
 * gives its sum. AVX2 keeps it in halves of 16 bits, which hold 16 products of at most 255 * 8. */
#define SHORT_RUN 8
#ifdef SATURATING_DOT
INLINE ints short_dot(ints run, ints u, ints s) {
    __asm__("vpaddw %1, %0, %0" : "+x"(run) : "x"(_mm256_maddubs_epi16((__m256i)u, (__m256i)s)));
    return run;
}
INLINE ints widened(ints run) { return (ints)_mm256_madd_epi16((__m256i)run, _mm256_set1_epi16(1)); }
#else
INLINE ints short_dot(ints run, ints u, ints s) { return dot(run, u, s, 1); }
INLINE ints widened(ints run) { return run; }
#endif

/* a * b. `small`: a fits in 16 bits, and b, which is biased, in 8. */
INLINE ints times(ints a, ints b, int small) {
    (void)small;
#if LANES == 16
    if (small) return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    if (small) return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
    return a * b;
}
