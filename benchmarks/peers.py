"""Tokens/s on SmolLM2 in float32: the daemon against vLLM for the CPU, and against llama.cpp."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.figures import Figure, amount, rounds
from benchmarks.held import Engine, held
from benchmarks.machine import CORES, ROOT, TOOLS_PYTHON, VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.race import BATCHES, TOKENS_OUT, compare, race, through_daemon
from executor.cli.generate import STREAM_INTERVAL
from tests.checkpoints import smollm2
from tests.daemon import run_daemon

ROUNDS = 5
OURS = "stepring"
TEXT = "The three primary colours are red, yellow and blue. When a painter mixes"
# Rounding may part two engines at a close call. A wrong model parts from the first few tokens.
MIN_AGREEMENT = 16
VLLM_SIZES = {"max_model_len": 256, "max_num_batched_tokens": 2048, "max_num_seqs": max(BATCHES)}


def against_vllm() -> Iterator[Figure]:
    """vLLM compiles the model, which beats its eager mode. Only its first start is slow for it."""
    with vllm() as engine:
        yield from _race({"vLLM": engine}, 3, 1.6)


def against_llama_cpp() -> Iterator[Figure]:
    """Neither is float32 arithmetic throughout: it rounds the activations to the weights' type."""
    with _llama_cpp("F16") as f16, _llama_cpp("BF16") as bf16:
        yield from _race({"llama.cpp F16": f16, "llama.cpp BF16": bf16}, 1, 1)


def vllm(**options: object) -> AbstractContextManager[Engine]:
    environment = VLLM_ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "ERROR"}
    arguments = smollm2(), json.dumps(VLLM_SIZES | options)
    return held(VLLM_PYTHON, "benchmarks.vllm_engine", *arguments, environment=environment)


@contextmanager
def _llama_cpp(weights: str) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        command = [TOOLS_PYTHON, "-m", "benchmarks.to_gguf", smollm2(), weights, file]
        subprocess.run(command, cwd=ROOT, check=True, timeout=300)
        with held(TOOLS_PYTHON, "benchmarks.llama_engine", file, len(CORES)) as engine:
            yield engine


def _race(peers: dict[str, Engine], *targets: float) -> Iterator[Figure]:
    folder = smollm2()
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    with run_daemon(folder, device="cpu", dtype="float32") as daemon:
        # As in `stepring generate`. The peers run in process, and do not stream at all.
        ours = through_daemon(daemon.address, STREAM_INTERVAL)
        _, [expected] = ours([prompt], TOKENS_OUT)
        for name, engine in peers.items():
            _, [tokens] = engine([prompt], TOKENS_OUT)
            same = next(
                (at for at, token in enumerate(tokens) if token != expected[at]), len(tokens)
            )
            yield amount(f"greedy tokens of {TOKENS_OUT} until {name} differs", [same], "")
            if same < MIN_AGREEMENT:
                raise RuntimeError(f"{name} does not seem to run the same model")
        rates = race({OURS: ours} | peers, rounds(ROUNDS))
    for name in peers:
        yield from compare(rates, OURS, name, *targets)
