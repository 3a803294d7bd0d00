#include "packed.h"

#include "product.h"
#include "rounding.h"

#define FEW_TOKENS 4 /* with more, unpacking a panel for the integer matmul pays */

INLINE const uint32_t *words_of(const struct layer *l, i64 row) {
    return (const uint32_t *)l->words + row / TILE * (l->width * l->bits / 32) * TILE + row % TILE;
}

INLINE const void *scales_of(const struct layer *l, i64 row) {
    return at(l->scales, row / TILE * (l->width / l->group) * TILE + row % TILE, l->scale_type);
}

/* Returns the scale. */
static float round_token(const struct layer *l, const void *x, int type, int8_t *codes, float *zero) {
    float scale;
    const struct job job = {
        .in = x,
        .out = codes,
        .found_scales = &scale,
        .found_zeros = zero,
        .groups = 1,
        .size = l->width,
        .in_type = type,
        .out_type = INT8,
        .scale_type = FP32,
        .bits = 8,
        .asymmetric = l->activations == ASYMMETRIC,
    };
    round_groups(&job, 0, 1);
    return scale;
}

struct token prepare_token(const struct layer *l, const void *x, int type, void *memory) {
    const i64 width = l->width, group = l->group;
    if (l->activations == FLOAT_INPUT) {
        for (i64 i = 0; i < width; i += LANES) put(memory, i, width - i, FP32, get(x, i, width - i, type));
        return (struct token){.values = memory};
    }
    struct token token = {.codes = memory, .offsets = (int32_t *)memory + width / 4};
    float zero;
    token.scale = round_token(l, x, type, token.codes, &zero);
    token.zero = zero == zero ? zero : 0;
    for (i64 g = 0; g < width / group; g++) {
        floats sum = {0};
        for (i64 i = 0; i < group; i += LANES) sum += get(token.codes, g * group + i, group - i, INT8);
        token.offsets[g] = (group * token.zero - (int32_t)sum_of(sum)) * (l->bits == 8 ? 128 : 8);
    }
    return token;
}

/* The codes of a line's input j. */
INLINE floats codes_of(ints line, int j, int bits) {
    if (bits == 8) return to_floats((ints)(((uints)line ^ UNSIGNED) << (24 - 8 * j)) >> 24);
    const ints nibbles = line >> (8 * (j % 4) + 4 * (j / 4));
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)nibbles, to_floats(lane_numbers() - 8));
#else
    return to_floats((nibbles & 15) - 8);
#endif
}

INLINE floats rows_as(const struct layer *l, const struct token *x, i64 row, i64 group, int bits,
                      int activations) {
    const int per_line = 32 / bits, scale_type = l->scale_type;
    const uint32_t *words = words_of(l, row);
    const char *scales = scales_of(l, row);
    floats total = {0};
    for (i64 g = 0, k = 0, width = l->width; k < width; g++, scales += TILE * size_of(scale_type)) {
        /* Several sums, so that each need not wait for the others' latency. */
        ints lower = {0}, upper = {0}, ones = {0};
        floats parts[4] = {0};
        prefetch(scales, AHEAD / 4);
        for (i64 i = 0; i < group; i += per_line, k += per_line, words += TILE) {
            prefetch(words, AHEAD);
            const ints line = *(const ints *)words, low = line & 0x0f0f0f0f, high = line >> 4 & 0x0f0f0f0f;
            if (activations == FLOAT_INPUT) {
                for_unrolled (int j = 0; j < per_line; j++)
                    parts[j % 4] = madd(codes_of(line, j, bits), splat(x->values[k + j]), parts[j % 4]);
            } else if (bits == 8) {
                lower = dot(lower, line, four_bytes(x->codes + k), 0);
                if (activations == ASYMMETRIC) ones = dot(ones, line, 0x01010101 - (ints){0}, 0);
            } else {
                lower = dot(lower, low, four_bytes(x->codes + k), 1);
                upper = dot(upper, high, four_bytes(x->codes + k + 4), 1);
                ones = dot(ones, low + high, 0x01010101 - (ints){0}, 1);
            }
        }
        floats sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
        if (activations != FLOAT_INPUT) sum = to_floats(lower + upper + x->offsets[g] - ones * x->zero);
        total = madd(sum, widen(scales, scale_type), total);
    }
    return total * (activations == FLOAT_INPUT ? 1 : x->scale);
}

floats packed_rows(const struct layer *l, const struct token *x, i64 row) {
    if (l->activations == FLOAT_INPUT)
        return l->bits == 4 ? rows_as(l, x, row, l->group, 4, FLOAT_INPUT)
                            : rows_as(l, x, row, l->group, 8, FLOAT_INPUT);
    if (l->bits == 8)
        return x->zero ? rows_as(l, x, row, l->group, 8, ASYMMETRIC)
                       : rows_as(l, x, row, l->group, 8, SYMMETRIC);
    return l->group == 32 ? rows_as(l, x, row, 32, 4, ASYMMETRIC) : rows_as(l, x, row, l->group, 4, ASYMMETRIC);
}

static void fill_from_tiles(const void *source, i64 first, struct panel panel) {
    typedef int8_t octets __attribute__((vector_size(4 * LANES)));
    const struct layer *l = source;
    for (int v = 0; v < 2 && first + v * LANES < l->rows; v++) {
        const uint32_t *words = words_of(l, first + v * LANES);
        uints *out = (uints *)panel.words + v;
        for (i64 line = 0, lines = l->width * l->bits / 32; line < lines; line++) {
            const uints word = *(const uints *)(words + line * TILE);
            if (l->bits == 8) {
                out[2 * line] = word ^ UNSIGNED;
            } else {
                out[4 * line] = (uints)((octets)(word & 0x0f0f0f0f) - 8);
                out[4 * line + 2] = (uints)((octets)(word >> 4 & 0x0f0f0f0f) - 8);
            }
        }
        const void *scales = scales_of(l, first + v * LANES);
        for (i64 g = 0; g < l->width / l->group; g++)
            ((floats *)panel.scales)[2 * g + v] = get(scales, g * TILE, LANES, l->scale_type);
    }
}

static int many_tokens(const struct layer *l, const void *x, void *out, i64 tokens, int type, int threads) {
    const struct left left = new_left(tokens, l->width);
    int8_t *codes = allocate(tokens * l->width);
    if (!left.words || !codes) return free(left.words), free(codes), 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (i64 t = 0; t < tokens; t++) {
        float zero;
        const float scale = round_token(l, at(x, t * l->width, type), type, codes + t * l->width, &zero);
        set_row(&left, t, codes + t * l->width, scale, zero);
    }
    free(codes);
    return multiply(left, (struct right){fill_from_tiles, l, l->rows, l->group / 4, l->bits}, out, type,
                    threads);
}

/* out (tokens, rows) = x (tokens, width) times the layer. */
int hwqat_packed_product(const struct layer *l, const void *x, void *out, i64 tokens, i64 type, i64 threads) {
    if (l->activations != FLOAT_INPUT && tokens > FEW_TOKENS)
        return many_tokens(l, x, out, tokens, type, threads);
    struct token *prepared = allocate(tokens * (sizeof *prepared + 4 * l->width));
    if (!prepared) return 1;
    for (i64 t = 0; t < tokens; t++)
        prepared[t] =
            prepare_token(l, at(x, t * l->width, type), type, (float *)(prepared + tokens) + t * l->width);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (i64 row = 0; row < l->rows; row += LANES)
        for (i64 t = 0; t < tokens; t++)
            put(out, t * l->rows + row, l->rows - row, type, packed_rows(l, prepared + t, row));
    free(prepared);
    return 0;
}

INLINE void expand_rows(const struct layer *l, i64 row, void *out, int bits, int type) {
    const uint32_t *words = words_of(l, row);
    const void *scales = scales_of(l, row);
    const i64 rows = l->rows;
    for (i64 k = 0, g = 0; k < l->width; g++) {
        const floats scale = get(scales, g * TILE, LANES, l->scale_type);
        for (const i64 end = k + l->group; k < end; k += 32 / bits, words += TILE)
            for_unrolled (int j = 0; j < 32 / bits; j++)
                put(out, (k + j) * rows + row, rows - row, type,
                    codes_of(*(const ints *)words, j, bits) * scale);
    }
}

/* The dequantized weight, transposed: (width, rows). */
int hwqat_packed_expand(const struct layer *l, void *out, i64 type, i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (i64 row = 0; row < l->rows; row += LANES) {
        if (l->bits == 4) expand_rows(l, row, out, 4, type);
        else expand_rows(l, row, out, 8, type);
    }
    return 0;
}
