/* A product's inputs as the bfloat16 instructions take them. */

/* The next TERMS_AT_ONCE of the `left` inputs, and zeros past them, as lines `stride` apart.
 * One term is the nearest bfloat16. Three add up to the float32 exactly, 8 bits each. */
INLINE void save_terms(uint16_t *to, int64_t stride, const float *from, int64_t left, int terms) {
    vec low = load_some(from, left);
    vec high = left > LANES ? load_some(from + LANES, left - LANES) : splat(0);
    for (; terms > 1; terms--, to += stride) {
        vec low_term = upper_halves(low), high_term = upper_halves(high);
        _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(high_term, low_term));
        low -= low_term, high -= high_term;
    }
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
