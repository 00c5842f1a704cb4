"""The environment variables that vLLM reads, some of them as it is imported."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from stepring.v1.worker_pb2 import Spec
from workers.placement import Placement
from workers.platform import ascend

USUAL_TOOLKIT = "/usr/local/cuda"


def prepare(device: str) -> None:
    """Call it before vLLM is imported."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # The second model runner has another sampler and other requests, and vllm-ascend lacks it.
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    if device == "npu":
        ascend.load()
    else:
        ascend.hide()
    if device == "cpu":  # which has no such kernel, so DeepSeek keeps whole keys and values
        os.environ["VLLM_MLA_DISABLE"] = "1"
    if device == "cuda":
        _fit_compilers()


def _fit_compilers() -> None:
    """FlashInfer and DeepGEMM compile on first use, and vLLM picks them even if they cannot."""
    # Only vLLM's warm-up would use it. stepring draws with its own sampler.
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    # vLLM brings ninja, but a service does not activate its environment.
    path, scripts = os.get_exec_path(), sysconfig.get_path("scripts")
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([*path, scripts])
    if not _has_nvcc():
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
        if not find_spec("flashinfer_jit_cache"):  # which has the kernels ready built
            sys.modules.setdefault("flashinfer", None)  # type: ignore[arg-type]


def _has_nvcc() -> bool:
    """Where FlashInfer looks for it."""
    if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(toolkit, "bin/nvcc").exists()
    return bool(shutil.which("nvcc")) or Path(USUAL_TOOLKIT, "bin/nvcc").exists()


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
