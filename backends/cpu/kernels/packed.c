#include "packed.h"

#include "float_product.h"
#include "product.h"
#include "rounding.h"

#define FEW_TOKENS 4          /* with more, unpacking a panel for a matmul pays */
#define UNSIGNED 0x80808080u  /* flipping these bits adds 128 to four codes, or takes it away */
#define ACROSS (TILE / LANES) /* vectors in a line */

INLINE const uint32_t *words_of(const struct layer *l, i64 row) {
    return (const uint32_t *)l->words + row / TILE * (l->width * l->bits / 32) * TILE + row % TILE;
}

INLINE const void *scales_of(const struct layer *l, i64 row) {
    return at(l->scales, row / TILE * (l->width / l->group) * TILE + row % TILE, l->scale_type);
}

/* Returns the scale. */
static float round_token(const struct layer *l, const void *x, int type, int8_t *codes, float *zero) {
    float scale;
    const struct job job = {
        .in = x,
        .out = codes,
        .found_scales = &scale,
        .found_zeros = zero,
        .groups = 1,
        .size = l->width,
        .in_type = type,
        .out_type = INT8,
        .scale_type = FP32,
        .bits = 8,
        .asymmetric = l->activations == ASYMMETRIC,
    };
    round_groups(&job, 0, 1);
    return scale;
}

/* Widening a 4-bit code to a float costs more than three products of bytes. AVX-512 does it in one step. */
#if LANES == 8 || defined(__ARM_FEATURE_DOTPROD)
#define IN_DIGITS(bits) ((bits) == 4)
#else
#define IN_DIGITS(bits) 0
#endif
#define DIGITS 3
#define MOST_UNITS (63 << 16) /* so that 32 inputs times their codes sum in 32 bits */

/* The inputs that share a unit. */
INLINE i64 run_of(i64 group) { return group % 32 == 0 ? 32 : group % 16 == 0 ? 16 : 8; }

/* A float input as whole numbers of a unit, each in three signed bytes. That rounds it by 2^-23 of its run's
 * largest, which is as fine as their sum in fp32 would be. Runs lie as (DIGITS, run). */
static struct token split_token(const void *x, i64 width, i64 run, int type, void *memory) {
    const struct token token = {.codes = memory,
                                .offsets = at(memory, DIGITS * width, INT8),
                                .units = at(memory, DIGITS * width + width / 2, INT8)};
    for (i64 first = 0; first < width; first += run) {
        ints top = {0}, total = {0};
        for (i64 i = first; i < first + run; i += LANES) top = greater(top, widen(at(x, i, type), type));
        const floats unit = larger(splat(0x1p-126f), splat(greatest_of(top) / MOST_UNITS)),
                     inverse = 1 / unit;
        for (i64 i = 0; i < run; i += LANES) {
            const floats count = nearest(widen(at(x, first + i, type), type) * inverse);
            const ints whole =
                truncated((floats)((ints)count & (count == count))); /* the unit carries a NaN on */
            for_unrolled (int d = 0; d < DIGITS; d++)
                *(bytes *)(token.codes + DIGITS * first + d * run + i) =
                    to_bytes(((whole + 0x8080) ^ 0x8080) >> 8 * d);
            total += whole;
        }
        int32_t sum = 0;
        for (int n = 0; n < LANES; n++) sum += total[n];
        token.offsets[first / run] = -8 * sum, token.units[first / run] = unit[0];
    }
    return token;
}

struct token prepare_token(const struct layer *l, const void *x, int type, void *memory) {
    const i64 width = l->width, group = l->group;
    if (l->activations == FLOAT_INPUT) {
        if (IN_DIGITS(l->bits)) return split_token(x, width, run_of(group), type, memory);
        for (i64 i = 0; i < width; i += LANES) put(memory, i, width - i, FP32, get(x, i, width - i, type));
        return (struct token){.values = memory};
    }
    struct token token = {.codes = memory, .offsets = (int32_t *)memory + width / 4};
    float zero;
    token.scale = round_token(l, x, type, token.codes, &zero);
    token.zero = zero == zero ? zero : 0;
    for (i64 g = 0; g < width / group; g++) {
        floats sum = {0};
        for (i64 i = 0; i < group; i += LANES) sum += get(token.codes, g * group + i, group - i, INT8);
        token.offsets[g] = (group * token.zero - (int32_t)sum_of(sum)) * (l->bits == 8 ? BIAS : 8);
    }
    return token;
}

INLINE floats read_scales(const void *from, int type) {
    return type == FP16 ? from_fp16(*(const halves *)from) : widen(from, type);
}

#if LANES == 8
/* One shuffle moves a code to the top of its lane, where it has its sign and counts so many times over. */
#define CODE_UNIT(bits) ((bits) == 8 ? 0x1p24f : 0x1p28f)

INLINE floats codes_of(ints line, int j, int bits) {
    uints codes = (uints)line ^ (bits == 8 ? UNSIGNED : 0x88888888u);
    if (bits == 4) codes = (j < 4 ? codes << 4 : codes) & 0xf0f0f0f0u;
    if (j % 4 == 0) return to_floats((ints)(codes << 24));
    if (j % 4 == 3) return to_floats((ints)(codes & 0xff000000u));
    const ints picks = ((lane_numbers() & 3) * 4 + j % 4) << 24 | 0x808080;
    return to_floats((ints)_mm256_shuffle_epi8((__m256i)codes, (__m256i)picks));
}
#else
#define CODE_UNIT(bits) 1.f

/* The codes of a line's input j, times CODE_UNIT. */
INLINE floats codes_of(ints line, int j, int bits) {
    if (bits == 8) return to_floats((ints)(((uints)line ^ UNSIGNED) << (24 - 8 * j)) >> 24);
    const int shift = 8 * (j % 4) + 4 * (j / 4);
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)(line >> shift), to_floats(lane_numbers() - 8));
#else
    return to_floats((ints)(((uints)line ^ 0x88888888u) << (28 - shift)) >> 28);
#endif
}
#endif

/* A group of float inputs times its lines. */
INLINE void float_group(floats sums[ACROSS], const ints *lines, const float *x, i64 group, int bits) {
    enum {
        PARTS = ACROSS == 1 ? 4 : 2
    }; /* several sums, so that each need not wait for the others' latency */
    floats parts[ACROSS][4];
    for_unrolled (int i = 0; i < 4 * ACROSS; i++) parts[i / 4][i % 4] = splat(0);
#pragma GCC unroll 2
    for (i64 k = 0; k < group; k += 32 / bits, lines += ACROSS) {
        prefetch(lines, AHEAD);
        for_unrolled (int j = 0; j < 32 / bits; j++)
            for_unrolled (int v = 0; v < ACROSS; v++)
                parts[v][j % PARTS] = madd(codes_of(lines[v], j, bits), splat(x[k + j]), parts[v][j % PARTS]);
    }
    for_unrolled (int v = 0; v < ACROSS; v++) {
        sums[v] = parts[v][0] + parts[v][1];
        if (PARTS == 4) sums[v] += parts[v][2] + parts[v][3];
    }
}

/* The same for an input in digits, of which the group has the runs from `number` on. */
INLINE void digit_group(floats sums[ACROSS], const ints *lines, const struct token *x, i64 number,
                        i64 group) {
    const i64 run = run_of(group);
    for_unrolled (int v = 0; v < ACROSS; v++) sums[v] = splat(0);
    for (const i64 end = number + group / run; number < end; number++) {
        const int8_t *digits = x->codes + DIGITS * run * number;
        ints runs[ACROSS][DIGITS];
        for_unrolled (int i = 0; i < ACROSS * DIGITS; i++) runs[i / DIGITS][i % DIGITS] = (ints){0};
        for (i64 k = 0; k < run; k += 8, lines += ACROSS) {
            prefetch(lines, AHEAD);
            for_unrolled (int half = 0; half < 2; half++)
                for_unrolled (int d = 0; d < DIGITS; d++)
                    for_unrolled (int v = 0; v < ACROSS; v++)
                        runs[v][d] = short_dot(runs[v][d], lines[v] >> 4 * half & 0x0f0f0f0f,
                                               four_bytes(digits + d * run + k + 4 * half));
        }
        for_unrolled (int v = 0; v < ACROSS; v++) {
            uints sum = (uints)four_bytes(x->offsets + number); /* it may wrap around on the way */
            for_unrolled (int d = 0; d < DIGITS; d++) sum += (uints)widened(runs[v][d]) << 8 * d;
            sums[v] = madd(to_floats((ints)sum), splat(x->units[number]), sums[v]);
        }
    }
}

/* Add a group's products to `sums`, and its weights' codes, as they are multiplied, to `ones`. */
INLINE void byte_group(ints sums[ACROSS], ints ones[ACROSS], const ints *lines, const int8_t *x, i64 group,
                       int activations) {
    for (i64 k = 0; k < group; k += 4, lines += ACROSS) {
        prefetch(lines, AHEAD);
        for_unrolled (int v = 0; v < ACROSS; v++) {
            const ints line = (ints)((uints)lines[v] ^ (UNSIGNED ^ BIASED));
            sums[v] = dot(sums[v], line, four_bytes(x + k), 0);
            if (activations == ASYMMETRIC) ones[v] = dot(ones[v], line, 0x01010101 - (ints){0}, 1);
        }
    }
}

INLINE void nibble_group(ints sums[ACROSS], ints ones[ACROSS], const ints *lines, const int8_t *x,
                         i64 group) {
    for (i64 first = 0; first < group; first += 4 * SHORT_RUN) {
        ints lower[ACROSS], upper[ACROSS], codes[ACROSS]; /* a byte of the last holds 8 nibbles' sum */
        for_unrolled (int v = 0; v < ACROSS; v++) lower[v] = upper[v] = codes[v] = (ints){0};
        for (i64 k = first; k < least(group, first + 4 * SHORT_RUN); k += 8, lines += ACROSS) {
            prefetch(lines, AHEAD);
            for_unrolled (int v = 0; v < ACROSS; v++) {
                const ints low = lines[v] & 0x0f0f0f0f, high = lines[v] >> 4 & 0x0f0f0f0f;
                lower[v] = short_dot(lower[v], low, four_bytes(x + k));
                upper[v] = short_dot(upper[v], high, four_bytes(x + k + 4));
                codes[v] += low + high;
            }
        }
        for_unrolled (int v = 0; v < ACROSS; v++) {
            sums[v] += widened(lower[v]) + widened(upper[v]);
            ones[v] = dot(ones[v], codes[v], 0x01010101 - (ints){0}, 1);
        }
    }
}

/* Add group g of a tile to its totals. */
INLINE void add_group(floats *totals, const ints *lines, const void *scales, int scale_type,
                      const struct token *x, i64 g, i64 group, int bits, int activations) {
    floats sums[ACROSS];
    prefetch(scales, AHEAD / 4);
    if (activations == FLOAT_INPUT && IN_DIGITS(bits)) {
        digit_group(sums, lines, x, g * (group / run_of(group)), group);
    } else if (activations == FLOAT_INPUT) {
        float_group(sums, lines, x->values + g * group, group, bits);
    } else {
        ints exact[ACROSS], ones[ACROSS];
        for_unrolled (int v = 0; v < ACROSS; v++) exact[v] = ones[v] = (ints){0};
        if (bits == 8) byte_group(exact, ones, lines, x->codes + g * group, group, activations);
        else nibble_group(exact, ones, lines, x->codes + g * group, group);
        for_unrolled (int v = 0; v < ACROSS; v++)
            sums[v] = to_floats(exact[v] + x->offsets[g] - ones[v] * x->zero);
    }
    for_unrolled (int v = 0; v < ACROSS; v++)
        totals[v] = madd(sums[v], read_scales(at(scales, v * LANES, scale_type), scale_type), totals[v]);
}

INLINE void rows_as(const struct layer *l, struct token x, i64 row, float *out, i64 group, int bits,
                    int activations) {
    const int scale_type = l->scale_type;
    const ints *lines = (const ints *)words_of(l, row);
    const void *scales = scales_of(l, row);
    floats totals[ACROSS];
    for_unrolled (int v = 0; v < ACROSS; v++) totals[v] = splat(0);
    for (i64 g = 0, width = l->width; g * group < width; g++) {
        add_group(totals, lines, scales, scale_type, &x, g, group, bits, activations);
        lines += group * bits / 32 * ACROSS, scales = at(scales, TILE, scale_type);
    }
    const float factor = activations != FLOAT_INPUT ? x.scale : IN_DIGITS(bits) ? 1 : 1 / CODE_UNIT(bits);
    for_unrolled (int v = 0; v < ACROSS; v++) ((floats *)out)[v] = totals[v] * factor;
}

/* The default group is so short that it needs unrolled code. */
void packed_rows(const struct layer *l, const struct token *x, i64 row, float *out) {
    if (l->activations == FLOAT_INPUT) {
        if (l->bits == 8) rows_as(l, *x, row, out, l->group, 8, FLOAT_INPUT);
        else if (IN_DIGITS(4) && l->group == 32) rows_as(l, *x, row, out, 32, 4, FLOAT_INPUT);
        else rows_as(l, *x, row, out, l->group, 4, FLOAT_INPUT);
    } else if (l->bits == 8) {
        if (x->zero) rows_as(l, *x, row, out, l->group, 8, ASYMMETRIC);
        else rows_as(l, *x, row, out, l->group, 8, SYMMETRIC);
    } else {
        if (l->group == 32) rows_as(l, *x, row, out, 32, 4, ASYMMETRIC);
        else rows_as(l, *x, row, out, l->group, 4, ASYMMETRIC);
    }
}

static void fill_from_tiles(const void *source, i64 first, struct panel panel) {
    typedef int8_t octets __attribute__((vector_size(4 * LANES)));
    const struct layer *l = source;
    for (int v = 0; v < 2 && first + v * LANES < l->rows; v++) {
        const uint32_t *words = words_of(l, first + v * LANES);
        uints *out = (uints *)panel.words + v;
        for (i64 line = 0, lines = l->width * l->bits / 32; line < lines; line++) {
            const uints word = *(const uints *)(words + line * TILE);
            if (l->bits == 8) {
                out[2 * line] = word ^ UNSIGNED;
            } else {
                out[4 * line] = (uints)((octets)(word & 0x0f0f0f0f) - 8);
                out[4 * line + 2] = (uints)((octets)(word >> 4 & 0x0f0f0f0f) - 8);
            }
        }
        const void *scales = scales_of(l, first + v * LANES);
        for (i64 g = 0; g < l->width / l->group; g++)
            ((floats *)panel.scales)[2 * g + v] =
                read_scales(at(scales, g * TILE, l->scale_type), l->scale_type);
    }
}

INLINE void expand_lines(const struct layer *l, i64 row, i64 first, i64 count, void *out, i64 stride,
                         i64 lanes, int bits, int type) {
    const uint32_t *words = words_of(l, row) + first * bits / 32 * TILE;
    const void *scales = scales_of(l, row);
    for (i64 k = 0, g = first / l->group; k < count; g++) {
        const floats scale = read_scales(at(scales, g * TILE, l->scale_type), l->scale_type);
        for (const i64 end = least(count, (g + 1) * l->group - first); k < end;
             k += 32 / bits, words += TILE) {
            prefetch(words, AHEAD);
            for_unrolled (int j = 0; j < 32 / bits; j++)
                put(out, (k + j) * stride, lanes, type,
                    codes_of(*(const ints *)words, j, bits) * (1 / CODE_UNIT(bits)) * scale);
        }
    }
}

/* The values of `count` inputs from `first` on, both of which 8 divides, for `lanes` rows from `row` on. */
static void expand(const struct layer *l, i64 row, i64 first, i64 count, void *out, i64 stride, i64 lanes,
                   int type) {
    if (l->bits == 4) expand_lines(l, row, first, count, out, stride, lanes, 4, type);
    else expand_lines(l, row, first, count, out, stride, lanes, 8, type);
}

static void expand_panel(const void *source, float *panel, i64 first, i64 depth, i64 column) {
    const struct layer *l = source;
    if (column + COLUMNS > l->rows) memset(panel, 0, 4 * depth * COLUMNS);
    for (i64 n = 0; n < least(COLUMNS, l->rows - column); n += LANES)
        expand(l, column + n, first, depth, panel + n, COLUMNS, LANES, FP32);
}

/* out (tokens, rows) = x (tokens, width) times the layer. */
struct product {
    const struct layer *layer;
    const void *x;
    void *out;
    i64 tokens, type;
};

static int round_tokens(const void *job, i64 first, i64 end) {
    const struct filling *filling = job;
    const struct product *p = filling->source;
    const i64 width = p->layer->width;
    int8_t *codes = allocate(width);
    if (!codes) return 1;
    for (i64 t = first; t < end; t++) {
        float zero;
        const float scale = round_token(p->layer, at(p->x, t * width, p->type), p->type, codes, &zero);
        set_row(&filling->left, t, codes, scale, zero);
    }
    free(codes);
    return 0;
}

static int many_tokens(const struct product *p) {
    const struct layer *l = p->layer;
    if (l->activations == FLOAT_INPUT)
        return multiply_floats((struct float_left){p->x, p->tokens, l->width, 1},
                               (struct float_right){expand_panel, l, l->rows}, l->width, p->out);
    const struct filling filling = {new_left(p->tokens, l->width), p};
    if (fill_left(round_tokens, &filling, p->tokens, l->width)) return 1;
    return multiply(filling.left, (struct right){fill_from_tiles, l, l->rows, l->group / 4, l->bits}, p->out,
                    p->type);
}

struct few_tokens {
    struct product p;
    const struct token *tokens;
};

static int run_tiles(const void *job, i64 first, i64 end) {
    const struct product p = ((const struct few_tokens *)job)->p;
    const i64 rows = p.layer->rows;
    float y[TILE];
    for (i64 row = first * TILE; row < end * TILE; row += TILE)
        for (i64 t = 0; t < p.tokens; t++) {
            packed_rows(p.layer, ((const struct few_tokens *)job)->tokens + t, row, y);
            for (i64 n = 0; n < TILE; n += LANES)
                put(p.out, t * rows + row + n, rows - row - n, p.type, *(floats *)(y + n));
        }
    return 0;
}

EXPORTED hwqat_packed_product(const struct product *p) {
    const struct layer *l = p->layer;
    if (p->tokens > FEW_TOKENS && (l->activations != FLOAT_INPUT || p->type == FP32)) return many_tokens(p);
    struct token *tokens = allocate(p->tokens * (sizeof *tokens + 4 * l->width));
    if (!tokens) return 1;
    for (i64 t = 0; t < p->tokens; t++)
        tokens[t] = prepare_token(l, at(p->x, t * l->width, p->type), p->type,
                                  (float *)(tokens + p->tokens) + t * l->width);
    const struct few_tokens job = {*p, tokens};
    const int failed = in_parallel_by_size(run_tiles, &job, pieces(l->rows, TILE), TILE * l->width);
    free(tokens);
    return failed;
}

/* The dequantized weight, transposed: (width, rows). */
struct expansion {
    const struct layer *layer;
    void *out;
    i64 type;
};

static int expand_rows(const void *job, i64 first, i64 end) {
    const struct expansion *e = job;
    const struct layer *l = e->layer;
    for (i64 row = first * LANES; row < end * LANES; row += LANES)
        expand(l, row, 0, l->width, at(e->out, row, e->type), l->rows, l->rows - row, e->type);
    return 0;
}

EXPORTED hwqat_packed_expand(const struct expansion *e) {
    return in_parallel_by_size(expand_rows, e, pieces(e->layer->rows, LANES), LANES * e->layer->width);
}
