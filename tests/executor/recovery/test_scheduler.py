"""The caller sees a pause, and then the same tokens: none twice and none missing."""

import asyncio
import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from executor.dispatch.dp_group import DRAINED_AFTER_IDLE
from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.daemon import (
    COMMAND,
    complete,
    environment,
    generate,
    popen,
    run_daemon,
    run_nodes,
    wait_for,
)
from tests.doubles import Fault
from tests.executor.support import NULL

PROMPTS = [[3, 1, 4], list(range(40)), [9]]


def test_seeded_tokens_survive_each_kind_of_interruption(tmp_path):
    async def run(interruptions):
        async def sample(prompt):
            tokens, options = [], {"temperature": 1, "seed": 7, "frequency_penalty": 0.5}
            sampling = Sampling(max_tokens=120, **options)
            async for output in scheduler.generate(prompt, sampling, ignore_eos=True):
                tokens += output.token_ids
                if prompt == PROMPTS[0] and len(tokens) % 20 == 0 and interruptions:
                    interruptions.pop()()
            return tokens

        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            return await asyncio.gather(*map(sample, PROMPTS)), scheduler.counters.recomputes

    def kill_worker():
        os.kill(daemon.worker_pids[1], signal.SIGKILL)

    def kill_daemon():
        daemon.kill()
        daemon.start()

    def restart_daemon():
        daemon.process.terminate()
        assert daemon.exit_code() == 0
        daemon.start()

    with run_daemon(tiny_checkpoint(tmp_path, "mixtral"), dp=2, kv_blocks=64) as daemon:
        undisturbed, _ = asyncio.run(run([]))
        disturbed, recomputes = asyncio.run(run([kill_worker, kill_daemon, restart_daemon]))
    assert disturbed == undisturbed
    assert recomputes >= 3


def test_requests_leave_a_group_that_a_restart_has_done_away_with(tiny_llama):
    def restart():
        daemon.kill()
        daemon.start(dp=1)

    options = {"step_seconds": 0.01}
    with run_daemon(tiny_llama, backend=NULL, backend_options=options, dp=2) as daemon:
        assert generate(daemon, [[1], [1]], 99, meanwhile=restart) == [list(range(2, 101))] * 2


def test_a_request_that_kills_workers_every_time_is_failed_alone(trio):
    async def run():
        async with AsyncClient(trio.address) as client, Scheduler(client) as scheduler:
            prompts = [[1], [Fault.CRASH], [100]]
            jobs = (complete(scheduler, prompt, max_tokens=30) for prompt in prompts)
            return await asyncio.gather(*jobs, return_exceptions=True)

    first, killer, last = asyncio.run(run())
    assert (first, last) == (list(range(2, 32)), list(range(101, 131)))
    assert "4 faults in a row" in str(killer)
    assert "was killed by SIGSEGV" in str(killer)


def test_generate_says_that_it_is_waiting_and_gives_up_in_the_end(tiny_llama):
    with run_daemon(tiny_llama, backend=NULL, backend_options={"step_seconds": 0.01}) as daemon:
        assert generate(daemon, [[1]], 99, meanwhile=lambda: os.kill(*daemon.worker_pids, 9)) == [
            list(range(2, 101))
        ]
        steps = daemon.client.status().groups[0].steps
        flags = ["--target", daemon.address, "--json", "--max-tokens=400", "--reconnect-timeout=1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with popen([*COMMAND, "generate", "a", *flags], env=environment(), **pipes) as it:
            wait_for(lambda: daemon.client.status().groups[0].steps > steps + 3)
            daemon.kill()
            output, errors = it.communicate(timeout=60)
    assert it.returncode == 1
    assert "waiting for DP group 0" in errors
    assert "gave up after 1 s" in errors
    assert len(json.loads(output)["token_ids"]) >= 2


def test_a_scheduler_that_gets_no_lease_says_why_at_once(trio):
    async def enter(**options):
        async with AsyncClient(trio.address) as client, Scheduler(client, **options):
            pass

    with trio.client.open("the first"), pytest.raises(StepringError, match="held by the first"):
        asyncio.run(enter())
    with pytest.raises(StepringError, match="dp_group: 1 is out of range"):
        asyncio.run(enter(dp_groups=[0, 1]))
    assert not trio.client.status().groups[0].scheduler


def test_requests_go_to_the_groups_that_are_left(tiny_llama):
    counted = [list(range(2, 42))] * 2

    async def idle_then_busy():
        async with AsyncClient(master.address) as client, Scheduler(client) as scheduler:
            slave.kill()
            await asyncio.to_thread(master.wait_state, pb.STATE_RECOVERING)
            return await asyncio.gather(*(complete(scheduler, [1], max_tokens=40) for _ in "ab"))

    options = {"step_seconds": 0.01}
    with run_nodes(tiny_llama, backend=NULL, backend_options=options, dp=2) as (master, slave):
        assert asyncio.run(idle_then_busy()) == counted
        master.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        resumed = master.client.recover(pb.RECOVERY_COMMAND_RESUME)
        assert ([each.ok for each in resumed.results], resumed.state) == (
            [True, False],
            pb.STATE_RECOVERING,
        )
        assert generate(master, [[1], [1]], 40) == counted
        slave.start()
        master.wait_ready()
        assert generate(master, [[1], [1]], 40, meanwhile=slave.kill) == counted


@pytest.mark.parametrize("slave_hears_the_master_first", [False, True])
def test_requests_finish_in_a_drain_of_all_nodes_that_meets_a_fault(
    tiny_llama, slave_hears_the_master_first
):
    def stop_everything():
        os.kill(master.worker_pids[0], signal.SIGKILL)
        if slave_hears_the_master_first:
            master.process.terminate()
            slave.wait_state(pb.STATE_DRAINING)
            slave.process.terminate()
            wait_for(lambda: slave.logged("got SIGTERM while draining"))
        else:
            slave.process.terminate()
            master.process.terminate()
        master.wait_state(pb.STATE_DRAINING)
        wait_for(lambda: any(each.recovery_seconds for each in master.client.status().incidents))
        os.kill(master.worker_pids[1], signal.SIGKILL)

    options = {"step_seconds": 0.02}
    with run_nodes(tiny_llama, backend=NULL, backend_options=options, tp=2) as (master, slave):
        outputs = generate(master, [[1]], 300, meanwhile=stop_everything, reconnect_timeout=1)
        assert outputs == [list(range(2, 302))]
        assert (master.exit_code(), slave.exit_code()) == (0, 0)


def test_requests_finish_in_a_drain_that_begins_late_in_a_recovery(tiny_llama):
    def stop_in_a_long_recovery():
        [pid] = daemon.worker_pids
        [forks] = (c for c in psutil.Process(daemon.process.pid).children() if c.pid != pid)
        forks.suspend()
        try:
            os.kill(pid, signal.SIGKILL)
            daemon.wait_state(pb.STATE_RECOVERING)
            time.sleep(1.5 * DRAINED_AFTER_IDLE)
            daemon.process.terminate()
            daemon.wait_state(pb.STATE_DRAINING)
        finally:
            forks.resume()

    with run_daemon(tiny_llama, backend=NULL, backend_options={"step_seconds": 0.02}) as daemon:
        outputs = generate(daemon, [[1]], 150, stop_in_a_long_recovery, reconnect_timeout=1)
        assert (outputs, daemon.exit_code()) == ([list(range(2, 152))], 0)


def test_time_spent_frozen_is_not_held_against_the_daemon(tiny_llama):
    with run_daemon(tiny_llama, backend=NULL, backend_options={"step_seconds": 0.01}) as daemon:
        flags = ["--target", daemon.address, "--max-tokens=200", "--reconnect-timeout=1.5"]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with popen([*COMMAND, "generate", "a", *flags], env=environment(), **pipes) as it:
            wait_for(lambda: daemon.client.status().groups[0].steps > 3)
            daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
            assert "waiting for DP group 0" in it.stderr.readline()
            it.send_signal(signal.SIGSTOP)
            daemon.client.recover(pb.RECOVERY_COMMAND_RESUME)
            time.sleep(2)
            it.send_signal(signal.SIGCONT)
            assert it.wait(60) == 0
