#include "kernels.h"

#ifdef __x86_64__

void run_avx2(const struct op *op);
void run_avx512(const struct op *op);

void kernels_run(enum isa isa, const struct op *ops, int count, int threads) {
    /* torch has loaded the same OpenMP library, so these are its threads and not rivals. */
#pragma omp parallel num_threads(threads)
    for (int i = 0; i < count; i++)
        (isa == ISA_AVX512 ? run_avx512 : run_avx2)(&ops[i]);
}

#else /* torch then reports no AVX, and nothing calls it */

#include <stdlib.h>

void kernels_run(enum isa isa, const struct op *ops, int count, int threads) { abort(); }

#endif

int kernels_panel_width(enum isa isa) { return isa == ISA_AVX512 ? 32 : 16; }
