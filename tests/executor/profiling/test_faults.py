import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_daemon, wait_for
from tests.executor.profiling.support import run_two_steps
from tests.executor.support import NULL, step_of

STEP_TIMEOUT = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profile")


@pytest.fixture(scope="module")
def daemon(tiny_llama, folder):
    with run_daemon(
        tiny_llama,
        backend="tests.executor.profiling.doubles:SlowDiskBackend",
        backend_options={"hold": str(folder / "hold")},
        dp=2,
        step_timeout=STEP_TIMEOUT,
        profile_dir=folder / "traces",
    ) as daemon:
        yield daemon


def test_with_profiling_off_the_error_says_how_to_turn_it_on(tiny_llama):
    with run_daemon(tiny_llama, backend=NULL) as daemon:
        for action in ("start", "stop"):
            result = daemon.cli("profile", action)
            assert (result.returncode, "--profile-dir DIR" in result.stderr) == (1, True)


def test_a_folder_that_cannot_be_written_fails_the_start_alone(daemon, folder):
    shutil.rmtree(traces := folder / "traces", ignore_errors=True)
    traces.touch()
    with pytest.raises(StepringError, match=f"rank 0: cannot write to --profile-dir {traces}"):
        daemon.client.start_profile()
    traces.unlink()
    with pytest.raises(StepringError, match="no profile is being recorded"):
        daemon.client.stop_profile()
    run_two_steps(daemon)


def test_a_trace_that_does_not_fit_is_an_error_and_leaves_no_file(daemon, folder):
    worker = psutil.Process(daemon.worker_pids[0])
    daemon.client.start_profile("full")
    limits = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
    first, second = daemon.client.stop_profile().traces
    worker.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert "is the disk full?" in first.error
    assert list((folder / "traces").glob("full*")) == [Path(second.path)]


def test_a_long_write_is_not_taken_for_a_hang(daemon, folder):
    before = daemon.client.status()
    daemon.client.start_profile()
    (hold := folder / "hold").touch()
    with ThreadPoolExecutor() as threads, daemon.client.open() as stream:
        try:
            stopping = threads.submit(daemon.client.stop_profile)
            wait_for(lambda: len(daemon.logged("writing the trace")) == 2)
            stream.send(step_of(7))
            until = time.monotonic() + 1.5 * STEP_TIMEOUT
            while time.monotonic() < until:
                assert daemon.client.is_healthy()
                assert daemon.client.is_healthy("liveness")
                time.sleep(0.1)
            assert not stopping.done()
        finally:
            hold.unlink()
        assert stream.receive().result.token_ids == [8]
        assert all(Path(trace.path).is_file() for trace in stopping.result().traces)
    assert daemon.client.status().incidents == before.incidents


def test_a_group_stops_by_itself_after_its_steps(daemon):
    def written():
        return [each for each in daemon.logged("wrote a trace") if "/bounded_" in each["path"]]

    daemon.client.start_profile("bounded", max_steps=2)
    run_two_steps(daemon, dp_group=1)
    [record] = wait_for(written)
    response = daemon.client.stop_profile()
    assert response.reached_max_steps
    assert response.traces[1].path == record["path"]
    assert Path(record["path"]).name.startswith("bounded_rank1_")


def test_a_replaced_worker_loses_only_its_own_trace(daemon):
    daemon.client.start_profile()
    os.kill(daemon.worker_pids[1], signal.SIGKILL)
    daemon.wait_recovered()
    result = daemon.cli("profile", "stop")
    assert result.returncode == 1
    assert "stage0_rank0_" in result.stdout
    assert "rank 1: its worker was replaced during the profile" in result.stderr


def test_a_profile_outlasts_a_pause(daemon):
    daemon.client.start_profile()
    daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
    with pytest.raises(StepringError, match="the daemon is paused"):
        daemon.client.stop_profile()
    daemon.client.recover(pb.RECOVERY_COMMAND_RESUME)
    assert all(trace.path for trace in daemon.client.stop_profile().traces)
