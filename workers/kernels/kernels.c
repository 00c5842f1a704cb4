#include "kernels.h"

#include "extensions.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "team.h"

void run_avx2(const struct op *op, int64_t rows, struct member *self);
void run_avx512(const struct op *op, int64_t rows, struct member *self);
void linear_avx512_bf16(const struct linear *op, int64_t rows, struct member *self);
void linear_amx(const struct linear *op, int64_t rows, struct member *self);

enum { CPUID_AVX512_BF16 = 1 << 5, CPUID_AMX_BF16_AND_TILE = 1 << 22 | 1 << 24 };
enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };

enum isa kernels_extend_avx512(void) {
    unsigned a, b, c, d;
    if (!BUILDS_BFLOAT16 || !__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a & CPUID_AVX512_BF16))
        return ISA_AVX512;
    __cpuid_count(7, 0, a, b, c, d);
    /* Linux saves the tiles only of a process that has asked, and of its forks. */
    bool has_amx = (d & CPUID_AMX_BF16_AND_TILE) == CPUID_AMX_BF16_AND_TILE &&
                   !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
    return has_amx ? ISA_AMX : ISA_AVX512_BF16;
}

static void run(enum isa isa, const struct op *op, int64_t rows, struct member *self) {
#if BUILDS_BFLOAT16
    if (op->kind == OP_LINEAR && op->linear.terms) {
        (isa == ISA_AMX ? linear_amx : linear_avx512_bf16)(&op->linear, rows, self);
        return;
    }
#endif
    (isa == ISA_AVX2 ? run_avx2 : run_avx512)(op, rows, self);
}

void kernels_run(enum isa isa, const struct op *ops, int count, int64_t rows, int threads) {
    if (!rows) return;
    struct team team = {0};
    /* torch has loaded the same OpenMP library, so these are its threads and not rivals. */
#pragma omp parallel num_threads(threads)
    {
        struct member self = {.team = &team, .threads = threads};
        for (int i = 0; i < count; i++) run(isa, &ops[i], rows, &self);
    }
}

#else /* torch then reports no AVX, and nothing calls these */

#include <stdlib.h>

enum isa kernels_extend_avx512(void) { abort(); }
void kernels_run(enum isa isa, const struct op *ops, int count, int64_t rows, int threads) {
    abort();
}

#endif

struct layout kernels_layout(enum isa isa, enum stored stored) {
    if (isa == ISA_AMX && stored == STORED_BFLOAT16) return (struct layout){32, 16};
    return isa == ISA_AVX2 ? (struct layout){16, 1} : (struct layout){64, 8};
}
