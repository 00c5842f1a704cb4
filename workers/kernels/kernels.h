/* The cpu's kernels. What passes between them is float32, and weights and KV may be narrower.
 * Python describes each call as a `struct op`, and has checked its shapes.
 * Strides count elements. */
#ifndef STEPRING_KERNELS_H
#define STEPRING_KERNELS_H

#include <stdint.h>

/* A processor with one has those before it. */
enum isa { ISA_AVX2, ISA_AVX512, ISA_AVX512_BF16, ISA_AMX };
enum stored { STORED_FLOAT32, STORED_FLOAT16, STORED_BFLOAT16 };

enum {
    TERMS_AT_ONCE = 32, /* a line of bfloat16 */
    SCRATCH_ROWS = 512, /* a product on more goes through them in slabs */
    STRANDS = 16,
    MOST_SPLIT_TOKENS = 16, /* in a pass whose keys the threads may share */
};

/* Weights lie in panels of `width` outputs. A panel's pairs of inputs are dealt in turn to the
 * `streams`, since an Intel core reads many streams of memory half as fast again as one. A stream
 * is (panels, its pairs, 2, width), or for bfloat16 (panels, its pairs, width, 2). */
struct layout {
    int width, streams;
};

/* out = in @ weights.T + bias */
struct linear {
    float *out;
    const float *in, *bias; /* the bias may be NULL */
    const void *weights;
    enum stored stored;
    int64_t inputs, outputs, in_stride, stream_bytes;
    /* For bfloat16 instructions, each input becomes 1 term, or on AMX 3. Otherwise it is 0. */
    int64_t terms;
    /* Has a row of inputs, padded to TERMS_AT_ONCE, for each term. On AMX, a row's terms lie in
     * one tile of 16 such rows, and it has whole tiles. */
    uint16_t *scratch;
};

/* RMS norm of each of a row's `parts`, times a gain of (parts, size). It may work in place. */
struct norm {
    float *out;
    const float *in;
    const void *gain;
    enum stored stored; /* not float16 */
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
    void *out;
    enum stored stored; /* not float16 */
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
    const float *queries;
    const void *cache;
    enum stored stored;       /* not float16 */
    const struct tile *tiles; /* in the tokens' order */
    const int64_t *positions; /* by token */
    const int32_t *tables;
    int64_t heads, kv_heads, size, query_stride, table_stride, block_size;
    int64_t window; /* 0 for none */
    float *scratch; /* room for (tokens up to MOST_SPLIT_TOKENS, STRANDS, heads, size + 32) */
    float scale;
};

enum kind { OP_LINEAR, OP_NORM, OP_SWIGLU, OP_ADD, OP_ROTATE, OP_STORE, OP_ATTEND };

struct op {
    enum kind kind;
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

/* The best that a processor with AVX-512 has, and that the compiler and Linux allow. */
enum isa kernels_extend_avx512(void);

struct layout kernels_layout(enum isa isa, enum stored stored);

/* Runs the ops in order, each on all threads and on so many rows. The processor must have `isa`. */
void kernels_run(enum isa isa, const struct op *ops, int count, int64_t rows, int threads);

#endif
