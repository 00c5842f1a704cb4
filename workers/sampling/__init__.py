"""Turns logits into tokens, as the Sampling message in executor.proto describes."""

from workers.sampling.sampler import Draw, Sampler, scratch_bytes, start_sampler

__all__ = ["Draw", "Sampler", "scratch_bytes", "start_sampler"]
