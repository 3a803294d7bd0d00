/* One-pass quantization: the arithmetic of hwqat/grids, to the last bit.
 *
 * Build with -ffp-contract=off and never with -ffast-math: both would change the rounding. */
#include "rounding.h"
#include "threads.h"

#define MIN_SCALE 0x1p-23f
#define SIGN INT32_MIN

/* NaN passes through, as it does in torch. */
INLINE floats clamp(floats x, floats low, floats high) { return smaller(high, larger(low, x)); }

INLINE floats round_to_bf16(floats x) {
    halves held;
    narrow(&held, BF16, x);
    return widen(&held, BF16);
}

/* For x > 0. fp16 has 10 fraction bits, and a fixed step of 2^-24 below 2^-14. */
INLINE floats round_to_fp16(floats x) {
    const uints bits = (uints)x;
    const floats normal = (floats)((bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000);
    return choose(x < 0x1p-14f, (x + 0.5f) - 0.5f, choose(x < 65520.f, normal, x * __builtin_inff()));
}

/* The scales and zero points of up to LANES groups. */
INLINE void find_grid(const struct job *job, i64 first, int count, i64 size, int in_type, floats *scale,
                      floats *zero) {
    const int asymmetric = job->asymmetric;
    const float half = (float)(1 << (job->bits - 1)), steps = asymmetric ? 2 * half - 1 : half - 0.5f;
    int32_t tops[LANES] = {0}, bottoms[LANES] = {0};

    /* Floats of one sign order as their bits do, and integer maxima let no NaN slip by. */
    for (int g = 0; g < count; g++) {
        const void *in = at(job->in, (first + g) * size, in_type);
        ints top = {0}, bottom = {0};
        if (asymmetric) {
            for (i64 i = 0; i < size; i += LANES) {
                const ints bits = (ints)get(in, i, size - i, in_type);
                top = larger_ints(top, bits), bottom = larger_ints(bottom, bits ^ SIGN);
            }
            bottoms[g] = largest_int(bottom);
        } else {
            for (i64 i = 0; i < size; i += LANES) top = greater(top, get(in, i, size - i, in_type));
        }
        tops[g] = largest_int(top);
    }
    const floats depth = *(floats *)bottoms; /* of the lowest value below 0 */
    *scale = larger(splat(MIN_SCALE), (*(floats *)tops + depth) / steps);
    if (job->scale_type == BF16) *scale = round_to_bf16(*scale);
    if (job->scale_type == FP16) *scale = round_to_fp16(*scale);
    if (asymmetric) *zero = clamp(nearest(depth / *scale) - half, splat(-half), splat(half - 1));
}

/* Up to LANES groups, which stay in cache between finding their range and rounding them. */
INLINE void block(const struct job *job, i64 first, int count, i64 size, int in_type, int out_type) {
    const float half = (float)(1 << (job->bits - 1));
    floats scale, step, zero = {0};
    if (job->steps) {
        scale = get(job->scales, first, count, FP32), step = get(job->steps, first, count, FP32);
    } else {
        find_grid(job, first, count, size, in_type, &scale, &zero);
        step = scale;
    }
    if (job->found_scales) put(job->found_scales, first, count, FP32, scale);
    if (job->found_zeros) put(job->found_zeros, first, count, FP32, zero);
    const floats inverse = 1 / step, lows = -half - zero, highs = half - 1 - zero;
    const void *in = at(job->in, first * size, in_type);
    void *out = at(job->out, first * size, out_type);
    for (int g = 0; g < count; g++, in = at(in, size, in_type), out = at(out, size, out_type)) {
        const floats low = splat(lows[g]), high = splat(highs[g]), up = splat(inverse[g]);
        const floats last = splat(out_type == INT8 ? zero[g] : scale[g]);
        if (size == 32) prefetch(in, 4096), prefetch(in, 4160);
        for (i64 i = 0; i < size; i += LANES) {
            const floats code = nearest(clamp(get(in, i, size - i, in_type) * up, low, high));
            put(out, i, size - i, out_type, out_type == INT8 ? code + last : code * last);
        }
    }
}

/* The default group is so short that loop overhead would dominate, so it gets unrolled code. */
INLINE void typed(const struct job *job, i64 first, i64 end, int in_type, int out_type) {
    const int per_block = job->size > 256 ? 1 : LANES;
    for (; first < end; first += per_block) {
        const int count = least(end - first, per_block);
        if (job->size == 32) block(job, first, count, 32, in_type, out_type);
        else block(job, first, count, job->size, in_type, out_type);
    }
}

INLINE void from_type(const struct job *job, i64 first, i64 end, int in_type) {
    if (job->out_type == FP32) typed(job, first, end, in_type, FP32);
    else if (job->out_type == BF16) typed(job, first, end, in_type, BF16);
    else typed(job, first, end, in_type, INT8);
}

void round_groups(const struct job *job, i64 first, i64 end) {
    if (job->in_type == FP32) from_type(job, first, end, FP32);
    else from_type(job, first, end, BF16);
}

static int round_part(const void *job, i64 first, i64 end) { return round_groups(job, first, end), 0; }

EXPORTED hwqat_quantize(const struct job *job) {
    return in_parallel_by_size(round_part, job, job->groups, job->size);
}

/* out = (codes - zeros) * scales, for `groups` runs of `size` codes. `zeros` may be null. */
struct expansion {
    const int8_t *codes;
    const float *scales, *zeros;
    void *out;
    i64 groups, size, type;
};

static int expand_groups(const void *job, i64 first, i64 end) {
    const struct expansion a = *(const struct expansion *)job;
    for (i64 g = first; g < end; g++) {
        const floats zero = splat(a.zeros ? a.zeros[g] : 0), scale = splat(a.scales[g]);
        for (i64 i = g * a.size, left = a.size; left > 0; i += LANES, left -= LANES)
            put(a.out, i, left, a.type, (get(a.codes, i, left, INT8) - zero) * scale);
    }
    return 0;
}

EXPORTED hwqat_dequantize(const struct expansion *a) {
    return in_parallel_by_size(expand_groups, a, a->groups, a->size);
}

/* For each group, the sum of its codes times their gradients. */
struct scale_gradient {
    const void *grad;
    const int8_t *codes;
    float *out;
    i64 groups, size, type;
};

INLINE void sum_groups_as(struct scale_gradient a, i64 first, i64 end, i64 size, int type) {
    for (i64 g = first; g < end; g++) {
        floats sum = {0};
        for (i64 i = g * size, left = size; left > 0; i += LANES, left -= LANES)
            sum = madd(get(a.grad, i, left, type), get(a.codes, i, left, INT8), sum);
        a.out[g] = sum_of(sum);
    }
}

static int sum_groups(const void *job, i64 first, i64 end) {
    const struct scale_gradient *a = job;
    if (a->size == 32 && a->type == FP32) sum_groups_as(*a, first, end, 32, FP32);
    else sum_groups_as(*a, first, end, a->size, a->type);
    return 0;
}

EXPORTED hwqat_scale_gradient(const struct scale_gradient *a) {
    return in_parallel_by_size(sum_groups, a, a->groups, a->size);
}
