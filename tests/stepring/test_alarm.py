"""The deadlines of steps, which share one timer."""

import asyncio

import pytest

from stepring.alarm import Timeout


async def wait(timeout, seconds, sleep):
    with timeout.after(seconds):
        await asyncio.sleep(sleep)


@pytest.mark.parametrize("earlier", [0.001, 600])
def test_only_the_latest_deadline_counts(earlier):
    async def run():
        timeout = Timeout()
        with timeout.after(earlier):
            pass
        await wait(timeout, 600, sleep=0.01)
        with pytest.raises(TimeoutError):
            await wait(timeout, 0.001, sleep=30)
        await wait(timeout, 600, sleep=0)

    asyncio.run(run())


def test_a_cancellation_is_no_timeout():
    async def run():
        waiting = asyncio.create_task(wait(Timeout(), 600, sleep=30))
        await asyncio.sleep(0)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting

    asyncio.run(run())
