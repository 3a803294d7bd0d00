/* The arithmetic of hwqat/quant/reference.py, to the last bit.
 *
 * Build with -ffp-contract=off and never with -ffast-math: both would change the rounding. */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN_SCALE 0x1p-23f
#define BLOCK 16          /* groups whose scales are worked out together, as one vector */

enum { FP32, BF16, FP16 };
enum { PORTABLE, AVX2, AVX512 };
#define TARGET_AVX2 __attribute__((target("avx2")))
#define TARGET_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))

/* `groups` runs of `size` elements, each with its own scale. Mirrored in native.py. */
struct job {
    const void *in;
    void *out;
    const float *steps, *scales; /* if not null, a given grid: code = round(x / step), out = code * scale */
    int64_t groups, size;
    int32_t in_type, out_type, scale_type, bits, asymmetric;
};

INLINE uint32_t to_bits(float x) { uint32_t u; memcpy(&u, &x, 4); return u; }
INLINE float from_bits(uint32_t u) { float x; memcpy(&x, &u, 4); return x; }

/* NaN passes through both, as it does in torch. */
INLINE float at_least(float x, float low) { return x < low ? low : x; }
INLINE float clamp(float x, float low, float high) { x = at_least(x, low); return x > high ? high : x; }

/* Ties to even, for |x| < 2^22. */
INLINE float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE uint32_t round_to_bf16(float x) {
    uint32_t u = to_bits(x);
    return (x != x ? 0x7fc00000 : u + 0x7fff + (u >> 16 & 1)) & 0xffff0000;
}

/* For x > 0. fp16 has 10 fraction bits, and a fixed step of 2^-24 below 2^-14. */
INLINE float round_to_fp16(float x) {
    uint32_t u = to_bits(x);
    float normal = from_bits((u + 0xfff + (u >> 13 & 1)) & 0xffffe000);
    return x < 0x1p-14f ? (x + 0.5f) - 0.5f : x < 65520.f ? normal : x * from_bits(0x7f800000);
}

INLINE uint32_t load(const void *in, int64_t i, int type) {
    return type == BF16 ? (uint32_t)((const uint16_t *)in)[i] << 16 : ((const uint32_t *)in)[i];
}

INLINE void store(void *out, int64_t i, int type, float x) {
    if (type == BF16) ((uint16_t *)out)[i] = round_to_bf16(x) >> 16;
    else ((float *)out)[i] = x;
}

INLINE void find_grid(const struct job *job, int64_t first, int count, int64_t size, int in_type,
                      float *restrict scale, float *restrict zero) {
    const void *restrict in = job->in;
    const int asymmetric = job->asymmetric, scale_type = job->scale_type;
    const float half = (float)(1 << (job->bits - 1)), steps = asymmetric ? 2 * half - 1 : half - 0.5f;
    float span[BLOCK] = {0}, least[BLOCK] = {0};

    /* Floats of one sign order as their bits do, and integer maxima vectorize without fast math. */
    for (int g = 0; g < count; g++) {
        const int64_t start = (first + g) * size;
        int32_t top = 0;
        if (asymmetric) {
            uint32_t bottom = 0x80000000;
            for (int64_t i = 0; i < size; i++) {
                uint32_t u = load(in, start + i, in_type);
                top = (int32_t)u > top ? (int32_t)u : top;
                bottom = u > bottom ? u : bottom;
            }
            least[g] = from_bits(bottom);
        } else {
            for (int64_t i = 0; i < size; i++) {
                int32_t magnitude = load(in, start + i, in_type) & 0x7fffffff;
                top = magnitude > top ? magnitude : top;
            }
        }
        span[g] = from_bits(top) - least[g];
    }
    for (int g = 0; g < BLOCK; g++) scale[g] = at_least(span[g] / steps, MIN_SCALE);
    if (scale_type == BF16) for (int g = 0; g < BLOCK; g++) scale[g] = from_bits(round_to_bf16(scale[g]));
    if (scale_type == FP16) for (int g = 0; g < BLOCK; g++) scale[g] = round_to_fp16(scale[g]);
    if (asymmetric)
        for (int g = 0; g < BLOCK; g++) zero[g] = clamp(-half - nearest(least[g] / scale[g]), -half, half - 1);
}
