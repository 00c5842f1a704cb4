"""P/D between vllm-ascend's caches, which are split differently on the two sides."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from stepring.v1.executor_pb2 import KvLayout
from tests.conformance.rounding import rounded_reference
from tests.executor.transfer.support import run_all
from tests.integration.ascend.emulated import BLOCK, NPU
from tests.integration.transfer_support import assert_pulls
from workers.backends.vllm.blocks import KvBlocks

pytestmark = pytest.mark.usefixtures("double")


def test_heads_are_split_copied_and_joined(tiny_llama):
    """Each of the two KV heads is on two of the four ranks."""
    reference = rounded_reference(tiny_llama, "float16")
    common = NPU | {"backend": "vllm", "kv_blocks": 4, "max_model_len": 512}
    sides = common | {"role": "prefill", "tp": 4}, common | {"role": "decode"}
    with run_all(tiny_llama, *sides) as (four, one):
        assert [each.client.info().overlap for each in (four, one)] == [True, True]
        joined, _ = assert_pulls(four, one, reference, is_killed=True)
        copied, _ = assert_pulls(one, four, reference)
    assert copied == 2 * joined


def test_an_int8_cache_in_nz_tiles_is_opaque_and_its_tail_is_cleared():
    from vllm_ascend.attention.attention_v1 import AscendC8AttentionBackendImpl

    from workers.backends.vllm import kv_axes
    from workers.backends.vllm.tails import TailClearer

    impl = object.__new__(AscendC8AttentionBackendImpl)
    impl.num_kv_heads, impl.head_size = 2, 64
    parts = list(torch.zeros(2, 2, BLOCK, 2, 64, dtype=torch.int8))
    layout, config = KvLayout(layers=1, kv_heads=2, head_dim=64), MagicMock()
    kv_axes.describe(layout, [kv_axes.Form.of(SimpleNamespace(impl=impl), parts)], config)
    assert (layout.axes, layout.outer_axes) == ([], ["layer"])

    def fill(tokens):
        for part in parts:
            impl._nz_5d_view(part, BLOCK)[1, :, :, :tokens] = 5

    config.attn_groups = [[SimpleNamespace(get_metadata_builder=object)]]
    tails = TailClearer(config, blocks := KvBlocks([parts], 1), BLOCK)
    tails.try_out(0, lambda: fill(1))
    assert tails.works
    fill(9)
    expected = blocks.read([0])[0]
    fill(BLOCK)
    tails.clear(block := blocks.read([0])[0], 9)
    assert torch.equal(block, expected)
