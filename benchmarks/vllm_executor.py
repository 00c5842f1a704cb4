"""Tokens/s of vLLM's CPU worker under stepring's daemon, and under vLLM's own `mp` executor.

Both have a thread on each of this process's cores, unless a case says otherwise.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, rounds
from benchmarks.held import Engine, held
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.peers import VLLM_SIZES
from benchmarks.race import MakePrompt, compare, race, random_prompt, through_daemon
from tests.checkpoints import smollm2
from tests.daemon import run_daemon

ROUNDS = 5
BLOCK_SIZE, KV_BLOCKS = 128, 48
SETTINGS = {
    "backend": "vllm",
    "device": "cpu",
    "block_size": BLOCK_SIZE,
    "kv_blocks": KV_BLOCKS,
    "max_model_len": VLLM_SIZES["max_model_len"],
    "max_step_tokens": VLLM_SIZES["max_num_batched_tokens"],
    "max_step_sequences": VLLM_SIZES["max_num_seqs"],
    "backend_options": {"enforce_eager": True},
}
OPTIONS = VLLM_SIZES | {
    "distributed_executor_backend": "mp",
    "enforce_eager": True,
    "block_size": BLOCK_SIZE,
    "num_gpu_blocks_override": KV_BLOCKS + 1,  # vLLM keeps one block for itself
}


@dataclass(frozen=True)
class Case:
    model: Path
    dtype: str = "float32"
    # Over SETTINGS for the daemon, and over OPTIONS for vLLM. None takes one away.
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # for both
    prompt: MakePrompt = random_prompt
    # What takes the prompts: a client of the daemon's address, and a program like the default.
    client: Callable[[str], Engine] = through_daemon
    program: str = "benchmarks.vllm_engine"


def figures() -> Iterator[Figure]:
    return against_mp(Case(smollm2()))


def against_mp(case: Case) -> Iterator[Figure]:
    settings, options = (
        {name: value for name, value in (each | {"dtype": case.dtype}).items() if value is not None}
        for each in (SETTINGS | case.settings, OPTIONS | case.options)
    )
    variables, command = VLLM_ENVIRONMENT | case.variables, [VLLM_PYTHON, "-P", "-m", "executor"]
    quiet = variables | {"VLLM_LOGGING_LEVEL": "ERROR"}
    with (
        run_daemon(case.model, command=command, env=variables, **settings) as daemon,
        held(VLLM_PYTHON, case.program, case.model, json.dumps(options), environment=quiet) as mp,
    ):
        engines = {"vllm backend": case.client(daemon.address), "vLLM's mp executor": mp}
        yield from compare(race(engines, rounds(ROUNDS), case.prompt), *engines, 1, 1)
