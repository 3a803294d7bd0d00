/* The int8 gradients of hwqat/kernels/int8_gradients.py, with the same codes. */
#include "product.h"

#define LIMIT 127.f
#define TINY 0x1p-100f
#define SWATH 64 /* columns of the gradient that are transposed together */

/* x rounded down or up, as the two uniform numbers say. A NaN gives any code: the scale carries it on. */
INLINE ints dithered(floats x, floats one, floats other) {
    const floats both = one + other, noise = choose(both < 1, both, both - 1);
    const floats sum = smaller(larger(x + noise, splat(-LIMIT)), splat(LIMIT));
#if LANES == 16
    return (ints)_mm512_cvt_roundps_epi32(sum, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif LANES == 8
    return truncated(_mm256_floor_ps(sum));
#elif defined(__aarch64__)
    return (ints)vcvtmq_s32_f32(sum);
#else
    const ints code = truncated(sum);
    return code + (to_floats(code) > sum);
#endif
}

INLINE floats scale_for(floats top) { return larger(splat(TINY), top) / LIMIT; }
INLINE uints into_byte(ints codes, int byte) { return ((uints)codes & 255) << 8 * byte; }

/* A matrix of codes whose rows are summed over. With `ratios`, each is first multiplied by its group's. */
struct stacked {
    const int8_t *codes;
    const float *ratios, *row_noise, *column_noise;
    i64 rows, width, group;
};

static void fill_from_columns(const void *source, i64 first, struct panel panel) {
    const struct stacked m = *(const struct stacked *)source;
    const i64 groups = m.width / m.group;
    for (int v = 0; v < 2 && first + v * LANES < m.width; v++) {
        const i64 column = first + v * LANES, count = m.width - column, g = column / m.group;
        const int one_group = (column + least(count, LANES) - 1) / m.group == g;
        const floats noise = m.ratios ? get(m.column_noise, column, count, FP32) : splat(0);
        for (i64 line = 0; line < pieces(m.rows, 4); line++) {
            uints word = {0};
            for_unrolled (int byte = 0; byte < 4; byte++) {
                const i64 row = 4 * line + byte;
                if (row >= m.rows) break;
                __builtin_prefetch(m.codes + least(row + 16, m.rows - 1) * m.width + column);
                const floats codes = get(m.codes, row * m.width + column, count, INT8);
                if (!m.ratios) {
                    word |= into_byte(truncated(codes), byte);
                    continue;
                }
                floats ratio = splat(m.ratios[row * groups + g]);
                if (!one_group)
                    for (int n = 0; n < least(count, LANES); n++)
                        ratio[n] = m.ratios[row * groups + (column + n) / m.group];
                word |= into_byte(dithered(codes * ratio, splat(m.row_noise[row]), noise), byte);
            }
            ((uints *)panel.words)[2 * line + v] = word;
        }
    }
}

static void round_token(const struct left *left, i64 token, const void *grad, i64 rows, int type,
                        const float *reach, float own_noise, const float *noise, int8_t *codes) {
    ints top = {0};
    for (i64 o = 0; o < rows; o += LANES)
        top = greater(top, get(grad, o, rows - o, type) * get(reach, o, rows - o, FP32));
    const floats scale = scale_for(splat(greatest_of(top))), inverse = 1 / scale;
    for (i64 o = 0; o < rows; o += LANES) {
        const floats x = get(grad, o, rows - o, type) * get(reach, o, rows - o, FP32) * inverse;
        const ints rounded = dithered(x, splat(own_noise), get(noise, o, rows - o, FP32));
        *(bytes *)(codes + o) = to_bytes(rounded);
    }
    set_row(left, token, codes, scale[0], 0);
}

/* out (tokens, width) = grad (tokens, rows) times a weight of (rows, width), whose scales are `reach`, one a
 * row, times `ratios`. `noise` has a number for each token, each row twice over, and each input. */
struct input_gradient {
    const void *grad;
    const int8_t *codes;
    const float *ratios, *reach, *noise;
    void *out;
    i64 tokens, rows, width, groups, type;
};

static int round_tokens(const void *job, i64 first, i64 end) {
    const struct filling *filling = job;
    const struct input_gradient *a = filling->source;
    int8_t *codes = allocate(a->rows + LANES);
    if (!codes) return 1;
    for (i64 t = first; t < end; t++)
        round_token(&filling->left, t, at(a->grad, t * a->rows, a->type), a->rows, a->type, a->reach,
                    a->noise[t], a->noise + a->tokens, codes);
    free(codes);
    return 0;
}

EXPORTED hwqat_int8_input_gradient(const struct input_gradient *a) {
    const struct filling filling = {new_left(a->tokens, a->rows), a};
    if (fill_left(round_tokens, &filling, a->tokens, a->rows)) return 1;
    const float *noise = a->noise + a->tokens + a->rows;
    const struct stacked weight = {a->codes, a->ratios,           noise, noise + a->rows, a->rows,
                                   a->width, a->width / a->groups};
    return multiply(filling.left, (struct right){fill_from_columns, &weight, a->width, MAX_GROUP_LINES, 8},
                    a->out, a->type);
}

/* Make SWATH columns of the gradient, times each token's scale, into rows of `left`. */
static void round_swath(const struct left *left, i64 first, const void *grad, i64 tokens, int type,
                        const float *x_scales, const float *x_zeros, const float *noise) {
    enum { COUNT = SWATH / LANES };
    const i64 rows = left->rows, count = least(SWATH, rows - first);
    ints top[COUNT] = {0};
    for (i64 t = 0; t < tokens; t++)
        for_unrolled (int v = 0; v < COUNT; v++) {
            if (v * LANES < count)
                __builtin_prefetch(at(grad, least(t + 8, tokens - 1) * rows + first + v * LANES, type));
            top[v] = greater(top[v],
                             get(grad, t * rows + first + v * LANES, count - v * LANES, type) * x_scales[t]);
        }
    for (int v = 0; v * LANES < count; v++) {
        const i64 column = first + v * LANES, lanes = least(LANES, rows - column);
        const floats scale = scale_for((floats)top[v]), inverse = 1 / scale,
                     own = get(noise + tokens, column, lanes, FP32);
        uint32_t *targets[LANES];
        for (int n = 0; n < lanes; n++) targets[n] = row_of(left, column + n);
        floats shift = {0};
        ints zeros = {0}; /* the codes times the tokens' zero points */
        for (i64 line = 0; line < left->lines; line++) {
            uints word = {0};
            for_unrolled (int byte = 0; byte < 4; byte++) {
                const i64 t = 4 * line + byte;
                if (t >= tokens) break;
                const ints codes = dithered(get(grad, t * rows + column, lanes, type) * x_scales[t] * inverse,
                                            splat(noise[t]), own);
                word |= into_byte(codes, byte);
                zeros += codes * (x_zeros[t] == x_zeros[t] ? (int32_t)x_zeros[t] : 0);
            }
            uint32_t words[LANES];
            *(uints *)words = word ^ BIASED;
            for (int n = 0; n < lanes; n++) targets[n][line * STRIP] = words[n];
            if ((line + 1) % MAX_GROUP_LINES == 0) shift -= to_floats(zeros), zeros = (ints){0};
        }
        put(left->factor, column, lanes, FP32, scale);
        put(left->shift, column, lanes, FP32, shift - to_floats(zeros));
    }
}

/* fp32 out (rows, width) = the transpose of grad (tokens, rows) times the codes x (tokens, width). */
struct weight_gradient {
    const void *grad;
    const int8_t *x;
    const float *x_scales, *x_zeros, *noise;
    float *out;
    i64 tokens, rows, width, type;
};

static int round_swaths(const void *job, i64 first, i64 end) {
    const struct filling *filling = job;
    const struct weight_gradient *a = filling->source;
    for (; first < end; first++)
        round_swath(&filling->left, first * SWATH, a->grad, a->tokens, a->type, a->x_scales, a->x_zeros,
                    a->noise);
    return 0;
}

EXPORTED hwqat_int8_weight_gradient(const struct weight_gradient *a) {
    const struct filling filling = {new_left(a->rows, a->tokens), a};
    if (fill_left(round_swaths, &filling, pieces(a->rows, SWATH), SWATH * a->tokens)) return 1;
    const struct stacked inputs = {.codes = a->x, .rows = a->tokens, .width = a->width, .group = a->width};
    return multiply(filling.left, (struct right){fill_from_columns, &inputs, a->width, MAX_GROUP_LINES, 8},
                    a->out, FP32);
}
