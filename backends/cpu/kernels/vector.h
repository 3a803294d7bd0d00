/* Vectors of LANES values. Every file is compiled for each instruction set. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512VNNI__)
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#else
#define LANES 4
#endif
#if LANES > 4
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* What Python calls. It takes a struct of 8-byte fields, one for each argument of `Library.call`, and
 * returns 1 if memory ran out. */
#define EXPORTED __attribute__((visibility("default"))) int

#define INLINE static inline __attribute__((always_inline))
#define RARELY static __attribute__((noinline, unused))
#ifdef __SANITIZE_ADDRESS__
#define for_unrolled for /* unrolling would only slow the build */
#else
#define for_unrolled _Pragma("GCC unroll 16") for
#endif
#define VECTOR(type) type __attribute__((vector_size(sizeof(type) * LANES), aligned(1), may_alias))

typedef VECTOR(float) floats;
typedef VECTOR(int32_t) ints;
typedef VECTOR(uint32_t) uints;
typedef VECTOR(uint16_t) halves;
typedef VECTOR(int8_t) bytes;
typedef int64_t i64; /* of every integer that Python passes */

enum { FP32, BF16, FP16, INT8 };

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 pieces(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE i64 padded(i64 count, i64 size) { return pieces(count, size) * size; }
INLINE i64 size_of(int type) { return type == FP32 ? 4 : type == INT8 ? 1 : 2; }
INLINE void *at(const void *base, i64 i, int type) { return (char *)base + i * size_of(type); }
/* The address need not be valid. */
INLINE void prefetch(const void *base, i64 bytes) {
    __builtin_prefetch((const void *)((uintptr_t)base + bytes));
}
INLINE void *allocate(i64 size) { return aligned_alloc(64, padded(size + 1, 64)); }

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE ints truncated(floats x) { return __builtin_convertvector(x, ints); }
INLINE floats choose(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

/* a * b + c. `larger` and `smaller` give b where either is NaN. */
#if LANES == 16
INLINE floats madd(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE ints from_halves(halves x) { return (ints)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE ints from_bytes(bytes x) { return (ints)_mm512_cvtepi8_epi32((__m128i)x); }
#elif LANES == 8
INLINE floats madd(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE ints from_halves(halves x) { return (ints)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE ints from_bytes(bytes x) { return (ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)x)); }
#else
#ifdef __aarch64__
INLINE floats madd(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
#else
INLINE floats madd(floats a, floats b, floats c) { return a * b + c; }
#endif
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE ints from_halves(halves x) { return __builtin_convertvector(x, ints); }
INLINE ints from_bytes(bytes x) { return __builtin_convertvector(x, ints); }
#endif

/* The lowest byte of each lane. */
INLINE bytes to_bytes(ints x) {
#if LANES == 8
    const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    const __m128i both =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
    return (bytes)_mm_cvtsi128_si64(both);
#else
    return __builtin_convertvector(x, bytes);
#endif
}

/* Of values that fit. */
INLINE halves to_halves(uints x) {
#if LANES == 8
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                    _mm256_extracti128_si256((__m256i)x, 1));
#else
    return __builtin_convertvector(x, halves);
#endif
}

INLINE floats from_fp16(halves x) {
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)x);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)x);
#else
    const ints bits = from_halves(x), size = (bits & 0x7fff) << 13, special = size >= 0x7c00 << 13;
    return (floats)((uints)((ints)((floats)size * 0x1p112f) | (special & 0x7f800000)) |
                    (uints)bits >> 15 << 31);
#endif
}

/* sum + a * b. As assembly, because GCC would copy a loop's sums between registers, which is not free. */
INLINE floats accumulate(floats sum, floats a, floats b) {
#if LANES > 4
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return madd(a, b, sum);
#endif
}

INLINE float sum_of(floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#elif LANES == 8
    const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
#else
    return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

INLINE float largest_of(floats x) {
    float top = x[0];
    for (int n = 1; n < LANES; n++) top = x[n] > top ? x[n] : top;
    return top;
}

INLINE ints larger_ints(ints a, ints b) {
#if LANES == 16
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (ints)choose(a > b, (floats)a, (floats)b);
#endif
}

INLINE int32_t largest_int(ints x) {
#if LANES == 16
    return _mm512_reduce_max_epi32((__m512i)x);
#elif LANES == 8
    __m128i top = _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(top, _mm_shuffle_epi32(top, 0xb1)));
#else
    const int32_t one = x[0] > x[1] ? x[0] : x[1], other = x[2] > x[3] ? x[2] : x[3];
    return one > other ? one : other;
#endif
}

/* Magnitudes order as their bits do, with NaN above all. `greatest_of` gives the largest that `top` has met.
 */
INLINE ints greater(ints top, floats x) { return larger_ints(top, (ints)magnitude(x)); }
INLINE float greatest_of(ints top) { return ((floats)(largest_int(top) - (ints){0}))[0]; }

/* Ties to even, for |x| < 2^22. */
INLINE floats nearest(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE floats widen(const void *from, int type) {
    if (type == BF16) return (floats)((uints)from_halves(*(const halves *)from) << 16);
    return type == INT8 ? to_floats(from_bytes(*(const bytes *)from)) : *(const floats *)from;
}

INLINE void narrow(void *to, int type, floats x) {
    if (type == BF16) {
        const uints bits = (uints)choose(x == x, x, splat(__builtin_nanf("")));
        *(halves *)to = to_halves((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    } else if (type == INT8) { /* of whole numbers; a NaN gives 0, and its scale carries it on */
        *(bytes *)to = to_bytes(truncated((floats)((ints)x & (x == x))));
    } else {
        *(floats *)to = x;
    }
}

/* These two are kept out of line, which makes the loops smaller and halves the time of a build. */
RARELY floats get_few(const void *base, i64 i, i64 count, int type) {
    char held[4 * LANES] = {0};
    if (count > 0) memcpy(held, at(base, i, type), count * size_of(type));
    return widen(held, type);
}

RARELY void put_few(void *base, i64 i, i64 count, int type, floats x) {
    char held[4 * LANES];
    narrow(held, type, x);
    if (count > 0) memcpy(at(base, i, type), held, count * size_of(type));
}

/* The values from index i on, but no more than `count` of them. Lanes past those are zero. */
INLINE floats get(const void *base, i64 i, i64 count, int type) {
    return __builtin_expect(count >= LANES, 1) ? widen(at(base, i, type), type)
                                               : get_few(base, i, count, type);
}

INLINE void put(void *base, i64 i, i64 count, int type, floats x) {
    if (__builtin_expect(count >= LANES, 1)) narrow(at(base, i, type), type, x);
    else put_few(base, i, count, type, x);
}

/* x in its first `count` lanes, and `fill` in the rest. */
INLINE floats first_lanes(floats x, i64 count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return x;
    return choose(lane_numbers() < (int32_t)count, x, splat(fill));
}

/* e^x, for x up to about 0. Below -60 it is zero, so that no product of it is subnormal,
 * which would be a hundred times slower. */
INLINE floats exponential(floats x) {
    const floats held = larger(splat(-61), x);
    const floats shifted = madd(held, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    /* ln 2 in two parts, of which the first is short enough to multiply exactly. */
    const floats rest = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), held));
    const float inverse_factorials[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    floats series = splat(1.f / 5040);
    for_unrolled (int term = 0; term < 7; term++)
        series = madd(series, rest, splat(inverse_factorials[term]));
    return choose(x < -60, splat(0), series * (floats)(((uints)shifted + 127) << 23));
}

INLINE floats sigmoid(floats x) {
    const floats small = exponential(-magnitude(x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}
