/* The fp32 matmul behind the exact gradients, float layers, and prompts through weight-only layers. */
#pragma once
#include "vector.h"

#define VECTORS (LANES == 16 ? 3 : 2)
#define COLUMNS (VECTORS * LANES) /* of a panel */

struct float_left {
    const float *values;
    i64 rows, down, across; /* the last two are the strides of its rows and of its columns */
};

struct float_right {
    /* Write `depth` rows from `first` on, of the columns from `column` on, as (depth, COLUMNS) floats.
     * 8 divides `first`. */
    void (*fill)(const void *source, float *panel, i64 first, i64 depth, i64 column);
    const void *source;
    i64 width;
};

/* out (rows, width) = a (rows, depth) times b (depth, width). None of the three sizes is 0. */
int multiply_floats(struct float_left a, struct float_right b, i64 depth, float *out);
