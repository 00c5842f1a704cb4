"""Adapters and the base model in one batch give peft's tokens, however the model is split."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.daemon import run_daemon
from tests.executor.lora.support import ATTENTION, SMALL, assert_mixed_batch, load, make_adapter
from tests.reference import Reference


# tests/executor/lora/test_service.py has tp 2 alone.
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "sp": 2, "cp": 2}], ids=["one", "cp-sp"])
def test_a_mixed_batch_gives_pefts_tokens(model, made, references, layout):
    with run_daemon(model, **SMALL, **layout) as daemon:
        for name, each in made.items():
            load(daemon, name, each.folder)
        assert_mixed_batch(daemon, references)


def test_the_attention_of_a_model_whose_experts_span_dp_groups(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "qwen3_moe")
    base = Reference(model)
    adapter = make_adapter(base, tmp_path / "adapter", target_modules=ATTENTION, lora_alpha=16)
    with run_daemon(model, dp=2, **SMALL) as daemon:
        load(daemon, "a", adapter.folder)
        for group in (0, 1):
            assert_mixed_batch(daemon, {"": base, "a": adapter.reference}, group)
