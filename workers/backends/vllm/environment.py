"""The environment variables that vLLM reads, some of them as it is imported."""

import os

from workers import ascend
from workers.backends.base import Placement


def prepare(device: str) -> None:
    """Call it before vLLM is imported."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # The second model runner has another sampler and other requests, and vllm-ascend lacks it.
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if device == "npu":
        ascend.load()
    else:
        ascend.hide()


def confine(placement: Placement) -> None:
    """Keeps the ranks of a single node off the network."""
    if placement.world_size == placement.local_world_size:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
