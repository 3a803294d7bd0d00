/* The exact gradients: an fp32 matrix times one of codes. The codes are expanded a panel at a time, in
 * cache, where a library's matmul would need them all written out first. */
#include "vector.h"

#define ROWS (LANES == 16 ? 8 : 4) /* of a tile, which is 3 vectors wide */
#define COLUMNS (3 * LANES)
#define DEPTH 384         /* terms of a sum that one pass takes */
#define PITCH (DEPTH + 2) /* between strips, so that they fall into different sets of the cache */
#define HEIGHT 320        /* rows a task at most, so that they stay in cache over all its panels */

/* (depth, width) codes, with a scale for each group of a row, and any zero point for each row. */
struct coded {
    const int8_t *codes;
    const float *scales, *zeros;
    i64 depth, width, groups;
};

static void expand_panel(float *panel, const struct coded *b, i64 first, i64 depth, i64 column) {
    const i64 width = b->width, groups = b->groups, group = width / groups;
    i64 own[3]; /* the group of each vector, or -1 if it spans several */
    for (int v = 0; v < 3; v++) {
        const i64 start = least(column + v * LANES, width - 1), last = least(start + LANES, width) - 1;
        own[v] = start / group == last / group ? start / group : -1;
    }
    for (i64 k = first; k < first + depth; k++, panel += COLUMNS) {
        const floats zero = splat(b->zeros ? b->zeros[k] : 0);
        __builtin_prefetch(b->codes + k * width + least(column + 2 * COLUMNS - 1, width - 1), 0, 2);
        for_unrolled (int v = 0; v < 3; v++) {
            const i64 start = column + v * LANES;
            floats scale = splat(b->scales[k * groups + (own[v] < 0 ? 0 : own[v])]);
            if (own[v] < 0)
                for (int n = 0; n < least(LANES, width - start); n++)
                    scale[n] = b->scales[k * groups + (start + n) / group];
            ((floats *)panel)[v] = (get(b->codes, k * width + start, width - start, INT8) - zero) * scale;
        }
    }
}

/* `a` has ROWS rows, `down` apart, whose terms lie `across` apart. */
INLINE void tile(float *out, i64 width, i64 rows, i64 columns, const float *a, i64 down, i64 across,
                 const float *panel, i64 depth, int add) {
    floats sums[ROWS][3] = {0};
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 3 && v * LANES < columns; v++) __builtin_prefetch(out + r * width + v * LANES, 1);
    for (i64 k = 0; k < depth; k++, a += across, panel += COLUMNS) {
        for_unrolled (int v = 0; v < 3; v++) prefetch(panel, 4 * (8 * COLUMNS + v * LANES));
        for_unrolled (int r = 0; r < ROWS; r++)
            for_unrolled (int v = 0; v < 3; v++)
                sums[r][v] = accumulate(sums[r][v], splat(a[r * down]), ((const floats *)panel)[v]);
    }
    for_unrolled (int r = 0; r < ROWS; r++)
        for_unrolled (int v = 0; v < 3; v++) {
            if (r >= rows) continue;
            const i64 i = r * width + v * LANES, count = columns - v * LANES;
            if (add) sums[r][v] += get(out, i, count, FP32);
            put(out, i, count, FP32, sums[r][v]);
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

/* A thread's part of one pass: `depth` terms from `first` on, for `count` rows of a and of out. */
struct pass {
    float *out, *panel, *strips;
    const float *a;
    i64 down, across, count, first, depth;
};

/* Take panels of this block until none is left. `taken` counts them for all threads. */
static void run_block(struct pass p, const struct coded *b, i64 *taken) {
    const i64 width = b->width,
              direct = p.across == 1 ? p.count / ROWS * ROWS : 0; /* rows read where they lie */
    const float *a = p.a + p.first * p.across;
    for (i64 c, done = 0; (c = COLUMNS * __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < width; done++) {
        if (!done) make_strips(p.strips, a + direct * p.down, p.down, p.across, p.count - direct, p.depth);
        expand_panel(p.panel, b, p.first, p.depth, c);
        for (i64 row = 0; row < direct; row += ROWS)
            tile(p.out + row * width + c, width, ROWS, width - c, a + row * p.down, p.down, 1, p.panel,
                 p.depth, p.first > 0);
        for (i64 row = direct; row < p.count; row += ROWS)
            tile(p.out + row * width + c, width, least(ROWS, p.count - row), width - c,
                 p.strips + (row - direct) * PITCH, 1, ROWS, p.panel, p.depth, p.first > 0);
    }
}

/* out (rows, width) = a (rows, depth) times the codes (depth, width). With `transposed`, a lies as (depth,
 * rows). */
int hwqat_float_product(const float *a, const int8_t *codes, const float *scales, const float *zeros,
                        float *out, i64 rows, i64 depth, i64 width, i64 groups, i64 transposed, i64 threads) {
    const struct coded b = {codes, scales, zeros, depth, width, groups};
    const i64 down = transposed ? 1 : depth, across = transposed ? rows : 1,
              each = DEPTH * COLUMNS + PITCH * HEIGHT;
    const i64 height = padded(pieces(rows, pieces(rows, HEIGHT)), ROWS), blocks = pieces(rows, height);
    const i64 passes = pieces(depth, DEPTH), step = pieces(depth, passes);
    float *memory = allocate(4 * each * threads);
    i64 *taken = calloc(passes * blocks, sizeof *taken), joined = 0;
    if (!memory || !taken) return free(memory), free(taken), 1;
#pragma omp parallel num_threads(threads)
    {
        /* Each starts at a block of its own and then helps the others, since shared cores are never equally
         * fast. */
        const i64 me = __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED);
        float *panel = memory + me * each;
        for (i64 first = 0; first < depth; first += step) {
            for (i64 turn = 0; turn < blocks; turn++) {
                const i64 block = (me * blocks / threads + turn) % blocks, row = block * height;
                const struct pass p = {
                    out + row * width,
                    panel,
                    panel + DEPTH * COLUMNS,
                    a + row * down,
                    down,
                    across,
                    least(height, rows - row),
                    first,
                    least(step, depth - first),
                };
                run_block(p, &b, taken + first / step * blocks + block);
            }
#pragma omp barrier
        }
    }
    free(memory), free(taken);
    return 0;
}
