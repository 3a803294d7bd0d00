/* Which instruction sets this CPU runs. Only the portable build is asked. */
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "vector.h"

/* A bit for each of library.py's, in its order. */
enum { PORTABLE = 1, AVX2 = 2, AVX_VNNI = 4, AVX512 = 8, DOTPROD = 16, I8MM = 32 };

#if defined(__x86_64__)
static int extensions(void) {
    unsigned a, b, c, d;
    const int f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    const int vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    const int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                       __builtin_cpu_supports("avx512vnni");
    return AVX2 | vnni * AVX_VNNI | avx512 * AVX512;
}
#elif defined(__aarch64__) && defined(__APPLE__)
static int has(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

static int extensions(void) {
    return has("hw.optional.arm.FEAT_DotProd") ? DOTPROD | has("hw.optional.arm.FEAT_I8MM") * I8MM : 0;
}
#elif defined(__aarch64__) && defined(__linux__)
/* HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name. */
static int extensions(void) {
    return getauxval(AT_HWCAP) >> 20 & 1 ? DOTPROD | (getauxval(AT_HWCAP2) >> 13 & 1) * I8MM : 0;
}
#else
static int extensions(void) { return 0; }
#endif

EXPORTED hwqat_instruction_sets(int32_t *const *found) {
    **found = PORTABLE | extensions();
    return 0;
}
