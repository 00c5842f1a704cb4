"""vllm-ascend's own groups and expert layers behind a daemon, with gloo in HCCL's place."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.daemon import run_daemon
from tests.integration.ascend.emulated import NPU
from tests.integration.vllm_support import assert_closed, assert_serves

pytestmark = pytest.mark.usefixtures("double")


@pytest.mark.parametrize(
    ("sizes", "device_ids"),
    [({"dp": 2, "tp": 2, "ep": 4}, [3, 1, 0, 2]), ({"dp": 2, "etp": 2}, [3, 1])],
    ids=["dp2-tp2-ep4", "dp2-etp2"],
)
def test_experts_span_dp_groups_on_the_given_devices(tmp_path, sizes, device_ids):
    model = tiny_checkpoint(tmp_path, "mixtral")
    ids = ",".join(map(str, device_ids))
    reference = rounded_reference(model, "float16")
    with run_daemon(model, device_ids=ids, kv_blocks=4, backend="vllm", **sizes, **NPU) as daemon:
        chosen = {(each["rank"], each["event"]) for each in daemon.logged("the current NPU is")}
        assert chosen == {(r, f"the current NPU is {id_}") for r, id_ in enumerate(device_ids)}
        sharing = {each["rank"] for each in daemon.logged("Expert parallelism is enabled")}
        assert bool(sharing) == ("ep" in sizes)
        assert_serves(daemon, reference, dp=2)
        assert_closed(daemon)
