"""Tokens/s on SmolLM2: the daemon against vLLM, llama.cpp and another checkout of itself."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import machine
from benchmarks.figures import Figure, amount, rounds
from benchmarks.held import Engine, held
from benchmarks.machine import CORES, NEWEST_VLLM_PYTHON, ROOT, TOOLS_PYTHON, VLLM_ENVIRONMENT
from benchmarks.race import BATCHES, TOKENS_OUT, compare, race
from tests.checkpoints import smollm2

ROUNDS = 5
OURS, BASELINE = "stepring", "baseline"
TEXT = "The three primary colours are red, yellow and blue. When a painter mixes"
# Rounding may part two engines at a close call. A wrong model parts from the first few tokens.
MIN_AGREEMENT = 16
VLLM_SIZES = {"max_model_len": 256, "max_num_batched_tokens": 2048, "max_num_seqs": max(BATCHES)}
FLOAT32_TARGETS, BFLOAT16_TARGETS = (3, 1.6), (2.3, 1.3)

# An engine to start, and the least that stepring should reach against it at each batch size.
Peer = tuple[AbstractContextManager[Engine], tuple[float | None, ...]]


def against_vllm() -> Iterator[Figure]:
    name = f"{machine.vllm_name(NEWEST_VLLM_PYTHON)} float32"
    peers: dict[str, Peer] = {name: (newest_vllm(dtype="float32"), FLOAT32_TARGETS)}
    if checkout := machine.baseline():
        peers[BASELINE] = stepring(checkout), (1, 1)
    return _race(peers)


def in_bfloat16() -> Iterator[Figure]:
    """Which is vLLM's default. On a CPU without those instructions, it is no peer to aim at."""
    name = f"{machine.vllm_name(NEWEST_VLLM_PYTHON)} bfloat16"
    targets = BFLOAT16_TARGETS if "bf16" in machine.hardware()["extensions"] else (None, None)
    return _race({name: (newest_vllm(), targets)}, f"{OURS} bfloat16", dtype="bfloat16")


def against_llama_cpp() -> Iterator[Figure]:
    """Neither is float32 arithmetic throughout: it rounds the activations to the weights' type."""
    return _race({f"llama.cpp {each}": (llama_cpp(each), (1, 1)) for each in ("F16", "BF16")})


def vllm(
    python: Path, variables: dict[str, str] | None = None, **options: object
) -> AbstractContextManager[Engine]:
    environment = VLLM_ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "ERROR"} | (variables or {})
    arguments = smollm2(), json.dumps(VLLM_SIZES | options)
    return held(python, "benchmarks.vllm_engine", *arguments, environment=environment)


def newest_vllm(**options: object) -> AbstractContextManager[Engine]:
    """In one process, so no spinning queue takes a core, and with the libraries that it advises.

    It compiles the model, which beats its eager mode. Only its first start is slow for that.
    """
    openmp = NEWEST_VLLM_PYTHON.parents[1] / "lib/libiomp5.so"
    libraries = machine.TCMALLOC, openmp.exists() and str(openmp)
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "LD_PRELOAD": ":".join(filter(None, libraries)),
        "KMP_BLOCKTIME": "5",  # as vLLM sets it for its own workers
        # On a CPU it cannot load what it compiled ahead of time, and would compile at every start.
        "VLLM_USE_AOT_COMPILE": "0",
    }
    return vllm(NEWEST_VLLM_PYTHON, variables, **options)


def stepring(checkout: Path, **settings: object) -> AbstractContextManager[Engine]:
    arguments = checkout, smollm2(), json.dumps(settings)
    return held(Path(sys.executable), "benchmarks.stepring_engine", *arguments)


@contextmanager
def llama_cpp(weights: str, *lookup: int) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        command = [TOOLS_PYTHON, "-m", "benchmarks.to_gguf", smollm2(), weights, file]
        subprocess.run(command, cwd=ROOT, check=True, timeout=300)
        with held(TOOLS_PYTHON, "benchmarks.llama_engine", file, len(CORES), *lookup) as engine:
            yield engine


def _race(peers: dict[str, Peer], our_name: str = OURS, **settings: object) -> Iterator[Figure]:
    prompt = Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(TEXT).ids
    with ExitStack() as stack:
        engines = {name: stack.enter_context(engine) for name, (engine, _) in peers.items()}
        ours = stack.enter_context(stepring(ROOT, **settings))
        _, [expected] = ours([prompt], TOKENS_OUT)
        for name, engine in engines.items():
            _, [tokens] = engine([prompt], TOKENS_OUT)
            same = next(
                (at for at, token in enumerate(tokens) if token != expected[at]), len(tokens)
            )
            yield amount(f"greedy tokens of {TOKENS_OUT} until {name} differs", [same], "")
            if same < MIN_AGREEMENT:
                raise RuntimeError(f"{name} does not seem to run the same model")
        rates = race({our_name: ours} | engines, rounds(ROUNDS))
    for name, (_, targets) in peers.items():
        yield from compare(rates, our_name, name, *targets)
