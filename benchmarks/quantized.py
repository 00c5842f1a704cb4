"""Tokens/s on half of SmolLM2's layers in W8A8, against vLLM's own executor.

All of them would take minutes on a CPU without VNNI, where int8 is slower than float32.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file

from benchmarks.figures import Figure
from benchmarks.vllm_executor import Case, against_mp
from tests.checkpoints import smollm2
from tests.quantized import quantize

LAYERS = 15


def figures() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        plain = _first_layers(Path(folder, "plain"))
        yield from against_mp(Case(quantize(plain, Path(folder, "model"), "w8a8")))


def _first_layers(folder: Path) -> Path:
    shutil.copytree(smollm2(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    later = tuple(f"model.layers.{index}." for index in range(LAYERS, config["num_hidden_layers"]))
    tensors = load_file(smollm2() / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(later)}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    return folder
