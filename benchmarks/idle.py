"""The share of its time that a device waits for the host, in steady greedy decoding.

The scheduler, gRPC, the daemon and each backend's host code are real, as is vLLM's engine, and all
stream every token. The layers are a timed pass on the device of idle_device.py. The head and the
sampler run on the host, over a tiny vocabulary.
"""

import gc
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.held import Engine, held
from benchmarks.idle_device import LOG_VARIABLE, PASS_SECONDS, take_passes
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.race import through_daemon, tokens_per_second
from tests.checkpoints import tiny_checkpoint
from tests.daemon import COMMAND, run_daemon

ROUNDS = 5
BATCH, TOKENS_OUT, EDGE_PASSES = 256, 440, 20
# So that the rows do not all need their next block in the same pass.
PROMPT_LENGTHS = range(16, 48)
MAX_LENGTH, STEP_TOKENS, VOCAB_SIZE = 512, 2048, 32
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
BLOCK_SIZES = {"torch": 256, "vllm": 16}  # their defaults on a GPU
PEER = "vLLM's async scheduling"
# What is left to compute is too small for threads, and no core is any process's own.
ENVIRONMENT = VLLM_ENVIRONMENT | {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = tiny_checkpoint(Path(folder, "model"), "llama", **SHAPE)
        (log := Path(folder, "passes")).touch()
        environment = ENVIRONMENT | {LOG_VARIABLE: str(log)}
        engines = {PEER: _vllm(stack, model, environment)}
        for name in BLOCK_SIZES:
            engines[f"{name} backend"] = _ours(stack, model, environment, name, overlap=True)
            engines[f"{name} backend, --no-overlap"] = _ours(
                stack, model, environment, name, overlap=False
            )
        gc.freeze()  # as the gateway does, and `vllm serve`
        shares: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(rounds(ROUNDS)):
            for name, engine in engines.items():
                shares[name].append(idle_share(engine, log))
    overlapped = [f"{name} backend" for name in BLOCK_SIZES]
    for name, runs in shares.items():
        most = 0.5 if name in overlapped else None
        yield amount(f"device idle, batch {BATCH}, {name}", runs, "% of the time", at_most=most)
    for name in overlapped:
        # Of the time for a pass, since either idle share can be zero.
        over, under = ((each, [_pass_ms(s) for s in shares[each]]) for each in (name, PEER))
        yield ratio(f"time per pass, {name} / {PEER}", over, under, "ms", at_most=1)


def idle_share(engine: Engine, log: Path) -> float:
    """In percent, between the last prompt and the first request's end."""
    choose = random.Random(0)
    lengths = choose.choices(PROMPT_LENGTHS, k=BATCH)
    tokens_per_second(engine, [choose.choices(range(VOCAB_SIZE), k=n) for n in lengths], TOKENS_OUT)
    starts, tokens = take_passes(log).T
    first = np.flatnonzero(tokens > BATCH)[-1] + 1
    steady = (first + np.flatnonzero(tokens[first:] == BATCH))[EDGE_PASSES:-EDGE_PASSES]
    if len(steady) < TOKENS_OUT / 2 or (np.diff(steady) != 1).any():
        raise RuntimeError(f"the engine did not keep {BATCH} rows decoding: {tokens.tolist()}")
    period = np.diff(starts[steady]).mean()
    return max(0.0, round(100 * (1 - PASS_SECONDS / period), 3))


def _pass_ms(idle_percent: float) -> float:
    return 1000 * PASS_SECONDS / (1 - idle_percent / 100)


def _ours(
    stack: ExitStack, model: Path, environment: dict[str, str], backend: str, **settings: bool
) -> Engine:
    daemon = run_daemon(
        model,
        command=[VLLM_PYTHON, *COMMAND[1:]] if backend == "vllm" else COMMAND,
        env=environment,
        backend=f"benchmarks.idle_{backend}:TimedBackend",
        device="cpu",
        dtype="float32",
        block_size=BLOCK_SIZES[backend],
        kv_blocks=_blocks(backend),
        max_model_len=MAX_LENGTH,
        max_step_tokens=STEP_TOKENS,
        max_step_sequences=BATCH,
        **settings,
    )
    address = stack.enter_context(daemon).address
    # The timed layers always give one token. Rows watch for two others, as for the end of a text.
    _, [[token]] = through_daemon(address)([[0]], 1)
    return through_daemon(address, stop_token_ids=[token ^ 1, token ^ 2])


def _vllm(stack: ExitStack, model: Path, environment: dict[str, str]) -> Engine:
    options = {
        "async_scheduling": True,
        "dtype": "float32",
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 1 << 28,
        "block_size": BLOCK_SIZES["vllm"],
        "num_gpu_blocks_override": _blocks("vllm"),
        "max_model_len": MAX_LENGTH,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": BATCH,
    }
    environment = environment | {"VLLM_LOGGING_LEVEL": "ERROR"}
    arguments = "benchmarks.idle_vllm", model, json.dumps(options)
    return stack.enter_context(held(VLLM_PYTHON, *arguments, environment=environment))


def _blocks(backend: str) -> int:
    return (BATCH + 1) * MAX_LENGTH // BLOCK_SIZES[backend]
