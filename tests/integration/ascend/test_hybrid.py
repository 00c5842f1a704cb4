"""Qwen3.5 on vllm-ascend's own layers, metadata and cache tensors."""

import pytest

from tests.daemon import run_daemon
from tests.hybrid import HybridReference, hybrid_checkpoint
from tests.integration.ascend.emulated import BLOCK, NPU
from tests.integration.hybrid_support import (
    STATES,
    assert_chunks_and_reused_states,
    assert_outlives_a_worker,
)

pytestmark = pytest.mark.usefixtures("double")


def test_qwen3_5(tmp_path):
    """With fewer states than blocks."""
    model = hybrid_checkpoint(tmp_path, "qwen3_5")
    reference = HybridReference(model)
    settings = {"kv_blocks": 3 * STATES, "max_step_sequences": STATES, "max_step_tokens": 128}
    with run_daemon(model, backend="vllm", overlap=True, **settings, **NPU) as daemon:
        assert daemon.client.info().kv.block_size == BLOCK
        assert_chunks_and_reused_states(daemon, reference)
        assert_outlives_a_worker(daemon, reference)
