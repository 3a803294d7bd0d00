/* Sharing work out. The threads are torch's own, borrowed through its stable C interface, so the kernels
 * need no OpenMP from the compiler and no second pool competes for the cores. */
#pragma once
#include "vector.h"

#define TASK_SIZE 16384 /* elements that are worth handing to a thread */
#define MOST_SHARES 64

/* Does the items from `first` up to `end`. Returns 1 if memory ran out. */
typedef int work(const void *job, i64 first, i64 end);

i64 thread_count(void);

/* Cuts `count` items into a run for each thread, but into no more runs than there are of `grain` items. */
int in_parallel(work *run, const void *job, i64 count, i64 grain);

/* The same for items of `size` elements, if there are enough of them. */
INLINE int in_parallel_by_size(work *run, const void *job, i64 count, i64 size) {
    return in_parallel(run, job, count, pieces(TASK_SIZE, size + !size));
}

/* For work that hands out its `tasks` by `take`. Each call's `first` is its own, and below `thread_count`.
 * The calls need not run at the same time, so none may wait for another to start. */
INLINE int on_all_threads(work *run, const void *job, i64 tasks) {
    return in_parallel(run, job, least(thread_count(), tasks), 1);
}

INLINE i64 take(i64 *taken) { return __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED); }

/* Tasks, cut into a share for each thread. A thread begins with its own, whose data the kernel before has
 * likely left in its cache, and then helps the others. Between cores without a common cache that matters. */
struct shares {
    i64 tasks, count, taken[MOST_SHARES];
};

INLINE struct shares shares_of(i64 tasks) {
    return (struct shares){.tasks = tasks, .count = least(least(thread_count(), tasks), MOST_SHARES)};
}

/* Returns the next task for thread `me`, or -1 if none is left. */
INLINE i64 take_own_first(struct shares *s, i64 me) {
    for (i64 i = 0; i < s->count; i++) {
        const i64 share = (me + i) % s->count, first = s->tasks * share / s->count;
        const i64 size = s->tasks * (share + 1) / s->count - first;
        if (__atomic_load_n(s->taken + share, __ATOMIC_RELAXED) >= size) continue;
        const i64 task = take(s->taken + share);
        if (task < size) return first + task;
    }
    return -1;
}

/* Adds `own` finished tasks to `done`, and waits until there are `tasks`. What they wrote is then visible. */
void finish_tasks(i64 *done, i64 own, i64 tasks);
