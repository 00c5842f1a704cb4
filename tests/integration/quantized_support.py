"""What the tests of quantized models share, on the cpu and on the doubled NPU."""

import os
import signal
from unittest import mock

from tests.daemon import generate
from tests.integration.vllm_plugin_support import PRIVATE, run_engine
from tests.integration.vllm_reference import VllmReference
from tests.integration.vllm_support import prompt

# An input that rounds the other way moves by a whole step of int8. Logits have a spread of 2.
TOLERANCE = 0.5
PROMPTS = [prompt(150), prompt(9, seed=1)]
SIZES = {"kv_blocks": 8, "max_step_tokens": 64, "max_step_sequences": 4}


def generate_through_a_kill(daemon):
    """The long prompt takes three chunks, beside the short one's decode."""
    victim = daemon.worker_pids[-1]
    outputs = generate(daemon, PROMPTS, 40, lambda: os.kill(victim, signal.SIGKILL))
    assert victim not in daemon.worker_pids
    return outputs


def through_the_plugin_and_a_kill(daemon, model):
    with mock.patch.dict(os.environ, PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        from tests.integration.vllm_plugin import support

        with run_engine(model, daemon.address) as llm:
            for index, asked in enumerate(PROMPTS):
                support.start_request(llm, str(index), asked, support.greedy(40))
            support.run_steps(llm, 8)
            os.kill(daemon.worker_pids[-1], signal.SIGKILL)
            outputs = support.finish_all(llm)
    assert daemon.client.status().incidents
    return [outputs[name] for name in sorted(outputs)]


def assert_as_vllm(model, outputs, tolerance=TOLERANCE, **options):
    sequences = [[*asked, *output] for asked, output in zip(PROMPTS, outputs, strict=True)]
    reference = VllmReference(model, sequences, tolerance, **options)
    for asked, output in zip(PROMPTS, outputs, strict=True):
        reference.assert_greedy(asked, output)
