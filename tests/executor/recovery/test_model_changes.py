"""The model's files change under a daemon: the same tokens, or an error."""

import os
import shutil
import signal

import pytest
from safetensors.numpy import load_file, save_file

from stepring import StepringError
from stepring.v1.executor_pb2 import STATE_RECOVERING
from tests.daemon import generate, run_daemon, run_nodes, wait_for
from tests.executor.model.support import edit_json
from tests.executor.recovery.support import kill
from tests.executor.support import NULL

GATED = "tests.executor.recovery.gated:GatedBackend"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def tune(folder):
    """In place, and only the last rows of two tensors."""
    tensors = load_file(folder / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        tensors[name][-32:] *= -1
    save_file(tensors, folder / "tuned")
    shutil.copyfile(folder / "tuned", folder / "model.safetensors")


def change_on(daemon, node=0):
    return daemon.client.status().nodes[node].model_change


def test_overwritten_weights_are_reported_and_never_loaded(folder, tiny_llama):
    with run_daemon(folder, tp=2, kv_blocks=16) as daemon:
        expected = generate(daemon, [[500, 2]], 8)
        tune(folder)
        wait_for(lambda: "the weights' hash is" in change_on(daemon))
        assert "node 0 cannot load the model again" in daemon.cli("status").stdout
        kill(daemon, 1)  # its replacement reads no file
        assert generate(daemon, [[500, 2]], 8) == expected

        shutil.copyfile(tiny_llama / "model.safetensors", folder / "model.safetensors")
        kill(daemon, 1, signal.SIGSEGV)  # which may have spoilt its weights
        assert not change_on(daemon)
        assert generate(daemon, [[500, 2]], 8) == expected

        pid = daemon.worker_pids[1]
        tune(folder)
        os.kill(pid, signal.SIGSEGV)
        assert daemon.exit_code() == 1
        assert "SIGSEGV; cannot replace rank 1: the model in" in daemon.errors[0]
        assert not daemon.logged("try 1 failed")


def test_files_that_change_during_a_load(folder, tiny_llama, tmp_path):
    gate = tmp_path / "gate"

    def during_the_load(*changes):
        wait_for(lambda: gate.read_text() == "loading")
        for change in changes:
            change(folder)
        gate.unlink()

    def restore(folder):
        shutil.copyfile(tiny_llama / "model.safetensors", folder / "model.safetensors")

    gate.touch()
    with run_daemon(folder, backend=GATED, wait=False) as daemon:
        during_the_load(tune, restore)
        daemon.wait_ready()
        assert daemon.client.status().workers[0].restarts == 1, "it may have read the others"

        gate.touch()
        os.kill(*daemon.worker_pids, signal.SIGKILL)
        during_the_load(tune)
        assert daemon.exit_code() == 1
        assert "the weights' hash is" in daemon.errors[0]


def test_a_stream_goes_on_in_a_copy_but_not_with_another_config(folder, tiny_llama):
    def restart(model):
        daemon.kill()
        daemon.start(model=model, kv_blocks=50, max_model_len=300)

    settings = {"backend": NULL, "backend_options": {"step_seconds": 0.01}}
    with run_daemon(tiny_llama, **settings) as daemon:
        assert generate(daemon, [[1]], 60, lambda: restart(folder)) == [list(range(2, 62))]
        edit_json(folder / "config.json", rope_theta=5e5)
        with pytest.raises(StepringError, match="rope_theta is 500000 on this start and unset"):
            generate(daemon, [[1]], 250, lambda: restart(folder))


def test_a_slave_whose_files_change_leaves_and_is_waited_for(folder, tiny_llama):
    with run_nodes(tiny_llama, backend=NULL, dp=2, slave={"model": folder}) as (master, slave):
        tune(folder)
        wait_for(lambda: "the weights' hash is" in change_on(master, node=1))
        os.kill(*slave.worker_pids, signal.SIGKILL)
        assert slave.exit_code() == 1
        slave.start()
        assert slave.exit_code() == 78
        assert "the weights' hash is" in slave.errors[-1]
        assert generate(master, [[1]], 3) == [[2, 3, 4]]
        assert master.client.status().groups[1].state == STATE_RECOVERING
