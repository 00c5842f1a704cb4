"""How nodes find each other, refuse each other, and find each other again."""

import asyncio
import os
import shutil
import signal
from contextlib import ExitStack

import pytest
from safetensors.numpy import load_file, save_file

from executor.cluster.compatibility import disagreement
from executor.cluster.membership import Membership
from executor.config.settings import Settings
from executor.errors import Fault
from executor.lifecycle import Lifecycle
from executor.model.files import ModelFiles
from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.v1.cluster_pb2 import Hello
from tests.checkpoints import tiny_checkpoint
from tests.daemon import free_address, generate, is_gone, run_daemon, run_nodes, wait_for
from tests.executor.cluster.support import SMALL
from tests.executor.support import FAULTY, NULL


def wait_detail(daemon, text):
    daemon.client.wait_healthy(60, "liveness")
    wait_for(lambda: text in daemon.client.status().detail, 60)


def test_nodes_start_in_any_order_say_for_whom_they_wait_and_stop_together(tiny_llama):
    address = free_address()
    with ExitStack() as stack:

        def start(rank, **own):
            settings = {"nodes": 3, "dp": 3, "backend": NULL, "node_rank": rank, "master": address}
            return stack.enter_context(run_daemon(tiny_llama, wait=False, **settings, **own))

        first = start(1, kv_blocks=20)
        wait_detail(first, f"waiting for the master at {address}")
        master = start(0, listen=address, kv_blocks=50)
        wait_detail(master, "waiting for node 2, which has not called")
        wait_detail(first, "waiting for node 2")
        assert (first.client.is_healthy(), first.client.is_healthy("liveness")) == (False, True)
        last = start(2, kv_blocks=30, device_ids=5)
        for daemon in (master, first, last):
            daemon.wait_ready()

        status = master.client.status()
        assert status.info.kv.device_blocks == 20
        assert [(each.node, each.device_id) for each in status.workers] == [(0, 0), (1, 0), (2, 5)]
        assert [node.pid for node in status.nodes] == [d.process.pid for d in (master, first, last)]
        with pytest.raises(StepringError, match=f"call the master at {address}"):
            first.client.info()
        twin = start(2)
        wait_detail(twin, "it has a node 2 already")

        master.process.terminate()
        assert [daemon.exit_code() for daemon in (master, first, last)] == [0, 0, 0]
        assert all(is_gone(worker.pid) for worker in status.workers)


def test_nodes_that_differ_are_refused_with_the_field_and_both_values(tiny_llama, tmp_path):
    tuned = shutil.copytree(tiny_llama, tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    save_file({k: v * 2 for k, v in weights.items()}, tuned / "model.safetensors")
    other = tiny_checkpoint(tmp_path / "other", "llama", num_hidden_layers=1)
    cases = [
        ({"dtype": "bfloat16"}, "dtype is bfloat16 on node 1 and float32 on the master"),
        ({"overlap": True}, "overlap is True on node 1 and False on the master"),
        ({"tp": 1, "dp": 2}, "tp is 1 on node 1 and 2 on the master; dp is 2 on node 1 and 1 on"),
        ({"model": other}, "the model's num_hidden_layers is 1 on node 1 and 2 on the master"),
        ({"model": tuned}, f"model is {tuned} on node 1 and {tiny_llama} on the master"),
    ]
    settings = {"model": tiny_llama, "nodes": 2, "tp": 2, "wait": False}
    with run_daemon(listen=free_address(), **settings) as master:
        for own, text in cases:
            with run_daemon(**settings | own, node_rank=1, master=master.address) as slave:
                assert slave.exit_code() == 78
                assert text in slave.errors[0]
            assert text in master.client.status().detail
        with run_daemon(**settings, node_rank=1, master=master.address):
            master.wait_ready()


def test_a_node_with_other_memory_settings_waits_for_a_new_master(tiny_llama):
    with run_nodes(tiny_llama, backend=NULL, dp=2, kv_blocks=50) as (master, slave):
        slave.kill()
        slave.start(kv_blocks=10)
        for daemon in master, slave:
            wait_detail(daemon, "kv_blocks is 10 on this one and 50 on its last start")
        assert generate(master, [[1]], 3) == [[2, 3, 4]]
        master.process.terminate()
        assert master.exit_code() == 0
        master.start()
        master.wait_ready()
        assert master.client.info().kv.device_blocks == 10


def test_another_protocol_is_the_only_difference_that_is_named():
    hello = Hello(node=3, facts={"protocol": "9.0+b", "future": "1"})
    why = disagreement({"protocol": "0.1+a", "tp": "2"}, {}, "m", hello)
    assert why == "protocol is 9.0+b on node 3 and 0.1+a on the master"


def test_a_node_that_is_slow_to_load_is_named_and_waited_for(tiny_llama, tmp_path):
    options = {"at_load": str(tmp_path / "at_load")}
    (tmp_path / "at_load").write_text("hang on rank 1")
    settings = {"backend": FAULTY, "backend_options": options, "tp": 2, "keepalive": 2}
    with run_nodes(tiny_llama, wait=False, **settings) as (master, slave):
        wait_detail(master, "waiting for rank 1 on node 1")
        slave.kill()
        wait_detail(master, "waiting for node 1, which")
        (tmp_path / "at_load").unlink()
        slave.start()
        master.wait_ready()


def test_a_node_that_never_comes_ends_the_wait():
    settings = Settings(model="m", nodes=2, load_timeout=0.1)
    membership = Membership(settings, Lifecycle(), ModelFiles(settings))

    async def wait():
        async for why in membership.absences([0, 1]):
            assert why == "waiting for node 1, which has not called"

    with pytest.raises(Fault, match=r"waited 0\.1 s for node 1, which has not called"):
        asyncio.run(wait())


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 2}], ids=str)
def test_requests_finish_through_the_loss_of_either_node(models, sizes):
    folder, reference = models("llama")
    prompts = [[1, 2, 3], [4]]

    def assert_rides_through(fault):
        outputs = generate(master, prompts, 40, meanwhile=fault)
        for prompt, output in zip(prompts, outputs, strict=True):
            assert len(output) == 40
            reference.assert_greedy(prompt, output)
        master.wait_ready()
        slave.wait_ready()

    def restart(daemon):
        daemon.kill()
        daemon.start()

    def freeze_the_slave():
        slave.process.send_signal(signal.SIGSTOP)
        wait_detail(master, "node 1")
        assert master.client.status().workers[1].state == pb.WORKER_STATE_DEAD
        slave.process.send_signal(signal.SIGCONT)

    settings = {"keepalive": 2, "rendezvous_port": free_address().partition(":")[2]}
    with run_nodes(folder, **SMALL, **sizes, **settings) as (master, slave):
        here, there = master.worker_pids
        assert_rides_through(freeze_the_slave)
        assert master.worker_pids == [here, there]
        assert_rides_through(lambda: os.kill(there, signal.SIGKILL))
        assert_rides_through(lambda: restart(slave))
        assert master.worker_pids[0] == here
        [there] = slave.worker_pids
        assert_rides_through(lambda: restart(master))
        assert master.worker_pids[1] == there
