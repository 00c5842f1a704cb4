"""The gateway's metrics against those of vLLM's own API server, for the same requests."""

from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from vllm.config import CacheConfig, ObservabilityConfig
from vllm.entrypoints.serve.instrumentator.metrics import attach_router
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, PrefillStats, RequestStateStats

from tests.daemon import run_daemon
from tests.executor.metrics.support import Scrape, get
from tests.stepring.gateway.support import NAME, run_gateway

MAX_MODEL_LEN = 200
LENGTHS = (30, 6), (5, 1), (120, 21)  # of each request's prompt and answer


@pytest.fixture(scope="module")
def ours(tiny_llama):
    settings = {"backend": "tests.doubles:NullBackend", "max_model_len": MAX_MODEL_LEN}
    with (
        run_daemon(
            tiny_llama, model_name=NAME, backend_options={"step_seconds": 0.01}, **settings
        ) as daemon,
        run_gateway([daemon.address]) as api,
    ):
        for prompt, answer in LENGTHS:
            api.complete([1] * prompt, answer, extra_body={"ignore_eos": True})
        return Scrape(get(api.address)[1])


@pytest.fixture(scope="module")
def theirs():
    model = SimpleNamespace(served_model_name=NAME, max_model_len=MAX_MODEL_LEN)
    config = SimpleNamespace(
        model_config=model,
        cache_config=CacheConfig(),
        observability_config=ObservabilityConfig(),
        speculative_config=None,
        kv_transfer_config=None,
        lora_config=None,
    )
    logger, app = PrometheusStatLogger(config), FastAPI()
    app.post("/v1/completions")(lambda: None)
    attach_router(app)
    client = TestClient(app)
    for prompt, answer in LENGTHS:
        client.post("/v1/completions")
        stats, state = IterationStats(), RequestStateStats()
        output = EngineCoreOutput("id", [1], prefill_stats=PrefillStats(num_prompt_tokens=prompt))
        for position in range(answer):
            stats.update_from_output(output, 0, not position, state, None, None)
        stats.update_from_finished_request(FinishReason.LENGTH, "id", prompt, answer, state)
        logger.record(None, stats)
    return Scrape(client.get("/metrics").text)


def borrowed(scrape):
    return [each for each in scrape.families if not each.name.startswith(("stepring_", "process_"))]


def shape(family):
    samples = [each for each in family.samples if not each.name.endswith("_created")]
    return family.type, {(s.name, frozenset(s.labels), s.labels.get("le")) for s in samples}


def values(family):
    """What does not depend on the clock, nor on which engine it was."""
    is_timed = family.name.endswith("_seconds")
    return {
        (sample.name, *sorted((sample.labels | {"engine": ""}).items())): sample.value
        for sample in family.samples
        if sample.value and (sample.name.endswith("_count") or not is_timed)
    }


def test_names_types_labels_and_buckets_are_vllms(ours, theirs):
    known = {family.name: shape(family) for family in theirs.families}
    assert len(borrowed(ours)) == 17
    for family in borrowed(ours):
        assert shape(family) == known[family.name], family.name


def test_the_same_requests_give_the_same_counts(ours, theirs):
    known = {family.name: values(family) for family in theirs.families}
    from_a_scheduler = "vllm:num_", "vllm:kv_", "vllm:prefix_"
    for family in borrowed(ours):
        if not family.name.startswith(from_a_scheduler):
            assert values(family) == known[family.name] != {}, family.name
