/* What the kernels share, on top of an instruction set's own few functions. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "team.h"

#define UNROLLED _Pragma("GCC unroll 16")

enum { LINE_BYTES = 64, PANEL = TILE_VECTORS * LANES };
typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }

/* These touch no more than the `left` elements that remain. */
INLINE vec load_some(const float *from, int64_t left) {
    return left >= LANES ? load(from) : load_first(from, left);
}

INLINE void save_some(float *to, vec x, int64_t left) {
    if (left >= LANES)
        save(to, x);
    else
        save_first(to, x, left);
}

INLINE int64_t stored_bytes(enum stored stored) { return stored == STORED_FLOAT32 ? 4 : 2; }

/* Of float32 or bfloat16, from element `at` on. */
INLINE vec load_stored(const void *from, enum stored stored, int64_t at, int64_t left) {
    if (stored == STORED_FLOAT32) return load_some((const float *)from + at, left);
    if (left >= LANES) return load_bfloat16((const uint16_t *)from + at);
    uint16_t some[LANES] = {0};
    for (int i = 0; i < left; i++) some[i] = ((const uint16_t *)from)[at + i];
    return load_bfloat16(some);
}

/* Of each lane's two bfloat16. The upper one is also a float32's first 8 bits of precision. */
INLINE vec lower_halves(vec pairs) { return (vec)((bits)pairs << 16); }
INLINE vec upper_halves(vec pairs) { return (vec)((bits)pairs & 0xffff0000u); }

/* Into the second-level cache, which lets more requests be under way than the first does. */
INLINE void prefetch_far(const void *line) { __builtin_prefetch(line, 0, 2); }

INLINE struct linear rows_from(const struct linear *op, int64_t row) {
    struct linear rest = *op;
    rest.in += row * op->in_stride, rest.out += row * op->outputs;
    return rest;
}

/* First each square of four by four, and then those squares' places. */
INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (vec *four = rows; four < rows + LANES; four += 4) {
        vec a = zip_low(four[0], four[2]), b = zip_low(four[1], four[3]);
        vec c = zip_high(four[0], four[2]), d = zip_high(four[1], four[3]);
        four[0] = zip_low(a, b), four[1] = zip_high(a, b);
        four[2] = zip_low(c, d), four[3] = zip_high(c, d);
    }
    UNROLLED for (int apart = 4; apart < LANES; apart *= 2)
        UNROLLED for (int i = 0; i < LANES; i++)
            if (!(i & apart)) unzip_groups(&rows[i], &rows[i | apart]);
}

INLINE vec where(bits mask, vec yes, vec no) {
    return (vec)((mask & (bits)yes) | (~mask & (bits)no));
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    vec sum = splat(0);
    for (int64_t i = 0; i < size; i += LANES)
        sum = mul_add(load_some(a + i, size - i), load_some(b + i, size - i), sum);
    return lane_sum(sum);
}

/* e^x = 2^n * e^r, where |r| <= ln(2) / 2 is small enough for seven terms of the series. A NaN
 * stays one. Below -80 it gives 0, which keeps slow denormal numbers out of what follows. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves n in the low bits */
    vec held = smaller(splat(89), larger(splat(-80), x)); /* 89 gives infinity */
    vec rounded = mul_add(held, splat(1.44269504f), rounder), n = rounded - rounder;
    vec r = mul_add(n, splat(1.90465430e-9f), mul_add(n, splat(-0x1.62e43p-1f), held));
    static const float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
    UNROLLED for (int i = 0; i < 7; i++) series = mul_add(series, r, splat(terms[i]));
    vec power = (vec)(((bits)rounded + 127) << 23);
    return where((bits)(x < splat(-80)), splat(0), series * power);
}
