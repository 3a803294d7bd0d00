#include "threads.h"

#include <sched.h>

#define SPINS 2000 /* after so many, the thread that we wait for has probably lost its core */

/* torch_parallel_for and torch_get_num_threads, as torch/csrc/stable/c/shim.h declares them. */
struct pool {
    int32_t (*parallel_for)(i64 begin, i64 end, i64 grain, void (*run)(i64, i64, void *), void *context);
    int32_t (*get_num_threads)(uint32_t *count);
};

static struct pool pool;

EXPORTED hwqat_use_threads(const struct pool *given) {
    pool = *given;
    return 0;
}

i64 thread_count(void) {
    uint32_t count = 1;
    return pool.get_num_threads(&count) ? 1 : count;
}

struct call {
    work *run;
    const void *job;
    int failed;
};

static void run_part(i64 first, i64 end, void *context) {
    struct call *call = context;
    if (call->run(call->job, first, end)) __atomic_store_n(&call->failed, 1, __ATOMIC_RELAXED);
}

int in_parallel(work *run, const void *job, i64 count, i64 grain) {
    if (count <= grain) return count > 0 && run(job, 0, count);
    struct call call = {run, job, 0};
    return pool.parallel_for(0, count, grain, run_part, &call) || call.failed;
}

void finish_tasks(i64 *done, i64 own, i64 tasks) {
    if (own) __atomic_fetch_add(done, own, __ATOMIC_RELEASE);
    for (i64 spins = 0; __atomic_load_n(done, __ATOMIC_ACQUIRE) < tasks; spins++) {
        if (spins > SPINS) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}
