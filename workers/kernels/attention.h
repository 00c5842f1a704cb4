/* Attention over the pages where they lie. No memory grows with the context, and no slot is read
 * that no query sees.
 *
 * Chunks of keys begin at fixed positions, and are dealt in turn to STRANDS strands. A query keeps
 * a softmax along each strand, and merges those in order. So threads can share the keys of a small
 * pass, and yet a token's result is the same in any batch, in any tile and on any threads. */
#include "chunk.h"

/* A tile's queries for one KV head, and the keys that any of them sees. */
struct task {
    struct tile tile;
    int64_t kv_head;
    struct range seen;
};

INLINE int64_t sharing(const struct attend *op) { return op->heads / op->kv_heads; }

INLINE struct range seen_by(const struct attend *op, int64_t token) {
    int64_t end = op->positions[token] + 1;
    return (struct range){op->window && end > op->window ? end - op->window : 0, end};
}

INLINE struct task task_of(const struct attend *op, int64_t index) {
    struct tile tile = op->tiles[index / op->kv_heads];
    int64_t start = seen_by(op, tile.first_token).start;
    int64_t end = seen_by(op, tile.first_token + tile.tokens - 1).end;
    return (struct task){tile, index % op->kv_heads, {start, end}};
}

/* Where a task's query lies in rows of `stride`. */
INLINE int64_t place_of(const struct attend *op, const struct task *task, int64_t query,
                        int64_t stride) {
    int64_t head = task->kv_head * sharing(op) + query % sharing(op);
    return (task->tile.first_token + query / sharing(op)) * stride + head * op->size;
}

INLINE int64_t strand_of(int64_t key) { return key / CHUNK % STRANDS; }

/* Where the task's first chunk in these strands begins. Negative if there is none. */
INLINE int64_t first_chunk(const struct task *task, struct range strands) {
    int64_t earliest = task->seen.start / CHUNK * CHUNK;
    for (int64_t strand = strands.start; strand < strands.end; strand++) {
        int64_t key = earliest + (strand - strand_of(earliest) + STRANDS) % STRANDS * CHUNK;
        if (key < task->seen.end) return key;
    }
    return -1;
}

INLINE int64_t next_chunk(const struct task *task, int64_t key, struct range strands) {
    if (key + STRANDS * CHUNK < task->seen.end) return key + STRANDS * CHUNK;
    return first_chunk(task, (struct range){strand_of(key) + 1, strands.end});
}

/* Keys that the task does not see repeat one that it does. */
INLINE void find_keys(const struct attend *op, const struct task *task, int64_t first_key,
                      struct chunk *chunk) {
    chunk->first_key = first_key;
    chunk->seen = first_key < 0 ? (struct range){0, 0} : clipped(task->seen, first_key);
    if (first_key < 0) return;
    const int32_t *table = op->tables + task->tile.table * op->table_stride;
    const char *head = (const char *)op->cache + task->kv_head * head_bytes(op);
    int64_t start = first_key + chunk->seen.start, slot_bytes = 2 * op->kv_heads * head_bytes(op);
    int64_t block = start / op->block_size, offset = start % op->block_size;
    for (int key = 0; key < CHUNK; key++) {
        chunk->keys[key] = head + (table[block] * op->block_size + offset) * slot_bytes;
        bool moves = key >= chunk->seen.start && key + 1 < chunk->seen.end;
        if (moves && ++offset == op->block_size) block++, offset = 0;
    }
}

INLINE void clear_states(const struct attend *op, float *states, int64_t count) {
    memset(states, 0, count * state_size(op) * sizeof(float));
    /* Finite, so that merging with a state that has seen no key changes nothing. */
    for (int64_t at = 0; at < count; at++)
        states[at * state_size(op) + padded_size(op) + BEST] = -3e38f;
}

INLINE void merge_states(const struct attend *op, float *into, const float *from, int64_t count) {
    int64_t width = padded_size(op);
    for (; count; count--, into += state_size(op), from += state_size(op)) {
        float *tally = into + width;
        const float *other = from + width;
        bool is_better = other[BEST] > tally[BEST];
        vec lesser = exponential(splat(-fabsf(other[BEST] - tally[BEST])));
        vec kept = is_better ? lesser : splat(1), taken = is_better ? splat(1) : lesser;
        for (int64_t i = 0; i < width; i += LANES)
            save(into + i, mul_add(load(from + i), taken, load(into + i) * kept));
        tally[TOTAL] = fmaf(other[TOTAL], taken[0], tally[TOTAL] * kept[0]);
        if (is_better) tally[BEST] = other[BEST];
    }
}

/* Leaves the merged `states` of the task's queries along these strands. */
static TARGET void attend_strands(const struct attend *op, const struct task *task,
                                  struct range strands, float *states) {
    int64_t count = task->tile.tokens * sharing(op), size = op->size;
    clear_states(op, states, count);
    struct chunk chunks[2], *chunk = chunks, *next = chunks + 1;
    find_keys(op, task, first_chunk(task, strands), chunk);
    prefetch_slots(op, chunk, 0, 0, CHUNK);

    _Alignas(LINE_BYTES) float elements[count][size], later[count * state_size(op)];
    struct range seen[count];
    for (int64_t at = 0; at < count; at++) {
        const float *query = op->queries + place_of(op, task, at, op->query_stride);
        for (int64_t i = 0; i < size; i++) elements[at][i] = query[i] * op->scale;
        seen[at] = seen_by(op, task->tile.first_token + at / sharing(op));
    }
    struct queries queries = {count, elements[0], seen};

    for (float *strand = states; chunk->first_key >= 0;) {
        find_keys(op, task, next_chunk(task, chunk->first_key, strands), next);
        attend_chunk(op, &queries, chunk, next, strand);
        if (next->first_key != chunk->first_key + STRANDS * CHUNK) {
            if (strand == later) merge_states(op, states, later, count);
            if (next->first_key >= 0) clear_states(op, strand = later, count);
        }
        struct chunk *done = chunk;
        chunk = next, next = done;
    }
}

INLINE void save_outputs(const struct attend *op, const struct task *task, const float *states) {
    for (int64_t at = 0; at < task->tile.tokens * sharing(op); at++, states += state_size(op)) {
        float *out = op->out + place_of(op, task, at, op->heads * op->size);
        float factor = 1 / states[padded_size(op) + TOTAL];
        for (int64_t i = 0; i < op->size; i += LANES)
            save_some(out + i, load(states + i) * factor, op->size - i);
    }
}

static TARGET void attend_whole(const struct attend *op, const struct task *task) {
    _Alignas(LINE_BYTES) float states[task->tile.tokens * sharing(op) * state_size(op)];
    attend_strands(op, task, (struct range){0, STRANDS}, states);
    save_outputs(op, task, states);
}

INLINE float *shared_states(const struct attend *op, int64_t tokens, const struct task *task,
                            int64_t strand) {
    int64_t token = (strand * op->kv_heads + task->kv_head) * tokens + task->tile.first_token;
    return op->scratch + token * sharing(op) * state_size(op);
}

static TARGET void attend(const struct attend *op, int64_t tokens, struct member *self) {
    int64_t tasks = 0, strands = 1;
    for (int64_t token = 0, tile = 0; token < tokens; tile++, tasks += op->kv_heads) {
        token += op->tiles[tile].tokens;
        int64_t chunks = pieces(seen_by(op, token - 1).end, CHUNK);
        if (chunks > strands) strands = least(chunks, STRANDS);
    }
    /* With a few tasks for each thread, none is left idle for long. */
    if (tokens > MOST_SPLIT_TOKENS || tasks >= 4 * (self->threads - 1)) {
        FOR_OWN(index, self, tasks) {
            struct task task = task_of(op, index);
            attend_whole(op, &task);
        }
        return;
    }
    FOR_OWN(index, self, tasks * strands) {
        struct task task = task_of(op, index / strands);
        struct range one = {index % strands, index % strands + 1};
        attend_strands(op, &task, one, shared_states(op, tokens, &task, one.start));
    }
    FOR_OWN(index, self, tasks) {
        struct task task = task_of(op, index);
        float *states = shared_states(op, tokens, &task, 0);
        for (int64_t strand = 1; strand < strands; strand++)
            merge_states(op, states, shared_states(op, tokens, &task, strand),
                         task.tile.tokens * sharing(op));
        save_outputs(op, &task, states);
    }
}
