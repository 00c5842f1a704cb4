"""Streams of two gateways move off a daemon that stops, on the backend that --backend names."""

from contextlib import ExitStack

from tests.daemon import run_daemon, wait_for
from tests.rolling.streams import requests, streaming
from tests.stepring.gateway.support import NAME, Model, run_gateway

TOKENS = 300


def test_streams_go_on_with_the_same_tokens_on_another_daemon(target, tmp_path):
    model, asked = Model(tmp_path), requests(4, TOKENS)
    settings = {"model_name": NAME, "kv_blocks": 256, "block_size": 16, "drain_timeout": 0.01}
    with ExitStack() as stack:
        leaving, staying = (
            stack.enter_context(run_daemon(model.folder, **settings | target)) for _ in range(2)
        )
        targets = [leaving.address, staying.address]
        gateways = [stack.enter_context(run_gateway(targets)).address for _ in range(2)]
        with streaming(gateways, asked) as outcome:
            wait_for(lambda: leaving.client.status().groups[0].sampled_tokens > 10)
            leaving.process.terminate()
        assert leaving.exit_code() == 0
        made_there = staying.client.status().groups[0].sampled_tokens
        assert made_there % TOKENS, "no stream had to move"
        with streaming(gateways, asked) as undisturbed:
            pass
    assert (outcome.failures, outcome.changed(undisturbed)) == ([], 0)
    assert outcome.texts[0] == [model.greedy(asked[0]["prompt"], TOKENS)]
