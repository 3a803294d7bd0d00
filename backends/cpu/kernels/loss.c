/* A token's losses and their gradient, while its logits are in cache. */
#include <math.h>

#include "threads.h"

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
struct losses {
    void *logits;
    const void *teacher;
    const i64 *targets;
    float *losses;
    i64 tokens, count, type;
    double kl_share;
};

static int some_tokens(const void *job, i64 first, i64 end) {
    const struct losses a = *(const struct losses *)job;
    const i64 room = padded(a.count, LANES);
    float *q = allocate(4 * 2 * room);
    if (!q) return 1;
    for (i64 t = first; t < end; t++)
        one_token(at(a.logits, t * a.count, a.type), a.teacher ? at(a.teacher, t * a.count, a.type) : NULL,
                  a.targets[t], a.losses + 2 * t, q, q + room, a.count, a.type, a.kl_share);
    free(q);
    return 0;
}

EXPORTED hwqat_token_losses(const struct losses *a) {
    return in_parallel_by_size(some_tokens, a, a->tokens, a->count);
}
