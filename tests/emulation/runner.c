/* Runs a library's kernels under qemu, for on_qemu.py: `runner LIBRARY`.
 *
 * A request is a header, the places in the memory that hold offsets into it, and the memory, which starts
 * with the kernel's arguments. The answer is the kernel's result and the memory. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_THREADS 64

typedef int kernel(const void *arguments);
typedef void body(int64_t first, int64_t end, void *context);

static struct {
    char name[64];
    int64_t threads, pointers, size;
} header;

struct part {
    body *run;
    int64_t first, end;
    void *context;
    pthread_t thread;
};

static void *run_part(void *given) {
    const struct part *part = given;
    part->run(part->first, part->end, part->context);
    return NULL;
}

/* These two stand in for torch's. */
static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, body *run, void *context) {
    struct part parts[MOST_THREADS];
    const int64_t most = (end - begin + grain - 1) / grain,
                  threads = most < header.threads ? most : header.threads;
    const int64_t each = (end - begin + threads - 1) / threads;
    int count = 0;
    if (threads == 1) return run(begin, end, context), 0;
    for (; begin < end; begin += each, count++) {
        parts[count] = (struct part){run, begin, begin + each < end ? begin + each : end, context, 0};
        if (pthread_create(&parts[count].thread, NULL, run_part, parts + count)) abort();
    }
    while (count--) pthread_join(parts[count].thread, NULL);
    return 0;
}

static int32_t get_num_threads(uint32_t *count) { return *count = header.threads, 0; }

static void *receive(int64_t size) {
    void *memory = aligned_alloc(64, size / 64 * 64 + 64);
    if (!memory || fread(memory, 1, size, stdin) != (size_t)size) abort();
    return memory;
}

static kernel *find(void *library, const char *name) {
    kernel *found = library ? (kernel *)dlsym(library, name) : NULL;
    if (!found) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return found;
}

int main(int count, char **arguments) {
    void *library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : NULL;
    find(library, "hwqat_use_threads")((void *[]){parallel_for, get_num_threads});
    while (fread(&header, sizeof header, 1, stdin) && header.threads <= MOST_THREADS) {
        int64_t *places = receive(8 * header.pointers);
        char *memory = receive(header.size);
        for (int64_t i = 0; i < header.pointers; i++) *(uintptr_t *)(memory + places[i]) += (uintptr_t)memory;
        const int64_t result = find(library, header.name)(memory);
        fwrite(&result, 8, 1, stdout), fwrite(memory, 1, header.size, stdout), fflush(stdout);
        free(places), free(memory);
    }
    return 0;
}
