/* The kernels on 16 lanes. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define RUN run_avx512

/* A product's tile keeps TILE_ROWS * TILE_VECTORS sums in registers. */
enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4 };
typedef __m512 vec;

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec load(const float *from) { return _mm512_loadu_ps(from); }
INLINE vec load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec load_first(const float *from, int n) {
    return _mm512_maskz_loadu_ps((1u << n) - 1, from);
}
INLINE void save(float *to, vec x) { _mm512_storeu_ps(to, x); }
INLINE void save_first(float *to, vec x, int n) { _mm512_mask_storeu_ps(to, (1u << n) - 1, x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float lane_sum(vec x) { return _mm512_reduce_add_ps(x); }

#include "run.h"
#endif
