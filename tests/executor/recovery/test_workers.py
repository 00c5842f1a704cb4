"""What the daemon does by itself when a worker dies, raises or hangs."""

import os
import shutil
import signal

import psutil
import pytest

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import freeze, is_gone, run_daemon, wait_for
from tests.doubles import Fault
from tests.executor.recovery.support import next_incident
from tests.executor.support import FAULTY, NULL, step_of


def replaced(before, daemon):
    """The ranks that have a new process."""
    ranks = [rank for rank, pid in enumerate(daemon.worker_pids) if pid != before[rank]]
    assert all(is_gone(before[rank]) for rank in ranks)
    return ranks


def assert_serves(stream):
    assert stream.run(step_of(8, 40)).token_ids == [9]
    stream.run(pb.Cleanup(sequence_ids=[40]))


def test_a_busy_worker_is_killed(trio):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        epoch, blocked = stream.epoch.number, len(trio.logged("blocked in a kernel"))
        stream.send(step_of(Fault.SLEEP))
        stream.send(step_of(1, 2))
        wait_for(lambda: len(trio.logged("blocked in a kernel")) > blocked)
        os.kill(pids[2], signal.SIGKILL)
        for _ in range(2):
            error = stream.receive(10).error
            assert (error.code, error.rank) == (pb.CODE_UNAVAILABLE, 2)
            assert error.message == f"rank 2 (pid {pids[2]}) was killed by SIGKILL"
        assert stream.epoch.number == epoch + 1
        assert recovered().recovery_seconds > 0
        assert replaced(pids, trio) == [2]
        assert "unknown" in stream.run(pb.Step(sequence_ids=[2])).refused[0].message
        assert_serves(stream)


def test_a_cleaner_of_tmp_does_not_stop_a_recovery(trio):
    recovered = next_incident(trio)
    [scratch] = trio.log_file.parent.glob("stepring-*")
    shutil.rmtree(scratch)
    os.kill(trio.worker_pids[1], signal.SIGKILL)
    recovered()
    with trio.client.open() as stream:
        assert_serves(stream)


def test_an_idle_worker_is_killed_and_watchers_hear_of_it(trio):
    pids, events = trio.worker_pids, trio.client.events(60)
    assert next(events).state == pb.STATE_READY
    with trio.client.open() as stream:
        os.kill(pids[0], signal.SIGTERM)
        fault, end = next(events), next(events)
        assert (fault.state, fault.recovering_groups) == (pb.STATE_RECOVERING, [0])
        assert fault.detail == f"rank 0 (pid {pids[0]}) was killed by SIGTERM"
        assert (end.state, end.time > fault.time) == (pb.STATE_READY, True)
        with pytest.raises(StepringError, match="is not the current one"):
            stream.run(step_of(1))
        assert_serves(stream)
    assert replaced(pids, trio) == [0]
    assert {worker.state for worker in trio.client.status().workers} == {pb.WORKER_STATE_READY}


@pytest.mark.parametrize(
    ("fault", "text", "ranks"),
    [
        (Fault.RAISE, "rank 2: ValueError: a kernel went wrong", []),
        (Fault.DEVICE_ERROR, "rank 2: RuntimeError: CUDA error", [2]),
    ],
)
def test_a_silent_rank_raises_and_no_peer_stays_in_the_collective(trio, fault, text, ranks):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        stream.send(step_of(fault, 2))
        stream.send(step_of(1, 3))
        failed, behind = stream.receive().error, stream.receive().error
        assert (failed.code, failed.rank, failed.message[: len(text)]) == (
            pb.CODE_INTERNAL,
            2,
            text,
        )
        assert behind.code in (pb.CODE_ABORTED, pb.CODE_UNAVAILABLE)
        assert recovered().cause == failed.message
        assert_serves(stream)
    assert replaced(pids, trio) == ranks


def test_an_error_that_comes_unasked(trio):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        stream.send(step_of(Fault.THREAD_CRASH))
        assert "rank 2 reported an error: ZeroDivisionError" in recovered().cause
    assert replaced(pids, trio) == [2]


def test_a_worker_that_reports_an_error_unasked_is_ended_whatever_the_master_does(tiny_llama):
    with run_daemon(tiny_llama, backend=FAULTY, on_fault="pause") as daemon:
        [pid] = daemon.worker_pids
        with daemon.client.open() as stream:
            stream.send(step_of(Fault.THREAD_CRASH))
            daemon.wait_state(pb.STATE_PAUSED)
        wait_for(lambda: is_gone(pid))
        wait_for(lambda: daemon.logged("ZeroDivisionError: division by zero"))
        assert daemon.cli("recover", "resume").returncode == 0
        [incident] = daemon.client.status().incidents
        assert incident.cause.startswith("rank 0 reported an error: ZeroDivisionError")
        with daemon.client.open() as stream:
            assert_serves(stream)


@pytest.mark.parametrize(("fault", "word"), [(Fault.SLEEP, "stuck"), (Fault.SPIN, "slow")])
def test_a_missed_deadline_is_diagnosed_and_the_pass_aborted(trio, fault, word):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        number = stream.send(step_of(fault))
        stream.send(step_of(Fault.ANNOUNCE, 2))
        codes = [stream.receive(30).error.code for _ in range(2)]
        assert codes == [pb.CODE_DEADLINE_EXCEEDED, pb.CODE_ABORTED]
        assert (trio.client.is_healthy(), trio.client.is_healthy("liveness")) == (False, True)

        first, _, last = recovered().ranks
        assert ("in all_reduce" in first.stack, "in _misbehave" in last.stack) == (True, True)
        assert last.activity.startswith(word)
        assert last.last_step.startswith(f"has not finished request {number} of DP group 0")
        assert trio.logged(last.last_step)[-1]["stack"] == last.stack
        assert "in _misbehave" in trio.cli("status").stdout
        assert_serves(stream)
    assert not trio.logged("running sequence")
    assert replaced(pids, trio) == []


def test_a_frozen_rank_is_killed_first_so_that_its_peers_keep_their_weights(trio):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        freeze(pids[1])
        with pytest.raises(StepringError, match="did not answer in 2 s"):
            stream.run(step_of(1))
        report = recovered().ranks[1]
        assert report.activity == "stuck: a signal has stopped it"
        assert "in serve" in report.stack
        assert_serves(stream)
    assert replaced(pids, trio) == [1]


def test_a_rank_that_is_still_stuck_after_the_grace_period_is_replaced(trio):
    pids, recovered = trio.worker_pids, next_incident(trio)
    with trio.client.open() as stream:
        stream.send(step_of(Fault.HANG))
        [sleeper] = wait_for(psutil.Process(pids[2]).children)
        assert stream.receive().error.code == pb.CODE_DEADLINE_EXCEEDED
        recovered()
        assert_serves(stream)
    assert 2 in replaced(pids, trio)
    wait_for(lambda: not psutil.pid_exists(sleeper.pid))  # not even a zombie


def test_recoveries_leak_nothing_and_outlast_the_fork_server(trio):
    daemon = psutil.Process(trio.process.pid)

    def held():
        survivor = psutil.Process(trio.worker_pids[0])
        return [daemon.num_fds(), len(daemon.children(True)), survivor.num_fds()]

    before = held()
    for round_ in range(4):
        recovered, pids = next_incident(trio), trio.worker_pids
        if round_ in (0, 1):
            [fork_server] = (child for child in daemon.children() if child.pid not in pids)
            fork_server.send_signal(signal.SIGKILL if round_ else signal.SIGSTOP)
        os.kill(pids[1 + round_ % 2], signal.SIGKILL)
        recovered()
        with trio.client.open() as stream:
            assert_serves(stream)
    assert not trio.logged("the process that starts workers did not answer")
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


def test_a_group_that_shares_nothing_with_the_fault_keeps_serving(tiny_llama, tmp_path):
    at_load = tmp_path / "at_load"
    options = {"at_load": str(at_load), "collective": True}
    with (
        run_daemon(tiny_llama, backend=FAULTY, backend_options=options, dp=2, tp=2) as daemon,
        daemon.client.open(dp_group=0) as healthy,
    ):
        pids, epoch = daemon.worker_pids, healthy.epoch.number
        healthy.run(step_of(1))
        at_load.write_text("hang")
        os.kill(pids[3], signal.SIGKILL)
        wait_for(lambda: daemon.logged("opening the device"))

        healthy.send(pb.Step(sequence_ids=[1]))
        response = healthy.receive()
        assert (response.result.token_ids, response.state) == ([3], pb.STATE_READY)
        states = [group.state for group in daemon.client.status().groups]
        assert states == [pb.STATE_READY, pb.STATE_RECOVERING]
        with pytest.raises(StepringError, match="is recovering"), daemon.client.open(dp_group=1):
            pass

        # A second fault, in the middle of the recovery.
        at_load.unlink()
        freeze(daemon.worker_pids[3])
        daemon.wait_recovered()
        assert replaced(pids, daemon) == [3]
        assert (healthy.run(pb.Step(sequence_ids=[1])).token_ids, healthy.epoch.number) == (
            [4],
            epoch,
        )


def test_a_crash_loop_backs_off_and_ends_in_exit_1(tiny_llama, tmp_path):
    options = {"at_load": str(tmp_path / "at_load")}
    with run_daemon(
        tiny_llama, backend=FAULTY, backend_options=options, max_recoveries=4
    ) as daemon:
        (tmp_path / "at_load").write_text("die")
        events = daemon.client.events(60)
        next(events)
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        times = [next(events).time for _ in range(5)]
        assert daemon.exit_code() == 1
        [error] = daemon.errors
    assert times[4] - times[3] >= 0.5
    assert "driver says no" in error
    assert "giving up after 4 recoveries in a row" in error


def test_a_crash_loop_ends_the_daemon_only_once_no_group_can_serve(tiny_llama, tmp_path):
    at_load = tmp_path / "at_load"
    options = {"backend_options": {"at_load": str(at_load)}, "dp": 2, "max_recoveries": 1}

    def start_a_crash_loop():
        at_load.write_text("die")
        os.kill(daemon.worker_pids[1], signal.SIGKILL)
        wait_for(lambda: daemon.client.status().groups[1].crash_loop)

    with run_daemon(tiny_llama, backend=FAULTY, **options) as daemon:
        with daemon.client.open(dp_group=0) as stream:
            start_a_crash_loop()
            assert_serves(stream)
            assert not daemon.client.is_healthy()
            assert daemon.cli("health", "--any-group").stdout == "serving\n"
            assert "DP group 1 is in a crash loop" in daemon.cli("status").stdout
            at_load.unlink()
            daemon.wait_recovered()
            assert not daemon.client.status().groups[1].crash_loop
            assert_serves(stream)

        start_a_crash_loop()
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        assert daemon.exit_code() == 1
        assert "recoveries in a row" in daemon.errors[-1]


def test_recovery_can_be_left_to_systemd(tiny_llama):
    with run_daemon(tiny_llama, backend=NULL, on_fault="exit") as daemon:
        [pid] = daemon.worker_pids
        os.kill(pid, signal.SIGKILL)
        assert daemon.exit_code() == 1
        assert daemon.errors == [f"failed: rank 0 (pid {pid}) was killed by SIGKILL"]
