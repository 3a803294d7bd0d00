#include "transpose.h"

#if LANES >= 8
/* 8 rows of 4 words. Loading into either half of a register saves the shuffles that cross halves. */
INLINE void transpose_block(float *to, i64 to_stride, const float *from, i64 from_stride) {
    __m256 rows[4];
    for_unrolled (int r = 0; r < 4; r++)
        rows[r] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + r * from_stride)),
                                       _mm_loadu_ps(from + (r + 4) * from_stride), 1);
    const __m256 low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    const __m256 high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
    _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
    _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
    _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
}
#endif

void transpose_words(void *to, i64 to_stride, const void *from, i64 from_stride, i64 rows, i64 columns) {
    const i64 block_rows = LANES >= 8 ? rows / 8 * 8 : 0, block_columns = columns / 4 * 4;
#if LANES >= 8
    for (i64 r = 0; r < block_rows; r += 8)
        for (i64 c = 0; c < block_columns; c += 4)
            transpose_block(at(to, c * to_stride + r, FP32), to_stride, at(from, r * from_stride + c, FP32),
                            from_stride);
#endif
    for (i64 r = 0; r < rows; r++)
        for (i64 c = r < block_rows ? block_columns : 0; c < columns; c++)
            memcpy(at(to, c * to_stride + r, FP32), at(from, r * from_stride + c, FP32), 4);
}
