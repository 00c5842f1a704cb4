"""Faults, recovery commands and new weights on real vLLM at tp 2 with overlap, amid requests."""

import os
import shutil
import signal

import pytest

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import generate, run_daemon
from tests.executor.recovery.support import kill, recover
from tests.integration.vllm_support import prompt
from tests.reference import Reference
from tests.workers.kept.support import changed, retrain

PROMPTS, TOKENS = [prompt(45), prompt(7, seed=1)], 300


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def daemon(tiny_llama, root):
    settings = {"tp": 2, "kv_blocks": 8, "freeze_timeout": 4, "fault_grace": 5, "overlap": True}
    settings["weights_dir"] = root
    with run_daemon(tiny_llama, backend="vllm", device="cpu", **settings) as daemon:
        yield daemon


@pytest.fixture
def ride_through(daemon, tiny_llama):
    def run(fault):
        before = daemon.client.status()
        outputs = generate(daemon, PROMPTS, TOKENS, meanwhile=fault)
        after = daemon.client.status()
        assert after.epoch == before.epoch + 2  # the lease, and the fault
        computed = after.groups[0].computed_tokens - before.groups[0].computed_tokens
        assert computed == sum(len(asked) + TOKENS - 1 for asked in PROMPTS), "and none twice"
        for asked, output in zip(PROMPTS, outputs, strict=True):
            assert len(output) == TOKENS
            Reference(tiny_llama).assert_greedy(asked, output)

    return run


def test_kill(daemon, ride_through):
    ride_through(lambda: os.kill(daemon.worker_pids[1], signal.SIGKILL))
    assert "killed by SIGKILL" in daemon.client.status().incidents[-1].cause


def test_freeze(daemon, ride_through):
    ride_through(lambda: os.kill(daemon.worker_pids[0], signal.SIGSTOP))
    cause = daemon.client.status().incidents[-1].cause
    assert "frozen for 4 s (stuck: a signal has stopped it)" in cause


@pytest.mark.parametrize("pause", [pb.RECOVERY_COMMAND_PAUSE, pb.RECOVERY_COMMAND_PAUSE_NETWORK])
def test_the_five_commands(daemon, ride_through, pause):
    def operate():
        assert [result.ok for result in daemon.client.recover(pause).results] == [True, True]
        for command in ("clear-transfers", "reinit"):
            assert recover(daemon, command) == (0, "paused", [True, True])
        assert recover(daemon, "resume") == (0, "ready", [True, True])

    ride_through(operate)


def test_workers_that_were_paused_while_idle_keep_their_weights(daemon, tiny_llama):
    pids = daemon.worker_pids
    assert recover(daemon, "pause") == (0, "paused", [True, True])
    assert recover(daemon, "resume") == (0, "ready", [True, True])
    daemon.client.probe()
    Reference(tiny_llama).assert_greedy(PROMPTS[0], *generate(daemon, PROMPTS[:1], 8))
    assert daemon.worker_pids == pids


def test_new_weights_serve_and_replacements_have_them(daemon, tiny_llama, root):
    def spoilt(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = float("nan")

    with pytest.raises(StepringError, match=r"were not replaced: .*up_proj.weight .* holds NaN"):
        daemon.client.update_weights(changed(tiny_llama, root / "nan", spoilt))
    new = changed(tiny_llama, root / "new", retrain)
    [old] = generate(daemon, PROMPTS[:1], 40, lambda: daemon.client.update_weights(new))
    Reference(tiny_llama).assert_greedy(PROMPTS[0], old)

    [output] = generate(daemon, PROMPTS[:1], 8)
    Reference(new).assert_greedy(PROMPTS[0], output)
    assert output != old[:8]
    kill(daemon, 0)
    assert generate(daemon, PROMPTS[:1], 8) == [output]
    daemon.client.update_weights(shutil.copytree(tiny_llama, root / "old"))
