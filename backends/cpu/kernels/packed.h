/* Linear layers that compute from packed weights.
 *
 * A weight is kept in tiles of 16 rows. A tile is a run of lines, each a 32-bit word for every row. At
 * 8 bits, byte j of a word is the code of the line's input j, plus 128. At 4 bits or fewer a line covers
 * 8 inputs: byte j has the code of input j in its low half and of input j + 4 in its high half, plus 8. */
#pragma once
#include "vector.h"

#define TILE 16
#define AHEAD 2048 /* bytes of weights to ask for early: the hardware's prefetcher stops at every page */

enum { FLOAT_INPUT, SYMMETRIC, ASYMMETRIC };

/* Mirrored in packed.py. */
struct layer {
    const void *words;  /* (tiles, lines, TILE) */
    const void *scales; /* (tiles, groups, TILE) */
    i64 rows, width, group, bits, activations, scale_type;
};

/* One token, as a layer takes it. */
struct token {
    float *values;    /* (width), if it stays in float */
    int8_t *codes;    /* (width), if not */
    int32_t *offsets; /* (groups): what undoes the 8 or the bias in a group's codes */
    float *units;     /* for a float input in digits: see `split_token` */
    float scale;
    int32_t zero;
};

/* `memory` has room for `width` floats. */
struct token prepare_token(const struct layer *l, const void *x, int type, void *memory);

/* The TILE outputs from `row` on, which TILE divides. */
void packed_rows(const struct layer *l, const struct token *token, i64 row, float *out);
