"""Runs a job on every rank of a mesh, in real processes over gloo.

Ranks are forked from one process that has imported torch. A job comes from jobs.py, since a test
module would make each rank import transformers.
"""

import gc
import multiprocessing
import os
import tempfile
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait

from stepring.v1.worker_pb2 import Partition, Spec
from tests.workers.backends.torch.driver import check
from tests.zygote import WARM_UP
from workers.placement import Placement

TIMEOUT = 200

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "workers.backends.torch", "tests.workers.backends.torch.jobs", __name__, *WARM_UP]
)


def layout_spec(model_dir, **sizes):
    """The checked spec of a layout, with the daemon's groups."""
    from executor.config.topology import Layout, make_topology
    from tests.resolved import read_model

    topology = make_topology(Layout(**sizes), read_model(model_dir).shape)
    assert len(topology.meshes) == 1
    groups = {
        kind: Partition(groups=[Partition.Group(ranks=ranks) for ranks in partition])
        for kind, partition in topology.groups.items()
    }
    findings = check(model_dir, groups=groups, kv_blocks=64, **topology.sizes)
    assert not findings.problems
    return findings.spec


def run_mesh(job, spec, *arguments):
    """What `job(spec, placement, *arguments)` returns on each rank."""
    size = spec.dp * spec.cp * spec.tp
    with ExitStack() as stack:
        spec.rendezvous = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        pipes = []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(
                target=_run_rank,
                args=(theirs, job, spec.SerializeToString(), rank, size, arguments),
            )
            process.start()
            theirs.close()
            stack.callback(process.join, TIMEOUT)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT)
            assert ready, f"{len(waiting)} ranks gave no answer"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert not failure, f"rank {pipes.index(pipe)}: {failure}"
        return [results[pipe] for pipe in pipes]


def _run_rank(pipe, job, spec, rank, size, arguments):
    gc.freeze()  # or a collection would scan, and so copy, all that was imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    placement = Placement(rank, size, rank, size, rank)
    try:
        pipe.send((None, job(Spec.FromString(spec), placement, *arguments)))
    except Exception:
        pipe.send((traceback.format_exc(), None))
    with suppress(EOFError):  # stays, as a peer may still be in a collective
        pipe.recv()
