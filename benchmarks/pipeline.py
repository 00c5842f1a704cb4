"""Pipeline parallel on the vllm backend: its tokens/s, and how busy it keeps its stages."""

import gc
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import idle
from benchmarks.figures import Figure, amount, rounds
from benchmarks.held import Engine, held
from benchmarks.idle_device import LOG_VARIABLE, take_passes
from benchmarks.idle_stage import PASS_VARIABLE
from benchmarks.machine import CORES, VLLM_PYTHON
from benchmarks.race import random_prompt, through_daemon, tokens_per_second
from benchmarks.vllm_executor import Case, against_mp
from tests.checkpoints import tiny_checkpoint
from tests.daemon import COMMAND, run_daemon

ROUNDS = 3
# Eight of SmolLM2-135M's layers, and a head so small that both stages have the same work.
SHAPE = {
    "vocab_size": 2048,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
STAGES, STEP_ROWS, TOKENS_OUT, MAX_LENGTH = 4, 64, 32, 128
REQUESTS = (STAGES + 1) * STEP_ROWS  # enough for all the steps that overlap
# Of one stage: what a device takes to read some 40 GB of weights. Two cores keep up with it.
PASS_SECONDS = 0.030


def against_vllm() -> Iterator[Figure]:
    """Each of two stages has half of the cores."""
    half = len(CORES) // 2
    shares = (",".join(map(str, each)) for each in (CORES[:half], CORES[half : 2 * half]))
    variables = {"OMP_NUM_THREADS": str(half), "VLLM_CPU_OMP_THREADS_BIND": "|".join(shares)}
    with tempfile.TemporaryDirectory() as folder:
        yield from against_mp(
            Case(
                tiny_checkpoint(Path(folder), "llama", **SHAPE),
                settings={"pp": 2},
                options={"pipeline_parallel_size": 2},
                variables=variables,
                prompt=partial(random_prompt, vocab_size=SHAPE["vocab_size"]),
            )
        )


def idle_stages() -> Iterator[Figure]:
    """In steady decoding. All is real but the layers, as in idle.py."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        shape = idle.SHAPE | {"num_hidden_layers": STAGES}
        model = tiny_checkpoint(Path(folder, "model"), "llama", **shape)
        logs = [Path(folder, f"passes{stage}") for stage in range(STAGES)]
        for log in logs:
            log.touch()
        variables = {LOG_VARIABLE: f"{folder}/passes", PASS_VARIABLE: str(PASS_SECONDS)}
        daemon = run_daemon(
            model,
            command=[VLLM_PYTHON, *COMMAND[1:]],
            env=idle.ENVIRONMENT | variables,
            backend="benchmarks.idle_stage:TimedStage",
            device="cpu",
            pp=STAGES,
            overlap=True,
            bind_cpus=False,
            block_size=16,
            kv_blocks=REQUESTS * MAX_LENGTH // 16,
            max_model_len=MAX_LENGTH,
            max_step_sequences=STEP_ROWS,
        )
        address = stack.enter_context(daemon).address
        gc.freeze()
        for requests in REQUESTS, STAGES * STEP_ROWS:
            yield _idle("the reference scheduler", through_daemon(address), requests, logs)
        options = {
            "distributed_executor_backend": "stepring.vllm.RemoteExecutor",
            "additional_config": {"stepring": {"target": address}},
            "max_num_seqs": REQUESTS,
        }
        environment = idle.ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "ERROR"}
        program = "benchmarks.vllm_engine", model, json.dumps(options)
        with held(VLLM_PYTHON, *program, environment=environment) as plugin:
            yield _idle("the vLLM plug-in", plugin, REQUESTS, logs)


def _idle(name: str, engine: Engine, requests: int, logs: list[Path]) -> Figure:
    choose, runs = random.Random(0), []
    for _ in range(rounds(ROUNDS)):
        lengths = choose.choices(idle.PROMPT_LENGTHS, k=requests)
        prompts = [choose.choices(range(idle.VOCAB_SIZE), k=length) for length in lengths]
        tokens_per_second(engine, prompts, TOKENS_OUT)
        runs.append(max(map(_idle_percent, logs)))
    what = f"idlest of {STAGES} stages, {requests} requests, {name}"
    return amount(what, runs, "% of the time", at_most=5 if requests == REQUESTS else None)


def _idle_percent(log: Path) -> float:
    """Over the middle half of the passes, in which every request decodes."""
    starts, tokens = take_passes(log).T
    middle = slice(len(starts) // 4, -len(starts) // 4)
    if abs(tokens[middle].mean() - STEP_ROWS) > 1:
        raise RuntimeError(f"the engine did not decode in steps of {STEP_ROWS}: {tokens.tolist()}")
    period = (starts[middle][-1] - starts[middle][0]) / (len(starts[middle]) - 1)
    return max(0.0, round(100 * (1 - PASS_SECONDS / float(period)), 3))
