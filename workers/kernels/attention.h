/* Attention over the pages where they lie. Keys come in chunks, and the softmax is kept up to date
 * as they do, so no memory grows with the context. No slot is read that no query sees. */

enum { CHUNK = 16, WIDE = 2 * LANES, AT_ONCE = 4 };

/* One sequence's keys, from one KV head on. */
struct pages {
    const float *head;
    const int32_t *table;
    int64_t block_size, slot_size;
};

/* Attention of all heads to some of the keys, not yet divided by `total`. */
struct partial {
    float *outs, *best, *total;
};

INLINE void find_keys(const struct pages *pages, int64_t first, int count, const float **keys) {
    int64_t block = first / pages->block_size, offset = first % pages->block_size;
    for (int i = 0; i < count; i++) {
        int64_t slot = pages->table[block] * pages->block_size + offset;
        keys[i] = pages->head + slot * pages->slot_size;
        if (++offset == pages->block_size) block++, offset = 0;
    }
}

INLINE int64_t first_seen(const struct attend *op, int64_t position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

/* Into the second-level cache, which lets more requests be under way than the first does. */
INLINE void prefetch(const struct pages *pages, const float *slot) {
    for (int64_t i = 0; i < pages->slot_size; i += LINE_BYTES / sizeof(float))
        __builtin_prefetch(slot + i, 0, 2);
}

INLINE struct partial partial_of(const struct attend *op, int64_t task) {
    float *outs = op->partial + task * op->heads * (op->size + 2);
    return (struct partial){outs, outs + op->heads * op->size, outs + op->heads * (op->size + 1)};
}

/* out = out * kept + the values by their weights, for `vectors` of a head's elements from `at`. */
INLINE void mix_values(float *out, float kept, const float **keys, const float *weights, int count,
                       int64_t at, int vectors, int64_t left) {
    vec sums[AT_ONCE];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = load_some(out + v * LANES, left) * kept;
    for (int key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec value = load_some(keys[key] + at + v * LANES, left);
            sums[v] = mul_add(splat(weights[key]), value, sums[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++) save_some(out + v * LANES, sums[v], left);
}

/* Decode: one token and the keys from `start` to `end`, with a head's elements along the lanes. */
INLINE void attend_one(const struct attend *op, const struct pages *pages, const float *queries,
                       int64_t start, int64_t end, struct partial into, int64_t size) {
    int64_t heads = op->heads;
    float *outs = into.outs, *best = into.best, *total = into.total;
    for (int64_t head = 0; head < heads; head++) best[head] = -INFINITY, total[head] = 0;
    memset(outs, 0, heads * size * sizeof(float));

    for (int64_t first = start; first < end; first += CHUNK) {
        int known = least(2 * CHUNK, end - first), count = least(CHUNK, known);
        const float *keys[2 * CHUNK];
        find_keys(pages, first, known, keys);
        for (int key = 0; first == start && key < count; key++) prefetch(pages, keys[key]);
        /* The next chunk is asked for in memory's order, evenly while this one is worked on. */
        int coming = CHUNK, pause = 0;
        for (int64_t head = 0; head < heads; head++) {
            int64_t at = head / (op->heads / op->kv_heads) * size;
            float weights[CHUNK], top = best[head], *out = outs + head * size;
            for (int key = 0; key < count; key++) {
                if (!pause-- && coming < known) prefetch(pages, keys[coming++]), pause = heads - 1;
                weights[key] = dot(queries + head * size, keys[key] + at, size) * op->scale;
                top = weights[key] > top ? weights[key] : top;
            }
            for (int key = count; key < CHUNK; key++) weights[key] = -INFINITY;
            vec sum = splat(0);
            for (int key = 0; key < CHUNK; key += LANES) {
                save(weights + key, exponential(load(weights + key) - top));
                sum += load(weights + key);
            }
            float kept = exponential(splat(best[head] - top))[0];
            best[head] = top, total[head] = total[head] * kept + lane_sum(sum);

            int64_t i = 0, value = at + pages->slot_size / 2;
            for (; i + AT_ONCE * LANES <= size; i += AT_ONCE * LANES)
                mix_values(out + i, kept, keys, weights, count, value + i, AT_ONCE, LANES);
            for (; i < size; i += LANES)
                mix_values(out + i, kept, keys, weights, count, value + i, 1, size - i);
        }
    }
}

INLINE void merge_parts(const struct attend *op, int64_t first_task, float *outs) {
    for (int64_t head = 0; head < op->heads; head++) {
        float top = -INFINITY, total = 0, shares[op->parts];
        for (int64_t part = 0; part < op->parts; part++) {
            shares[part] = partial_of(op, first_task + part).best[head];
            top = shares[part] > top ? shares[part] : top;
        }
        for (int64_t part = 0; part < op->parts; part++) {
            shares[part] = exponential(splat(shares[part] - top))[0];
            total += shares[part] * partial_of(op, first_task + part).total[head];
        }
        for (int64_t i = head * op->size, left = op->size; left > 0; i += LANES, left -= LANES) {
            vec sum = splat(0);
            for (int64_t part = 0; part < op->parts; part++) {
                vec out = load_some(partial_of(op, first_task + part).outs + i, left);
                sum = mul_add(splat(shares[part]), out, sum);
            }
            save_some(outs + i, sum / total, left);
        }
    }
}

/* Up to WIDE queries, one in each lane. A key's or a value's elements are then spread over the
 * lanes straight from the page, and nothing is summed across lanes. */
struct lanes {
    vec first[2], last[2]; /* the keys that each sees, counted from the first that any does */
    vec best[2], total[2];
    vec (*queries)[2], (*outs)[2]; /* by element */
};

INLINE void score_keys(const struct lanes *lanes, const float **keys, int64_t first, int64_t size,
                       vec scores[][2]) {
    vec sums[AT_ONCE][2];
    UNROLLED for (int key = 0; key < AT_ONCE; key++) sums[key][0] = sums[key][1] = splat(0);
    for (int64_t i = 0; i < size; i++)
        UNROLLED for (int key = 0; key < AT_ONCE; key++)
            UNROLLED for (int h = 0; h < 2; h++)
                sums[key][h] = mul_add(splat(keys[key][i]), lanes->queries[i][h], sums[key][h]);
    UNROLLED for (int key = 0; key < AT_ONCE; key++)
        UNROLLED for (int h = 0; h < 2; h++) {
            vec number = splat(first + key);
            bits seen = (bits)(number >= lanes->first[h]) & (bits)(number <= lanes->last[h]);
            scores[key][h] = where(seen, sums[key][h], splat(-INFINITY));
        }
}

INLINE void mix_elements(vec outs[][2], const vec kept[2], const float **keys, vec weights[][2],
                         int count, int64_t at, int elements) {
    vec sums[AT_ONCE][2];
    UNROLLED for (int i = 0; i < elements; i++)
        UNROLLED for (int h = 0; h < 2; h++) sums[i][h] = outs[i][h] * kept[h];
    for (int key = 0; key < count; key++)
        UNROLLED for (int i = 0; i < elements; i++)
            UNROLLED for (int h = 0; h < 2; h++)
                sums[i][h] = mul_add(splat(keys[key][at + i]), weights[key][h], sums[i][h]);
    UNROLLED for (int i = 0; i < elements; i++)
        UNROLLED for (int h = 0; h < 2; h++) outs[i][h] = sums[i][h];
}

INLINE void attend_chunk(struct lanes *lanes, const float **keys, int64_t first, int count,
                         int64_t size, int64_t to_value) {
    vec weights[CHUNK][2], kept[2];
    for (int key = count; key % AT_ONCE; key++) keys[key] = keys[0];
    for (int key = 0; key < count; key += AT_ONCE)
        score_keys(lanes, keys + key, first + key, size, weights + key);
    for (int h = 0; h < 2; h++) {
        vec top = lanes->best[h], sum = splat(0);
        for (int key = 0; key < count; key++) top = larger(top, weights[key][h]);
        for (int key = 0; key < count; key++)
            sum += weights[key][h] = exponential(weights[key][h] - top);
        kept[h] = exponential(lanes->best[h] - top);
        lanes->best[h] = top, lanes->total[h] = mul_add(lanes->total[h], kept[h], sum);
    }
    int64_t i = 0;
    for (; i + AT_ONCE <= size; i += AT_ONCE)
        mix_elements(lanes->outs + i, kept, keys, weights, count, to_value + i, AT_ONCE);
    for (; i < size; i++)
        mix_elements(lanes->outs + i, kept, keys, weights, count, to_value + i, 1);
}

/* Prefill: `count` of a tile's queries from `from` on, numbered by token and then by head. */
static TARGET void attend_many(const struct attend *op, const struct pages *pages, int64_t position,
                               const float *queries, float *outs, int64_t from, int count) {
    int64_t size = op->size, sharing = op->heads / op->kv_heads;
    int64_t start = first_seen(op, position + from / sharing);
    int64_t end = position + (from + count - 1) / sharing + 1;
    vec by_element[2][size][2];
    struct lanes lanes = {.queries = by_element[0], .outs = by_element[1]};
    memset(by_element, 0, sizeof by_element);
    /* Finite, since a query may see no key of the first chunk. */
    lanes.best[0] = lanes.best[1] = splat(-3e38f);
    for (int lane = 0; lane < count; lane++) {
        int64_t token = (from + lane) / sharing, head = (from + lane) % sharing;
        const float *query = queries + token * op->query_stride + head * size;
        int h = lane / LANES, at = lane % LANES;
        lanes.first[h][at] = first_seen(op, position + token) - start;
        lanes.last[h][at] = position + token - start;
        for (int64_t i = 0; i < size; i++) ((float *)lanes.queries[i])[lane] = query[i] * op->scale;
    }
    for (int64_t first = start; first < end; first += CHUNK) {
        const float *keys[CHUNK];
        int found = least(CHUNK, end - first);
        find_keys(pages, first, found, keys);
        attend_chunk(&lanes, keys, first - start, found, size, pages->slot_size / 2);
    }
    for (int lane = 0; lane < count; lane++) {
        int64_t token = (from + lane) / sharing, head = (from + lane) % sharing;
        float *out = outs + (token * op->heads + head) * size;
        float factor = 1 / lanes.total[lane / LANES][lane % LANES];
        for (int64_t i = 0; i < size; i++) out[i] = ((float *)lanes.outs[i])[lane] * factor;
    }
}

INLINE void attend_part(const struct attend *op, int64_t task) {
    struct tile tile = op->tiles[task / op->parts];
    int64_t part = task % op->parts, size = op->size, position = op->positions[tile.first_token];
    const float *queries = op->queries + tile.first_token * op->query_stride;
    const int32_t *table = op->tables + tile.table * op->table_stride;
    struct pages pages = {op->cache, table, op->block_size, 2 * op->kv_heads * size};

    if (tile.tokens == 1) {
        int64_t first = first_seen(op, position), keys = position + 1 - first;
        int64_t start = first + keys * part / op->parts;
        int64_t end = first + keys * (part + 1) / op->parts;
        if (size == 64) /* the usual sizes get loops of their own, unrolled */
            attend_one(op, &pages, queries, start, end, partial_of(op, task), 64);
        else if (size == 128)
            attend_one(op, &pages, queries, start, end, partial_of(op, task), 128);
        else
            attend_one(op, &pages, queries, start, end, partial_of(op, task), size);
        return;
    }
    int64_t sharing = op->heads / op->kv_heads, all = tile.tokens * sharing;
    float *outs = op->out + tile.first_token * op->heads * size;
    for (int64_t kv_head = part; kv_head < op->kv_heads; kv_head += op->parts) {
        int64_t at = kv_head * sharing * size;
        pages.head = op->cache + kv_head * size;
        for (int64_t from = 0; from < all; from += WIDE) {
            int count = least(WIDE, all - from);
            attend_many(op, &pages, position, queries + at, outs + at, from, count);
        }
    }
}

static TARGET void attend(const struct attend *op, int64_t tiles, struct member *self) {
    FOR_OWN(task, self, tiles * op->parts) attend_part(op, task);
    FOR_OWN(index, self, tiles) {
        struct tile tile = op->tiles[index];
        if (tile.tokens == 1)
            merge_parts(op, index * op->parts, op->out + tile.first_token * op->heads * op->size);
    }
}
