"""How many KV blocks a worker offers."""

from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm.blocks import RESERVED
from workers.errors import ConfigError, OutOfMemoryError
from workers.platform.memory import format_bytes


def device_blocks(spec: Spec, room: int, block_bytes: int) -> int:
    """`room` is the bytes that are left beside the weights and activations."""
    if 0 < spec.kv_bytes < block_bytes:
        raise ConfigError(
            f"--kv-gib gives {spec.kv_bytes} bytes, and one KV block takes {block_bytes}: raise it"
        )
    asked = spec.kv_blocks or spec.kv_bytes // block_bytes
    fit = max(0, room // block_bytes - RESERVED)
    if fit < (needed := asked or 1):
        flag = "--kv-blocks" if spec.kv_blocks else "--kv-gib"
        raise OutOfMemoryError(
            f"{fit} KV blocks ({format_bytes(fit * block_bytes)}) fit beside the weights and "
            f"activations, and {needed} ({format_bytes(needed * block_bytes)}) must: lower "
            f"{flag if fit else '--max-step-tokens or --swap-gib'}, raise --memory-fraction, or "
            "free some memory"
        )
    return asked or fit
