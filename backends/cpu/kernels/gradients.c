/* The exact gradients: an fp32 matrix times one of codes. The codes are expanded a panel at a time, in
 * cache, where a library's matmul would need them all written out first. */
#include "vector.h"

#define ROWS (LANES == 16 ? 8 : 4) /* of a tile, which is 3 vectors wide */
#define COLUMNS (3 * LANES)
#define DEPTH 384   /* terms of a sum that one pass takes */
#define PITCH (DEPTH + 2) /* between strips, so that they fall into different sets of the cache */
#define HEIGHT 320  /* rows a task at most, so that they stay in cache over all its panels */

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
        UNROLL for (int v = 0; v < 3; v++) {
            const i64 start = column + v * LANES;
            floats scale = splat(b->scales[k * groups + (own[v] < 0 ? 0 : own[v])]);
            if (own[v] < 0)
                for (int n = 0; n < least(LANES, width - start); n++) scale[n] = b->scales[k * groups + (start + n) / group];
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
        UNROLL for (int v = 0; v < 3; v++) __builtin_prefetch(panel + 8 * COLUMNS + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < 3; v++) sums[r][v] = accumulate(sums[r][v], splat(a[r * down]), ((const floats *)panel)[v]);
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < 3; v++) {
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
            strips[row / ROWS * ROWS * PITCH + k * ROWS + row % ROWS] = row < count ? a[row * down + k * across] : 0;
    }
}

static void task(float *out, const float *a, i64 down, i64 across, i64 count, const struct coded *b, i64 column,
                 i64 end, float *panel, float *strips) {
    const i64 step = pieces(b->depth, pieces(b->depth, DEPTH)), width = b->width;
    const i64 direct = across == 1 ? count / ROWS * ROWS : 0; /* rows that are read where they lie */
    for (i64 first = 0; first < b->depth; first += step) {
        const i64 depth = least(step, b->depth - first);
        make_strips(strips, a + direct * down + first * across, down, across, count - direct, depth);
        for (i64 c = column; c < end; c += COLUMNS) {
            expand_panel(panel, b, first, depth, c);
            for (i64 row = 0; row < direct; row += ROWS)
                tile(out + row * width + c, width, ROWS, width - c, a + row * down + first, down, 1, panel, depth, first > 0);
            for (i64 row = direct; row < count; row += ROWS)
                tile(out + row * width + c, width, least(ROWS, count - row), width - c, strips + (row - direct) * PITCH, 1,
                     ROWS, panel, depth, first > 0);
        }
    }
}

/* out (rows, width) = a (rows, depth) times the codes (depth, width). With `transposed`, a lies as (depth, rows). */
int hwqat_float_product(const float *a, const int8_t *codes, const float *scales, const float *zeros, float *out,
                        i64 rows, i64 depth, i64 width, i64 groups, i64 transposed, i64 threads) {
    const struct coded b = {codes, scales, zeros, depth, width, groups};
    const i64 down = transposed ? 1 : depth, across = transposed ? rows : 1;
    /* Few rows go to every thread, each with its own columns. Many go in as many blocks as keep all busy. */
    const i64 fewest = pieces(rows, HEIGHT), parts = fewest < threads ? pieces(threads, fewest) : 1;
    const i64 height = padded(pieces(rows, parts > 1 ? fewest : padded(fewest, threads)), ROWS);
    const i64 blocks = pieces(rows, height), span = padded(pieces(width, parts), COLUMNS);
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *panel = allocate(4 * (DEPTH * COLUMNS + PITCH * HEIGHT));
        failed = !panel;
#pragma omp for schedule(dynamic) nowait
        for (i64 number = 0; number < blocks * parts; number++) {
            const i64 row = number / parts * height, column = number % parts * span;
            if (panel && column < width)
                task(out + row * width, a + row * down, down, across, least(height, rows - row), &b, column,
                     least(column + span, width), panel, panel + DEPTH * COLUMNS);
        }
        free(panel);
    }
    return failed;
}
