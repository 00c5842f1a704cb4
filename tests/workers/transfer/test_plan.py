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

LAYERS, DIM, STALE = 3, 3, -1
AXES = ("token", "kv", "head", "dim")
PACKED = ("head", "kv", "dim", "token")  # what an opaque layout keeps to itself here


def make_ranks(kv_heads, tp, pools, slots, axes, stages=(), **fields):
    """`stages` has the layers at which a further pipeline stage begins."""
    ranks, halves = [], 2 if "kv" in (axes or PACKED) else 1
    for (first, end), pool, heads in itertools.product(
        itertools.pairwise([0, *sorted(stages), LAYERS]),
        range(pools),
        split_heads(kv_heads * 4, kv_heads, tp),
    ):
        layout = {
            "layers": end - first,
            "first_layer": first,
            "kv_heads": len(heads.kv),
            "first_kv_head": heads.kv.start,
            "head_dim": DIM,
            "dtype": "int32",
            "block_bytes": (end - first) * slots * halves * len(heads.kv) * DIM * 4,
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
    axes = list(layout.axes or PACKED)
    layer = torch.tensor(plan.layers_of(layout)).view(-1, 1, 1, 1, 1)
    half = torch.arange(2 if "kv" in axes else 1).view(-1, 1, 1)
    head = torch.tensor(plan.heads_of(layout))[:, None]
    values = 1 + torch.arange(DIM) + 4 * (head + 8 * (half + 2 * (layer + LAYERS * position)))
    values = values.where(position < tokens, rest).int()
    values = values.permute(0, 1, *(2 + AXES.index(axis) for axis in dict.fromkeys([*axes, "kv"])))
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

    def clear_tail(self, block, tokens):
        block.view(torch.int32).view(-1, self._kv.block_size)[:, tokens:] = 0
        return True

    def receive(self):
        return self._exports.read(self._asked.pop(0), self._kv).numpy().data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


degrees, stages = st.integers(1, 4), st.sets(st.integers(1, LAYERS - 1))
shapes = st.tuples(degrees, st.integers(1, 3), st.integers(1, 5), st.permutations(AXES), stages)
pulls = {
    "tokens": st.integers(1, 40),
    "cached_blocks": st.integers(0, 2),
    "chunk_bytes": st.integers(1, 2000),
}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(kv_heads=st.integers(1, 5), theirs=shapes, ours=shapes | st.none(), **pulls)
def test_every_rank_gets_its_own_layers_heads_and_tokens_and_nothing_else(
    kv_heads, theirs, ours, **pull
):
    assert_pulls(make_ranks(kv_heads, *theirs), make_ranks(kv_heads, *ours or theirs), **pull)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    kv_heads=st.integers(1, 5),
    sides=st.lists(st.tuples(degrees, stages), min_size=2, max_size=2),
    **pulls,
)
def test_opaque_blocks_are_cut_along_their_outer_axes(kv_heads, sides, **pull):
    opaque = {"packing": "tiles", "outer_axes": ["layer", "head"]}
    assert_pulls(*(make_ranks(kv_heads, tp, 1, 4, (), at, **opaque) for tp, at in sides), **pull)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    sides=st.lists(st.tuples(degrees, st.integers(1, 5), stages), min_size=2, max_size=2), **pulls
)
def test_a_latent_comes_once_to_each_rank(sides, **pull):
    latent = ("token", "head", "dim")
    assert_pulls(*(make_ranks(1, tp, 1, size, latent, at) for tp, size, at in sides), **pull)


def assert_pulls(sources, targets, tokens, cached_blocks, chunk_bytes):
    offer = Offer(sources=[{"port": port, "kv": kv} for port, kv in enumerate(sources)])

    class Wire:
        def open(self, source, seconds):
            return Source(source.kv, tokens)

    for rank, target in enumerate(targets):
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
        ({"stages": [1]}, "opaque.*layers is 3 on the prefill side and 2"),
        ({"encoding": "e5m2"}, "encoding is plain on the prefill side and e5m2"),
        ({"outer_axes": ["layer", "head"]}, "opaque.*the sides' blocks differ"),
        ({"first_layer": 3}, "no prefill rank has KV of layer 3"),
        ({"head_dim": 5}, "head_dim is 3 on the prefill side and 5"),
    ],
)
def test_opaque_blocks_move_only_between_equal_layouts(change, text):
    shape = {"kv_heads": 2, "tp": 2, "pools": 1, "slots": 4, "axes": (), "packing": "tiles"}
    sources, target = make_ranks(**shape), make_ranks(**shape | change)[-1]
    if text is None:
        assert plan.make_plan(sources, target) == [plan.Share(1, range(LAYERS), range(1, 2), True)]
    else:
        with pytest.raises(TransferError, match=text):
            plan.make_plan(sources, target)
