"""Resharding, on caches in which every element says where it belongs."""

import itertools
import math
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import Offer
from stepring.v1.worker_pb2 import Fetch, Locks
from workers.backends.torch.shard import split_heads
from workers.transfer import plan
from workers.transfer.errors import TransferError
from workers.transfer.exports import Exports
from workers.transfer.pull import Pull

LAYERS, DIM, STALE = 2, 3, -1
AXES = ("token", "kv", "head", "dim")


def make_ranks(kv_heads, tp, pools, slots, axes, **fields):
    ranks = []
    for pool, heads in itertools.product(range(pools), split_heads(kv_heads * 4, kv_heads, tp)):
        layout = {
            "layers": LAYERS,
            "kv_heads": len(heads.kv),
            "first_kv_head": heads.kv.start,
            "head_dim": DIM,
            "dtype": "int32",
            "block_bytes": LAYERS * slots * 2 * len(heads.kv) * DIM * 4,
            "axes": axes,
            "pools": pools,
            "pool": pool,
        }
        ranks.append(pb.KvInfo(block_size=slots * pools, layout=layout | fields))
    return ranks


def true_blocks(kv, tokens, rest):
    """A sequence's blocks on one rank, with `rest` past its last token."""
    layout, blocks = kv.layout, math.ceil(tokens / kv.block_size)
    position = torch.arange(layout.pool, blocks * kv.block_size, layout.pools).view(
        blocks, 1, -1, 1, 1, 1
    )
    layer, half = torch.arange(LAYERS).view(-1, 1, 1, 1, 1), torch.arange(2).view(2, 1, 1)
    head = torch.tensor(plan.heads_of(layout))[:, None]
    values = 1 + torch.arange(DIM) + 4 * (head + 8 * (half + 2 * (layer + 2 * position)))
    values = values.where(position < tokens, rest).int()
    values = values.permute(0, 1, *(2 + AXES.index(axis) for axis in layout.axes))
    return values.contiguous().view(blocks, -1).view(torch.uint8)


class Source:
    """A rank's Exports, behind a wire that is a function call."""

    def __init__(self, kv, tokens):
        self._kv, self._blocks = kv, true_blocks(kv, tokens, STALE).flip(0)
        self._exports, self._asked = Exports(self), []
        table = reversed(range(len(self._blocks)))
        self._exports.lock(Locks(handle="h", block_ids=table, tokens=tokens))
        self.send = self._asked.append

    def read_blocks(self, block_ids):
        return self._blocks[block_ids]

    def receive(self):
        return self._exports.read(self._asked.pop(0), self._kv).numpy().data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


shapes = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.permutations(AXES))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(1, 5),
    shapes,
    shapes | st.none(),
    st.integers(1, 40),
    st.integers(0, 2),
    st.integers(1, 2000),
)
def test_every_rank_gets_its_own_heads_and_tokens_and_nothing_else(
    kv_heads, theirs, ours, tokens, cached_blocks, chunk_bytes
):
    sources = make_ranks(kv_heads, *theirs)
    offer = Offer(sources=[{"port": port, "kv": kv} for port, kv in enumerate(sources)])

    class Wire:
        def open(self, source, seconds):
            return Source(source.kv, tokens)

    for rank, target in enumerate(make_ranks(kv_heads, *ours or theirs)):
        expected = true_blocks(target, tokens, 0)
        cached = min(cached_blocks, tokens // target.block_size)
        fetch = Fetch(
            offer=offer,
            handle="h",
            seconds=60,
            end_token=tokens,
            start_token=cached * target.block_size,
            block_ids=range(cached, len(expected)),
        )
        written = {}
        side_stream = SimpleNamespace(
            wait_for_passes=lambda: None,
            write_blocks=lambda ids, data, to=written: to.update(zip(ids, data, strict=True)),
        )
        pull = Pull(fetch, target, side_stream)
        with patch.object(plan, "CHUNK_BYTES", chunk_bytes):
            pull.run(SimpleNamespace(wire=lambda hosts: Wire()), rank)
        fetched = pull.answer.result().fetched
        assert not fetched.HasField("error"), fetched.error.message
        assert list(written) == list(fetch.block_ids)
        assert all(torch.equal(data, expected[block]) for block, data in written.items())
        assert fetched.bytes <= len(written) * target.layout.block_bytes, "nothing came twice"


def test_replicas_share_the_reads():
    sources, targets = make_ranks(1, 4, 1, 4, AXES), make_ranks(1, 4, 1, 8, AXES)
    plans = [plan.make_plan(sources, target, rank) for rank, target in enumerate(targets)]
    assert [share.source for (share,) in plans] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({}, None),
        ({"slots": 8}, "opaque.*block_size is 4 on the prefill side and 8 on the decode side"),
        ({"tp": 1}, "opaque.*kv_heads is 1 on the prefill side and 2 on the decode side"),
        ({"packing": "other"}, "packing is tiles on the prefill side and other"),
        ({"packing": "", "axes": AXES}, "packing is tiles on the prefill side and plain"),
        ({"dtype": "float8"}, "dtype is int32 on the prefill side and float8"),
        ({"head_dim": 5}, "head_dim is 3 on the prefill side and 5"),
    ],
)
def test_opaque_blocks_move_only_between_equal_layouts(change, text):
    shape = {"kv_heads": 2, "tp": 2, "pools": 1, "slots": 4, "axes": (), "packing": "tiles"}
    sources, target = make_ranks(**shape), make_ranks(**shape | change)[-1]
    if text is None:
        assert plan.make_plan(sources, target) == [plan.Share(1, range(1, 2), whole_blocks=True)]
    else:
        with pytest.raises(TransferError, match=text):
            plan.make_plan(sources, target)
