"""Through a real daemon, with the `--backend` of the conformance suite."""

import asyncio
import json
import os
import signal

import pytest

from stepring import AsyncClient, Sampling, Scheduler
from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import rounded_reference
from tests.conformance.support import TINY
from tests.daemon import prefill, run_daemon
from tests.executor.support import NULL
from tests.thinking import (
    END_OF_TURN,
    START,
    STOP,
    TEXT,
    assert_cut_at,
    encode,
    reasoning_checkpoint,
    think,
)

PROMPT = [7, 8, START, 9, STOP, 10, END_OF_TURN, 11, START, 12]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"), **TINY)


@pytest.fixture(scope="module")
def reference(folder, target):
    return rounded_reference(folder, target["dtype"])


@pytest.fixture(scope="module")
def daemon(folder, target):
    with run_daemon(folder, tp=2, kv_blocks=32, early_stopping_text=TEXT, **target) as daemon:
        yield daemon


def test_the_daemon_reports_the_ids(daemon, folder):
    assert daemon.client.info().model.thinking == pb.Thinking(
        start_token_id=START, stop_token_id=STOP, early_stop_token_ids=encode(folder, TEXT)
    )


@pytest.mark.parametrize("iterations", [1, 7])
def test_the_text_comes_exactly_at_each_budget_of_a_batch(daemon, folder, reference, iterations):
    budgets = (0, 1, 5, 10)
    requests = [(PROMPT, budget) for budget in (*budgets, None)] + [(PROMPT[:-2], 0)]
    *cut, unbounded, not_thinking = think(daemon, requests, 20, iterations=iterations)
    for budget, output in zip(budgets, cut, strict=True):
        assert_cut_at(budget, reference, PROMPT, output, encode(folder, TEXT))
    reference.assert_greedy(PROMPT, unbounded)
    reference.assert_greedy(PROMPT[:-2], not_thinking)


def test_generate_takes_a_budget(daemon):
    result = daemon.cli(
        "generate", "Hi<think>", "--thinking-budget", 0, "--max-tokens", 5, "--json"
    )
    assert json.loads(result.stdout)["text"] == TEXT


def test_a_recovery_before_within_or_after_the_text_does_not_move_it(daemon, folder, reference):
    async def run(budgets):
        async with AsyncClient(daemon.address) as client, Scheduler(client, depth=1) as scheduler:
            streams = [
                scheduler.generate(
                    PROMPT, Sampling(max_tokens=20, thinking_budget=budget), ignore_eos=True
                )
                for budget in budgets
            ]
            outputs, killed = [[] for _ in budgets], False

            async def follow(stream, tokens):
                nonlocal killed
                async for output in stream:
                    tokens += output.token_ids
                    if len(tokens) == 7 and not killed:
                        killed = True
                        os.kill(victim, signal.SIGKILL)

            await asyncio.gather(*map(follow, streams, outputs))
            return outputs

    victim, budgets = daemon.worker_pids[0], (0, 5, 12)
    for budget, output in zip(budgets, asyncio.run(run(budgets)), strict=True):
        assert_cut_at(budget, reference, PROMPT, output, encode(folder, TEXT))
    assert daemon.worker_pids[0] != victim


def test_a_model_that_does_not_think_refuses_a_budget(tiny_llama):
    new = pb.NewSequence(id=1, token_ids=[1], block_ids=[0], sampling=Sampling(thinking_budget=0))
    with run_daemon(tiny_llama, backend=NULL) as daemon, daemon.client.open() as stream:
        assert not daemon.client.info().model.HasField("thinking")
        [refusal] = stream.run(prefill(new)).refused
    assert refusal.field == "sampling.thinking_budget"
    assert "--thinking-start" in refusal.message
