"""The split of heads and of other axes among ranks."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.backends.torch.shard import split, split_heads


@settings(derandomize=True)
@given(st.integers(0, 50), st.integers(0, 500), st.integers(1, 64))
def test_parts_are_consecutive_and_even(start, length, count):
    whole = range(start, start + length)
    parts = split(whole, count)
    lengths = [len(part) for part in parts]
    assert [item for part in parts for item in part] == list(whole)
    assert len(parts) == count
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] - lengths[-1] <= 1


@settings(derandomize=True, max_examples=300)
@given(st.integers(1, 16), st.integers(1, 12), st.data())
def test_any_tp_up_to_the_head_count_splits_the_heads(kv_heads, sharing, data):
    heads = kv_heads * sharing
    tp = data.draw(st.integers(1, heads))
    shards = split_heads(heads, kv_heads, tp)
    assert len(shards) == tp
    assert [head for shard in shards for head in shard.queries] == list(range(heads))
    for queries, kv in shards:
        assert len(queries) > 0
        served = len(queries) // len(kv)
        assert [head // sharing for head in queries] == [h for h in kv for _ in range(served)]
    # No split holds fewer KV heads, on its fullest rank or in all.
    assert max(len(shard.kv) for shard in shards) == len(shards[0].kv) == math.ceil(kv_heads / tp)
    assert sum(len(shard.kv) for shard in shards) == max(kv_heads, tp)


def test_smollm2():
    def counts(tp):
        return [(len(queries), list(kv)) for queries, kv in split_heads(9, 3, tp)]

    assert counts(2) == [(6, [0, 1]), (3, [2])]
    assert counts(3) == [(3, [0]), (3, [1]), (3, [2])]
    assert counts(4) == [(2, [0]), (1, [0]), (3, [1]), (3, [2])]
