/* One pass finds each block's best score. All later ones skip the blocks that cannot matter.
 * docs/architecture.md has the method. The loops over a block are written for the compiler to
 * vectorise, and round as torch does: build.py forbids fused multiply-adds. */
#include "draw.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i) for (int i = 0; i < BLOCK; i++)

enum { BLOCK = 256, MAX_HALVINGS = 48 };
static const float MAX_NOISE = 23;   /* the least uniform number, 2^-33, gives 22.9 */
static const float WEIGHTLESS = -40; /* a million such tokens weigh less than a rounding error */

struct row {
    const void *logits;
    enum number type;
    int size, blocks;
    struct options asked;
    const float *deductions; /* NULL without penalties */
    const uint32_t *mask;    /* NULL if every token is allowed */
    float *peaks, best;
};

/* Tokens are ranked by falling score, and then by rising id. */
struct place {
    float score;
    int id;
};

/* Of the tokens ahead of a place, with the scores on either side of it. */
struct tally {
    int count;
    double mass;
    float last_in, first_out;
};

/* The top_k-th score lies from `low` to `high`. `count` tokens, of `mass`, outscore `high`. */
struct bracket {
    float low, high;
    int count;
    double mass;
};

INLINE float from_bits(int32_t bits) { return (union { int32_t i; float f; }){.i = bits}.f; }
INLINE int32_t to_bits(float x) { return (union { float f; int32_t i; }){.f = x}.i; }

/* Integers in the floats' order: a compiler vectorises their maximum, and not that of floats. */
INLINE int32_t flipped(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }
INLINE int32_t to_order(float x) { return flipped(to_bits(x)); }
INLINE float from_order(int32_t order) { return from_bits(flipped(order)); }
INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

INLINE float from_half(uint16_t half) {
    int32_t rest = (half & 0x7FFF) << 13;
    float size = rest >= 0x7C00 << 13 ? from_bits(rest | 0x7F800000) : from_bits(rest) * 0x1p112f;
    return half & 0x8000 ? -size : size;
}

INLINE float nan_as_inf(float x) { return x < INFINITY ? x : INFINITY; }

/* It leaves +inf, so that no mask hides a logit that is not finite. */
INLINE void rule_out(const uint32_t *words, int count, float *restrict scores) {
    uint32_t bits[32];
    for (int i = 0; i < 32; i++) bits[i] = 1u << i;
    for (int start = 0; start < count; start += 32) {
        uint32_t word = words[start / 32];
        float *some = scores + start;
        for (int i = 0; i < 32; i++)
            some[i] = ((word & bits[i]) != 0) | (some[i] == INFINITY) ? some[i] : -INFINITY;
    }
}

/* A block's logits. Those past the vocabulary's end are the worst, as are those ruled out. */
INLINE void read_logits(const struct row *row, int block, float *restrict scores) {
    int start = block * BLOCK, count = smaller(BLOCK, row->size - start);
    const float *wide = (const float *)row->logits + start;
    const uint16_t *narrow = (const uint16_t *)row->logits + start;
    if (row->type == FLOAT32)
        for (int i = 0; i < count; i++) scores[i] = nan_as_inf(wide[i]);
    else if (row->type == BFLOAT16)
        for (int i = 0; i < count; i++) scores[i] = nan_as_inf(from_bits((uint32_t)narrow[i] << 16));
    else
        for (int i = 0; i < count; i++) scores[i] = nan_as_inf(from_half(narrow[i]));
    for (int i = count; i < BLOCK; i++) scores[i] = -INFINITY;
    if (row->mask) rule_out(row->mask + start / 32, count, scores);
}

INLINE void penalize(const struct row *row, int block, float *restrict scores) {
    int start = block * BLOCK, count = smaller(BLOCK, row->size - start);
    const float *deductions = row->deductions + start, divisor = row->asked.repetition;
    for (int i = 0; i < count; i++) {
        float old = scores[i], new = (old > 0 ? old / divisor : old * divisor) - deductions[i];
        scores[i] = deductions[i] == INFINITY ? old : new < FLT_MAX ? new : FLT_MAX;
    }
}

INLINE void read_block(const struct row *row, int block, float *restrict scores) {
    read_logits(row, block, scores);
    if (row->deductions) penalize(row, block, scores);
}

INLINE float peak_of(const float *scores) {
    int32_t peak = INT32_MIN;
    EACH(i) peak = larger(peak, to_order(scores[i]));
    return from_order(peak);
}

INLINE float tempered(const struct row *row, float score) {
    return (score - row->best) / row->asked.temperature;
}

/* e^x = 2^n * e^r, for x up to 0. */
INLINE float weight(const struct row *row, float score) {
    const float x = tempered(row, score), rounder = 0x1.8p23f; /* leaves n in the low bits */
    float held = x > WEIGHTLESS ? x : WEIGHTLESS;
    float rounded = held * 1.44269504f + rounder, n = rounded - rounder;
    float r = held - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float series = 1 + (r + r * r * (1 / 2.f + r * (1 / 6.f + r * tail)));
    return x > WEIGHTLESS ? series * from_bits(((uint32_t)to_bits(rounded) + 127) << 23) : 0;
}

INLINE uint32_t mixed(uint32_t bits, uint32_t key, uint32_t multiplier) {
    bits = (bits ^ key) * multiplier;
    return bits ^ (bits >> 16);
}

INLINE uint32_t hash(const struct row *row, int id) {
    const uint32_t *keys = row->asked.keys;
    return mixed(mixed(mixed(id, keys[0], 0x6A09E667), keys[1], 0x3C6EF373), keys[2], 0x510E527F);
}

INLINE float noise(uint32_t bits) {
    return -logf(-log1pf(-fminf(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
}

INLINE bool is_ahead(float score, int id, struct place of) {
    return (score > of.score) | ((score == of.score) & (id < of.id));
}

/* Fills in the peaks, and gives the first place. Its id is NOT_FINITE if the top logit is not. */
INLINE struct place survey(struct row *row) {
    float scores[BLOCK], top = -INFINITY;
    int first = 0, at = 0;
    for (int block = 0; block < row->blocks; block++) {
        read_logits(row, block, scores);
        float peak = peak_of(scores);
        top = peak > top ? peak : top;
        if (row->deductions) {
            penalize(row, block, scores);
            peak = peak_of(scores);
        }
        row->peaks[block] = peak;
        if (peak > row->peaks[first]) first = block;
    }
    if (isinf(top)) return (struct place){top, NOT_FINITE};
    row->best = row->peaks[first];
    read_block(row, first, scores);
    while (at < BLOCK - 1 && scores[at] != row->best) at++;
    return (struct place){row->best, first * BLOCK + at};
}

/* The token ahead of `cut` that noise lifts highest, of those that min_p keeps. */
INLINE struct place winner(const struct row *row, struct place first, struct place cut) {
    struct place found = first;
    float record = noise(hash(row, first.id)), scores[BLOCK];
    uint32_t bits[BLOCK];
    for (int block = 0; block < row->blocks; block++) {
        float peak = tempered(row, row->peaks[block]);
        if (row->peaks[block] < cut.score || peak < row->asked.log_min_p) continue;
        if (peak + MAX_NOISE < record) continue;
        /* Noise is less than -log(uniform), so only a small hash can make up for the gap. */
        float reach = expf(peak - record) * 0x1.01p32f;
        uint32_t most = reach < 0x1p32f ? (uint32_t)reach : UINT32_MAX, least = UINT32_MAX;
        EACH(i) bits[i] = hash(row, block * BLOCK + i), least = bits[i] < least ? bits[i] : least;
        if (least > most) continue;
        read_block(row, block, scores);
        EACH(i) {
            int id = block * BLOCK + i;
            if (bits[i] > most || !is_ahead(scores[i], id, cut)) continue;
            float score = tempered(row, scores[i]);
            if (score < row->asked.log_min_p) continue;
            float lifted = score + noise(bits[i]);
            if (lifted > record || (lifted == record && id < found.id))
                record = lifted, found = (struct place){scores[i], id};
        }
    }
    return found;
}

INLINE double block_mass(const struct row *row, const float *scores) {
    float weights[BLOCK];
    double mass = 0;
    EACH(i) weights[i] = weight(row, scores[i]);
#pragma omp simd reduction(+ : mass)
    EACH(i) mass += weights[i];
    return mass;
}

/* Without top_p, the mass stays 0. */
INLINE struct tally tally(const struct row *row, struct place of) {
    int32_t count = 0, last_in = INT32_MAX, first_out = to_order(-INFINITY);
    double mass = 0;
    float scores[BLOCK];
    for (int block = 0; block < row->blocks; block++) {
        if (row->peaks[block] < of.score) {
            first_out = larger(first_out, to_order(row->peaks[block]));
            continue;
        }
        read_block(row, block, scores);
        EACH(i) {
            int32_t in = -is_ahead(scores[i], block * BLOCK + i, of), order = to_order(scores[i]);
            count -= in;
            last_in = smaller(last_in, (order & in) | (INT32_MAX & ~in));
            first_out = larger(first_out, (order & ~in) | (INT32_MIN & in));
            scores[i] = in ? scores[i] : -INFINITY;
        }
        if (row->asked.top_p < 1) mass += block_mass(row, scores);
    }
    return (struct tally){count, mass, from_order(last_in), from_order(first_out)};
}

INLINE double whole_mass(const struct row *row) {
    double mass = 0;
    float scores[BLOCK];
    for (int block = 0; block < row->blocks; block++) {
        if (tempered(row, row->peaks[block]) <= WEIGHTLESS) continue;
        read_block(row, block, scores);
        mass += block_mass(row, scores);
    }
    return mass;
}

INLINE bool is_short(const struct row *row, double ahead, double whole) {
    return (float)ahead < row->asked.top_p * (float)whole;
}

/* Whether `ahead` is short of top_p of the top_k tokens' mass. The bracket is narrowed only until
 * both of its ends give the same answer. */
INLINE bool is_short_of_top_k(const struct row *row, double ahead, struct bracket *last) {
    for (int halvings = 0;; halvings++) {
        double low = weight(row, last->low), high = weight(row, last->high);
        int left = row->asked.top_k - last->count;
        if (is_short(row, ahead, last->mass + left * low)) return true;
        if (!is_short(row, ahead, last->mass + left * high) || halvings == MAX_HALVINGS)
            return false;
        float pivot = row->best + row->asked.temperature * log((low + high) / 2);
        if (!(last->low < pivot && pivot <= last->high)) pivot = last->high;
        struct tally above = tally(row, (struct place){pivot, row->size});
        if (above.count >= row->asked.top_k)
            last->low = above.last_in;
        else
            *last = (struct bracket){last->low, above.first_out, above.count, above.mass};
    }
}

/* The tokens that top_k and top_p keep are all ahead of one that they drop. So the winner among
 * those ahead of a dropped winner is drawn next, until one is kept. */
INLINE int draw(struct row row) {
    float peaks[row.blocks];
    row.peaks = peaks;
    struct place first = survey(&row), cut = {-INFINITY, 0};
    if (first.id == NOT_FINITE) return NOT_FINITE;
    if (row.asked.forced >= 0) return row.asked.forced;
    if (row.asked.temperature == 0 || row.best == -INFINITY) return first.id;
    bool has_top_k = row.asked.top_k < row.size, has_top_p = row.asked.top_p < 1;
    struct bracket last = {-INFINITY, row.best, 0, 0};
    double whole = 0;
    for (;;) { /* the cut moves ahead each time, and the first place is always kept */
        cut = winner(&row, first, cut);
        if (cut.id == first.id || !(has_top_k || has_top_p)) return cut.id;
        struct tally ahead = tally(&row, cut);
        if (ahead.count >= row.asked.top_k) continue;
        if (!has_top_p) return cut.id;
        if (!has_top_k && whole == 0) whole = whole_mass(&row);
        if (has_top_k ? is_short_of_top_k(&row, ahead.mass, &last) : is_short(&row, ahead.mass, whole))
            return cut.id;
    }
}

static int draw_anywhere(struct row row) { return draw(row); }

#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
static int draw_with_avx2(struct row row) { return draw(row); }

void draw_tokens(int64_t *tokens, const void *logits, enum number type, int rows, int vocab_size,
                 int64_t stride, const struct options *options, const float *table,
                 const uint32_t *masks, bool has_avx2, int threads) {
    /* These are torch's threads. A team of another size would make OpenMP end or start some. */
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows > 1)
    for (int i = 0; i < rows; i++) {
        struct row row = {
            .logits = (const char *)logits + i * stride * (type == FLOAT32 ? 4 : 2),
            .type = type,
            .size = vocab_size,
            .blocks = (vocab_size + BLOCK - 1) / BLOCK,
            .asked = options[i],
            .mask = masks ? masks + (int64_t)i * ((vocab_size + 31) / 32) : NULL,
            .deductions = options[i].slot < 0 ? NULL : table + (int64_t)options[i].slot * vocab_size,
        };
        tokens[i] = has_avx2 ? draw_with_avx2(row) : draw_anywhere(row);
    }
}
