"""What users of an accelerator run: vLLM's engine on a daemon with the vllm backend."""

import os
import re
import signal

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.daemon import run_daemon
from tests.integration.vllm_plugin.support import (
    added,
    assert_logprobs,
    finish,
    greedy,
    make_adapter,
    prompt,
    run_steps,
    start_request,
)
from tests.integration.vllm_plugin_support import run_engine

SETTINGS = {"backend": "vllm", "device": "cpu", "overlap": True, "speculate": "ngram"}
SIZES = {"kv_blocks": 24, "block_size": 32, "max_step_tokens": 64, "max_loras": 1}


def test_everything_at_once_outlives_a_worker(tiny_llama, reference, sent, tmp_path):
    merged, lora = make_adapter(reference, tmp_path, 1), LoRARequest("tuned", 1, str(tmp_path))
    grammar = StructuredOutputsParams(regex="(abc[0-9]){30}")
    with (
        run_daemon(tiny_llama, **SETTINGS, **SIZES) as daemon,
        run_engine(tiny_llama, daemon.address, enable_lora=True) as llm,
    ):
        drawn = SamplingParams(
            seed=1, max_tokens=80, stop_token_ids=[511], structured_outputs=grammar
        )
        start_request(llm, "calm", prompt(9), drawn)
        expected = finish(llm)["calm"].outputs[0].text
        assert re.fullmatch(r"(abc\d){20}", expected)

        start_request(llm, "grammar", prompt(9), drawn)
        while len(added(sent)) < 2:
            run_steps(llm, 1)
        start_request(llm, "tuned", prompt(90), greedy(30, prompt_logprobs=2), lora_request=lora)
        run_steps(llm, 6)
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        results = finish(llm)
        (group,) = daemon.client.status().groups

    assert results["grammar"].outputs[0].text == expected
    output = results["tuned"].outputs[0].token_ids
    assert len(output) == 30
    merged.assert_greedy(prompt(90), output)
    assert_logprobs(merged, prompt(90), results["tuned"].prompt_logprobs[1:], 2)
    assert added(sent)[-1].computed_tokens > 90
    assert group.accepted_tokens
