"""How the torch backend's time and memory grow at ten times the batch, and the context.

SmolLM2 computes its prompts in one step and then decodes. Each growth has as its target that of the
arithmetic: of the multiply-adds for time, and of the prompts' tokens for memory, since KV and
activations take so much for each token.
"""

import json
import random
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.figures import Figure, ratio, rounds
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import prefill, run_daemon

ROUNDS, DECODE_STEPS, BLOCK_SIZE = 3, 16, 16
SETTINGS = {"device": "cpu", "dtype": "float32", "block_size": BLOCK_SIZE, "max_step_tokens": 4096}


class Load(NamedTuple):
    batch: int
    context: int


LOADS = {"batch": (Load(2, 128), Load(20, 128)), "context": (Load(1, 256), Load(1, 2560))}
UNITS = {"prefill time": "ms", "decode step time": "ms", "peak memory": "MiB"}


def figures() -> Iterator[Figure]:
    folder = smollm2()
    config = json.loads((folder / "config.json").read_text())
    for axis, (small, large) in LOADS.items():
        found = [_measure(folder, small, large) for _ in range(rounds(ROUNDS))]
        for name, unit in UNITS.items():
            growth = _needs(config, large)[name] / _needs(config, small)[name]
            over, under = (
                (_label(load), [each[load][name] for each in found]) for load in (large, small)
            )
            yield ratio(f"{name} at 10x the {axis}", over, under, unit, at_most=round(growth, 2))


def _label(load: Load) -> str:
    return f"{load.batch} of {load.context:,}:"


def multiply_adds(config: dict[str, Any], start: int, end: int) -> int:
    """To compute one sequence's tokens from `start` to `end`, and the logits of the last."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    keys = config["num_key_value_heads"] * hidden // heads
    matrices = hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
    attention = 2 * hidden * sum(range(start + 1, end + 1))
    layer = (end - start) * matrices + attention
    return config["num_hidden_layers"] * layer + hidden * config["vocab_size"]


def _needs(config: dict[str, Any], load: Load) -> dict[str, int]:
    middle = load.context + DECODE_STEPS // 2
    return {
        "prefill time": load.batch * multiply_adds(config, 0, load.context),
        "decode step time": load.batch * multiply_adds(config, middle, middle + 1),
        "peak memory": load.batch * load.context,  # the peak is in the prompts' step
    }


def _measure(folder: Path, *loads: Load) -> dict[Load, dict[str, float]]:
    """On a new worker, smallest first: a process keeps the memory that it has once touched.

    Memory counts from the loaded worker's, after a prompt of one token in blocks that no load uses.
    """
    with run_daemon(folder, **SETTINGS) as daemon:
        worker = Path(f"/proc/{daemon.worker_pids[0]}")
        _run(daemon, Load(1, 1), first_block=1000)
        idle, found = _mib(worker, "VmRSS"), {}
        for load in loads:
            (worker / "clear_refs").write_text("5")  # resets VmHWM
            found[load] = _run(daemon, load) | {"peak memory": _mib(worker, "VmHWM") - idle}
    return found


def _run(daemon: Any, load: Load, first_block: int = 0) -> dict[str, float]:
    choose, blocks = random.Random(0), -(-(load.context + DECODE_STEPS) // BLOCK_SIZE)
    sequences = [
        pb.NewSequence(
            id=id_,
            token_ids=choose.choices(range(1000), k=load.context),
            block_ids=range(first_block + id_ * blocks, first_block + (id_ + 1) * blocks),
        )
        for id_ in range(load.batch)
    ]
    ms = []
    with daemon.client.open() as stream:
        for step in prefill(*sequences), *[pb.Step(sequence_ids=range(load.batch))] * DECODE_STEPS:
            started = time.perf_counter()
            result = stream.run(step)
            ms.append((time.perf_counter() - started) * 1000)
            if len(result.token_ids) != load.batch:
                raise RuntimeError(f"a step did not give each sequence a token: {result}")
    return {"prefill time": ms[0], "decode step time": statistics.median(ms[1:])}


def _mib(process: Path, key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", (process / "status").read_text())[0]) / 1024
