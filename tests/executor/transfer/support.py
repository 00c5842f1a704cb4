"""Prefill and decode instances for the tests."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager

from stepring import AsyncClient, Sampling, Scheduler
from tests.daemon import run_daemon

SMALL = {"kv_blocks": 64, "max_model_len": 256, "max_step_tokens": 64}
# Shorter than a block, exactly two, one past, and long enough to be prefilled in chunks.
PROMPTS = [[(7 * i + n) % 500 for i in range(n)] for n in (3, 32, 33, 150)]
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 11, "frequency_penalty": 0.5}


@contextmanager
def run_all(model, *settings):
    """They load at the same time."""
    with ExitStack() as stack:
        daemons = [
            stack.enter_context(run_daemon(**{"model": model, "wait": False} | SMALL | each))
            for each in settings
        ]
        for daemon in daemons:
            daemon.wait_ready()
        yield daemons


@asynccontextmanager
async def schedulers(*daemons, tls=None, **options):
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(d.address, tls)) for d in daemons]
        yield [await stack.enter_async_context(Scheduler(each, **options)) for each in clients]


async def complete(scheduler, prompt, sampling=None, count=12, **options):
    sampling = Sampling(max_tokens=count, **sampling or {})
    outputs = scheduler.generate(prompt, sampling, ignore_eos=True, **options)
    return [token async for output in outputs for token in output.token_ids]


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def blocks_in_use(*schedulers):
    pools = [driver.planner.kv_cache.device for each in schedulers for driver in each._drivers]
    return sum(pool.size - pool.num_free for pool in pools)


def computed_tokens(daemon):
    return sum(group.computed_tokens for group in daemon.client.status().groups)


def assert_same_tokens(prefill, decode, reference, tls=None, prompts=PROMPTS):
    """As transformers when greedy, and as the decode instance alone when seeded."""

    async def run():
        async with schedulers(prefill, decode, tls=tls, prefix_caching=False) as (first, second):
            before, computed = decode.client.status().kv_transfer, computed_tokens(decode)
            greedy, seeded = [
                await asyncio.gather(*(complete(second, p, s, prefill=first) for p in prompts))
                for s in (None, SEEDED)
            ]
            after, requests = decode.client.status().kv_transfer, 2 * len(prompts)
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (requests, 0)
            assert after.pulls_ok - before.pulls_ok == requests
            assert after.bytes > before.bytes
            # All but each request's first and last output token, and nothing of its prompt.
            assert computed_tokens(decode) - computed == requests * 11
            assert seeded == await asyncio.gather(*(complete(second, p, SEEDED) for p in prompts))
            await until(lambda: not blocks_in_use(first, second))
        for prompt, output in zip(prompts, greedy, strict=True):
            assert len(output) == 12
            reference.assert_greedy(prompt, output)

    asyncio.run(run())
