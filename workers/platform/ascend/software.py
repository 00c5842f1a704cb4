"""CANN, torch_npu and vllm-ascend: whether they fit together, and loading or hiding them."""

import ctypes.util
import importlib
import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from stepring.v1.worker_pb2 import Spec
from workers.errors import ConfigError
from workers.platform.ascend import hccl

INSTALL_ROOT = Path("/usr/local/Ascend")


def load() -> None:
    """Imports torch_npu, which gives torch the `npu` device and the `hccl` collectives."""
    hccl.set_defaults()
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # For an incomplete CANN it raises a bare Exception.
        cause = str(error).partition("\n[ERROR]")[0].strip().rstrip(".")
        raise ConfigError(
            f"torch_npu does not load: {cause}. It needs the torch (a CPU build) and the CANN "
            "release that it was built for, and the environment from CANN's set_env.sh."
        ) from error


def hide() -> None:
    """Makes Ascend's packages look absent, for a process that uses another device.

    Call it before transformers or vLLM is imported. transformers imports torch_npu whenever it is
    installed, and vllm-ascend claims vLLM's platform whether or not there is an NPU.
    """
    if _version("torch-npu") and "torch_npu" not in sys.modules:
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
        # vLLM inspects a model's class in a Python process of its own.
        folders = [str(Path(__file__).with_name("blank")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if _version("vllm-ascend"):
        entries = metadata.entry_points()
        others = [
            entry.name
            for group in entries.groups
            for entry in entries.select(group=group)
            if group.startswith("vllm.") and entry.module.partition(".")[0] != "vllm_ascend"
        ]
        os.environ.setdefault("VLLM_PLUGINS", ",".join(others))


def uses_vllm(spec: Spec) -> bool:
    return spec.backend == "vllm" or (not spec.backend and bool(_version("vllm-ascend")))


def problems(with_vllm: bool) -> list[str]:
    found = [*_cann_problems(), *_torch_npu_problems()]
    # The import would only repeat what was found, and against the wrong torch it can crash.
    if not found:
        try:
            load()
        except ConfigError as error:
            found.append(str(error))
    return [*found, *_vllm_problems()] if with_vllm else found


def _cann_problems() -> Iterator[str]:
    missing = [
        f"{name} does not name a folder"
        for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH")
        if not os.environ.get(name) or not Path(os.environ[name]).is_dir()
    ]
    missing += [
        f"lib{name}.so is not on LD_LIBRARY_PATH"
        for name in ("ascendcl", "hccl")
        if not _has_library(name)
    ]
    if missing:
        remedy = _remedy("the CANN toolkit and its ops package", "cann", "ascend-toolkit")
        yield f"CANN is not set up: {'; '.join(missing)}. {remedy}"


def _torch_npu_problems() -> Iterator[str]:
    torch, torch_npu = _version("torch"), _version("torch-npu")
    if not torch_npu:
        yield (
            f"torch_npu is not installed. Install the release for this torch, {torch}, or run "
            "stepring in a vllm-ascend environment."
        )
    elif _release(torch_npu, 3) != _release(torch, 3):
        yield (
            f"torch_npu {torch_npu} is built for torch {_release(torch_npu, 3)}, but torch is "
            f"{torch}. Install the CPU build of torch=={_release(torch_npu, 3)}."
        )


def _vllm_problems() -> Iterator[str]:
    vllm, vllm_ascend = _version("vllm"), _version("vllm-ascend")
    if not vllm_ascend:
        yield "On an NPU, --backend vllm needs vllm-ascend. Install it, or use --backend torch."
    elif _release(vllm, 2) != _release(vllm_ascend, 2):
        yield (
            f"vllm-ascend {vllm_ascend} is made for vLLM {_release(vllm_ascend, 3)}, but vLLM is "
            f"{vllm or 'not installed'}. Install that release, or use --backend torch."
        )
    if not _has_library("atb"):
        remedy = _remedy("CANN's NNAL package", "nnal/atb")
        yield f"vllm-ascend needs NNAL, but libatb.so is not on LD_LIBRARY_PATH. {remedy}"


def _remedy(package: str, *folders: str) -> str:
    for folder in folders:
        if (script := INSTALL_ROOT / folder / "set_env.sh").exists():
            return (
                f"Run `source {script}` first; for a service, put what it sets in the unit's "
                "environment file."
            )
    return f"Install {package}, and source its set_env.sh."


def _has_library(name: str) -> bool:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    on_path = any(os.access(Path(folder, f"lib{name}.so"), os.R_OK) for folder in folders)
    return on_path or ctypes.util.find_library(name) is not None


def _version(distribution: str) -> str:
    """Empty if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str, parts: int) -> str:
    return ".".join(re.findall(r"\d+", version)[:parts])
