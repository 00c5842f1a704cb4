import asyncio

import pytest

from stepring import AsyncClient, Sampling, Scheduler
from tests.conformance.support import KV_BLOCKS


class SmallerCache(AsyncClient):
    """Tells the scheduler of fewer blocks, so that one daemon serves every degree of pressure."""

    def __init__(self, address, device_blocks, host_blocks):
        super().__init__(address)
        self.blocks = device_blocks, host_blocks

    async def info(self):
        info = await super().info()
        info.kv.device_blocks, info.kv.host_blocks = self.blocks
        if self.blocks[0] < KV_BLOCKS:  # another batch's step would always be in flight
            info.limits.overlapping_steps = 0
        return info


async def complete(scheduler, prompt, **sampling):
    outputs = scheduler.generate(prompt, Sampling(**sampling), ignore_eos=True)
    return [token async for output in outputs for token in output.token_ids]


def check(served, waves, count, blocks=(KV_BLOCKS, 0), **options):
    """Runs each wave of prompts together, and returns the scheduler's counters."""

    async def run():
        async with (
            SmallerCache(served.daemon.address, *blocks) as client,
            Scheduler(client, **options) as scheduler,
        ):
            outputs = []
            for wave in waves:
                outputs += await asyncio.gather(
                    *(complete(scheduler, prompt, max_tokens=count) for prompt in wave)
                )
            return outputs, scheduler.counters

    outputs, counters = asyncio.run(run())
    for prompt, output in zip([p for wave in waves for p in wave], outputs, strict=True):
        assert len(output) == count
        served.reference.assert_greedy(prompt, output)
    return counters


def test_chunked_prompts_and_several_iterations(served):
    prompts = [served.prompt(length) for length in (3, 45, 20)]
    counters = check(served, [prompts], 8, max_step_tokens=17, iterations=3, depth=3)
    assert counters.steps >= 68 / 17


def test_prefix_hits(served):
    prefix = served.prompt(2 * served.block_size)
    waves = [[prefix + served.prompt(3)], [prefix + served.prompt(5), prefix]]
    assert check(served, waves, 4).prefix_hit_tokens == 3 * served.block_size


@pytest.mark.parametrize("host_blocks", [0, 8])
def test_preemption_by_recompute_and_by_swap(served, host_blocks):
    prompts = [served.prompt(served.block_size - shorter) for shorter in (2, 3)]
    # With a step always in flight, or room for drafts, the younger would wait for a block.
    counters = check(served, [prompts], 8, blocks=(3, host_blocks), depth=1, speculate=False)
    assert counters.preemptions > 0
    assert counters.swaps == (counters.preemptions if host_blocks else 0)
