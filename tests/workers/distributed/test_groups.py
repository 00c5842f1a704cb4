"""Process groups: their members, their collectives, and destroying and rebuilding them."""

import socket

import pytest
import torch

from stepring.v1.worker_pb2 import Failure, Spec, Store
from tests.checkpoints import tiny_checkpoint
from tests.daemon import free_address
from tests.workers.backends.torch import jobs
from tests.workers.backends.torch.driver import start
from tests.workers.backends.torch.mesh import layout_spec, run_mesh
from workers.distributed.groups import Groups
from workers.distributed.rendezvous import Rendezvous
from workers.errors import WorkerError
from workers.placement import Placement
from workers.platform.failures import failure_kind


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mixtral"), "mixtral")


def test_collectives_reach_the_ranks_that_the_spec_names(mixtral):
    spec = layout_spec(mixtral, dp=2, tp=3, ep=3, etp=2)
    for rank, results in enumerate(run_mesh(jobs.use_every_collective, spec)):
        for kind, (gathered, total, first, exchanged, scattered) in results.items():
            [ranks] = (list(each.ranks) for each in spec.groups[kind].groups if rank in each.ranks)
            assert (gathered, total, first) == (ranks, [sum(ranks)], ranks[:1])
            assert exchanged == [10 * other + ranks.index(rank) for other in ranks]
            assert scattered == [sum(exchanged)]


@pytest.mark.parametrize("scheme", ["file", "tcp"])
def test_rebuilding_leaks_nothing_and_listens_only_on_loopback(mixtral, tmp_path, scheme):
    ports = [free_address().partition(":")[2] for _ in range(4)]
    prefix = {"file": f"file://{tmp_path}/", "tcp": "tcp://127.0.0.1:"}[scheme]
    spec = layout_spec(mixtral, tp=4, ep=2, etp=2)
    for at_first, rounds in run_mesh(jobs.rebuild, spec, [f"{prefix}{port}" for port in ports]):
        held = rounds[0][-1]
        assert rounds == [(True, 4, {"127.0.0.1"}, held)] * 4
        # libuv, behind the TCP store, keeps a pipe and a thread pool for the process's life.
        assert held == at_first or scheme == "tcp"


def test_a_lost_peer_is_a_network_failure_and_the_mesh_can_be_rebuilt(mixtral):
    [((lost, closed), total), _] = run_mesh(jobs.outlive_a_peer, layout_spec(mixtral, tp=2))
    assert failure_kind(lost) == Failure.KIND_NETWORK
    assert "not connected" in str(closed)
    assert total == 2


def test_a_mesh_of_one_needs_no_process_group(mixtral):
    start(mixtral)
    assert not torch.distributed.is_initialized()


def test_a_rendezvous_that_cannot_work_is_named():
    groups = Groups(Spec(), Placement(0, 2, 0, 2, 0))
    with pytest.raises(WorkerError, match="'' is not file://"):
        groups.connect("", jobs.CPU)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(WorkerError, match=f"port {port}.*in use.*--rendezvous-port"):
            Rendezvous(Spec(), 0).host(Store(ip="127.0.0.1", port=port))
