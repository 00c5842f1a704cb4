/* The kernels on 8 lanes. */
#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define RUN run_avx2

/* A product's tile keeps TILE_ROWS * TILE_VECTORS sums in registers. */
enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, STREAMS = 1 };
typedef __m256 vec;

INLINE __m256i first(int n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec load(const float *from) { return _mm256_loadu_ps(from); }
INLINE vec load_half(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vec load_bfloat16(const void *from) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}
INLINE vec load_first(const float *from, int n) { return _mm256_maskload_ps(from, first(n)); }
INLINE void save(float *to, vec x) { _mm256_storeu_ps(to, x); }
INLINE void save_first(float *to, vec x, int n) { _mm256_maskstore_ps(to, first(n), x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE float lane_sum(vec x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
INLINE float lane_max(vec x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

/* In groups of four lanes: `a` gets the even groups of both, and `b` the odd ones. */
INLINE void unzip_groups(vec *a, vec *b) {
    vec even = _mm256_permute2f128_ps(*a, *b, 0x20);
    *b = _mm256_permute2f128_ps(*a, *b, 0x31), *a = even;
}

/* These interleave within each group. */
INLINE vec zip_low(vec a, vec b) { return _mm256_unpacklo_ps(a, b); }
INLINE vec zip_high(vec a, vec b) { return _mm256_unpackhi_ps(a, b); }

#include "vector.h"

#include "run.h"
#endif
