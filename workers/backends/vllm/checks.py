"""What can be known of a spec without loading. vLLM is imported only to look up option names."""

import dataclasses
import json
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.vllm import environment, layout, mla, options
from workers.backends.vllm.hybrid import checks as hybrid
from workers.backends.vllm.images import checks as images
from workers.backends.vllm.quantization import has_16_bit_inputs

TESTED_RELEASE = "0.23"


def check(findings: Findings) -> None:
    spec, config = findings.spec, json.loads(findings.spec.model_config)
    spec.dtype = spec.dtype or _default_dtype(spec.device, config)
    images.check(findings)
    if spec.block_size and (forced := options.block_size(spec)) != spec.block_size:
        findings.notes.append(
            f"vLLM on {spec.device} uses blocks of {forced} tokens, not the {spec.block_size} "
            "of --block-size"
        )
    if spec.device == "npu" and spec.dtype == "float32":
        findings.problems.append(
            "vllm-ascend's attention kernel takes no float32. Use --dtype bfloat16 or float16"
        )
    if problem := installation_problem(spec.device):
        findings.problems.append(problem)
    elif chosen := options.chosen(spec):
        findings.problems.extend(options.problems(chosen, _engine_arg_names(spec.device)))
    if config.get("is_encoder_decoder"):
        findings.problems.append(
            "this is an encoder-decoder model, and stepring serves only models that decode alone"
        )
    findings.problems.extend(layout.problems(spec, config))
    findings.problems.extend(hybrid.problems(spec, config, options.chosen(spec)))
    findings.problems.extend(mla.problems(spec, config))
    if spec.role in ("prefill", "decode") and options.chosen(spec).get("calculate_kv_scales"):
        findings.problems.append(
            f"--role {spec.role} cannot move KV under calculate_kv_scales, since each worker has "
            "scales of its own. Use a checkpoint that stores them"
        )
    if options.shares_lm_head(spec):
        why = "DP groups share the LM head, by lmhead_tensor_parallel_size"
        spec.no_prompt_logprobs = why
        if spec.speculation.method == "ngram":
            findings.problems.append(f"--speculate ngram cannot run, since {why}")


def is_installed() -> bool:
    try:
        metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return False
    return True


def obstacles_on_cuda(spec: Spec) -> Iterator[str]:
    """What would keep the installed vLLM from starting with `spec`. It is not imported."""
    config = json.loads(spec.model_config)
    if problem := installation_problem("cuda"):
        yield problem
    yield from layout.problems(spec, config)
    pins = re.findall(r"^torch ?==([\d.]+)", "\n".join(metadata.requires("vllm") or []), re.M)
    if pins and torch.__version__.partition("+")[0] not in pins:
        yield f"vLLM was built for torch {pins[0]}, but torch is {torch.__version__}"
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (has_compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        yield "vLLM's Triton kernels need gcc or clang, and Python's headers"
    if (spec.dtype or _default_dtype("cuda", config)) == "bfloat16" and any(
        torch.cuda.get_device_capability(each) < (8, 0) for each in spec.device_ids
    ):
        yield "vLLM takes bfloat16 only from compute capability 8.0 on"


def _default_dtype(device: str, config: dict[str, Any]) -> str:
    if device == "cpu" and not has_16_bit_inputs(config):
        return "bfloat16" if hybrid.is_hybrid(config) else "float32"
    is_half = config.get("dtype") == "float16" and not mla.runs_on_ascend(device, config)
    return "float16" if is_half else "bfloat16"


def installation_problem(device: str) -> str:
    if not is_installed():
        return (
            f"--backend vllm needs vLLM {TESTED_RELEASE}, which is not installed. "
            "Install stepring into an environment that has it, or use --backend torch"
        )
    version = metadata.version("vllm")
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
