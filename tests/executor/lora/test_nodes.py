"""An adapter is on both nodes or on neither."""

import os
import shutil
import signal

from stepring.v1 import lora_pb2 as lora
from tests.daemon import prefill, run_nodes
from tests.executor.lora.support import SMALL, assert_mixed_batch, load, new_sequence

# Each node runs in a folder of its own, so that this one path can hold different files.
PATH = "/proc/self/cwd/adapter"


def assert_on_neither(master):
    assert not master.client.info().adapters
    for group in (0, 1):
        with master.client.open(dp_group=group) as stream:
            assert stream.run(prefill(new_sequence(0, "a"))).refused[0].field == "adapter"


def test_two_nodes_with_a_dp_group_each(model, made, tmp_path):
    homes = tmp_path / "master", tmp_path / "slave"
    shutil.copytree(made["wide"].folder, homes[0] / "adapter")
    homes[1].mkdir()
    with run_nodes(model, dp=2, cwd=homes[0], slave={"cwd": homes[1]}, **SMALL) as nodes:
        master, slave = nodes
        result = master.client.load_lora("a", PATH)
        assert result.outcome == lora.LORA_OUTCOME_BAD_PATH
        assert result.message.startswith(f"on node 1: {PATH} is no folder")

        shutil.copytree(made["late"].folder, homes[1] / "adapter")
        result = master.client.load_lora("a", PATH)
        assert result.outcome == lora.LORA_OUTCOME_BAD_PATH
        assert "differs between nodes 0 and 1" in result.message
        assert_on_neither(master)

        shutil.copytree(made["wide"].folder, homes[1] / "adapter", dirs_exist_ok=True)
        load(master, "a", PATH)
        os.kill(master.worker_pids[1], signal.SIGKILL)
        master.wait_recovered()
        for group in (0, 1):
            assert_mixed_batch(master, {"a": made["wide"].reference}, group)

        # A new master knows of no adapter, and the slave's workers must forget theirs.
        master.kill()
        master.start()
        master.wait_ready()
        assert_on_neither(master)

        load(master, "a", PATH)
        # Only a node's restart makes it read the files again.
        shutil.copytree(made["late"].folder, homes[1] / "adapter", dirs_exist_ok=True)
        slave.kill()
        slave.start()
        master.wait_recovered()
        assert "on node 1" in master.client.list_loras().lost[0].cause
        assert "adapter has changed since it was loaded" in master.cli("lora", "list").stdout
        assert master.logged("lost an adapter")
        assert_on_neither(master)
