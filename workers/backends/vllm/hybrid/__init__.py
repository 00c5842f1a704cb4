"""Hybrid models, whose linear attention keeps a state for each sequence in the place of KV."""
