"""Every kind of layout gives transformers' tokens, on one node and on two."""

import psutil
import pytest

from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill, run_daemon, run_nodes, tokens_by_row, wait_for
from tests.executor.cluster.support import SMALL, assert_gives_reference_tokens


def layouts(*cases):
    ids = ["-".join([model, *(f"{k}{v}" for k, v in sizes.items())]) for model, sizes in cases]
    return pytest.mark.parametrize(("model", "sizes"), cases, ids=ids)


@layouts(
    ("smollm2", {"tp": 2}),
    ("nine_heads", {"tp": 3}),
    ("nine_heads", {"tp": 4}),
    ("llama", {"dp": 2}),
    ("qwen2", {"dp": 2, "tp": 2}),
    ("mistral", {"cp": 2}),
    ("qwen3", {"tp": 2, "sp": 2}),
    ("mixtral", {"tp": 2, "ep": 2}),
    ("qwen3_moe", {"tp": 2, "etp": 2}),
    ("granitemoe", {"dp": 2, "tp": 2, "ep": 2, "etp": 2}),
)
def test_one_node(models, model, sizes):
    folder, reference = models(model)
    with run_daemon(folder, **SMALL, **sizes) as daemon:
        assert_gives_reference_tokens(daemon, reference, iterations=3)
        status = daemon.client.status()
        assert [group.steps > 0 for group in status.groups] == [True] * sizes.get("dp", 1)
        pools = sizes.get("cp", 1) * sizes.get("sp", 1)
        assert status.info.kv.device_blocks == SMALL["kv_blocks"] * pools
        listening = {
            connection.laddr.ip
            for worker in status.workers
            for connection in psutil.Process(worker.pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert not daemon.logged("warning")
        assert listening <= {"127.0.0.1"}


@layouts(
    ("llama", {"tp": 2}),
    ("llama", {"dp": 2}),
    ("qwen2", {"dp": 2, "tp": 2}),
    ("qwen3", {"cp": 2, "tp": 2, "sp": 2}),
    ("mixtral", {"dp": 2, "tp": 2, "ep": 2, "etp": 2}),
)
def test_two_nodes(models, model, sizes):
    folder, reference = models(model)
    with run_nodes(folder, **SMALL, **sizes) as (master, slave):
        assert_gives_reference_tokens(master, reference)
        workers = master.client.status().workers
        each = len(workers) // 2
        assert [(w.rank, w.node) for w in workers] == [(r, r // each) for r in range(2 * each)]
        assert {worker.state for worker in workers} == {pb.WORKER_STATE_READY}
        assert slave.worker_pids == [worker.pid for worker in workers[each:]]


def test_groups_that_share_experts_never_wait_for_an_idle_or_departed_one(models):
    folder, reference = models("mixtral")

    def start(prompt, **step):
        sequence = pb.NewSequence(id=1, token_ids=prompt, block_ids=range(8))
        return prefill(sequence, **step)

    with run_daemon(folder, dp=2, **SMALL) as daemon, daemon.client.open(dp_group=1) as busy:
        output = list(busy.run(start([3, 4], iterations=5)).token_ids)
        assert [group.steps for group in daemon.client.status().groups] == [0, 1]

        # The other group's steps need more passes, fewer, and none at all.
        with daemon.client.open(dp_group=0) as other:
            steps = [start([9], iterations=9), pb.Step(sequence_ids=[7]), pb.Step(dummy=True)]
            for step in [*steps, pb.Step(token_counts=[1]), pb.Cleanup(sequence_ids=[7])]:
                other.send(step)
                busy.send(pb.Step(sequence_ids=[1], iterations=3))
            reference.assert_greedy([9], tokens_by_row(other.receive().result)[0])
            assert other.receive().result.refused
            for _ in range(8):
                other.send(pb.Step(sequence_ids=[1], iterations=8))
        for _ in range(5):
            output += busy.receive().result.token_ids
        output += busy.run(pb.Step(sequence_ids=[1])).token_ids
        wait_for(lambda: not daemon.client.status().groups[0].requests_in_flight)
        daemon.client.probe()
        assert not daemon.client.status().incidents
    assert len(output) == 21
    reference.assert_greedy([3, 4], output)
