"""Runs a model on vLLM's own worker class. Importing this package does not import vLLM."""

from workers.backends.vllm.backend import VllmBackend

__all__ = ["VllmBackend"]
