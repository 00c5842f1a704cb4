"""Tokens/s of vLLM's CPU worker under stepring's daemon, and under vLLM's own `mp` executor.

Both have a thread on each of this process's cores. This file is also the program that holds
vLLM's engine.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.race import BATCHES, Engine, Prompts, compare, race, through_daemon
from tests.checkpoints import smollm2
from tests.daemon import ROOT, START_TIMEOUT, run_daemon

ROUNDS = 5
BLOCK_SIZE, KV_BLOCKS, MAX_LENGTH, STEP_TOKENS = 128, 48, 256, 2048


def figures() -> Iterator[Figure]:
    arguments = str(VLLM_PYTHON), smollm2(), VLLM_ENVIRONMENT
    with _stepring(*arguments) as ours, _vllm(*arguments) as theirs:
        engines = {"vllm backend": ours, "vLLM's mp executor": theirs}
        yield from compare(race(engines, rounds(ROUNDS)), *engines, 1, 1)


@contextlib.contextmanager
def _stepring(python: str, model: Path, environment: dict[str, str]) -> Iterator[Engine]:
    with (
        contextlib.redirect_stdout(sys.stderr),
        run_daemon(
            model,
            command=[python, "-P", "-m", "executor"],
            env=environment,
            backend="vllm",
            device="cpu",
            dtype="float32",
            block_size=BLOCK_SIZE,
            kv_blocks=KV_BLOCKS,
            max_model_len=MAX_LENGTH,
            max_step_tokens=STEP_TOKENS,
            max_step_sequences=max(BATCHES),
            backend_options={"enforce_eager": True},
        ) as daemon,
    ):
        yield through_daemon(daemon.address)


@contextlib.contextmanager
def _vllm(python: str, model: Path, environment: dict[str, str]) -> Iterator[Engine]:
    near, far = socket.socketpair()
    near.settimeout(START_TIMEOUT)
    with far:
        process = subprocess.Popen(
            [python, "-m", "benchmarks.vllm_executor", str(model), str(far.fileno())],
            cwd=ROOT,
            env=os.environ | environment | {"VLLM_LOGGING_LEVEL": "ERROR"},
            pass_fds=[far.fileno()],
            stdout=sys.stderr,
            start_new_session=True,
        )
    try:
        with near, near.makefile("rw") as lines:

            def run(prompts: Prompts, count: int) -> tuple[float, int]:
                print(json.dumps([prompts, count]), file=lines, flush=True)
                if not (answer := lines.readline()):
                    raise RuntimeError(f"vLLM's engine failed under {python}; its error is above")
                seconds, tokens = json.loads(answer)
                return seconds, tokens

            run([[0]], 1)  # returns once the engine has loaded
            yield run
        process.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(60)


def _hold_engine(model: str, fd: str) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        distributed_executor_backend="mp",
        dtype="float32",
        block_size=BLOCK_SIZE,
        kv_cache_memory_bytes=1 << 30,
        num_gpu_blocks_override=KV_BLOCKS + 1,  # it keeps one for itself
        max_model_len=MAX_LENGTH,
        max_num_batched_tokens=STEP_TOKENS,
        max_num_seqs=max(BATCHES),
        enforce_eager=True,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
    )
    with socket.socket(fileno=int(fd)) as peer, peer.makefile("rw") as lines:
        for prompts, count in map(json.loads, lines):
            options = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            started = time.perf_counter()
            results = engine.generate(requests, options, use_tqdm=False)
            seconds = time.perf_counter() - started
            tokens = sum(len(result.outputs[0].token_ids) for result in results)
            print(json.dumps([seconds, tokens]), file=lines, flush=True)


if __name__ == "__main__":
    _hold_engine(*sys.argv[1:])
