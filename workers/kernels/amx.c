/* The product of bfloat16 weights on AMX's tiles.
 *
 * Each of a row's terms is a row of a tile, and is summed apart from all others, over the inputs in
 * order. So a row's result is the same in any batch and on any number of threads. */
#include "extensions.h"

#if BUILDS_BFLOAT16
#define EXTENSIONS ",avx512bf16,amx-tile,amx-bf16"

#include "avx512.h"
#include "terms.h"

enum {
    HEIGHT = 16, /* of a tile, whose rows are a line each. Each row of weights has its own stream */
    WIDTH = 32,  /* of a panel: two tiles, side by side */
    TILE_SIZE = HEIGHT * TERMS_AT_ONCE,
    STEP_BYTES = 2 * LINE_BYTES,  /* in each stream */
    AHEAD_BYTES = 2 * STEP_BYTES, /* decode waits for memory unless it asks this early */
    BLOCK_BYTES = 1 << 20,        /* of inputs, which stay in the cache while the panels pass */
};

/* The intrinsics take only literal numbers. A pass multiplies two tiles of inputs by a panel. */
#define UPPER_LEFT 0
#define UPPER_RIGHT 1
#define LOWER_LEFT 2
#define LOWER_RIGHT 3
#define UPPER 4
#define LOWER 5
#define LEFT 6
#define RIGHT 7

/* gcc's tile intrinsics do not say what memory they touch. */
#define TOUCH(memory) __asm__ volatile("" : : "r"(memory) : "memory")

INLINE int64_t steps_of(const struct linear *op) { return pieces(op->inputs, TERMS_AT_ONCE); }
INLINE int64_t rows_per_tile(const struct linear *op) { return HEIGHT / (int)op->terms; }

INLINE void configure(int height) {
    struct {
        _Alignas(64) uint8_t palette;
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int tile = 0; tile <= RIGHT; tile++)
        config.row_bytes[tile] = LINE_BYTES, config.rows[tile] = tile < LEFT ? height : HEIGHT;
    TOUCH(&config);
    _tile_loadconfig(&config);
}

/* The scratch is (tiles, steps, HEIGHT, TERMS_AT_ONCE). */
INLINE void lay_out_row(const struct linear *op, int64_t row) {
    int64_t tile = row / rows_per_tile(op), line = row % rows_per_tile(op) * op->terms;
    uint16_t *to = op->scratch + tile * steps_of(op) * TILE_SIZE + line * TERMS_AT_ONCE;
    for (int64_t i = 0; i < op->inputs; i += TERMS_AT_ONCE, to += TILE_SIZE)
        save_terms(to, TERMS_AT_ONCE, op->in + row * op->in_stride + i, op->inputs - i, op->terms);
}

INLINE void prefetch_tile(const char *weights, int64_t stream_bytes) {
    UNROLLED for (int stream = 0; stream < HEIGHT; stream++)
        __builtin_prefetch(weights + stream * stream_bytes + AHEAD_BYTES);
}

/* A panel's first pass brings it from memory. */
INLINE void multiply(const struct linear *op, float sums[][HEIGHT][WIDTH], const uint16_t *in,
                     const char *weights, bool has_lower, bool is_first) {
    int64_t steps = steps_of(op), stride = op->stream_bytes;
    TOUCH(in);
    _tile_zero(UPPER_LEFT);
    _tile_zero(UPPER_RIGHT);
    if (has_lower) {
        _tile_zero(LOWER_LEFT);
        _tile_zero(LOWER_RIGHT);
    }
    for (int64_t step = 0; step < steps; step++, in += TILE_SIZE, weights += STEP_BYTES) {
        if (is_first) prefetch_tile(weights, stride);
        _tile_loadd(LEFT, weights, stride);
        _tile_stream_loadd(UPPER, in, LINE_BYTES);
        _tile_dpbf16ps(UPPER_LEFT, UPPER, LEFT);
        if (is_first) prefetch_tile(weights + LINE_BYTES, stride);
        _tile_loadd(RIGHT, weights + LINE_BYTES, stride);
        _tile_dpbf16ps(UPPER_RIGHT, UPPER, RIGHT);
        if (!has_lower) continue;
        _tile_stream_loadd(LOWER, in + steps * TILE_SIZE, LINE_BYTES);
        _tile_dpbf16ps(LOWER_LEFT, LOWER, LEFT);
        _tile_dpbf16ps(LOWER_RIGHT, LOWER, RIGHT);
    }
    _tile_stored(UPPER_LEFT, sums[0][0], sizeof sums[0][0]);
    _tile_stored(UPPER_RIGHT, sums[0][0] + LANES, sizeof sums[0][0]);
    if (has_lower) {
        _tile_stored(LOWER_LEFT, sums[1][0], sizeof sums[0][0]);
        _tile_stored(LOWER_RIGHT, sums[1][0] + LANES, sizeof sums[0][0]);
    }
    TOUCH(sums);
}

/* Adds up each row's terms, the smallest first. */
INLINE void save_rows(const struct linear *op, float sums[][WIDTH], int64_t first_row,
                      int64_t end, int64_t panel) {
    for (int at = 0; at < WIDTH; at += LANES) {
        int64_t column = panel * WIDTH + at, left = op->outputs - column;
        if (left <= 0) return;
        vec bias = op->bias ? load_some(op->bias + column, left) : splat(0);
        for (int64_t row = first_row, line = 0; row < end; row++, line += op->terms) {
            vec sum = load(sums[line] + at);
            if (op->terms > 1) sum += load(sums[line + 1] + at) + load(sums[line + 2] + at);
            save_some(op->out + row * op->outputs + column, sum + bias, left);
        }
    }
}

/* The slab's rows from `start` to before `end`, by one panel. */
INLINE void multiply_rows(const struct linear *op, int64_t start, int64_t end, int64_t panel) {
    int64_t steps = steps_of(op), each = rows_per_tile(op);
    const char *weights = (const char *)op->weights + panel * steps * STEP_BYTES;
    const uint16_t *in = op->scratch + start / each * steps * TILE_SIZE;
    for (int64_t row = start; row < end; row += 2 * each, in += 2 * steps * TILE_SIZE) {
        int64_t middle = least(row + each, end), last = least(row + 2 * each, end);
        /* The outputs lie too far apart for the processor to foresee. */
        for (int64_t at = row; at < last; at++)
            for (int column = 0; column < WIDTH; column += LANES)
                prefetch_far(op->out + at * op->outputs + panel * WIDTH + column);
        _Alignas(LINE_BYTES) float sums[2][HEIGHT][WIDTH];
        multiply(op, sums, in, weights, middle < last, row == start);
        save_rows(op, sums[0], row, middle, panel);
        save_rows(op, sums[1], middle, last, panel);
    }
}

INLINE void multiply_slab(const struct linear *op, int64_t rows, struct member *self) {
    FOR_OWN(row, self, rows) lay_out_row(op, row);
    int64_t pass_rows = 2 * rows_per_tile(op), panels = pieces(op->outputs, WIDTH);
    int64_t most_passes = pieces(BLOCK_BYTES, 2 * steps_of(op) * TILE_SIZE * sizeof(uint16_t));
    int64_t blocks = pieces(rows, most_passes * pass_rows);
    int64_t block_rows = pieces(rows, blocks * pass_rows) * pass_rows;
    FOR_OWN(task, self, panels * pieces(rows, block_rows)) {
        int64_t row = task / panels * block_rows;
        multiply_rows(op, row, least(row + block_rows, rows), task % panels);
    }
}

TARGET void linear_amx(const struct linear *op, int64_t rows, struct member *self) {
    int64_t slab_rows = SCRATCH_ROWS / HEIGHT * rows_per_tile(op);
    configure(least(rows, rows_per_tile(op)) * op->terms);
    for (int64_t first = 0; first < rows; first += slab_rows) {
        struct linear slab = rows_from(op, first);
        multiply_slab(&slab, least(slab_rows, rows - first), self);
    }
    _tile_release(); /* or Linux would save 8 KiB whenever it switches the thread */
}
#endif
