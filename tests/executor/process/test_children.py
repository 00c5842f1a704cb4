"""Child processes end with their daemon, and their output never holds it up."""

import subprocess

import psutil
import pytest

from stepring import StepringError
from tests.daemon import freeze, is_gone, wait_for
from tests.doubles import Fault
from tests.executor.support import step_of


def test_workers_die_with_a_killed_daemon_even_when_frozen(faulty):
    with faulty(tp=2) as daemon:
        pids = [child.pid for child in psutil.Process(daemon.process.pid).children()]
        assert len(pids) == 3  # with the fork server
        freeze(daemon.worker_pids[0])
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, pids)), timeout=5)
        with faulty(listen=daemon.address) as successor:
            assert successor.client.is_healthy()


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
