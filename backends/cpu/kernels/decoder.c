/* One token through every block of a Llama-like model and its head, in one call and one team of threads. */
#include "layers.h"
#include "packed.h"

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

/* What one step needs beside the model. */
struct step {
    const float *cos, *sin;
    i64 position, capacity, type; /* the last two of the cache */
    float *hidden, *qkv, *mixed;  /* shared by the threads */
};

/* A thread's own. Each normalizes and rounds a layer's input for itself, which is quicker than waiting. */
struct scratch {
    float *normed, *inputs[3], *scores;
};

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

static floats rows_of(const struct linear *l, const struct token *x, i64 row) {
    const floats y = l->packed         ? packed_rows(l->packed, x, row)
                     : l->type == BF16 ? float_rows(l, x->values, row, BF16)
                                       : float_rows(l, x->values, row, FP32);
    if (!l->bias) return y;
    return y + get(l->bias, row, l->rows - row, FP32);
}

static struct token input_for(const struct linear *l, float *x, float *memory) {
    return l->packed ? prepare_token(l->packed, x, FP32, memory) : (struct token){.values = x};
}

/* Whether two layers of one input take it in the same form. */
INLINE int alike(const struct linear *one, const struct linear *other) {
    const struct layer *a = one->packed, *b = other->packed;
    return a && b && a->activations == b->activations && a->group == b->group;
}

/* The threads share out the rows, and do not wait for each other. */
static void project(const struct linear *l, const struct token *x, float *out, int add) {
#pragma omp for schedule(static) nowait
    for (i64 row = 0; row < l->rows; row += LANES) {
        floats y = rows_of(l, x, row);
        if (add) y += get(out, row, l->rows - row, FP32);
        put(out, row, l->rows - row, FP32, y);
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

static void attention(const struct model *m, const struct block *b, const struct step *s,
                      const struct scratch *own, void *keys, void *values) {
    const i64 size = m->size, heads = b->query.rows / size, kv_heads = b->key.rows / size;
    float *q = s->qkv, *k = q + b->query.rows, *v = k + b->key.rows;
    rms_norm(s->hidden, b->attention_norm, own->normed, b->query.width, FP32, m->eps);
    const struct token for_q = input_for(&b->query, own->normed, own->inputs[0]);
    const struct token for_k =
        alike(&b->key, &b->query) ? for_q : input_for(&b->key, own->normed, own->inputs[1]);
    const struct token for_v =
        alike(&b->value, &b->query) ? for_q : input_for(&b->value, own->normed, own->inputs[2]);
    project(&b->query, &for_q, q, 0), project(&b->key, &for_k, k, 0), project(&b->value, &for_v, v, 0);
#pragma omp barrier
#pragma omp for schedule(static)
    for (i64 head = 0; head < kv_heads; head++) {
        rotate(k + head * size, b->key_norm, m, s);
        for (i64 i = 0, place = (head * s->capacity + s->position) * size; i < size; i += LANES) {
            put(keys, place + i, size - i, s->type, get(k, head * size + i, size - i, FP32));
            put(values, place + i, size - i, s->type, get(v, head * size + i, size - i, FP32));
        }
    }
#pragma omp for schedule(static)
    for (i64 head = 0; head < heads; head++) {
        const i64 start = head / (heads / kv_heads) * s->capacity * size;
        rotate(q + head * size, b->query_norm, m, s);
        attend(q + head * size, at(keys, start, s->type), at(values, start, s->type), s->position + 1, size,
               size, s->type, m->scale, own->scores, s->mixed + head * size);
    }
    const struct token mixed = input_for(&b->output, s->mixed, own->inputs[0]);
    project(&b->output, &mixed, s->hidden, 1);
#pragma omp barrier
}

static void mlp(const struct model *m, const struct block *b, const struct step *s,
                const struct scratch *own) {
    rms_norm(s->hidden, b->mlp_norm, own->normed, b->gate.width, FP32, m->eps);
    const struct token for_gate = input_for(&b->gate, own->normed, own->inputs[0]);
    const struct token for_up =
        alike(&b->up, &b->gate) ? for_gate : input_for(&b->up, own->normed, own->inputs[1]);
#pragma omp for schedule(static)
    for (i64 row = 0; row < b->gate.rows; row += LANES)
        put(s->mixed, row, b->gate.rows - row, FP32,
            swiglu(rows_of(&b->gate, &for_gate, row), rows_of(&b->up, &for_up, row)));
    const struct token mixed = input_for(&b->down, s->mixed, own->inputs[0]);
    project(&b->down, &mixed, s->hidden, 1);
#pragma omp barrier
}

/* `hidden` is the token's embedding, and is overwritten. `cache` has each block's keys and then its values,
 * as (heads, capacity, size) of `type`; the token's own go to `position`. */
int hwqat_decode(const struct model *m, float *hidden, const float *cos, const float *sin, void *const *cache,
                 float *logits, i64 position, i64 capacity, i64 type, i64 threads) {
    i64 wide = m->head.width;
    for (const struct block *b = m->blocks; b < m->blocks + m->depth; b++) {
        wide = b->query.rows > wide ? b->query.rows : wide;
        wide = b->gate.rows > wide ? b->gate.rows : wide;
    }
    wide = padded(wide, 16);
    const i64 each = 4 * wide + padded(position + 1 + LANES, 16);
    float *memory = allocate(4 * (4 * wide + threads * each));
    if (!memory) return 1;
    const struct step s = {cos, sin, position, capacity, type, hidden, memory, memory + 3 * wide};
    i64 joined = 0;
#pragma omp parallel num_threads(threads)
    {
        float *mine = memory + 4 * wide + __atomic_fetch_add(&joined, 1, __ATOMIC_RELAXED) * each;
        const struct scratch own = {mine, {mine + wide, mine + 2 * wide, mine + 3 * wide}, mine + 4 * wide};
        for (i64 index = 0; index < m->depth; index++) {
            attention(m, m->blocks + index, &s, &own, cache[2 * index], cache[2 * index + 1]);
            mlp(m, m->blocks + index, &s, &own);
        }
        rms_norm(hidden, m->norm, own.normed, m->head.width, FP32, m->eps);
        const struct token last = input_for(&m->head, own.normed, own.inputs[0]);
        project(&m->head, &last, logits, 0);
    }
    free(memory);
    return 0;
}
