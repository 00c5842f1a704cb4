"""DeepSeek V3 on vLLM for the CPU, which has no MLA, and packs each head's keys and values."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config.model import ModelArchConfigConvertorBase

from tests.executor.transfer.support import run_all
from tests.integration import deepseek
from tests.integration.transfer_support import assert_pulls
from tests.reference import Reference
from workers.backends.vllm import cpu_rope, mla


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Without YaRN it gets vLLM's own RoPE kernel, which mistakes its heads for tokens."""
    return deepseek.checkpoint(tmp_path_factory.mktemp("deepseek"), rope_scaling=None)


@pytest.fixture(scope="module")
def daemons(model):
    common = {"backend": "vllm", "device": "cpu", "block_size": 32, "kv_blocks": 4, "overlap": True}
    sides = common | {"role": "prefill", "pp": 2}, common | {"role": "decode", "tp": 2, "etp": 2}
    with run_all(model, *sides) as both:
        yield both


def test_vllms_engine_sends_its_prompts_in_chunks(model, daemons):
    deepseek.assert_serves_vllms_engine(model, daemons[1], Reference(model))


def test_its_kv_moves_between_tp_and_pp(model, daemons):
    (by_layer, by_head), reference = daemons, Reference(model)
    layout = by_head.client.info().kv.layout
    assert (layout.axes, layout.outer_axes) == ([], ["layer", "head"])
    there, tokens = assert_pulls(by_layer, by_head, reference, is_killed=True)
    back, _ = assert_pulls(by_head, by_layer, reference)
    assert there == back == 2 * tokens // 32 * layout.block_bytes


def test_the_rope_kernel_is_mended_for_tensors_with_an_axis_for_heads():
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    positions, angles = torch.arange(1, 6), torch.randn(8, 16)
    table, heads = torch.cat([angles.cos(), angles.sin()], 1), torch.randn(5, 4, 48)
    expected, _ = RotaryEmbedding.forward_static(
        positions, heads[..., 16:], None, 32, 32, table, False
    )

    def turned_by(kernel):
        kernel(positions, query := heads.clone()[..., 16:], None, 32, table, False)
        return query

    assert not torch.allclose(turned_by(cpu_rope._kernel), expected), "vLLM needs no mending now"
    torch.testing.assert_close(turned_by(cpu_rope._with_a_row_for_each_token), expected)


@pytest.mark.parametrize("model_type", [*mla.ALSO_PLAIN, *mla.ONLY_LATENT, "minicpm3"])
def test_the_checks_know_to_which_models_vllm_gives_mla(model_type, monkeypatch):
    monkeypatch.delenv("VLLM_MLA_DISABLE", raising=False)
    config = {"model_type": model_type, "kv_lora_rank": 512}
    convertor = ModelArchConfigConvertorBase(*[SimpleNamespace(**config)] * 2)
    assert mla.runs_on_ascend("npu", config) == convertor.is_deepseek_mla()
