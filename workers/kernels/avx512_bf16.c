/* The product of bfloat16 weights and inputs rounded to bfloat16, two to a lane. */
#include "extensions.h"

#if BUILDS_BFLOAT16
#define EXTENSIONS ",avx512bf16"

#include "avx512.h"
#include "terms.h"

INLINE int64_t rounded_size(const struct linear *op) {
    return pieces(op->inputs, TERMS_AT_ONCE) * TERMS_AT_ONCE;
}

INLINE void add_pair(vec sums[][TILE_VECTORS], const struct linear *op, int64_t first_row, int rows,
                     int64_t input, const char *pair, enum stored stored, int inputs) {
    vec weights[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load((float *)pair + v * LANES);
    UNROLLED for (int row = 0; row < rows; row++) {
        int32_t both;
        memcpy(&both, op->scratch + (first_row + row) * rounded_size(op) + input, sizeof both);
        __m512bh spread = (__m512bh)_mm512_set1_epi32(both);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] = _mm512_dpbf16_ps(sums[row][v], spread, (__m512bh)weights[v]);
    }
}

#include "linear.h"

TARGET void linear_avx512_bf16(const struct linear *op, int64_t rows, struct member *self) {
    for (int64_t first = 0; first < rows; first += SCRATCH_ROWS) {
        struct linear slab = rows_from(op, first);
        int64_t count = least(SCRATCH_ROWS, rows - first);
        FOR_OWN(row, self, count) {
            uint16_t *to = slab.scratch + row * rounded_size(op);
            for (int64_t i = 0; i < op->inputs; i += TERMS_AT_ONCE)
                save_terms(to + i, 0, slab.in + row * op->in_stride + i, op->inputs - i, 1);
        }
        linear(&slab, count, STORED_BFLOAT16, self);
    }
}
#endif
