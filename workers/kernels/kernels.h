/* The cpu's kernels, all in float32 arithmetic. Python describes each call as a `struct op`, and
 * has checked its shapes. Strides count elements. */
#ifndef STEPRING_KERNELS_H
#define STEPRING_KERNELS_H

#include <stdint.h>

enum isa { ISA_AVX2, ISA_AVX512 };
enum stored { STORED_FLOAT32, STORED_FLOAT16, STORED_BFLOAT16 };

/* out = in @ weights.T + bias. The weights lie in panels of `kernels_panel_width` outputs, as
 * (panels, inputs, width), or for bfloat16 as (panels, pairs of inputs, width, 2). */
struct linear {
    float *out;
    const float *in, *bias; /* the bias may be NULL */
    const void *weights;
    enum stored stored;
    int64_t inputs, outputs, in_stride;
};

/* RMS norm of each of a row's `parts`, times a gain of (parts, size). It may work in place. */
struct norm {
    float *out;
    const float *in, *gain;
    int64_t parts, size, in_stride, out_stride;
    float epsilon;
};

/* out = silu(the first half of a row) * its second half */
struct swiglu {
    float *out;
    const float *in;
    int64_t size;
};

/* out += factor * in */
struct add {
    float *out;
    const float *in;
    int64_t size;
    float factor;
};

/* Turns a row's heads in place. `cos` and `sin` have `size` elements for each row. */
struct rotate {
    float *heads;
    const float *cos, *sin;
    int64_t count, size, stride;
};

/* out[slots[row]] = in[row] */
struct store {
    float *out;
    const float *in;
    const int64_t *slots;
    int64_t size, in_stride;
};

/* Consecutive queries of one sequence. */
struct tile {
    int64_t first_token, tokens, table;
};

/* Causal attention over a cache of (slots, key heads then value heads, size). */
struct attend {
    float *out;
    const float *queries, *cache;
    const struct tile *tiles;
    const int64_t *positions; /* by token */
    const int32_t *tables;
    int64_t heads, kv_heads, size, query_stride, table_stride, block_size;
    int64_t window; /* 0 for none */
    /* Each tile is so many tasks: a single token's keys are parted, and other tiles' heads. */
    int64_t parts;
    float *partial; /* room for (tiles, parts, heads, size + 2) */
    float scale;
};

enum kind { OP_LINEAR, OP_NORM, OP_SWIGLU, OP_ADD, OP_ROTATE, OP_STORE, OP_ATTEND };

struct op {
    enum kind kind;
    int64_t rows; /* tiles, for OP_ATTEND */
    union {
        struct linear linear;
        struct norm norm;
        struct swiglu swiglu;
        struct add add;
        struct rotate rotate;
        struct store store;
        struct attend attend;
    };
};

int kernels_panel_width(enum isa isa);

/* Runs the ops in order, each on all threads. The processor must have `isa`. */
void kernels_run(enum isa isa, const struct op *ops, int count, int threads);

#endif
