/* The matrix product. Weights stay in their stored width and are widened in registers.
 *
 * Each output is summed over the inputs in order, so a row's result is the same in any batch and
 * on any number of threads. */

enum {
    PANEL = TILE_VECTORS * LANES,
    BLOCK_ROWS = 8 * TILE_ROWS, /* stay in the cache while the panels pass */
    AHEAD_BYTES = 2048,         /* decode waits for memory unless it asks this early */
};

/* Of two consecutive inputs, for one vector of a panel's outputs. */
INLINE vec weights_of(const char *pair, enum stored stored, int input, int v) {
    if (stored == STORED_FLOAT32) return load((const float *)pair + input * PANEL + v * LANES);
    if (stored == STORED_FLOAT16) return load_half(pair + 2 * (input * PANEL + v * LANES));
    bits both = (bits)load((const float *)pair + v * LANES);
    return (vec)(input ? both & 0xffff0000u : both << 16);
}

INLINE void accumulate(vec sums[][TILE_VECTORS], const float *in, int64_t stride, int rows,
                       const char *pair, enum stored stored, int input) {
    vec weights[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[v] = weights_of(pair, stored, input, v);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] = mul_add(splat(in[row * stride + input]), weights[v], sums[row][v]);
}

/* `rows` and `stored` are constants wherever this is inlined. */
INLINE void linear_tile(const struct linear *op, int64_t first_row, int rows, int64_t panel,
                        enum stored stored) {
    const int64_t pair_bytes = 2 * PANEL * (stored == STORED_FLOAT32 ? 4 : 2);
    const char *pair = (const char *)op->weights + panel * pieces(op->inputs, 2) * pair_bytes;
    const float *in = op->in + first_row * op->in_stride;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[row][v] = splat(0);

    for (const float *end = in + (op->inputs & ~1); in < end; in += 2, pair += pair_bytes) {
        UNROLLED for (int line = 0; line < pair_bytes; line += LINE_BYTES)
            __builtin_prefetch(pair + AHEAD_BYTES + line);
        accumulate(sums, in, op->in_stride, rows, pair, stored, 0);
        accumulate(sums, in, op->in_stride, rows, pair, stored, 1);
    }
    if (op->inputs % 2) accumulate(sums, in, op->in_stride, rows, pair, stored, 0);

    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        int64_t column = panel * PANEL + v * LANES, left = op->outputs - column;
        if (left <= 0) return;
        vec bias = op->bias ? load_some(op->bias + column, left) : splat(0);
        float *out = op->out + first_row * op->outputs + column;
        UNROLLED for (int row = 0; row < rows; row++)
            save_some(out + row * op->outputs, sums[row][v] + bias, left);
    }
}

INLINE void linear_rows(const struct linear *op, int64_t row, int64_t end, int64_t panel,
                        enum stored stored) {
    for (; end - row >= TILE_ROWS; row += TILE_ROWS) linear_tile(op, row, TILE_ROWS, panel, stored);
    UNROLLED for (int rows = 1; rows < TILE_ROWS; rows++)
        if (end - row == rows) linear_tile(op, row, rows, panel, stored);
}

static TARGET void linear(const struct linear *op, int64_t rows, struct member *self) {
    int64_t panels = pieces(op->outputs, PANEL), tasks = panels * pieces(rows, BLOCK_ROWS);
    FOR_OWN(task, self, tasks) {
        int64_t panel = task % panels, row = task / panels * BLOCK_ROWS;
        int64_t end = least(row + BLOCK_ROWS, rows);
        if (op->stored == STORED_BFLOAT16)
            linear_rows(op, row, end, panel, STORED_BFLOAT16);
        else if (op->stored == STORED_FLOAT16)
            linear_rows(op, row, end, panel, STORED_FLOAT16);
        else
            linear_rows(op, row, end, panel, STORED_FLOAT32);
    }
}
