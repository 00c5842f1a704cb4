"""Tokens/s on SmolLM2 with n-grams and without, where drafts help and where they cannot."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks import texts
from benchmarks.figures import Figure, ratio, rounds
from benchmarks.held import Prompts
from benchmarks.race import PAUSE, TOKENS_IN, VOCAB_SIZE, WARM_UP_TOKENS, through_daemon
from executor.cli.generate import STREAM_INTERVAL
from tests.checkpoints import smollm2
from tests.daemon import run_daemon

ROUNDS = 3
SETTINGS: dict[str, Any] = {"device": "cpu", "dtype": "float32", "kv_blocks": 512}
# A greedy answer to noise loops at once.
DRAWN = {"temperature": 1, "seed": 1, "logit_bias": {texts.END_OF_TURN: -100}}


@dataclass
class Load:
    name: str
    jobs: list[Prompts]  # which run one after another
    at_least: float
    sampling: dict[str, Any] = field(default_factory=dict)


def loads() -> list[Load]:
    edits, quotes, chats = (
        texts.encode(smollm2(), each) for each in (texts.EDITS, texts.QUOTES, texts.CHATS)
    )
    noise = random.Random(0).choices(range(VOCAB_SIZE), k=TOKENS_IN)
    return [
        Load("editing code", [[each] for each in edits], 2),
        Load("quoting a document", [[each] for each in quotes], 2),
        Load("open chat", [[each] for each in chats[:3]], 0.98),
        Load("a random prompt", [[noise]], 0.98, DRAWN),
        Load("open chat at batch 16", [chats], 0.98),
    ]


def figures() -> Iterator[Figure]:
    with (
        run_daemon(smollm2(), speculate="ngram", **SETTINGS) as on,
        run_daemon(smollm2(), speculate="off", **SETTINGS) as off,
    ):
        for load in loads():
            yield compare(load, {"ngram": on.address, "off": off.address})


def compare(load: Load, addresses: dict[str, str]) -> Figure:
    """Both take turns on each job, and must give the same tokens. Prefill counts in the time."""
    engines = [
        (name, through_daemon(address, STREAM_INTERVAL, **load.sampling))
        for name, address in addresses.items()
    ]
    for _, engine in engines:
        engine(load.jobs[0], WARM_UP_TOKENS)
    rates: dict[str, list[float]] = {name: [] for name in addresses}
    for _ in range(rounds(ROUNDS)):
        seconds = dict.fromkeys(addresses, 0.0)
        for prompts in load.jobs:
            engines.reverse()
            outputs = []
            for name, engine in engines:
                time.sleep(PAUSE)
                taken, tokens = engine(prompts, texts.TOKENS_OUT)
                seconds[name] += taken
                outputs.append(tokens)
            if outputs[0] != outputs[1]:
                raise RuntimeError(f"{load.name}: speculation has changed a token")
            for output in outputs[0]:
                texts.require_no_loop(output)
        for name, taken in seconds.items():
            rates[name].append(texts.TOKENS_OUT * sum(map(len, load.jobs)) / taken)
    over, under = rates.items()
    return ratio(f"ngram / off, {load.name}", over, under, "tokens/s", at_least=load.at_least)
