/* Vectors of 16 lanes. EXTENSIONS names what else the file that includes this uses. */
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma" EXTENSIONS)))
#define INLINE static inline __attribute__((always_inline)) TARGET

/* A product's tile keeps TILE_ROWS * TILE_VECTORS sums in registers. */
enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4, STREAMS = 8 };
typedef __m512 vec;

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec load(const float *from) { return _mm512_loadu_ps(from); }
INLINE vec load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vec load_bfloat16(const void *from) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}
INLINE vec load_first(const float *from, int n) {
    return _mm512_maskz_loadu_ps((1u << n) - 1, from);
}
INLINE void save(float *to, vec x) { _mm512_storeu_ps(to, x); }
INLINE void save_first(float *to, vec x, int n) { _mm512_mask_storeu_ps(to, (1u << n) - 1, x); }
INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float lane_sum(vec x) { return _mm512_reduce_add_ps(x); }
INLINE float lane_max(vec x) { return _mm512_reduce_max_ps(x); }

/* In groups of four lanes: `a` gets the even groups of both, and `b` the odd ones. */
INLINE void unzip_groups(vec *a, vec *b) {
    vec even = _mm512_shuffle_f32x4(*a, *b, 0x88);
    *b = _mm512_shuffle_f32x4(*a, *b, 0xdd), *a = even;
}

/* These interleave within each group. */
INLINE vec zip_low(vec a, vec b) { return _mm512_unpacklo_ps(a, b); }
INLINE vec zip_high(vec a, vec b) { return _mm512_unpackhi_ps(a, b); }

#include "vector.h"
