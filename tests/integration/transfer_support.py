"""P/D between two vllm daemons of different layouts."""

import asyncio
import os
import signal

from stepring.v1 import executor_pb2 as pb
from tests.executor.transfer.support import complete, computed_tokens, schedulers
from tests.integration.vllm_support import prompt

COUNT = 8


def assert_pulls(prefill, decode, reference, is_killed=False):
    """Gives the bytes that were pulled, and the tokens of the blocks that held them.

    With `is_killed`, decode's last rank dies once it has a request's KV.
    """
    for daemon, role in (prefill, "prefill"), (decode, "decode"):
        if daemon.client.info().role != pb.Role.Value(f"ROLE_{role.upper()}"):
            assert daemon.cli("role", role).returncode == 0
    size = decode.client.info().kv.block_size
    # The first fills its blocks, which the later ones reuse in part.
    prompts = [prompt(length, seed=length) for length in (2 * size, size + 22, 3)]

    async def run():
        async with schedulers(prefill, decode, prefix_caching=False) as (first, second):
            outputs = [await complete(second, p, count=COUNT, prefill=first) for p in prompts]
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (len(prompts), 0)
            assert computed_tokens(decode) - computed == len(prompts) * (COUNT - 1)
            pulled = decode.client.status().kv_transfer.bytes - before
            if is_killed:
                prompts.append(prompt(size + 9))
                outputs.append(await _through_a_kill(decode, first, second, prompts[-1]))
            return outputs, pulled

    computed, before = computed_tokens(decode), decode.client.status().kv_transfer.bytes
    outputs, pulled = asyncio.run(run())
    for asked, output in zip(prompts, outputs, strict=True):
        reference.assert_greedy(asked, output)
    return pulled, 5 * size


async def _through_a_kill(decode, first, second, asked):
    status, tokens = decode.client.status(), []
    victims = [status.workers[-1].pid]
    sampling = pb.Sampling(max_tokens=24)
    async for output in second.generate(asked, sampling, ignore_eos=True, prefill=first):
        tokens += output.token_ids
        if len(tokens) > 2 and victims:
            os.kill(victims.pop(), signal.SIGKILL)
    after = decode.client.status()
    assert (len(tokens), len(after.incidents)) == (24, len(status.incidents) + 1)
    assert after.groups[0].reclaimed_tokens - status.groups[0].reclaimed_tokens >= len(asked)
    assert not any(worker.not_kept for worker in after.workers)
    return tokens
