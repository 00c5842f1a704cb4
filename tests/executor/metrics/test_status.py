import json
import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from executor.cli.status import HOME_AND_CLEAR, as_dict, with_rates
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Failure, Partition, Round, Spec
from tests.daemon import COMMAND, environment
from tests.executor.support import step_of


@contextmanager
def watching(address, *flags, stdout=subprocess.PIPE, **env):
    # A shell makes its background jobs ignore SIGINT, and the tests may be one.
    command = ["env", "--default-signal=INT", *COMMAND, "status", "--target", address]
    command += ["--watch", "0.05", *flags]
    with subprocess.Popen(command, stdout=stdout, text=True, env=environment(**env)) as watcher:
        try:
            yield watcher
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(30) == 130
        finally:
            watcher.kill()


def test_watch_shows_rates_as_steps_run(daemon):
    with watching(daemon.address) as watcher, daemon.client.open() as stream:
        for line in watcher.stdout:
            if line.startswith("DP GROUP"):
                cells = (re.split(r"  +", each.strip()) for each in (line, next(watcher.stdout)))
                row = dict(zip(*cells, strict=True))
                if row["STEPS/S"] == "-":
                    stream.run(step_of(7))
                elif float(row["STEPS/S"]):
                    break
    assert float(row["SAMPLED/S"]) == pytest.approx(float(row["STEPS/S"]), abs=0.6)


def test_on_a_terminal_each_table_replaces_the_last_and_fits(daemon):
    ours, theirs = pty.openpty()
    with watching(daemon.address, stdout=theirs, COLUMNS="40", LINES="8"):
        text = ""
        while text.count(HOME_AND_CLEAR) < 2:
            text += os.read(ours, 4096).decode()
    os.close(ours)
    os.close(theirs)
    lines = text.split(HOME_AND_CLEAR)[1].splitlines()
    assert lines[0].split()[:2] == ["state", "ready:"]
    assert (len(lines), max(map(len, lines))) == (7, 40)
    assert lines[-1].endswith("more lines")


def test_watch_waits_for_a_daemon_that_is_not_there(tmp_path_factory):
    with watching(f"unix:{tmp_path_factory.mktemp('w')}/none", "--json") as watcher:
        states = [json.loads(next(watcher.stdout))["state"] for _ in range(2)]
    assert states == ["unreachable"] * 2


def test_a_rate_is_the_rise_per_second_of_one_daemon():
    def status(pid, uptime, steps, busy):
        groups, workers = [pb.GroupStatus(steps=steps)], [pb.WorkerStatus(busy_seconds=busy)]
        return as_dict(pb.Status(pid=pid, uptime_seconds=uptime, groups=groups, workers=workers))

    def rates(now, before):
        shown = with_rates(now, before)
        return shown["groups"][0]["steps/s"], shown["workers"][0]["busy"]

    before = status(1, 10, 100, 3)
    assert rates(status(1, 12, 105, 4.5), before) == ("2.5", "75%")
    assert rates(before, None) == ("-", "-")
    # Restarted, and in a container with the same pid.
    assert rates(status(2, 12, 0, 0), before) == rates(status(1, 1, 0, 0), before) == ("-", "-")


def test_json_has_maps_bytes_and_plain_words_for_any_enum():
    spec = Spec(groups={"tp": Partition(groups=[Partition.Group(ranks=[0, 1])])})
    assert as_dict(spec)["groups"] == {"tp": {"groups": [{"ranks": [0, 1]}]}}
    assert as_dict(Round.Request(body=b"\xff\x00"))["body"] == "ff00"
    assert as_dict(Failure(kind=Failure.KIND_OUT_OF_MEMORY))["kind"] == "out_of_memory"
    assert as_dict(pb.Info(role=pb.ROLE_DECODE))["role"] == "decode"
