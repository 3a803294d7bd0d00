/* Causal attention. A head's scores exist for only QUERIES queries at a time, and the half that the mask
 * hides is never computed. The arithmetic is fp32 whatever the tensors' type. */
#include <math.h>

#include "heads.h"
#include "layers.h"
#include "threads.h"
#include "transpose.h"

#define ROWS 4                        /* of a matmul's tile */
#define VECTORS (LANES == 16 ? 4 : 2) /* across it */
#define COLUMNS (VECTORS * LANES)
#define QUERIES 32
#define QUERIES_A_TASK 512
#define SHARING 4 /* the most query heads that read a cache's head together */

/* c (m, n) = a (m, k) times b (k, n), or with `add` plus that. a's rows lie `down` apart and its columns
 * `across`. ROWS divides m, and COLUMNS n. */
INLINE void matmul(float *c, i64 c_stride, const float *a, i64 down, i64 across, const float *b, i64 b_stride,
                   i64 m, i64 n, i64 k, int add) {
    for (i64 column = 0; column < n; column += COLUMNS)
        for (i64 row = 0; row < m; row += ROWS) {
            floats sums[ROWS][VECTORS];
            for_unrolled (int r = 0; r < ROWS; r++)
                for_unrolled (int v = 0; v < VECTORS; v++)
                    sums[r][v] = add ? ((floats *)(c + (row + r) * c_stride + column))[v] : splat(0);
            for (i64 i = 0; i < k; i++)
                for_unrolled (int r = 0; r < ROWS; r++)
                    for_unrolled (int v = 0; v < VECTORS; v++)
                        sums[r][v] = accumulate(sums[r][v], splat(a[(row + r) * down + i * across]),
                                                ((const floats *)(b + i * b_stride + column))[v]);
            for_unrolled (int r = 0; r < ROWS; r++)
                for_unrolled (int v = 0; v < VECTORS; v++)
                    ((floats *)(c + (row + r) * c_stride + column))[v] = sums[r][v];
        }
}

/* `count` rows into (room, wide) floats, with zeros beyond them. */
static void read_rows(float *to, i64 room, const void *from, i64 stride, i64 count, const struct shape *s) {
    const i64 size = s->size, wide = padded(size, COLUMNS);
    for (i64 row = 0; row < room; row++)
        for (i64 i = 0; i < wide; i += LANES)
            *(floats *)(to + row * wide + i) =
                get(from, row * stride + i, row < count ? size - i : 0, s->type);
}

static void write_rows(void *to, i64 stride, const float *from, i64 count, const struct shape *s) {
    const i64 size = s->size, wide = padded(size, COLUMNS);
    for (i64 row = 0; row < count; row++)
        for (i64 i = 0; i < size; i += LANES)
            put(to, row * stride + i, size - i, s->type, *(const floats *)(from + row * wide + i));
}

/* (count, wide) rows as (count / COLUMNS, size, COLUMNS): each run of COLUMNS rows transposed. */
static void transpose(float *to, const float *from, i64 count, i64 size) {
    const i64 wide = padded(size, COLUMNS);
    for (i64 first = 0; first < count; first += COLUMNS)
        transpose_words(to + first * size, COLUMNS, from + first * wide, wide, COLUMNS, size);
}

/* scores (QUERIES, seen) = rows (QUERIES, size) times what `transpose` made. */
static void score(float *scores, i64 span, const float *rows, const float *transposed, i64 seen, i64 size) {
    for (i64 first = 0; first < seen; first += COLUMNS)
        matmul(scores + first, span, rows, padded(size, COLUMNS), 1, transposed + first * size, COLUMNS,
               QUERIES, COLUMNS, size, 0);
}

/* out (QUERIES, wide) = weights (QUERIES, seen) times rows (seen, wide), a cache's worth of rows at a time.
 */
static void mix(float *out, const float *weights, i64 span, const float *rows, i64 seen, i64 wide) {
    for (i64 first = 0; first < seen; first += 64)
        matmul(out, wide, weights + first, span, 1, rows + first * wide, wide, QUERIES, wide,
               least(64, seen - first), first > 0);
}

/* sums (seen, wide) += the transpose of weights (QUERIES, seen) times rows (QUERIES, wide). */
static void spread(float *sums, const float *weights, i64 span, const float *rows, i64 seen, i64 wide) {
    matmul(sums, wide, weights, 1, span, rows, wide, seen, wide, QUERIES, 1);
}

/* Turn the first `count` scores into e^(scale * score - shift), and the rest up to `room` into 0. Returns the
 * sum. */
INLINE float exponentiate(float *scores, i64 count, i64 room, float scale, float shift) {
    floats sum = {0};
    for (i64 i = 0; i < room; i += LANES) {
        floats *x = (floats *)(scores + i);
        sum += *x = first_lanes(exponential(madd(*x, splat(scale), splat(-shift))), count - i, 0);
    }
    return sum_of(sum);
}

INLINE float top_score(const float *scores, i64 count) {
    floats top = splat(-INFINITY);
    for (i64 i = 0; i < count; i += LANES)
        top = larger(top, first_lanes(*(const floats *)(scores + i), count - i, -INFINITY));
    return largest_of(top);
}

static int forward_task(const struct heads x[4], float *log_sums, const struct shape *s, i64 batch, i64 head,
                        i64 start) {
    const struct heads *q = x, *k = x + 1, *v = x + 2, *out = x + 3;
    const i64 end = least(start + QUERIES_A_TASK, s->length), all = padded(padded(end, QUERIES), COLUMNS);
    const i64 wide = padded(s->size, COLUMNS), span = all + 16, shared = head / (s->heads / s->kv_heads);
    float *values = allocate(4 * (2 * all * wide + QUERIES * (wide + span)));
    if (!values) return 1;
    float *keys = values + all * wide, *rows = keys + all * wide, *scores = rows + QUERIES * wide;
    read_rows(values, all, head_of(k, batch, shared, 0, s->type), k->stride, end, s);
    transpose(keys, values, all, s->size);
    read_rows(values, all, head_of(v, batch, shared, 0, s->type), v->stride, end, s);
    for (i64 first = start; first < end; first += QUERIES) {
        const i64 count = least(QUERIES, end - first), seen = first + QUERIES;
        float sums[QUERIES];
        read_rows(rows, QUERIES, head_of(q, batch, head, first, s->type), q->stride, count, s);
        score(scores, span, rows, keys, seen, s->size);
        for (i64 r = 0; r < count; r++) {
            const float shift = top_score(scores + r * span, first + r + 1) * (float)s->scale;
            sums[r] = exponentiate(scores + r * span, first + r + 1, seen, s->scale, shift);
            log_sums[first + r] = shift + logf(sums[r]);
        }
        mix(rows, scores, span, values, seen, wide);
        for (i64 r = 0; r < count; r++)
            for (i64 i = 0; i < wide; i += LANES) *(floats *)(rows + r * wide + i) *= 1 / sums[r];
        write_rows(head_of(out, batch, head, first, s->type), out->stride, rows, count, s);
    }
    free(values);
    return 0;
}

struct attention {
    const struct heads *x;
    float *log_sums; /* (batch, heads, length), from the forward pass to the backward one */
    const struct shape *shape;
};

struct tasks {
    struct attention a;
    struct shares *shares;
};

static int forward_tasks(const void *job, i64 me, i64 end) {
    const struct tasks *tasks = job;
    const struct shape *s = tasks->a.shape;
    const i64 parts = pieces(s->length, QUERIES_A_TASK);
    (void)end;
    for (i64 task; (task = take_own_first(tasks->shares, me)) >= 0;) {
        const i64 head = task / parts, part = parts - 1 - task % parts; /* the longest first */
        if (forward_task(tasks->a.x, tasks->a.log_sums + head * s->length, s, head / s->heads,
                         head % s->heads, part * QUERIES_A_TASK))
            return 1;
    }
    return 0;
}

/* x: the queries, keys, values and output. */
EXPORTED hwqat_attention(const struct attention *a) {
    const struct shape *s = a->shape;
    struct shares shares = shares_of(s->batch * s->heads * pieces(s->length, QUERIES_A_TASK));
    return on_all_threads(forward_tasks, &(struct tasks){*a, &shares}, shares.tasks);
}

static int backward_task(const struct heads x[7], const float *log_sums, const struct shape *s, i64 batch,
                         i64 head) {
    const struct heads *q = x, *k = x + 1, *v = x + 2, *grad = x + 3, *grad_q = x + 4, *grad_k = x + 5,
                       *grad_v = x + 6;
    const i64 length = s->length, all = padded(padded(length, QUERIES), COLUMNS), type = s->type;
    const i64 wide = padded(s->size, COLUMNS), span = all + 16, shared = head / (s->heads / s->kv_heads);
    float *keys = allocate(4 * (5 * all * wide + 2 * QUERIES * (wide + span)));
    if (!keys) return 1;
    float *keys_t = keys + all * wide, *values_t = keys_t + all * wide;
    float *key_sums = values_t + all * wide, *value_sums = key_sums + all * wide;
    float *queries = value_sums + all * wide, *grads = queries + QUERIES * wide;
    float *weights = grads + QUERIES * wide, *slopes = weights + QUERIES * span;
    read_rows(keys, all, head_of(v, batch, shared, 0, type), v->stride, length, s);
    transpose(values_t, keys, all, s->size);
    read_rows(keys, all, head_of(k, batch, shared, 0, type), k->stride, length, s);
    transpose(keys_t, keys, all, s->size);
    memset(key_sums, 0, 4 * 2 * all * wide);
    for (i64 first = 0; first < length; first += QUERIES) {
        const i64 count = least(QUERIES, length - first), seen = first + QUERIES;
        read_rows(queries, QUERIES, head_of(q, batch, head, first, type), q->stride, count, s);
        read_rows(grads, QUERIES, head_of(grad, batch, head, first, type), grad->stride, count, s);
        score(weights, span, queries, keys_t, seen, s->size);
        score(slopes, span, grads, values_t, seen, s->size);
        for (i64 r = 0; r < count; r++) {
            floats *weight = (floats *)(weights + r * span), *slope = (floats *)(slopes + r * span),
                   along = {0};
            exponentiate(weights + r * span, first + r + 1, seen, s->scale, log_sums[first + r]);
            for (i64 i = 0; i < seen / LANES; i++) along = madd(weight[i], slope[i], along);
            const float mean = sum_of(along);
            for (i64 i = 0; i < seen / LANES; i++) slope[i] = weight[i] * (slope[i] - mean) * (float)s->scale;
        }
        spread(value_sums, weights, span, grads, seen, wide);
        spread(key_sums, slopes, span, queries, seen, wide);
        mix(queries, slopes, span, keys, seen, wide);
        write_rows(head_of(grad_q, batch, head, first, type), grad_q->stride, queries, count, s);
    }
    write_rows(head_of(grad_k, batch, head, 0, type), grad_k->stride, key_sums, length, s);
    write_rows(head_of(grad_v, batch, head, 0, type), grad_v->stride, value_sums, length, s);
    free(keys);
    return 0;
}

static int backward_tasks(const void *job, i64 me, i64 end) {
    const struct tasks *tasks = job;
    const struct shape *s = tasks->a.shape;
    (void)end;
    for (i64 head; (head = take_own_first(tasks->shares, me)) >= 0;)
        if (backward_task(tasks->a.x, tasks->a.log_sums + head * s->length, s, head / s->heads,
                          head % s->heads))
            return 1;
    return 0;
}

/* x: the queries, keys and values, the output's gradient, and the gradients of the first three. Those of the
 * keys and values have a head for each query head. */
EXPORTED hwqat_attention_backward(const struct attention *a) {
    struct shares shares = shares_of(a->shape->batch * a->shape->heads);
    return on_all_threads(backward_tasks, &(struct tasks){*a, &shares}, shares.tasks);
}

/* The keys and values that some query heads share. `next` are the keys that will be read after these. */
struct cache {
    const void *keys, *values, *next;
    i64 length, stride;
};

/* `count` heads at once, so that the cache is read once for all. Their queries and outputs lie `wide` apart,
 * and their scores length + LANES. */
INLINE void attend_as(const float *queries, struct cache c, i64 size, int type, int count, float scale,
                      float *scores, float *out) {
    const i64 wide = padded(size, COLUMNS), span = c.length + LANES, line = 64 / size_of(type);
    for (i64 t = 0; t < c.length; t++) {
        floats sums[SHARING] = {0};
        for (i64 i = 0; i < size; i += LANES) {
            if (i % line == 0) __builtin_prefetch(at(c.values, t * c.stride + i, type), 0, 2);
            const floats key = get(c.keys, t * c.stride + i, size - i, type);
            for_unrolled (int h = 0; h < count; h++)
                sums[h] = madd(get(queries + h * wide, i, size - i, FP32), key, sums[h]);
        }
        for_unrolled (int h = 0; h < count; h++) scores[h * span + t] = sum_of(sums[h]);
    }
    float totals[SHARING];
    for (int h = 0; h < count; h++) {
        float *own = scores + h * span;
        memset(own + c.length, 0, 4 * LANES);
        totals[h] = exponentiate(own, c.length, c.length, scale, top_score(own, c.length) * scale);
    }
    const int vectors = count == 1 ? 4 : VECTORS;
    for (i64 first = 0; first < size; first += vectors * LANES) {
        floats sums[SHARING][4] = {0};
        for (i64 t = 0; t < c.length; t++)
            for_unrolled (int v = 0; v < vectors; v++) {
                const i64 i = first + v * LANES;
                if (i >= size) continue;
                if (c.next && i % line == 0) __builtin_prefetch(at(c.next, t * c.stride + i, type), 0, 2);
                const floats value = get(c.values, t * c.stride + i, size - i, type);
                for_unrolled (int h = 0; h < count; h++)
                    sums[h][v] = madd(splat(scores[h * span + t]), value, sums[h][v]);
            }
        for_unrolled (int h = 0; h < count; h++)
            for_unrolled (int v = 0; v < vectors; v++)
                put(out + h * wide, first + v * LANES, size - first - v * LANES, FP32,
                    sums[h][v] / totals[h]);
    }
}

void attend(const float *query, const void *keys, const void *values, i64 length, i64 size, i64 stride,
            int type, float scale, float *scores, float *out) {
    const struct cache c = {keys, values, NULL, length, stride};
    if (size == 64 && type == FP32) attend_as(query, c, 64, FP32, 1, scale, scores, out);
    else if (size == 64) attend_as(query, c, 64, BF16, 1, scale, scores, out);
    else attend_as(query, c, size, type, 1, scale, scores, out);
}

INLINE void attend_together(const float *queries, struct cache c, i64 size, i64 count, float scale,
                            float *scores, float *out) {
    if (count == 2) attend_as(queries, c, size, BF16, 2, scale, scores, out);
    else if (count == 3) attend_as(queries, c, size, BF16, 3, scale, scores, out);
    else attend_as(queries, c, size, BF16, SHARING, scale, scores, out);
}

/* Returns how many query heads go together. A cache in bf16 is the one that many rows are written with. */
static i64 heads_together(const struct shape *s) {
    i64 count = s->type == BF16 ? SHARING : 1;
    while (s->heads / s->kv_heads % count) count--;
    return count;
}

static const void *shared_head(const struct heads *x, const struct shape *s, i64 place) {
    return head_of(x, place / s->heads, place % s->heads / (s->heads / s->kv_heads), 0, s->type);
}

static int step_heads(const void *job, i64 first, i64 end) {
    const struct heads *x = ((const struct attention *)job)->x;
    const struct shape *s = ((const struct attention *)job)->shape;
    const i64 wide = padded(s->size, COLUMNS), count = heads_together(s), type = s->type;
    float *queries = allocate(4 * count * (2 * wide + s->length + LANES));
    if (!queries) return 1;
    float *out = queries + count * wide, *scores = out + count * wide;
    for (i64 place = first * count; place < end * count; place += count) {
        const i64 batch = place / s->heads, head = place % s->heads;
        const struct cache c = {shared_head(x + 1, s, place), shared_head(x + 2, s, place),
                                shared_head(x + 1, s, least(place + count, end * count - 1)), s->length,
                                x[1].stride};
        read_rows(queries, count, head_of(x, batch, head, 0, type), x->head_stride, count, s);
        if (count == 1)
            attend(queries, c.keys, c.values, c.length, s->size, c.stride, type, s->scale, scores, out);
        else if (s->size == 64) attend_together(queries, c, 64, count, s->scale, scores, out);
        else attend_together(queries, c, s->size, count, s->scale, scores, out);
        write_rows(head_of(x + 3, batch, head, 0, type), x[3].head_stride, out, count, s);
    }
    free(queries);
    return 0;
}

/* As hwqat_attention, for one query a row and without `log_sums`. It sees all `length` keys, whose stride the
 * values share. */
EXPORTED hwqat_attention_step(const struct attention *a) {
    return in_parallel(step_heads, a, a->shape->batch * a->shape->heads / heads_together(a->shape), 1);
}
