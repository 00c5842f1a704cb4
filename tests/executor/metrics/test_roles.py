"""Budgets, metrics and traces where a request passes through two instances."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.executor.layerwise.pair import run_pair
from tests.executor.metrics.support import scrape
from tests.executor.transfer.support import complete, run_all, schedulers
from tests.reference import Reference
from tests.thinking import START, TEXT, assert_cut_at, encode, reasoning_checkpoint, think

PROMPT = [7, 8, START]
SETTINGS = {"early_stopping_text": TEXT, "metrics_listen": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"), num_hidden_layers=3)


def test_prefill_and_decode(folder):
    async def run():
        async with schedulers(prefill, decode) as (first, second):
            options = ({"thinking_budget": budget} for budget in budgets)
            return [await complete(second, PROMPT, each, prefill=first) for each in options]

    budgets, reference = (0, 1, 4), Reference(folder)
    roles = ({"role": role, **SETTINGS} for role in ("prefill", "decode"))
    with run_all(folder, *roles) as (prefill, decode):
        for budget, output in zip(budgets, asyncio.run(run()), strict=True):
            assert_cut_at(budget, reference, PROMPT, output, encode(folder, TEXT))

        now, status = scrape(decode), json.loads(decode.cli("status", "--json").stdout)
        moved = now("kv_pulled_bytes_total")
        assert moved > 0
        assert [now("kv_pulls_total", outcome=each) for each in ("ok", "failed")] == [3, 0]
        assert now("kv_links", state="linked") == now("model_info", role="decode") == 1
        assert status["kv_transfer"] == {"pulls_ok": 3, "pulls_failed": 0, "bytes": moved}
        lines = [" ".join(line.split()) for line in decode.cli("status").stdout.splitlines()]
        assert {"role decode", f"{prefill.address} linked"} <= set(lines)
        assert any(line.startswith("pulls 3 ok, 0 failed") for line in lines)


def test_edge_and_cloud(folder, tmp_path):
    def labels(daemon, word):
        [trace] = daemon.client.stop_profile().traces
        events = json.loads(Path(trace.path).read_text())["traceEvents"]
        return [e["name"] for e in events if e["ph"] == "X" and e["name"].startswith(word)]

    with run_pair(folder, kv_blocks=8, profile_dir=tmp_path, **SETTINGS) as pair:
        for side in (pair.edge, pair.cloud):
            side.client.start_profile()
        [output] = think(pair.edge, [(PROMPT, 2)], 10)
        assert_cut_at(2, Reference(folder), PROMPT, output, encode(folder, TEXT))

        assert len(set(labels(pair.edge, "step "))) == len(labels(pair.cloud, "pass ")) == 10
        edge, cloud = scrape(pair.edge), scrape(pair.cloud)
        for side in (edge, cloud):
            assert side("computed_tokens_total") == len(PROMPT) + 9
            assert side("steps_total") == side("step_duration_seconds_count") == 10
        assert (edge("sampled_tokens_total"), cloud("sampled_tokens_total")) == (10, 0)
