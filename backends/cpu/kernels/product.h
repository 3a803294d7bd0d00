/* The integer matmul behind training's forward pass, its int8 gradients, and prompts.
 *
 * out[r][c] = (sum over groups of scale[c][g] * (exact sum of (left - zero[r]) * right) + shift[r]) *
 * factor[r]
 *
 * Both sides come in lines: 32-bit words, each of four neighbouring codes along the summed dimension. */
#pragma once
#include "dot.h"
#include "threads.h"

#if LANES == 16 || defined(AVX_VNNI)
#define STRIP 6 /* rows at once: as many as the registers hold */
#else
#define STRIP 4
#endif
#define PANEL (2 * LANES)    /* columns at once */
#define MAX_GROUP_LINES 8192 /* so that a group's sum fits in 32 bits */

struct left {
    uint32_t *words; /* (strips, lines, STRIP): the codes plus BIAS */
    int32_t *zero;   /* plus BIAS too */
    float *factor, *shift;
    i64 rows, lines, groups;
    struct split_line *splits; /* for tile_avx2.h */
};

struct panel {
    uint32_t *words; /* (lines, PANEL): signed codes */
    float *scales;   /* (groups, PANEL). It comes filled with ones */
};

struct right {
    /* Write the columns from `column` on, or as many as there are, into the panel. */
    void (*fill)(const void *source, i64 column, struct panel panel);
    const void *source;
    i64 columns, group_lines, bits;
};

/* A panel, and where its products go. */
struct task {
    const struct left *left;
    struct panel panel;
    const int32_t *minus_sums; /* (groups, PANEL): minus the sum of each group's codes */
    i64 column, columns, group_lines;
    void *out;
    int type;
};

/* STRIP divides `row`. */
INLINE uint32_t *strip_of(const struct left *left, i64 row) { return left->words + row * left->lines; }

INLINE uint32_t *row_of(const struct left *left, i64 row) {
    return strip_of(left, row - row % STRIP) + row % STRIP;
}

/* Take from the sums of group g what the rows' zeros add to them. */
INLINE void undo_zeros(ints sums[STRIP][2], const struct task *t, i64 row, i64 g, int small) {
    for_unrolled (int r = 0; r < STRIP; r++)
        for_unrolled (int v = 0; v < 2; v++)
            sums[r][v] +=
                times(((const ints *)t->minus_sums)[2 * g + v], four_bytes(t->left->zero + row + r), small);
}

/* Add a line of a strip times that of a panel to the sums. */
INLINE void add_line(ints sums[STRIP][2], const uint32_t *strip, const uint32_t *panel, int small) {
    const ints one = *(const ints *)panel, other = *(const ints *)(panel + LANES);
    for_unrolled (int r = 0; r < STRIP; r++) {
        const ints codes = four_bytes(strip + r);
        sums[r][0] = dot(sums[r][0], codes, one, small);
        sums[r][1] = dot(sums[r][1], codes, other, small);
    }
}

/* Every zero and every shift is 0. Free `words` afterwards; it is null if memory ran out. */
struct left new_left(i64 rows, i64 width);

/* From a row's 4 * lines int8 codes. */
void set_row(const struct left *left, i64 row, const void *codes, float factor, float zero);

/* The job of the threads that write a left side. */
struct filling {
    struct left left;
    const void *source;
};

/* Runs `write` over `count` items of `size` elements. If memory ran out, frees the left side and returns 1.
 */
INLINE int fill_left(work *write, const struct filling *filling, i64 count, i64 size) {
    if (filling->left.words && !in_parallel_by_size(write, filling, count, size)) return 0;
    return free(filling->left.words), 1;
}

/* Frees `left`. Returns 1 if memory ran out. */
int multiply(struct left left, struct right right, void *out, int type);
