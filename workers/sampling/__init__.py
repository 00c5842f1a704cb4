"""Turns logits into tokens, as the Sampling message in executor.proto describes."""

from workers.sampling.twin import Draw, Sampler, sample, scratch_bytes

__all__ = ["Draw", "Sampler", "sample", "scratch_bytes"]
