/* The work on one tile, for vectors of LANES rows and TOKENS tokens at once. packed.c includes this once
 * for each instruction set. */
#define Ints NAME(ints)
#define Floats NAME(floats)
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* sum + each lane's four unsigned bytes times the four inputs at x. Exact. */
TARGET INLINE Ints NAME(dot)(Ints sum, Ints bytes, const int8_t *x, int bits) {
    int32_t four;
    memcpy(&four, x, 4);
    (void)bits;
#if LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)bytes, _mm512_set1_epi32(four));
#elif LANES == 8
    /* maddubs saturates at 16 bits, which whole bytes could reach, so they go in halves. */
    const __m256i inputs = _mm256_set1_epi32(four);
    if (bits == 8) {
        const __m256i high = _mm256_maddubs_epi16((__m256i)(bytes >> 4 & 0x0f0f0f0f), inputs);
        sum += (Ints)_mm256_madd_epi16(high, _mm256_set1_epi16(16));
        bytes &= 0x0f0f0f0f;
    }
    return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)bytes, inputs), _mm256_set1_epi16(1));
#else
    for (int j = 0; j < 4; j++) sum += (bytes >> 8 * j & 255) * x[j];
    return sum;
#endif
}

/* The codes of a line's input j. */
TARGET INLINE Floats NAME(codes)(Ints line, int j, int bits) {
    const Ints codes = bits == 8 ? (line >> 8 * j & 255) - 128 : (line >> (8 * (j % 4) + 4 * (j / 4)) & 15) - 8;
    return __builtin_convertvector(codes, Floats);
}

TARGET INLINE void NAME(some)(const struct product *p, int64_t row, int64_t first, int count, int bits, int integer) {
    const struct layer *l = p->layer;
    const int per_line = 32 / bits;
    const int64_t width = l->width, group = l->group, groups = width / group, tile = row / TILE;
    const uint32_t *words = l->words + tile * (width / per_line) * TILE + row % TILE;
    const float *scales = l->scales + tile * groups * TILE + row % TILE;
    Floats total[TOKENS] = {0};
    for (int64_t g = 0; g < groups; g++) {
        /* One token alone has two sums, so that each need not wait for the other's latency. */
        Ints whole[TOKENS] = {0}, ones = {0};
        Floats part[TOKENS] = {0};
        if (integer) for (int t = 0; t < count; t++) whole[t] += p->offsets[(first + t) * groups + g];
        for (int64_t k = g * group; k < (g + 1) * group; k += per_line, words += TILE) {
            const Ints line = *(const Ints *)words, low = line & 0x0f0f0f0f, high = line >> 4 & 0x0f0f0f0f;
            if (integer == ASYMMETRIC) ones = NAME(dot)(ones, low + high, (const int8_t[]){1, 1, 1, 1}, 4);
#pragma GCC unroll 8
            for (int t = 0; t < count; t++) {
                const int64_t at = (first + t) * width + k;
                const int other = count == 1 ? 1 : t;
                if (integer) {
                    whole[t] = NAME(dot)(whole[t], bits == 8 ? line : low, p->codes + at, bits);
                    if (bits == 4) whole[other] = NAME(dot)(whole[other], high, p->codes + at + 4, bits);
                } else {
#pragma GCC unroll 8
                    for (int j = 0; j < per_line; j++)
                        part[j % 2 ? other : t] += NAME(codes)(line, j, bits) * p->values[at + j];
                }
            }
        }
        if (count == 1) whole[0] += whole[1], part[0] += part[1];
#pragma GCC unroll 8
        for (int t = 0; t < count; t++) {
            if (integer == ASYMMETRIC) whole[t] -= ones * p->zero[first + t];
            if (integer) part[t] = __builtin_convertvector(whole[t], Floats);
            total[t] += part[t] * *(const Floats *)(scales + g * TILE);
        }
    }
    const int lanes = l->rows - row < LANES ? l->rows - row : LANES;
    for (int t = 0; t < count; t++) {
        Floats y = total[t];
        if (integer) y = y * p->scale[first + t];
        const int64_t at = (first + t) * l->rows + row;
        if (l->type == BF16) for (int n = 0; n < lanes; n++) store(p->out, at + n, BF16, y[n]);
        else for (int n = 0; n < lanes; n++) store(p->out, at + n, FP32, y[n]);
    }
}

TARGET INLINE void NAME(all)(const struct product *p, int64_t row, int bits, int integer) {
    int64_t token = 0;
    for (; token + TOKENS <= p->tokens; token += TOKENS) NAME(some)(p, row, token, TOKENS, bits, integer);
    for (; token < p->tokens; token++) NAME(some)(p, row, token, 1, bits, integer);
}

TARGET static void NAME(multiply)(const struct product *p, int64_t tile) {
    const struct layer *l = p->layer;
    for (int64_t row = tile * TILE; row < (tile + 1) * TILE && row < l->rows; row += LANES) {
        if (l->activations == ASYMMETRIC) NAME(all)(p, row, 4, ASYMMETRIC);
        else if (l->activations == SYMMETRIC) NAME(all)(p, row, 8, SYMMETRIC);
        else if (l->bits == 4) NAME(all)(p, row, 4, FLOAT_INPUT);
        else NAME(all)(p, row, 8, FLOAT_INPUT);
    }
}

TARGET static void NAME(prepare)(const struct product *p, const void *x, int64_t token) {
    if (p->layer->type == BF16) prepare_token(p, x, token, BF16);
    else prepare_token(p, x, token, FP32);
}

TARGET INLINE void NAME(expand_as)(const struct layer *l, int64_t tile, void *out, int bits, int type) {
    const int per_line = 32 / bits;
    const int64_t width = l->width, groups = width / l->group, stride = (l->rows + TILE - 1) / TILE * TILE;
    for (int64_t k = 0; k < width; k += per_line)
        for (int lane = 0; lane < TILE; lane += LANES) {
            const Ints line = *(const Ints *)(l->words + (tile * width + k) / per_line * TILE + lane);
            const Floats scale = *(const Floats *)(l->scales + (tile * groups + k / l->group) * TILE + lane);
#pragma GCC unroll 8
            for (int j = 0; j < per_line; j++) {
                float weights[LANES];
                *(Floats *)weights = NAME(codes)(line, j, bits) * scale;
                for (int n = 0; n < LANES; n++) store(out, (k + j) * stride + tile * TILE + lane + n, type, weights[n]);
            }
        }
}

TARGET static void NAME(expand)(const struct layer *l, int64_t tile, void *out) {
    if (l->bits == 4 && l->type == BF16) NAME(expand_as)(l, tile, out, 4, BF16);
    else if (l->bits == 4) NAME(expand_as)(l, tile, out, 4, FP32);
    else if (l->type == BF16) NAME(expand_as)(l, tile, out, 8, BF16);
    else NAME(expand_as)(l, tile, out, 8, FP32);
}

#undef Ints
#undef Floats
#undef NAME
#undef TARGET
#undef LANES
#undef TOKENS
