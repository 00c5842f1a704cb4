"""What can be known of a spec without loading. vLLM is imported only to look up option names."""

import dataclasses
import json
from importlib import metadata
from pathlib import Path
from typing import Any

from stepring.v1.worker_pb2 import Findings
from workers.backends.vllm import environment, layout, options

TESTED_RELEASE = "0.23"


def check(findings: Findings) -> None:
    spec = findings.spec
    config = json.loads(Path(spec.model_dir, "config.json").read_bytes())
    config |= config.get("text_config") or {}
    spec.dtype = spec.dtype or _default_dtype(spec.device, config)
    if spec.block_size and (forced := options.block_size(spec)) != spec.block_size:
        findings.notes.append(
            f"vLLM on {spec.device} uses blocks of {forced} tokens, not the {spec.block_size} "
            "of --block-size"
        )
    if spec.device == "npu" and spec.dtype == "float32":
        findings.problems.append(
            "vllm-ascend's attention kernel takes no float32. Use --dtype bfloat16 or float16"
        )
    if problem := _installation_problem(spec.device):
        findings.problems.append(problem)
    elif chosen := options.chosen(spec):
        findings.problems.extend(options.problems(chosen, _engine_arg_names(spec.device)))
    findings.problems.extend(layout.problems(spec, config))


def _default_dtype(device: str, config: dict[str, Any]) -> str:
    if device == "cpu":
        return "float32"
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" else "bfloat16"


def _installation_problem(device: str) -> str:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return (
            f"--backend vllm needs vLLM {TESTED_RELEASE}, which is not installed. "
            "Install stepring into an environment that has it, or use --backend torch"
        )
    if not version.startswith(f"{TESTED_RELEASE}."):
        return (
            f"vLLM {version} is untested: stepring drives interfaces of its worker that change "
            f"with each release. Install vLLM {TESTED_RELEASE}, or use --backend torch"
        )
    # vLLM itself tells its builds apart by this suffix. vllm-ascend brings its own kernels.
    build = version.partition("+")[2]
    if (device == "cpu" and "cpu" not in build) or (
        device == "cuda" and build.startswith(("cpu", "empty"))
    ):
        return (
            f"vLLM {version} was not built for {device}. Install a build for {device}, "
            "change --device, or use --backend torch"
        )
    return ""


def _engine_arg_names(device: str) -> list[str]:
    environment.prepare(device)
    from vllm.engine.arg_utils import EngineArgs

    return [field.name for field in dataclasses.fields(EngineArgs)]
