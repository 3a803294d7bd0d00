/* Linear layers that compute from packed weights.
 *
 * A weight is kept in tiles of 16 rows. A tile is a run of lines, each a 32-bit word for every row. At
 * 8 bits, byte j of a word is the code of the line's input j, plus 128. At 4 bits or fewer a line covers
 * 8 inputs: byte j has the code of input j in its low half and of input j + 4 in its high half, plus 8. */
#include <stdlib.h>

#include "rounding.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define TILE 16

enum { FLOAT_INPUT, SYMMETRIC, ASYMMETRIC }; /* the second only with 8-bit weights, the third with 4 */

/* Mirrored in packed.py. */
struct layer {
    const uint32_t *words; /* (tiles, lines, TILE) */
    const float *scales;   /* (tiles, groups, TILE) */
    int64_t rows, width, group;
    int32_t bits, activations, type, isa;
};

struct product {
    const struct layer *layer;
    int64_t tokens;
    void *out;
    float *values; /* (tokens, width), if the inputs stay in float */
    int8_t *codes; /* (tokens, width), if not */
    int32_t *offsets; /* (tokens, groups): what undoes the 8 or 128 that was added to a group's codes */
    float *scale;
    int32_t *zero;
};

INLINE void prepare_token(const struct product *p, const void *x, int64_t token, int type) {
    const struct layer *l = p->layer;
    const int64_t width = l->width, group = l->group, start = token * width;
    if (l->activations == FLOAT_INPUT) {
        for (int64_t i = 0; i < width; i++) p->values[start + i] = from_bits(load(x, start + i, type));
        return;
    }
    const struct job job = {.in = x, .bits = 8, .scale_type = FP32, .asymmetric = l->activations == ASYMMETRIC};
    float scale[BLOCK], zero[BLOCK] = {0};
    find_grid(&job, token, 1, width, type, scale, zero);
    p->scale[token] = scale[0], p->zero[token] = zero[0] == zero[0] ? zero[0] : 0;
    const float inverse = 1.f / scale[0], shift = zero[0];
    int8_t *restrict codes = p->codes + start;
    for (int64_t i = 0; i < width; i++) {
        float code = nearest(clamp(from_bits(load(x, start + i, type)) * inverse, -128 - shift, 127 - shift)) + shift;
        codes[i] = (int8_t)(code == code ? code : 0); /* the token's scale carries a NaN on */
    }
    for (int64_t g = 0; g < width / group; g++) {
        int32_t sum = -group * p->zero[token];
        for (int64_t i = 0; i < group; i++) sum += codes[g * group + i];
        p->offsets[token * (width / group) + g] = -sum * (l->bits == 8 ? 128 : 8);
    }
}

#define NAME(name) name##_portable
#define TARGET
#define LANES 4
#define TOKENS 4
#include "packed_tile.h"

#ifdef __x86_64__
#define NAME(name) name##_avx2
#define TARGET TARGET_AVX2
#define LANES 8
#define TOKENS 4
#include "packed_tile.h"

#define NAME(name) name##_avx512
#define TARGET TARGET_AVX512
#define LANES 16
#define TOKENS 8
#include "packed_tile.h"

#define FOR_EACH_ISA(name) {name##_portable, name##_avx2, name##_avx512}
#else
#define FOR_EACH_ISA(name) {name##_portable}
#endif

static void (*const PREPARE[])(const struct product *, const void *, int64_t) = FOR_EACH_ISA(prepare);
static void (*const MULTIPLY[])(const struct product *, int64_t) = FOR_EACH_ISA(multiply);
static void (*const EXPAND[])(const struct layer *, int64_t, void *) = FOR_EACH_ISA(expand);

/* out (tokens, rows) = x (tokens, width) times the layer. Returns 0, or 1 if memory ran out. */
int hwqat_packed_product(const struct layer *l, const void *x, void *out, int64_t tokens, int threads) {
    const int64_t groups = l->width / l->group, tiles = (l->rows + TILE - 1) / TILE;
    float *memory = malloc(tokens * (4 * (2 + groups) + (l->activations ? 1 : 4) * l->width) + 1);
    if (!memory) return 1;
    float *inputs = memory + tokens * (2 + groups);
    const struct product p = {
        .layer = l, .tokens = tokens, .out = out, .values = inputs, .codes = (int8_t *)inputs,
        .scale = memory, .zero = (int32_t *)memory + tokens, .offsets = (int32_t *)memory + 2 * tokens,
    };
    (void)threads;
    if (tokens == 1) PREPARE[l->isa](&p, x, 0);
#pragma omp parallel num_threads(threads)
    {
        if (tokens > 1) {
#pragma omp for schedule(static)
            for (int64_t token = 0; token < tokens; token++) PREPARE[l->isa](&p, x, token);
        }
#pragma omp for schedule(static) nowait
        for (int64_t tile = 0; tile < tiles; tile++) MULTIPLY[l->isa](&p, tile);
    }
    free(memory);
    return 0;
}

/* The dequantized weight, transposed and with whole tiles: (width, tiles * TILE). */
void hwqat_packed_expand(const struct layer *l, void *out, int threads) {
    (void)threads;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t tile = 0; tile < (l->rows + TILE - 1) / TILE; tile++) EXPAND[l->isa](l, tile, out);
}
