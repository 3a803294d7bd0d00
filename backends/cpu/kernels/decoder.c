/* One token through every block of a Llama-like model and its head, in one call.
 *
 * Every thread walks through the same stages. It takes tasks of a stage while there are any, and then waits
 * until all are done. It never waits for a thread, so it is no harm if one comes late. */
#include "layers.h"
#include "packed.h"
#include "threads.h"

#define STAGES 6             /* of a block */
#define TASK_WEIGHTS 2000000 /* a long stage is cut finer, for cores are never equally fast */
#define MOST_TILES 96        /* whose outputs are held at once */

/* Rows of floats that are read side by side. On Zen 3 a core reads half as fast again from four places as
 * from one, if they are long and it does not ask for them early. */
#define STREAMS (LANES == 16 ? 1 : 4)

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

INLINE void float_rows(const struct linear *l, const float *x, i64 first, i64 count, float *out, int type) {
    const i64 width = l->width, each = pieces(count, STREAMS), whole = width - width % (2 * LANES);
    for (i64 start = 0; start < each; start++) {
        const void *rows[STREAMS];
        floats sums[STREAMS][2];
        for_unrolled (int s = 0; s < STREAMS; s++) {
            rows[s] = at(l->weight, (first + least(start + s * each, count - 1)) * width, type);
            sums[s][0] = sums[s][1] = splat(0);
        }
        for (i64 i = 0; i < whole; i += 2 * LANES)
            for_unrolled (int s = 0; s < STREAMS; s++)
                for_unrolled (int v = 0; v < 2; v++) {
                    const i64 k = i + v * LANES;
                    if (STREAMS == 1) prefetch(rows[s], k * size_of(type) + AHEAD);
                    sums[s][v] = madd(widen(at(rows[s], k, type), type), widen(x + k, FP32), sums[s][v]);
                }
        for_unrolled (int s = 0; s < STREAMS; s++) {
            floats sum = sums[s][0] + sums[s][1];
            for (i64 k = whole; k < width; k += LANES)
                sum =
                    madd(get_few(rows[s], k, least(LANES, width - k), type), get(x, k, width - k, FP32), sum);
            if (start + s * each < count) out[start + s * each] = sum_of(sum);
        }
    }
}

/* The outputs of `count` tiles from `first` on, and zeros past the layer's last row. */
static void outputs_of(const struct linear *l, const struct token *x, i64 first, i64 count, float *y) {
    const i64 row = first * TILE, rows = least(count * TILE, l->rows - row);
    memset(y + rows, 0, 4 * (count * TILE - rows));
    if (l->packed)
        for (i64 n = 0; n < rows; n += TILE) packed_rows(l->packed, x, row + n, y + n);
    else if (l->type == BF16) float_rows(l, x->values, row, rows, y, BF16);
    else float_rows(l, x->values, row, rows, y, FP32);
    for (i64 n = 0; l->bias && n < rows; n += LANES)
        *(floats *)(y + n) += get(l->bias, row + n, rows - n, FP32);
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
    float y[MOST_TILES * TILE];
    for (first = first < 0 ? 0 : first, end = least(end, tiles_of(l)); first < end; first += MOST_TILES) {
        const i64 count = least(MOST_TILES, end - first);
        outputs_of(l, x, first, count, y);
        for (i64 n = 0, i = first * TILE; n < count * TILE; n += LANES, i += LANES) {
            floats part = *(floats *)(y + n);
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
    float gate[MOST_TILES * TILE], up[MOST_TILES * TILE];
    while (next_task(me, tiles_of(&b->gate), 2 * b->gate.rows * b->gate.width)) {
        if (me->finished == 1) prepare(me, layers, 2, b->mlp_norm, tokens);
        for (i64 first = me->first; first < me->end; first += MOST_TILES) {
            const i64 count = least(MOST_TILES, me->end - first);
            floats *mixed = (floats *)(me->team->mixed + first * TILE); /* which has room for whole tiles */
            outputs_of(&b->gate, tokens, first, count, gate),
                outputs_of(&b->up, tokens + 1, first, count, up);
            for (i64 v = 0; v < count * TILE / LANES; v++)
                mixed[v] = swiglu(((floats *)gate)[v], ((floats *)up)[v]);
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

EXPORTED hwqat_decode(const struct step *s) {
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
