/* The grids that are more than integers times a scale: a table of values, or codes with a float offset.
 *
 * Each function takes `groups` runs of `size` elements, and 16 divides `size`. */
#include "threads.h"

#define EACH_GROUP for (i64 g = first; g < end; g++)
#define EACH_VECTOR for (i64 i = g * a.size; i < (g + 1) * a.size; i += LANES)

INLINE floats read(const void *in, i64 i, int type) { return widen(at(in, i, type), type); }

INLINE floats read_unsigned(const uint8_t *codes, i64 i) {
    return to_floats(from_bytes(*(const bytes *)(codes + i)) & 255);
}

INLINE void write_codes(void *codes, i64 i, ints x) { *(bytes *)at(codes, i, INT8) = to_bytes(x); }

/* The nearest of 16 rising values to each in / step. A tie takes the lower. */
struct table {
    const void *in;
    int8_t *codes;
    const float *steps;
    const int8_t *values;
    i64 groups, size, type;
};

static int round_to_table(const void *job, i64 first, i64 end) {
    const struct table a = *(const struct table *)job;
    floats borders[15];
    ints gaps[15];
    for (int n = 0; n < 15; n++) {
        borders[n] = splat((a.values[n] + a.values[n + 1]) / 2.f);
        gaps[n] = (ints){0} + (a.values[n + 1] - a.values[n]);
    }
    const int lowest = a.values[0];
    EACH_GROUP EACH_VECTOR {
        const floats x = read(a.in, i, a.type) * (1.f / a.steps[g]);
        ints code = (ints){0} + lowest;
        for_unrolled (int n = 0; n < 15; n++) code += (x > borders[n]) & gaps[n];
        write_codes(a.codes, i, code);
    }
    return 0;
}

EXPORTED hwqat_round_to_table(const struct table *a) {
    return in_parallel_by_size(round_to_table, a, a->groups, a->size);
}

/* round(in / step + zero), from 0 to `top`. */
struct rounding {
    const void *in;
    uint8_t *codes;
    const float *steps, *zeros;
    i64 top, groups, size, type;
};

static int round_with_offsets(const void *job, i64 first, i64 end) {
    const struct rounding a = *(const struct rounding *)job;
    EACH_GROUP EACH_VECTOR {
        const floats x = read(a.in, i, a.type) * (1.f / a.steps[g]) + a.zeros[g];
        write_codes(a.codes, i, truncated(nearest(smaller(larger(x, splat(0)), splat(a.top)))));
    }
    return 0;
}

EXPORTED hwqat_round_with_offsets(const struct rounding *a) {
    return in_parallel_by_size(round_with_offsets, a, a->groups, a->size);
}

struct expansion {
    const uint8_t *codes;
    const float *scales, *offsets;
    void *out;
    i64 groups, size, type;
};

static int expand_groups(const void *job, i64 first, i64 end) {
    const struct expansion a = *(const struct expansion *)job;
    EACH_GROUP EACH_VECTOR narrow(at(a.out, i, a.type), a.type,
                                  read_unsigned(a.codes, i) * a.scales[g] + a.offsets[g]);
    return 0;
}

EXPORTED hwqat_dequantize_with_offsets(const struct expansion *a) {
    return in_parallel_by_size(expand_groups, a, a->groups, a->size);
}

/* For each group, the sum of its gradients times its weights in units of its scale. */
struct scale_gradient {
    const void *grad;
    const uint8_t *codes;
    const float *scales, *offsets;
    float *out;
    i64 groups, size, type;
};

static int sum_groups(const void *job, i64 first, i64 end) {
    const struct scale_gradient a = *(const struct scale_gradient *)job;
    EACH_GROUP {
        floats sum = {0};
        EACH_VECTOR sum =
            madd(read(a.grad, i, a.type), read_unsigned(a.codes, i) + a.offsets[g] / a.scales[g], sum);
        a.out[g] = sum_of(sum);
    }
    return 0;
}

EXPORTED hwqat_scale_gradient_with_offsets(const struct scale_gradient *a) {
    return in_parallel_by_size(sum_groups, a, a->groups, a->size);
}

/* Each group to the nearest of 255 values that span it. */
struct blocks {
    const void *in;
    void *out;
    i64 groups, size, in_type, out_type;
};

static int round_blocks(const void *job, i64 first, i64 end) {
    const struct blocks a = *(const struct blocks *)job;
    EACH_GROUP {
        floats sizes = splat(0x1p-100f);
        EACH_VECTOR sizes = larger(magnitude(read(a.in, i, a.in_type)), sizes);
        const float scale = largest_of(sizes) / 127, inverse = 1.f / scale;
        EACH_VECTOR narrow(at(a.out, i, a.out_type), a.out_type,
                           nearest(read(a.in, i, a.in_type) * inverse) * scale);
    }
    return 0;
}

EXPORTED hwqat_round_blocks(const struct blocks *a) {
    return in_parallel_by_size(round_blocks, a, a->groups, a->size);
}
