/* The parts of a block that training and decoding share. */
#pragma once
#include "vector.h"

/* One row. `out` may be `x`. */
void rms_norm(const void *x, const float *weight, void *out, i64 width, int type, float eps);

INLINE floats swiglu(floats gate, floats up) { return gate * sigmoid(gate) * up; }

/* One query against `length` keys and values, whose rows lie `stride` apart. `scores` has room for
 * `length` floats and a vector more. */
void attend(const float *query, const void *keys, const void *values, i64 length, i64 size, i64 stride,
            int type, float scale, float *scores, float *out);
