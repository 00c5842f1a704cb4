"""The runner with overlap against itself without, on any requests, right or wrong."""

import random

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from tests.stepring.scheduler.support import VOCAB, make_info, make_runner

BLOCKS, IDS = 40, 4


class Rank:
    """Reads each pass early with the chance `eagerness`, as one that has no next call does."""

    def __init__(self, overlap, eagerness=0, poison=-1):
        self.runner = make_runner(make_info(BLOCKS, host_blocks=2), overlap)
        self.backend, self.eagerness = self.runner._backend, eagerness
        self.backend.spec.limits.max_step_tokens = 4
        self.backend.poison = poison
        self.responses, self.calls = [], []
        for name in ("forward", "forward_dummy", "release"):
            setattr(self.backend, name, self._noted(name, getattr(self.backend, name)))

    def _noted(self, name, method):
        def call(*arguments):
            what = arguments[:1]
            if name == "forward":
                what = [(row.sequence.id, row.sequence.computed, row.count) for row in what[0]]
            self.calls.append((name, what))
            method(*arguments)

        return call

    def serve(self, requests, chance):
        for request in requests:
            self.responses.append(self.runner.start(request))
            if chance.random() < self.eagerness:
                self.runner.launcher.wait()
        self.runner.drain()
        for response in self.responses:
            if response.HasField("result"):
                response.result.wait_ns = response.result.run_ns = 0
        return self


def random_requests(chance):
    """Mostly decodes, sent blind: sequences stop often, and their tables run out."""
    live = set()
    for _ in range(25):
        if chance.random() < 0.25:
            gone = chance.sample(range(IDS), 2)
            live -= set(gone)
            yield pb.RunRequest(cleanup=pb.Cleanup(sequence_ids=gone))
        step, counts = pb.Step(iterations=chance.choice([0, 1, 1, 3])), {}
        for id_ in chance.sample(range(IDS), IDS):
            if chance.random() < (0.02 if id_ in live else 0.5):
                live.add(id_)
                prompt = chance.choices(range(VOCAB), k=chance.randint(1, 3))
                step.new_sequences.add(
                    id=id_,
                    token_ids=prompt,
                    block_ids=range(10 * id_, 10 * id_ + chance.randint(1, 3)),
                    sampling=pb.Sampling(
                        stop_token_ids=chance.sample(range(VOCAB), chance.randint(0, 5)),
                        max_tokens=chance.randint(0, 6),
                    ),
                )
                counts[id_] = chance.choice([1, len(prompt), len(prompt)])
            elif id_ in live and chance.random() < 0.85:
                counts[id_] = 2 if chance.random() < 0.03 else 1
        match chance.randrange(20):
            case 0:
                counts, step.dummy = {}, True
            case 1:
                counts = {}
                step.swap_out.MergeFrom(pb.BlockPairs(sources=[0], targets=[1]))
            case 2:
                step.copy.MergeFrom(pb.BlockPairs(sources=[10], targets=[39]))
        rows = [*counts.items(), *list(counts.items())[: chance.random() < 0.03]]
        step.sequence_ids.extend(id_ for id_, _ in rows)
        step.token_counts.extend(count for _, count in rows)
        yield pb.RunRequest(step=step)


@pytest.mark.parametrize(("first_seed", "poison"), [(0, -1), (100, 3)])
def test_overlap_changes_no_response_and_no_block_and_ranks_make_the_same_calls(first_seed, poison):
    overruns = 0
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        requests = list(random_requests(chance))
        plain = Rank(False, 0, poison).serve(requests, chance)
        ranks = [Rank(True, eagerness, poison).serve(requests, chance) for eagerness in (0, 0.5, 1)]
        for rank in ranks:
            assert rank.responses == plain.responses, seed
            assert torch.equal(rank.backend.blocks, plain.backend.blocks), seed
            assert rank.calls == ranks[0].calls, seed
        overruns += ranks[0].calls != plain.calls
    assert overruns > 50


def test_a_pass_is_launched_before_the_last_one_is_read():
    rank = Rank(overlap=True)
    added = pb.NewSequence(id=1, token_ids=[3], block_ids=[0])
    step = pb.Step(new_sequences=[added], sequence_ids=[1])
    first, forward, seen = rank.runner.start(pb.RunRequest(step=step)), rank.backend.forward, []
    rank.backend.forward = lambda *pass_: (seen.append(first.result.token_ids[:]), forward(*pass_))
    second = rank.runner.start(pb.RunRequest(step=pb.Step(sequence_ids=[1])))
    assert seen == [[]]
    assert (len(first.result.token_ids), len(second.result.token_ids)) == (1, 0)
