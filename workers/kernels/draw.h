/* The sampler's draw on any cpu. workers/sampling/reference.py says what it must give. */
#ifndef STEPRING_DRAW_H
#define STEPRING_DRAW_H

#include <stdbool.h>
#include <stdint.h>

enum number { FLOAT32, FLOAT16, BFLOAT16 };
enum { NOT_FINITE = -2 }; /* as in workers/sequence.py */

/* OPTIONS in workers/sampling/options.py explains the fields. */
struct options {
    uint32_t keys[3];
    int32_t slot, forced, top_k;
    float top_p, log_min_p, temperature, repetition;
};

/* `stride` counts the elements between rows of logits. `table` is the penalties'. `masks` is NULL,
 * or has a bit for each token that a row may draw, in whole words. */
void draw_tokens(int64_t *tokens, const void *logits, enum number type, int rows, int vocab_size,
                 int64_t stride, const struct options *options, const float *table,
                 const uint32_t *masks, bool has_avx2, int threads);

#endif
