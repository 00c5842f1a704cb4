"""Streams a request from an OpenAI server, or from a daemon through the scheduler."""

import gc
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from benchmarks.device.loads import Load, Reply, Request
from stepring import AsyncClient, Sampling, Scheduler

MODEL_NAME = "raced"
# Spelt out, since vLLM takes what a request leaves out from the model's generation_config.json.
PLAIN_SAMPLING = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@asynccontextmanager
async def over_http(address: str) -> AsyncIterator[Request]:
    async def request(prompt: list[int], load: Load) -> Reply:
        body = {"model": MODEL_NAME, "prompt": prompt, "ignore_eos": True} | _sampling(load)
        async with session.post("/v1/completions", json=body | PLAIN_SAMPLING | STREAM) as reply:
            if not reply.ok:
                raise RuntimeError(f"HTTP {reply.status}: {await reply.text()}")
            # Only the end is parsed, or this client would be slower than the servers.
            start = await reply.content.readany()
            first_token_at = time.perf_counter()
            return Reply(first_token_at, tokens_in_stream(start + await reply.content.read()))

    # A connection for each request: a server may close an idle one just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(f"http://{address}", connector=connector) as session:
        yield request


@asynccontextmanager
async def through_scheduler(address: str) -> AsyncIterator[Request]:
    async def request(prompt: list[int], load: Load) -> Reply:
        outputs = scheduler.generate(prompt, Sampling(**_sampling(load)), ignore_eos=True)
        first = await anext(outputs)
        first_token_at = time.perf_counter()
        counts = [len(output.token_ids) async for output in outputs]
        return Reply(first_token_at, len(first.token_ids) + sum(counts))

    gc.freeze()  # as the gateway does
    async with AsyncClient(address) as client, Scheduler(client) as scheduler:
        yield request


def tokens_in_stream(events: bytes) -> int:
    """From the usage, which is a whole stream's last event before [DONE]."""
    *_, last = events.rstrip().removesuffix(b"data: [DONE]").rstrip().rpartition(b"\n")
    try:
        return int(json.loads(last.removeprefix(b"data:"))["usage"]["completion_tokens"])
    except (ValueError, KeyError, TypeError):
        raise RuntimeError(f"a stream ended with {last.decode(errors='replace')!r}") from None


def _sampling(load: Load) -> dict[str, float]:
    return {"max_tokens": load.tokens_out, "temperature": load.temperature, "top_p": load.top_p}
