"""The environment variables that vLLM reads, some of them as it is imported."""

import os

from stepring.v1.worker_pb2 import Spec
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


def join(spec: Spec, placement: Placement) -> None:
    """Tells vLLM this worker's rank, and keeps a mesh that is on one node off the network."""
    # From this vLLM works out the DP rank, whenever it builds or copies a ParallelConfig.
    os.environ["RANK"] = str(placement.rank)
    # These would override a dp of 1.
    for name in ("VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"):
        os.environ.pop(name, None)
    if spec.nodes == 1:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
