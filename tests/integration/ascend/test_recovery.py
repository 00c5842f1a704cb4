"""Recovery on vllm-ascend's worker. The doubled device refuses all work while it is stopped."""

import pytest

from tests.conformance.rounding import rounded_reference
from tests.daemon import EXEC, run_daemon
from tests.executor.recovery.support import recover
from tests.integration.ascend.emulated import NPU
from tests.integration.vllm_support import assert_serves

pytestmark = pytest.mark.usefixtures("double")


def test_only_a_pause_stops_the_device_and_a_reinit_restarts_it(tiny_llama):
    def calls():
        words = ("is stopped", "is restarted", "HCCL is")
        return [each["event"] for each in daemon.log if any(w in each["event"] for w in words)]

    reference = rounded_reference(tiny_llama, "float16")
    with run_daemon(tiny_llama, command=EXEC, device_ids=2, kv_blocks=4, **NPU) as daemon:
        assert daemon.client.info().backend == "vllm"
        assert not daemon.logged("each worker will import the backend by itself")
        pids = daemon.worker_pids
        assert "stopped" not in daemon.cli("recover", "pause-network").stdout
        assert "paused, and the device is stopped" in daemon.cli("recover", "pause").stdout
        assert calls() == ["NPU 2 is stopped"]
        assert recover(daemon, "reinit") == (0, "paused", [True])
        assert calls() == ["NPU 2 is stopped", "NPU 2 is restarted", "HCCL is resumed"]
        assert recover(daemon, "resume") == (0, "ready", [True])
        assert_serves(daemon, reference)
        assert daemon.worker_pids == pids
