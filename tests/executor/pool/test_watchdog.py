"""A frozen worker is replaced long before the step's deadline, and a busy one is left alone."""

import os
import signal
import time

import pytest

from executor.config.settings import Settings
from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_daemon, wait_for
from tests.doubles import Fault
from tests.executor.recovery.support import next_incident
from tests.executor.support import FAULTY, step_of

TIMEOUT = 1.5
LONG = 1.5 * TIMEOUT


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return tmp_path_factory.mktemp("watchdog") / "release"


@pytest.fixture(scope="module")
def daemon(tiny_llama, release):
    options = {"release": str(release), "busy_seconds": LONG}
    settings = {"backend": FAULTY, "backend_options": options, "freeze_timeout": TIMEOUT}
    with run_daemon(tiny_llama, **settings) as daemon:
        yield daemon


def test_the_default_leaves_time_to_replace_it_within_15_seconds():
    assert Settings(model="m").freeze_timeout <= 10


def test_an_idle_worker_that_is_stopped_is_replaced(daemon):
    pids, recovered = daemon.worker_pids, next_incident(daemon)
    os.kill(pids[0], signal.SIGSTOP)
    assert "frozen for 1.5 s (stuck: a signal has stopped it)" in recovered().cause
    assert daemon.worker_pids != pids


def test_a_deadlock_fails_the_step_and_the_log_has_its_stack(daemon):
    recovered = next_incident(daemon)
    with daemon.client.open() as stream, pytest.raises(StepringError, match="was frozen for"):
        stream.run(step_of(Fault.DEADLOCK))
    recovered()
    assert "in _misbehave" in daemon.logged("a worker is frozen")[-1]["stack"]


def test_a_long_pass_a_long_compile_and_a_pause_of_the_machine_are_no_freeze(daemon, release):
    pids, incidents = daemon.worker_pids, len(daemon.client.status().incidents)
    with daemon.client.open() as stream:
        stream.send(step_of(Fault.SLEEP, 1))
        wait_for(lambda: daemon.logged("blocked in a kernel"))
        time.sleep(LONG)
        release.touch()
        assert stream.receive().result.token_ids == [Fault.SLEEP + 1]
        assert len(stream.run(step_of(Fault.COMPILE, 2)).token_ids) == 1

        for pid in (daemon.process.pid, *pids):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(LONG)
        for pid in (daemon.process.pid, *pids):
            os.kill(pid, signal.SIGCONT)
        stream.run(pb.Step(dummy=True))
    assert daemon.worker_pids == pids
    assert len(daemon.client.status().incidents) == incidents
