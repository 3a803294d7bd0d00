/* A token's losses and their gradient, while its logits are in cache. */
#include <math.h>

#include "vector.h"

#define RUN 1024 /* terms that are summed in fp32 before they join the total */

INLINE float top_of(const void *logits, i64 count, int type) {
    floats top = splat(-INFINITY);
    for (i64 i = 0; i < count; i += LANES)
        top = larger(top, first_lanes(get(logits, i, count - i, type), count - i, -INFINITY));
    return largest_of(top);
}

INLINE void one_token(void *z, const void *teacher, i64 target, float *losses, float *q, float *p, i64 count,
                      int type, float kl_share) {
    const float z_top = top_of(z, count, type), t_top = teacher ? top_of(teacher, count, type) : 0;
    double q_sum = 0, p_sum = 0, gap = 0;
    for (i64 first = 0; first < count; first += RUN) {
        floats qs = {0}, ps = {0}, gaps = {0};
        for (i64 i = first; i < least(first + RUN, count); i += LANES) {
            const floats own = get(z, i, count - i, type) - z_top;
            qs += *(floats *)(q + i) = first_lanes(exponential(own), count - i, 0);
            if (!teacher) continue;
            const floats taught = get(teacher, i, count - i, type) - t_top;
            const floats weight = first_lanes(exponential(taught), count - i, 0);
            ps += *(floats *)(p + i) = weight, gaps = madd(weight, taught - own, gaps);
        }
        q_sum += sum_of(qs), p_sum += sum_of(ps), gap += sum_of(gaps);
    }
    losses[0] = log(q_sum) - (get(z, target, 1, type)[0] - z_top);
    losses[1] = teacher ? gap / p_sum + log(q_sum / p_sum) : 0;

    const float q_factor = 1 / q_sum, p_factor = teacher ? kl_share / p_sum : 0;
    for (i64 i = 0; i < count; i += LANES) {
        floats grad = *(floats *)(q + i) * q_factor;
        if (teacher) grad -= *(floats *)(p + i) * p_factor;
        if (i <= target && target < i + LANES) grad[target - i] -= 1 - kl_share;
        put(z, i, count - i, type, grad);
    }
}

/* `losses` (tokens, 2) gets the label loss and the KL from `teacher`, which may be null. `logits` become the
 * gradient of their mix. */
int hwqat_token_losses(void *logits, const void *teacher, const i64 *targets, float *losses, i64 tokens,
                       i64 count, i64 type, double kl_share, i64 threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        const i64 room = padded(count, LANES);
        float *q = allocate(4 * 2 * room);
        failed = !q;
#pragma omp for schedule(static) nowait
        for (i64 t = 0; t < tokens; t++)
            if (q)
                one_token(at(logits, t * count, type), teacher ? at(teacher, t * count, type) : NULL,
                          targets[t], losses + 2 * t, q, q + room, count, type, kl_share);
        free(q);
    }
    return failed;
}
