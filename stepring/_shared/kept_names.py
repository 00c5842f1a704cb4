"""The names in a rank's store that the daemon knows too. See workers/store.py."""

KV = "kv/"
WEIGHTS = "weights/"
# A version's number follows these.
WEIGHTS_IN_PLACE = f"{WEIGHTS}in-place/"
WEIGHTS_ASIDE = f"{WEIGHTS}aside/"
# On an NPU, a socket to the process that owns the memory.
MEMORY_OWNER = "memory-owner"
# Text: why the weights, or they and the KV, end with their worker.
NOT_KEPT = "not-kept"


def holders_of(version: int) -> tuple[str, str]:
    """With either of these, a worker has that version of the weights, and reads no file."""
    return f"{WEIGHTS_IN_PLACE}{version}", f"{WEIGHTS_ASIDE}{version}"
