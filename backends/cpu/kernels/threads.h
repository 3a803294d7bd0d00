/* Sharing work out. The threads are torch's own, borrowed through its stable C interface, so the kernels
 * need no OpenMP from the compiler and no second pool competes for the cores. */
#pragma once
#include "vector.h"

#define TASK_SIZE 16384 /* elements that are worth handing to a thread */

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

/* Adds `own` finished tasks to `done`, and waits until there are `tasks`. What they wrote is then visible. */
void finish_tasks(i64 *done, i64 own, i64 tasks);
