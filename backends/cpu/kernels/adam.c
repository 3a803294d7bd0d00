/* The step of hwqat/kernels/adam.py, a block at a time: a moment's floats never leave the cache. */
#include "threads.h"

#define MOST 256 /* weights in a block */
#define MIN_SPAN 1e-12f

struct moment {
    void *codes;         /* floats of the weight's type, if `bits` is 0 */
    float *scales;       /* one for each block */
    const float *levels; /* by byte: one value, or at 4 bits two */
    /* By a value's upper 16 bits: a border's lower 16, the code from that border on, and the code before. */
    const uint32_t *nearest;
    i64 bits;
    double top; /* the largest level */
};

struct adam {
    void *weight;
    const void *grad;
    struct moment moments[2];
    i64 count, size, type, seed;
    double shrink, decay, betas[2], rate, correction, eps;
};

INLINE floats square_root(floats x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#elif LANES == 8
    return _mm256_sqrt_ps(x);
#else
    for_unrolled (int n = 0; n < LANES; n++) x[n] = __builtin_sqrtf(x[n]);
    return x;
#endif
}

/* Vector gathers are no faster on AMD and far slower on some Intel CPUs, so compilers are kept from them. */
INLINE void copy_word(void *to, const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    __asm__("" : "+r"(word));
    memcpy(to, &word, 4);
}

/* Returns the scale that `values` are still to be multiplied by. */
static float load(const struct moment *m, i64 block, i64 size, i64 count, int type, float *restrict values) {
    const float *levels = m->levels;
    const uint8_t *codes = at(m->codes, block * size * m->bits / 8, INT8);
    if (m->bits == 8) {
        for (i64 i = 0; i < size; i += 8)
            for_unrolled (int n = 0; n < 8; n++) copy_word(values + i + n, levels + codes[i + n]);
    } else if (m->bits == 4) {
        for (i64 i = 0; i < size / 2; i += 8)
            for_unrolled (int n = 0; n < 8; n++) memcpy(values + 2 * (i + n), levels + 2 * codes[i + n], 8);
    } else {
        for (i64 i = 0; i < count; i += LANES)
            *(floats *)(values + i) = get(m->codes, block * size + i, count - i, type);
    }
    return m->bits ? m->scales[block] : 1;
}

static void store(const struct moment *m, i64 block, i64 size, i64 count, int type, const float *values,
                  float span) {
    if (!m->bits) {
        for (i64 i = 0; i < count; i += LANES)
            put(m->codes, block * size + i, count - i, type, *(const floats *)(values + i));
        return;
    }
    const float scale = m->scales[block] = (span < MIN_SPAN ? MIN_SPAN : span) / (float)m->top;
    const uint32_t *nearest = m->nearest;
    uint32_t bits[MOST], entries[MOST];
    uint8_t held[MOST], *restrict codes = at(m->codes, block * size * m->bits / 8, INT8);
    for (i64 i = 0; i < size; i += LANES) *(floats *)(bits + i) = *(const floats *)(values + i) / scale;
    for (i64 i = 0; i < size; i += 8)
        for_unrolled (int n = 0; n < 8; n++) copy_word(entries + i + n, nearest + (bits[i + n] >> 16));
    for (i64 i = 0; i < size; i += LANES) {
        const uints entry = *(uints *)(entries + i);
        const ints before = (ints)(*(uints *)(bits + i) & 0xffff) < (ints)(entry >> 16);
        *(bytes *)(held + i) = to_bytes((ints)choose(before, (floats)entry, (floats)(entry >> 8)));
    }
    if (m->bits == 8) memcpy(codes, held, size);
    else
        for (i64 i = 0; i < size / 2; i++) codes[i] = held[2 * i] << 4 | held[2 * i + 1];
}

/* To bf16's values. The noise is a hash of the weight's place, so that the threads' shares do not matter. */
INLINE floats rounded_at_random(floats x, i64 place, uint32_t seed) {
    uints noise = ((uints)lane_numbers() + (uint32_t)place) * 0x9e3779b1u + seed;
    noise = (noise ^ noise >> 16) * 0x85ebca6bu;
    noise = (noise ^ noise >> 13) * 0xc2b2ae35u;
    return choose(x == x, (floats)(((uints)x + (noise >> 16)) & 0xffff0000u), x);
}

static int step_blocks(const void *job, i64 first, i64 end) {
    const struct adam a = *(const struct adam *)job;
    const float shrink = a.shrink, decay = a.decay, rate = a.rate, correction = a.correction, eps = a.eps;
    const float kept[] = {a.betas[0], a.betas[1]}, fresh[] = {1 - a.betas[0], 1 - a.betas[1]};
    float values[2][MOST], scales[2];
    for (i64 block = first; block < end; block++) {
        const i64 start = block * a.size, count = least(a.size, a.count - start);
        ints tops[2] = {0};
        for (int m = 0; m < 2; m++) scales[m] = load(a.moments + m, block, a.size, count, a.type, values[m]);
        for (i64 i = 0, n = count; n > 0; i += LANES, n -= LANES) {
            /* Two blocks ahead, so that memory is read while the codes are looked up. */
            prefetch(a.weight, (start + i + 2 * MOST) * size_of(a.type));
            prefetch(a.grad, (start + i + 2 * MOST) * size_of(a.type));
            floats w = get(a.weight, start + i, n, a.type) * shrink, g = get(a.grad, start + i, n, a.type);
            if (decay) g += w * decay;
            floats *mean = (floats *)(values[0] + i), *square = (floats *)(values[1] + i);
            *mean = *mean * scales[0] * kept[0] + g * fresh[0];
            *square = *square * scales[1] * kept[1] + g * g * fresh[1];
            tops[0] = greater(tops[0], *mean), tops[1] = greater(tops[1], *square);
            w -= *mean * rate / (square_root(*square) * correction + eps);
            if (a.type == BF16) w = rounded_at_random(w, start + i, a.seed);
            put(a.weight, start + i, n, a.type, w);
        }
        for (int m = 0; m < 2; m++)
            store(a.moments + m, block, a.size, count, a.type, values[m], greatest_of(tops[m]));
    }
    return 0;
}

/* With codes, `size` divides `count`, and 16 divides `size`. */
EXPORTED hwqat_adam(const struct adam *a) {
    return in_parallel_by_size(step_blocks, a, pieces(a->count, a->size), a->size);
}
