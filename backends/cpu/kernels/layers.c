/* RMS norms and gated activations, each pass in one sweep over memory. */
#include <math.h>

#include "layers.h"
#include "threads.h"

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

struct norm {
    const void *x;
    const float *weight;
    void *out;
    i64 rows, width, type;
    double eps;
};

static int norm_rows(const void *job, i64 first, i64 end) {
    const struct norm a = *(const struct norm *)job;
    for (i64 i = first * a.width; i < end * a.width; i += a.width)
        rms_norm(at(a.x, i, a.type), a.weight, at(a.out, i, a.type), a.width, a.type, a.eps);
    return 0;
}

EXPORTED hwqat_rms_norm(const struct norm *a) { return in_parallel_by_size(norm_rows, a, a->rows, a->width); }

struct norm_backward {
    const void *grad, *x;
    const float *weight;
    void *grad_x;
    float
        *grad_weight; /* (parts, width) zeros, whose rows sum to it in an order that threads cannot change */
    i64 parts, rows, width, type;
    double eps;
};

static int norm_backward_parts(const void *job, i64 first, i64 end) {
    const struct norm_backward a = *(const struct norm_backward *)job;
    const i64 width = a.width, type = a.type;
    for (i64 part = first; part < end; part++)
        for (i64 row = a.rows * part / a.parts; row < a.rows * (part + 1) / a.parts; row++) {
            const i64 start = row * width;
            const float factor = inverse_rms(at(a.x, start, type), width, type, a.eps);
            float *sums = a.grad_weight + part * width;
            floats along = {0};
            for (i64 i = 0, n = width; n > 0; i += LANES, n -= LANES) {
                const floats both = get(a.grad, start + i, n, type) * (get(a.x, start + i, n, type) * factor);
                along = madd(both, get(a.weight, i, n, FP32), along);
                put(sums, i, n, FP32, get(sums, i, n, FP32) + both);
            }
            const float inward = sum_of(along) / width * factor;
            for (i64 i = 0, n = width; n > 0; i += LANES, n -= LANES) {
                const floats direct = get(a.grad, start + i, n, type) * get(a.weight, i, n, FP32);
                put(a.grad_x, start + i, n, type, (direct - get(a.x, start + i, n, type) * inward) * factor);
            }
        }
    return 0;
}

EXPORTED hwqat_rms_norm_backward(const struct norm_backward *a) {
    return in_parallel(norm_backward_parts, a, a->parts, 1);
}

struct gating {
    const void *gate, *up;
    void *out;
    i64 count, type;
};

static int gate_vectors(const void *job, i64 first, i64 end) {
    const struct gating a = *(const struct gating *)job;
    for (i64 i = first * LANES, n = a.count - i; i < end * LANES; i += LANES, n -= LANES)
        put(a.out, i, n, a.type, swiglu(get(a.gate, i, n, a.type), get(a.up, i, n, a.type)));
    return 0;
}

EXPORTED hwqat_swiglu(const struct gating *a) {
    return in_parallel_by_size(gate_vectors, a, pieces(a->count, LANES), LANES);
}

struct gating_backward {
    const void *grad, *gate, *up;
    void *grad_gate, *grad_up;
    i64 count, type;
};

static int gate_backward_vectors(const void *job, i64 first, i64 end) {
    const struct gating_backward a = *(const struct gating_backward *)job;
    for (i64 i = first * LANES, n = a.count - i; i < end * LANES; i += LANES, n -= LANES) {
        const floats x = get(a.gate, i, n, a.type), open = sigmoid(x),
                     through = get(a.grad, i, n, a.type) * open;
        put(a.grad_gate, i, n, a.type, through * get(a.up, i, n, a.type) * (1 + x * (1 - open)));
        put(a.grad_up, i, n, a.type, through * x);
    }
    return 0;
}

EXPORTED hwqat_swiglu_backward(const struct gating_backward *a) {
    return in_parallel_by_size(gate_backward_vectors, a, pieces(a->count, LANES), LANES);
}
