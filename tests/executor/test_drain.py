"""What a signal does to a daemon that serves."""

import asyncio
import signal
from contextlib import ExitStack

import pytest

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import generate, wait_for
from tests.doubles import Fault
from tests.executor.support import step_of
from tests.zygote import NOHUP


def test_sigterm_lets_running_requests_finish_and_takes_no_new_ones(null):
    async def run(daemon):
        async with (
            AsyncClient(daemon.address) as client,
            Scheduler(client, reconnect_timeout=0) as scheduler,
        ):
            tokens = []
            async for output in scheduler.generate([0], Sampling(max_tokens=100)):
                if not tokens:
                    daemon.process.terminate()
                tokens += output.token_ids
            with pytest.raises(StepringError, match="gave up"):
                await anext(scheduler.generate([0]))
            # It does not wait for the drain timeout once the stream is idle.
            return tokens, await asyncio.to_thread(daemon.exit_code)

    with null(backend_options={"step_seconds": 0.01}, drain_timeout=600) as daemon:
        assert asyncio.run(run(daemon)) == (list(range(1, 101)), 0)


@pytest.mark.parametrize(("hangup", "cause"), [("default", "SIGHUP"), ("ignore", "SIGTERM")])
def test_a_hangup_drains_unless_it_is_ignored_as_by_nohup(null, hangup, cause):
    with null(env={NOHUP: "1"} if hangup == "ignore" else {}) as daemon:
        daemon.process.send_signal(signal.SIGHUP)
        if hangup == "ignore":
            assert daemon.client.is_healthy()
            daemon.process.terminate()
        assert daemon.exit_code() == 0
        assert daemon.logged(f"got {cause}")


def test_a_second_hangup_does_not_cut_the_drain_short(null):
    def hang_up_twice():
        for said in "draining", "got SIGHUP while":
            daemon.process.send_signal(signal.SIGHUP)
            wait_for(lambda said=said: daemon.logged(said))

    with null(backend_options={"step_seconds": 0.05}) as daemon:
        assert generate(daemon, [[1]], 80, meanwhile=hang_up_twice) == [list(range(2, 82))]


@pytest.mark.parametrize(("drain_timeout", "signals"), [(1, 1), (600, 2)])
def test_a_drain_ends_on_its_timeout_or_on_a_second_signal(faulty, drain_timeout, signals):
    with ExitStack() as stack:
        daemon = stack.enter_context(faulty(drain_timeout=drain_timeout))
        stream = stack.enter_context(daemon.client.open())
        stream.send(step_of(Fault.SLEEP))
        wait_for(lambda: daemon.logged("blocked in a kernel"))
        for _ in range(signals):
            daemon.process.terminate()
            wait_for(lambda: daemon.logged("draining"))
        assert stream.receive(30).error.code == pb.CODE_UNAVAILABLE
        assert daemon.exit_code() == 0
