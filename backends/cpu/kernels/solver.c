/* Calibration's scale search and column loop. hwqat/kernels/solver.py defines both. */
#include "threads.h"
#include "transpose.h"

#define STRIP 4 /* vectors of outputs that go through the column loop together */

/* A grid's levels. Without `borders` they are consecutive integers. */
struct levels {
    const float *values, *borders;
    i64 count;
};

INLINE floats nearest_level(floats x, const struct levels *levels, int consecutive) {
    floats found = splat(levels->values[0]);
    if (consecutive) return nearest(smaller(larger(x, found), splat(levels->values[levels->count - 1])));
    for (i64 i = 1; i < levels->count; i++)
        found = choose(x > levels->borders[i - 1], splat(levels->values[i]), found);
    return found;
}

/* `count` groups in all, `across` in a row and `height` rows in a matrix. */
struct search {
    const float *groups, *importance, *scales, *zeros;
    float *sums;
    i64 count, across, height, size, candidates, fit;
    struct levels levels;
};

/* Each lane has a group of its own, so that no sum runs across a vector. */
INLINE void try_candidates(const struct search *s, const floats *x, const floats *shares, i64 first, int fit,
                           int consecutive) {
    const struct levels levels = s->levels;
    for (i64 c = 0, left = s->count - first; c < s->candidates; c++) {
        const i64 place = c * s->count + first;
        const floats inverse = 1 / first_lanes(get(s->scales, place, left, FP32), left, 1);
        const floats zero = s->zeros ? get(s->zeros, place, left, FP32) : splat(0);
        floats sums[5] = {0};
        for (i64 i = 0; i < s->size; i++) {
            const floats units = x[i] * inverse + zero, code = nearest_level(units, &levels, consecutive);
            const floats residual = units - code, weighted = residual * shares[i];
            sums[0] = madd(weighted, residual, sums[0]);
            if (!fit) continue;
            const floats weighted_code = code * shares[i];
            sums[1] = madd(weighted, code, sums[1]), sums[2] = madd(weighted_code, code, sums[2]);
            sums[3] += weighted, sums[4] += weighted_code;
        }
        for_unrolled (int n = 0; n < 5; n++)
            if (fit || !n) put(s->sums, n * s->candidates * s->count + place, left, FP32, sums[n]);
    }
}

static int search_vectors(const void *job, i64 first, i64 end) {
    const struct search *s = job;
    floats *x = allocate(2 * s->size * sizeof *x), *shares = x + s->size;
    if (!x) return 1;
    memset(x, 0, 2 * s->size * sizeof *x);
    for (i64 group = first * LANES; group < end * LANES; group += LANES) {
        const i64 lanes = least(LANES, s->count - group);
        transpose_words(x, LANES, s->groups + group * s->size, s->size, lanes, s->size);
        for (i64 n = 0, some; n < lanes; n += some) { /* as far as the end of each row */
            const i64 row = (group + n) / s->across, place = (group + n) % s->across;
            const float *own = s->importance + (row / s->height * s->across + place) * s->size;
            some = least(lanes - n, s->across - place);
            transpose_words((float *)shares + n, LANES, own, s->size, some, s->size);
        }
        if (s->levels.borders) try_candidates(s, x, shares, group, s->fit, 0);
        else if (s->fit) try_candidates(s, x, shares, group, 1, 1);
        else try_candidates(s, x, shares, group, 0, 1);
    }
    free(x);
    return 0;
}

EXPORTED hwqat_residual_sums(const struct search *s) {
    return in_parallel_by_size(search_vectors, s, pieces(s->count, LANES), LANES * s->size * s->candidates);
}

struct columns {
    const float *target;
    float *moved;
    const float *feed, *scales, *zeros;
    float *errors;
    i64 matrices, inputs, outputs;
    struct levels levels;
};

static int round_strips(const void *job, i64 first, i64 end) {
    const struct columns c = *(const struct columns *)job;
    const i64 strips = pieces(c.outputs, STRIP * LANES);
    floats(*errors)[STRIP] = allocate(c.inputs * sizeof *errors);
    if (!errors) return 1;
    for (i64 task = first; task < end; task++)
        for (i64 j = 0, output = task % strips * STRIP * LANES; j < c.inputs; j++) {
            const i64 input = task / strips * c.inputs + j;
            floats sums[STRIP] = {0};
            for (i64 i = 0; i < j; i++)
                for_unrolled (int v = 0; v < STRIP; v++)
                    sums[v] = madd(splat(c.feed[input * c.inputs + i]), errors[i][v], sums[v]);
            for_unrolled (int v = 0; v < STRIP; v++) {
                const i64 place = input * c.outputs + output + v * LANES,
                          left = c.outputs - output - v * LANES;
                const floats moved = get(c.moved, place, left, FP32) + sums[v];
                const floats scale = first_lanes(get(c.scales, place, left, FP32), left, 1);
                const floats zero = c.zeros ? get(c.zeros, place, left, FP32) : splat(0);
                const floats code = nearest_level(moved * (1 / scale) + zero, &c.levels, !c.levels.borders);
                errors[j][v] = get(c.target, place, left, FP32) - (code - zero) * scale;
                put(c.moved, place, left, FP32, moved), put(c.errors, place, left, FP32, errors[j][v]);
            }
        }
    free(errors);
    return 0;
}

EXPORTED hwqat_round_columns(const struct columns *c) {
    const i64 tasks = c->matrices * pieces(c->outputs, STRIP * LANES);
    return in_parallel_by_size(round_strips, c, tasks, STRIP * LANES * c->inputs);
}
