/* A product of float matrices whose operands are rounded to integers of 16 or 8 bits, which x86 multiplies
 * two or four times as fast as fp32.
 *
 * A line is a row of the left operand or a column of the right one. Each run of a line's terms has a scale.
 * Where a sum could overflow, that scale bounds the run's length, and so by the Cauchy-Schwarz inequality
 * the sum of any two runs' products. */
#include <math.h>

#include "dot.h"
#include "threads.h"
#include "transpose.h"

#define RUN_16 256 /* the most terms under one scale */
#define RUN_8 64
#define PASS 2048                  /* the most terms that are packed at once */
#define LINES (2 * LANES)          /* of a panel */
#define ROWS (LANES == 16 ? 8 : 4) /* of a tile, which is as wide as a panel */
#define GROUP 4                    /* the most panels that a task packs for itself */
#define TINY 1e-18f                /* its square outweighs the squares that underflow */

/* The greatest length of a run, which leaves room for rounding. At 8 bits it applies only to AVX2, which sums
 * each half of a word's terms in 16 bits, and two products of LARGEST_8 must not saturate there either. */
#define LENGTH_16 32760.f
#define LENGTH_8 178.f
#ifdef SATURATING_DOT
#define LARGEST_16 16380.f /* so that two terms add up in 16 bits; see add_pairs */
#define LARGEST_8 90
#define ZERO_8 90 /* what the right operand's codes have added */
#else
#define LARGEST_8 127
#define ZERO_8 BIAS
#endif

/* One of the two strides is 1. If `values` is null, it is `packed` already. */
struct operand {
    const void *values;
    int32_t *packed;
    i64 lines, line_stride, term_stride, type;
};

/* out (a.lines, b.lines) = a times b, with each term of both times any `factors`. With `lower`, the panels
 * above the diagonal are left alone. */
struct product {
    struct operand a, b;
    i64 depth, bits;
    const float *factors;
    void *out;
    i64 type, add, lower;
};

/* A b of type INT8 is (depth, b.lines) codes, and stands for (code - zero) * scale. These two are (depth,
 * groups), and `zeros` may be null. LANES divides the size of a group, unless there is only one. */
struct codes {
    const float *scales, *zeros;
    i64 groups;
};

/* For each run, a panel has a row of scales, a row of the values that sums start from, and then rows of
 * words, each with the next 2 or 4 terms of a line. */
struct layout {
    i64 pass, run, run_words, panel_words;
};

static struct layout layout_of(const struct product *p) {
    const i64 pass = padded(pieces(p->depth, pieces(p->depth, PASS)), RUN_8);
    const i64 run = p->bits == 8 ? RUN_8 : padded(pieces(pass, pieces(pass, RUN_16)), 16);
    const i64 run_words = LINES * (2 + run * p->bits / 32);
    return (struct layout){pass, run, run_words, pieces(pass, run) * run_words};
}

struct pass {
    struct product p;
    struct codes codes;
    struct layout layout;
    i64 first, depth;
    int holds_a; /* one operand is packed whole, and the other by the task that needs it */
    int32_t *held;
    i64 group;
    struct shares *shares;
};

/* Copy some lines' terms into (terms, LINES) floats. */
INLINE void read_run(floats to[][2], const struct operand *x, const void *from, i64 lines, i64 terms,
                     int type) {
    if (x->term_stride != 1) {
        for (i64 k = 0; k < terms; k++)
            for_unrolled (int v = 0; v < 2; v++) {
                to[k][v] = get(from, k * x->term_stride + v * LANES, lines - v * LANES, type);
                prefetch(from, size_of(type) * (k * x->term_stride + LINES + v * LANES));
            }
        return;
    }
    float rows[LINES][RUN_16 + 16];
    for (i64 line = 0; line < lines; line++)
        for (i64 k = 0; k < terms; k += LANES) {
            *(floats *)(rows[line] + k) = get(from, line * x->line_stride + k, terms - k, type);
            prefetch(from, size_of(type) * (line * x->line_stride + terms + k));
        }
    if (lines < LINES) memset(to, 0, terms * sizeof *to);
    transpose_words(to, LINES, rows, RUN_16 + 16, lines, terms);
}

/* The same for b's codes, from its line `column` and its term `first` on. */
INLINE void expand_run(floats to[][2], const struct pass *s, i64 column, i64 first, i64 terms) {
    const struct codes c = s->codes;
    const i64 width = s->p.b.lines;
    const i64 groups[2] = {column * c.groups / width, least(column + LANES, width - 1) * c.groups / width};
    for (i64 k = 0; k < terms; k++)
        for_unrolled (int v = 0; v < 2; v++) {
            const i64 line = column + v * LANES, g = (first + k) * c.groups + groups[v];
            const floats codes = get(s->p.b.values, (first + k) * width + line, width - line, INT8);
            to[k][v] = (codes - splat(c.zeros ? c.zeros[g] : 0)) * splat(c.scales[g]);
        }
}

INLINE floats root(floats x) {
    for (int n = 0; n < LANES; n++) x[n] = sqrtf(x[n]);
    return x;
}

/* x * inverse + zero, rounded to an integer in the lowest bits. */
INLINE uints rounded(floats x, floats inverse, float zero) {
    return (uints)madd(x, inverse, splat(0x1.8p23f + zero));
}

/* These two write every second vector of a run's rows, from every second vector of x. */
INLINE void round_to_16(ints *to, const floats *x, i64 terms) {
    floats squares[4] = {splat(TINY * TINY)};
    ints top = {0}, start = {0};
    for (i64 k = 0; k < terms; k += 4)
        for_unrolled (int i = 0; i < 4; i++)
            top = greater(top, x[2 * (k + i)]), squares[i] = madd(x[2 * (k + i)], x[2 * (k + i)], squares[i]);
    floats scale = root(squares[0] + squares[1] + squares[2] + squares[3]) / LENGTH_16;
#ifdef SATURATING_DOT
    scale = larger((floats)top / LARGEST_16, scale);
#endif
    const floats inverse = 1 / scale;
    for (i64 k = 0; k < terms; k += 4) {
        for_unrolled (int i = 0; i < 4; i += 2)
            to[4 + k + i] = (ints)((rounded(x[2 * (k + i)], inverse, 0) & 0xffff) |
                                   rounded(x[2 * (k + i) + 2], inverse, 0) << 16);
#ifdef SATURATING_DOT
        start -= (ints)_mm256_madd_epi16((__m256i)to[4 + k], (__m256i)to[6 + k]);
#endif
    }
    to[0] = (ints)scale, to[2] = start;
}

INLINE void round_to_8(ints *to, const floats *x, i64 terms, int is_right) {
    floats squares[4] = {splat(TINY * TINY), splat(0), splat(TINY * TINY)};
    ints top = (ints)splat(TINY), biases = {0};
    for (i64 k = 0; k < terms; k += 4)
        for_unrolled (int i = 0; i < 4; i++)
            top = greater(top, x[2 * (k + i)]), squares[i] = madd(x[2 * (k + i)], x[2 * (k + i)], squares[i]);
    floats scale = (floats)top / LARGEST_8;
#ifdef SATURATING_DOT
    scale = larger(root(larger(squares[0] + squares[1], squares[2] + squares[3])) / LENGTH_8, scale);
#endif
    const floats inverse = 1 / scale;
    for (i64 k = 0; k < terms; k += 4) {
        uints word = {0};
        for_unrolled (int i = 0; i < 4; i++)
            word |= (rounded(x[2 * (k + i)], inverse, is_right ? ZERO_8 : 0) & 255) << 8 * i;
        to[4 + k / 2] = (ints)word;
#ifdef SATURATING_DOT
        biases = (ints)_mm256_sub_epi16((__m256i)biases,
                                        _mm256_maddubs_epi16(_mm256_set1_epi8(ZERO_8), (__m256i)word));
#else
        biases -= dot((ints){0}, (ints){0} + (int32_t)BIASED, (ints)word, 0);
#endif
    }
    to[0] = (ints)scale, to[2] = biases;
}

static void pack(int32_t *to, const struct pass *s, int is_right, i64 panel) {
    const struct operand *x = is_right ? &s->p.b : &s->p.a;
    const i64 lines = least(LINES, x->lines - panel * LINES);
    floats values[RUN_16][2];
    for (i64 k = 0; k < s->depth; k += s->layout.run, to += s->layout.run_words) {
        const i64 first = s->first + k, terms = least(s->layout.run, s->depth - k), room = padded(terms, 16);
        const void *from = at(x->values, panel * LINES * x->line_stride + first * x->term_stride, x->type);
        if (x->type == INT8) expand_run(values, s, panel * LINES, first, terms);
        else if (x->type == FP32) read_run(values, x, from, lines, terms, FP32);
        else read_run(values, x, from, lines, terms, BF16);
        memset(values + terms, 0, (room - terms) * sizeof *values);
        for (i64 i = 0; s->p.factors && i < terms; i++)
            for_unrolled (int v = 0; v < 2; v++) values[i][v] *= s->p.factors[first + i];
        for (int v = 0; v < 2; v++)
            if (s->p.bits == 16) round_to_16((ints *)to + v, values[0] + v, room);
            else round_to_8((ints *)to + v, values[0] + v, room, is_right);
    }
}

/* sum + the products of each word's terms. */
INLINE ints add_terms(ints sum, ints left, ints right, int bits) {
#ifdef SATURATING_DOT
    if (bits == 8) return short_dot(sum, right, left);
#else
    if (bits == 8) return dot(sum, right, left, 0);
#endif
#if LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
#elif LANES == 8
    /* As assembly, because GCC would reorder an unrolled loop's additions, and run out of registers. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)left, (__m256i)right)));
    return sum;
#else
    const ints lows = ((ints)((uints)left << 16) >> 16) * ((ints)((uints)right << 16) >> 16);
    return sum + lows + (left >> 16) * (right >> 16);
#endif
}

#ifdef SATURATING_DOT
/* Add two words' products by Winograd's inner product: (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1.
 *
 * The sums start from minus the last two, and may wrap on the way. That takes as many instructions as the
 * plain products, but half as many multiplications, for which AMD before Zen 3 has only one unit. */
INLINE void add_pairs(ints sums[ROWS][2], const int32_t *a, const ints *b) {
    const ints columns[4] = {b[0], b[1], b[2], b[3]};
    for_unrolled (int r = 0; r < ROWS; r++) {
        const __m256i first = _mm256_set1_epi32(a[r]), second = _mm256_set1_epi32(a[LINES + r]);
        for_unrolled (int v = 0; v < 2; v++)
            sums[r][v] = add_terms(sums[r][v], (ints)_mm256_add_epi16(first, (__m256i)columns[2 + v]),
                                   (ints)_mm256_add_epi16(second, (__m256i)columns[v]), 16);
    }
}
#endif

/* Add one run's sums for the ROWS lines from `a` on. */
INLINE void tile(floats out[ROWS][2], const int32_t *a, const ints *b, i64 words, int bits) {
    ints sums[ROWS][2];
    for_unrolled (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = a[LINES + r] - (ints){0};
    i64 k = 2;
#ifdef SATURATING_DOT
    for_unrolled (int r = 0; bits == 16 && r < ROWS; r++) sums[r][0] += b[2], sums[r][1] += b[3];
    for (; bits == 16 && k < 2 + words; k += 4)
        for_unrolled (int i = 0; i < 4; i += 2) add_pairs(sums, a + (k + i) * LINES, b + 2 * (k + i));
#endif
    for (; k < 2 + words; k += 4)
        for_unrolled (int i = 0; i < 4; i++) {
            const ints columns[2] = {b[2 * (k + i)], b[2 * (k + i) + 1]};
            for_unrolled (int r = 0; r < ROWS; r++) {
                const ints row = a[(k + i) * LINES + r] - (ints){0};
                for_unrolled (int v = 0; v < 2; v++)
                    sums[r][v] = add_terms(sums[r][v], row, columns[v], bits);
            }
        }
    for_unrolled (int r = 0; r < ROWS; r++)
        for_unrolled (int v = 0; v < 2; v++) {
            const floats sum = to_floats(bits == 8 ? widened(sums[r][v]) : sums[r][v]);
            out[r][v] = madd(sum * (floats)(a[r] - (ints){0}), (floats)b[v], out[r][v]);
        }
}

INLINE void multiply_panels(const struct pass *s, const int32_t *a, i64 row, const int32_t *b, i64 column,
                            int bits, i64 ahead) {
    const i64 width = s->p.b.lines, rows = least(LINES, s->p.a.lines - row), run = s->layout.run;
    const int type = s->p.type, adds = s->p.add || s->first;
    void *out = at(s->p.out, row * width + column, type);
    floats sums[LINES][2];
    for (i64 r = 0; r < LINES; r++)
        for_unrolled (int v = 0; v < 2; v++)
            sums[r][v] = splat(0), prefetch(out, size_of(type) * (r * width + v * (LINES - 1)));
    for (i64 k = 0; k < s->depth; k += run, a += s->layout.run_words, b += s->layout.run_words)
        for (i64 r = 0; r < rows; r += ROWS) {
            const i64 share = 4 * s->layout.run_words * ROWS / LINES;
            for (i64 i = 0; ahead && i < share; i += 64) prefetch(b, ahead + r / ROWS * share + i);
            if (bits == 8 && k + RUN_8 <= s->depth) tile(sums + r, a + r, (const ints *)b, RUN_8 / 4, 8);
            else
                tile(sums + r, a + r, (const ints *)b, padded(least(run, s->depth - k), 16) * bits / 32,
                     bits);
        }
    for (i64 r = 0; r < rows; r++)
        for_unrolled (int v = 0; v < 2; v++) {
            const i64 i = r * width + v * LANES, count = width - column - v * LANES;
            if (adds) sums[r][v] += get(out, i, count, type);
            put(out, i, count, type, sums[r][v]);
        }
}

static int pack_held(const void *job, i64 first, i64 end) {
    const struct pass *s = job;
    for (i64 panel = first; panel < end; panel++)
        pack(s->held + panel * s->layout.panel_words, s, !s->holds_a, panel);
    return 0;
}

/* The packed panels of b for this pass. */
static int32_t *packed_panels(const struct pass *s) {
    return s->p.b.packed + s->first / s->layout.pass * pieces(s->p.b.lines, LINES) * s->layout.panel_words;
}

static int run_tasks(const void *job, i64 me, i64 end) {
    const struct pass *s = job;
    const struct operand *own = s->holds_a ? &s->p.b : &s->p.a, *other = s->holds_a ? &s->p.a : &s->p.b;
    const i64 panels = pieces(own->lines, LINES), words = s->layout.panel_words;
    int32_t *room = allocate(4 * GROUP * words);
    (void)end;
    if (!room) return 1;
    for (i64 task; (task = s->group * take_own_first(s->shares, me)) >= 0;) {
        const i64 count = least(s->group, panels - task);
        const i64 first = s->p.lower ? panels - task - count : task; /* a triangle's longest rows first */
        const int32_t *packed = own->values ? room : packed_panels(s) + first * words;
        for (i64 i = 0; own->values && i < count; i++) pack(room + i * words, s, s->holds_a, first + i);
        for (i64 j = 0; j < pieces(other->lines, LINES); j++)
            for (i64 i = first; i < first + count; i++) {
                const int32_t *mine = packed + (i - first) * words, *held = s->held + j * words;
                const int32_t *a = s->holds_a ? held : mine, *b = s->holds_a ? mine : held;
                const i64 row = LINES * (s->holds_a ? j : i), column = LINES * (s->holds_a ? i : j);
                if (s->p.lower && column > row) continue;
                /* Packed panels come from memory, so the next is fetched while one is first read. */
                const i64 ahead = !own->values && j == 0 ? 4 * words : 0;
                if (s->p.bits == 8) multiply_panels(s, a, row, b, column, 8, ahead);
                else multiply_panels(s, a, row, b, column, 16, ahead);
            }
    }
    free(room);
    return 0;
}

static int multiply(const struct product *p, struct codes codes) {
    struct shares shares;
    struct pass s = {.p = *p, .codes = codes, .layout = layout_of(p), .shares = &shares};
    s.holds_a = !p->b.values || p->a.lines < p->b.lines;
    const i64 held = pieces(s.holds_a ? p->a.lines : p->b.lines, LINES);
    const i64 others = pieces(s.holds_a ? p->b.lines : p->a.lines, LINES);
    s.held = allocate(4 * held * s.layout.panel_words),
    s.group = least(GROUP, pieces(others, 8 * thread_count()));
    int failed = !s.held;
    for (; !failed && s.first < p->depth; s.first += s.layout.pass) {
        s.depth = least(s.layout.pass, p->depth - s.first), shares = shares_of(pieces(others, s.group));
        failed = in_parallel_by_size(pack_held, &s, held, LINES * s.depth) ||
                 on_all_threads(run_tasks, &s, others);
    }
    free(s.held);
    return failed;
}

EXPORTED hwqat_rounded_product(const struct product *p) { return multiply(p, (struct codes){0}); }

struct product_with_codes {
    struct product p;
    struct codes codes;
};

EXPORTED hwqat_rounded_product_with_codes(const struct product_with_codes *a) {
    return multiply(&a->p, a->codes);
}

/* Fill b.packed from b.values, for many products. If it is null, leave the words that it needs in `out`. */
EXPORTED hwqat_pack_right(const struct product *p) {
    struct pass s = {.p = *p, .layout = layout_of(p)};
    const i64 panels = pieces(p->b.lines, LINES);
    if (!p->b.packed) *(i64 *)p->out = pieces(p->depth, s.layout.pass) * panels * s.layout.panel_words;
    for (; p->b.packed && s.first < p->depth; s.first += s.layout.pass) {
        s.depth = least(s.layout.pass, p->depth - s.first), s.held = packed_panels(&s);
        if (in_parallel_by_size(pack_held, &s, panels, LINES * s.depth)) return 1;
    }
    return 0;
}
