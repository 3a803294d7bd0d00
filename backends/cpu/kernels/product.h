/* The integer matmul behind training's forward pass, its int8 gradients, and prompts.
 *
 * out[r][c] = (sum over groups of scale[c][g] * (exact sum of (left - zero[r]) * right) + shift[r]) *
 * factor[r]
 *
 * Both sides come in lines: 32-bit words, each of four neighbouring codes along the summed dimension. */
#pragma once
#include "dot.h"

#define STRIP (LANES == 16 ? 6 : 4) /* rows at once: as many as the registers hold */
#define PANEL (2 * LANES)           /* columns at once */
#define MAX_GROUP_LINES 8192        /* so that a group's sum fits in 32 bits */
#define UNSIGNED 0x80808080u        /* flipping these bits adds 128 to four codes */

struct left {
    uint32_t *words; /* (strips, lines, STRIP): the codes plus 128 */
    int32_t *zero;   /* plus 128 too */
    float *factor, *shift;
    i64 rows, lines;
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

INLINE uint32_t *row_of(const struct left *left, i64 row) {
    return left->words + row / STRIP * left->lines * STRIP + row % STRIP;
}

/* Every zero is 128 and every shift 0. Free `words` afterwards; it is null if memory ran out. */
struct left new_left(i64 rows, i64 width);

/* From a row's 4 * lines int8 codes. */
void set_row(const struct left *left, i64 row, const void *codes, float factor, float zero);

/* Frees `left`. Returns 1 if memory ran out, as do all that Python calls. */
int multiply(struct left left, struct right right, void *out, int type, int threads);
