"""The loads, and one round of a load: all its requests are sent at once."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

ROUND_TIMEOUT = 300


@dataclass(frozen=True)
class Load:
    requests: int
    tokens_in: int
    tokens_out: int
    temperature: float = 0
    top_p: float = 1

    @property
    def name(self) -> str:
        sampling = f", top-p {self.top_p}" if self.temperature else ""
        return f"{self.requests} x {self.tokens_in} in, {self.tokens_out} out{sampling}"

    @property
    def length(self) -> int:
        return self.tokens_in + self.tokens_out

    def prompts(self, vocab_size: int, turn: int) -> list[list[int]]:
        """The same for every system, and new for each load and round, so no prefix is cached."""
        choose = random.Random(f"{self.name} {turn}")
        return [choose.choices(range(vocab_size), k=self.tokens_in) for _ in range(self.requests)]


LOADS = (
    Load(1, 128, 256),
    Load(32, 1024, 256),
    Load(256, 128, 128),
    Load(256, 128, 128, temperature=0.7, top_p=0.9),
    Load(1, 16384, 8),
)
SMOKE_LOADS = (Load(1, 96, 8), Load(4, 16, 8, temperature=0.7, top_p=0.9))


class Reply(NamedTuple):
    first_token_at: float  # by time.perf_counter
    tokens: int


class Round(NamedTuple):
    tokens_per_second: float
    first_token_ms: float  # the median over the requests


Request = Callable[[list[int], Load], Awaitable[Reply]]


async def run_round(request: Request, load: Load, prompts: list[list[int]]) -> Round:
    started = time.perf_counter()
    try:
        async with asyncio.timeout(ROUND_TIMEOUT), asyncio.TaskGroup() as group:
            tasks = [group.create_task(request(prompt, load)) for prompt in prompts]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    except TimeoutError:
        raise TimeoutError(f"a round took over {ROUND_TIMEOUT} s") from None
    return summarise(load, [task.result() for task in tasks], started, time.perf_counter())


def summarise(load: Load, replies: list[Reply], started: float, ended: float) -> Round:
    for reply in replies:
        if reply.tokens != load.tokens_out:
            raise RuntimeError(f"a request got {reply.tokens} tokens, not {load.tokens_out}")
    first = statistics.median(reply.first_token_at for reply in replies) - started
    return Round(len(replies) * load.tokens_out / (ended - started), first * 1000)
