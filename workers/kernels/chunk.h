/* Attention of a tile's queries to one chunk of keys: two small products with a softmax between.
 *
 * The keys, and then the values, are first widened into a buffer that all the queries share. A
 * query's arithmetic depends on nothing but its own numbers and the keys that it sees. */

enum { CHUNK = 64 };

struct range {
    int64_t start, end;
};

/* The part of a chunk that a tile sees, for one KV head. The range counts from its start. */
struct chunk {
    int64_t first_key;
    struct range seen;
    const char *keys[CHUNK];
};

/* The queries of a tile that share a KV head, numbered by token and then by head. */
struct queries {
    int64_t count;
    const float *elements;    /* (count, size), scaled */
    const struct range *seen; /* the keys of each */
};

/* A query's attention to some of the keys is a row of `state_size`: its output, not yet divided,
 * and then the best score and the total of the weights. */
enum { BEST, TOTAL };
INLINE int64_t padded_size(const struct attend *op) { return pieces(op->size, LANES) * LANES; }
INLINE int64_t state_size(const struct attend *op) { return padded_size(op) + LANES; }

INLINE int64_t head_bytes(const struct attend *op) { return op->size * stored_bytes(op->stored); }

INLINE struct range clipped(struct range keys, int64_t first_key) {
    int64_t start = keys.start - first_key;
    return (struct range){start > 0 ? start : 0, least(CHUNK, keys.end - first_key)};
}

INLINE void prefetch_head(const struct attend *op, const char *head) {
    for (int64_t i = 0; i < head_bytes(op); i += LINE_BYTES) prefetch_far(head + i);
}

/* Asks for the heads at `offset` from the chunk's keys, in `count` of its slots from `key` on. */
INLINE void prefetch_slots(const struct attend *op, const struct chunk *chunk, int64_t offset,
                           int64_t key, int64_t count) {
    int64_t end = least(key + count, chunk->seen.end);
    for (key = key > chunk->seen.start ? key : chunk->seen.start; key < end; key++)
        prefetch_head(op, chunk->keys[key] + offset);
}

/* LANES keys from `first` on, into `staged` as (size, CHUNK). bfloat16 is turned two to a lane. */
INLINE void stage_keys(const struct attend *op, const struct chunk *chunk, int first,
                       float *staged) {
    bool is_narrow = op->stored == STORED_BFLOAT16;
    int64_t words = op->size >> is_narrow;
    for (int64_t word = 0; word < words; word += LANES) {
        vec square[LANES];
        UNROLLED for (int key = 0; key < LANES; key++)
            square[key] = load_some((const float *)chunk->keys[first + key] + word, words - word);
        transpose(square);
        float *to = staged + (word << is_narrow) * CHUNK + first;
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (is_narrow) {
                save(to + 2 * i * CHUNK, lower_halves(square[i]));
                save(to + (2 * i + 1) * CHUNK, upper_halves(square[i]));
            } else {
                save(to + i * CHUNK, square[i]);
            }
        }
    }
}

/* out = out * kept + a @ b, for `rows` of `vectors` each. Without `kept`, out = a @ b. */
struct product {
    float *out;
    const float *kept, *a, *b;
    int64_t out_stride, a_stride, b_stride, steps;
};

INLINE void product_tile(const struct product *p, int rows, int64_t column, int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    float *out = p->out + column;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = splat(0);
            if (p->kept) sums[row][v] = load(out + row * p->out_stride + v * LANES) * p->kept[row];
        }
    const float *b = p->b + column;
    for (int64_t step = 0; step < p->steps; step++, b += p->b_stride) {
        vec line[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) line[v] = load(b + v * LANES);
        UNROLLED for (int row = 0; row < rows; row++) {
            vec factor = splat(p->a[row * p->a_stride + step]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[row][v] = mul_add(factor, line[v], sums[row][v]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            save(out + row * p->out_stride + v * LANES, sums[row][v]);
}

static TARGET void multiply(struct product p, int height, int64_t column, int64_t end) {
    UNROLLED for (int rows = 1; rows <= TILE_ROWS; rows++) {
        if (rows != height) continue;
        for (; column + PANEL <= end; column += PANEL) product_tile(&p, rows, column, TILE_VECTORS);
        for (; column < end; column += LANES) product_tile(&p, rows, column, 1);
    }
}

/* Turns a query's scores into weights. Returns the share that its output so far keeps. */
INLINE float weigh(float *scores, struct range seen, float *tally) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec masked[CHUNK / LANES], top = splat(tally[BEST]), total = splat(0);
    UNROLLED for (int v = 0; v < CHUNK / LANES; v++) {
        masked[v] = load(scores + v * LANES);
        if (seen.end - seen.start < CHUNK) {
            vec key = load(numbers) + (float)(v * LANES);
            bits sees = (bits)(key >= splat(seen.start)) & (bits)(key < splat(seen.end));
            masked[v] = where(sees, masked[v], splat(-INFINITY));
        }
        top = larger(top, masked[v]);
    }
    float best = lane_max(top), kept = exponential(splat(tally[BEST] - best))[0];
    UNROLLED for (int v = 0; v < CHUNK / LANES; v++) {
        vec weights = exponential(masked[v] - best);
        save(scores + v * LANES, weights), total += weights;
    }
    tally[BEST] = best, tally[TOTAL] = fmaf(tally[TOTAL], kept, lane_sum(total));
    return kept;
}

/* How many queries from `first` on go through a product together: they see the same keys, since a
 * weight of 0 would not stop a NaN in the value of a later token. */
INLINE int alike(const struct queries *queries, int64_t first, int64_t first_key) {
    struct range seen = clipped(queries->seen[first], first_key);
    int count = 1;
    for (; count < least(TILE_ROWS, queries->count - first); count++) {
        struct range other = clipped(queries->seen[first + count], first_key);
        if (other.start != seen.start || other.end != seen.end) break;
    }
    return count;
}

/* Brings the queries' `states` up to date, and asks memory for the keys of the `next` chunk. */
static TARGET void attend_chunk(const struct attend *op, const struct queries *queries,
                                const struct chunk *chunk, const struct chunk *next,
                                float *states) {
    int64_t size = op->size, width = padded_size(op), stride = state_size(op);
    int64_t count = queries->count, to_value = op->kv_heads * head_bytes(op);
    _Alignas(LINE_BYTES) float staged[(width + LANES) * CHUNK], weights[count][CHUNK];
    float kept[count];

    int64_t start = chunk->seen.start / PANEL * PANEL, end = pieces(chunk->seen.end, PANEL) * PANEL;
    for (int key = start; key < end; key += LANES) {
        prefetch_slots(op, chunk, to_value, key, LANES);
        if (key < chunk->seen.end)
            stage_keys(op, chunk, key, staged);
        else /* what the stack held may be denormal, and so slow */
            for (int64_t i = 0; i < size; i++) save(staged + i * CHUNK + key, splat(0));
    }
    for (int64_t at = 0; at < count; at += TILE_ROWS) {
        const float *elements = queries->elements + at * size;
        struct product scores = {weights[at], NULL, elements, staged, CHUNK, size, CHUNK, size};
        multiply(scores, least(TILE_ROWS, count - at), start, end);
    }
    for (int64_t at = 0; at < count; at++) {
        struct range seen = clipped(queries->seen[at], chunk->first_key);
        if (seen.start < seen.end)
            kept[at] = weigh(weights[at], seen, states + at * stride + width);
    }

    for (int key = 0; key < CHUNK; key++) {
        prefetch_slots(op, next, 0, key, 1);
        if (key < chunk->seen.start || key >= chunk->seen.end) continue;
        for (int64_t i = 0; i < size; i += LANES)
            save(staged + key * width + i,
                 load_stored(chunk->keys[key] + to_value, op->stored, i, size - i));
    }
    for (int64_t at = 0, rows; at < count; at += rows) {
        struct range seen = clipped(queries->seen[at], chunk->first_key);
        rows = alike(queries, at, chunk->first_key);
        if (seen.start >= seen.end) continue;
        struct product values = {
            states + at * stride, kept + at, weights[at] + seen.start, staged + seen.start * width,
            stride,               CHUNK,     width,                    seen.end - seen.start};
        multiply(values, rows, 0, width);
    }
}
