#include "kernels.h"

#ifdef __x86_64__
#include "team.h"

void run_avx2(const struct op *op, struct member *self);
void run_avx512(const struct op *op, struct member *self);

void kernels_run(enum isa isa, const struct op *ops, int count, int threads) {
    struct team team = {0};
    /* torch has loaded the same OpenMP library, so these are its threads and not rivals. */
#pragma omp parallel num_threads(threads)
    {
        struct member self = {.team = &team, .threads = threads};
        for (int i = 0; i < count; i++) (isa == ISA_AVX512 ? run_avx512 : run_avx2)(&ops[i], &self);
    }
}

#else /* torch then reports no AVX, and nothing calls it */

#include <stdlib.h>

void kernels_run(enum isa isa, const struct op *ops, int count, int threads) { abort(); }

#endif

int kernels_panel_width(enum isa isa) { return isa == ISA_AVX512 ? 64 : 16; }
