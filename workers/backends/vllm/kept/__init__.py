"""Keeps vLLM's weights and KV cache for the rank's next worker, and puts new weights in place."""
