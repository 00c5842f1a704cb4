"""LoRA through vllm-ascend's own layers and manager, against the weights that peft merges."""

from functools import partial

import pytest

from tests.conformance.rounding import TOLERANCES, rounded_reference
from tests.daemon import run_daemon
from tests.executor.lora.merged import make_elsewhere
from tests.executor.lora.support import assert_mixed_batch, load
from tests.integration.ascend.emulated import NPU

pytestmark = pytest.mark.usefixtures("double")


def test_a_mixed_batch_at_tp_2(tiny_llama, tmp_path):
    reference = partial(rounded_reference, dtype="float16")
    made = make_elsewhere(tiny_llama, tmp_path, reference)
    references = {"": reference(tiny_llama)} | {name: each.reference for name, each in made.items()}
    # From this rank on, vllm-ascend uses plain torch in place of kernels that need the device.
    limits = {"max_loras": 3, "max_lora_rank": 128, "max_step_tokens": 128, "kv_blocks": 8}
    limits["lora_modules"] = {"wide": str(made.pop("wide").folder)}
    with run_daemon(tiny_llama, backend="vllm", tp=2, **limits, **NPU) as daemon:
        for name, each in made.items():
            load(daemon, name, each.folder)
        for _ in range(2):
            assert_mixed_batch(daemon, references, tolerance=TOLERANCES["float16"] / 2)
            daemon.client.probe()  # which replaces all adapters with dummies
