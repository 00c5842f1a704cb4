"""Seeded JSON schemas, and answers to them from a daemon whose workers may be killed meanwhile."""

import asyncio
import json
import os
import random
import signal
from typing import NamedTuple

from jsonschema import Draft202012Validator

from stepring import AsyncClient, Sampling, Scheduler, TextCodec
from stepring.v1 import executor_pb2 as pb

NAMES = ("id", "name", "city", "tags", "größe", 'a "b"', "x/y", "名前", "items", "type")
PATTERNS = (r"^[a-z]{2,5}$", r"^\d{3}-\d{2}$", r"^(GET|PUT) /[a-c]{1,4}$", r"^#[0-9A-F]{6}$")
FORMATS = ("date", "ipv4", "uuid")
CONSTANTS = ("yes", "né", "a\\b\n", "<|im_end|>", 7, -1.5, True, None, [1, "x"], {"k": 0})
MAX_TOKENS = 400


def random_schema(seed):
    """Its strings and arrays are bounded. A fraction's digits are not, and a model may run on."""
    chance, definitions = random.Random(seed), {}

    def leaf():
        low = chance.randint(-50, 50)
        return chance.choice(
            [
                {"type": "string", "maxLength": chance.randint(0, 12)},
                {"type": "string", "minLength": 2, "maxLength": 6},
                {"type": "string", "pattern": chance.choice(PATTERNS)},
                {"type": "string", "format": chance.choice(FORMATS)},
                {"type": "integer", "minimum": low, "exclusiveMaximum": low + 1000},
                {"type": "integer", "minimum": 0, "maximum": 999, "multipleOf": 7},
                {"type": "number", "minimum": low / 4, "maximum": 100},
                {"type": ["boolean", "null"]},
                {"enum": chance.sample(CONSTANTS, 3)},
                {"const": chance.choice(CONSTANTS)},
            ]
        )

    def record(depth, **fixed):
        properties = fixed | {name: any_kind(depth) for name in chance.sample(NAMES, 2)}
        required = [name for name in properties if name in fixed or chance.random() < 0.7]
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    def any_kind(depth):
        match chance.randrange(10) if depth else None:
            case 0:
                return record(depth - 1)
            case 1:
                sizes = {"minItems": chance.randint(0, 2), "maxItems": 2}
                return {"type": "array", "items": any_kind(depth - 1), **sizes}
            case 2:
                return {"type": "array", "prefixItems": [leaf(), leaf()], "items": False}
            case 3:
                return {"anyOf": [any_kind(depth - 1), leaf()]}
            case 4:
                return {"oneOf": [record(depth - 1, kind={"const": each}) for each in "ab"]}
            case 5:
                target = any_kind(depth - 1)
                definitions[name := f"d{len(definitions)}"] = target
                return {"$ref": f"#/$defs/{name}"}
        return leaf()

    return (record(2) if chance.random() < 0.8 else any_kind(2)) | {"$defs": definitions}


def is_valid(text, schema):
    try:
        return Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def sampling_for(seed):
    chance = random.Random(-seed)
    return Sampling(
        grammar=pb.Grammar(json_schema=json.dumps(random_schema(seed)), compact_json=seed % 4 == 0),
        temperature=chance.choice([0.8, 1, 1.5]),
        top_p=chance.choice([1, 1, 0.98]),
        frequency_penalty=chance.choice([0, 0.5]),
        seed=seed,
        max_tokens=MAX_TOKENS,
    )


class Answer(NamedTuple):
    token_ids: list[int]  # without the stop token
    has_ended: bool  # by itself


async def answer(scheduler, prompt, sampling):
    outputs = [output async for output in scheduler.generate(prompt, sampling)]
    token_ids = [token for output in outputs for token in output.token_ids]
    has_ended = outputs[-1].finish_reason == "stop"
    return Answer(token_ids[: -1 if has_ended else None], has_ended)


def answers(daemon, prompt, seeds, kills=0, at_once=32, **options):
    """One for each seed. The kills are spread evenly, and each meets answers that are under way."""
    victims = random.Random(0)
    due = {len(seeds) * (kill + 1) // (kills + 2) for kill in range(kills)}

    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client, **options) as scheduler:
            turns, done = asyncio.Semaphore(at_once), []

            async def one(seed):
                async with turns:
                    found = await answer(scheduler, prompt, sampling_for(seed))
                done.append(seed)
                if len(done) in due:
                    os.kill(victims.choice(daemon.worker_pids), signal.SIGKILL)
                return found

            return await asyncio.gather(*map(one, seeds))

    return asyncio.run(run())


def assert_valid_through_a_kill(daemon, prompt, seeds):
    codec, before = TextCodec(daemon.client.tokenizer()), len(daemon.client.status().incidents)
    calm = answers(daemon, prompt, seeds, iterations=4)
    for seed, (token_ids, has_ended) in zip(seeds, calm, strict=True):
        assert has_ended
        assert is_valid(codec.decode(token_ids), random_schema(seed))
    assert answers(daemon, prompt, seeds, kills=1) == calm
    assert len(daemon.client.status().incidents) == before + 1
