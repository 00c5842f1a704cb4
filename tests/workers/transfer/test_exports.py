"""A rank's record of the blocks that no step may write."""

import signal
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import Read
from stepring.v1.worker_pb2 import Call, Locks, Spec
from workers.placement import Placement
from workers.rpc.handlers import Handlers
from workers.sampling import pending
from workers.transfer.errors import TransferError
from workers.transfer.exports import Exports


def test_a_shared_block_is_leased_until_its_last_lease_ends():
    exports = Exports(stream=None)
    leased = exports.leased  # the step's rules keep this view
    exports.lock(Locks(handle="a", block_ids=[1, 2], tokens=32))
    exports.lock(Locks(handle="b", block_ids=[1, 3], tokens=32))
    assert set(leased) == {1, 2, 3}

    exports.unlock(["a", "a", "unknown"])
    assert set(leased) == {1, 3}
    exports.unlock(["b"])
    assert not leased

    exports.lock(Locks(handle="c", block_ids=[2], tokens=1))
    assert set(leased) == {2}
    exports.clear()
    assert not leased


def test_part_of_a_block_stays_here_if_the_rest_cannot_be_cleared():
    stream = SimpleNamespace(
        read_blocks=lambda ids: torch.ones(len(ids), 8), clear_tail=lambda *_: False
    )
    exports, kv = Exports(stream), pb.KvInfo(block_size=4, layout={"packing": "tiles"})
    exports.lock(Locks(handle="h", block_ids=[0, 1], tokens=6))
    assert len(exports.read(Read(handle="h", tokens={"stop": 4}, whole_blocks=True), kv)) == 8
    with pytest.raises(TransferError, match="tiles, so end_token must be a multiple of 4"):
        exports.read(Read(handle="h", tokens={"stop": 6}, whole_blocks=True), kv)


def test_a_handle_is_given_out_only_once_the_pass_that_fills_its_blocks_is_done(monkeypatch):
    done = threading.Event()
    event = SimpleNamespace(synchronize=lambda: done.wait(60))
    monkeypatch.setattr(pending, "record_event", lambda device: event)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process is no worker
    limits = pb.Limits(max_step_tokens=8, max_step_sequences=1, max_live_sequences=1)
    spec = Spec(backend="tests.doubles:NullBackend", device="cpu", overlap=True, limits=limits)
    spec.tp, spec.cp, spec.vocab_size, spec.max_model_len = 1, 1, 8, 8
    rank = Handlers(spec, Placement(0, 1, 0, 1, 0))
    rank.allocate(Call(allocate=pb.KvInfo(device_blocks=1)))

    def run(**request):
        return rank.run(Call(run={"requests": [{"epoch": 1, **request}]}))

    added = pb.NewSequence(id=1, token_ids=[1], block_ids=[0])
    run(
        body=pb.RunRequest(
            step=pb.Step(new_sequences=[added], sequence_ids=[1])
        ).SerializeToString()
    )
    exported = run(locks=Locks(handle="h", block_ids=[0], tokens=1))
    try:
        assert isinstance(exported, Future)
        assert not exported.done()
    finally:
        done.set()
    assert pb.RunResponse.FromString(exported.result(60).run).handle == "h"
