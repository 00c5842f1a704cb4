"""Qwen3-VL on vllm-ascend's own runner and layers."""

import os
import signal

import pytest

from tests.daemon import run_daemon
from tests.integration.ascend.emulated import NPU
from tests.integration.image_support import (
    ImageReference,
    check_all,
    mixed,
    scheduled,
    tiny_qwen3_vl,
)

pytestmark = pytest.mark.usefixtures("double")
TOLERANCE = 0.05  # of a logit in float16


def test_qwen3_vl_before_and_after_a_kill(tmp_path):
    folder = tiny_qwen3_vl(tmp_path)
    reference = ImageReference(folder, TOLERANCE)
    settings = {"kv_blocks": 8, "max_step_sequences": 4, "max_step_tokens": 48}
    with run_daemon(folder, backend="vllm", overlap=True, **settings, **NPU) as daemon:
        scheduled(daemon, lambda scheduler: check_all(scheduler, mixed(reference, 0), count=4))
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        daemon.wait_recovered()
        scheduled(daemon, lambda scheduler: check_all(scheduler, mixed(reference, 9)[:1], count=4))
