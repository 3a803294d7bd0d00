/* The inner loop of product.c for Arm's i8mm; see tile.h.
 *
 * smmla multiplies 8 codes of each of two rows by 8 of each of two columns. So lines are interleaved in
 * pairs, which groups never split. An odd last line stays as it is. */
#pragma once
#include "product.h"

_Static_assert(STRIP == LANES, "a strip's line is one vector");

/* Of lines that are `count` vectors wide. */
INLINE void interleave(uint32_t *words, i64 lines, int count) {
    for (ints *pair = (ints *)words; lines > 1; lines -= 2, pair += 2 * count)
        for (int v = 0; v < count; v++) {
            const int32x4x2_t zipped = vzipq_s32((int32x4_t)pair[v], (int32x4_t)pair[count + v]);
            pair[v] = (ints)zipped.val[0], pair[count + v] = (ints)zipped.val[1];
        }
}

static int interleave_strips(const void *job, i64 first, i64 end) {
    const struct left *left = job;
    for (; first < end; first++) interleave(strip_of(left, first * STRIP), left->lines, 1);
    return 0;
}

INLINE int arrange_left(struct left *left, i64 group_lines, int small) {
    (void)group_lines, (void)small;
    return in_parallel_by_size(interleave_strips, left, pieces(left->rows, STRIP), STRIP * left->lines);
}

INLINE void arrange_panel(uint32_t *words, i64 lines, int small) { (void)small, interleave(words, lines, 2); }

INLINE void sum_group(ints sums[STRIP][2], const struct task *t, i64 row, i64 g, i64 line, i64 lines,
                      int small) {
    const uint32_t *strip = strip_of(t->left, row) + line * STRIP, *panel = t->panel.words + line * PANEL;
    int32x4_t squares[2][4]; /* by pair of rows, and by pair of columns in the order 0, 2, 1, 3 */
    for_unrolled (int i = 0; i < 8; i++) squares[i / 4][i % 4] = vdupq_n_s32(0);
    for (; lines > 1; lines -= 2, strip += 2 * STRIP, panel += 2 * PANEL)
        for_unrolled (int r = 0; r < 2; r++)
            for_unrolled (int c = 0; c < 4; c++)
                squares[r][c] = vmmlaq_s32(squares[r][c], (int8x16_t)((const ints *)strip)[r],
                                           (int8x16_t)((const ints *)panel)[c]);
    undo_zeros(sums, t, row, g, small);
    for_unrolled (int r = 0; r < 2; r++)
        for_unrolled (int v = 0; v < 2; v++) {
            const int64x2_t one = (int64x2_t)squares[r][v], other = (int64x2_t)squares[r][2 + v];
            sums[2 * r][v] += (ints)vzip1q_s64(one, other),
                sums[2 * r + 1][v] += (ints)vzip2q_s64(one, other);
        }
    if (lines) add_line(sums, strip, panel, small);
}
