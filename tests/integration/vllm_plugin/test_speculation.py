"""vLLM's engine on a daemon that drafts."""

import os
import signal

import pytest
from vllm import SamplingParams

from tests.daemon import run_daemon
from tests.integration.vllm_plugin.support import (
    BLOCK,
    TINY,
    assert_logprobs,
    finish_all,
    generate,
    greedy,
    prompt,
    run_steps,
    start_request,
    tokens,
)
from tests.integration.vllm_plugin_support import run_engine

# With so few tokens the output repeats itself, so drafts are both accepted and rejected.
FEW = {"allowed_token_ids": [3, 4], "logit_bias": {3: 2.0}}
DRAFT_TOKENS = 5


@pytest.fixture(scope="module")
def daemon(tiny_llama):
    settings = {"overlap": True, "speculate": "ngram", "draft_tokens": DRAFT_TOKENS}
    with run_daemon(tiny_llama, **settings, **TINY) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with (
        run_daemon(tiny_llama, speculate="off", **TINY) as daemon,
        run_engine(tiny_llama, daemon.address, enable_prefix_caching=False) as llm,
    ):
        yield llm


def counts(daemon):
    (group,) = daemon.client.status().groups
    return group.accepted_tokens, group.drafted_tokens - group.accepted_tokens


@pytest.mark.parametrize("pipelined", [True, False])
def test_the_tokens_are_the_same_and_the_cache_is_right(
    engine, daemon, plain, reference, pipelined
):
    llm, before = engine(async_scheduling=pipelined), counts(daemon)
    prompts = [prompt(length, length) for length in (5, 60, 8, 23)]
    params = [
        SamplingParams(max_tokens=length, seed=1, temperature=heat, logprobs=count, **FEW)
        for length, heat, count in ((70, 2, 2), (45, 0, None), (61, 3, 0), (None, 2, None))
    ]
    results = generate(llm, prompts, params)  # together they do not fit
    outputs = [list(each.outputs[0].token_ids) for each in results]
    assert outputs == tokens(plain, prompts, params)
    assert all(now > then for now, then in zip(counts(daemon), before, strict=True))
    for index, count in (0, 2), (2, 0):
        logprobs = results[index].outputs[0].logprobs
        assert len(logprobs) == len(outputs[index])
        assert_logprobs(reference, prompts[index] + outputs[index], logprobs, count)

    whole = prompts[0] + tokens(llm, prompts[:1], params[0])[0]
    (result,) = generate(llm, [whole], greedy(4, logprobs=3))
    (output,) = result.outputs
    assert result.num_cached_tokens == (len(whole) - 1) // BLOCK * BLOCK
    assert_logprobs(reference, whole + list(output.token_ids), output.logprobs, 3)


def test_drafts_past_the_end_of_a_request_are_not_cached(engine, reference):
    llm = engine()
    stop = llm.get_tokenizer().decode([3] * 18)  # only vLLM's front end knows of it
    (stopped,) = generate(llm, [prompt(5)], greedy(90, allowed_token_ids=[3], stop=[stop]))
    (output,) = stopped.outputs
    assert (output.text, output.stop_reason) == ("", stop)
    # vLLM cuts the text, but keeps all tokens of the pass in which the stop string ended.
    assert 18 <= len(output.token_ids) <= 18 + DRAFT_TOKENS
    other = prompt(5) + [3] * 18 + [4] * 20
    (output,) = generate(llm, [other], greedy(3, logprobs=3))[0].outputs
    assert_logprobs(reference, other + list(output.token_ids), output.logprobs, 3)


@pytest.mark.parametrize("event", ["kill", "reset"])
def test_drafts_in_flight_are_given_up(engine, daemon, plain, event):
    llm, params = engine(), SamplingParams(max_tokens=150, seed=1, temperature=2, **FEW)
    start_request(llm, "a", prompt(9), params)
    run_steps(llm, 15)
    if event == "kill":
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
    else:
        assert llm.reset_prefix_cache(reset_running_requests=True)
    assert [finish_all(llm)["a"]] == tokens(plain, [prompt(9)], params)
