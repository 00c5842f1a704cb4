"""Numbers that are not finite, from a real model to each kind of client."""

import asyncio
import json
import subprocess
import sys

import grpc
import openai
import pytest
from safetensors.numpy import load_file, save_file

from stepring import AsyncClient, Scheduler, StepringError
from tests import queued
from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.conformance.support import sequence
from tests.daemon import ROOT, complete, prefill, run_daemon, wait_for
from tests.executor.layerwise.pair import run_pair
from tests.executor.metrics.support import scrape
from tests.overflow import (
    CAUSE,
    HUGE,
    POISON,
    TRIGGER,
    assert_adapters_fail_alone,
    assert_only_the_broken_rows_fail,
    failed,
    overflowing_checkpoint,
    prompt,
)
from tests.reference import Reference
from tests.stepring.gateway.support import NAME, run_gateway

SMALL = {"kv_blocks": 16, "block_size": 16, "max_step_tokens": 64, "max_step_sequences": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return overflowing_checkpoint(tmp_path_factory.mktemp("model"), "mixtral", num_hidden_layers=3)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def daemon(model):
    settings = {"tp": 2, "overlap": True, "metrics_listen": "127.0.0.1:0", "model_name": NAME}
    with run_daemon(model, role="prefill", **settings, **SMALL) as daemon:
        yield daemon


def test_the_rows_fail_alone_and_are_counted(daemon, reference):
    before = scrape(daemon)("non_finite_sequences_total")
    assert_only_the_broken_rows_fail(daemon, reference)
    assert scrape(daemon)("non_finite_sequences_total") == before + 4
    [group] = json.loads(daemon.cli("status", "--json").stdout)["groups"]
    assert group["non_finite_sequences"] == before + 4


def test_a_later_iteration_and_an_overflow_that_a_norm_would_hide(daemon):
    rows = sequence(0, [1, TRIGGER], [0], max_tokens=2, logprobs=0), sequence(1, [1, HUGE], [1])
    with daemon.client.open() as stream:
        result = stream.run(prefill(*rows, iterations=4))
    assert (failed(result), result.token_counts) == ([1, 0], [0, 0])
    assert [*result.token_ids, *result.logprobs, *result.stopped] == []


def test_adapters(daemon, reference, tmp_path):
    assert_adapters_fail_alone(daemon, reference, tmp_path)


def test_the_scheduler_caches_no_block_of_the_chunk_that_failed(daemon, reference):
    shared = prompt(56)

    async def run():
        async with (
            AsyncClient(daemon.address) as client,
            Scheduler(client, max_step_tokens=32) as scheduler,
        ):
            with pytest.raises(StepringError, match="after 64 tokens") as failure:
                await complete(scheduler, [*shared, POISON, *prompt(70)], max_tokens=3)
            assert failure.value.code == grpc.StatusCode.DATA_LOSS
            assert (scheduler.cached_tokens(shared), scheduler.counters.recomputes) == (32, 0)
            return await complete(scheduler, shared, max_tokens=3)

    reference.assert_greedy(shared, asyncio.run(run()))


@pytest.mark.parametrize("has_decode", [False, True])
def test_generate(daemon, model, reference, has_decode):
    lines = "\n".join(json.dumps({"prompt_token_ids": each}) for each in ([1, POISON], [1, 2]))
    flags = ["--input", "-", "--json", "--max-tokens", 3]
    if has_decode:
        with run_daemon(model, role="decode", model_name=NAME, **SMALL) as decode:
            done = decode.cli("generate", "--prefill", daemon.address, *flags, input=lines)
            assert decode.client.status().kv_transfer.pulls_ok == 1
        wait_for(lambda: not daemon.client.status().groups[0].leases)
    else:
        done = daemon.cli("generate", *flags, input=lines)
    bad, good = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, bad["finish_reason"], bad["token_ids"]) == (1, "error", [])
    assert CAUSE in bad["error"]
    reference.assert_greedy([1, 2], good["token_ids"])


def test_the_gateway(daemon):
    with run_gateway([daemon.address]) as api:
        for stream in False, True:
            with pytest.raises(openai.InternalServerError, match="not finite"):
                api.complete([1, POISON], 3, logprobs=2, stream=stream)
        chunks = api.complete([1, TRIGGER], 3, logprobs=2, stream=True)
        assert next(chunks).choices[0].text == f" w{POISON}"
        with pytest.raises(openai.APIError, match="not finite"):
            next(chunks)
        assert api.complete([1, 2], 3).usage.completion_tokens == 3


def test_a_layerwise_pair(model, reference):
    with run_pair(model, **SMALL) as pair:
        assert_only_the_broken_rows_fail(pair.edge, reference)
        pair.edge.client.probe()
        pair.cloud.client.probe()


def test_on_an_accelerator_the_host_does_not_wait(tmp_path):
    model = overflowing_checkpoint(tmp_path / "model", "mixtral", largest=6e4)
    journal = tmp_path / "journal"
    env = {"PYTHONPATH": queued.search_path(), "QUEUED_JOURNAL": str(journal), "QUEUED_LULL": "0.1"}
    settings = SMALL | {"device": "cuda", "dtype": "float16", "block_size": 256}
    with run_daemon(model, env=env, **settings) as daemon:
        start = len(journal.read_text())
        assert_only_the_broken_rows_fail(daemon, rounded_reference(model, "float16"))
        seen = journal.read_text()[start:]
    assert "event with a pass behind it" in seen
    assert " wait" not in seen


@pytest.fixture(scope="module")
def too_wide(tmp_path_factory):
    """Its weights fit float16, and the activations of its second layer do not."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("wide"), "llama", num_hidden_layers=3)
    weights = load_file(path := folder / "model.safetensors")
    for name in "gate", "up":
        weights[f"model.layers.1.mlp.{name}_proj.weight"] *= 1000
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def test_float16_overflows_fail_the_deep_probe_and_a_scheduler_of_the_first_release(too_wide):
    program = ROOT / "tests/compatibility/releases/0.1.0/minimal_scheduler.py"
    with run_pair(too_wide, dtype="float16", **SMALL) as pair:
        deep = pair.cloud.cli("health", "--deep")
        command = [sys.executable, program, pair.edge.address, "Hello"]
        old = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=ROOT)
        assert pair.cloud.cli("health").returncode == 0
    for done in deep, old:
        assert (done.returncode, done.stdout) == (1, "")
        assert f"{CAUSE}. float16 overflows at 65504: try --dtype bfloat16" in done.stderr
