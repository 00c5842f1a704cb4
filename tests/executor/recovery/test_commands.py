"""MindIE's five recovery commands, and the deep health check."""

import os
import signal

import grpc
import psutil
import pytest

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.chaos.mailbox import Mailbox
from tests.daemon import freeze, generate, run_daemon, run_nodes, wait_for
from tests.doubles import Fault
from tests.executor.recovery.support import next_incident, recover
from tests.executor.support import FAULTY, NULL, step_of
from tests.reference import Reference


def test_all_five_across_two_nodes_while_requests_run(tiny_llama):
    def operate():
        for command, state in (
            ("CMD_PAUSE_ENGINE_ROCE", "paused"),
            ("CMD_PAUSE_ENGINE", "paused"),
            ("CMD_CLEAR_TRANSER", "paused"),
            ("CMD_REINIT_NPU", "paused"),
        ):
            assert recover(master, command) == (0, state, [True, True])
        assert slave.client.status().state == pb.STATE_PAUSED
        assert master.cli("health").stdout.startswith("not ready: paused")
        assert master.client.is_healthy("liveness")
        rows = master.cli("recover", "CMD_START_ENGINE").stdout.splitlines()
        assert [row.split() for row in rows[-2:]] == [
            [rank, rank, "0", "yes", "resumed"] for rank in "01"
        ]

    with run_nodes(tiny_llama, tp=2, kv_blocks=64) as (master, slave):
        pids, epoch = master.worker_pids, master.client.status().epoch
        [output] = generate(master, [[5, 6, 7]], 100, meanwhile=operate)
        assert master.worker_pids == pids
        assert master.client.status().epoch == epoch + 2
        assert "call the master" in slave.cli("recover", "pause").stderr
    assert len(output) == 100
    Reference(tiny_llama).assert_greedy([5, 6, 7], output)


def test_a_command_that_is_wrong_for_the_state_is_refused_with_its_name(trio):
    for command in ("reinit", "resume"):
        done = trio.cli("recover", command)
        assert done.returncode == 1
        assert f"cannot {command}: the daemon is ready" in done.stderr
    with pytest.raises(StepringError) as error:
        trio.client.recover(pb.RECOVERY_COMMAND_UNSPECIFIED)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT

    with trio.client.open() as stream:
        trio.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        for call in (lambda: stream.run(step_of(1)), trio.client.probe):
            with pytest.raises(StepringError, match="the daemon is paused"):
                call()
    assert "the daemon is paused" in trio.cli("generate", "a").stderr
    assert recover(trio, "resume") == (0, "ready", [True] * 3)


@pytest.mark.parametrize("fault", [Fault.SPIN, Fault.HANG])
def test_a_pause_overtakes_a_stuck_step(trio, fault):
    pids, blocked = trio.worker_pids, len(trio.logged("blocked in a kernel"))
    with trio.client.open() as stream:
        stream.send(step_of(fault))
        wait_for(lambda: len(trio.logged("blocked in a kernel")) > blocked)
        if fault == Fault.HANG:  # until then it is still in Python, and can be aborted
            wait_for(psutil.Process(pids[2]).children)
        assert all(result.ok for result in trio.client.recover(pb.RECOVERY_COMMAND_PAUSE).results)
        stream.receive()
        assert recover(trio, "reinit") == (0, "paused", [True] * 3)
        assert recover(trio, "resume") == (0, "ready", [True] * 3)
        assert stream.run(step_of(1)).token_ids == [2]
    assert (trio.worker_pids == pids) == (fault == Fault.SPIN)


def test_a_resume_does_not_wait_behind_the_hung_rebuild_that_a_pause_cut_off(tiny_llama, tmp_path):
    mailbox, env = Mailbox(tmp_path), {"CHAOS_MAILBOX": str(tmp_path)}
    settings = {"backend": "tests.chaos.backend:ChaosBackend", "kv_blocks": 8, "fault_grace": 2}
    with run_daemon(tiny_llama, env=env, **settings) as daemon:
        hang = mailbox.post("hang", "join")
        mailbox.post("raise", "forward")
        with pytest.raises(StepringError, match="a kernel went wrong"):
            daemon.client.probe()
        wait_for(lambda: not hang.is_symlink())
        daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        assert daemon.client.recover(pb.RECOVERY_COMMAND_RESUME, 60).state == pb.STATE_READY
        daemon.client.probe()


def test_nothing_is_recovered_while_paused_and_each_device_has_its_own_result(tiny_llama, tmp_path):
    at_load = tmp_path / "at_load"
    settings = {"backend_options": {"at_load": str(at_load)}, "on_fault": "pause", "dp": 2}
    with run_daemon(tiny_llama, backend=FAULTY, **settings) as daemon:
        pids = daemon.worker_pids
        os.kill(pids[1], signal.SIGKILL)
        daemon.wait_state(pb.STATE_PAUSED)
        assert recover(daemon, "pause") == (1, "paused", [True, False])
        assert "killed by SIGKILL" in daemon.cli("recover", "clear-transfers").stdout
        assert daemon.worker_pids == pids

        at_load.write_text("die")
        assert recover(daemon, "resume") == (1, "paused", [True, False])
        at_load.unlink()
        assert recover(daemon, "resume") == (0, "ready", [True, True])
        assert generate(daemon, [[1], [5]], 2) == [[2, 3], [6, 7]]
        assert daemon.client.status().incidents[0].recovery_seconds > 0


def test_a_missed_deadline_is_diagnosed_before_the_daemon_pauses(tiny_llama, tmp_path):
    # More stacks than a report has room for, and the step's thread is the last in a dump.
    options = {"release": str(tmp_path / "never"), "idle_threads": 60}
    settings = {"backend_options": options, "step_timeout": 2}
    with (
        run_daemon(tiny_llama, backend=FAULTY, on_fault="pause", **settings) as daemon,
        daemon.client.open() as stream,
    ):
        stream.send(step_of(Fault.SLEEP))
        daemon.wait_state(pb.STATE_PAUSED)
        assert "in _misbehave" in daemon.client.status().incidents[0].ranks[0].stack


def test_deep_health_leaves_a_schedulers_blocks_alone(tiny_llama):
    with run_daemon(tiny_llama, kv_blocks=2) as daemon, daemon.client.open() as stream:
        prompt = list(range(20))
        sequence = pb.NewSequence(id=1, token_ids=prompt, block_ids=[0, 1])
        step = pb.Step(new_sequences=[sequence], sequence_ids=[1], token_counts=[20])
        output = list(stream.run(step).token_ids)
        assert daemon.cli("health", "--deep").stdout == "ready\n"
        output += stream.run(pb.Step(sequence_ids=[1], iterations=8)).token_ids
    Reference(tiny_llama).assert_greedy(prompt, output)


def test_only_deep_health_finds_an_idle_worker_that_is_frozen(tiny_llama):
    with run_daemon(tiny_llama, backend=NULL, step_timeout=2) as daemon:
        recovered = next_incident(daemon)
        freeze(daemon.worker_pids[0])
        assert daemon.cli("health").returncode == 0
        deep = daemon.cli("health", "--deep")
        assert (deep.returncode, "rank 0 did not answer" in deep.stderr) == (1, True)
        assert recovered().ranks[0].last_step == "has not finished a health probe"
        assert daemon.cli("health", "--deep").returncode == 0
