"""Numbers that are not finite on the vllm backend, and under vLLM's scheduler."""

import os

import pytest
from vllm import SamplingParams

from tests.daemon import run_daemon
from tests.integration.vllm_plugin_support import PRIVATE, run_engine
from tests.overflow import (
    CAUSE,
    POISON,
    TRIGGER,
    assert_adapters_fail_alone,
    assert_only_the_broken_rows_fail,
    overflowing_checkpoint,
    prompt,
)
from tests.reference import Reference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return overflowing_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def daemon(model):
    settings = {"kv_blocks": 24, "block_size": 32, "max_step_tokens": 128, "max_loras": 1}
    with run_daemon(model, backend="vllm", device="cpu", overlap=True, **settings) as daemon:
        yield daemon


@pytest.fixture
def _vllm_environment():
    # vLLM's cpu platform writes LD_PRELOAD and more, which later tests must not inherit.
    before = os.environ.copy()
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    yield
    os.environ.clear()
    os.environ.update(before)


def test_the_rows_fail_alone(daemon, reference):
    assert_only_the_broken_rows_fail(daemon, reference)


def test_adapters(daemon, reference, tmp_path):
    assert_adapters_fail_alone(daemon, reference, tmp_path)


@pytest.mark.usefixtures("_vllm_environment")
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_vllm_serves_on_also_those_that_shared_the_blocks(
    daemon, model, reference, async_scheduling
):
    shared = prompt(70)
    broken = [*shared, POISON, 1]
    prompts = [broken, [*shared, 2], broken, [1, TRIGGER], [*broken, *prompt(200)], [*shared, 3]]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    with run_engine(model, daemon.address, async_scheduling=async_scheduling) as llm:
        for _ in range(2):
            inputs = [{"prompt_token_ids": each} for each in prompts]
            results = llm.generate(inputs, params, use_tqdm=False)
            for token_ids, result in zip(prompts, results, strict=True):
                [output] = result.outputs
                if {POISON, TRIGGER}.isdisjoint(token_ids):
                    assert (output.finish_reason, len(output.token_ids)) == ("length", 4)
                    reference.assert_greedy(token_ids, output.token_ids)
                else:
                    assert (output.finish_reason, CAUSE in output.stop_reason) == ("error", True)
                    assert list(output.token_ids) == [POISON] * (TRIGGER in token_ids)
        assert results[-1].num_cached_tokens == 64
    assert not daemon.client.status().incidents
