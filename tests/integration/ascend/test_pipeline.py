"""vllm-ascend's worker as a pipeline's stage, with gloo in HCCL's place."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.daemon import run_daemon
from tests.integration.ascend.emulated import NPU
from tests.integration.vllm_support import assert_serves

pytestmark = pytest.mark.usefixtures("double")


def test_two_pipelines_share_each_stages_experts(tmp_path):
    model = tiny_checkpoint(tmp_path, "mixtral", num_hidden_layers=3)
    reference = rounded_reference(model, "float16")
    with run_daemon(model, dp=2, pp=2, ep=2, kv_blocks=4, backend="vllm", **NPU) as daemon:
        assert_serves(daemon, reference, dp=2)
        daemon.client.probe()
