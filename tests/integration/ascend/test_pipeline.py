"""vllm-ascend's worker as a pipeline's stage, with gloo in HCCL's place."""

import pytest

from tests.conformance.rounding import rounded_reference
from tests.daemon import run_daemon
from tests.executor.recovery.support import kill
from tests.integration import deepseek
from tests.integration.ascend.emulated import NPU
from tests.integration.vllm_support import assert_serves

pytestmark = pytest.mark.usefixtures("double")


def test_two_pipelines_share_each_stages_experts_and_outlive_a_worker(tmp_path):
    model = deepseek.checkpoint(tmp_path / "model")
    reference = rounded_reference(model, "bfloat16")
    settings = NPU | {"dtype": "bfloat16", "kv_blocks": 4, "max_step_tokens": 160}
    with run_daemon(model, dp=2, pp=2, ep=2, backend="vllm", **settings) as daemon:
        daemon.client.probe()
        kill(daemon, 1)
        assert not any(worker.not_kept for worker in daemon.client.status().workers)
        assert_serves(daemon, reference, dp=2)
