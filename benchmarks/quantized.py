"""Tokens/s on SmolLM2 with int8 weights and activations, against vLLM's own executor."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from benchmarks.vllm_executor import Case, against_mp
from tests.checkpoints import smollm2
from tests.quantized import quantize


def figures() -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        yield from against_mp(Case(quantize(smollm2(), Path(folder, "model"), "w8a8")))
