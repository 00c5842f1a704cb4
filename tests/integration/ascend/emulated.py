"""Runs stepring's backends on the real vllm-ascend, with the double in place of the NPU."""

import json
import os
import sys
from pathlib import Path

from stepring.v1.executor_pb2 import Limits, Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from tests.integration.vllm_support import ALONE
from tests.resolved import model_fields
from workers.backends import registry
from workers.platform.ascend import binding
from workers.sequence import Row, Sequence

DOUBLE = Path(__file__).parent / "double"
BLOCK = 128
NPU = {"device": "npu", "dtype": "float16", "backend_options": {"enforce_eager": True}}


def environment(home):
    """vLLM stays on loopback, and vllm-ascend's logs stay out of the user's home."""
    return {
        "HOME": str(home),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def install_double():
    """For good, and for the subprocess in which vLLM inspects a model too."""
    assert "torch_npu" not in sys.modules
    sys.path.insert(0, str(DOUBLE))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(DOUBLE), str(DOUBLE.parents[3])])
    import torch_npu  # noqa: F401


def checked(model_dir, **settings):
    """The findings of a Check, less those about the NPUs and CANN that this machine lacks."""
    defaults = {
        "device": "npu",
        "dtype": "float16",
        **ALONE,
        "vocab_size": 512,
        "max_model_len": 512,
        "limits": Limits(max_step_tokens=256, max_step_sequences=8),
        "backend_options": json.dumps({"enforce_eager": True}),
    }
    findings = Findings(spec=Spec(**model_fields(model_dir) | defaults | settings))
    binding.choose_binder(findings)
    registry.check(findings)
    assert not findings.problems
    return findings


def start(spec, placement):
    backend = registry.find(spec.backend)(spec, placement)
    assert backend.load().device_blocks >= 12
    return backend, backend.allocate(12)


def sequence(id_, prompt, block_ids, computed=0, **sampling):
    return Sequence(id_, list(prompt), len(prompt), computed, block_ids, Sampling(**sampling), 512)


def generate(backend, sequences, count, chunk=100):
    """Batches whatever is unfinished, so short prompts decode while long ones still prefill."""
    while waiting := [s for s in sequences if len(s.token_ids) < s.prompt_length + count]:
        rows = [Row(s, min(chunk, len(s.token_ids) - s.computed)) for s in waiting]
        tokens = iter(backend.run(rows).token_ids)
        for row in rows:
            if row.samples:
                row.sequence.token_ids.append(next(tokens))
            row.sequence.computed += row.count
    backend.release([s.id for s in sequences])
    return [s.token_ids[s.prompt_length :] for s in sequences]
