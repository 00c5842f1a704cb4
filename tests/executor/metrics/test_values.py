import os
import signal
import time

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill, wait_for
from tests.doubles import Fault
from tests.executor.metrics.support import STEP_SECONDS, scrape
from tests.executor.support import step_of


def test_steps_tokens_and_times_are_counted_for_the_ranks_that_ran_them(daemon):
    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    before, pause = scrape(daemon), 0.05
    with daemon.client.open(dp_group=1) as stream:
        results = [stream.run(prefill(pb.NewSequence(id=1, token_ids=[5, 6, 7], block_ids=[1])))]
        time.sleep(pause)
        results.append(stream.run(pb.Step(sequence_ids=[1], iterations=4)))
        stream.run(pb.Cleanup(sequence_ids=[1]))
        after = scrape(daemon)

    names = ("steps_total", "computed_tokens_total", "sampled_tokens_total", "scheduler_connected")
    assert [rise(name, dp_group=1) for name in names] == [2, 7, 5, 1]
    assert [rise(name, dp_group=0) for name in names] == [0, 0, 0, 0]
    assert [rise("step_duration_seconds_count", rank=rank) for rank in range(4)] == [0, 0, 2, 2]
    assert rise("step_duration_seconds_sum", rank=2) == pytest.approx(
        sum(result.run_ns for result in results) / 1e9
    )
    assert rise("step_duration_seconds_sum", rank=3, node=1, dp_group=1) >= 5 * STEP_SECONDS
    assert rise("step_duration_seconds_bucket", rank=3, le=0.005) == 0
    assert rise("step_duration_seconds_bucket", rank=3, le=300.0) == 2
    assert rise("step_wait_seconds_sum", rank=3) >= pause


def test_the_state_and_the_kv_capacity(nodes):
    master, slave = map(scrape, nodes)
    assert (master("state", state="ready"), master("state", state="paused")) == (1, 0)
    assert master("model_info", model='a "quoted"\\name', role="standard") == 1
    assert [master("kv_capacity_blocks", tier=tier) for tier in ("device", "host")] == [64, 8]
    assert master("kv_capacity_tokens", tier="device") == 64 * 16
    ours = {each.name for each in slave.samples if not each.name.startswith("process_")}
    assert ours == {"stepring_state", "stepring_build_info"}


def test_a_scrape_answers_while_a_rank_is_stuck_and_shows_which(daemon, release):
    def depths():
        now = scrape(daemon)
        return [now("ring_depth", lane="step", rank=rank) for rank in range(4)]

    with daemon.client.open() as stream:
        try:
            for step in (step_of(Fault.SLEEP), step_of(7, id_=2), step_of(7, id_=3)):
                stream.send(step)
            wait_for(lambda: depths() == [0, 3, 0, 0])
            assert scrape(daemon)("requests_in_flight", dp_group=0) == 3
        finally:
            release.touch()
        wait_for(lambda: depths() == [0] * 4)


def test_a_death_counts_as_a_fault_a_restart_and_a_recovery(daemon):
    with daemon.client.open(dp_group=1) as stream:
        stream.run(step_of(7))
    before = scrape(daemon)
    os.kill(daemon.worker_pids[3], signal.SIGKILL)
    incident, after = daemon.wait_recovered(), scrape(daemon)
    assert [after("faults_total", dp_group=group) for group in (0, 1)] == [0, 1]
    assert [after("worker_restarts_total", rank=rank) for rank in range(4)] == [0, 0, 0, 1]
    assert after("recovery_duration_seconds_sum", dp_group=1) == incident.recovery_seconds
    assert after("worker_ready", rank=3) == after("group_ready", dp_group=1) == 1
    name = "step_duration_seconds_count"
    assert after(name, rank=3) == before(name, rank=3) > 0
