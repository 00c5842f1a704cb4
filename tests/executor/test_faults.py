import asyncio
import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import is_gone, wait_for
from tests.doubles import Fault
from tests.executor.conftest import step_of


def test_capacity_is_the_minimum_over_ranks_which_get_mindies_flags(null):
    with null(tp=2, device_ids="4,6", backend_options={"blocks_by_rank": [50, 20]}) as daemon:
        assert daemon.client.info().kv.device_blocks == 20
        words = psutil.Process(daemon.worker_pids[1]).cmdline()
        expected = {
            "--local_rank": "1",
            "--local_world_size": "2",
            "--npu_num_per_dp": "2",
            "--npu_device_id": "6",
            "--parent_pid": str(daemon.process.pid),
            "--shm_name_prefix": f"stepring-{daemon.process.pid}",
        }
        assert {flag: words[words.index(flag) + 1] for flag in expected} == expected


def test_no_torch_in_the_daemon_no_grpc_in_a_worker_and_nothing_in_dev_shm(daemon):
    daemon.client.tokenizer()
    own, worker = (
        Path(f"/proc/{pid}/maps").read_text() for pid in (daemon.process.pid, *daemon.worker_pids)
    )
    assert ("cygrpc" in own, "libtorch" in own) == (True, False)
    assert ("cygrpc" in worker, "libtorch" in worker) == (False, True)
    assert "/memfd:stepring" in own
    assert "/dev/shm" not in own + worker


def test_a_busy_worker_is_killed(faulty):
    with faulty(tp=2) as daemon, daemon.client.open() as stream:
        pids = daemon.worker_pids
        stream.send(step_of(Fault.SLEEP))
        stream.send(step_of(1, 2))
        wait_for(lambda: daemon.logged("blocked in a kernel"))
        os.kill(pids[1], signal.SIGKILL)
        for _ in range(2):
            error = stream.receive(10).error
            assert (error.code, error.rank) == (pb.CODE_UNAVAILABLE, 1)
            assert error.message == f"rank 1 (pid {pids[1]}) was killed by SIGKILL"
        with pytest.raises(StepringError, match="failed: rank 1"):
            stream.receive(10)
        assert daemon.exit_code() == 1
        assert all(map(is_gone, pids))


def test_an_idle_worker_is_killed(null):
    with null() as daemon:
        [pid] = daemon.worker_pids
        os.kill(pid, signal.SIGTERM)
        assert daemon.exit_code() == 1
        assert daemon.errors == [f"failed: rank 0 (pid {pid}) was killed by SIGTERM"]


def test_workers_die_with_a_killed_daemon_even_when_frozen(faulty):
    with faulty(tp=2) as daemon:
        pids = daemon.worker_pids
        os.kill(pids[0], signal.SIGSTOP)
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, pids)), timeout=5)
        with faulty(listen=daemon.address) as successor:
            assert successor.client.is_healthy()


def test_a_step_that_raises_ends_its_epoch_and_the_daemon_goes_on(faulty):
    with faulty(tp=2) as daemon, daemon.client.open() as stream:
        epoch = stream.epoch.number
        stream.run(step_of(1, 1))
        stream.send(step_of(Fault.RAISE, 2))
        stream.send(pb.Step(sequence_ids=[1]))
        failed, behind = stream.receive(), stream.receive()
        assert (failed.error.code, failed.error.rank) == (pb.CODE_INTERNAL, 1)
        assert failed.error.message == "rank 1: ValueError: a kernel went wrong"
        assert failed.epoch.number == epoch + 1
        assert behind.error.code == pb.CODE_ABORTED

        daemon.wait_ready()
        assert stream.run(step_of(8, 1)).token_ids == [9]


def test_no_peer_stays_in_a_collective_when_a_silent_rank_raises(faulty):
    with (
        faulty({"collective": True}, tp=2, fault_grace=1) as daemon,
        daemon.client.open() as stream,
    ):
        pids = daemon.worker_pids
        stream.run(step_of(1, 1))
        with pytest.raises(StepringError, match="rank 1: ValueError"):
            stream.run(step_of(Fault.RAISE, 2))
        assert daemon.exit_code() == 1
        assert all(map(is_gone, pids))


@pytest.mark.parametrize(
    ("fault", "text"),
    [(Fault.DEVICE_ERROR, "illegal memory access"), (Fault.THREAD_CRASH, "ZeroDivisionError")],
)
def test_a_device_fault_or_an_unasked_error_ends_the_daemon(faulty, fault, text):
    with faulty() as daemon, daemon.client.open() as stream:
        stream.send(step_of(fault))
        assert daemon.exit_code() == 1
        assert text in daemon.errors[0]


@pytest.mark.parametrize(
    ("fault", "state"), [(Fault.SLEEP, pb.WORKER_STATE_STUCK), (Fault.SPIN, pb.WORKER_STATE_SLOW)]
)
def test_a_missed_deadline_is_diagnosed_and_its_late_reply_dropped(faulty, release, fault, state):
    with faulty(step_timeout=1) as daemon, daemon.client.open() as stream:
        stream.send(step_of(fault))
        stream.send(step_of(Fault.ANNOUNCE, 2))
        codes = [stream.receive(30).error.code for _ in range(2)]
        assert codes == [pb.CODE_DEADLINE_EXCEEDED, pb.CODE_ABORTED]
        assert (daemon.client.is_healthy(), daemon.client.is_healthy("liveness")) == (False, True)
        with pytest.raises(StepringError, match="the daemon is recovering"):
            stream.run(step_of(1))
        assert wait_for(lambda: daemon.logged("in _misbehave"))[0]["rank"] == 0
        assert daemon.client.status().workers[0].state == state

        release.touch()
        daemon.wait_ready()
        assert stream.run(step_of(1)).token_ids == [2]
        assert not daemon.logged("running sequence")


def test_waiting_for_its_turn_does_not_count_against_a_step(null):
    with (
        null(step_timeout=1, backend_options={"step_seconds": 0.15}) as daemon,
        daemon.client.open() as stream,
    ):
        for id_ in range(12):
            stream.send(step_of(id_, id_))
        assert [stream.receive().result.token_ids[0] for _ in range(12)] == list(range(1, 13))


def test_a_stopped_worker_shows_its_stack_and_ends_the_daemon(null):
    with null(step_timeout=0.5, fault_grace=1) as daemon, daemon.client.open() as stream:
        [pid] = daemon.worker_pids
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(StepringError, match="rank 0 did not answer") as error:
            stream.run(step_of(1))
        assert error.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
        assert daemon.exit_code() == 1
        assert daemon.logged("stuck: a signal has stopped it")
        assert daemon.logged("in serve")
        assert is_gone(pid)


def test_a_departed_schedulers_queued_steps_are_skipped_by_all_ranks_alike(faulty, release):
    with faulty({"collective": True}, tp=2) as daemon:
        with daemon.client.open() as stream:
            stream.send(step_of(Fault.SLEEP))
            stream.send(step_of(Fault.ANNOUNCE, 2))
            wait_for(lambda: daemon.logged("blocked in a kernel"))
        wait_for(lambda: daemon.logged("queued steps will be skipped"))
        release.touch()
        with daemon.client.open() as stream:
            assert stream.run(step_of(Fault.ANNOUNCE, 3)).token_counts == [1]
        events = [each["event"] for each in wait_for(lambda: daemon.logged("running sequence"))]
        assert events == ["running sequence 3"]


def test_the_scheduler_fails_the_running_requests_and_serves_later_ones(faulty):
    async def run(address):
        async with AsyncClient(address) as client, Scheduler(client) as scheduler:
            with pytest.raises(StepringError, match="a kernel went wrong"):
                await anext(scheduler.generate([Fault.RAISE]))
            outputs = scheduler.generate([1], Sampling(max_tokens=3))
            return [token async for output in outputs for token in output.token_ids]

    with faulty() as daemon:
        assert asyncio.run(run(daemon.address)) == [2, 3, 4]


def test_output_arrives_as_whole_lines_and_loss_is_counted(faulty):
    with faulty(tp=2) as daemon, daemon.client.open() as stream:
        stream.run(step_of(Fault.GARBAGE, 1))
        wait_for(lambda: daemon.logged("yyy [cut]"))
        lines = {
            (each["rank"], each["stream"], each["event"]) for each in daemon.log if "rank" in each
        }
        assert {(1, "stdout", "half a line"), (1, "stderr", r"not text: \xff\xfe")} < lines

        assert stream.run(step_of(Fault.FLOOD, 2)).token_counts == [1]

        def kept_and_lost():
            return len(daemon.logged("xxx")), daemon.client.status().workers[1].log_lines_lost

        wait_for(lambda: sum(kept_and_lost()) == 100_001)
        assert min(kept_and_lost()) > 1000
        assert all(each["event"].endswith(" end") for each in daemon.logged("xxx"))


def test_steps_go_on_when_nobody_reads_the_log(faulty):
    with faulty(stderr=subprocess.PIPE) as daemon, daemon.process.stderr:
        with daemon.client.open() as stream:
            for id_ in range(3):
                assert stream.run(step_of(Fault.FLOOD, id_), 60).token_counts == [1]
        daemon.process.terminate()
        assert daemon.exit_code() == 0


def test_a_worker_that_dies_while_loading_leaves_its_last_lines(faulty):
    with faulty({"at_load": "die"}, wait=False) as daemon:
        assert daemon.exit_code() == 1
        [error] = daemon.errors
    for text in ("exited with code 3 while starting", "opening the device", "driver says no"):
        assert text in error


def test_sigterm_while_loading_kills_a_worker_that_ignores_it(faulty):
    with faulty({"at_load": "hang", "ignore_sigterm": True}, wait=False) as daemon:
        wait_for(lambda: daemon.logged("opening the device"), timeout=60)
        health = daemon.cli("health")
        assert (health.returncode, health.stdout[:34]) == (1, "not ready: starting: loading the w")
        with pytest.raises(StepringError, match="the daemon is starting"):
            daemon.client.info()
        [pid] = daemon.worker_pids
        daemon.process.terminate()
        assert daemon.exit_code() == 0
        assert is_gone(pid)


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(null):
    async def run(daemon):
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            tokens = []
            async for output in scheduler.generate([0], Sampling(max_tokens=100)):
                if not tokens:
                    daemon.process.terminate()
                tokens += output.token_ids
            with pytest.raises(StepringError, match="draining"):
                await anext(scheduler.generate([0]))
            assert not await client.is_healthy()
            # It does not wait for the drain timeout once the stream is idle.
            return tokens, await asyncio.to_thread(daemon.exit_code)

    with null(backend_options={"step_seconds": 0.01}, drain_timeout=600) as daemon:
        assert asyncio.run(run(daemon)) == (list(range(1, 101)), 0)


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
