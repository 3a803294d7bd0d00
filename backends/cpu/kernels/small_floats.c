/* FP4 and FP8: the arithmetic of hwqat/grids/floats.py and input_groups.py, to the last bit.
 *
 * Each function takes `groups` runs of `size` elements. Codes are their values, in bf16. */
#include "threads.h"

enum { NVFP4, MXFP4, FP8 };

INLINE floats power_of_two_below(floats x) { return (floats)((ints)x & 0x7f800000); }

/* Adding a number whose last bit is the format's step there rounds ties to even. NaN passes through. */
INLINE floats nearest_float(floats x, float greatest, float least_normal, float shift) {
    const floats size = smaller(splat(greatest), magnitude(x));
    const floats large = larger(power_of_two_below(size), splat(least_normal)) * shift;
    return (floats)((ints)((size + large) - large) | ((ints)x & INT32_MIN));
}

INLINE floats nearest_e2m1(floats x) { return nearest_float(x, 6, 1, 0x1p22f); }
INLINE floats nearest_e4m3(floats x) { return nearest_float(x, 448, 0x1p-6f, 0x1p20f); }

/* Each group over its own range. With `scales`, those are kept and `out` gets the codes. */
struct inputs {
    const void *in;
    void *out;
    const float *stored; /* NVFP4's second scale, or null for 1 */
    float *scales;
    double least_scale;
    i64 groups, size, format, in_type, out_type;
};

INLINE floats scales_for(struct inputs a, floats largest, int format) {
    const floats below = power_of_two_below(largest), least_scale = splat(a.least_scale);
    const float stored = a.stored ? *a.stored : 1;
    if (format == NVFP4) return nearest_e4m3(largest * (1.f / 6) * stored) / stored;
    if (format == FP8) return larger(least_scale, largest / 448);
    return larger(least_scale, choose(largest < 1.75f * below, below, 2 * below) / 4);
}

/* LANES groups at a time, whose scales then fill one vector. */
INLINE void round_inputs_as(struct inputs a, i64 first, i64 end, i64 size, int format, int in_type,
                            int out_type) {
    for (; first < end; first += LANES) {
        const int count = least(end - first, LANES);
        int32_t tops[LANES] = {0};
        for (int g = 0; g < count; g++) {
            ints top = {0};
            for (i64 i = 0; i < size; i += LANES)
                top = greater(top, get(a.in, (first + g) * size + i, size - i, in_type));
            tops[g] = largest_int(top);
        }
        const floats scales = scales_for(a, *(floats *)tops, format);
        const floats inverses = choose(scales == 0, splat(0), 1 / scales);
        if (a.scales) put(a.scales, first, count, FP32, scales);
        for (int g = 0; g < count; g++) {
            const float last = a.scales ? 1 : scales[g];
            for (i64 i = (first + g) * size, left = size; left > 0; i += LANES, left -= LANES) {
                const floats x = get(a.in, i, left, in_type);
                const floats code =
                    format == FP8 ? nearest_e4m3(x / scales[g]) : nearest_e2m1(x * inverses[g]);
                put(a.out, i, left, out_type, code * last);
            }
        }
    }
}

static int round_inputs(const void *job, i64 first, i64 end) {
    const struct inputs a = *(const struct inputs *)job;
    const int is_usual = a.format == NVFP4 && a.size == 16 && a.in_type == FP32 && a.out_type == FP32;
    if (is_usual) round_inputs_as(a, first, end, 16, NVFP4, FP32, FP32);
    else round_inputs_as(a, first, end, a.size, a.format, a.in_type, a.out_type);
    return 0;
}

EXPORTED hwqat_round_float_inputs(const struct inputs *a) {
    return in_parallel_by_size(round_inputs, a, a->groups, a->size);
}

/* The codes under given steps, or the values of codes under given scales. */
struct by_group {
    const void *in;
    void *out;
    const float *scales;
    i64 groups, size, bits, type; /* the type is of the side that holds no codes */
};

#define EACH_VECTOR                                                                                          \
    for (i64 g = first; g < end; g++)                                                                        \
        for (i64 i = g * size, left = size; left > 0; i += LANES, left -= LANES)

INLINE void take_codes_as(struct by_group a, i64 first, i64 end, i64 size, int bits, int type) {
    EACH_VECTOR {
        const floats x = get(a.in, i, left, type);
        const floats code = bits == 8 ? nearest_e4m3(x / a.scales[g]) : nearest_e2m1(x * (1.f / a.scales[g]));
        put(a.out, i, left, BF16, code);
    }
}

static int take_codes(const void *job, i64 first, i64 end) {
    const struct by_group a = *(const struct by_group *)job;
    if (a.size == 16 && a.bits == 4 && a.type == FP32) take_codes_as(a, first, end, 16, 4, FP32);
    else take_codes_as(a, first, end, a.size, a.bits, a.type);
    return 0;
}

EXPORTED hwqat_round_to_floats(const struct by_group *a) {
    return in_parallel_by_size(take_codes, a, a->groups, a->size);
}

INLINE void expand_as(struct by_group a, i64 first, i64 end, i64 size, int type) {
    EACH_VECTOR put(a.out, i, left, type, get(a.in, i, left, BF16) * a.scales[g]);
}

static int expand(const void *job, i64 first, i64 end) {
    const struct by_group a = *(const struct by_group *)job;
    if (a.size == 16 && a.type == FP32) expand_as(a, first, end, 16, FP32);
    else expand_as(a, first, end, a.size, a.type);
    return 0;
}

EXPORTED hwqat_dequantize_floats(const struct by_group *a) {
    return in_parallel_by_size(expand, a, a->groups, a->size);
}
