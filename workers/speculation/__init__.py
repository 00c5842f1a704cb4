"""Guesses the tokens that a sequence will sample, so that one pass can verify several.

A draw depends on (seed, position) alone, so a draft is accepted only while it equals the draw, and
a guess can change nothing but the speed. All ranks must make the same guesses: whatever is decided
here follows from the spec and the tokens, and never from a clock.
"""
