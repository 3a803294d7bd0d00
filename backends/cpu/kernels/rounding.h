/* Rounding floats to codes. */
#pragma once
#include "vector.h"

/* `groups` runs of `size` elements, each with its own scale. */
struct job {
    const void *in;
    void *out;                   /* codes if out_type is INT8, else codes times scales */
    const float *steps, *scales; /* if not null, a given grid: code = round(x / step), out = code * scale */
    float *found_scales, *found_zeros; /* if not null, where to leave the grid that was found */
    i64 groups, size, in_type, out_type, scale_type, bits, asymmetric;
};

/* Round the groups from `first` up to `end`, on this thread. */
void round_groups(const struct job *job, i64 first, i64 end);
