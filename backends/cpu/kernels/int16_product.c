/* A product of float matrices in 16-bit integers, which x86 multiplies twice as fast as fp32.
 *
 * A line is a row of the left operand or a column of the right one. Each run of a line's terms is scaled to
 * the length LENGTH, so by the Cauchy-Schwarz inequality no sum of products can overflow 32 bits. */
#include <math.h>

#include "threads.h"
#include "transpose.h"

#define LENGTH 32760.f
#define RUN 256                    /* the most terms under one scale */
#define PASS (8 * RUN)             /* the most terms that are packed at once */
#define LINES (2 * LANES)          /* of a panel */
#define ROWS (LANES == 16 ? 8 : 4) /* of a tile, which is as wide as a panel */
#define GROUP 4                    /* the most panels that a task packs for itself */
#define LEAST_SQUARE 1e-36f        /* outweighs the squares that underflow */

/* One of the two strides is 1. */
struct operand {
    const void *values;
    i64 lines, line_stride, term_stride, type;
};

/* out (a.lines, b.lines) = a times b, with each term of both times any `factors`. Without a's values, a is b
 * and the panels above the diagonal are left alone. */
struct product {
    struct operand a, b;
    const float *factors;
    float *out;
    i64 depth, add;
};

/* A panel holds, for each run, the lines' scales and then a word of two terms for each line and pair. Within
 * 2 * LANES terms, term i is paired with term i + LANES. */
struct pass {
    struct product p;
    i64 first, depth, run, panel_words;
    int holds_a; /* the smaller operand is packed whole, and the other by the task that needs it */
    int32_t *held;
    i64 group, *taken;
};

INLINE ints paired(floats low, floats high, floats scale) {
    const floats shift = splat(0x1.8p23f); /* which leaves the nearest integer in the lowest bits */
    return (ints)(((uints)madd(low, scale, shift) & 0xffff) | (uints)madd(high, scale, shift) << 16);
}

INLINE ints add_pairs(ints sum, ints a, ints b) {
#if LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif LANES == 8
    /* As assembly, because GCC would reorder an unrolled loop's additions, and run out of registers. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
#else
    const ints lows = ((ints)((uints)a << 16) >> 16) * ((ints)((uints)b << 16) >> 16);
    return (ints)((uints)sum + (uints)lows + (uints)((a >> 16) * (b >> 16)));
#endif
}

/* Pack one run of lines whose terms are neighbours. */
INLINE void pack_lines(int32_t *to, const void *from, i64 stride, i64 lines, i64 terms, const float *factors,
                       int type) {
    const i64 room = padded(terms, 2 * LANES);
    float values[RUN];
    int32_t words[LINES][RUN / 2];
    for (i64 line = 0; line < lines; line++) {
        floats squares[2] = {splat(LEAST_SQUARE), splat(LEAST_SQUARE)};
        for (i64 k = 0; k < room; k += 2 * LANES)
            for_unrolled (int v = 0; v < 2; v++) {
                const i64 i = k + v * LANES;
                floats x = get(from, line * stride + i, terms - i, type);
                if (LANES == 16 || !v) prefetch(from, size_of(type) * ((line + 4) * stride + i));
                if (factors) x *= get(factors, i, terms - i, FP32);
                *(floats *)(values + i) = x, squares[v] = madd(x, x, squares[v]);
            }
        const float length = sqrtf(sum_of(squares[0] + squares[1])), scale = length / LENGTH;
        memcpy(to + line, &scale, 4);
        for (i64 k = 0; k < room; k += 2 * LANES)
            *(ints *)(words[line] + k / 2) =
                paired(*(floats *)(values + k), *(floats *)(values + k + LANES), splat(LENGTH / length));
    }
    for (i64 line = lines; line < LINES; line++) to[line] = 0, memset(words[line], 0, 2 * room);
    transpose_words(to + LINES, LINES, words, RUN / 2, LINES, room / 2);
}

/* Pack one run of lines that are neighbours themselves. */
INLINE void pack_terms(int32_t *to, const void *from, i64 stride, i64 lines, i64 terms, const float *factors,
                       int type) {
    const i64 room = padded(terms, 2 * LANES);
    floats values[RUN][2], squares[2] = {splat(LEAST_SQUARE), splat(LEAST_SQUARE)};
    for (i64 k = 0; k < terms; k++)
        for_unrolled (int v = 0; v < 2; v++) {
            floats x = get(from, k * stride + v * LANES, lines - v * LANES, type);
            prefetch(from, size_of(type) * (k * stride + LINES + v * LANES));
            if (factors) x *= factors[k];
            values[k][v] = x, squares[v] = madd(x, x, squares[v]);
        }
    memset(values + terms, 0, (room - terms) * sizeof *values);
    for (int v = 0; v < 2; v++) {
        floats length;
        for (int n = 0; n < LANES; n++) length[n] = sqrtf(squares[v][n]);
        ((floats *)to)[v] = length / LENGTH;
        const floats scale = LENGTH / length;
        for (i64 k = 0; k < room; k += 2 * LANES)
            for (i64 i = 0; i < LANES; i++)
                ((ints *)to)[2 * (1 + k / 2 + i) + v] = paired(values[k + i][v], values[k + i + LANES][v], scale);
    }
}

static void pack(int32_t *to, const struct pass *s, const struct operand *x, i64 panel) {
    const i64 lines = least(LINES, x->lines - panel * LINES);
    for (i64 k = 0; k < s->depth; k += s->run, to += LINES * (1 + s->run / 2)) {
        const i64 first = s->first + k, terms = least(s->run, s->depth - k);
        const void *from = at(x->values, panel * LINES * x->line_stride + first * x->term_stride, x->type);
        const float *factors = s->p.factors ? s->p.factors + first : NULL;
        if (x->term_stride != 1 && x->type == FP32)
            pack_terms(to, from, x->term_stride, lines, terms, factors, FP32);
        else if (x->term_stride != 1) pack_terms(to, from, x->term_stride, lines, terms, factors, BF16);
        else if (x->type == FP32) pack_lines(to, from, x->line_stride, lines, terms, factors, FP32);
        else pack_lines(to, from, x->line_stride, lines, terms, factors, BF16);
    }
}

/* Add one run's sums for the ROWS lines from `a` on. */
INLINE void tile(floats out[ROWS][2], const int32_t *a, const int32_t *b, i64 pairs) {
    ints sums[ROWS][2];
    for_unrolled (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = (ints){0};
    const int32_t *left = a + LINES, *right = b + LINES;
    for (i64 k = 0; k < pairs; k += 4, left += 4 * LINES, right += 4 * LINES)
        for_unrolled (int i = 0; i < 4; i++) {
            const ints columns[2] = {((const ints *)right)[2 * i], ((const ints *)right)[2 * i + 1]};
            for_unrolled (int r = 0; r < ROWS; r++) {
                const ints row = left[i * LINES + r] - (ints){0};
                for_unrolled (int v = 0; v < 2; v++) sums[r][v] = add_pairs(sums[r][v], row, columns[v]);
            }
        }
    for_unrolled (int r = 0; r < ROWS; r++) {
        float scale;
        memcpy(&scale, a + r, 4);
        for_unrolled (int v = 0; v < 2; v++)
            out[r][v] = madd(to_floats(sums[r][v]) * scale, ((const floats *)b)[v], out[r][v]);
    }
}

static void multiply_panels(const struct pass *s, const int32_t *a, i64 row, const int32_t *b, i64 column) {
    const i64 width = s->p.b.lines, rows = least(LINES, s->p.a.lines - row), columns = width - column;
    float *out = s->p.out + row * width + column;
    floats sums[LINES][2] = {0};
    for (i64 r = 0; r < rows; r++)
        for_unrolled (int v = 0; v < 2; v++) prefetch(out, 4 * (r * width + v * (LINES - 1)));
    for (i64 k = 0, place = 0; k < s->depth; k += s->run, place += LINES * (1 + s->run / 2))
        for (i64 r = 0; r < rows; r += ROWS)
            tile(sums + r, a + place + r, b + place, padded(least(s->run, s->depth - k), 2 * LANES) / 2);
    for (i64 r = 0; r < rows; r++)
        for_unrolled (int v = 0; v < 2; v++) {
            const i64 i = r * width + v * LANES, count = columns - v * LANES;
            if (s->p.add || s->first) sums[r][v] += get(out, i, count, FP32);
            put(out, i, count, FP32, sums[r][v]);
        }
}

static int pack_held(const void *job, i64 first, i64 end) {
    const struct pass *s = job;
    for (i64 panel = first; panel < end; panel++)
        pack(s->held + panel * s->panel_words, s, s->holds_a ? &s->p.a : &s->p.b, panel);
    return 0;
}

static int run_tasks(const void *job, i64 me, i64 end) {
    const struct pass *s = job;
    const struct operand *own = s->holds_a ? &s->p.b : &s->p.a, *other = s->holds_a ? &s->p.a : &s->p.b;
    const i64 panels = pieces(own->lines, LINES), words = s->panel_words;
    int32_t *room = allocate(4 * GROUP * words);
    (void)me, (void)end;
    if (!room) return 1;
    /* From the last panel to the first, since a triangle's last rows are its longest. */
    for (i64 last; (last = panels - s->group * take(s->taken)) > 0;) {
        const i64 first = last - least(last, s->group);
        const int32_t *packed = own->values ? room : s->held + first * words;
        for (i64 i = first; own->values && i < last; i++) pack(room + (i - first) * words, s, own, i);
        for (i64 j = 0; j < pieces(other->lines, LINES); j++)
            for (i64 i = first; i < last; i++) {
                const int32_t *mine = packed + (i - first) * words, *held = s->held + j * words;
                if (s->holds_a) multiply_panels(s, held, j * LINES, mine, i * LINES);
                else if (own->values || j <= i) multiply_panels(s, mine, i * LINES, held, j * LINES);
            }
    }
    free(room);
    return 0;
}

EXPORTED hwqat_int16_product(const struct product *p) {
    const i64 step = padded(pieces(p->depth, pieces(p->depth, PASS)), 2 * LANES);
    const i64 run = padded(pieces(step, pieces(step, RUN)), 2 * LANES);
    const i64 words = pieces(step, run) * LINES * (1 + run / 2);
    const int holds_a = p->a.lines < p->b.lines;
    const i64 held = pieces(least(p->a.lines, p->b.lines), LINES);
    const i64 others = pieces(holds_a ? p->b.lines : p->a.lines, LINES);
    i64 taken;
    struct pass s = {*p,      0,
                     0,       run,
                     words,   holds_a,
                     allocate(4 * held * words), least(GROUP, pieces(others, 12 * thread_count())),
                     &taken};
    int failed = !s.held;
    for (; !failed && s.first < p->depth; s.first += step) {
        s.depth = least(step, p->depth - s.first), taken = 0;
        failed = in_parallel_by_size(pack_held, &s, held, LINES * s.depth) ||
                 on_all_threads(run_tasks, &s, others);
    }
    free(s.held);
    return failed;
}
