/* AVX-VNNI's one instruction in AVX2, so that the rest of that build can be tested on any CPU with AVX2. */
#ifdef AVX_VNNI
#include <immintrin.h>

static inline __m256i emulated_vpdpbusd(__m256i sum, __m256i u, __m256i s) {
    const __m256i even = _mm256_madd_epi16(_mm256_and_si256(u, _mm256_set1_epi16(255)),
                                           _mm256_srai_epi16(_mm256_slli_epi16(s, 8), 8));
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(u, 8), _mm256_srai_epi16(s, 8));
    return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}

#define EMULATED_VPDPBUSD(sum, u, s) (ints) emulated_vpdpbusd((__m256i)(sum), (__m256i)(u), (__m256i)(s))
#endif
