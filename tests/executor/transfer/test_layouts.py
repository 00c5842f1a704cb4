"""The same tokens as one instance, between instances of every shape."""

import asyncio
import itertools
import json

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_nodes
from tests.executor.transfer.support import (
    PROMPTS,
    SMALL,
    assert_same_tokens,
    complete,
    run_all,
    schedulers,
)

SHAPES = {
    "tp1": {},
    "tp1 again": {},
    "tp2": {"tp": 2},
    "tp3, blocks of 32": {"tp": 3, "block_size": 32},
    "cp2": {"cp": 2},
    "dp2": {"dp": 2},
}


@pytest.fixture(scope="module")
def instances(model):
    with run_all(model, *SHAPES.values()) as daemons:
        yield dict(zip(SHAPES, daemons, strict=True))


def with_role(daemon, role):
    daemon.client.set_role(role)
    return daemon


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("tp1", "tp1 again"),
        ("tp2", "tp1"),
        ("tp1", "tp2"),
        ("tp2", "tp3, blocks of 32"),
        ("tp3, blocks of 32", "dp2"),
        ("dp2", "cp2"),
        ("cp2", "tp2"),
    ],
)
def test_decode_gives_the_same_tokens_and_computes_no_prompt(instances, reference, first, second):
    prefill = with_role(instances[first], pb.ROLE_PREFILL)
    decode = with_role(instances[second], pb.ROLE_DECODE)
    assert_same_tokens(prefill, decode, reference)


def test_two_prefills_feed_two_decodes_at_once(instances, reference):
    prefills = [with_role(instances[name], pb.ROLE_PREFILL) for name in ("tp1", "tp2")]
    decodes = [with_role(instances[name], pb.ROLE_DECODE) for name in ("tp1 again", "dp2")]

    async def run():
        async with schedulers(*prefills, *decodes) as (*firsts, one, other):
            jobs = list(itertools.product(PROMPTS, firsts, (one, other)))
            outputs = await asyncio.gather(*(complete(d, each, prefill=p) for each, p, d in jobs))
            assert one.counters.pulls == other.counters.pulls == 2 * len(PROMPTS)
        for (prompt, *_), output in zip(jobs, outputs, strict=True):
            reference.assert_greedy(prompt, output)

    asyncio.run(run())


def test_a_group_over_two_nodes_gives_and_takes_kv(instances, model, reference):
    with run_nodes(model, tp=2, role="prefill", **SMALL) as (master, _):
        assert_same_tokens(master, with_role(instances["tp1"], pb.ROLE_DECODE), reference)
        other = with_role(instances["tp3, blocks of 32"], pb.ROLE_PREFILL)
        assert_same_tokens(other, with_role(master, pb.ROLE_DECODE), reference)


def test_the_commands_set_roles_link_and_generate(instances, reference):
    prefill, decode = (with_role(instances[name], pb.ROLE_STANDARD) for name in ("tp1", "tp2"))
    workers = decode.worker_pids
    line = json.dumps({"prompt_token_ids": PROMPTS[3]})
    generate = ("generate", "--prefill", prefill.address, "--input", "-", "--json")

    refused = decode.cli(*generate, input=line)
    assert (refused.returncode, "`stepring role decode`" in refused.stderr) == (1, True)
    assert decode.cli("role", "decode").stdout == "decode\n"
    refused = decode.cli(*generate, input=line)
    assert (refused.returncode, "`stepring role prefill`" in refused.stderr) == (1, True)
    assert not decode.client.links()
    prefill.cli("role", "prefill")

    pulls = decode.client.status().kv_transfer.pulls_ok
    done = decode.cli(*generate, "--max-tokens", 5, input=line)
    assert (done.returncode, done.stderr) == (0, "")
    reference.assert_greedy(PROMPTS[3], json.loads(done.stdout)["token_ids"])
    totals = json.loads(decode.cli("status", "--json").stdout)["kv_transfer"]
    assert (list(totals), totals["pulls_ok"]) == (["pulls_ok", "pulls_failed", "bytes"], pulls + 1)
    assert json.loads(decode.cli("link", "list", "--json").stdout) == [
        {"peer": prefill.address, "state": "linked", "reason": ""}
    ]
    assert decode.cli("link", "remove", prefill.address).stdout == "0 links\n"
    assert "there is no link" in decode.cli("link", "remove", prefill.address).stderr
    assert "linked" in decode.cli("link", "add", prefill.address, "--wait", 30).stdout
    assert decode.worker_pids == workers
