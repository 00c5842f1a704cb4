/* The product's step in float32. Weights keep their stored width, and are widened in registers. */

/* Of two consecutive inputs, for one vector of a panel's outputs. */
INLINE vec weights_of(const char *pair, enum stored stored, int input, int v) {
    if (stored == STORED_FLOAT32) return load((const float *)pair + input * PANEL + v * LANES);
    if (stored == STORED_FLOAT16) return load_half(pair + 2 * (input * PANEL + v * LANES));
    vec both = load((const float *)pair + v * LANES);
    return input ? upper_halves(both) : lower_halves(both);
}

INLINE void add_pair(vec sums[][TILE_VECTORS], const struct linear *op, int64_t first_row, int rows,
                     int64_t input, const char *pair, enum stored stored, int inputs) {
    const float *in = op->in + first_row * op->in_stride + input;
    UNROLLED for (int i = 0; i < inputs; i++) {
        vec weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = weights_of(pair, stored, i, v);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = splat(in[row * op->in_stride + i]);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[row][v] = mul_add(factor, weights[v], sums[row][v]);
        }
    }
}
