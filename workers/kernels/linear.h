/* The matrix product in vector registers. Its step, `add_pair`, comes from the file that includes
 * this: it adds the terms of one or two `inputs` to a tile's sums.
 *
 * Each output is summed over the inputs in order, so a row's result is the same in any batch and
 * on any number of threads. */

enum {
    BLOCK_ROWS = 8 * TILE_ROWS, /* stay in the cache while the panels pass */
    /* In each stream. Decode waits for memory unless it asks this early. */
    AHEAD_BYTES = STREAMS == 1 ? 2048 : 512,
};

/* A panel's first tile brings it from memory. The others would leave memory idle, so they ask for
 * the next panel, `step` bytes further in each stream at each turn. */
struct next_panel {
    const char *at;
    int64_t step;
};

INLINE int64_t pair_bytes(enum stored stored) { return 2 * PANEL * stored_bytes(stored); }

/* In the first stream. */
INLINE const char *panel_at(const struct linear *op, int64_t panel, enum stored stored) {
    return (const char *)op->weights + panel * pieces(op->inputs, 2 * STREAMS) * pair_bytes(stored);
}

/* `rows` and `stored` are constants wherever this is inlined. */
INLINE void linear_tile(const struct linear *op, int64_t first_row, int rows, int64_t panel,
                        enum stored stored, struct next_panel *next) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[row][v] = splat(0);

    const char *turn = panel_at(op, panel, stored);
    /* Whole turns come first. One loop for them and the rest has half the speed on AVX2. */
    const char *ahead = next->at;
    int64_t input = 0, whole = op->inputs - op->inputs % (2 * STREAMS), step = next->step;
    for (; input < whole; turn += pair_bytes(stored), ahead += step) {
        for (int64_t part = 0, stream = 0; part < STREAMS; part++, stream += op->stream_bytes) {
            UNROLLED for (int line = 0; line < pair_bytes(stored); line += LINE_BYTES)
                __builtin_prefetch(turn + stream + AHEAD_BYTES + line);
            if (step) prefetch_far(ahead + stream);
            add_pair(sums, op, first_row, rows, input, turn + stream, stored, 2);
            input += 2;
        }
    }
    for (; input + 1 < op->inputs; input += 2, turn += op->stream_bytes)
        add_pair(sums, op, first_row, rows, input, turn, stored, 2);
    if (input < op->inputs) add_pair(sums, op, first_row, rows, input, turn, stored, 1);
    next->at = ahead;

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
                        enum stored stored, bool owns_next) {
    int64_t tiles = pieces(end - row, TILE_ROWS), step = 0;
    if (owns_next && tiles > 1) step = least(LINE_BYTES, pair_bytes(stored) / (tiles - 1));
    struct next_panel next = {panel_at(op, panel + 1, stored), 0};
    /* Of even height, since one of few rows would mostly widen weights. */
    for (; tiles; tiles--, next.step = step) {
        int height = pieces(end - row, tiles);
        UNROLLED for (int rows = 1; rows <= TILE_ROWS; rows++)
            if (rows == height) linear_tile(op, row, rows, panel, stored, &next);
        row += height;
    }
}

INLINE void linear(const struct linear *op, int64_t rows, enum stored stored, struct member *self) {
    int64_t panels = pieces(op->outputs, PANEL), tasks = panels * pieces(rows, BLOCK_ROWS);
    FOR_OWN(task, self, tasks) {
        int64_t row = task / panels * BLOCK_ROWS, end = least(row + BLOCK_ROWS, rows);
        linear_rows(op, row, end, task % panels, stored, task + 1 < self->last);
    }
}
