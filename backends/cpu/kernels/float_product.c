/* An fp32 matrix times one of floats, or for the exact gradients one of codes. The codes are expanded a
 * panel at a time, in cache, where a library's matmul would need them all written out first. */
#include "float_product.h"

#include "threads.h"
#include "transpose.h"

/* A tile is ROWS by COLUMNS. A pass takes DEPTH terms of each sum, and a task at most HEIGHT rows, so that
 * they stay in cache over all its panels. */
#if LANES == 16
#define ROWS 8
#define DEPTH 384
#define HEIGHT 320
#else
#define ROWS 6
#define DEPTH 576
#define HEIGHT 576
#endif
#define PITCH (DEPTH + 2) /* between strips, so that they fall into different sets of the cache */
#define SPAN (DEPTH + 16) /* likewise between rows that are copied */

INLINE void add_term(floats sums[ROWS][VECTORS], const float *a, i64 down, const float *panel) {
    if (LANES == 16)
        for_unrolled (int v = 0; v < VECTORS; v++) prefetch(panel, 4 * (8 * COLUMNS + v * LANES));
    for_unrolled (int r = 0; r < ROWS; r++)
        for_unrolled (int v = 0; v < VECTORS; v++)
            sums[r][v] = accumulate(sums[r][v], splat(a[r * down]), ((const floats *)panel)[v]);
}

/* `a` has ROWS rows, `down` apart, whose terms lie `across` apart. */
INLINE void tile(float *out, i64 width, i64 rows, i64 columns, const float *a, i64 down, i64 across,
                 const float *panel, i64 depth, int add) {
    floats sums[ROWS][VECTORS];
    for_unrolled (int r = 0; r < ROWS; r++)
        for_unrolled (int v = 0; v < VECTORS; v++) sums[r][v] = splat(0);
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS && v * LANES < columns; v++)
            __builtin_prefetch(out + r * width + v * LANES, 1);
    i64 k = 0;
    /* The rows of the next tile are too many short runs for the hardware's prefetcher. */
    for (; LANES == 8 && across == 1 && k + 16 <= depth; k += 16) {
        for_unrolled (int r = 0; r < ROWS; r++) prefetch(a, 4 * (k + (ROWS + r) * down));
        for_unrolled (int i = 0; i < 16; i++) add_term(sums, a + k + i, down, panel + (k + i) * COLUMNS);
    }
    for (; k < depth; k++) add_term(sums, a + k * across, down, panel + k * COLUMNS);
    if (rows == ROWS && columns >= COLUMNS) {
        for_unrolled (int r = 0; r < ROWS; r++)
            for_unrolled (int v = 0; v < VECTORS; v++) {
                floats *place = (floats *)(out + r * width) + v;
                if (add) sums[r][v] += *place;
                *place = sums[r][v];
            }
        return;
    }
    float held[ROWS][COLUMNS];
    for_unrolled (int r = 0; r < ROWS; r++)
        for_unrolled (int v = 0; v < VECTORS; v++) ((floats *)held[r])[v] = sums[r][v];
    for (i64 r = 0; r < rows; r++)
        for (i64 i = 0, n = least(columns, COLUMNS); n > 0; i += LANES, n -= LANES) {
            floats sum = *(floats *)(held[r] + i);
            if (add) sum += get(out, r * width + i, n, FP32);
            put(out, r * width + i, n, FP32, sum);
        }
}

/* Copy `count` rows of a into strips of (depth, ROWS), with zeros after the last. */
static void make_strips(float *strips, const float *a, i64 down, i64 across, i64 count, i64 depth) {
    const i64 whole = down == 1 ? count / ROWS * ROWS : 0;
    for (i64 k = 0; k < depth; k++) {
        for (i64 row = 0; row < whole; row += ROWS) {
            __builtin_prefetch(a + least(k + 4, depth - 1) * across + row);
            memcpy(strips + row * PITCH + k * ROWS, a + k * across + row, 4 * ROWS);
        }
        for (i64 row = whole; row < padded(count, ROWS); row++)
            strips[row / ROWS * ROWS * PITCH + k * ROWS + row % ROWS] =
                row < count ? a[row * down + k * across] : 0;
    }
}

/* One pass over all of `out`: `depth` terms from `first` on. */
struct pass {
    struct float_left a;
    struct float_right b;
    float *out, *memory;
    i64 first, depth, height, blocks, threads;
    i64 *taken; /* the panels of each block that any thread has begun */
};

#define MEMORY (DEPTH * COLUMNS + SPAN * HEIGHT) /* of a thread */

/* Take panels of this block until none is left. */
static void run_block(const struct pass *p, i64 block, float *panel) {
    const i64 width = p->b.width, depth = p->depth, count = least(p->height, p->a.rows - block * p->height);
    const i64 whole = p->a.across == 1 ? count / ROWS * ROWS : 0; /* rows that need no strips */
    /* Rows a multiple of 4 KB apart would crowd into a few sets of the cache. */
    const int copies = LANES < 16 && p->a.down % 1024 == 0 && width > 4 * COLUMNS;
    const float *a = p->a.values + block * p->height * p->a.down + p->first * p->a.across;
    float *out = p->out + block * p->height * width, *rows = panel + DEPTH * COLUMNS;
    float *strips = rows + whole * SPAN;
    for (i64 c, done = 0; (c = COLUMNS * take(p->taken + block)) < width; done++) {
        if (!done) {
            for (i64 row = 0; copies && row < whole; row++)
                memcpy(rows + row * SPAN, a + row * p->a.down, 4 * depth);
            make_strips(strips, a + whole * p->a.down, p->a.down, p->a.across, count - whole, depth);
        }
        p->b.fill(p->b.source, panel, p->first, depth, c);
        const float *from = copies ? rows : a;
        const i64 down = copies ? SPAN : p->a.down;
        for (i64 row = 0; row < whole; row += ROWS)
            tile(out + row * width + c, width, ROWS, width - c, from + row * down, down, 1, panel, depth,
                 p->first > 0);
        for (i64 row = whole; row < count; row += ROWS)
            tile(out + row * width + c, width, least(ROWS, count - row), width - c,
                 strips + (row - whole) * PITCH, 1, ROWS, panel, depth, p->first > 0);
    }
}

/* Each starts at a block of its own and then helps the others, since shared cores are never equally fast. */
static int run_blocks(const void *job, i64 me, i64 end) {
    const struct pass *p = job;
    (void)end;
    for (i64 turn = 0; turn < p->blocks; turn++)
        run_block(p, (me * p->blocks / p->threads + turn) % p->blocks, p->memory + me * MEMORY);
    return 0;
}

int multiply_floats(struct float_left a, struct float_right b, i64 depth, float *out) {
    const i64 threads = least(thread_count(), pieces(a.rows * b.width * depth, 16 * TASK_SIZE));
    /* Threads that share a block each make its strips, so where there are strips each gets a block. */
    const i64 most = LANES < 16 && a.across != 1 ? least(HEIGHT, 96 * pieces(a.rows, 96 * threads)) : HEIGHT;
    const i64 height = padded(pieces(a.rows, pieces(a.rows, most)), ROWS), blocks = pieces(a.rows, height);
    const i64 step = padded(pieces(depth, pieces(depth, DEPTH)), 8);
    struct pass p = {
        a, b, out, allocate(4 * MEMORY * threads), 0, 0, height, blocks, threads, allocate(8 * blocks)};
    int failed = !p.memory || !p.taken;
    for (; !failed && p.first < depth; p.first += step) {
        p.depth = least(step, depth - p.first);
        memset(p.taken, 0, 8 * blocks);
        failed = in_parallel(run_blocks, &p, threads, 1);
    }
    free(p.memory), free(p.taken);
    return failed;
}

/* out (rows, width) = a (rows, depth) times b (depth, width). */
struct matmul {
    struct float_left a;
    float *out;
    i64 depth, width;
    const float *b;
    i64 down, across; /* b's strides, of which one is 1 */
};

static void copy_panel(const void *source, float *panel, i64 first, i64 depth, i64 column) {
    const struct matmul *m = source;
    const i64 columns = least(COLUMNS, m->width - column), down = m->down;
    const float *b = m->b + first * down + column * m->across;
    if (m->across != 1) {
        if (columns < COLUMNS) memset(panel, 0, 4 * depth * COLUMNS);
        transpose_words(panel, COLUMNS, b, m->across, columns, depth);
        return;
    }
    for (i64 k = 0; k < depth; k++, b += down, panel += COLUMNS) {
        prefetch(b, 4 * (2 * COLUMNS - 1));
        for_unrolled (int v = 0; v < VECTORS; v++)
            ((floats *)panel)[v] = get(b, v * LANES, columns - v * LANES, FP32);
    }
}

EXPORTED hwqat_matmul(const struct matmul *m) {
    return multiply_floats(m->a, (struct float_right){copy_panel, m, m->width}, m->depth, m->out);
}

/* The same, where b is codes, with a scale for each group of a row and any zero point for each row. */
struct coded {
    struct float_left a;
    float *out;
    i64 depth, width;
    const int8_t *codes;
    const float *scales, *zeros;
    i64 groups;
};

static void expand_panel(const void *source, float *panel, i64 first, i64 depth, i64 column) {
    const struct coded b = *(const struct coded *)source;
    const i64 width = b.width, groups = b.groups, group = width / groups;
    i64 own[VECTORS]; /* the group of each vector, or -1 if it spans several */
    for (int v = 0; v < VECTORS; v++) {
        const i64 start = least(column + v * LANES, width - 1), last = least(start + LANES, width) - 1;
        own[v] = start / group == last / group ? start / group : -1;
    }
    if (LANES < 16 && column + COLUMNS <= width &&
        column % group + COLUMNS <= group) { /* as nearly all are */
        const int8_t *codes = b.codes + first * width + column;
        for (i64 k = first; k < first + depth; k++, codes += width, panel += COLUMNS) {
            const float zero = b.zeros ? b.zeros[k] : 0, scale = b.scales[k * groups + own[0]];
            prefetch(codes, 16 * width), prefetch(b.scales, 4 * ((k + 16) * groups + own[0]));
            for_unrolled (int v = 0; v < VECTORS; v++)
                ((floats *)panel)[v] = (widen(codes + v * LANES, INT8) - zero) * scale;
        }
        return;
    }
    for (i64 k = first; k < first + depth; k++, panel += COLUMNS) {
        const floats zero = splat(b.zeros ? b.zeros[k] : 0);
        __builtin_prefetch(b.codes + k * width + least(column + 2 * COLUMNS - 1, width - 1), 0, 2);
        for_unrolled (int v = 0; v < VECTORS; v++) {
            const i64 start = column + v * LANES;
            floats scale = splat(b.scales[k * groups + (own[v] < 0 ? 0 : own[v])]);
            if (own[v] < 0)
                for (int n = 0; n < least(LANES, width - start); n++)
                    scale[n] = b.scales[k * groups + (start + n) / group];
            ((floats *)panel)[v] = (get(b.codes, k * width + start, width - start, INT8) - zero) * scale;
        }
    }
}

EXPORTED hwqat_float_product(const struct coded *m) {
    return multiply_floats(m->a, (struct float_right){expand_panel, m, m->width}, m->depth, m->out);
}
