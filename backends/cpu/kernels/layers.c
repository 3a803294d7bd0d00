/* RMS norms and gated activations, each pass in one sweep over memory. */
#include <math.h>

#include "layers.h"

#define TASK_SIZE 16384 /* elements that are worth handing to a thread */

static float inverse_rms(const void *x, i64 width, int type, float eps) {
    floats squares = {0};
    for (i64 i = 0; i < width; i += LANES) {
        const floats value = get(x, i, width - i, type);
        squares = madd(value, value, squares);
    }
    return 1 / sqrtf(sum_of(squares) / width + eps);
}

void rms_norm(const void *x, const float *weight, void *out, i64 width, int type, float eps) {
    const float factor = inverse_rms(x, width, type, eps);
    for (i64 i = 0; i < width; i += LANES)
        put(out, i, width - i, type, get(x, i, width - i, type) * factor * get(weight, i, width - i, FP32));
}

int hwqat_rms_norm(const void *x, const float *weight, void *out, i64 rows, i64 width, i64 type, double eps,
                   i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > TASK_SIZE)
    for (i64 row = 0; row < rows; row++)
        rms_norm(at(x, row * width, type), weight, at(out, row * width, type), width, type, eps);
    return 0;
}

/* `grad_weight` is (parts, width) zeros. Its rows sum to the gradient, in an order that threads cannot
 * change. */
int hwqat_rms_norm_backward(const void *grad, const void *x, const float *weight, void *grad_x,
                            float *grad_weight, i64 parts, i64 rows, i64 width, i64 type, double eps,
                            i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > TASK_SIZE)
    for (i64 part = 0; part < parts; part++)
        for (i64 row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            const i64 start = row * width;
            const float factor = inverse_rms(at(x, start, type), width, type, eps);
            float *sums = grad_weight + part * width;
            floats along = {0};
            for (i64 i = 0, n = width; n > 0; i += LANES, n -= LANES) {
                const floats both = get(grad, start + i, n, type) * (get(x, start + i, n, type) * factor);
                along = madd(both, get(weight, i, n, FP32), along);
                put(sums, i, n, FP32, get(sums, i, n, FP32) + both);
            }
            const float inward = sum_of(along) / width * factor;
            for (i64 i = 0, n = width; n > 0; i += LANES, n -= LANES) {
                const floats direct = get(grad, start + i, n, type) * get(weight, i, n, FP32);
                put(grad_x, start + i, n, type, (direct - get(x, start + i, n, type) * inward) * factor);
            }
        }
    return 0;
}

int hwqat_swiglu(const void *gate, const void *up, void *out, i64 count, i64 type, i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (count > TASK_SIZE)
    for (i64 i = 0; i < count; i += LANES)
        put(out, i, count - i, type, swiglu(get(gate, i, count - i, type), get(up, i, count - i, type)));
    return 0;
}

int hwqat_swiglu_backward(const void *grad, const void *gate, const void *up, void *grad_gate, void *grad_up,
                          i64 count, i64 type, i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (count > TASK_SIZE)
    for (i64 i = 0; i < count; i += LANES) {
        const i64 n = count - i;
        const floats x = get(gate, i, n, type), open = sigmoid(x), through = get(grad, i, n, type) * open;
        put(grad_gate, i, n, type, through * get(up, i, n, type) * (1 + x * (1 - open)));
        put(grad_up, i, n, type, through * x);
    }
    return 0;
}
