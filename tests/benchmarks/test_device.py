"""The parts of `make bench-device` that need no device and no vLLM. Nothing here is timed."""

import json
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.device import shapes
from benchmarks.device.clients import tokens_in_stream
from benchmarks.device.compare import compare
from benchmarks.device.loads import LOADS, Load, Reply, Round, summarise
from benchmarks.device.measure import measure
from benchmarks.device.servers import running
from benchmarks.device.systems import Setup, System
from tests.daemon import is_gone

ONE, MANY = Load(1, 8, 4), Load(3, 8, 10)


@pytest.mark.parametrize(("shape", "weights"), [("0.6b", 596_049_920), ("8b", 8_190_735_360)])
def test_a_shape_has_as_many_weights_as_the_qwen3_of_that_name(shape, weights):
    assert sum(size.numel() for size in shapes.tensor_sizes(shape).values()) == weights


def test_transformers_loads_a_checkpoint_of_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shapes, "SHARD_WEIGHTS", 1 << 20)
    folder = shapes.checkpoint("tiny", tmp_path)
    assert len(list(folder.glob("*.safetensors"))) > 1
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    assert 0.5 < model(torch.tensor([[1, 2, 3]])).logits.std() < 2
    assert AutoTokenizer.from_pretrained(folder).decode([0, 2047]) == " t0 t2047"


def test_prompts_repeat_for_each_system_but_share_no_prefix_within_one():
    assert MANY.prompts(1000, 1) == MANY.prompts(1000, 1)
    starts = [tuple(p[:4]) for load in LOADS for turn in (0, 1) for p in load.prompts(1000, turn)]
    assert len(set(starts)) == 2 * sum(load.requests for load in LOADS)


def test_a_round_counts_every_token_and_takes_the_median_first_token():
    replies = [Reply(100.25, 10), Reply(101.5, 10), Reply(100.5, 10)]
    assert summarise(MANY, replies, 100, 102) == Round(15, 500)
    with pytest.raises(RuntimeError, match="got 9 tokens, not 10"):
        summarise(MANY, [*replies[1:], Reply(100.25, 9)], 100, 102)


def test_only_a_stream_that_ends_with_its_usage_counts():
    def stream(*events):
        return "".join(f"data: {each}\n\n" for each in events).encode()

    token = json.dumps({"choices": [{"text": "a"}], "usage": None})
    usage = json.dumps({"choices": [], "usage": {"completion_tokens": 2}})
    assert tokens_in_stream(stream(token, token, usage, "[DONE]")) == 2
    for broken in stream(), stream(token), stream(token, '{"error": "lost"}', "[DONE]"):
        with pytest.raises(RuntimeError, match="a stream ended with"):
            tokens_in_stream(broken)


def test_a_load_has_a_ratio_and_a_verdict_only_if_the_peer_finished_it():
    ours, peers = {ONE: [Round(110, 30)], MANY: [Round(500, 40)]}, {ONE: [Round(100, 20)]}
    found = [(each.value, each.met) for each in compare("gateway", ours, peers, True)]
    assert found == [(1.1, True), (500, None), (1.5, False), (40, None)]
    assert [each.met for each in compare("scheduler", ours, peers, False)] == [None] * 4
    assert [each.value for each in compare("vllm", peers, peers, False)] == [100, 20]


def test_a_load_that_fails_is_named_and_the_next_still_runs(tmp_path):
    @asynccontextmanager
    async def cut_short(_address):
        async def request(_prompt, _load):
            return Reply(0, MANY.tokens_out)

        yield request

    system = System(lambda _: nullcontext("nowhere"), cut_short)
    found, error = measure(system, Setup(Path(), "cpu", 18, 18, tmp_path), [ONE, MANY], 100, 2)
    assert {load: len(rounds) for load, rounds in found.items()} == {MANY: 2}
    assert error.startswith("1 x 8 in, 4 out: RuntimeError: a request got 10 tokens, not 4")


def test_a_server_that_does_not_start_is_a_failure_that_names_its_log(tmp_path):
    log, command = tmp_path / "log", [sys.executable, "-c", "raise SystemExit('no memory')"]
    system = System(lambda _: running(command, {}, log, lambda: False))
    found, error = measure(system, Setup(Path(), "cpu", 18, 18, tmp_path), [ONE], 100, 1)
    assert (found, log.read_text()) == ({}, "no memory\n")
    assert error == f"RuntimeError: a server exited with 1 as it started; see {log}"


def test_a_worker_that_its_server_leaves_behind_is_ended(tmp_path):
    log = tmp_path / "log"
    with running(["sh", "-c", "setsid sleep 60 & echo $!; wait"], {}, log, log.read_text):
        assert not is_gone(worker := int(log.read_text()))
    assert is_gone(worker)
