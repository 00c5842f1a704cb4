"""The weights and the KV cache, in memory that the rank's next worker maps again."""

from workers.kept.memory import KeptMemory
from workers.kept.weights import KeptWeights

__all__ = ["KeptMemory", "KeptWeights"]
