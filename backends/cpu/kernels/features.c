/* How many of library.py's instruction sets this CPU runs. Only the portable build is asked. */
int hwqat_instruction_sets(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    const int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                       __builtin_cpu_supports("avx512vnni");
    return avx512 ? 3 : 2;
#else
    return 1;
#endif
}
