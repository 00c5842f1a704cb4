"""Through real daemons on the double: each pass is launched before the last one's tokens arrive."""

import asyncio
import os
import random
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from stepring.v1 import executor_pb2 as pb
from tests import queued
from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import assert_drawn, rounded_reference
from tests.conformance.support import sequence
from tests.daemon import Daemon, generate, prefill, run_daemon
from tests.executor.lora.support import ATTENTION, load, make_adapter
from tests.executor.transfer.support import complete, schedulers
from tests.pipelines import assert_logprobs, collect, decodes, pipeline
from tests.queued.backend import DOOMED
from tests.reference import Reference
from tests.thinking import START, TEXT, assert_cut_at, encode, reasoning_checkpoint

SMALL = {"device": "cuda", "kv_blocks": 12, "max_step_sequences": 4, "max_step_tokens": 64}
OVERLAPPED = "event with a pass behind it"
STEPS = 8


@dataclass
class Served:
    daemon: Daemon
    reference: Reference
    folder: Path
    journal: Path

    @contextmanager
    def watched(self):
        """Afterwards, what it gave holds each rank's waits and events."""
        start, ranks = len(self.journal.read_text()), {pid: [] for pid in self.daemon.worker_pids}
        yield ranks.values()
        for line in self.journal.read_text()[start:].splitlines():
            pid, what = line.split(" ", 1)
            ranks[int(pid)].append(what)

    @contextmanager
    def overlapping(self, passes):
        with self.watched() as ranks:
            yield
        for seen in ranks:
            assert not [what for what in seen if what.startswith("wait")]
            # Nothing follows the last pass, and the first may end before the next step arrives.
            assert seen.count(OVERLAPPED) >= passes - 2, seen

    def run(self, *steps):
        passes = sum(step.iterations or 1 for step in steps)
        with self.daemon.client.open() as stream:
            stream.run(pb.Step(dummy=True))  # behind whatever a new lease does
            with self.overlapping(passes):
                return pipeline(stream, *steps)


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """They load at the same time."""
    root = tmp_path_factory.mktemp("overlap")
    dense, sparse = reasoning_checkpoint(root / "dense"), tiny_checkpoint(root / "moe", "mixtral")
    thinking = {"early_stopping_text": TEXT}
    layouts = {
        # With graphs and the paged kernel.
        "tp": (dense, "float16", {"tp": 2, "role": "prefill"} | thinking),
        "experts": (sparse, "float32", {"dp": 2, "ep": 2, "block_size": 32}),
        "failing": (dense, "float32", {"backend": "tests.queued.backend:FailingBackend"}),
        "in step": (dense, "float16", {"overlap": False, "role": "decode"} | thinking),
    }
    with ExitStack() as stack:
        started = {}
        for name, (folder, dtype, settings) in layouts.items():
            (journal := root / name).touch()
            env = {"PYTHONPATH": queued.search_path(), "QUEUED_JOURNAL": str(journal)}
            env["QUEUED_LULL"] = "0.1"  # or under load, passes would end before the next step
            daemon = run_daemon(folder, wait=False, env=env, dtype=dtype, **SMALL, **settings)
            reference = rounded_reference(folder, dtype)
            started[name] = Served(stack.enter_context(daemon), reference, folder, journal)
        for each in started.values():
            each.daemon.wait_ready()
        yield started


@pytest.fixture
def served(instances):
    return instances["tp"]


def prompt(id_, length=6):
    return random.Random(id_).choices(range(500), k=length)


def batch(*options):
    return prefill(*(sequence(id_, prompt(id_), [id_], **o) for id_, o in enumerate(options)))


def assert_greedy(served, ran, *counts):
    assert [len(tokens) for tokens in ran.tokens.values()] == list(counts)
    for id_, tokens in ran.tokens.items():
        served.reference.assert_greedy(prompt(id_), tokens)


def test_without_overlap_no_pass_is_launched_early(instances):
    served = instances["in step"]
    with served.daemon.client.open() as stream, served.watched() as ranks:
        ran = pipeline(stream, batch({}, {}), *decodes([0, 1], STEPS))
    [seen] = ranks
    assert not served.daemon.client.info().overlap
    assert len(seen) > STEPS
    assert OVERLAPPED not in seen
    assert_greedy(served, ran, STEPS + 1, STEPS + 1)


def test_greedy_decoding_on_two_ranks(served):
    assert served.daemon.logged("and graphs up to 4 rows")
    assert "on cuda, float16, with overlap" in served.daemon.cli("status").stdout
    ran = served.run(batch({}, {}, {}), *decodes([0, 1, 2], STEPS))
    assert_greedy(served, ran, *[STEPS + 1] * 3)


@pytest.mark.parametrize(
    "options",
    [
        [{"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}],
        [{"repetition_penalty": 0.5}, {"frequency_penalty": -2}, {"presence_penalty": 2}],
        [{"logprobs": 0}, {}, {"logprobs": 3}],
    ],
    ids=["filters", "penalties", "logprobs"],
)
def test_sampling_options(served, options):
    options = [each | {"temperature": 1.2, "seed": seed} for seed, each in enumerate(options)]
    ran = served.run(batch(*options), *decodes([2, 0, 1], STEPS))
    for id_, each in enumerate(options):
        assert len(ran.tokens[id_]) == STEPS + 1
        assert_drawn(served.reference, prompt(id_), ran.tokens[id_], pb.Sampling(**each))
        if "logprobs" in each:
            assert_logprobs(served.reference, prompt(id_), ran.tokens[id_], ran.logprobs[id_])


def test_a_stop_token_among_rows_that_go_on(served):
    expected = served.run(batch({}, {}), *decodes([0, 1], 2)).tokens[0]
    ran = served.run(batch({"stop_token_ids": expected[-1:]}, {}), *decodes([0, 1], STEPS))
    assert_greedy(served, ran, expected.index(expected[-1]) + 1, STEPS + 1)


def test_a_thinking_budget(served):
    thinking, text = [7, 8, START, 9], encode(served.folder, TEXT)
    added = (sequence(budget, thinking, [budget], thinking_budget=budget) for budget in (0, 2))
    ran = served.run(prefill(*added), *decodes([0, 2], STEPS + 1))
    for budget, output in ran.tokens.items():
        assert_cut_at(budget, served.reference, thinking, output, text)


def test_an_adapter_beside_the_base_model(served, tmp_path):
    made = make_adapter(served.reference, tmp_path, target_modules=ATTENTION, lora_alpha=16)
    load(served.daemon, "a", made.folder)
    first = batch({}, {})
    first.new_sequences[1].adapter.name = "a"
    ran = served.run(first, *decodes([0, 1], STEPS))
    served.reference.assert_greedy(prompt(0), ran.tokens[0])
    made.reference.assert_greedy(prompt(1), ran.tokens[1])
    assert ran.tokens[1] != served.reference.greedy(prompt(1), STEPS + 1)


def test_several_iterations(served):
    ran = served.run(batch({}, {"max_tokens": 6}), *decodes([0, 1], 3, iterations=3))
    assert_greedy(served, ran, 10, 6)


def test_a_prompt_mixed_in(served):
    chunk = {"sequence_ids": [1, 0], "token_counts": [2, 1]}
    added = pb.Step(new_sequences=[sequence(1, prompt(1), [1])], **chunk)
    chunks = added, pb.Step(**chunk), pb.Step(**chunk)
    ran = served.run(batch({}), *decodes([0], 2), *chunks, *decodes([0, 1], 3))
    assert_greedy(served, ran, 9, 4)


def test_dp_groups_that_share_experts(instances):
    served, steps = instances["experts"], [batch({}, {}), *decodes([0, 1], STEPS)]
    with served.daemon.client.open() as first, served.daemon.client.open(dp_group=1) as second:
        # The second group runs out of work, and then joins the first one's passes with none.
        work = (first, steps), (second, steps[:4])
        with served.watched() as ranks:
            for stream, requests in work:
                for request in requests:
                    stream.send(request)
            long, short = (collect(stream, requests) for stream, requests in work)
    assert_greedy(served, long, STEPS + 1, STEPS + 1)
    assert_greedy(served, short, 4, 4)
    for seen in ranks:
        assert not [what for what in seen if what.startswith("wait")]
        # Both enter every pass. A round also waits for the last when a group comes or goes.
        assert seen.count(OVERLAPPED) >= len(steps) - 4, seen


def test_an_export_right_behind_the_pass_that_computes_it(instances, served):
    prompts = [prompt(id_, 40) for id_ in range(3)]

    async def run():
        async with schedulers(served.daemon, instances["in step"].daemon) as (first, second):
            jobs = [complete(second, each, count=4, prefill=first) for each in prompts]
            # This one keeps passes queued on the exporting ranks.
            *outputs, busy = await asyncio.gather(*jobs, complete(first, prompt(9), count=12))
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (3, 0)
            return [*outputs, busy]

    with served.watched() as ranks:
        outputs = asyncio.run(run())
    assert all(OVERLAPPED in seen for seen in ranks)
    for each, output in zip([*prompts, prompt(9)], outputs, strict=True):
        served.reference.assert_greedy(each, output)


def test_a_launch_that_fails_is_not_blamed_on_the_step_that_is_running(instances):
    served = instances["failing"]
    steps = batch({}), *decodes([0], 1), prefill(sequence(DOOMED, [1], [1])), *decodes([0], 1)
    with served.daemon.client.open() as stream:
        for step in steps:
            stream.send(step)
        answers = [stream.receive() for _ in steps]
    assert [each.error.code for each in answers] == [0, 0, pb.CODE_INTERNAL, pb.CODE_ABORTED]
    served.reference.assert_greedy(prompt(0), [each.result.token_ids[0] for each in answers[:2]])


def test_a_worker_that_is_killed_with_passes_in_flight(served):
    prompts, victim = [prompt(0), prompt(1)], served.daemon.worker_pids[1]
    outputs = generate(served.daemon, prompts, 14, lambda: os.kill(victim, signal.SIGKILL))
    served.daemon.wait_recovered()
    for each, output in zip(prompts, outputs, strict=True):
        assert len(output) == 14
        served.reference.assert_greedy(each, output)
    assert_greedy(served, served.run(batch({}), *decodes([0], STEPS)), STEPS + 1)
