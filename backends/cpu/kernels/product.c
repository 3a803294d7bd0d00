#include "product.h"

#include "transpose.h"

#if defined(SATURATING_DOT)
#include "tile_avx2.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "tile_i8mm.h"
#else
#include "tile.h"
#endif

#define ROWS_A_TASK 528 /* enough to pay for filling a panel, and few enough to stay in cache */

struct left new_left(i64 rows, i64 width) {
    const i64 lines = pieces(width, 4), all = padded(rows, STRIP);
    struct left left = {.words = allocate(4 * all * (lines + 3)), .rows = rows, .lines = lines};
    if (!left.words) return left;
    left.zero = (int32_t *)left.words + all * lines;
    left.factor = (float *)left.zero + all, left.shift = left.factor + all;
    memset(row_of(&left, all - STRIP), BIAS, 4 * STRIP * lines);
    for (i64 row = 0; row < all; row++) left.zero[row] = BIAS, left.shift[row] = 0;
    return left;
}

void set_row(const struct left *left, i64 row, const void *codes, float factor, float zero) {
    uint32_t *words = row_of(left, row), word;
    for (i64 line = 0, lines = left->lines; line < lines; line++) {
        memcpy(&word, (const int8_t *)codes + 4 * line, 4);
        words[line * STRIP] = word ^ BIASED;
    }
    left->factor[row] = factor, left->zero[row] = BIAS + (zero == zero ? (int32_t)zero : 0);
}

INLINE void strip_times_panel(const struct task *t, i64 row, i64 group_lines, int small, int whole_groups) {
    const struct left *left = t->left;
    const i64 lines = left->lines, rows = least(STRIP, left->rows - row), columns = t->columns - t->column;
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2 && v * LANES < columns; v++)
            __builtin_prefetch(at(t->out, (row + r) * t->columns + t->column + v * LANES, t->type), 1);

    floats totals[STRIP][2];
    for_unrolled (int r = 0; r < STRIP; r++) totals[r][0] = totals[r][1] = splat(0);
    for (i64 line = 0, g = 0; line < lines; line += group_lines, g++) {
        ints sums[STRIP][2];
        for_unrolled (int r = 0; r < STRIP; r++) sums[r][0] = sums[r][1] = (ints){0};
        sum_group(sums, t, row, g, line, whole_groups ? group_lines : least(group_lines, lines - line),
                  small);
        for_unrolled (int r = 0; r < STRIP; r++)
            for_unrolled (int v = 0; v < 2; v++)
                totals[r][v] = accumulate(totals[r][v], to_floats(sums[r][v]),
                                          ((const floats *)t->panel.scales)[2 * g + v]);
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

struct product {
    const struct left *left;
    struct right right;
    void *out;
    int type, small;
    i64 panels, height;
    struct shares *shares;
};

static int run_tasks(const void *job, i64 me, i64 end) {
    const struct product *p = job;
    const struct right *right = &p->right;
    const i64 lines = p->left->lines, groups = p->left->groups;
    uint32_t *memory = allocate(4 * PANEL * (lines + 2 * groups));
    (void)end;
    if (!memory) return 1;
    const struct panel panel = {memory, (float *)memory + PANEL * lines};
    int32_t *minus_sums = (int32_t *)panel.scales + PANEL * groups;
    for (i64 number; (number = take_own_first(p->shares, me)) >= 0;) {
        const i64 column = number % p->panels * PANEL, row = number / p->panels * p->height;
        if (column + PANEL > right->columns) memset(panel.words, 0, 4 * PANEL * lines);
        for (i64 i = 0; i < PANEL * groups; i++) panel.scales[i] = 1;
        right->fill(right->source, column, panel);
        sum_groups(panel.words, lines, right->group_lines, minus_sums);
        arrange_panel(panel.words, lines, p->small);
        const struct task task = {p->left, panel,  minus_sums, column, right->columns, right->group_lines,
                                  p->out,  p->type};
        run_rows(&task, row, least(row + p->height, p->left->rows), p->small);
    }
    free(memory);
    return 0;
}

int multiply(struct left left, struct right right, void *out, int type) {
    const i64 panels = pieces(right.columns, PANEL), blocks = pieces(left.rows, ROWS_A_TASK);
    const i64 height = padded(pieces(left.rows, blocks), STRIP);
    /* Whether a group's codes sum in 16 bits. */
    const int small = right.bits <= 4 && 8 * 4 * right.group_lines < 1 << 15;
    struct shares shares = shares_of(blocks * panels);
    const struct product p = {&left, right, out, type, small, panels, height, &shares};
    left.groups = pieces(left.lines, right.group_lines);
    const int failed =
        arrange_left(&left, right.group_lines, small) || on_all_threads(run_tasks, &p, shares.tasks);
    free(left.words), free(left.splits);
    return failed;
}

/* out (tokens, rows) = x (tokens, width) times a weight of (rows, width), both as codes. 8 divides a group.
 */
struct forward {
    const int8_t *x;
    const float *x_scales, *x_zeros;
    const int8_t *codes;
    const float *scales;
    void *out;
    i64 tokens, rows, width, groups, bits, type;
};

static void fill_from_rows(const void *source, i64 first, struct panel panel) {
    const struct forward *f = source;
    const i64 count = least(PANEL, f->rows - first);
    transpose_words(panel.words, PANEL, f->codes + first * f->width, f->width / 4, count, f->width / 4);
    transpose_words(panel.scales, PANEL, f->scales + first * f->groups, f->groups, count, f->groups);
}

static int set_tokens(const void *job, i64 first, i64 end) {
    const struct filling *filling = job;
    const struct forward *f = filling->source;
    for (i64 t = first; t < end; t++)
        set_row(&filling->left, t, f->x + t * f->width, f->x_scales[t], f->x_zeros[t]);
    return 0;
}

EXPORTED hwqat_integer_product(const struct forward *f) {
    const struct filling filling = {new_left(f->tokens, f->width), f};
    if (fill_left(set_tokens, &filling, f->tokens, f->width)) return 1;
    const struct right right = {fill_from_rows, f, f->rows, f->width / f->groups / 4, f->bits};
    return multiply(filling.left, right, f->out, f->type);
}
