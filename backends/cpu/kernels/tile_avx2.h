/* The inner loop of product.c for AVX2, whose vpmaddubsw saturates at 16 bits; see tile.h.
 *
 * With 4-bit weights nothing comes near that, and a whole short run is summed in 16 bits.
 *
 * With whole bytes the sides change places: the panel is biased and the left side signed. Two products can
 * then saturate only if their left codes add up to more than 128 in size. That is rare, because a row of
 * activations or gradients is scaled by its largest value. A line where it happens is split in two halves,
 * and the second goes into a list that is multiplied afterwards. The sums are exact for any codes. */
#pragma once
#include "product.h"

_Static_assert(STRIP == 4, "a strip's line is half a vector");

/* The first of a group's has the number of the others, and for each row what undoes the panel's bias. */
struct split_line {
    uint32_t line, words[STRIP];
};

INLINE struct split_line *splits_of(const struct left *left, i64 row, i64 g, i64 line) {
    return left->splits + row / STRIP * (left->lines + left->groups) + line + g;
}

static void split_group(uint32_t *strip, i64 lines, struct split_line *splits) {
    const __m128i ones = _mm_set1_epi8(1), bias = _mm_set1_epi8(-128);
    __m128i sums = _mm_setzero_si128(), *words = (__m128i *)strip;
    uint32_t count = 0;
    for (i64 line = 0; line < lines; line++) {
        const __m128i biased = _mm_loadu_si128(words + line);
        __m128i codes = biased ^ bias;
        const __m128i pairs = _mm_maddubs_epi16(ones, codes);
        sums = _mm_add_epi32(sums, _mm_madd_epi16(pairs, _mm_set1_epi16(-128)));
        if (_mm_movemask_epi8(_mm_cmpgt_epi16(_mm_abs_epi16(pairs), _mm_set1_epi16(128)))) {
            const __m128i half = _mm_avg_epu8(biased, bias) ^ bias; /* both halves lie within 64 of 0 */
            splits[++count].line = line;
            _mm_storeu_si128((__m128i *)splits[count].words, half);
            codes = _mm_sub_epi8(codes, half);
        }
        _mm_storeu_si128(words + line, codes);
    }
    splits->line = count;
    _mm_storeu_si128((__m128i *)splits->words, sums);
}

struct splitting {
    const struct left *left;
    i64 group_lines;
};

static int split_strips(const void *job, i64 first, i64 end) {
    const struct left *left = ((const struct splitting *)job)->left;
    const i64 size = ((const struct splitting *)job)->group_lines;
    for (i64 row = first * STRIP; row < end * STRIP; row += STRIP)
        for (i64 g = 0, line = 0; line < left->lines; g++, line += size)
            split_group(strip_of(left, row) + line * STRIP, least(size, left->lines - line),
                        splits_of(left, row, g, line));
    return 0;
}

INLINE int arrange_left(struct left *left, i64 group_lines, int small) {
    if (small) return 0;
    const i64 strips = pieces(left->rows, STRIP);
    const struct splitting job = {left, group_lines};
    left->splits = allocate(strips * (left->lines + left->groups) * sizeof *left->splits);
    return !left->splits || in_parallel_by_size(split_strips, &job, strips, STRIP * left->lines);
}

INLINE void arrange_panel(uint32_t *words, i64 lines, int small) {
    for (i64 i = 0; !small && i < 2 * lines; i++) ((uints *)words)[i] ^= BIASED;
}

INLINE void add_short_run(ints sums[STRIP][2], const uint32_t *strip, const uint32_t *panel) {
    ints runs[STRIP][2];
    for_unrolled (int line = 0; line < SHORT_RUN; line++)
        for_unrolled (int r = 0; r < STRIP; r++)
            for_unrolled (int v = 0; v < 2; v++) {
                const ints u = four_bytes(strip + line * STRIP + r), s = ((const ints *)panel)[2 * line + v];
                runs[r][v] =
                    line ? short_dot(runs[r][v], u, s) : (ints)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
            }
    for_unrolled (int r = 0; r < STRIP; r++)
        for_unrolled (int v = 0; v < 2; v++) sums[r][v] += widened(runs[r][v]);
}

INLINE void add_signed_line(ints sums[STRIP][2], const uint32_t *strip, const uint32_t *panel) {
    for_unrolled (int r = 0; r < STRIP; r++)
        for_unrolled (int v = 0; v < 2; v++)
            sums[r][v] = dot(sums[r][v], ((const ints *)panel)[v], four_bytes(strip + r), 1);
}

INLINE void sum_group(ints sums[STRIP][2], const struct task *t, i64 row, i64 g, i64 line, i64 lines,
                      int small) {
    const uint32_t *strip = strip_of(t->left, row) + line * STRIP, *panel = t->panel.words + line * PANEL;
    if (small) {
        for (; lines >= SHORT_RUN; lines -= SHORT_RUN, strip += SHORT_RUN * STRIP, panel += SHORT_RUN * PANEL)
            add_short_run(sums, strip, panel);
        for (; lines; lines--, strip += STRIP, panel += PANEL) add_line(sums, strip, panel, 1);
        undo_zeros(sums, t, row, g, 1); /* last, so that no sums hold registers during a run */
        return;
    }
    const struct split_line *splits = splits_of(t->left, row, g, line);
    for_unrolled (int r = 0; r < STRIP; r++)
        for_unrolled (int v = 0; v < 2; v++)
            sums[r][v] = ((const ints *)t->minus_sums)[2 * g + v] * (t->left->zero[row + r] - BIAS) +
                         four_bytes(splits->words + r);
    for (i64 i = 0; i < lines; i++) add_signed_line(sums, strip + i * STRIP, panel + i * PANEL);
    for (i64 i = 1; i <= splits->line; i++)
        add_signed_line(sums, splits[i].words, panel + splits[i].line * PANEL);
}
