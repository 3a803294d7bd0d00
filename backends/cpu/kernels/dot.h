/* Exact sums of products of bytes, four to each 32-bit lane. */
#pragma once
#include "vector.h"

INLINE ints four_bytes(const void *from) {
    int32_t word;
    memcpy(&word, from, 4);
    return word - (ints){0};
}

/* sum + the unsigned bytes of u times the signed bytes of s. `small`: one side has no more than 5 bits. */
INLINE ints dot(ints sum, ints u, ints s, int small) {
    (void)small;
#if LANES == 16
    /* As assembly, because GCC copies the sum to another register around each use of the intrinsic. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
    return sum;
#elif LANES == 8
    /* maddubs saturates at 16 bits, which whole bytes could reach, so they go in halves. */
    if (!small) {
        const __m256i high = _mm256_maddubs_epi16((__m256i)(u >> 4 & 0x0f0f0f0f), (__m256i)s);
        sum += (ints)_mm256_madd_epi16(high, _mm256_set1_epi16(16));
        u &= 0x0f0f0f0f;
    }
    return sum + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)u, (__m256i)s), _mm256_set1_epi16(1));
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

/* a * b. `small`: a fits in 16 bits, and b in 15 and is not negative. */
INLINE ints times(ints a, ints b, int small) {
    (void)small;
#if LANES == 16
    if (small) return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    if (small) return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
    return a * b;
}
