"""On SmolLM2: what JSON schemas cost, what they cost those without one, and whether they hold."""

import asyncio
import itertools
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.held import held
from benchmarks.race import PAUSE, compare, race
from stepring import AsyncClient, Sampling, Scheduler, TextCodec
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import run_daemon
from tests.schemas import answers, is_valid, random_schema

ROUNDS, BATCH, TOKENS = 5, 16, 96
SCHEMAS, KILLS = 500, 8
SETTINGS: dict[str, Any] = {"device": "cpu", "dtype": "float32"}
UNCHANGED = 0.98  # leaves room for a timer's noise
TOPICS = ("painters", "chemists", "sailors", "poets")


def speed() -> Iterator[Figure]:
    """Prefill and compiling count in the time. No side drafts, so that all take as many passes."""
    fresh, rates = itertools.count(1), defaultdict(list)
    loads = {
        "no schema": lambda: None,
        "one schema": lambda: _people(0),
        "a new schema for each request": lambda: _people(next(fresh)),
    }
    names = list(loads)
    with run_daemon(smollm2(), speculate="off", **SETTINGS) as daemon:
        for turn in range(1 + rounds(ROUNDS)):
            names.append(names.pop(0))
            for name in names:
                time.sleep(PAUSE)
                grammars = [loads[name]() for _ in range(BATCH)]
                rate = asyncio.run(_tokens_per_second(daemon, grammars, TOKENS if turn else 4))
                rates[name] += [rate] if turn else []
    for name in list(loads)[1:]:
        over, under = (name, rates[name]), ("no schema", rates["no schema"])
        yield ratio(f"{name} / none, batch {BATCH}", over, under, "tokens/s", at_least=0.95)


def unused() -> Iterator[Figure]:
    """Requests with no constraint, against a checkout that has none to offer."""
    if not (baseline := machine.baseline()):
        print("this needs --baseline, and is left out", file=sys.stderr)
        return
    program = Path(sys.executable), "benchmarks.stepring_engine"
    with (
        held(*program, machine.ROOT, smollm2()) as ours,
        held(*program, baseline, smollm2()) as old,
    ):
        rates = race({"no constraints": ours, "baseline": old}, rounds(ROUNDS))
    yield from compare(rates, "no constraints", "baseline", UNCHANGED, UNCHANGED)


def validity() -> Iterator[Figure]:
    """jsonschema is the judge. With fewer rounds there are fewer schemas and kills."""
    share = rounds(10) / 10
    seeds, kills = range(int(SCHEMAS * share)), max(1, int(KILLS * share))
    with run_daemon(smollm2(), **SETTINGS) as daemon:
        codec = TextCodec(daemon.client.tokenizer())
        found = answers(daemon, _prompt(codec, "Answer in JSON."), seeds, kills)
        if (recoveries := len(daemon.client.status().incidents)) != kills:
            raise RuntimeError(f"{kills} kills led to {recoveries} recoveries")
    good = wrong = 0
    for seed, (token_ids, has_ended) in zip(seeds, found, strict=True):
        text = b"".join(map(codec.token_bytes, token_ids))
        if has_ended and is_valid(text, random_schema(seed)):
            good += 1
        else:
            wrong += has_ended
            print(f"schema {seed} got {text!r}", file=sys.stderr)
    measure = f"answers that end and validate, of {len(seeds)}, through {kills} kills"
    yield amount(measure, [good], "answers", at_least=len(seeds))
    yield amount("answers that end and do not validate", [wrong], "answers", at_most=0)


def _people(variant: int) -> pb.Grammar:
    """It asks for more than fits in the output, so that all requests are equally long."""
    fields = {
        "name": {"type": "string"},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2000 + variant},
        "alive": {"type": "boolean"},
        "region": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "known_for": {"type": "string", "maxLength": 120},
        "works": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    person = {"properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": {"type": "object", **person}, "minItems": 8}
    return pb.Grammar(json_schema=json.dumps(schema))


def _prompt(codec: TextCodec, question: str) -> list[int]:
    return codec.encode_chat([{"role": "user", "content": question}])


async def _tokens_per_second(daemon: Any, grammars: list[pb.Grammar | None], count: int) -> float:
    codec = TextCodec(daemon.client.tokenizer())

    async def one(seed: int, grammar: pb.Grammar | None) -> None:
        prompt = _prompt(codec, f"List eight famous {TOPICS[seed % len(TOPICS)]} in JSON.")
        asked = Sampling(grammar=grammar, temperature=0.7, seed=seed, max_tokens=count)
        outputs = scheduler.generate(prompt, asked, ignore_eos=True)
        if (made := sum([len(output.token_ids) async for output in outputs])) != count:
            raise RuntimeError(f"a request made {made} tokens, not {count}")

    async with (
        AsyncClient(daemon.address) as client,
        Scheduler(client, prefix_caching=False) as scheduler,
    ):
        started = time.perf_counter()
        await asyncio.gather(*itertools.starmap(one, enumerate(grammars)))
        return count * len(grammars) / (time.perf_counter() - started)
