/* The kernels on 16 lanes. */
#ifdef __x86_64__
#define EXTENSIONS ""
#define RUN run_avx512

#include "avx512.h"
#include "run.h"
#endif
