#include "heads.h"
#include "threads.h"

/* The rotary embedding of x[0] into x[1], or with `backward` its transpose. `cos` and `sin` are (batch,
 * length, size), with `angle_stride` between the rows of the batch. */
struct rotation {
    const struct heads *x;
    const float *cos, *sin;
    i64 angle_stride;
    const struct shape *shape;
    i64 backward;
};

static int rotate_tokens(const void *job, i64 first, i64 end) {
    const struct rotation a = *(const struct rotation *)job;
    const struct heads *x = a.x;
    const struct shape *s = a.shape;
    const float *cos = a.cos, *sin = a.sin;
    const i64 half = s->size / 2, type = s->type;
    for (i64 token = first; token < end; token++) {
        const i64 batch = token / s->length, row = token % s->length,
                  angle = batch * a.angle_stride + row * s->size;
        for (i64 i = 0, n = half; n > 0; i += LANES, n -= LANES) {
            const floats cos_1 = get(cos, angle + i, n, FP32), cos_2 = get(cos, angle + half + i, n, FP32);
            floats into_1 = -get(sin, angle + i, n, FP32), into_2 = get(sin, angle + half + i, n, FP32);
            if (a.backward) {
                const floats swapped = into_1;
                into_1 = into_2, into_2 = swapped;
            }
            for (i64 head = 0; head < s->heads; head++) {
                const void *from = head_of(x, batch, head, row, type);
                const floats one = get(from, i, n, type), other = get(from, half + i, n, type);
                put(head_of(x + 1, batch, head, row, type), i, n, type, one * cos_1 + other * into_1);
                put(head_of(x + 1, batch, head, row, type), half + i, n, type, other * cos_2 + one * into_2);
            }
        }
    }
    return 0;
}

EXPORTED hwqat_rotate(const struct rotation *a) {
    const struct shape *s = a->shape;
    return in_parallel_by_size(rotate_tokens, a, s->batch * s->length, s->heads * s->size);
}
