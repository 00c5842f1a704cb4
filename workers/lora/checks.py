"""What can be known of the declared adapters before the model is loaded."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepring.v1.worker_pb2 import Findings
from workers.lora.errors import AdapterError
from workers.lora.files import ModuleShape, check_files, read_adapter

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_READ_THE_HIDDEN_STATE = ("self_attn.q_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


def check(findings: Findings, *, is_load_near: bool = True) -> None:
    """Leaves the numbers to the ranks, if those are about to read them."""
    spec = findings.spec
    expected = partial(_expected, json.loads(spec.model_config))
    for name, folder in sorted(spec.lora_modules.items()):
        try:
            modules = check_files(Path(folder), expected, spec.max_lora_rank)
            if not is_load_near:
                dtype = getattr(torch, spec.dtype or "float32")  # none, if the backend has refused
                read_adapter(Path(folder), modules, spec.max_lora_rank, dtype)
        except AdapterError as error:
            findings.problems.append(f"lora_modules: the adapter {name!r}: {error}")


def _expected(config: dict[str, Any], module: str, stored: ModuleShape) -> ModuleShape | None:
    """Only a loaded model knows its modules, so the file is believed where the config is silent."""
    if not (found := _LAYER.fullmatch(module)):
        return stored
    if int(found[1]) >= config.get("num_hidden_layers", float("inf")):
        return None
    if found[2] in _READ_THE_HIDDEN_STATE:
        return stored._replace(inputs=config.get("hidden_size", stored.inputs))
    return stored
