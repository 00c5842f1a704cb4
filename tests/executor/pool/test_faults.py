import asyncio
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import COMMAND, EXEC, freeze, generate, is_gone, run_daemon, wait_for
from tests.doubles import Fault
from tests.executor.support import step_of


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


def test_no_torch_in_the_daemon_no_grpc_in_a_worker_and_nothing_in_dev_shm(tiny_llama):
    with run_daemon(tiny_llama, command=EXEC, kv_blocks=64, swap_gib=0.001) as daemon:
        assert generate(daemon, [[1]], 2)
        daemon.client.tokenizer()
        process = psutil.Process(daemon.process.pid)
        own, forker, worker = (
            Path(f"/proc/{each.pid}/maps").read_text() for each in (process, *process.children())
        )
    assert ("cygrpc" in forker, "libtorch" in forker) == (False, True)
    assert ("cygrpc" in own, "libtorch" in own) == (True, False)
    assert ("cygrpc" in worker, "libtorch" in worker) == (False, True)
    assert "/memfd:stepring" in own
    assert "/dev/shm" not in own + worker


def test_workers_die_with_a_killed_daemon_even_when_frozen(faulty):
    with faulty(tp=2) as daemon:
        pids = [child.pid for child in psutil.Process(daemon.process.pid).children()]
        assert len(pids) == 3  # with the fork server
        freeze(daemon.worker_pids[0])
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, pids)), timeout=5)
        with faulty(listen=daemon.address) as successor:
            assert successor.client.is_healthy()


def test_waiting_for_its_turn_does_not_count_against_a_step(null):
    with (
        null(step_timeout=3, backend_options={"step_seconds": 0.35}) as daemon,
        daemon.client.open() as stream,
    ):
        for id_ in range(12):
            stream.send(step_of(id_, id_))
        assert [stream.receive().result.token_ids[0] for _ in range(12)] == list(range(1, 13))


def test_a_refusal_that_its_scheduler_never_reads_leaves_no_error_in_the_log(faulty, release):
    with faulty() as daemon:
        with daemon.client.open() as stream:
            stream.send(step_of(Fault.SLEEP))
            stream.epoch.number += 1
            stream.send(step_of(1, 2))
            wait_for(lambda: daemon.logged("blocked in a kernel"))
        wait_for(lambda: daemon.logged("the lease ended"))
        release.touch()
        daemon.process.terminate()
        assert (daemon.exit_code(), daemon.errors) == (0, [])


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
    nohup = ["env", "--ignore-signal=HUP"] if hangup == "ignore" else []
    with null(command=[*nohup, *COMMAND]) as daemon:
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
