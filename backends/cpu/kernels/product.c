#include "product.h"

#define ROWS_A_TASK (88 * STRIP) /* enough to pay for filling a panel, and few enough to stay in cache */

struct left new_left(i64 rows, i64 width) {
    const i64 lines = pieces(width, 4), all = padded(rows, STRIP);
    struct left left = {.words = allocate(4 * all * (lines + 3)), .rows = rows, .lines = lines};
    if (!left.words) return left;
    left.zero = (int32_t *)left.words + all * lines;
    left.factor = (float *)left.zero + all, left.shift = left.factor + all;
    memset(row_of(&left, all - STRIP), 0, 4 * STRIP * lines);
    for (i64 row = 0; row < all; row++) left.zero[row] = 128, left.shift[row] = 0;
    return left;
}

void set_row(const struct left *left, i64 row, const void *codes, float factor, float zero) {
    uint32_t *words = row_of(left, row), word;
    for (i64 line = 0, lines = left->lines; line < lines; line++) {
        memcpy(&word, (const int8_t *)codes + 4 * line, 4);
        words[line * STRIP] = word ^ UNSIGNED;
    }
    left->factor[row] = factor, left->zero[row] = 128 + (zero == zero ? (int32_t)zero : 0);
}

struct task {
    const struct left *left;
    struct panel panel;
    const int32_t *minus_sums; /* (groups, PANEL): minus the sum of each group's codes */
    i64 column, columns, group_lines;
    void *out;
    int type;
};

/* Add `lines` lines of a strip times those of a panel to the sums. */
INLINE void add_lines(ints sums[STRIP][2], const uint32_t *strip, const uint32_t *panel, i64 lines,
                      int small) {
#if LANES == 8
    if (small && lines == 8) { /* 16 products of at most 255 * 8 fit in 16 bits, so they widen only once */
        __m256i narrow[STRIP][2] = {0};

#pragma GCC unroll 1
        for (int line = 0; line < 8; line++)
            for_unrolled (int r = 0; r < STRIP; r++)
                for_unrolled (int v = 0; v < 2; v++) {
                    const ints u = four_bytes(strip + line * STRIP + r),
                               s = ((const ints *)panel)[2 * line + v];
                    narrow[r][v] =
                        _mm256_add_epi16(narrow[r][v], _mm256_maddubs_epi16((__m256i)u, (__m256i)s));
                }
        for_unrolled (int r = 0; r < STRIP; r++)
            for_unrolled (int v = 0; v < 2; v++)
                sums[r][v] += (ints)_mm256_madd_epi16(narrow[r][v], _mm256_set1_epi16(1));
        return;
    }
#endif
    for (i64 line = 0; line < lines; line++, strip += STRIP, panel += PANEL) {
        const ints one = *(const ints *)panel, other = *(const ints *)(panel + LANES);
        for_unrolled (int r = 0; r < STRIP; r++) {
            const ints codes = four_bytes(strip + r);
            sums[r][0] = dot(sums[r][0], codes, one, small);
            sums[r][1] = dot(sums[r][1], codes, other, small);
        }
    }
}

INLINE void strip_times_panel(const struct task *t, i64 row, i64 group_lines, int small, int whole_groups) {
    const struct left *left = t->left;
    const uint32_t *strip = row_of(left, row);
    const i64 lines = left->lines, rows = least(STRIP, left->rows - row), columns = t->columns - t->column;
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2 && v * LANES < columns; v++)
            __builtin_prefetch(at(t->out, (row + r) * t->columns + t->column + v * LANES, t->type), 1);

    floats totals[STRIP][2] = {0};
    for (i64 line = 0, g = 0; line < lines; line += group_lines, g += PANEL) {
        ints sums[STRIP][2];
        for_unrolled (int r = 0; r < STRIP; r++)
            for_unrolled (int v = 0; v < 2; v++)
                sums[r][v] =
                    times(((const ints *)(t->minus_sums + g))[v], four_bytes(left->zero + row + r), small);
        const i64 count = whole_groups ? group_lines : least(group_lines, lines - line);
        add_lines(sums, strip + line * STRIP, t->panel.words + line * PANEL, count, small);
        for_unrolled (int r = 0; r < STRIP; r++)
            for_unrolled (int v = 0; v < 2; v++)
                totals[r][v] = accumulate(totals[r][v], to_floats(sums[r][v]),
                                          ((const floats *)(t->panel.scales + g))[v]);
    }
    for_unrolled (int r = 0; r < STRIP; r++)
        for_unrolled (int v = 0; v < 2; v++)
            if (r < rows)
                put(t->out, (row + r) * t->columns + t->column + v * LANES, columns - v * LANES, t->type,
                    (totals[r][v] + left->shift[row + r]) * left->factor[row + r]);
}

static void sum_groups(const uint32_t *words, i64 lines, i64 group_lines, int32_t *minus_sums) {
    for (i64 first = 0; first < lines; first += group_lines, minus_sums += PANEL)
        for (int v = 0; v < 2; v++) {
            ints sum = {0};
            for (i64 line = first; line < least(first + group_lines, lines); line++)
                sum = dot(sum, 0x01010101 - (ints){0}, ((const ints *)words)[2 * line + v], 1);
            ((ints *)minus_sums)[v] = -sum;
        }
}

static void run_rows(const struct task *t, i64 row, i64 end, int small) {
    /* The default group is so short that it needs unrolled code. */
    if (small && t->group_lines == 8)
        for (; row < end; row += STRIP) strip_times_panel(t, row, 8, 1, 1);
    else if (small)
        for (; row < end; row += STRIP) strip_times_panel(t, row, t->group_lines, 1, 0);
    else
        for (; row < end; row += STRIP) strip_times_panel(t, row, t->group_lines, 0, 0);
}

int multiply(struct left left, struct right right, void *out, int type, int threads) {
    const i64 groups = pieces(left.lines, right.group_lines), panels = pieces(right.columns, PANEL);
    const i64 blocks = pieces(left.rows, ROWS_A_TASK), height = padded(pieces(left.rows, blocks), STRIP);
    const int small =
        right.bits <= 4 && 8 * 4 * right.group_lines < 1 << 15; /* a group's codes sum in 16 bits */
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        uint32_t *memory = allocate(4 * PANEL * (left.lines + 2 * groups));
        failed = !memory;
#pragma omp for schedule(dynamic) nowait
        for (i64 number = 0; number < blocks * panels; number++) {
            if (!memory) continue;
            const struct panel panel = {memory, (float *)memory + PANEL * left.lines};
            int32_t *minus_sums = (int32_t *)panel.scales + PANEL * groups;
            const i64 column = number % panels * PANEL, row = number / panels * height;
            if (column + PANEL > right.columns) memset(panel.words, 0, 4 * PANEL * left.lines);
            for (i64 i = 0; i < PANEL * groups; i++) panel.scales[i] = 1;
            right.fill(right.source, column, panel);
            sum_groups(panel.words, left.lines, right.group_lines, minus_sums);
            const struct task task = {&left, panel, minus_sums, column, right.columns, right.group_lines,
                                      out,   type};
            run_rows(&task, row, least(row + height, left.rows), small);
        }
        free(memory);
    }
    free(left.words);
    return failed;
}

struct weight {
    const int8_t *codes;
    const float *scales;
    i64 rows, width, groups;
};

static void fill_from_rows(const void *source, i64 first, struct panel panel) {
    const struct weight w = *(const struct weight *)source;
    for (i64 n = 0; n < least(PANEL, w.rows - first); n++) {
        const int8_t *codes = w.codes + (first + n) * w.width;
        for (i64 line = 0; line < w.width / 4; line++)
            memcpy(panel.words + line * PANEL + n, codes + 4 * line, 4);
        for (i64 g = 0; g < w.groups; g++) panel.scales[g * PANEL + n] = w.scales[(first + n) * w.groups + g];
    }
}

/* out (tokens, rows) = x (tokens, width) times a weight of (rows, width), both as codes. 4 divides a group.
 */
int hwqat_integer_product(const int8_t *x, const float *x_scales, const float *x_zeros, const int8_t *codes,
                          const float *scales, void *out, i64 tokens, i64 rows, i64 width, i64 groups,
                          i64 bits, i64 type, i64 threads) {
    const struct left left = new_left(tokens, width);
    if (!left.words) return 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (i64 t = 0; t < tokens; t++) set_row(&left, t, x + t * width, x_scales[t], x_zeros[t]);
    const struct weight weight = {codes, scales, rows, width, groups};
    return multiply(left, (struct right){fill_from_rows, &weight, rows, width / groups / 4, bits}, out, type,
                    threads);
}
