/* One-pass fake quantization.
 *
 * The loops are plain C that compilers vectorize; each instruction set gets its own copy of them. */
#include "rounding.h"

#define TASK_SIZE 16384 /* elements that are worth handing to a thread */

/* Up to BLOCK groups, which stay in cache between finding their range and rounding them. */
INLINE void block(const struct job *job, int64_t first, int count, int64_t size, int in_type, int out_type) {
    const void *restrict in = job->in;
    void *restrict out = job->out;
    const float half = (float)(1 << (job->bits - 1));
    float scale[BLOCK], inverse[BLOCK], zero[BLOCK] = {0};

    if (job->steps) {
        for (int g = 0; g < count; g++) scale[g] = job->scales[first + g], inverse[g] = 1.f / job->steps[first + g];
    } else {
        find_grid(job, first, count, size, in_type, scale, zero);
        for (int g = 0; g < BLOCK; g++) inverse[g] = 1.f / scale[g];
    }
    for (int g = 0; g < count; g++) {
        const int64_t start = (first + g) * size;
        const float low = -half - zero[g], high = half - 1 - zero[g], up = inverse[g], down = scale[g];
        for (int64_t i = 0; i < size; i++) {
            float code = nearest(clamp(from_bits(load(in, start + i, in_type)) * up, low, high));
            store(out, start + i, out_type, code * down);
        }
    }
}

/* The default group is so short that loop overhead would dominate, so it gets unrolled code. */
INLINE void typed(const struct job *job, int64_t first, int64_t end, int in_type, int out_type) {
    const int per_block = job->size > 256 ? 1 : BLOCK;
    for (; first < end; first += per_block) {
        const int count = end - first < per_block ? end - first : per_block;
        if (job->size == 32) block(job, first, count, 32, in_type, out_type);
        else block(job, first, count, job->size, in_type, out_type);
    }
}

INLINE void task(const struct job *job, int64_t first, int64_t end) {
    if (job->in_type == FP32 && job->out_type == FP32) typed(job, first, end, FP32, FP32);
    else if (job->in_type == FP32) typed(job, first, end, FP32, BF16);
    else if (job->out_type == FP32) typed(job, first, end, BF16, FP32);
    else typed(job, first, end, BF16, BF16);
}

static void task_portable(const struct job *job, int64_t first, int64_t end) { task(job, first, end); }

#ifdef __x86_64__
TARGET_AVX2
static void task_avx2(const struct job *job, int64_t first, int64_t end) { task(job, first, end); }

TARGET_AVX512
static void task_avx512(const struct job *job, int64_t first, int64_t end) { task(job, first, end); }

static void (*const TASKS[])(const struct job *, int64_t, int64_t) = {task_portable, task_avx2, task_avx512};
#else
static void (*const TASKS[])(const struct job *, int64_t, int64_t) = {task_portable};
#endif

/* The best instruction set that this CPU runs. It runs all those before it too. */
int hwqat_best_isa(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))
        return AVX512;
    if (__builtin_cpu_supports("avx2")) return AVX2;
#endif
    return PORTABLE;
}

void hwqat_fake_quantize(const struct job *job, int isa, int threads) {
    const int64_t per_task = TASK_SIZE / job->size + 1;
    (void)threads;
#pragma omp parallel for schedule(static) num_threads(threads) if (job->groups > per_task)
    for (int64_t first = 0; first < job->groups; first += per_task)
        TASKS[isa](job, first, first + per_task < job->groups ? first + per_task : job->groups);
}
