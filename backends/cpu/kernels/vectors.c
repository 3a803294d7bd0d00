/* Rounding to a codebook of vectors. hwqat/kernels/solver.py defines it.
 *
 * The entries' halves take few different patterns. So each pattern's loss is found once, and an entry then
 * costs one comparison. Each lane has a group of its own. */
#include "threads.h"

#define RUN 8
#define MOST_WEIGHTS 32 /* in a group */
#define MOST_LEVELS 16
#define MOST_PATTERNS 256 /* as a pattern's number rides in the lowest byte of its loss */
#define STRIP 2           /* vectors that are searched together */

enum { FREE, EVEN, NONE };

/* `patterns` are `half` ranks among the `levels`. The entries that begin with pattern p end with the patterns
 * `seconds[starts[p]]` up to `seconds[starts[p + 1]]`, which are padded to a multiple of 4 by repeats. */
struct codebook {
    const float *levels;
    const uint8_t *patterns, *seconds;
    const int32_t *starts;
    i64 level_count, pattern_count, half, signs;
};

struct vectors {
    const float *groups, *importance, *feed;
    float *codes, *losses;
    i64 batch, size, count;
    struct codebook book;
};

typedef floats strip[STRIP];

/* Replaces the weights of one entry in `x` by the nearest entry. */
INLINE void search(const struct codebook *book, const int half, strip *x, const float *shares) {
    strip by_level[RUN][MOST_LEVELS], endings[MOST_PATTERNS], best;
    ints chosen[STRIP];
    for (int j = 0; j < 2 * half; j++)
        for (i64 n = 0; n < book->level_count; n++)
            for_unrolled (int v = 0; v < STRIP; v++) {
                const floats gap = x[j][v] - book->levels[n];
                /* The first bound turns a NaN into a number, and the second keeps a loss from being subnormal. */
                by_level[j][n][v] = larger(smaller(gap * gap * shares[j], splat(1e30f)), splat(1e-30f));
            }
    for (int p = 0; p < book->pattern_count; p++)
        for_unrolled (int v = 0; v < STRIP; v++) {
            floats loss = by_level[half][book->patterns[p * half]][v];
            for_unrolled (int j = 1; j < half; j++) loss += by_level[half + j][book->patterns[p * half + j]][v];
            endings[p][v] = (floats)(((ints)loss & ~255) | p);
        }
    for_unrolled (int v = 0; v < STRIP; v++) best[v] = splat(1e38f), chosen[v] = (ints){0};
    for (int p = 0; p < book->pattern_count; p++) {
        const uint8_t *second = book->seconds + book->starts[p], *end = book->seconds + book->starts[p + 1];
        if (second == end) continue;
        strip ending;
        for_unrolled (int v = 0; v < STRIP; v++) ending[v] = splat(1e38f);
        for (; second < end; second += 4)
            for_unrolled (int v = 0; v < STRIP; v++)
                ending[v] = smaller(ending[v], smaller(smaller(endings[second[0]][v], endings[second[1]][v]),
                                                       smaller(endings[second[2]][v], endings[second[3]][v])));
        for_unrolled (int v = 0; v < STRIP; v++) {
            floats loss = ending[v];
            for_unrolled (int j = 0; j < half; j++) loss += by_level[j][book->patterns[p * half + j]][v];
            const ints pair = ((ints)ending[v] & 255) | p << 8;
            chosen[v] = (ints)choose(loss < best[v], (floats)pair, (floats)chosen[v]);
            best[v] = smaller(loss, best[v]);
        }
    }
    for (int v = 0; v < STRIP; v++)
        for (int lane = 0; lane < LANES; lane++) {
            const uint8_t *first = book->patterns + (chosen[v][lane] >> 8) * half,
                          *second = book->patterns + (chosen[v][lane] & 255) * half;
            for_unrolled (int j = 0; j < half; j++)
                x[j][v][lane] = book->levels[first[j]], x[half + j][v][lane] = book->levels[second[j]];
        }
}

/* Gives the sign bits that the codes of a run get. */
INLINE void choose_signs(i64 rule, strip *moved, const float *shares, int v, ints *signs) {
    ints odd = {0}, weakest = {0};
    floats least_pull = splat(1e38f);
    for (int j = 0; j < RUN; j++) {
        signs[j] = (moved[j][v] < 0) & (rule == NONE ? 0 : INT32_MIN), odd ^= signs[j];
        const floats pull = magnitude(moved[j][v]) * shares[j];
        weakest = (ints)choose(pull < least_pull, (floats)(j - (ints){0}), (floats)weakest);
        least_pull = smaller(pull, least_pull);
    }
    for (int j = 0; rule == EVEN && j < RUN; j++) signs[j] ^= odd & (weakest == j);
}

static void round_strip(const struct vectors *job, i64 item, i64 column) {
    const struct codebook *book = &job->book;
    const i64 size = job->size, count = job->count, first = item * size * count + column;
    strip errors[MOST_WEIGHTS], moved[RUN], x[RUN], losses = {0};
    ints signs[STRIP][RUN];
    for (i64 run = 0; run < size; run += RUN) {
        const float *shares = job->importance + item * size + run;
        for (int v = 0; v < STRIP; v++) {
            for (i64 j = 0, left = count - column - v * LANES; j < RUN; j++) {
                floats sum = errors[run + j][v] = get(job->groups, first + (run + j) * count + v * LANES, left, FP32);
                for (i64 i = 0; job->feed && i < run; i++)
                    sum = madd(splat(job->feed[(item * size + run + j) * size + i]), errors[i][v], sum);
                moved[j][v] = sum;
            }
            choose_signs(book->signs, moved, shares, v, signs[v]);
            for (int j = 0; j < RUN; j++) x[j][v] = (floats)((ints)moved[j][v] ^ signs[v][j]);
        }
        if (book->half == 4) search(book, 4, x, shares);
        else
            for (int j = 0; j < RUN; j += 4) search(book, 2, x + j, shares + j);
        for (int v = 0; v < STRIP; v++)
            for (i64 j = 0, left = count - column - v * LANES; j < RUN; j++) {
                const floats code = (floats)((ints)x[j][v] ^ signs[v][j]), gap = moved[j][v] - code;
                losses[v] = madd(gap * gap, splat(shares[j]), losses[v]), errors[run + j][v] -= code;
                put(job->codes, first + (run + j) * count + v * LANES, left, FP32, code);
            }
    }
    for (int v = 0; v < STRIP; v++)
        put(job->losses, item * count + column + v * LANES, count - column - v * LANES, FP32, losses[v]);
}

static int round_strips(const void *job, i64 first, i64 end) {
    const i64 strips = pieces(((const struct vectors *)job)->count, STRIP * LANES);
    for (i64 task = first; task < end; task++) round_strip(job, task / strips, task % strips * STRIP * LANES);
    return 0;
}

EXPORTED hwqat_round_vectors(const struct vectors *job) {
    const i64 tasks = job->batch * pieces(job->count, STRIP * LANES);
    return in_parallel_by_size(round_strips, job, tasks, STRIP * LANES * job->size * RUN);
}
