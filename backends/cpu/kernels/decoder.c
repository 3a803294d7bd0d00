/* One token through every block of a Llama-like model and its head, in one call.
 *
 * Every thread walks through the same stages. It takes tasks of a stage while there are any, and then waits
 * until all are done. It never waits for a thread, so it is no harm if one comes late. */
#include "layers.h"
#include "packed.h"
#include "threads.h"

#define STAGES 6            /* of a block */
#define TASK_WEIGHTS 600000 /* a long stage is cut finer, for cores are never equally fast */

/* These three are mirrored in decoder.py. */
struct linear {
    const struct layer *packed; /* or else */
    const void *weight;         /* (rows, width) of `type` */
    const float *bias;          /* may be null */
    i64 rows, width, type;
};

struct block {
    struct linear query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm; /* the last two may be null */
};

struct model {
    const struct block *blocks;
    const float *norm;
    struct linear head;
    i64 depth, size; /* the number of blocks, and the size of a head */
    double eps, scale;
};

/* `hidden` is the token's embedding, and is overwritten. `cache` has each block's keys and then its values,
 * as (heads, capacity, size) of `type`; the token's own go to `position`. */
struct step {
    const struct model *model;
    float *hidden;
    const float *cos, *sin;
    void *const *cache;
    float *logits;
    i64 position, capacity, type;
};

struct stage {
    _Alignas(64) i64 taken;
    i64 done;
};

/* What the threads share. */
struct team {
    struct step step;
    struct stage *stages;
    float *qkv, *mixed, *scratch;
    i64 threads, wide, each; /* the last two count floats: of the widest layer, and of a thread's scratch */
};

/* A thread's own. Each normalizes and rounds a layer's input for itself, which is quicker than waiting. */
struct member {
    const struct team *team;
    struct stage *stage;
    i64 finished;   /* its tasks of this stage */
    i64 first, end; /* the items of its task */
    float *normed, *inputs[3], *scores;
};

/* Take a run of the stage's `count` items. If none is left, wait for the stage to end and return 0. A stage's
 * input may be read only during a task, because at any other time the others may be far ahead. */
static int next_task(struct member *me, i64 count, i64 weights) {
    const i64 threads = me->team->threads,
              tasks = least(count, threads * pieces(weights, threads * TASK_WEIGHTS));
    const i64 task = take(&me->stage->taken);
    if (task >= tasks) {
        finish_tasks(&me->stage++->done, me->finished, tasks);
        return me->finished = 0;
    }
    me->first = count * task / tasks, me->end = count * (task + 1) / tasks, me->finished++;
    return 1;
}

INLINE floats float_rows(const struct linear *l, const float *x, i64 first, int type) {
    const i64 width = l->width;
    floats out = {0};
    for (i64 n = 0; n < least(LANES, l->rows - first); n++) {
        const void *row = at(l->weight, (first + n) * width, type);
        floats sums[2] = {0};
        for (i64 i = 0; i < width; i += 2 * LANES)
            for_unrolled (int v = 0; v < 2; v++) {
                const i64 k = i + v * LANES;
                prefetch(row, k * size_of(type) + AHEAD);
                sums[v] = madd(get(row, k, width - k, type), get(x, k, width - k, FP32), sums[v]);
            }
        out[n] = sum_of(sums[0] + sums[1]);
    }
    return out;
}

/* The TILE outputs from `row` on. */
static void rows_of(const struct linear *l, const struct token *x, i64 row, float *y) {
    if (l->packed) packed_rows(l->packed, x, row, y);
    for (i64 n = 0; n < TILE; n += LANES) {
        floats *part = (floats *)(y + n);
        if (!l->packed)
            *part = l->type == BF16 ? float_rows(l, x->values, row + n, BF16)
                                    : float_rows(l, x->values, row + n, FP32);
        if (l->bias) *part += get(l->bias, row + n, l->rows - row - n, FP32);
    }
}

static struct token input_for(const struct linear *l, float *x, float *memory) {
    return l->packed ? prepare_token(l->packed, x, FP32, memory) : (struct token){.values = x};
}

/* Whether two layers of one input take it in the same form. */
INLINE int alike(const struct linear *one, const struct linear *other) {
    const struct layer *a = one->packed, *b = other->packed;
    return a && b && a->activations == b->activations && a->group == b->group && a->bits == b->bits;
}

INLINE i64 tiles_of(const struct linear *l) { return pieces(l->rows, TILE); }

/* Those of the tiles from `first` up to `end` that the layer has. */
static void project(const struct linear *l, const struct token *x, i64 first, i64 end, float *out, int add) {
    float y[TILE];
    for (i64 row = first < 0 ? 0 : first * TILE; row < least(end * TILE, l->rows); row += TILE) {
        rows_of(l, x, row, y);
        for (i64 i = row; i < row + TILE; i += LANES) {
            floats part = *(floats *)(y + i - row);
            if (add) part += get(out, i, l->rows - i, FP32);
            put(out, i, l->rows - i, FP32, part);
        }
    }
}

/* A stage of one layer, whose input is first normalized if there is a `norm`. */
static void linear(struct member *me, const struct linear *l, float *x, const float *norm, float *out,
                   int add) {
    struct token token;
    while (next_task(me, tiles_of(l), l->rows * l->width)) {
        if (me->finished == 1) {
            if (norm) rms_norm(x, norm, me->normed, l->width, FP32, me->team->step.model->eps);
            token = input_for(l, norm ? me->normed : x, me->inputs[0]);
        }
        project(l, &token, me->first, me->end, out, add);
    }
}

static void rotate(float *x, const float *norm, const struct model *m, const struct step *s) {
    const i64 half = m->size / 2;
    if (norm) rms_norm(x, norm, x, m->size, FP32, m->eps);
    for (i64 i = 0; i < half; i++) {
        const float one = x[i], other = x[half + i];
        x[i] = one * s->cos[i] - other * s->sin[i];
        x[half + i] = other * s->cos[half + i] + one * s->sin[half + i];
    }
}

/* The inputs of `count` layers that read the normalized hidden state. */
static void prepare(struct member *me, const struct linear *const *layers, int count, const float *norm,
                    struct token *tokens) {
    const struct step *s = &me->team->step;
    rms_norm(s->hidden, norm, me->normed, layers[0]->width, FP32, s->model->eps);
    for (int i = 0; i < count; i++)
        tokens[i] =
            i && alike(layers[i], layers[0]) ? tokens[0] : input_for(layers[i], me->normed, me->inputs[i]);
}

static void attention(struct member *me, const struct block *b, void *keys, void *values) {
    const struct step *s = &me->team->step;
    const struct model *m = s->model;
    const struct linear *const layers[] = {&b->query, &b->key, &b->value};
    const i64 size = m->size, heads = b->query.rows / size, kv_heads = b->key.rows / size;
    const i64 tiles = tiles_of(&b->query) + 2 * tiles_of(&b->key);
    float *q = me->team->qkv, *k = q + b->query.rows, *v = k + b->key.rows, *const outputs[] = {q, k, v};
    struct token tokens[3];
    while (next_task(me, tiles, tiles * TILE * b->query.width)) {
        if (me->finished == 1) prepare(me, layers, 3, b->attention_norm, tokens);
        for (i64 i = 0, before = 0; i < 3; before += tiles_of(layers[i++]))
            project(layers[i], tokens + i, me->first - before, me->end - before, outputs[i], 0);
    }
    while (next_task(me, kv_heads, 1))
        for (i64 head = me->first; head < me->end; head++) {
            rotate(k + head * size, b->key_norm, m, s);
            for (i64 i = 0, place = (head * s->capacity + s->position) * size; i < size; i += LANES) {
                put(keys, place + i, size - i, s->type, get(k, head * size + i, size - i, FP32));
                put(values, place + i, size - i, s->type, get(v, head * size + i, size - i, FP32));
            }
        }
    while (next_task(me, heads, 1))
        for (i64 head = me->first; head < me->end; head++) {
            const i64 start = head / (heads / kv_heads) * s->capacity * size;
            rotate(q + head * size, b->query_norm, m, s);
            attend(q + head * size, at(keys, start, s->type), at(values, start, s->type), s->position + 1,
                   size, size, s->type, m->scale, me->scores, me->team->mixed + head * size);
        }
    linear(me, &b->output, me->team->mixed, NULL, s->hidden, 1);
}

static void mlp(struct member *me, const struct block *b) {
    const struct linear *const layers[] = {&b->gate, &b->up};
    struct token tokens[2];
    float gate[TILE], up[TILE];
    while (next_task(me, tiles_of(&b->gate), 2 * b->gate.rows * b->gate.width)) {
        if (me->finished == 1) prepare(me, layers, 2, b->mlp_norm, tokens);
        for (i64 row = me->first * TILE; row < me->end * TILE; row += TILE) {
            rows_of(&b->gate, tokens, row, gate), rows_of(&b->up, tokens + 1, row, up);
            for (i64 n = 0; n < TILE; n += LANES) /* `mixed` has room for whole tiles */
                *(floats *)(me->team->mixed + row + n) = swiglu(*(floats *)(gate + n), *(floats *)(up + n));
        }
    }
    linear(me, &b->down, me->team->mixed, NULL, me->team->step.hidden, 1);
}

static int run_stages(const void *job, i64 number, i64 end) {
    const struct team *team = job;
    const struct step *s = &team->step;
    const struct model *m = s->model;
    const i64 wide = team->wide;
    float *mine = team->scratch + number * team->each;
    struct member me = {
        team, team->stages, 0, 0, 0, mine, {mine + wide, mine + 2 * wide, mine + 3 * wide}, mine + 4 * wide};
    (void)end;
    for (i64 index = 0; index < m->depth; index++) {
        attention(&me, m->blocks + index, s->cache[2 * index], s->cache[2 * index + 1]);
        mlp(&me, m->blocks + index);
    }
    linear(&me, &m->head, s->hidden, m->norm, s->logits, 0);
    return 0;
}

KERNEL hwqat_decode(const struct step *s) {
    const struct model *m = s->model;
    i64 wide = m->head.width;
    for (const struct block *b = m->blocks; b < m->blocks + m->depth; b++) {
        wide = b->query.rows > wide ? b->query.rows : wide;
        wide = b->gate.rows > wide ? b->gate.rows : wide;
    }
    wide = padded(wide, TILE);
    const i64 threads = thread_count(), each = 4 * wide + padded(s->position + 1 + LANES, 16);
    const i64 stages = STAGES * m->depth + 1;
    struct stage *memory = allocate(stages * sizeof *memory + 4 * (4 * wide + threads * each));
    if (!memory) return 1;
    memset(memory, 0, stages * sizeof *memory);
    float *qkv = (float *)(memory + stages);
    const struct team team = {*s, memory, qkv, qkv + 3 * wide, qkv + 4 * wide, threads, wide, each};
    const int failed = in_parallel(run_stages, &team, threads, 1);
    free(memory);
    return failed;
}
