"""Turns logits into tokens, as the Sampling message in executor.proto describes.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of (seed, position,
token id). There is no generator state, so the batch, the device and a recompute change nothing.
"""

from workers.sampling.sampler import Draw, Sampler, scratch_bytes

__all__ = ["Draw", "Sampler", "scratch_bytes"]
