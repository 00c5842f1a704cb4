/* The kernels that take one token's row at a time. */

INLINE void norm(const struct norm *op, int64_t row) {
    int64_t size = op->size;
    for (int64_t at = 0; at < op->parts * size; at += size) {
        const float *in = op->in + row * op->in_stride + at;
        float *out = op->out + row * op->out_stride + at;
        vec factor = splat(1 / sqrtf(dot(in, in, size) / size + op->epsilon));
        for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
            vec gain = load_stored(op->gain, op->stored, at + i, left);
            save_some(out + i, load_some(in + i, left) * factor * gain, left);
        }
    }
}

INLINE void swiglu(const struct swiglu *op, int64_t row) {
    const float *gates = op->in + 2 * row * op->size, *ups = gates + op->size;
    float *out = op->out + row * op->size;
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
        vec gate = load_some(gates + i, left);
        save_some(out + i, gate / (1 + exponential(-gate)) * load_some(ups + i, left), left);
    }
}

INLINE void add(const struct add *op, int64_t row) {
    const float *in = op->in + row * op->size;
    float *out = op->out + row * op->size;
    for (int64_t i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
        vec sum = mul_add(splat(op->factor), load_some(in + i, left), load_some(out + i, left));
        save_some(out + i, sum, left);
    }
}

INLINE void rotate(const struct rotate *op, int64_t row) {
    const float *cos = op->cos + row * op->size, *sin = op->sin + row * op->size;
    int64_t half = op->size / 2;
    for (int64_t index = 0; index < op->count; index++) {
        float *head = op->heads + row * op->stride + index * op->size;
        for (int64_t i = 0; i < half; i += LANES) {
            int64_t j = half + i, left = half - i;
            vec a = load_some(head + i, left), b = load_some(head + j, left);
            vec turned_a = mul_add(b, load_some(sin + i, left), a * load_some(cos + i, left));
            vec turned_b = mul_add(a, load_some(sin + j, left), b * load_some(cos + j, left));
            save_some(head + i, turned_a, left);
            save_some(head + j, turned_b, left);
        }
    }
}

/* To the nearest, and ties to even. */
INLINE uint16_t to_bfloat16(float x) {
    uint32_t word;
    memcpy(&word, &x, sizeof word);
    return x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

INLINE void store(const struct store *op, int64_t row) {
    const float *in = op->in + row * op->in_stride;
    void *slot = (char *)op->out + op->slots[row] * op->size * stored_bytes(op->stored);
    if (op->stored == STORED_FLOAT32)
        memcpy(slot, in, op->size * sizeof(float));
    else
        for (int64_t i = 0; i < op->size; i++) ((uint16_t *)slot)[i] = to_bfloat16(in[i]);
}
